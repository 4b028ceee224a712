"""The process in which kernels run, so that one that hangs or crashes cannot take the record with it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import psutil
from msgspec import structs

import gpubench
from gpubench import processes
from gpubench.errors import GpubenchError
from gpubench.harness.record.schema import Measurement
from gpubench.harness.run.attempts import Attempts
from gpubench.harness.spec.manifest import Profile, Stage
from gpubench.harness.spec.request import Pack, Request

START_S = 120
BUILD_POLL_S = 5
MAX_OUTPUT_BYTES = 8 << 20  # that one process may print or log
ROOT = Path(gpubench.__file__).parents[1]
_STAMP_BYTES = 12  # that the log adds to a line
_LEAVING = threading.Lock()


@dataclass(frozen=True)
class Job:
    stage: Stage
    packs: list[Pack]
    request: Request
    profile: Profile
    files: Path
    zero: float  # the run's start, by time.monotonic
    derive_from: list[Measurement] | None = None  # given, the job is to derive rows and not to measure
    attempts: Attempts = field(default_factory=Attempts)


class Lost(GpubenchError):
    """The process crashed, hung or lost its device, and has been ended."""


class Hung(Lost):
    """It gave no sign of life."""


def python(module: str, *arguments: str) -> list[str]:
    """A command that runs one of our modules from this very tree, whatever the current folder holds."""
    start = f"import runpy, sys; sys.path[0] = {str(ROOT)!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", start, *arguments]


class Executor:
    """One process serves stage after stage, and keeps their compiled kernels."""

    def __init__(self, request: Request, card: dict[str, Any] | None, printed: Callable[[bytes], None]) -> None:
        """`card` is the rented one. `printed` gets what the process writes to standard output and error."""
        self._printed, self._room = printed, MAX_OUTPUT_BYTES
        self._pipe, theirs = Pipe()
        # It ends by a kill, so it cannot clear up after itself.
        self._scratch = tempfile.TemporaryDirectory(prefix="gpubench-", ignore_cleanup_errors=True)
        command = python(__name__, str(theirs.fileno()), self._scratch.name)
        with theirs:
            # Nothing is written to its input, which closes when we die and so tells it to follow.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": self._scratch.name},
            )
        assert self._process.stdout
        self._outputs = [self._process.stdout.fileno()]  # until it ends
        try:
            ((_, self.device),) = self._ask((request, card), START_S)
        except BaseException:
            self.close()
            raise

    def run(self, job: Job, silence_s: float) -> Iterator[tuple[str, Any]]:
        return self._ask(job, silence_s)

    def prepare(self, jobs: list[Job], silence_s: float) -> None:
        """Compile and import what these jobs will need. What goes wrong in that is left for them to report."""
        for _ in self._ask(jobs, silence_s):
            pass

    def _ask(self, message: object, silence_s: float) -> Iterator[tuple[str, Any]]:
        try:
            self._pipe.send(message)
            while self._hears(silence_s):
                kind, payload = self._pipe.recv()
                if kind == "log":
                    self._room -= len(payload) + _STAMP_BYTES
                if kind == "done":
                    return
                if kind == "lost":
                    self.close()
                    raise Lost(payload)
                yield kind, payload
        except (EOFError, OSError) as error:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            code = self.close()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Lost(f"it crashed ({cause})") from error
        self.close()
        if self._room < 0:
            raise Lost(f"it printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
        raise Hung(f"it hung: no sign of life for {silence_s:g} s")

    def _hears(self, silence_s: float) -> bool:
        """Waits for an event. What the process prints meanwhile is passed on, and is no sign of life."""
        deadline = time.monotonic() + silence_s
        while self._room >= 0 and (left := deadline - time.monotonic()) > 0:
            ready = wait([self._pipe, *self._outputs], min(left, BUILD_POLL_S))
            if not ready and self._building():
                deadline = time.monotonic() + silence_s
            self._pass_on()
            if self._pipe in ready:
                return True
        return False

    def _building(self) -> bool:
        """PyTorch builds an extension in silence, and on a slow host for minutes."""
        with suppress(psutil.Error):
            return any(each.name() == "ninja" for each in processes.children(self._process.pid))
        return False

    def _pass_on(self) -> None:
        while self._room >= 0 and self._outputs and wait(self._outputs, 0):
            if chunk := os.read(self._outputs[0], 1 << 16):
                self._room -= len(chunk) + 1
                self._printed(chunk)
            else:
                self._outputs.clear()

    def close(self) -> int:
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGSTOP)
            processes.kill_trees(lambda: processes.children(self._process.pid))
            self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process stuck inside a driver cannot be killed
            self._process.wait(10)
        self._pass_on()
        self._printed(b"")
        self._outputs.clear()
        for end in (self._pipe, self._process.stdin, self._process.stdout):
            if end:
                end.close()
        self._scratch.cleanup()
        return self._process.returncode or 0


def _follow_parent(lifeline: int, scratch: str) -> None:
    os.read(lifeline, 1)
    _leave(scratch)


def _leave(scratch: str) -> None:
    """Either thread may be the first to find the parent gone. The other must not cut its clearing up short."""
    with _LEAVING:
        processes.kill_trees(psutil.Process().children)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)


def _serve(pipe: Connection, scratch: str) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent ends us, after saving the record
    threading.Thread(target=_follow_parent, args=[os.dup(0), scratch], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115  (we end by a kill)
    from gpubench.harness.backends import registry
    from gpubench.harness.ops.host import card_or_host
    from gpubench.harness.run import stages

    lock = threading.Lock()

    def send(kind: str, payload: Any = None) -> None:
        with lock:
            pipe.send((kind, payload))

    try:
        request, card = pipe.recv()
        choose = partial(registry.choose, request.backend, request.device, card)
        only_ops = all(pack.sources for pack in request.plan().packs.values())
        choice = card_or_host(choose, bool(request.backend or request.device)) if only_ops else choose()
        send("device", structs.asdict(choice.first.info))
        while True:
            send("done")
            if isinstance(asked := pipe.recv(), list):
                stages.prepare(asked, choice, send)
            else:
                stages.StageRunner(asked, choice, send).run()
    except GpubenchError as error:
        send("lost", str(error))
    except (EOFError, ConnectionError):
        _leave(scratch)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
