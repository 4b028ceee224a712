"""The verdict of `--against --fail-if-slower 3%` on invented rounds: python -m tests.bench.results.simulate [TRIALS]"""

import random
import sys
from collections import Counter

from gpubench.bench.results.compare import another_round, compare
from gpubench.harness.record.schema import FORMAT, Measurement, Run

LIMIT = 0.03
NOISE = 0.01  # between runs
# Each row's time in B, over its time in A.
SCENARIOS = {
    "unchanged, ten rows": [1] * 10,
    "one of ten takes 5% longer": [1.05] + [1] * 9,
    "one of ten has 5% less speed": [1 / 0.95] + [1] * 9,
    "one row, at the limit": [1 / (1 - LIMIT)],
    "ten rows, at the limit": [1 / (1 - LIMIT)] * 10,
}


def trial(rng, slowdowns):
    """The outcome, and the rounds that it took."""

    def side(times):
        rows = [
            Measurement(stage="raw", pack="p", case=f"c{index}", status="ok", unit="ms", better="lower")
            for index in range(len(times))
        ]
        for row, time in zip(rows, times, strict=True):
            row.value, row.detail = round(100 * time * rng.gauss(1, NOISE), 3), {"resolution": 0.001}
        return Run(format=FORMAT, measurements=rows)

    a, b = [], []
    while not a or another_round(a, b, LIMIT):
        a.append(side([1] * len(slowdowns)))
        b.append(side(slowdowns))
    return compare(a, b, LIMIT, sequential=True).outcome, len(a)


def simulate(slowdowns, trials, seed=0):
    rng = random.Random(seed)
    found = [trial(rng, slowdowns) for _ in range(trials)]
    return Counter(outcome for outcome, _ in found), sum(rounds for _, rounds in found) / trials


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, scenario in SCENARIOS.items():
        outcomes, rounds = simulate(scenario, count)
        shares = ", ".join(f"{each} {outcomes[each] / count:.1%}" for each in ("ok", "slower", "undecided"))
        print(f"{name:30} {shares}; {rounds:.1f} rounds on average", flush=True)
