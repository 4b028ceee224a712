"""Is B faster than A? Pure: records in, ratios with intervals and verdicts out. See docs/compare.md."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from gpubench.bench.results.figures import (
    Benchmark,
    benchmarks,
    card_name,
    headline,
    is_named_variant,
    is_users,
    machine,
    settings,
    standing,
    trouble,
)
from gpubench.bench.results.intervals import MAX_ROUNDS
from gpubench.bench.results.pairs import Method, Rows, is_held, is_sustained, judge
from gpubench.bench.results.verdict import Comparison, conclude
from gpubench.errors import GpubenchError
from gpubench.harness.record.schema import Measurement, Run

BETWEEN_MACHINES = 0.05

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


def parse_percent(text: str) -> float:
    """`3%` and `3` are both 0.03. A bare `0.03` could be either, and is refused."""
    match = re.fullmatch(r"\s*([0-9]{1,2}(?:\.[0-9]{1,6})?)\s*(%?)\s*", text)
    if not match or (not match[2] and 0 < float(match[1]) < 1):
        raise GpubenchError(f"--fail-if-slower {text!r} is not a clear percentage. Write it as 3% or 0.5%.")
    return float(match[1]) / 100


def another_round(runs_a: Sequence[Run], runs_b: Sequence[Run], limit: float) -> bool:
    """Whether to measure both sides once more. The last word is then that of `compare` with `sequential`."""
    return len(runs_a) < MAX_ROUNDS and not compare(runs_a, runs_b, limit, sequential=True).settled


def compare(
    runs_a: Sequence[Run], runs_b: Sequence[Run], limit: float | None = None, *, sequential: bool = False
) -> Comparison:
    """Each side's runs come oldest first, and pair up as rounds. `sequential` says that the rounds' own figures decided
    how many there are, which takes wider intervals."""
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
    matched = [
        (name, a, b)
        for key in {**left, **right}
        for name, a, b in _match(key, left.get(key, []), right.get(key, []))
        if any(row.role == "own" or row.status != "skipped" for row in a + b)
    ]
    held = sum(is_held(a + b) for _, a, b in matched) if limit is not None else 1
    method = Method(limit, sequential, max(1, held), allowance, same_work)
    pairs = [judge(name, a, b, method) for name, a, b in matched]
    rounds = min(max(Counter(run.suite for run in runs).values(), default=0) for runs in sides.values())
    one_round = rounds == 1 and any(run.bundle.get("baseline") for run in runs_a)
    outcome, summary, settled = conclude(pairs, limit, complete, one_round)
    return Comparison(outcome, summary, limit, rounds, settled, pairs, list(dict.fromkeys(warnings)))


def _gather(runs: Sequence[Run]) -> dict[Benchmark, list[list[Measurement]]]:
    """For each benchmark, its rows in each run. A derived ratio is neither faster nor slower."""
    found = defaultdict(list)
    for run in runs:
        for key, rows in benchmarks(run).items():
            if kept := [row for row in rows if row.role != "derived" and "device" not in row.detail]:
                found[key].append(kept)
    return found


def _restaged(left: dict[Benchmark, list[Rows]], right: dict[Benchmark, list[Rows]]) -> list[list[Benchmark]]:
    """Cases that `--pack` and a suite file under different stages, where each side leaves only one candidate."""
    candidates: dict[tuple[str, str, bool], tuple[list[Benchmark], list[Benchmark]]] = defaultdict(lambda: ([], []))
    for side, (own, other) in enumerate(((left, right), (right, left))):
        for key, runs in own.items():
            if key not in other and key.stage != "gate":
                sustained = any(is_sustained(row) for rows in runs for row in rows)
                candidates[key.pack, key.case, sustained][side].append(key)
    return [a + b for a, b in candidates.values() if len(a) == len(b) == 1]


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
        or (not right and any(is_users(row) and is_named_variant(row) for row in left))
    ]
    best_a, best_b = ([best for rows in runs if (best := headline(rows))] for runs in (a, b))
    if (best_a or best_b) and not any((best_a, best_b) == (left, right) for _, left, right in matched):
        matched.insert(0, (f"{key} (best)" if matched else str(key), best_a, best_b))
    return matched
