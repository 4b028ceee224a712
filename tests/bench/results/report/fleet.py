"""Invented runs of a kernel engineer: ops and a sweep on ten priced cards, a history, and runs that went wrong."""

import random

from gpubench.harness.record.schema import Finding
from tests.bench.records import row, run, save
from tests.bench.results.histories import commit_of

ODD = "</script><!--<script><b>x</b>&lt;'\"%{y}#?/"
FORMULA = "=HYPERLINK(1)"
# Speed, and dollars an hour.
CARDS = {
    "NVIDIA B200": (2.1, 5.98),
    "NVIDIA H200": (1.35, 3.59),
    "NVIDIA H100 80GB HBM3": (1.0, 2.69),
    "AMD Instinct MI300X": (0.95, 2.49),
    "NVIDIA A100-SXM4-80GB": (0.55, 1.39),
    "NVIDIA GeForce RTX 5090": (0.53, 0.69),
    "NVIDIA GeForce RTX 4090": (0.31, 0.34),
    "NVIDIA GeForce RTX 3090": (0.27, 0.22),
    "NVIDIA L40S": (0.25, 0.79),
    "NVIDIA GeForce RTX 3060": (0.1, 0.1),
}
H100 = "NVIDIA H100 80GB HBM3"
LAST, SLOWED = 29, 21  # commits


def ops(speed):
    for dtype, size in (("float16", 1), ("float32", 2)):
        for rows in (1, 64, 1024, 16384):
            case = {"pack": "bench_norm", "case": f"rmsnorm rows={rows} dtype={dtype}", "unit": "us", "better": "lower"}
            work = rows * size / 160 / speed
            times = {"fused_norm": 4 + work, "eager": 14 + 4 * work, "torch.compile": 3 + 1.6 * work}
            for name, time in times.items():
                role = "own" if name == "fused_norm" else "competitor"
                detail = {"timer": "events", "kernels": [f"{name}_kernel"], "speedup": times["torch.compile"] / time}
                yield row(time, **case, variant=name, role=role, detail=detail)


def sweep(speed):
    for size in (64, 256, 1024):
        yield row(speed * (300 + 6400 / size), pack="miner", case=f"rate MIB={size}", variant="")


def measured(rows, card, number, suite, host=0, **fields):
    return run(
        *rows,
        card=card,
        suite=suite,
        device={"uuid": f"GPU-{card}-{host}"},
        started=f"2027-01-{number + 1:02}T10:00:00Z",
        arguments=[f"--pack={suite}"],
        bundle={"commit": commit_of(number), "sha256": f"{number:064}", "dirty": False},
        rental={"usd_per_hour": CARDS.get(card, (0, 1.0))[1], "cost_usd": 0.031, "cloud": "runpod"},
        **fields,
    )


def write(results):
    rng = random.Random(0)
    for index, (card, (speed, _)) in enumerate(CARDS.items()):
        save(results, f"card{index}/ops", measured(ops(speed), card, LAST, "bench_norm"))
        save(results, f"card{index}/miner", measured(sweep(0.85 * speed), card, LAST, "miner"))
    for number in range(LAST):
        speed = rng.uniform(0.975, 1.025) * (0.85 if number >= SLOWED else 1)
        rows = list(sweep(speed))
        if number == 5:
            rows[0].findings = [Finding("throttled", "throttled: 1200 MHz against 1980")]
        save(results, f"card2/{number:02}", measured(rows, H100, number, "miner", host=number + 1))
    save(
        results,
        "card0/cut",
        measured(sweep(1.8), "NVIDIA B200", 3, "miner", status="interrupted", reason="the deadline"),
    )
    tests = measured([row(None)], H100, 4, "pytest")
    tests.measurements = []
    save(results, "card2/tests", tests)


def write_odd(results):
    """Every name is text that a page or a spreadsheet could take for code."""
    for number, card in enumerate([ODD, ODD, "Card Two"]):
        names = {"pack": FORMULA, "unit": "<b>x</b>/s", "findings": [Finding(ODD, ODD)], "detail": {ODD: ODD}}
        rows = [
            row(value * (1 + number), case=f"{ODD} n={size}", variant=f"{ODD}{role}", role=role, **names)
            for size in (1, 2, 3)
            for role, value in (("own", 100), ("competitor", 50))
        ]
        record = measured(rows, card, number, ODD, label=ODD)
        record.bundle["commit"] = f"<i>{number}"
        save(results, f"<b> #?%/{number}", record)
