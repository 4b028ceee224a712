"""Each figure by commit for each card, and where it changed. Pure. See docs/history.md."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from gpubench.bench.results import commits, steps
from gpubench.bench.results.figures import joined
from gpubench.bench.results.pairs import BETWEEN_RUNS, SAME_WITHIN
from gpubench.bench.results.survey import Figure, Summary, Work
from gpubench.bench.results.table import clipped
from gpubench.harness.record.row import figure as digits

HOST_CPU_NOISE = 0.05
NOT_THE_CARDS = frozenset({"neighbour", "above-peak", "wrong-card", "mixed"})
_HELD_BACK = frozenset({"throttled", "power-capped"})
_CONTROL = "beside "

Taken = tuple[Summary, Figure]


class Point(Struct, gc=False):
    """One version of the sources on one day: the middle one of its runs."""

    run: Summary
    figure: Figure
    count: int
    baseline: str = ""  # the version that was measured on the same pod
    over_baseline: float = 0.0  # the logarithm of their ratio
    adjusted: float | None = None  # the figure with its host's share taken out, where that can be told


class Change(NamedTuple):
    series: "Series"
    at: Point
    previous: Point
    before: float
    after: float
    cause: steps.Cause

    @property
    def speed(self) -> float:
        return self.before / self.after if self.at.figure.better == "lower" else self.after / self.before

    @property
    def verdict(self) -> str:
        if self.at.figure.better is None:
            return "changed"
        return "faster" if self.speed > 1 else "slower"

    @property
    def percent(self) -> str:
        return f"{self.after / self.before - 1:+.1%}"


@dataclass
class Series:
    card: str
    work: Work
    variant: str
    unit: str
    points: list[Point]
    control: str = ""  # what tells the host's share
    changes: list[Change] = field(default_factory=list)
    doubts: list[tuple[Point, str]] = field(default_factory=list)  # steps that no commit explains

    @property
    def name(self) -> str:
        return joined([str(self.work), clipped(self.variant, 80)])


class History(NamedTuple):
    series: list[Series]
    changes: list[Change]  # the latest commit first, and then the largest
    subjects: Mapping[str, str]


def trace(runs: Sequence[Summary], subjects: Mapping[str, str]) -> History:
    """`subjects` are of the commits that git knows, parents first."""
    rank = commits.ranks(runs, subjects)
    several = {(run.card, work) for run in runs for work, figures in run.works.items() if len(figures) > 1}
    points: dict[tuple[str, Work, str], list[Point]] = defaultdict(list)
    for group, baselines in _sessions(runs, rank):
        card, paired = group[0].card, _by_figure(baselines, several)
        for (work, variant), taken in _by_figure(group, several).items():
            point = Point(*middle(taken), len(taken))
            if paired:
                _pair(point, taken, paired.get((work, variant), []))
            points[card, work, variant].append(point)
    found = [each for key, listed in points.items() for each in _by_unit(*key, listed)]
    for series in found:
        _judge(series)
    changes = [change for series in found for change in series.changes]
    changes.sort(key=lambda change: (-rank[change.at.run.version], -abs(math.log(change.speed))))
    return History(found, changes, subjects)


def middle(taken: list[Taken]) -> Taken:
    """The run with the median figure, unless the last of them failed."""
    if len(taken) == 1 or taken[-1][1].value is None:
        return taken[-1]
    sound = [each for each in taken if NOT_THE_CARDS.isdisjoint(each[1].findings)] or taken
    sound = sorted((each for each in sound if each[1].value is not None), key=lambda each: each[1].value or 0)
    return sound[(len(sound) - 1) // 2] if sound else taken[-1]


def _sessions(runs: Iterable[Summary], rank: Mapping[str, int]) -> list[tuple[list[Summary], list[Summary]]]:
    """In order: the runs of one version on one card and day, and the baseline's runs that were made beside them."""
    groups: dict[tuple[int, str, str], list[Summary]] = defaultdict(list)
    on_pod: dict[tuple[str, str], list[Summary]] = defaultdict(list)
    runs = sorted(runs, key=lambda run: (run.started, run.name))
    measured = {(run.version, run.card, run.suite) for run in runs if not run.baseline}
    for run in runs:
        on_pod[run.pod, run.suite].append(run)
        # A version that is only ever a baseline is one point, however often it served.
        if not run.baseline or (run.version, run.card, run.suite) not in measured:
            groups[rank[run.version], "" if run.baseline else run.started[:10], run.card].append(run)
    beside: dict[str, list[Summary]] = defaultdict(list)
    for listed in on_pod.values():
        # The rounds alternate, so a run of the new side always stands next to one of the old.
        for index, run in enumerate(listed):
            near = [each for each in listed[max(0, index - 1) : index + 2] if each.baseline and not run.baseline]
            beside[str(run.path)] = [each for each in near if each.version != run.version][:1]
    return [(group, [each for run in group for each in beside[str(run.path)]]) for _, group in sorted(groups.items())]


