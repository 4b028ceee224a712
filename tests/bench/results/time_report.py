"""Times `report`, `history` and opening the page: python -m tests.bench.results.time_report [COUNT ...]"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gpubench.harness.spec.manifest import Column
from tests.bench.records import save, whole
from tests.bench.results.histories import commit_of
from tests.bench.results.report import browser

CARDS = 8
WATCH = """const painted = () => requestAnimationFrame(() => setTimeout(() => (window.usable ??= performance.now())));
    new MutationObserver(painted)
    .observe(document, {subtree: true, attributeFilter: ["data-shown"]})"""
COLUMNS = [Column(title=f"column {index}", stage="raw", case=f"case {index}") for index in range(20)]


def write(results, count):
    """Every commit on every card, each on a new host. A run has 101 rows of 21 samples, and 500 readings."""
    rng = random.Random(0)
    record = whole(extra=90, readings=500, columns=COLUMNS)
    rows = [(row, row.value) for row in record.measurements if row.value]
    for number in range(count):
        commit, card = divmod(number, CARDS)
        speed = (1 + card) * rng.uniform(0.975, 1.025)
        for index, (row, value) in enumerate(rows):
            stepped = index % 10 == 0 and commit >= count // CARDS // 2
            row.value = value * speed * rng.gauss(1, 0.01) * (0.9 if stepped else 1)
            row.samples = [row.value * (0.998 + 0.004 * rng.random()) for _ in row.samples]
        record.device |= {"name": f"card {card}", "uuid": f"GPU-{number}"}
        record.started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1.8e9 + 3600 * number))
        record.bundle = {"commit": commit_of(commit), "sha256": f"{commit:064}"}
        record.rental = {"usd_per_hour": 0.3 + card, "cost_usd": 0.02}
        yield save(results, f"s{card}/{number:06}", record).stat().st_size


def timed(folder, *words):
    """Seconds, seconds of CPU, and the most memory of all its processes together."""
    started, peak = time.perf_counter(), [0]
    command = [Path(sys.executable).with_name("gpubench"), *words]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)

    def watch():
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            while parent.is_running():
                with suppress(psutil.NoSuchProcess):
                    peak.append(sum(each.memory_info().rss for each in (parent, *parent.children())))
                time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    own = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, max(own, *peak)


def opened(page):
    """Seconds from asking a browser that has never seen the page, until its first view's charts and tables stand."""
    with browser.started() as reader:
        reader.screen(browser.DESKTOP)
        reader.chrome.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": WATCH})
        reader.open(page)
        seconds = reader.until(lambda: reader.js("return window.usable")) / 1000
        reader.chrome.execute_cdp_cmd("Performance.enable", {})
        metrics = reader.chrome.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
        return seconds, next(each["value"] for each in metrics if each["name"] == "ProcessTime")


def measure(count):
    repeats = 3 if count <= 1000 else 1
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "results", "report.html")
        print(f"{count} runs, {sum(write(page.parent, count)) / 2**20:.0f} MiB; medians of {repeats}")
        for words in (["report"], ["history"], ["history", "--format=md"], ["history", "--format=json"]):
            trials = [timed(scratch, *words) for _ in range(repeats)]
            wall_s, cpu_s, peak = map(statistics.median, zip(*trials, strict=True))
            print(f"  {' '.join(words):22} {wall_s:6.2f} s, {cpu_s:6.2f} s of CPU, {peak / 2**20:5.0f} MiB", flush=True)
        if not browser.missing():
            seconds, cpu_s = map(statistics.median, zip(*(opened(page) for _ in range(repeats)), strict=True))
            size = page.stat().st_size / 2**20
            print(f"  {'the page is usable in':22} {seconds:6.2f} s, {cpu_s:6.2f} s of CPU to load all {size:.1f} MiB")


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["100", "1000", "10000"]:
        measure(int(argument))
