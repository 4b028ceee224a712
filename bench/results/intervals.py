"""How far a ratio may be from the truth. Values are natural logarithms. See docs/compare.md."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

MAX_ROUNDS = 20
# Two rounds agree by chance too often, above all where few digits are printed.
FIRST_LOOK = 3
# The chance that one end of an interval is wrong, at a single look.
ERROR = 0.025
# The same for each look from FIRST_LOOK to MAX_ROUNDS. In simulation, together they come to about 5% at most.
ERROR_PER_LOOK = 0.005


class Interval(NamedTuple):
    low: float
    high: float

    def widened(self, by: float) -> "Interval":
        return Interval(self.low - by, self.high + by)


def of_rounds(differences: Sequence[float], rows: int, sequential: bool) -> Interval | None:
    """Student's interval for the mean of paired differences.

    Any one of `rows` can fail a comparison, so they share the error of the upper end. All must pass for it to pass,
    so the lower end needs no such correction.
    """
    if len(differences) < (FIRST_LOOK if sequential else 2):
        return None
    if not sequential:
        return _student(differences, ERROR, rows)
    # Every look's interval holds at once, so more rounds only narrow it, unless they contradict an earlier look.
    mean = statistics.fmean(differences)
    looks = [_student(differences[:count], ERROR_PER_LOOK, rows) for count in range(FIRST_LOOK, len(differences) + 1)]
    standing = [look for look in looks if look.low <= mean <= look.high]
    return Interval(max(look.low for look in standing), min(look.high for look in standing))


def _student(values: Sequence[float], error: float, rows: int) -> Interval:
    count, mean = len(values), statistics.fmean(values)
    standard_error = math.sqrt(sum((value - mean) ** 2 for value in values) / (count - 1) / count)
    return Interval(
        mean - standard_error * t_quantile(error, count - 1),
        mean + standard_error * t_quantile(error / rows, count - 1),
    )


def of_median(logs: Sequence[float]) -> float:
    """The half-width of a 95% interval round the median of one run's samples; infinite for fewer than two."""
    count = len(logs)
    if count < 2:
        return math.inf
    if count < 7:
        low, high = _student(logs, ERROR, 1)
        return (high - low) / 2
    # Order statistics assume no shape, and GPU timings often have two humps or a long tail.
    ordered, middle = sorted(logs), statistics.median(logs)
    rank = max(0, math.floor((count - 1 - 1.96 * math.sqrt(count)) / 2))
    return max(middle - ordered[rank], ordered[-1 - rank] - middle)


@cache
def t_quantile(tail: float, freedom: int) -> float:
    """The t that is exceeded with probability `tail`. Importing SciPy for it would double `fab compare`'s time."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < 1 - 2 * tail else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)), which is a finite series for whole degrees of freedom."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
