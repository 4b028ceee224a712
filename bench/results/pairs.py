"""One figure on both sides of a comparison: whether the two can be compared, and what their ratio says."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpubench.bench.results import intervals
from gpubench.bench.results.figures import better, is_users, number, remarks, timer
from gpubench.bench.results.intervals import Interval
from gpubench.harness.record import units
from gpubench.harness.record.schema import Measurement

SAME_WITHIN = 0.02
# A run's samples share its warm-up, clocks and memory layout, so they understate how far the next run will land.
BETWEEN_RUNS = 0.01

# Findings that say that a figure is not the card's own, or not that of one thing.
_SPOILING = ("neighbour", "above-peak", "wrong-card", "mixed")

Rows = list[Measurement]
Verdict = Literal["faster", "slower", "same", "undecided", "wrong answer", "failed", "unmatched"]


class Method(NamedTuple):
    limit: float | None
    sequential: bool
    rows: int  # that share the risk of a false "slower"
    allowance: float  # for different machines
    same_work: bool  # the same profile


@dataclass
class Pair:
    """`ratio` and `interval` are of speed: above 1, B is better."""

    name: str
    unit: str
    a: float | None
    b: float | None
    judged: bool  # false for competitors and ceilings, which are shown as controls
    on_host: bool = False  # it times the host's CPU, which is too unsteady to hold to a limit
    verdict: Verdict = "undecided"
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    obstacle: str | None = None  # why no number of rounds can decide it
    notes: list[str] = field(default_factory=list)


def is_sustained(row: Measurement) -> bool:
    """A sustained rate and a burst are different figures."""
    return "warm_up" in row.detail


def is_held(rows: Rows) -> bool:
    """Whether a limit applies."""
    return is_users(rows[0]) and not any(row.detail.get("on_host") for row in rows)


def judge(name: str, a: Rows, b: Rows, method: Method) -> Pair:
    """`a` and `b` have a row for each run, oldest first."""
    first = (a + b)[0]
    pair = Pair(name, first.unit or "", None, None, judged=is_users(first))
    pair.on_host = any(row.detail.get("on_host") for row in a + b)
    for side, rows in (("A", a), ("B", b)):
        notes = {finding.kind: finding.text for row in rows for finding in remarks(row)}
        notes |= {row.status: f"{row.status}: {row.reason}" for row in rows if row.value is None}
        pair.notes += [f"{side}: {note}" for note in (notes.values() if rows else ["not measured"])]
    failed = [row for row in a + b if row.status == "failed"]
    a, b = ([row for row in rows if row.value is not None] for rows in (a, b))
    if count := min(len(a), len(b)):
        a, b = a[-count:], b[-count:]
    pair.a, pair.b = (_typical(rows, pair.unit) for rows in (a, b))
    if failed:
        pair.verdict = "wrong answer" if any(row.detail.get("mismatch") for row in failed) else "failed"
    elif not a:
        pair.verdict = "unmatched"
    elif not b:
        pair.obstacle = "B lacks a figure that A has"
    elif _answers_differ(pair, a, b, method):
        pair.verdict = "wrong answer"
    elif obstacle := _without_ratio(a + b, pair.unit):
        pair.obstacle = obstacle
    else:
        sign = 1 if "higher" in map(better, a + b) else -1
        gains = [sign * math.log(_value(y, pair.unit) / _value(x, pair.unit)) for x, y in zip(a, b, strict=True)]
        pair.ratio = _exp(statistics.fmean(gains))
        pair.obstacle = _unlike(a, b, method) or _decide(pair, gains, a, b, method)
    pair.notes += filter(None, [pair.obstacle])
    return pair


def _value(row: Measurement, unit: str) -> float:
    return (row.value or 0) * (units.factor(row.unit or "", unit) or 1)


def _typical(rows: Rows, unit: str) -> float | None:
    """The geometric mean, so that the two sides' figures give the ratio that is shown."""
    values = [_value(row, unit) for row in rows]
    if len(set(values)) > 1 and min(values) > 0:
        return statistics.geometric_mean(values)
    return statistics.median(values) if values else None


def _exp(log: float) -> float:
    return math.exp(min(log, 700))


