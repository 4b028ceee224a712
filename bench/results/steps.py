"""Where a series of figures steps, and whether the code can be blamed. Pure. See docs/history.md."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from gpubench.bench.results.compare import BETWEEN_MACHINES
from gpubench.bench.results.pairs import SAME_WITHIN

# In standard deviations. Some 1,200 ways to cut 50 commits are tried, so the usual 2 would raise changes all the time.
SIGNIFICANT = 4.0
PENALTY = 3.5  # what asv's fit pays for each step
MARGIN = 2.5  # of one machine's noise, on top of what hosts may differ by
WINDOW = 8  # asv fits stretches this long exactly and then joins them
REACH = 128  # commits that are fitted at once, and that weigh a step on each side
ENOUGH_HOSTS = 3  # on each side, for a step not to be one host's doing

Cause = Literal["code", "code or host", "host"]


class Step(NamedTuple):
    start: int  # of the stretch before it
    at: int
    end: int
    cause: Cause


def scatter(differences: Sequence[float]) -> float:
    """Their standard deviation, by a rule that a few real steps among them do not move."""
    sizes = sorted(map(abs, differences))
    if len(sizes) < 6:
        return sizes[0] if len(sizes) > 2 else 0.0
    return 1.4826 * median(sizes)


def find(levels: Sequence[float], hosts: Sequence[str], least_noise: float, *, on_host: bool = False) -> list[Step]:
    """`levels` are logarithms. Those with the same entry in `hosts` owe none of their difference to a machine."""
    if len(levels) < 2 or max(levels) - min(levels) < SAME_WITHIN:
        return []
    noise = max(least_noise, scatter([b - a for a, b in pairwise(levels)]) / math.sqrt(2))
    # Hosts' CPUs differ without bound.
    allowance = math.inf if on_host else -math.log1p(-BETWEEN_MACHINES)

    def weigh(left: range, right: range) -> tuple[float, Cause]:
        """The step as a multiple of the least that counts."""
        left, right = left[-REACH:], right[:REACH]
        before, after = levels[left.start : left.stop], levels[right.start : right.stop]
        if (size := _size(before, after)) < SAME_WITHIN:
            return size, "host"
        sides: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for side, indices in enumerate((left, right)):
            for index in indices:
                sides[hosts[index]][side].append(levels[index])
        shared = min((pair for pair in sides.values() if all(pair)), key=lambda pair: _error(*pair), default=None)
        within = _size(*shared) / max(SAME_WITHIN, SIGNIFICANT * noise * _error(*shared)) if shared else 0
        if within >= 1:
            return within, "code"
        error = _error(before, after)
        across = size / max(allowance + MARGIN * least_noise * error, SIGNIFICANT * noise * error)
        fewest = min(len({hosts[index] for index in side}) for side in (left, right))
        return max(within, across), "code" if fewest >= ENOUGH_HOSTS else "code or host"

    def weigh_edge(index: int) -> tuple[float, Cause]:
        return weigh(range(edges[index - 1], edges[index]), range(edges[index], edges[index + 1]))

    edges = [0, *_fitted(list(levels), PENALTY * noise)]
    weights = [weigh_edge(index) for index in range(1, len(edges) - 1)]
    while weights and min(weights)[0] < 1:
        weakest = weights.index(min(weights))
        del weights[weakest], edges[weakest + 1]
        for index in range(max(0, weakest - 1), min(len(weights), weakest + 1)):
            weights[index] = weigh_edge(index + 1)
    steps = [Step(edges[at], edges[at + 1], edges[at + 2], cause) for at, (_, cause) in enumerate(weights)]
    # A stretch that only its own hosts saw, between two that agree, is those hosts' doing.
    for index, (first, second) in enumerate(pairwise(steps[:])):
        unproven = "code" not in (first.cause, second.cause)
        if unproven and weigh(range(first.start, first.at), range(second.at, second.end))[0] < 1:
            steps[index : index + 2] = first._replace(cause="host"), second._replace(cause="host")
    return steps


def _fitted(levels: list[float], penalty: float) -> list[int]:
    """Where the stretches of the best flat-by-pieces fit end."""
    from asv.step_detect import get_mu_dist, merge_pieces, solve_potts

    ends = []
    # The fit's time grows faster than its input. Where two parts meet there is no step, and weighing removes that end.
    for start in range(0, len(levels), REACH):
        part = levels[start : start + REACH]
        weights = [1.0] * len(part)
        distances = get_mu_dist(part, weights)
        pieces = solve_potts(part, weights, penalty, max_size=WINDOW, mu_dist=distances)
        ends += [start + end for end in merge_pieces(penalty, *pieces, distances, WINDOW)[0]]
    return ends


def _size(before: Sequence[float], after: Sequence[float]) -> float:
    return abs(median(after) - median(before))


def _error(before: Sequence[float], after: Sequence[float]) -> float:
    """Of the difference of their medians, for a noise of 1. The median of many is a quarter less sure than a mean."""
    return math.sqrt(sum((1.0 if len(side) < 3 else 1.25**2) / len(side) for side in (before, after)))
