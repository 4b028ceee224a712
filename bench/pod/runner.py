"""A job's own process: wait for the card, prepare the environment, run the harness, leave its exit status."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from gpubench.bench.pod import machine, packages
from gpubench.bench.pod.jobs import LOST, Job, all_jobs
from gpubench.errors import GpubenchError

BAD_INPUT = 2
STOP_PATIENCE_S = 10

say = functools.partial(print, flush=True)


def main() -> None:
    job, lock = Job(Path(sys.argv[1]), sys.argv[2]), int(sys.argv[3])
    signal.signal(signal.SIGTERM, _stop)
    rc = LOST
    try:
        _wait_for_card(job)
        rc = _measure(job, lock)
    except (GpubenchError, OSError) as error:
        say(error)
        rc = BAD_INPUT
    except KeyboardInterrupt:
        say("Stopped.")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(OSError):
            _keep_logs(job, rc)
        job.finish(rc)


def _stop(_signal: int, _frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _wait_for_card(job: Job) -> None:
    """Two runs at once would each measure half a card."""
    for earlier in all_jobs(job.root):
        if earlier.stamp < job.stamp and earlier.alive():
            if earlier.read("replaced") is None and earlier.read("rc") is None:
                say(f"Waiting for the run {earlier.stamp}, which has the card. Collect with --replace to stop it.")
            while earlier.alive():
                time.sleep(0.1)


def _measure(job: Job, lock: int) -> int:
    order = job.order()
    packages.prepare_system(order.packages["apt"], say)
    venv = job.root / "venv"
    python = packages.prepare_python(venv, order.packages, say)
    env = machine.environment()
    # A command pack's `python` is the one that has its packages.
    env["PATH"] = os.pathsep.join([str(python.parent), str(venv / "bin"), env.get("PATH", os.defpath)])
    env["GPUBENCH_CONTEXT"] = str(job.folder / "context.json")
    job.write("started", str(time.time()))
    command = [str(python), "-m", "harness", "run", *order.argv, f"--out={job.out}"]
    with (job.folder / "harness.txt").open("wb") as output:
        # It shares our lock, so that the card counts as taken for as long as either of us lives.
        harness = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=output, pass_fds=[lock])
    try:
        rc = harness.wait()
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):
            harness.wait(STOP_PATIENCE_S)
        harness.kill()
        raise
    if rc < 0:
        say(f"The harness was killed by {signal.Signals(-rc).name}.")
    return rc if rc >= 0 else 128 - rc


def _keep_logs(job: Job, rc: int) -> None:
    """Only the run's folder comes home, so what explains a failure goes there."""
    job.out.mkdir(parents=True, exist_ok=True)
    log = job.out / "log.txt"
    concluded = log.exists() and b"\nRESULT" in b"\n" + _tail(log)
    if rc and not concluded and (job.folder / "harness.txt").exists():
        say(_tail(job.folder / "harness.txt").decode(errors="replace").strip())
    if (job.folder / "setup.txt").stat().st_size:
        shutil.copy(job.folder / "setup.txt", job.out / "setup.txt")


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        return file.read()


if __name__ == "__main__":
    main()
