"""Did it change, and where?"""

import math
from collections import defaultdict
from collections.abc import Mapping

from gpubench.bench.results.figures import joined
from gpubench.bench.results.history import Change, History, Point, Series
from gpubench.bench.results.history_view import amount, conclusion, describe
from gpubench.bench.results.report.blocks import Block, Cell, Question, Table, Trend, View, address, counted
from gpubench.bench.results.report.curves import DIRECTIONS

TITLE = "Did it change?"

_TONES = {"faster": "good", "slower": "bad", "changed": "warn"}


def question(history: History, places: Mapping[str, int]) -> Question:
    """`places` are the runs' numbers in the page's list of them."""
    series = [each for each in history.series if len(each.points) > 1]
    if not series:
        how = "Measure again after a commit, or both versions on one pod: fab run --against main"
        view = View("#history", "No figure has been measured at two commits yet.", [], [how])
        return Question(TITLE, Cell("No history yet", tone="soft"), False, [view])
    by_work = defaultdict(list)
    for each in series:
        by_work[_address(each)].append(each)
    changes = history.changes
    lead = changes[0].series if changes else max(series, key=lambda each: (len(each.doubts), len(each.points)))
    blocks: list[Block] = [_trend(lead, places, listed=len(series) == 1)]
    blocks += [_changes(history)] if changes else []
    blocks += [_overview(series)] if len(series) > 1 else []
    views = [View("#history", conclusion(history), blocks, _notes([lead]))]
    for href, group in by_work.items():
        latest = [change for each in group for change in each.changes[-1:]]
        answer = (
            describe(latest[0]) if latest else f"No change in the code's speed: {group[0].work} on {group[0].card}."
        )
        views.append(View(href, answer, [_trend(each, places, listed=True) for each in group], _notes(group)))
    if not changes:
        return Question(TITLE, Cell("No change in the code"), True, views)
    first = changes[0]
    alike = len({(each.verdict, each.at.run.version) for each in changes}) == 1
    said = f"{first.verdict.capitalize()} at {first.at.run.revision}" if alike else counted(len(changes), "change")
    brief = Cell(said, tone="bad" if any(each.verdict == "slower" for each in changes) else _TONES[first.verdict])
    return Question(TITLE, brief, True, views)


def _address(series: Series) -> str:
    return address("history", series.card, *series.work)


def _notes(group: list[Series]) -> list[str]:
    notes = [f"⚠ At {point.run.revision} it {text}." for each in group for point, text in each.doubts[-3:]]
    if control := next((each.control for each in group if each.control), None):
        return [*notes, f"The line takes out each host's share, by the ratio to {control} on the same pod."]
    if len({point.run.machine for each in group for point in each.points}) > 1:
        notes.append("These ran on several machines, so a step of about 5% or less is put down to the host.")
    return notes


def _trend(series: Series, places: Mapping[str, int], listed: bool) -> Trend:
    points = [
        (
            places[each.run.name],
            each.figure.row,
            each.figure.value,
            each.adjusted and float(f"{each.adjusted:.6g}"),
            bool(each.figure.findings or each.run.trouble),
        )
        for each in series.points
    ]
    at = {id(point): index for index, point in enumerate(series.points)} if series.changes else {}
    changes = [(at[id(each.at)], each.percent, _TONES[each.verdict]) for each in series.changes]
    about = joined([series.card, DIRECTIONS[series.points[-1].figure.better]], ", ")
    return Trend(series.name, about, series.unit, series.card, points, changes, listed)


def _changes(history: History) -> Table:
    def row(change: Change) -> list[Cell | str]:
        series, run = change.series, change.at.run
        return [
            Cell(series.name, _address(series)),
            series.card,
            Cell(f"{run.revision} {history.subjects.get(run.commit, '')}".strip(), address("run", run.name)),
            *(Cell(amount(value, series.unit), order=value) for value in (change.before, change.after)),
            Cell(f"{change.percent} {change.verdict}", order=change.speed, tone=_TONES[change.verdict]),
            change.cause,
        ]

    titles = ["Figure", "Card", "First seen at", "Before", "After", "Change", "Cause"]
    return Table("Changes", titles, [row(change) for change in history.changes])


def _overview(series: list[Series]) -> Table:
    def cell(point: Point, unit: str) -> Cell:
        value, href = point.figure.value, address("figure", point.run.name, point.figure.row)
        doubtful = bool(point.figure.findings or point.run.trouble)
        return Cell(amount(value, unit) + " ⚠" * doubtful, href, value, "warn" * doubtful)

    def paired(point: Point) -> Cell | str:
        change = math.expm1(point.over_baseline)
        return Cell(f"{change:+.1%}", order=change) if point.baseline else ""

    rows: list[list[Cell | str]] = [
        [
            Cell(each.name, _address(each)),
            each.card,
            Cell(str(len(each.points)), order=len(each.points)),
            cell(each.points[0], each.unit),
            cell(each.points[-1], each.unit),
            paired(each.points[-1]),
            Cell(str(len(each.changes)), order=len(each.changes)) if each.changes else "",
        ]
        for each in series
    ]
    titles = ["Figure", "Card", "Commits", "First", "Latest", "Latest against its baseline", "Changes"]
    return Table("Every figure with a history", titles, rows)
