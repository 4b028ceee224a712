"""Times a download beside `tar` over `ssh` on the same link: `make bench-download`.

Both end with their files synced to disk. Each download runs in a process of its own, whose peak memory is shown.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gpubench.infra.remote import download, ssh
from tests.bench.relay import Relay
from tests.infra.remote.server import serving, through

STAMP = "20270102T120000Z"
MIB = 1 << 20


def make_run(root, files, size):
    run, noise = root / "runs" / STAMP, os.urandom(min(size, 16 * MIB))
    for number in range(files):
        path = run / "files" / f"{number // 1000:03}" / f"sample-{number:06}.bin"
        if not number % 1000:
            path.parent.mkdir(parents=True)
        with path.open("wb") as file:
            for start in range(0, size, len(noise)):
                file.write(noise[: size - start])
    (root / "jobs" / STAMP).mkdir(parents=True)
    (root / "jobs" / STAMP / "rc").touch()


def one_pass(source, results, connection=None):
    return download.download(
        source, results, done=set(), admit=lambda _: None, keep_going=lambda _: True, connection=connection
    )


def ours(source, results):
    """Seconds, and the peak of memory."""
    import fabric  # noqa: F401  (a guard has it loaded)

    started = time.perf_counter()
    while True:
        with contextlib.suppress(ssh.Unreachable):
            assert one_pass(source, results).runs[0].finished
            break
    seconds = time.perf_counter() - started
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


def apart(source, results):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(ours, source, results).result()


def tar(source, results):
    started = time.perf_counter()
    remote = shlex.join([*ssh.command_line(source.login), f"tar -C {source.root}/runs -cf - {STAMP}"])
    subprocess.run(f"{remote} | tar -C {results} -xf - && sync", shell=True, check=True)
    return time.perf_counter() - started


def empty(parent):
    """A new folder. The old ones stay where room allows, since ext4 is slow to reuse a fresh hole."""
    if shutil.disk_usage(parent).free < 20 << 30:
        for old in parent.glob("results-*"):
            shutil.rmtree(old)
    os.sync()
    return Path(tempfile.mkdtemp(prefix="results-", dir=parent))


def compare(title, source, folder, rounds):
    pairs = [(tar(source, empty(folder)), *apart(source, empty(folder))) for _ in range(rounds)]
    theirs, seconds, peak = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"{title:34} tar {theirs:6.1f} s  ours {seconds:6.1f} s  {theirs / seconds:5.0%}  {peak / MIB:4.0f} MiB")


def cut_ten_times(title, source, folder, size):
    with Relay(source.login.address.port) as relay:
        sent = []

        def cut():
            return relay.received > size / 11 and not sent.append(relay.received + relay.sent)

        relay.cuts = [cut] * 10
        apart(through(source, relay), empty(folder))
        print(
            f"{title:34} cut {len(sent)} times, sent {(sum(sent) + relay.received + relay.sent) / size:.3f}x its size"
        )


def idle(title, source, folder):
    results, run = empty(folder), Path(source.root, "runs", STAMP)
    Path(source.root, "jobs", STAMP, "rc").unlink()
    with ssh.connect(source.login) as connection:
        one_pass(source, results, connection)
        (run / "log.txt").write_text("a new line\n")
        started = time.perf_counter()
        received = one_pass(source, results, connection).received
    print(f"{title:34} a pass after one change: {time.perf_counter() - started:.2f} s, {received} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=5120, help="of the large file; 0 leaves it out")
    parser.add_argument("--files", type=int, default=100_000, help="of 4 KiB each; 0 leaves them out")
    parser.add_argument("--rounds", type=int, default=3, help="without delay")
    parser.add_argument("--parts", default="near,far,cut,idle")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for title, files, size in ((f"{given.mib} MiB", 1, given.mib * MIB), (f"{given.files:,} files", given.files, 4096)):
        if not files * size:
            continue
        with tempfile.TemporaryDirectory() as name, serving(folder := Path(name)) as source:
            make_run(Path(source.root), files, size)
            if "near" in given.parts:
                compare(title, source, folder, given.rounds)
            if "far" in given.parts:
                with Relay(source.login.address.port, 0.15) as relay:
                    compare(f"{title}, 150 ms of delay", through(source, relay), folder, 1)
            if "cut" in given.parts:
                cut_ten_times(title, source, folder, files * size)
            if "idle" in given.parts:
                idle(title, source, folder)


if __name__ == "__main__":
    main()
