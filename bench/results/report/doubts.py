"""What should be doubted?"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpubench.bench.results.figures import joined, remarks, variant_name
from gpubench.bench.results.history import History
from gpubench.bench.results.latest import Latest
from gpubench.bench.results.report.blocks import Cell, Question, Table, View, address, counted, listed
from gpubench.bench.results.survey import Summary, Work
from gpubench.bench.results.table import clipped
from gpubench.harness.record.schema import Run

TITLE = "What to doubt?"


class Remark(NamedTuple):
    """What one run says against some of its rows."""

    rows: list[int]
    subject: str
    text: str
    grave: bool


class Doubt(NamedTuple):
    subject: str
    text: str
    href: str
    run: Summary | None
    grave: bool  # there is no figure, or a wrong one
    shown: bool  # it concerns a card's latest figures


def remarks_of(run: Run, works: Mapping[Work, list[int]]) -> list[Remark]:
    """What several rows have in common is said once."""
    found: dict[tuple[str, bool], list[tuple[int, str]]] = defaultdict(list)
    for work, indices in works.items():
        for index in indices:
            row = run.measurements[index]
            if row.findings or row.status == "failed" or row.detail.get("checked") is False:
                subject = index, clipped(joined([str(work), variant_name(row, run)]), 160)
                for finding in remarks(row):
                    found[clipped(finding.text), False].append(subject)
                if row.status == "failed":
                    found[clipped(f"failed: {row.reason}"), True].append(subject)
    return [
        Remark([index for index, _ in rows], listed((name for _, name in rows), 2), text, grave)
        for (text, grave), rows in found.items()
    ]


def gather(
    runs: Sequence[tuple[Summary, list[Remark]]],
    found: Iterable[Latest],
    history: History,
    others: Iterable[Doubt],
    damaged: list[str],
) -> list[Doubt]:
    """Those that concern the latest figures first, and then the gravest. `runs` are newest first."""
    shown: dict[str, set[int]] = defaultdict(set)
    for latest in found:
        shown[latest.summary.name].update(latest.indices)
    newest = {(run.card, run.suite): run.name for run, _ in reversed(runs)}
    doubts = [Doubt("A record is left out", problem, "", None, True, True) for problem in dict.fromkeys(damaged)]
    for run, said in runs:
        rows = shown.get(run.name, set())
        if run.trouble:
            current = bool(rows) or newest[run.card, run.suite] == run.name
            subject = f"The {run.suite or 'whole'} run is {run.status.lower().replace('no figures', 'without figures')}"
            doubts.append(Doubt(subject, run.trouble, address("run", run.name), run, True, current))
        for each in said:
            href = address("figure", run.name, each.rows[0])
            doubts.append(Doubt(each.subject, each.text, href, run, each.grave, not rows.isdisjoint(each.rows)))
    for series in history.series:
        for point, text in series.doubts:
            href = address("history", series.card, *series.work)
            doubts.append(Doubt(series.name, text, href, point.run, False, point is series.points[-1]))
    return sorted([*doubts, *others], key=lambda doubt: (not doubt.shown, not doubt.grave))


def question(doubts: list[Doubt], run_count: int) -> Question:
    if not doubts:
        answer = f"Nothing to doubt in {counted(run_count, 'run')}."
        why = "Every run ended well, and no figure has a finding, such as throttling, noise or a neighbour on the card."
        return Question(TITLE, Cell("Nothing", tone="good"), False, [View("#doubts", answer, [], [why])])
    shown = sum(doubt.shown for doubt in doubts)
    earlier = f", and {len(doubts) - shown:,} in other runs" if shown < len(doubts) else ""
    answer = f"{counted(shown, 'thing') if shown else 'Nothing'} to doubt in the latest figures{earlier}."
    rows: list[list[Cell | str]] = [
        [
            Cell(doubt.subject, doubt.href),
            Cell(doubt.text, tone="bad" if doubt.grave else "warn"),
            doubt.run.card if doubt.run else "",
            Cell(doubt.run.name, address("run", doubt.run.name)) if doubt.run else "",
            "latest" if doubt.shown else "other",
        ]
        for doubt in doubts
    ]
    view = View("#doubts", answer, [Table("Every doubt", ["What", "Why", "Card", "Run", "Figures"], rows)])
    grave = any(doubt.grave and doubt.shown for doubt in doubts)
    brief = Cell(counted(len(doubts), "doubt"), tone="bad" if grave else "warn")
    return Question(TITLE, brief, True, [view])
