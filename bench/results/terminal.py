"""Runs' figures in the terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import Console

from gpubench.bench.results import tall
from gpubench.bench.results.figures import (
    benchmarks,
    card_name,
    commit,
    figure,
    joined,
    method,
    number,
    per_dollar,
    remarks,
    standing,
    trouble,
    variant_name,
    work_rate,
)
from gpubench.bench.results.folder import Result
from gpubench.bench.results.grid import GridLine, Styled, show_grid
from gpubench.bench.results.table import clipped, literal
from gpubench.harness.record.row import bound_text, notes
from gpubench.harness.record.row import figure as digits
from gpubench.harness.record.schema import Measurement, Run

_STYLES = {"ok": "bold", "skipped": "dim", "failed": "bold red"}


def show(run: Run, console: Console | None = None, reason: bool = True) -> None:
    """Every figure of one run, with its findings beside it."""
    console = console or Console()
    heading = joined([card_name(run), run.suite, run.profile, run.label, commit(run), f"{run.seconds:.0f} s"])
    console.print(literal(clipped(heading), "bold"))
    show_rows(run, console)
    if why := trouble(run):
        console.print(literal(standing(run) + f": {why[:4000]}" * reason, "bold red"), soft_wrap=True)


def _show_method(text: str, console: Console) -> None:
    if text:
        console.print(literal(clipped(text), "dim"), soft_wrap=True)


def show_rows(run: Run, console: Console, samples: bool = False) -> None:
    """With `samples`, also how many each row has, and their range."""
    found = benchmarks(run)
    one_pack = len({benchmark.pack for benchmark in found}) == 1
    listed = [(benchmark, row, _notes(row)) for benchmark, rows in found.items() for row in rows]
    counts = Counter(note for _, _, said in listed for note in said)
    measured = sum(row.value is not None for _, row, _ in listed)
    general = [note for note, count in counts.items() if count == measured > 3 and note.style == "yellow"]
    lines = [
        GridLine(
            [
                Styled(clipped(str(benchmark._replace(pack="") if one_pack else benchmark))),
                Styled(clipped(variant_name(row, run))),
                Styled(clipped(figure(row), 40), _STYLES[row.status]),
                Styled(tall.speedup_text(number(row.detail.get("speedup")) if row.value else None), "bold"),
                Styled(tall.rate_text(work_rate(row))),
                Styled(tall.rate_text(per_dollar(row, run))),
                Styled(str(len(row.samples)) if samples and row.samples else ""),
                Styled(
                    " to ".join(dict.fromkeys(digits(end(row.samples)) for end in (min, max)))
                    if samples and row.samples
                    else ""
                ),
            ],
            [note for note in said if note not in general],
        )
        for benchmark, row, said in listed
    ]
    for title, text in _ratios(run).items():
        lines.append(GridLine([Styled(each) for each in (title, "", text, *[""] * 5)]))
    titles = ["Case", "Variant", "Figure", "Speed-up", "Rate", "Per dollar", "Count", "Range"]
    show_grid(console, titles, lines, range(2, len(titles)))
    _show_method(method(run), console)
    for note in general:
        console.print(literal(f"Every figure: {note.text}", note.style), soft_wrap=True)


def _ratios(run: Run) -> dict[str, str]:
    cells = (cell for cell in run.row if cell.ratio)
    return {clipped(cell.title): clipped(cell.text) + " ⚠" * bool(cell.findings) for cell in cells}


def _notes(row: Measurement) -> list[Styled]:
    share = number(row.detail.get("ceiling_share"))
    plain = [
        row.answer and f"answer {row.answer}",
        f"{share:.0%} of the ceiling" if share else None,
        bound_text(row),
        str(row.detail.get("note") or ""),
    ]
    said = [
        *((f"⚠ {each.text}", "yellow") for each in remarks(row)),
        (row.reason, "red" if row.status == "failed" else "dim"),
        (joined(plain, "; "), "dim"),
    ]
    return list(dict.fromkeys(Styled(clipped(note, 240), style) for note, style in said if note))


def show_runs(results: Sequence[Result], console: Console) -> None:
    """The figures of several runs, with a column for each. The caller says why one is not complete."""
    suites = defaultdict(list)
    for result in results:
        suites[result.run.suite].append(result)
    for group in suites.values():
        if len(group) == 1:
            show(group[0].run, console, reason=False)
        else:
            _show_side_by_side(group, console)


def _show_side_by_side(results: Sequence[Result], console: Console) -> None:
    columns = [tall.column_of(result.stack, result.run) for result in results]
    names, found = tall.titles(columns), list(tall.lines(columns))
    heading = joined(part for _, run in results for part in (run.suite, run.profile, commit(run)))
    console.print(literal(clipped(heading), "bold"))
    lines = []
    for line in found:
        labels = (Styled(clipped(each)) for each in (*line.key, line.unit))
        lines.append(GridLine([*labels, *map(_cell, line.points)]))
        # Below the figure, since a terminal has no room for three columns a card.
        for part in ("rate", "per_dollar"):
            if unit := line.unit_of(part):
                rates = (each and getattr(each, part) for each in line.points)
                cells = ["", "", unit, *(digits(rate.value) if rate else "" for rate in rates)]
                lines.append(GridLine([Styled(cell, "dim") for cell in cells]))
    ratios = [_ratios(result.run) for result in results]
    for title in dict.fromkeys(title for each in ratios for title in each):
        lines.append(GridLine([Styled(cell) for cell in (title, "", "", *(each.get(title, "") for each in ratios))]))
    show_grid(console, ["Case", "Variant", "Unit", *names], lines, range(3, 3 + len(names)))
    _show_method(tall.methods(columns, names), console)
    for note in tall.notes(found, names):
        console.print(literal(clipped(f"⚠ {note}", 400), "yellow"), soft_wrap=True)
    for note in tall.bounds(found, names):
        _show_method(note, console)
    for name, result in zip(names, results, strict=True):
        for note in notes(result.run.row):
            _show_method(f"{name}, {note}", console)
        if trouble(result.run):
            console.print(literal(f"{clipped(name)} is {standing(result.run)}", "bold red"))


def _cell(point: tall.Point | None) -> Styled:
    if not point:
        return Styled("")
    speedup = f" ({tall.speedup_text(point.speedup)})" if point.speedup else ""
    return Styled(tall.text(point) + speedup, _STYLES[point.status])