def _by_figure(runs: list[Summary], several: set[tuple[str, Work]]) -> dict[tuple[Work, str], list[Taken]]:
    """A work's only variant keeps its history when it is renamed."""
    found = defaultdict(list)
    for run in runs:
        for work, figures in run.works.items():
            named = (run.card, work) in several
            for figure in figures:
                found[work, figure.variant if named else ""].append((run, figure))
    return found


def _pair(point: Point, taken: list[Taken], baselines: list[Taken]) -> None:
    usable = [(run, figure) for run, figure in baselines if _is_sound(figure) and figure.unit == point.figure.unit]
    if not usable:
        return
    last = usable[-1][0]
    old = [figure.value or 0 for run, figure in usable if (run.pod, run.version) == (last.pod, last.version)]
    if new := [figure.value or 0 for run, figure in taken if run.pod == last.pod and _is_sound(figure)]:
        point.baseline, point.over_baseline = last.version, math.log(median(new)) - math.log(median(old))


def _is_sound(figure: Figure) -> bool:
    return 1e-100 < (figure.value or 0) < 1e100 and NOT_THE_CARDS.isdisjoint(figure.findings)


def _by_unit(card: str, work: Work, variant: str, points: list[Point]) -> list[Series]:
    """Figures in another unit, or timed in another way, are another series."""
    scales = dict.fromkeys((each.figure.unit, each.figure.method) for each in points if each.figure.value is not None)
    if len(scales) == 1:
        return [Series(card, work, variant, clipped(unit, 40), points) for unit, _ in scales]
    several = len({method for _, method in scales}) > 1
    return [
        Series(
            card,
            work,
            joined([variant, method if several else None]),
            clipped(unit, 40),
            [each for each in points if (each.figure.unit, each.figure.method) == (unit, method)],
        )
        for unit, method in scales
    ]


def _judge(series: Series) -> None:
    points = [point for point in series.points if _is_sound(point.figure)]
    if len(points) < 2:
        return
    on_host = points[-1].figure.on_host
    noise = (HOST_CPU_NOISE if on_host else BETWEEN_RUNS) / math.sqrt(median(point.count for point in points))
    raw = [math.log(point.figure.value or 0) for point in points]
    levels, hosts = _without_hosts(series, points, raw, noise)
    # A ratio has the noise of both its terms.
    for step in steps.find(levels, hosts, noise * math.sqrt(2) if series.control else noise, on_host=on_host):
        left, right = slice(step.start, step.at), slice(step.at, step.end)
        before, after = median(levels[left]), median(levels[right])
        at, previous = points[step.at], points[step.at - 1]
        # A new release of the competitor moves the ratio, but not our own figure.
        by_competitor = hosts[step.at].startswith(_CONTROL) and not at.baseline
        if by_competitor and (median(raw[right]) - median(raw[left])) / (after - before) < 1 / 3:
            continue
        change = Change(series, at, previous, math.exp(before), math.exp(after), step.cause)
        if step.cause == "host" or at.run.version == previous.run.version:
            moved = f"went from {digits(change.before)} to {digits(change.after)} {series.unit}"
            series.doubts.append((at, f"{moved} with the host or the day, and not with the sources"))
        elif at.run.bundle and at.run.bundle == previous.run.bundle:
            series.changes.append(change._replace(cause="host"))
        elif _held_back(points[left]) != _held_back(points[right]):
            series.changes.append(change._replace(cause="code or host"))
        else:
            series.changes.append(change)


def _held_back(points: list[Point]) -> bool:
    return 2 * sum(not _HELD_BACK.isdisjoint(point.figure.findings) for point in points) > len(points)


def _without_hosts(
    series: Series, points: list[Point], raw: list[float], noise: float
) -> tuple[list[float], list[str]]:
    """Each level as a ratio to what ran beside it, and a name that is equal where such levels are comparable."""
    levels, hosts = raw[:], [point.run.machine for point in points]
    # On one machine a control would add its own noise, and take nothing away.
    if len(set(hosts)) == 1:
        return levels, hosts
    for index, point in enumerate(points):
        if point.figure.control:
            levels[index] -= math.log(point.figure.control_value)
            hosts[index], series.control = _CONTROL + point.figure.control, clipped(point.figure.control, 80)
    if ratios := [point.over_baseline for point in points if point.baseline]:
        # Where each commit is held against the one before, adding up the ratios would add up their noise too.
        real = max(SAME_WITHIN, steps.SIGNIFICANT * max(noise * math.sqrt(2), steps.scatter(ratios)))
        anchors = {point.run.version: (levels[index], hosts[index]) for index, point in enumerate(points)}
        for index, point in enumerate(points):
            if point.baseline in anchors:
                base, hosts[index] = anchors[point.baseline]
                levels[index], series.control = base + point.over_baseline, "the baseline"
                anchors[point.run.version] = levels[index] if abs(point.over_baseline) > real else base, hosts[index]
    if series.control:
        offsets = defaultdict(list)
        for host, level, measured in zip(hosts, levels, raw, strict=True):
            offsets[host].append(measured - level)
        typical = {host: median(each) for host, each in offsets.items()}
        for index, point in enumerate(points):
            levels[index] += typical[hosts[index]]
            point.adjusted = math.exp(max(-700, min(700, levels[index])))
    return levels, hosts
