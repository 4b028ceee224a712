"""What `fab collect` talks to: takes the upload, starts a job or finds it again, and reports in lines of JSON."""

import gzip
import json
import os
import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO, cast

from gpubench.bench.pod.jobs import LOST, Job, Order, all_jobs, locked
from gpubench.bench.pod.store import Store
from gpubench.errors import GpubenchError

MARK = "gpubench:"  # a login script may print lines of its own
STAMP = "%Y%m%dT%H%M%SZ"
POLL_S = 0.02
BEAT_S = 2.0
CHUNK_BYTES = 1 << 15
MAX_LAG_BYTES = 8 << 20  # a client this far behind a log is given its end, so that what it shows is live
NAMES_AN_EVENT = 2000
KEPT_BUNDLES = 4
PRUNE_AFTER_BYTES = 16 << 20
PRUNE_AGE_S = 3600


def main(root: Path) -> None:
    """Standard input is gzipped: a line with the order, a line with the secrets, then pieces of the bundle."""
    received, store = time.monotonic(), Store(root)
    try:
        with gzip.open(sys.stdin.buffer) as stream:
            order = Order(**json.loads(stream.readline()) | {"received": received})
            secrets = json.loads(stream.readline())
            new_bytes = store.receive(cast(BinaryIO, stream))
        with locked(root / "jobs.lock"):
            job = _resume(root, order.resume) if order.resume else _claim(store, order, secrets)
            if job and new_bytes > PRUNE_AFTER_BYTES:
                _prune(store)
        if job:
            _follow(job, order.offsets)
    except (BrokenPipeError, EOFError):
        pass
    except (GpubenchError, OSError) as error:
        while sys.stdin.buffer.read(1 << 20):  # the client listens only once it has sent everything
            pass
        tell("error", text=str(error))


def tell(kind: str, **fields: Any) -> None:
    print(MARK + json.dumps({"kind": kind, **fields}), flush=True)


def _resume(root: Path, stamp: str) -> Job | None:
    if Job(root, stamp) in all_jobs(root):
        return Job(root, stamp)
    tell("wiped")
    return None


def _claim(store: Store, order: Order, secrets: dict[str, str]) -> Job | None:
    jobs = all_jobs(store.root)
    running = [job for job in jobs if job.status() is None]
    for job in reversed(jobs):
        abandoned = job.status() == LOST or job.read("replaced") is not None
        downloaded = job.read("home") is not None or job.stamp in order.home
        if job.read("key") == order.key and not downloaded and not abandoned:
            tell("attached", stamp=job.stamp)
            return job

    needed = order.seconds + (0 if order.replace else sum(job.seconds_to_go() for job in running))
    if needed > order.seconds_left - (time.monotonic() - order.received):
        tell("late", seconds=needed)
        return None
    if missing := store.missing(order.pages):
        for start in range(0, len(missing), NAMES_AN_EVENT):
            tell("missing", pieces=missing[start : start + NAMES_AN_EVENT])
        tell("upload")
        return None
    for job in running if order.replace else []:
        job.stop()
    job = Job(store.root, _stamp_after(order.stamp, jobs))
    job.start(order, secrets)
    tell("started", stamp=job.stamp)
    return job


def _stamp_after(wanted: str, jobs: list[Job]) -> str:
    """Jobs take the card in the order of their stamps."""
    if not jobs or wanted > jobs[-1].stamp:
        return wanted
    return (datetime.strptime(jobs[-1].stamp, STAMP) + timedelta(seconds=1)).strftime(STAMP)


def _prune(store: Store) -> None:
    jobs = all_jobs(store.root)
    kept = [job for job in jobs if job in jobs[-KEPT_BUNDLES:] or job.alive()]
    store.prune({page for job in kept for page in job.ordered().get("pages", [])}, time.time() - PRUNE_AGE_S)


def _follow(job: Job, offsets: dict[str, int]) -> None:
    logs = {"setup": job.folder / "setup.txt", "log": job.out / "log.txt"}
    beat = time.monotonic()
    while True:
        rc = job.status()  # before the logs, so that their last lines are never missed
        busy = False
        for name, path in logs.items():
            skipped, lines = _new_lines(path, offsets.get(name, 0), to_the_end=rc is not None)
            if skipped or lines:
                busy, offsets[name] = True, offsets.get(name, 0) + skipped + len(lines)
                tell(name, text=lines.decode(errors="replace"), skipped=skipped, offsets=offsets)
        if rc is not None and not busy:
            tell("ended", rc=rc, text=job.read("error") or "")
            return
        if rc is None and time.monotonic() > beat:
            beat = time.monotonic() + BEAT_S
            with suppress(OSError):
                (job.root / "active").touch()
            tell("beat")
        if not busy:
            time.sleep(POLL_S)


def _new_lines(path: Path, offset: int, to_the_end: bool) -> tuple[int, bytes]:
    """The bytes passed over, and the whole lines that follow them."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size - offset > MAX_LAG_BYTES:
                file.seek(size - CHUNK_BYTES)
                file.readline(CHUNK_BYTES)
            else:
                file.seek(offset)
            skipped = file.tell() - offset
            chunk = file.read(CHUNK_BYTES)
    except FileNotFoundError:
        return 0, b""
    whole = chunk[: chunk.rfind(b"\n") + 1]
    return skipped, whole or (chunk if to_the_end or len(chunk) == CHUNK_BYTES else b"")