def _answers_differ(pair: Pair, a: Rows, b: Rows, method: Method) -> bool:
    """Another profile, or a case that shrank to fit its card, asks another question."""
    left, right = (sorted({row.answer for row in rows if row.answer}) for rows in (a, b))
    if not left or not right or len({*left, *right}) == 1:
        return False
    pair.notes.append(f"answers differ: A {', '.join(left)}; B {', '.join(right)}")
    return method.same_work and not _resized(a, b, method)


def _resized(a: Rows, b: Rows, method: Method) -> bool:
    """On one machine and profile, an answer tells whether it is the same job done in another space."""
    sizes = {str(row.detail.get("working_set_bytes")) for row in a + b} - {"None"}
    return len(sizes) > 1 and (method.allowance > 0 or not method.same_work or not any(row.answer for row in a))


def _without_ratio(rows: Rows, unit: str) -> str | None:
    if any(units.factor(row.unit or "", unit) is None for row in rows):
        return f"the units differ: {' and '.join(dict.fromkeys(row.unit or 'none' for row in rows))}"
    if len(printed := dict.fromkeys(str(row.detail.get("printed_unit") or unit) for row in rows)) > 1:
        return f"the printed units differ: {' and '.join(printed)}"
    if len(timers := dict.fromkeys(map(timer, rows))) > 1:
        return f"the timers differ: {' and '.join(timers)}"
    directions = set(map(better, rows)) - {None}
    if not directions:
        return 'its unit does not say which way is better: add better = "lower" or better = "higher" to the metric'
    if len(directions) > 1:
        return "`better` differs"
    return None if all(1e-150 < _value(row, unit) < 1e150 for row in rows) else "a figure is not above zero"


def _unlike(a: Rows, b: Rows, method: Method) -> str | None:
    answers_a, answers_b = ({row.answer for row in rows if row.answer} for rows in (a, b))
    if _resized(a, b, method):
        return "the working sets differ"
    if answers_a and not answers_b:
        return "A has an answer and B has none, so B's work is unchecked"
    if answers_a and len(answers_a | answers_b) > 1:
        return "the profiles differ, and so do the answers"
    if len(set(map(is_sustained, a + b))) > 1:
        return "one is a sustained rate and the other a burst"
    spoilt = [finding.kind for row in a + b for finding in row.findings if finding.kind in _SPOILING]
    return f"a figure has the finding `{spoilt[0]}`" if spoilt else None


def _decide(pair: Pair, gains: list[float], a: Rows, b: Rows, method: Method) -> str | None:
    """Sets the interval and the verdict. Returns the obstacle, where the printed digits are one."""
    mean, rounding = statistics.fmean(gains), _rounding(a) + _rounding(b)
    if len(gains) > 1 or method.sequential:
        interval = intervals.of_rounds(gains, method.rows, method.sequential)
    else:
        interval = _of_single_runs(mean, a[0], b[0], 0 if method.allowance else BETWEEN_RUNS)
    if interval:
        low, high = pair.interval = _speeds(interval.widened(rounding + math.log1p(method.allowance)))
        if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN:
            pair.verdict = "same"
        elif low > 1 or high < 1:
            pair.verdict = "faster" if low > 1 else "slower"
    else:
        pair.notes.append("too few runs or samples for an interval")
    margin = -math.log1p(-(SAME_WITHIN if method.limit is None else method.limit))
    # Rounding does not average out of figures that never change, or that are too coarse to show the limit at all.
    steady = len(gains) >= intervals.FIRST_LOOK and len(set(gains)) == 1
    if abs(mean + margin) < rounding and (rounding >= margin or steady):
        return f"it is printed too coarsely, to within {math.expm1(rounding):.1%} between A and B: print more digits"
    return None


def _speeds(interval: Interval) -> tuple[float, float]:
    return _exp(interval.low), _exp(interval.high)


def _rounding(rows: Rows) -> float:
    """How far, in logarithms, the true figure may be from the printed one."""
    steps = [abs((number(row.detail.get("resolution")) or 0) / (row.value or 1)) for row in rows]
    return -math.log1p(-min(statistics.median(steps), 1) / 2)


def _of_single_runs(gain: float, a: Measurement, b: Measurement, allowance: float) -> Interval | None:
    """With no second run to show the spread between runs, each side's own samples stand in."""
    if min(a.samples + b.samples, default=0) <= 0:
        return None
    width = math.hypot(*(intervals.of_median([math.log(each) for each in row.samples]) for row in (a, b)))
    return Interval(gain, gain).widened(width + math.log1p(allowance)) if math.isfinite(width) else None
