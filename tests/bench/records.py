"""Invented records, shaped like the harness's own, for the tests and the benchmark of the report."""

import random
import statistics

from gpubench.harness.record.row import cells
from gpubench.harness.record.schema import FORMAT, Measurement, Reading, Run, encode


def row(value=100.0, *, noise=0.001, count=21, seed=0, **fields):
    rng = random.Random(seed)
    samples = [value * rng.gauss(1, noise) for _ in range(count)] if value else []
    defaults = {"stage": "raw", "pack": "hash", "case": "1024 MiB", "variant": "plain", "backend": "cuda"}
    defaults |= {"unit": "Mhash/s", "status": "ok" if value else "skipped", "reason": None if value else "no library"}
    defaults |= {"samples": samples, "times": [1 + index / 2 for index in range(len(samples))]}
    return Measurement(value=value and value * (statistics.median(samples) / value if seed else 1), **defaults | fields)


def run(*rows, card="Card One", device=None, columns=(), **fields):
    device = {"name": card, "kind": "gpu", "backend": "cuda", "uuid": card, "driver": "580", **(device or {})}
    defaults = {"suite": "mine", "profile": "standard", "started": "2027-01-01T00:00:00Z"}
    made = Run(format=FORMAT, device=device, measurements=list(rows or [row()]), **defaults | fields)
    made.row = cells(made, columns)
    return made


def whole(card="Card One", speed=1.0, extra=0, readings=40, **fields):
    """A run with something for every kind of chart."""
    rows = [
        row(300 * speed, detail={"per_dollar": 1e6 * speed, "per_joule": 0.6 * speed}),
        row(350 * speed, variant="reads", role="ceiling"),
        row(400 * speed, variant="rival", role="competitor"),
        row(None, variant="absent", role="competitor"),
        row(2900 * speed, pack="stream", case="triad", unit="GB/s", detail={"sheet": "memory_gbps"}),
        *(row(speed * (300 + 9000 / size), stage="sweep", case=f"{size} MiB") for size in (16, 64, 1024)),
        *(
            row(speed * rate, pack="roof", case=str(x), unit="GFLOP/s", detail={"intensity": x, "precision": "f32"})
            for x, rate in ((0.25, 700), (16, 40000), (128, 58000))
        ),
        *(
            row(50 * speed + index, pack="more", case=f"case {index // 3}", variant=f"v{index % 3}")
            for index in range(extra)
        ),
    ]
    state = {"memory_clock_mhz": 2619, "limit_watts": 700, "busy_percent": 100, "throttle": [], "neighbours": 0}
    telemetry = [Reading(t=t / 3, clock_mhz=1980, celsius=40 + t % 9, watts=475.125, **state) for t in range(readings)]
    device = {"l2_bytes": 50 << 20, "peak_bytes_per_s": 3.352e12}
    return run(*rows, card=card, device=device, telemetry=telemetry, **fields)


def save(results, name, record):
    path = results / name / "run.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode(record))
    return path
