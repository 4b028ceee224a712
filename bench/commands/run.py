"""`fab run`: one quote, one confirmation, every pod at once, and one exit status."""

import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial

from gpubench.bench.commands import compare_view, outcome, quote
from gpubench.bench.commands.screen import Board, Screen, detail_for
from gpubench.bench.commands.task import ExitCode, confirm, worded
from gpubench.bench.results import table, verdict
from gpubench.bench.results.runs import Run
from gpubench.bench.run import launch, pods
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.feed import Feed
from gpubench.bench.run.fleet import Fleet
from gpubench.bench.run.options import Options
from gpubench.errors import unknown
from gpubench.harness.record import markdown
from gpubench.harness.spec.request import Request
from gpubench.infra.pricing.quotes import usd
from gpubench.text import one_line

# With several pods, the first of these that any of them earns.
GRAVEST_FIRST = [
    ExitCode.WRONG_ANSWER,
    ExitCode.SLOWER,
    ExitCode.FAILED,
    ExitCode.ERROR,
    ExitCode.NO_STOCK,
    ExitCode.UNDECIDED,
    ExitCode.OK,
]


def run(request: Request, options: Options, yes: bool, verbose: bool, format: str) -> ExitCode:
    """With a `format`, standard output holds that document alone."""
    if format and format not in compare_view.FORMATS:
        raise unknown("format", format, compare_view.FORMATS)
    document = sys.stdout
    with redirect_stdout(sys.stderr if format else sys.stdout):
        screen, feed = Screen(), Feed(detail_for(request, verbose, repeated=bool(options.against)))
        with launch.prepared(request, options, feed, screen.say) as fleet:
            quote.show(fleet, options, screen)
            if most_usd := sum(card.most_usd for card in fleet.cards):
                confirm(f"Go ahead, for at most {usd(most_usd)}?", yes)
            with _signals_set(fleet.stop):
                with Board(screen, fleet.cards, feed, partial(pods.spent_usd, fleet.project)).shown():
                    fleet.run()
                money = list(last_lines(fleet))
                try:
                    _show_results(fleet, options, screen)
                finally:
                    for line, style in money:
                        screen.say(line, style)
    if format:
        text = (_as_json if format == "json" else _as_markdown)(fleet, options, [worded(line) for line, _ in money])
        with suppress(OSError):
            print(text, file=document, flush=True)
    return exit_code(fleet)


@contextmanager
def _signals_set(stop: threading.Event) -> Iterator[None]:
    def on_signal(*_: object) -> None:
        if not stop.is_set():
            stop.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup's choice stands
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_code(fleet: Fleet) -> ExitCode:
    if any(card.still_billing for card in fleet.cards):
        return ExitCode.ERROR
    if fleet.stop.is_set() and any(card.problem for card in fleet.cards):
        return ExitCode.INTERRUPTED
    return min(map(_code_of, fleet.cards), key=GRAVEST_FIRST.index)


def _code_of(card: CardRun) -> ExitCode:
    if card.phase == "no stock":
        return ExitCode.NO_STOCK
    code = compare_view.EXIT_CODES[card.comparison.outcome] if card.comparison else ExitCode.OK
    return ExitCode.FAILED if card.problem and code != ExitCode.WRONG_ANSWER else code


def _show_results(fleet: Fleet, options: Options, screen: Screen) -> None:
    if not options.against:
        outcome.show_figures(fleet.cards, fleet.schedule.ours.plan, fleet.feed.detail, screen)
    for card in fleet.cards:
        if card.comparison:
            with suppress(OSError, UnicodeError):
                compare_view.show(card.comparison, *_sides(card, options), screen)
        outcome.show_ending(card, fleet.feed.detail, screen)
    for warning in outcome.repeated_gpus(fleet.cards) + fleet.warnings:
        screen.say(f"Warning: {warning}", "yellow")


def _sides(card: CardRun, options: Options) -> tuple[str, str]:
    return f"{options.against} on {card.stack}", "the working tree"


def last_lines(fleet: Fleet) -> Iterator[tuple[str, str]]:
    """What was spent, and whether anything still bills. Each line has its style."""
    cards = fleet.cards
    yield f"Spent {usd(sum(pods.spent_usd(fleet.project, card) for card in cards))}.", "bold"
    open_cards = [card for card in cards if card.still_billing or card.rental]
    for card in open_cards:
        if card.still_billing:
            yield f"{card.stack}: {card.still_billing}", "bold red"
        else:
            yield str(card.left_up), "bold yellow"
    # A pod of a job that was killed has no lease here, so the accounts are asked, unless one has just failed us.
    asking = not all(card.settings.free for card in cards) and not any(card.still_billing for card in cards)
    up, complete = pods.stacks_up(asking)
    if others := sorted(up - {card.stack for card in open_cards}):
        yield f"Also up, and not this run's to end: {', '.join(others)}. See `fab status`.", "bold yellow"
    if not open_cards:
        yield "Nothing is billing." if complete and not others else "Nothing from this run is billing.", "bold"


def _as_markdown(fleet: Fleet, options: Options, money: list[str]) -> str:
    blocks, notes = [], []
    for card in fleet.cards:
        if card.comparison:
            heading = f"### {markdown.escape(card.stack)}\n\n"
            blocks.append(heading + verdict.to_markdown(card.comparison, *_sides(card, options)))
        notes += [f"{card.stack}: {note}" for note in (card.problem, *outcome.warnings(card)) if note]
    if results := [each for card in fleet.cards if not card.comparison for each in card.records]:
        blocks.append(table.to_markdown([table.line_of(each.name, each.run) for each in results], []))
    notes += outcome.repeated_gpus(fleet.cards)
    blocks.append("".join(f"- ⚠ {markdown.escape(table.clipped(note))}\n" for note in notes))
    return "\n".join(filter(None, [*blocks, markdown.escape(one_line(" ".join(money)))]))


def _as_json(fleet: Fleet, options: Options, money: list[str]) -> str:
    cards = [
        {
            "stack": card.stack,
            "phase": card.phase,
            "problem": card.problem,
            "cost_usd": pods.spent_usd(fleet.project, card),
            "billing": bool(card.still_billing or card.rental),
            "runs": [Run(each).to_dict() for each in card.records],
            "comparison": card.comparison and verdict.to_dict(card.comparison, *_sides(card, options)),
        }
        for card in fleet.cards
    ]
    return json.dumps({"format": 1, "exit_status": exit_code(fleet), "cards": cards, "summary": " ".join(money)})
