"""Each card's latest figures: the one choice of runs that every chart, table and export shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import quantiles

from gpubench.bench.results.figures import headline, remarks
from gpubench.bench.results.folder import read
from gpubench.bench.results.history import NOT_THE_CARDS, middle
from gpubench.bench.results.survey import Figure, Summary, Work, works
from gpubench.harness.record.schema import Measurement, Run


@dataclass(frozen=True)
class Latest:
    """A card's rows of one work, all from one run."""

    work: Work
    summary: Summary
    run: Run
    indices: list[int]

    @property
    def card(self) -> str:
        return self.summary.card

    @cached_property
    def rows(self) -> list[Measurement]:
        return [self.run.measurements[index] for index in self.indices]

    @cached_property
    def lead(self) -> Measurement | None:
        """The card's figure: its best variant."""
        return headline(self.rows)

    def index(self, row: Measurement) -> int:
        return next(index for index in self.indices if self.run.measurements[index] is row)

    def is_doubtful(self, row: Measurement) -> bool:
        return bool(remarks(row)) or self.summary.status != "complete"


def is_the_cards(row: Measurement) -> bool:
    """A figure above zero that no finding puts down to something else, such as a neighbour."""
    return 1e-100 < (row.value or 0) < 1e100 and NOT_THE_CARDS.isdisjoint(each.kind for each in row.findings)


def quartiles(row: Measurement) -> tuple[float, float] | None:
    if len(row.samples) < 2:
        return None
    low, _, high = quantiles(row.samples, method="inclusive")
    return low, high


def latest(runs: Sequence[Summary], rank: Mapping[str, int], damaged: list[str]) -> list[Latest]:
    """Of the latest sources' last day, the run with the middle figure. The old side of an --against comes last."""
    chosen: dict[tuple[str, Work], list[Summary]] = {}
    for run in sorted(runs, key=lambda run: (not run.baseline, rank[run.version], run.started, run.name), reverse=True):
        session = _session(run)
        for work in run.works:
            repeats = chosen.setdefault((run.card, work), [])
            if not repeats or _session(repeats[0]) == session:
                repeats.append(run)
    wanted: dict[Path, tuple[Summary, set[Work]]] = {}
    for (_, work), repeats in chosen.items():
        taken = [(run, _best(run.works[work])) for run in reversed(repeats) if run.works[work]]
        summary = middle(taken)[0] if taken else repeats[0]
        wanted.setdefault(summary.path, (summary, set()))[1].add(work)
    found = defaultdict(list)
    for path, record in read(wanted, damaged):
        summary, kept = wanted[path]
        for work, indices in works(record).items():
            if work in kept:
                found[summary.card].append(Latest(work, summary, record, indices))
    return [each for card in sorted(found) for each in found[card]]


def _session(run: Summary) -> tuple[str, bool, str, str, bool]:
    return run.commit, run.dirty, run.bundle or run.version, run.started[:10], run.baseline


def _best(figures: list[Figure]) -> Figure:
    sign = -1 if figures[0].better == "lower" else 1
    return max(figures, key=lambda each: (each.value is not None, sign * (each.value or 0)))
