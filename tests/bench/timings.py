"""`make timings`: every command through each interface, on small and large inputs, near and 150 ms away.

Name sections to run only those: python -m tests.bench.timings collecting fleet
"""

import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from gpubench.infra.clouds.base import Address
from gpubench.infra.rental import rentals
from tests.bench.helpers import (
    commit,
    finish,
    held_command,
    kill_processes_of,
    mark_proven,
    records,
    start,
    starts,
    write,
    write_pack,
)
from tests.bench.relay import Relay
from tests.bench.stopwatch import row, timed
from tests.bench.time_own_work import in_ci, own_work
from tests.conftest import home_env
from tests.infra.support import alter
from tests.standins import RunPodStandIn, VastStandIn
from tests.standins.catalogue import Catalogue
from tests.standins.container import free_port
from tests.standins.fixtures import wait_for

FAR_S = 0.150
FOUR = "rtx3060,rtx3090,rtx4090,rtx5090"
SLEEPER = "sleep {}; echo 42 widgets/s"


def bulky_pack(folder, mib):
    """Fifty files a MiB, half of whose bytes do not compress."""
    rng = random.Random(mib)
    write(write_pack(folder), {f"src/{n % 40}/{n}.h": rng.randbytes(10_486).hex() for n in range(50 * mib)})


def at_the_desk(desk):
    timed(desk, "gpubench --help", repeat=9)
    probe = "import time; began = time.perf_counter(); import gpubench; print(time.perf_counter() - began)"
    imports = [float(finish(start(desk, sys.executable, "-c", probe))) for _ in range(9)]
    row("import gpubench", f"{1000 * statistics.median(imports):.0f} ms")
    timed(desk, "fab --list", repeat=9)
    timed(desk, "gpubench setup", "gpubench setup, with nothing to do", repeat=3)
    timed(desk, "gpubench new fresh")
    timed(desk, "gpubench check --pack fresh")
    timed(desk, "gpubench new program --kind command")
    timed(desk, "gpubench check --pack program")
    write(desk, {"saved.txt": "12.5 Mhash/s\n" * 1000 + "OVERALL: PASS\n"})
    timed(desk, "gpubench check --pack program --log saved.txt")
    for program in ("fab", "gpubench"):
        timed(desk, f"{program} bundle", repeat=3)
    for mib in (20, 200):
        bulky_pack(desk / f"bulky{mib}", mib)
        timed(desk, f"gpubench bundle --pack bulky{mib}", f"gpubench bundle, {mib} MiB in {50 * mib:,} files")


def on_the_pod(desk):
    checkout = Path(__file__).resolve().parents[2]
    for suite in ("igneum", "device", "classic", "host"):
        line = f"python -m harness run --suite {suite} --out {desk}/results/harness/{suite}"
        timed(checkout, line, f"python -m harness run --suite {suite}")
    worker = "python -m harness worker --serve --pack igneum-v1 --set dataset_mib=4 --set cache_mib=1"
    timed(checkout, worker, "the worker, 4 MiB: start and quit", typed="quit\n")
    for jobs in (10, 100):
        lines = "".join(f"job {n} 0 {'00' * 32} {n * 1024} 1024 {'00' * 32}\n" for n in range(1, jobs + 1))
        timed(checkout, worker, f"the worker, 4 MiB: {jobs} jobs of 1,024 nonces", typed=lines)


def collect_overhead(desk, pack, what, edits=1):
    """The command's wall time less the harness's own, after an edit that makes a new bundle."""
    overheads = []
    for _ in range(edits):
        write(desk / pack, {"edit.txt": str(time.time())})
        overheads.append(timed(desk, f"fab collect --pack {pack}", show=False) - records(desk, "local")[-1].seconds)
    row(what, f"{statistics.median(overheads):.2f} s", "beyond the harness's own time")


