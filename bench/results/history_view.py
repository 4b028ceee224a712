"""A history in words, and as Markdown, JSON or for the terminal."""

from collections.abc import Iterator
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from gpubench.bench.results.history import Change, History, Point, Series
from gpubench.bench.results.table import literal
from gpubench.harness.record import markdown
from gpubench.harness.record.row import figure as digits

MAX_LISTED = 3  # series, for each of their commits to get a line
MAX_SHOWN = 100  # lines of one table in the terminal
TREND_POINTS = 24

CAUSES = {
    "code": "the code",
    "code or host": "the code or the host: --against would tell",
    "host": "not the code: the same files were uploaded",
}
_BLOCKS = "▁▂▃▄▅▆▇█"

Grid = tuple[str, list[str], list[list[str]]]


def amount(value: float | None, unit: str) -> str:
    return "failed" if value is None else f"{digits(value)} {unit}".rstrip()


def describe(change: Change) -> str:
    series = change.series
    moved = f"{digits(change.before)} to {amount(change.after, series.unit)}"
    unsure = "" if change.cause == "code" else f" The cause is {CAUSES[change.cause]}."
    verb = "changed" if change.verdict == "changed" else f"got {change.verdict}"
    return f"{series.name} on {series.card} {verb} at {change.at.run.revision}: {moved} ({change.percent}).{unsure}"


def conclusion(history: History) -> str:
    versions = len({point.run.version for series in history.series if series.points[1:] for point in series.points})
    if history.changes:
        count = len(history.changes)
        return describe(history.changes[0]) + (f" It is one of {count} changes." if count > 1 else "")
    if not versions:
        return "No figure has been measured at two commits yet."
    return f"No change in the code's speed over {versions} version{'s' * (versions > 1)}."


def _trend(series: Series) -> str:
    """Scaled to at least a fifth of the figure, so that noise looks flat."""
    values = [point.adjusted or point.figure.value for point in series.points[-TREND_POINTS:]]
    known = [value for value in values if value is not None] or [0]
    span = max(max(known) - min(known), 0.2 * abs(max(known))) or 1
    low = min(min(known), max(known) - 4.3 / 7 * span)
    return "".join(
        "x" if value is None else _BLOCKS[min(7, int(7 * (value - low) / span + 0.5) if span < 1e300 else 0)]
        for value in values
    )


def _grids(history: History) -> Iterator[Grid]:
    several = len({series.card for series in history.series}) > 1
    if len(history.series) <= MAX_LISTED:
        for series in history.series:
            changes = {id(change.at): f"{change.percent} {change.verdict}" for change in series.changes}
            titles = ["Commit", "Date", "Figure", *["Without the host"] * bool(series.control), "Change", "Subject"]
            rows = [
                [
                    point.run.revision,
                    point.run.started[:10],
                    amount(point.figure.value, series.unit) + _flag(point),
                    *[digits(point.adjusted) if point.adjusted else ""] * bool(series.control),
                    changes.get(id(point), ""),
                    history.subjects.get(point.run.commit, ""),
                ]
                for point in reversed(series.points)
            ]
            yield f"{series.name} on {series.card}", titles, rows
    else:
        rows = [
            [
                *[series.card] * several,
                series.name,
                str(len(series.points)),
                *(amount(point.figure.value, series.unit) + _flag(point) for point in _ends(series)),
                _trend(series),
            ]
            for series in sorted(history.series, key=lambda series: not series.changes)
        ]
        titles = [*["Card"] * several, "Figure", "Commits", "First", "Latest", "Trend"]
        yield "Every figure (choose one with --pack and --case to see its commits)", titles, rows
    if history.changes:
        rows = [
            [
                f"{change.at.run.revision} {history.subjects.get(change.at.run.commit, '')}".strip(),
                *[change.series.card] * several,
                change.series.name,
                *(amount(value, change.series.unit) for value in (change.before, change.after)),
                f"{change.percent} {change.verdict}",
                change.cause,
            ]
            for change in history.changes
        ]
        yield "Changes", ["Commit", *["Card"] * several, "Figure", "Before", "After", "Change", "Cause"], rows


def _ends(series: Series) -> tuple[Point, Point]:
    return series.points[0], series.points[-1]


def _flag(point: Point) -> str:
    status = [] if point.run.status == "complete" else [f"{point.run.status.lower()} run"]
    return f" ⚠ {', '.join(kinds)}" if (kinds := [*dict.fromkeys(point.figure.findings), *status]) else ""


def _doubts(history: History) -> list[str]:
    return [
        f"{series.name} on {series.card}, at {point.run.revision}: {text}."
        for series in history.series
        for point, text in series.doubts
    ]


def show(history: History) -> None:
    console = Console()
    for heading, titles, rows in _grids(history):
        console.print(literal(heading, "bold"), soft_wrap=True)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title in titles:
            table.add_column(title, overflow="fold")
        for row in rows[:MAX_SHOWN]:
            table.add_row(*map(literal, row))
        more = f"{len(rows) - MAX_SHOWN:,} more lines are in --format md.\n" if len(rows) > MAX_SHOWN else ""
        console.print(table, more, highlight=False)
    for doubt in _doubts(history):
        console.print(literal(f"⚠ {doubt}", "yellow"), soft_wrap=True)
    console.print(literal(conclusion(history), "bold"), soft_wrap=True)


def to_markdown(history: History) -> str:
    blocks = ["# History\n", markdown.escape(conclusion(history)) + "\n"]
    for heading, titles, rows in reversed(list(_grids(history))):
        blocks += [f"## {markdown.escape(heading)}\n", markdown.table(titles, rows)]
    return "\n".join(blocks + [f"- ⚠ {markdown.escape(doubt)}\n" for doubt in _doubts(history)])


def to_json(history: History, damaged: list[str]) -> str:
    def names(series: Series) -> dict[str, Any]:
        return {"name": series.name, "card": series.card, **series.work._asdict()} | {
            "variant": series.variant,
            "unit": series.unit,
            "better": series.points[-1].figure.better,
        }

    def points(series: Series) -> list[dict[str, Any]]:
        return [
            {
                "commit": point.run.commit or None,
                "dirty": point.run.dirty,
                "started": point.run.started,
                "run": point.run.name,
                "value": point.figure.value,
                "adjusted": point.adjusted,
                "findings": point.figure.findings,
            }
            for point in series.points
        ]

    found = {
        "format": 1,
        "series": [
            # Encoded one at a time, so that a million points are never a million objects at once.
            msgspec.Raw(msgspec.json.encode(names(each) | {"control": each.control or None, "points": points(each)}))
            for each in history.series
        ],
        "changes": [
            {"commit": change.at.run.commit or None, "previous": change.previous.run.commit or None}
            | names(change.series)
            | {"before": change.before, "after": change.after, "verdict": change.verdict, "cause": change.cause}
            | {"run": change.at.run.name}
            for change in history.changes
        ],
        "doubts": _doubts(history),
        "damaged": damaged,
    }
    return msgspec.json.encode(found).decode() + "\n"
