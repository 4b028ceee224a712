"""`make bench-edit`: from an edit to the command's start, and its output's way back, over a link with 150 ms of delay.

python -m tests.bench.run.time_edit [FILES MIB]
"""

import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from gpubench.infra.clouds.base import Address
from gpubench.infra.rental import rentals
from tests.bench.helpers import commit, finish, kill_processes_of, start, write
from tests.bench.relay import Relay
from tests.bench.stopwatch import row
from tests.bench.timings import FAR_S
from tests.conftest import home_env
from tests.infra.support import alter

EDITS = 7
FLOOD_MB = 100
CLOCK = "import time; print('at', time.time())"
TICKS = "import time\nfor _ in range(20): print('at', time.time()); time.sleep(0.137)"
FLOOD = f"""\
import sys, time
began = time.time()
for _ in range({FLOOD_MB * 10_000}): print('x' * 99)
open(sys.argv[1], 'w').write(str(time.time() - began))
"""


def repository(folder, files, mib):
    """Sizes as unequal as a real one's, in text of which half does not compress. Returns them, the smallest first."""
    rng = random.Random(files)
    weights = sorted(rng.lognormvariate(0, 1.5) for _ in range(files))
    scale, names = (mib << 20) / sum(weights), [f"src/{n % 17}/{n % 29}/file{n}.cu" for n in range(files)]
    for name, weight in zip(names, weights, strict=True):
        write(folder, {name: "".join(f"{rng.randbytes(30).hex()}\n" for _ in range(round(weight * scale / 61)))})
    commit(folder)
    return [folder / name for name in names]


def edit(path):
    lines = path.read_text().splitlines(keepends=True)
    lines.insert(len(lines) // 2, f"// edited at {time.time()}\n")
    path.write_text("".join(lines))


def collect(folder, code, *arguments):
    """When it was typed; when each `at` line was printed and when it showed; and the client's peak memory in MiB."""
    typed, lines, said = time.time(), [], []
    client = start(folder, "gpubench", "collect", "--", "python", "-c", code, *arguments)
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_mib, client)
        for line in client.stdout:
            said = [*said[-20:], line]
            if line.startswith("at "):
                lines.append((float(line.split()[1]), time.time()))
    assert client.wait() == 0, "".join(said)
    return typed, lines, peak.result()


def peak_mib(client):
    """Sampled, since the kernel's own figure starts at that of the process that forked it."""
    peak = 0
    with contextlib.suppress(psutil.Error):
        while client.poll() is None:
            time.sleep(0.05)
            peak = max(peak, psutil.Process(client.pid).memory_info().rss)
    return peak >> 20


def measure(folder, paths, relay):
    typed, lines, _ = collect(folder, CLOCK)
    row("the first run on the pod: until the command starts", f"{lines[0][0] - typed:.2f} s")
    for what, chosen in (("a file", random.Random(1).sample(paths, EDITS)), ("the largest file", paths[-1:] * 3)):
        waits, sent = [], []
        for path in chosen:
            edit(path)
            before = relay.all_sent
            typed, lines, _ = collect(folder, CLOCK)
            waits.append(lines[0][0] - typed)
            sent.append(relay.all_sent - before)
        spread = f"{min(waits):.2f} to {max(waits):.2f} s; at most {max(sent) >> 10} KiB sent in all"
        row(f"after a one-line edit in {what}: until the command starts", f"{statistics.median(waits):.2f} s", spread)
    collect(folder, CLOCK)  # the last to read the edited file, which takes memory of its own
    _, lines, quiet_mib = collect(folder, TICKS)
    delays = [shown - printed for printed, shown in lines]
    row("from a line's printing to its showing", f"{statistics.median(delays):.2f} s", f"at most {max(delays):.2f} s")
    with tempfile.NamedTemporaryFile("r") as took:
        _, _, flood_mib = collect(folder, FLOOD, took.name)
        there = float(took.read())
        alone = start(folder, "sh", "-c", '"$0" -u -c "$1" "$2" | cat >/dev/null', sys.executable, FLOOD, took.name)
        finish(alone)
        row(f"printing {FLOOD_MB} MB", f"{there:.1f} s", f"{float(Path(took.name).read_text()):.1f} s into `cat`")
    row("  the client's peak memory", f"{flood_mib} MiB", f"{quiet_mib} MiB with 20 lines")


def main():
    files, mib = map(int, sys.argv[1:] or (5000, 100))
    with tempfile.TemporaryDirectory(prefix="timings-") as scratch, contextlib.ExitStack() as held:
        home, folder = Path(scratch, "home"), Path(scratch, "project")
        for name in [name for name in os.environ if name.startswith(("PULUMI_", "GPUBENCH_", "XDG_"))]:
            del os.environ[name]
        os.environ.update(home_env(home))
        held.callback(kill_processes_of, home)
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; {files:,} files, {mib} MiB")
        finish(start(scratch, "gpubench", "init", folder))
        os.environ["PATH"] = f"{folder}/.venv/bin{os.pathsep}{os.environ['PATH']}"
        paths = repository(folder, files, mib)
        finish(start(folder, "pulumi", "up", "-s", "local", "--yes", "--skip-preview"))
        rental = rentals.find("local", folder)
        near = rental.attempt.address
        relay = held.enter_context(Relay(near.port, FAR_S))
        alter(rental.lease, address=Address(near.host, relay.port, near.user))
        measure(folder, paths, relay)


if __name__ == "__main__":
    main()
