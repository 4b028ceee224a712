"""A job is one detached run of the harness, with its state in `jobs/<stamp>/`."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpubench.files import write_whole

LOST = 255  # the exit status of a job that died without leaving one


@dataclass
class Order:
    """What the client asks for. It is stored, so it holds no secret's value."""

    key: str
    stamp: str  # for a new job
    pages: list[str]  # the bundle
    tree: str  # the name of its working tree
    folder: str  # where its commands start, in the tree
    argv: list[str]
    needs: dict[str, Any]  # a `Needs`
    env: dict[str, str]
    secrets: list[str]  # the names of variables in the job's environment
    context: dict[str, Any]
    seconds: float  # that the run is expected to take
    replace: bool
    home: list[str]  # runs that the client has, even if a full disk here could not note it
    seconds_left: float = 0.0  # until the pod's deadline
    age_s: float = 0.0  # of the pod, by the cloud's clock
    received: float = 0.0  # when it was that old, by this machine's time.monotonic
    resume: str | None = None  # the job that the client was following when its connection broke
    offsets: dict[str, int] = field(default_factory=dict)  # how much of each log it has seen


@dataclass(frozen=True)
class Job:
    root: Path
    stamp: str

    @property
    def folder(self) -> Path:
        return self.root / "jobs" / self.stamp

    @property
    def out(self) -> Path:
        return self.root / "runs" / self.stamp

    def read(self, name: str) -> str | None:
        try:
            return (self.folder / name).read_text(encoding="utf-8", errors="replace").strip()
        except FileNotFoundError:
            return None

    def write(self, name: str, text: str) -> None:
        write_whole(self.folder / name, text + "\n")

    def ordered(self) -> dict[str, Any]:
        """Its order's fields. A job that an earlier release started has others."""
        return dict(json.loads(self.read("order.json") or "{}"))

    def alive(self) -> bool:
        """By a lock that the job's processes hold: after a restart, its pid may be someone else's."""
        if not (self.folder / "order.json").exists():
            return False
        with (self.folder / "order.json").open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        alive = self.alive()
        if (rc := self.read("rc")) is None and not alive:
            with suppress(OSError):  # a full disk may be why it died
                self.finish(LOST)
            return LOST
        return None if rc is None else int(rc)

    def finish(self, rc: int) -> None:
        self.write("rc", str(rc))
        (self.folder / "pid").unlink(missing_ok=True)

    def seconds_to_go(self) -> float:
        started = self.read("started")
        return max(0.0, float(self.ordered().get("seconds", 0)) - (time.time() - float(started) if started else 0))

    def stop(self) -> None:
        if (pid := self.read("pid")) and self.alive():
            self.write("replaced", "")
            with suppress(ProcessLookupError):
                os.killpg(int(pid), signal.SIGTERM)

    def start(self, order: Order, secrets: dict[str, str]) -> None:
        self.folder.mkdir(parents=True)
        self.write("order.json", json.dumps(asdict(order)))
        with (self.folder / "order.json").open("rb") as lock, (self.folder / "setup.txt").open("ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            runner = [sys.executable, "-m", "gpubench.bench.pod.runner", str(self.root), self.stamp, str(lock.fileno())]
            process = subprocess.Popen(
                runner,
                env=os.environ | secrets,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        self.write("pid", str(process.pid))
        self.write("key", order.key)


def all_jobs(root: Path) -> list[Job]:
    return [Job(root, folder.name) for folder in sorted(root.glob("jobs/*"))]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