def collecting(desk):
    finish(start(desk, "gpubench", "new", "kernel"))
    bulky_pack(desk / "bulky", 20)
    write_pack(desk / "talkative", run='head -c 20000000 /dev/urandom >"$GPUBENCH_OUT/trace"; echo 42 widgets/s')
    timed(desk, "pulumi preview -s local")
    timed(desk, "pulumi up -s local --yes")
    collect_overhead(desk, "kernel", "fab collect, the first on its pod")
    rental = rentals.find("local", desk)
    near = rental.attempt.address
    with Relay(near.port, FAR_S) as relay:
        for link, port in (("near", near.port), ("150 ms", relay.port)):
            alter(rental.lease, address=Address(near.host, port, near.user))
            collect_overhead(desk, "kernel", f"fab collect after editing a kernel, {link}", edits=5)
            collect_overhead(desk, "bulky", f"fab collect, 20 MiB of sources, {link}")
            collect_overhead(desk, "talkative", f"fab collect, 20 MB of results, {link}")
            for line in ("fab status", "fab logs", "fab ssh --command true", "fab extend --minutes 1"):
                timed(desk, line, f"{line}, {link}")
        timed(desk, "pulumi destroy --yes", "pulumi destroy --yes, 150 ms")
    first, second = sorted(desk.glob("results/local/*"))[:2]
    for flag in ("", " --format json"):
        timed(desk, f"gpubench compare {first} {second}{flag}", f"gpubench compare{flag}")
        timed(desk, f"gpubench history{flag}")
    for form in ("html", "md", "csv", "json", "bencher"):
        timed(desk, f"gpubench report --format {form}")
    timed(desk, "gpubench run --stacks local --pack kernel --yes")
    commit(desk)
    timed(desk, "gpubench run --stacks local --pack kernel --yes --against HEAD", "the same, --against HEAD (8 runs)")


def move_away(cloud, held):
    """Puts the cloud's API, and every pod that it starts, behind a slow link."""

    def behind_a_relay(container):
        real, configure = free_port(), container._configure_sshd
        container.port = held.enter_context(Relay(real, FAR_S)).port

        def listening_elsewhere():
            config = configure()
            config.write_text(config.read_text().replace(f"127.0.0.1:{container.port}\n", f"127.0.0.1:{real}\n"))
            return config

        container._configure_sshd = listening_elsewhere

    cloud.prepare = behind_a_relay
    port = cloud.url.rpartition(":")[2]
    relay = held.enter_context(Relay(int(port), FAR_S))
    os.environ.update({name: value.replace(f":{port}", f":{relay.port}") for name, value in cloud.env().items()})


@contextlib.contextmanager
def clouds(far=False):
    with contextlib.ExitStack() as held:
        both = held.enter_context(RunPodStandIn(None)), held.enter_context(VastStandIn())
        for cloud in both:
            os.environ.update(cloud.env())
            if far:
                move_away(cloud, held)
        try:
            yield both
        finally:
            for name in ("RUNPOD_API_KEY", "VAST_API_KEY"):
                del os.environ[name]


def interrupted(desk, both):
    with tempfile.TemporaryDirectory() as marks:
        write_pack(desk / "held", run=held_command(marks))
        mark_proven(desk, "held")
        running = start(desk, "fab", "run", "--stacks", FOUR, "--pack", "held", "--yes")
        wait_for(lambda: starts(Path(marks)) == 4)
        pods, began = both[0].billing() + both[1].billing(), time.time()
        running.send_signal(signal.SIGINT)
        finish(running, 130)
    return max(each.ended for each in pods) - began


def public_prices(desk):
    for silent in (False, True):
        with clouds(), Catalogue() as catalogue:
            catalogue.silent = silent
            with mock.patch.dict(os.environ, catalogue.env(), RUNPOD_API_KEY="", VAST_API_KEY=""):
                timed(
                    desk, "fab cards", f"fab cards without a key, the catalogue {'silent' if silent else 'answering'}"
                )


