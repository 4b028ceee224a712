"""What each pod of a run does: one workload once, or two versions of it in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpubench.bench.bundle.workload import Workload
from gpubench.bench.results.compare import another_round, compare
from gpubench.bench.results.intervals import FIRST_LOOK, MAX_ROUNDS
from gpubench.bench.results.verdict import Comparison
from gpubench.bench.run.collect import Collected
from gpubench.harness.record.schema import Run

USUAL_ROUNDS = 4


@dataclass(frozen=True)
class Schedule:
    ours: Workload
    baseline: Workload | None = None
    rounds: int | None = None  # None leaves it to the limit, if there is one
    slower_limit: float | None = None

    @property
    def versions(self) -> list[Workload]:
        return [self.baseline, self.ours] if self.baseline else [self.ours]

    @property
    def until_decided(self) -> bool:
        return self.slower_limit is not None and self.rounds is None

    @property
    def least_rounds(self) -> int:
        """Those that the budget must pay for."""
        return FIRST_LOOK if self.until_decided else self.most_rounds

    @property
    def most_rounds(self) -> int:
        return 1 if not self.baseline else MAX_ROUNDS if self.until_decided else self.rounds or USUAL_ROUNDS

    @property
    def disk_gb(self) -> int | None:
        stated = [pack.manifest.disk_gb for each in self.versions for pack in each.plan.packs.values()]
        return max(filter(None, stated), default=None)

    def in_round(self, number: int) -> list[Workload]:
        """From 1. AB, BA, AB: a card that warms or drifts then favours neither side."""
        return self.versions if number % 2 else self.versions[::-1]

    def minutes(self, has_card: bool, rounds: int) -> float:
        return sum(_minutes(each, has_card, rounds) for each in self.versions)

    def run_minutes(self, version: Workload, has_card: bool, number: int) -> float:
        """One run's part of that: only a version's first round sets up and builds."""
        return _minutes(version, has_card, number) - _minutes(version, has_card, number - 1)

    def wants_more(self, results: Sequence[Collected]) -> bool:
        """After a whole round."""
        if self.until_decided and self.slower_limit is not None:
            return another_round(*self._sides(results), self.slower_limit)
        return len(results) < self.most_rounds * len(self.versions)

    def verdict(self, results: Sequence[Collected]) -> Comparison | None:
        before, after = self._sides(results) if self.baseline else ([], [])
        return compare(before, after, self.slower_limit, sequential=self.until_decided) if before and after else None

    def _sides(self, results: Sequence[Collected]) -> tuple[list[Run], list[Run]]:
        order = (version for number in range(1, len(results) + 1) for version in self.in_round(number))
        done = [(version, result.run) for version, result in zip(order, results, strict=False)]
        before, after = ([run for version, run in done if run and version is side] for side in self.versions)
        return before, after


def _minutes(version: Workload, has_card: bool, rounds: int) -> float:
    profile = version.request.profile_for("gpu" if has_card else "cpu")
    return version.plan.minutes(profile, rounds) if rounds else 0.0
