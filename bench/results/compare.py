"""Is B faster than A? Pure: records in, ratios with intervals and verdicts out. See docs/reports.md."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpubench.bench.results.figures import (
    Benchmark,
    benchmarks,
    card_name,
    headline,
    machine,
    remarks,
    settings,
    standing,
    trouble,
)
from gpubench.errors import GpubenchError
from gpubench.harness.record.schema import Measurement, Run

SAME_WITHIN = 0.02
# A run's samples share its warm-up, clocks and memory layout, so they understate how far the next run will land.
BETWEEN_RUNS = 0.01
BETWEEN_MACHINES = 0.05

# Findings that say that a figure is not the card's own.
_SPOILING = ("neighbour", "above-peak", "wrong-card")
# Student's t, two-sided at 95%, from 1 degree of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571)

Verdict = Literal["faster", "slower", "same", "undecided", "wrong answer", "failed", "unmatched"]

_CONDITIONS: dict[str, Callable[[Run], Any]] = {
    "card": card_name,
    "driver": lambda run: run.device.get("driver"),
    "toolkit": lambda run: run.device.get("toolkit"),
    "power limit (W)": lambda run: run.device.get("limit_watts"),
    "host": lambda run: run.host.get("name"),
    "host's CPU": lambda run: run.host.get("cpu"),
    "profile": lambda run: run.profile,
    "--set": lambda run: " ".join(settings(run)) or "none",
}


@dataclass
class Pair:
    """One figure on both sides. `ratio` and `interval` are of speed: above 1, B is better."""

    name: str
    unit: str
    a: float | None
    b: float | None
    judged: bool  # false for competitors and ceilings, which are shown as controls
    on_host: bool = False  # it times the host's CPU, which is too unsteady to hold to a limit
    verdict: Verdict = "undecided"
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    pairs: list[Pair]
    warnings: list[str]
    complete: bool  # every run on both sides


def parse_percent(text: str) -> float:
    """`3%` and `3` are both 0.03. A bare `0.03` could be either, and is refused."""
    match = re.fullmatch(r"\s*([0-9]{1,2}(?:\.[0-9]{1,6})?)\s*(%?)\s*", text)
    if not match or (not match[2] and 0 < float(match[1]) < 1):
        raise GpubenchError(f"--fail-if-slower {text!r} is not a clear percentage. Write it as 3% or 0.5%.")
    return float(match[1]) / 100


def compare(runs_a: Sequence[Run], runs_b: Sequence[Run]) -> Comparison:
    sides = {"A": runs_a, "B": runs_b}
    warnings = [f"{side} is {standing(run)}: {trouble(run)}" for side in sides for run in sides[side] if trouble(run)]
    complete = not warnings
    for what, read in _CONDITIONS.items():
        a, b = (sorted({str(read(run) or "unknown") for run in runs}) for runs in sides.values())
        if a != b:
            warnings.append(f"The {what} differs: A has {', '.join(a)}; B has {', '.join(b)}.")
    allowance = 0.0
    if len({machine(run) for run in (*runs_a, *runs_b)}) > 1:
        allowance = BETWEEN_MACHINES
        warnings.append(
            f"These ran on different machines. Rentals of one model differ by up to {BETWEEN_MACHINES:.0%}, so each "
            "interval is that much wider; `fab run --against` measures two versions on one."
        )
        a, b = (sorted({str(run.bundle.get("sha256"))[:8] for run in runs}) for runs in sides.values())
        if a != b:
            warnings.append(f"The bundle differs too: A has {', '.join(a)}; B has {', '.join(b)}.")
    same_work = {run.profile for run in runs_a} == {run.profile for run in runs_b}
    left, right = _gather(runs_a), _gather(runs_b)
    if {run.suite for run in runs_a} != {run.suite for run in runs_b}:
        for key_a, key_b in _restaged(left, right):
            right[key_a] = right.pop(key_b)
            warnings.append(f"The stage of {key_a.pack} differs: A has {key_a.stage}; B has {key_b.stage}.")
    pairs = [
        _judge(name, a, b, allowance, same_work)
        for key in {**left, **right}
        for name, a, b in _match(key, left.get(key, []), right.get(key, []))
        if any(row.role == "own" or row.status != "skipped" for row in a + b)
    ]
    return Comparison(pairs, list(dict.fromkeys(warnings)), complete)


def _gather(runs: Sequence[Run]) -> dict[Benchmark, list[list[Measurement]]]:
    """For each benchmark, its rows in each run. A derived ratio is neither faster nor slower."""
    found = defaultdict(list)
    for run in runs:
        for key, rows in benchmarks(run).items():
            if kept := [row for row in rows if row.role != "derived" and "device" not in row.detail]:
                found[key].append(kept)
    return found


Rows = list[Measurement]


def _restaged(left: dict[Benchmark, list[Rows]], right: dict[Benchmark, list[Rows]]) -> list[list[Benchmark]]:
    """Cases that `--pack` and a suite file under different stages, where each side leaves only one candidate."""
    candidates: dict[tuple[str, str, bool], tuple[list[Benchmark], list[Benchmark]]] = defaultdict(lambda: ([], []))
    for side, (own, other) in enumerate(((left, right), (right, left))):
        for key, runs in own.items():
            if key not in other and key.stage != "gate":
                sustained = any(_sustained(row) for rows in runs for row in rows)
                candidates[key.pack, key.case, sustained][side].append(key)
    return [a + b for a, b in candidates.values() if len(a) == len(b) == 1]


def _sustained(row: Measurement) -> bool:
    """A sustained rate and a burst are different figures."""
    return "warm_up" in row.detail


def _match(key: Benchmark, a: list[Rows], b: list[Rows]) -> list[tuple[str, Rows, Rows]]:
    """Variants pair up by name. The best of each side pair up too, where their names differ."""
    variants: dict[tuple[str, str], tuple[Rows, Rows]] = defaultdict(lambda: ([], []))
    for side, runs in enumerate((a, b)):
        for row in (row for rows in runs for row in rows):
            variants[row.variant or "", row.backend or ""][side].append(row)
    several_backends = len({backend for _, backend in variants}) > 1
    matched = [
        (" ".join(filter(None, [str(key), variant, backend if several_backends else ""])), left, right)
        for (variant, backend), (left, right) in variants.items()
        # A variant that a trial chose in only some runs is left to the pair of the best; a failure never is.
        if (left and right and (len(left), len(right)) == (len(a), len(b)))
        or any(row.status == "failed" for row in left + right)
    ]
    best_a, best_b = ([best for rows in runs if (best := headline(rows))] for runs in (a, b))
    if (best_a or best_b) and not any((best_a, best_b) == (left, right) for _, left, right in matched):
        matched.insert(0, (f"{key} (best)" if matched else str(key), best_a, best_b))
    return matched


def _judge(name: str, a: Rows, b: Rows, allowance: float, same_work: bool) -> Pair:
    first = (a + b)[0]
    pair = Pair(name, first.unit or "", _median(a), _median(b), judged=first.role == "own")
    pair.on_host = any(row.detail.get("on_host") for row in a + b)
    for side, rows in (("A", a), ("B", b)):
        notes = {finding.kind: finding.text for row in rows for finding in remarks(row)}
        notes |= {row.status: f"{row.status}: {row.reason}" for row in rows if row.value is None}
        pair.notes += [f"{side}: {note}" for note in (notes.values() if rows else ["not measured"])]
    answers_a, answers_b = ({row.answer for row in rows if row.answer} for rows in (a, b))
    sizes = {str(row.detail.get("working_set_bytes")) for row in a + b}
    failed = [row for row in a + b if row.status == "failed"]

    if failed:
        pair.verdict = "wrong answer" if any(row.detail.get("mismatch") for row in failed) else "failed"
    elif pair.a is None or pair.b is None:
        # A figure that B lost is a question; one that A never had is not.
        pair.verdict = "unmatched" if pair.a is None else "undecided"
    elif len({(row.unit, row.better) for row in a + b}) > 1 or min(pair.a, pair.b) <= 0:
        pair.notes.append("no ratio: the units differ, or a figure is not above zero")
    else:
        pair.ratio = pair.b / pair.a if first.better == "higher" else pair.a / pair.b
        resized = len(sizes - {"None"}) > 1
        if resized:
            pair.notes.append("the working sets differ")
        # On one machine and profile, an answer tells whether it is the same job done in another space.
        other_size = resized and (allowance > 0 or not same_work or not answers_a)
        if answers_a and answers_b and len(answers_a | answers_b) > 1:
            pair.notes.append(f"answers differ: A {', '.join(sorted(answers_a))}; B {', '.join(sorted(answers_b))}")
            # Another profile, or a case that shrank to fit its card, asks another question.
            pair.verdict = "wrong answer" if same_work and not other_size else "undecided"
        elif answers_a and not answers_b:
            pair.notes.append("A has an answer and B has none, so B's work is unchecked")
        elif len({_sustained(row) for row in a + b if row.value is not None}) > 1:
            pair.notes.append("one is a sustained rate and the other a burst")
        elif not other_size and not any(finding.kind in _SPOILING for row in a + b for finding in row.findings):
            _decide(pair, pair.ratio, a, b, allowance)
    return pair


def _decide(pair: Pair, ratio: float, a: Rows, b: Rows, allowance: float) -> None:
    widths = [_side_width(rows) for rows in (a, b)]
    if math.inf in widths:
        pair.notes.append("too few samples for an interval; repeat the run")
        return
    width = math.hypot(*widths) + math.log1p(allowance or (BETWEEN_RUNS if min(len(a), len(b)) < 3 else 0))
    width = min(width, 50.0)
    low, high = pair.interval = (ratio * math.exp(-width), ratio * math.exp(width))
    if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN:
        pair.verdict = "same"
    elif low > 1:
        pair.verdict = "faster"
    elif high < 1:
        pair.verdict = "slower"


def _median(rows: Rows) -> float | None:
    values = [row.value for row in rows if row.value is not None]
    return statistics.median(values) if values else None


def _side_width(rows: Rows) -> float:
    """From the spread between runs where there are several, but never less than their own samples allow."""
    measured = [row for row in rows if row.value is not None]
    within = statistics.median(_width(row.samples) for row in measured) / math.sqrt(len(measured))
    if len(measured) == 1:
        return within
    return max(_width([row.value or 0 for row in measured]), 0 if math.isinf(within) else within)


def _width(values: Sequence[float]) -> float:
    """The half-width, in logarithms, of a 95% interval round the median."""
    count = len(values)
    if count < 2 or min(values) <= 0:
        return math.inf
    logs = sorted(map(math.log, values))
    middle = statistics.median(logs)
    if count <= len(_T) + 1:
        return _T[count - 2] * statistics.stdev(logs) / math.sqrt(count)
    # Order statistics assume no shape, and GPU timings often have two humps or a long tail.
    rank = max(0, math.floor((count - 1 - 1.96 * math.sqrt(count)) / 2))
    return max(middle - logs[rank], logs[-1 - rank] - middle)