def renting(desk):
    public_prices(desk)
    write_pack(desk / "sleeper", run=SLEEPER.format(2))
    four = f"run --stacks {FOUR} --pack sleeper --budget 1 --yes"
    for link, far in (("near", False), ("150 ms", True)):
        with clouds(far) as both:
            for line in ("pulumi preview -s rtx5090", "pulumi up -s rtx5090 --yes", "fab collect --pack sleeper"):
                timed(desk, line, f"{line}, {link}")
            timed(desk, "fab cards", f"fab cards, {link}")
            timed(desk, "fab cards", f"fab cards from its cache, {link}")
            for line in ("fab cost", "fab status", "fab reap --expired --yes", "fab down"):
                timed(desk, line, f"{line}, {link}")
            earlier = both[0].ledger + both[1].ledger
            timed(desk, f"fab {four}", f"fab run, four cards, {link}")
            measured = {run.rental.get("tag"): run.seconds for run in records(desk)}
            ledger = [each for cloud in both for each in cloud.ledger if each not in earlier]
            extra = [each.ended - each.created - measured[each.name.rpartition("-")[0]] for each in ledger]
            row(f"  billed beyond measuring, the worst card, {link}", f"{max(extra):.1f} s", "boot included")
            row(f"  from Ctrl-C to the last of four terminates, {link}", f"{interrupted(desk, both):.1f} s")


def self_check(desk):
    with clouds() as both, Catalogue() as catalogue, mock.patch.dict(os.environ, catalogue.env()):
        for cloud in both:
            cloud.prepare = lambda container: container.tool("nvcc", "true")
            cloud.after["get"] = lambda cloud=cloud: cloud.move(cloud.ledger[-1], gb_down=0.05)
            timed(desk, f"fab selfcheck --cloud {cloud.name} --yes")


def desk_mib(home):
    """Resident and proportional memory of the client's processes, guards included. A pod has another HOME."""
    resident = proportional = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get("HOME") == home and process != psutil.Process():
                memory = process.memory_full_info()
                resident, proportional = resident + memory.rss, proportional + memory.pss
    return resident >> 20, proportional >> 20


def fleet(desk):
    write_pack(desk / "patient", run=SLEEPER.format(45))
    mark_proven(desk, "patient")
    with clouds() as (runpod, vast):
        began, peaks, together = time.perf_counter(), [], 0
        line = "gpubench run --stacks rtx3090,rtx4090,rtx5090,h100 --hosts 4 --pack patient --budget 10 --yes"
        with tempfile.TemporaryFile() as log:
            running = start(desk, *line.split(), stdout=log)
            while running.poll() is None:
                peaks.append(desk_mib(os.environ["HOME"]))
                together = max(together, len(runpod.billing() + vast.billing()))
                time.sleep(0.5)
            log.seek(0)
            assert running.returncode == 0, log.read().decode()
    row(
        f"gpubench run, 16 cards ({together} at once)", f"{time.perf_counter() - began:.0f} s", "each measures for 45 s"
    )
    resident, proportional = map(max, zip(*peaks, strict=True))
    row("  the client's peak memory", f"{resident} MiB", f"resident; {proportional} MiB with shared pages counted once")


def main():
    every = (at_the_desk, on_the_pod, collecting, own_work, in_ci, renting, self_check, fleet)
    sections = {each.__name__: each for each in every}
    with (
        tempfile.TemporaryDirectory(prefix="timings-") as scratch,
        RunPodStandIn(None) as runpod,
        VastStandIn() as vast,
    ):
        home, desk = Path(scratch, "home"), Path(scratch, "desk")
        for name in [name for name in os.environ if name.startswith(("PULUMI_", "GPUBENCH_", "XDG_"))]:
            del os.environ[name]
        os.environ.update(runpod.env() | vast.env() | home_env(home))
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
        try:
            timed(scratch, "gpubench init desk")
            os.environ["PATH"] = f"{desk}/.venv/bin{os.pathsep}{os.environ['PATH']}"
            for name in sys.argv[1:] or sections:
                sections[name](desk)
        finally:
            kill_processes_of(home)


if __name__ == "__main__":
    main()
