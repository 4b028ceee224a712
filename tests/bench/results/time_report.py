"""Times `gpubench report` over many runs: python -m tests.bench.results.time_report [COUNT ...]"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpubench.harness.spec.manifest import Column
from tests.bench.records import save, whole

COLUMNS = [Column(title=f"column {index}", stage="raw", case=f"case {index}") for index in range(20)]


def measure(count):
    """Eight cards; each run has 101 measurements of 21 samples, 500 readings and a row of 26 cells."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        records = [whole(f"card {index}", 1 + index, extra=90, readings=500, columns=COLUMNS) for index in range(8)]
        size = sum(save(results, f"s{n % 8}/{n:06}", records[n % 8]).stat().st_size for n in range(count))
        started = time.perf_counter()
        process = subprocess.Popen(
            [Path(sys.executable).with_name("gpubench"), "report"], cwd=scratch, stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - started
        assert status == 0
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{count} runs ({size / 2**20:.0f} MiB): {wall_s:.2f} s, {usage.ru_utime + usage.ru_stime:.2f} s of CPU, "
            f"{peak / 2**20:.0f} MiB; the page is {(results / 'report.html').stat().st_size / 2**20:.1f} MiB"
        )


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["100", "1000"]:
        measure(int(argument))
