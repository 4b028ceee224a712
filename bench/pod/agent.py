"""What `fab collect` talks to: starts a job or finds it again, then reports its progress as lines of JSON."""

import json
import shutil
import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from gpubench.bench.pod.jobs import LOST, Job, Order, all_jobs, locked

MARK = "gpubench:"  # a login script may print lines of its own
STAMP = "%Y%m%dT%H%M%SZ"
POLL_S = 0.05
BEAT_S = 2.0
CHUNK_BYTES = 1 << 15
KEPT_BUNDLES = 4


def main() -> None:
    root, order = Path(sys.argv[1]), Order(**json.loads(sys.argv[2]))
    try:
        with locked(root / "jobs.lock"):
            job = _claim(root, order)
        if job:
            _follow(job, order.offsets)
    except BrokenPipeError:
        pass
    except OSError as error:
        tell("error", text=str(error))


def tell(kind: str, **fields: Any) -> None:
    print(MARK + json.dumps({"kind": kind, **fields}), flush=True)


def _claim(root: Path, order: Order) -> Job | None:
    jobs = all_jobs(root)
    if order.resume:
        if Job(root, order.resume) not in jobs:
            tell("wiped")
            return None
        return Job(root, order.resume)

    running = [job for job in jobs if job.status() is None]
    for job in reversed(jobs):
        abandoned = job.status() == LOST or job.read("replaced") is not None
        home = job.read("home") is not None or job.stamp in order.home
        if job.read("key") == order.key and not home and not abandoned:
            tell("attached", stamp=job.stamp)
            return job

    needed = order.seconds + (0 if order.replace else sum(job.seconds_to_go() for job in running))
    if needed > order.seconds_left:
        tell("late", seconds=needed)
        return None
    for job in running if order.replace else []:
        job.stop()
    _prune_bundles(root, {order.bundle, *(job.order().bundle for job in running)})
    job = Job(root, _stamp_after(order.stamp, jobs))
    job.start(order)
    tell("started", stamp=job.stamp)
    return job


def _stamp_after(wanted: str, jobs: list[Job]) -> str:
    """Jobs take the card in the order of their stamps."""
    if not jobs or wanted > jobs[-1].stamp:
        return wanted
    return (datetime.strptime(jobs[-1].stamp, STAMP) + timedelta(seconds=1)).strftime(STAMP)


def _prune_bundles(root: Path, in_use: set[str]) -> None:
    for folder in sorted(root.glob("bundles/*"), key=lambda path: path.stat().st_ctime)[:-KEPT_BUNDLES]:
        if folder.name not in in_use:
            shutil.rmtree(folder, ignore_errors=True)


def _follow(job: Job, offsets: dict[str, int]) -> None:
    logs = {"setup": job.folder / "setup.txt", "log": job.out / "log.txt"}
    beat, stages = 0.0, 0
    while True:
        rc = job.status()  # before the logs, so that their last lines are never missed
        for name, path in logs.items():
            while lines := _new_lines(path, offsets.get(name, 0), to_the_end=rc is not None):
                offsets[name] = offsets.get(name, 0) + len(lines)
                tell("lines", text=lines.decode(errors="replace"), offsets=offsets)
        if rc is not None:
            tell("ended", rc=rc)
            return
        if time.monotonic() > beat:
            beat = time.monotonic() + BEAT_S
            with suppress(OSError):
                (job.root / "active").touch()
            before, stages = stages, _stages_ended(job)
            tell("stage" if stages > before else "beat")
        time.sleep(POLL_S)


def _new_lines(path: Path, offset: int, to_the_end: bool) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            chunk = file.read(CHUNK_BYTES)
    except FileNotFoundError:
        return b""
    whole = chunk[: chunk.rfind(b"\n") + 1]
    return whole or (chunk if to_the_end or len(chunk) == CHUNK_BYTES else b"")


def _stages_ended(job: Job) -> int:
    try:
        stages = json.loads((job.out / "run.json").read_bytes())["stages"]
    except (OSError, ValueError):
        return 0
    return sum(stage["status"] not in ("pending", "running") for stage in stages)


if __name__ == "__main__":
    main()
