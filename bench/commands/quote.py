"""What `fab run` shows before it asks: the work, the upload, and each pod's price and deadline."""

from rich import box
from rich.table import Table

from gpubench.bench.bundle.workload import Workload
from gpubench.bench.commands.screen import Screen
from gpubench.bench.results.table import literal
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.fleet import Fleet
from gpubench.bench.run.options import Options
from gpubench.infra import clock
from gpubench.infra.pricing import quotes
from gpubench.infra.pricing.quotes import usd


def show(fleet: Fleet, options: Options, screen: Screen) -> None:
    schedule, cards = fleet.schedule, fleet.cards
    for line in describe(schedule.ours):
        screen.put(literal(line), soft_wrap=True)
    if schedule.until_decided:
        rounds = f"{schedule.least_rounds} to {schedule.most_rounds} rounds, until it is decided or the deadline comes"
        screen.say(f"Against  {options.against}: {rounds}")
    elif schedule.baseline:
        screen.say(f"Against  {options.against}: {counted(schedule.most_rounds, 'round')}")
    if changes := [f"image {options.image}"] * bool(options.image) + [f"{options.disk_gb} GB"] * bool(options.disk_gb):
        free = ", ".join(card.stack for card in cards if card.settings.free)
        screen.say(f"Pods     {', '.join(changes)}" + f" (not {free}, which is used as it is)" * bool(free))
    for notice in schedule.ours.notices():
        screen.say(notice, "yellow")
    open_ended = schedule.until_decided or (schedule.ours.plan.open_ended and not options.minutes)
    screen.put(price_table(cards, "At least" if open_ended else "Expected"))


def describe(work: Workload) -> list[str]:
    plan, request = work.plan, work.request
    if request.command:
        what = next(iter(plan.packs.values())).manifest.description
    else:
        only = f", only {request.only}" if request.only else ""
        what = f"the {'pack' if request.pack else 'suite'} {plan.suite.name}{only}"
    lines = ["Run      " + what.replace("\n", "\n         ")]
    if work.root:
        files = f"{counted(work.file_count, 'file')} ({work.untracked:,} untracked)"
        lines.append(f"Upload   {work.root}: {files}, {_size(work.size_bytes)}")
    if work.secrets:
        lines.append(f"Secrets  {', '.join(work.secrets)}")
    return lines


def price_table(cards: list[CardRun], expected: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("Stack", "From"):
        table.add_column(title, overflow="fold")
    for title in ("Price", expected, "At most", "Deadline"):
        table.add_column(title, justify="right", no_wrap=True)
    for card in cards:
        if card.quote:
            source = "this machine or yours" if card.settings.free else quotes.source(card.quote.offer)
            seconds = card.quote.seconds
        elif card.rental:
            source, seconds = "up already; ended afterwards", card.rental.seconds_left()
        else:
            table.add_row(literal(card.stack), literal("no stock", "red"))
            continue
        money = f"{usd(card.usd_per_hour)}/h", usd(card.expected_usd), usd(card.most_usd)
        table.add_row(literal(card.stack), literal(source), *money, clock.duration(seconds))
    if len(cards) > 1:
        totals = usd(sum(card.expected_usd for card in cards)), usd(sum(card.most_usd for card in cards))
        table.add_row("Total", "", "", *totals, style="bold")
    return table


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):,.1f} MiB" if size_bytes >> 20 else f"{size_bytes / (1 << 10):,.1f} KiB"
