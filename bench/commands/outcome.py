"""What `run` and `collect` show once the pods have done: figures, findings, and how each card ended."""

from collections import defaultdict
from contextlib import suppress

from msgspec import structs
from rich import box
from rich.columns import Columns
from rich.table import Table

from gpubench.bench.commands.screen import Screen
from gpubench.bench.results.figures import standing, trouble
from gpubench.bench.results.folder import Result
from gpubench.bench.results.table import clipped, literal
from gpubench.bench.results.terminal import show_runs
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.collect import shown_path
from gpubench.bench.run.feed import Detail
from gpubench.harness.record.schema import Cell, Measurement, Run
from gpubench.harness.spec.manifest import WALL_TIME
from gpubench.harness.spec.request import Plan

MAX_CASES = 4  # named beside one finding
MAX_CARDS_ACROSS = 4


def show_figures(cards: list[CardRun], plan: Plan, detail: Detail, screen: Screen) -> None:
    """A suite's row, or else every figure. A command that only took time has none to show."""
    results = [each for card in cards for each in card.records]
    results = [each for each in results if any(map(_is_figure, each.run.measurements))]
    if not results:
        return
    screen.say("")
    if not plan.suite.columns:
        with suppress(OSError, UnicodeError):
            show_runs([each._replace(run=_without_reason(each.run)) for each in results], screen)
    elif 1 < len(results) <= MAX_CARDS_ACROSS and screen.is_terminal:
        screen.put(_side_by_side(results))
    elif screen.is_terminal:
        for result in results:
            labels = [f"{cell.title}: {_text(cell)}" for cell in result.run.row if cell.text != "skipped"]
            screen.say(result.stack, "bold")
            screen.put(Columns([literal(clipped(each, 60)) for each in labels], padding=(0, 3), column_first=True))
    for result in results:
        if not screen.is_terminal and detail != "log":  # one line for grep, as the log has
            cells = " | ".join(f"{cell.title}: {_text(cell)}" for cell in result.run.row)
            screen.say(f"{result.stack}: RESULT {clipped(cells, 2000)}")
        for line in findings(result.run) if plan.suite.columns else ():
            screen.say(f"⚠ {f'{result.stack}: ' * (len(results) > 1)}{clipped(line, 400)}", "yellow")
    screen.say("")


def findings(run: Run) -> list[str]:
    """Those of the row, each once, after the cases that it concerns."""
    lines = []
    for finding in dict.fromkeys(finding for cell in run.row for finding in cell.findings):
        cases = [f"{row.pack} {row.case}" for row in run.measurements if finding in row.findings]
        cases = list(dict.fromkeys(cases or [cell.title for cell in run.row if finding in cell.findings]))
        more = f" and {len(cases) - MAX_CASES} more" if len(cases) > MAX_CASES else ""
        lines.append(f"{', '.join(cases[:MAX_CASES])}{more}: {finding.text}")
    return list(dict.fromkeys(lines))


def show_ending(card: CardRun, detail: Detail, screen: Screen) -> None:
    for warning in warnings(card):
        screen.say(f"{card.stack}: Warning: {clipped(warning, 1000)}", "yellow")
    last = card.results[-1] if card.results else None
    run = last.run if last else None
    if card.problem:
        problem = card.problem if detail == "none" else card.problem.partition(" The output ended:\n")[0]  # as shown
        screen.say(f"{card.stack}: {'' if 'FAILED: ' in problem else 'FAILED: '}{problem[:4000]}", "red")
    elif run and (why := trouble(run)):
        screen.say(f"{card.stack}: {standing(run)}: {why[:4000]}", "yellow")
    elif run:
        status = "complete" if run.exit_status is None else f"exit status {run.exit_status}"
        screen.say(f"{card.stack}: {status}, after {card.seconds:.0f} s", "green")
    if last:
        whole = not (card.problem or last.problem)
        where = shown_path(last.folder if len(card.results) == 1 else last.folder.parent)
        screen.say(f"  Downloaded and verified: {where}" if whole else f"  What it wrote is in {where}", "dim")


def warnings(card: CardRun) -> list[str]:
    return list(dict.fromkeys(warning for each in card.records for warning in each.run.warnings))


def repeated_gpus(cards: list[CardRun]) -> list[str]:
    stacks = defaultdict(list)
    for card in cards:
        for uuid in {str(each.run.device.get("uuid") or "") for each in card.results if each.run} - {""}:
            stacks[uuid].append(card.stack)
    return [
        f"{' and '.join(names)} got the same GPU ({uuid[:80]}), so they count as one host."
        for uuid, names in stacks.items()
        if len(names) > 1
    ]


def _without_reason(run: Run) -> Run:
    """The failure that the card's last line gives is not in its table too."""
    rows = [
        structs.replace(row, reason=None) if row.status == "failed" and str(row.reason) in (run.reason or "") else row
        for row in run.measurements
    ]
    return structs.replace(run, measurements=rows)


def _is_figure(row: Measurement) -> bool:
    return row.stage != "gate" and row.value is not None and row.case != WALL_TIME


def _text(cell: Cell) -> str:
    return f"{cell.text}{' (!)' * bool(cell.findings)}"


def _side_by_side(results: list[Result]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for each in results:
        table.add_column(literal(each.stack), justify="right", overflow="fold")
    rows = [{cell.title: _text(cell) for cell in each.run.row} for each in results]
    for title in dict.fromkeys(title for row in rows for title, text in row.items() if text != "skipped"):
        table.add_row(*(literal(clipped(text, 60)) for text in (title, *(row.get(title, "") for row in rows))))
    return table
