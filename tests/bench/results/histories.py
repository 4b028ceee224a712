"""Seeded histories, and how often their step is found: python -m tests.bench.results.histories [TRIALS]"""

import hashlib
import random
import sys
from datetime import datetime, timedelta
from pathlib import Path

from gpubench.bench.results.folder import Result
from gpubench.bench.results.history import trace
from gpubench.bench.results.survey import summarise
from gpubench.harness.record.schema import FORMAT, Measurement, Run

COMMITS = 50
NOISE = 0.01
# What ran beside the figure, and how far hosts differ either way.
KINDS = {"nothing": 0.025, "a competitor": 0.05, "a fixed baseline": 0.05, "the parent commit": 0.05}


def commit_of(number):
    return hashlib.sha1(str(number).encode()).hexdigest()


def record(number, value, host, *, day=None, minute=1, rival=None, baseline=False, card="Card One", **fields):
    rows = [Measurement(stage="raw", pack="hash", case="big", status="ok", value=value, unit="Mhash/s", **fields)]
    if rival:
        rows.append(
            Measurement(
                stage="raw", pack="hash", case="big", variant="rival", role="competitor", status="ok", value=rival
            )
        )
    started = datetime(2027, 1, 1) + timedelta(days=number if day is None else day, minutes=minute)
    return Run(
        format=FORMAT,
        suite="mine",
        started=f"{started:%Y-%m-%dT%H:%M:%SZ}",
        device={"name": card, "uuid": f"GPU-{host}", "backend": ""},
        bundle={"commit": commit_of(number), "sha256": f"{number:064}", "dirty": False, "baseline": baseline},
        measurements=rows,
    )


def history_of(records, subjects=None):
    results = (Result(Path(f"/results/card/{index:04}/run.json"), each) for index, each in enumerate(records))
    return trace(list(map(summarise, results)), subjects or {})


def invent(rng, kind, step_at=COMMITS, step=1.0):
    """A new host for each commit, and one run of each side."""
    for number in range(COMMITS):
        host = 1 + rng.uniform(-KINDS[kind], KINDS[kind])

        def measured(of, host=host):
            return 300 * host * rng.gauss(1, NOISE) * (step if of >= step_at else 1)

        base = {"a fixed baseline": 0, "the parent commit": number - 1}.get(kind)
        if base is not None and number:
            yield record(base, measured(base), number, day=number, minute=0, baseline=True)
        yield record(number, measured(number), number, rival=measured(-1) if kind == "a competitor" else None)


def rates(kind, trials):
    """The shares of trials in which a step gives one change, at its commit; and a flat history gives any."""
    rng = random.Random(kind)
    placed = raised = 0
    for _ in range(trials):
        at = rng.randrange(1, COMMITS)
        changes = history_of(invent(rng, kind, at, rng.choice([0.9, 1.1]))).changes
        placed += [change.at.run.commit for change in changes] == [commit_of(at)]
        raised += bool(history_of(invent(rng, kind)).changes)
    return placed / trials, raised / trials


if __name__ == "__main__":
    for kind, hosts in KINDS.items():
        placed, raised = rates(kind, int(sys.argv[1]) if sys.argv[1:] else 1000)
        print(f"hosts within {hosts:.1%}, beside {kind}: step placed {placed:.1%}, change in a flat one {raised:.1%}")
