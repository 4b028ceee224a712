"""CPU seconds to read large outputs and JSON files, at a quarter of the size and at all of it."""

import json
import random
import time

from gpubench.harness.command import metrics
from gpubench.harness.command.reader import Output, check_output, read_rows
from gpubench.harness.spec.manifest import Command, Manifest
from gpubench.harness.spec.metric import Metric

rng = random.Random(0)
FILLERS = {
    "prose": lambda index: "the quick brown fox compiles another kernel and says so at some length",
    "numbers": lambda index: (
        f"[12:{index % 60:02}:07] step {index} loss {rng.random():.4f} lr 3e-4 data {rng.random():.2f} s"
    ),
    "random words": lambda index: (
        f"{''.join(rng.choices('ghklmnorsuvwxyz', k=8))} did 12 things in 3.5 s, and then went on"
    ),
    "checksums": lambda index: f"block {index} has the digest {rng.getrandbits(160):040x}",
}
FIGURES = {
    "one unit": (r"([\d,.]+) Mhash/s", "Mhash/s", lambda index: f"rate {rng.gauss(280, 1):.1f} Mhash/s"),
    "any spacing": (r"([\d,.]+)\s*MH/s", "MH/s", lambda index: f"rate {rng.gauss(280, 1):.1f} MH/s"),
    "noisy": (r"took ([\d.]+) ms", "ms", lambda index: f"took {rng.lognormvariate(3, 0.1):.2f} ms"),
    "mixed units": (r"([\d.]+) ms", "ms", lambda index: f"iter {index}: {('990 ms', '1.01 s')[index % 2]}"),
    "1,000 cases": (r"^(?P<case>\w+): ([\d.]+) GB/s", "GB/s", lambda index: f"k{index % 1000}: {900 + index % 7} GB/s"),
}


def log(figure, filler, share):
    size, count = int((16 << 20) * share), int(10_000 * share)
    between = (size // count - 24) // (len(filler(100_000)) + 1)
    lines = (
        figure(index) if not step else filler(index * between + step)
        for index in range(count)
        for step in range(between + 1)
    )
    return "\n".join([*lines, "PASS"]).encode()


def google(share):
    entries = [
        {"name": f"BM_f/{index}", "run_name": f"BM_f/{index}", "run_type": "iteration", "iterations": 1000}
        | {"real_time": rng.gauss(50, 1), "cpu_time": 49.5, "time_unit": "ns", "bytes_per_second": rng.gauss(1e9, 1e6)}
        for index in range(int(1000 * share))
        for _ in range(10)
    ]
    return {"context": {}, "benchmarks": entries}


def pytest_benchmark(share):
    stats = ({"data": [rng.gauss(1e-4, 1e-6) for _ in range(200)]} for _ in range(int(1000 * share)))
    return {"benchmarks": [{"name": f"test_f[{index}]", "stats": each} for index, each in enumerate(stats)]}


def plain(share):
    return [{"case": f"f{index}", "value": rng.gauss(50, 1), "unit": "us"} for index in range(int(1000 * share))]


def seconds(manifest, output=b"PASS", files=()):
    started = time.process_time()
    text = metrics.visible(output)
    check_output(manifest.command, text)
    rows = read_rows(manifest, [Output(text, files=files)])
    took = time.process_time() - started
    assert {row.status for row in rows} == {"ok"}, rows[0].reason
    return took, sum(len(row.samples) for row in rows)


def show(name, sizes, timings):
    (quarter, _), (whole, samples) = timings
    print(f"{name:32} {len(sizes[1]) / 2**20:5.1f} MiB {samples:7} samples {quarter:6.2f} s {whole:6.2f} s")


if __name__ == "__main__":
    for kind, (pattern, unit, figure) in FIGURES.items():
        for among, filler in FILLERS.items():
            # Under headings that all differ, only the metric can say that figures are repeats.
            metric = Metric(name="m", pattern=pattern, unit=unit, pool=among == "random words")
            manifest = Manifest(name="p", command=Command(run="true", passes="PASS"), metrics=[metric])
            logs = [log(figure, filler, share) for share in (0.25, 1)]
            show(f"{kind}, among {among}", logs, [seconds(manifest, each) for each in logs])
    manifest = Manifest(name="p", command=Command(run="true", results="out.json"))
    for document in (google, pytest_benchmark, plain):
        files = [json.dumps(document(share), indent=2).encode() for share in (0.25, 1)]
        show(document.__name__, files, [seconds(manifest, files=[("out.json", each)]) for each in files])
