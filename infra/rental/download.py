"""Copying runs home: only what changed, checksummed, and bounded in size and time. The pod is not trusted."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import shlex
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.remote import ssh
from gpubench.infra.rental import listings
from gpubench.infra.rental.store import Attempt, Lease
from gpubench.text import Say

if TYPE_CHECKING:
    from fabric import Connection

MAX_BYTES = 1 << 30
MAX_FILES = 10_000
MAX_DEPTH = 32
FULL_RUNS_A_COPY = 8  # runs at those limits; a stream with more is taken for endless
MAX_RUNS = 1000
COPY_S = 120.0

STAMP = re.compile(r"[A-Za-z0-9][\w.:+-]{0,99}", re.ASCII)
_PATH_PART = re.compile(r"(?!\.\.?$)[^\x00-\x1f\x7f/]+")
_PARTIAL = ".gpubench-part"


class BadCopy(GpubenchError):
    """The pod sent something that is not a copy of its runs."""


class Copied(msgspec.Struct):
    """One run that was on the pod and not yet home."""

    stamp: str
    folder: Path
    finished: bool  # it had ended before the copy, and all of it that may come home is here, verified
    whole: bool  # its job saw it to the end, rather than dying with a restart of the pod
    left: list[str] = []  # files that stayed on the pod, each with the reason


class _Run(msgspec.Struct, tag="run"):
    stamp: str
    finished: bool
    whole: bool = True


class _File(msgspec.Struct, tag="file"):
    path: str
    size: Annotated[int, msgspec.Meta(ge=0)] | None  # None: our copy looks current, and only its checksum follows
    mtime_ns: Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]


class _Sum(msgspec.Struct, tag="sum"):
    sha256: str


class _Left(msgspec.Struct, tag="left"):
    path: str
    why: str


class _End(msgspec.Struct, tag="end"):
    busy: bool = False


_EVENTS = msgspec.json.Decoder(_Run | _File | _Left | _End)
_SUMS = msgspec.json.Decoder(_Sum)
T = TypeVar("T")


def copy_home(
    lease: Lease, attempt: Attempt, connection: Connection, seconds: float = COPY_S, results: Path | None = None
) -> list[Copied]:
    """Bring every run that is not yet home into results/<stack>/<stamp>/, and mark the finished ones on the pod."""
    import filelock

    until = clock.monotonic() + seconds
    lock = filelock.FileLock(lease.folder / "copy.lock", timeout=max(seconds, 0))  # a negative one would wait for ever
    try:
        lock.acquire()
    except filelock.Timeout:
        raise GpubenchError(f"Another process has been copying from {lease.stack} for {seconds:.0f} s.") from None
    try:
        # A second pass fetches again what failed its checksum.
        for _ in range(2):
            receiver = Receiver(lease, results or lease.results)
            with ssh.started(connection, _script(attempt), receiver.request(), until - clock.monotonic()) as (data, _):
                receiver.receive(data)
            if not receiver.mismatched:
                break
        else:
            raise BadCopy(f"{receiver.mismatched[0]} failed its checksum twice.")
        done = [run.stamp for run in receiver.runs if run.finished]
        with lease.editing():
            lease.runs |= dict.fromkeys(done, True)
            attempt.used = receiver.busy
        if done:
            # A pod whose disk is full cannot take the mark. It then only stays until its deadline.
            marks = shlex.join(f"jobs/{stamp}/home" for stamp in done)
            ssh.run(connection, f"cd {shlex.quote(attempt.root)} && touch {marks}", seconds=ssh.CONNECT_S)
        return receiver.runs
    finally:
        lock.release()


def rescue(lease: Lease, attempt: Attempt, say: Say, seconds: float = COPY_S) -> list[Copied]:
    """`copy_home` for those who must go on to end the pod: it returns or raises within `seconds`, whatever hangs."""
    import tenacity

    until = clock.monotonic() + seconds
    outcome: Future[list[Copied]] = Future()

    def relocate(_: object) -> None:
        listings.relocate(lease, attempt)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((ssh.Unreachable, ssh.WrongHostKey)),
        stop=lambda state: state.attempt_number == 3 or not attempt.used or clock.monotonic() >= until,
        before_sleep=relocate,
        wait=tenacity.wait_fixed(0.5),
        reraise=True,
    )
    def copy() -> list[Copied]:
        if attempt.ended is not None:
            raise GpubenchError("It is already gone.")
        with ssh.connect(lease.login(attempt)) as connection:
            try:
                return copy_home(lease, attempt, connection, until - clock.monotonic())
            except OSError as error:
                lease.free_spare_room()
                say(f"Warning: cannot write to {lease.results} ({error.strerror}). Trying {lease.rescued}.")
                return copy_home(lease, attempt, connection, until - clock.monotonic(), lease.rescued)

    def work() -> None:
        try:
            outcome.set_result(copy())
        except ssh.Unreachable as error:
            outcome.set_exception(error)
        except Exception as error:  # no fault here may keep the pod from being ended
            outcome.set_exception(GpubenchError(str(error) or repr(error)))

    threading.Thread(target=work, daemon=True).start()
    if not wait([outcome], timeout=seconds).done:
        raise ssh.Unreachable(f"The copy took more than {seconds:.0f} s.")
    return outcome.result()


def admit(lease: Lease, folder: Path) -> None:
    """Record a run of the pod, which may from then on write to the run's folder. Its loss would be named."""
    with lease.editing():
        if folder.name not in lease.runs:
            if not _may_fill(lease, folder):
                raise BadCopy(f"The pod's run would overwrite {folder}, which did not come from it.")
            if len(lease.runs) >= MAX_RUNS:
                raise BadCopy(f"The pod has more than the limit of {MAX_RUNS} runs.")
            lease.runs[folder.name] = False


def _may_fill(lease: Lease, folder: Path) -> bool:
    """It is new, or holds what this pod uploaded and `fab logs` read back."""
    if folder.is_symlink():
        return False
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return True
    try:
        pod_id = msgspec.json.decode((folder / "run.json").read_bytes())["rental"]["pod_id"]
    except (OSError, LookupError, TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        return False
    return any(pod_id == attempt.pod_id for attempt in lease.billing if attempt.pod_id)


def _script(attempt: Attempt) -> str:
    python = (
        shlex.quote(sys.executable) if attempt.cloud == "local" else "$(command -v venv/bin/python || echo python3)"
    )
    source = shlex.quote(Path(__file__).with_name("sender.py").read_text(encoding="utf-8"))
    # A pod that has run nothing may have no Python.
    return (
        f"cd {shlex.quote(attempt.root)} 2>/dev/null && {{ [ -d runs ] || [ -d jobs ]; }} || "
        f"""{{ cat >/dev/null; echo '{{"type": "end"}}'; exit; }}\n"""
        f"exec {python} -I -S -c {source}"
    )


class Receiver:
    """Reads one stream from `sender`. It writes only inside the folders of this lease's own runs."""

    def __init__(self, lease: Lease, results: Path) -> None:
        self.lease, self.results = lease, results
        self.runs: list[Copied] = []
        self.mismatched: list[str] = []
        self.spellings: dict[str, Path] = {}
        self.run_bytes = self.all_bytes = 0
        self.busy = True  # the pod has, or will have, more than came home

    def request(self) -> bytes:
        self.lease.reload()
        have = {}
        for stamp in (stamp for stamp, home in self.lease.runs.items() if not home):
            for path in (self.results / stamp).rglob("*"):
                if path.is_file():
                    status = path.stat()
                    have[path.relative_to(self.results).as_posix()] = [status.st_size, status.st_mtime_ns]
        limits = {"max_bytes": MAX_BYTES, "max_files": MAX_FILES, "max_depth": MAX_DEPTH, "stamp": STAMP.pattern}
        return msgspec.json.encode({"have": have, **limits})

    def receive(self, data: io.BufferedIOBase) -> None:
        for _ in range(FULL_RUNS_A_COPY * MAX_FILES):
            event = _read(data, _EVENTS)
            if isinstance(event, _End):
                self.busy = event.busy or not all(run.finished for run in self.runs)
                return
            if isinstance(event, _Run):
                self._begin(event)
            elif not self.runs:
                raise BadCopy("The pod sent a file that belongs to no run.")
            elif isinstance(event, _Left):
                self.runs[-1].left.append(f"{event.path!r:.200} stayed on the pod: {event.why!r:.100}")
            else:
                self._take(event, data)
        raise BadCopy(f"The pod sent more than the limit of {MAX_FILES} files a run.")

    def _begin(self, run: _Run) -> None:
        if not STAMP.fullmatch(run.stamp) or any(each.stamp == run.stamp for each in self.runs):
            raise BadCopy(f"The pod named a run {run.stamp!r:.100}.")
        folder = self.results / run.stamp
        admit(self.lease, folder)
        self.runs.append(Copied(run.stamp, folder, run.finished, run.finished and run.whole))
        self.run_bytes = 0

    def _take(self, file: _File, data: io.BufferedIOBase) -> None:
        run, parts = self.runs[-1], file.path.split("/")
        if len(parts) > MAX_DEPTH or not all(_PATH_PART.fullmatch(part) and len(part.encode()) < 256 for part in parts):
            raise BadCopy(f"The pod named a file {file.path!r:.200}, which is not a plain path inside its run.")
        self.run_bytes += file.size or 0
        self.all_bytes += file.size or 0
        if self.run_bytes > MAX_BYTES or self.all_bytes > FULL_RUNS_A_COPY * MAX_BYTES:
            raise BadCopy(f"The pod sent more than {MAX_BYTES >> 20} MiB a run, or {FULL_RUNS_A_COPY} times that.")
        target = self._place(run.folder.joinpath(*parts))
        # A run that is home stays as it is, whatever the pod says later.
        if self.lease.runs[run.stamp]:
            _checksum(data, file.size or 0)
            _read(data, _SUMS)
            return
        intact = self._verify(target, data) if file.size is None else self._store(file, target, data)
        if run.finished and not intact:  # a file of a live run may change as it is read
            self.mismatched.append(f"{run.stamp}/{file.path}")

    def _place(self, target: Path) -> Path:
        """A Mac's disk takes `Out` and `out` for one name, so there the second file gets another."""
        first = self.spellings.setdefault(str(target).casefold(), target)
        if first != target and first.exists() and target.exists() and target.samefile(first):
            return target.with_name(f"{target.name[:60]}~{hashlib.sha256(bytes(target)).hexdigest()[:8]}")
        return target

    def _verify(self, target: Path, data: io.BufferedIOBase) -> bool:
        if not target.is_file():
            raise BadCopy(f"The pod held back {target.name!r}, which is not here.")
        with target.open("rb") as ours:
            same = _checksum(ours, target.stat().st_size) == _read(data, _SUMS).sha256
        if not same:
            os.utime(target, ns=(0, 0))  # so that it no longer looks current
        return same

    def _store(self, file: _File, target: Path, data: io.BufferedIOBase) -> bool:
        draft = self.runs[-1].folder / _PARTIAL
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as out:
                checksum = _checksum(data, file.size or 0, out)
            if checksum != _read(data, _SUMS).sha256:
                return False
            os.utime(draft, ns=(file.mtime_ns, file.mtime_ns))
            draft.replace(target)
            return True
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _read(data: io.BufferedIOBase, decoder: msgspec.json.Decoder[T]) -> T:
    line = data.readline(32 << 10)
    if len(line) < 32 << 10 and not line.endswith(b"\n"):
        raise EOFError
    try:
        return decoder.decode(line)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise BadCopy(f"The pod sent {line.decode(errors='replace').strip()!r:.200} instead of its results.") from None


def _checksum(source: io.BufferedIOBase, size: int, copy: io.BufferedIOBase | None = None) -> str:
    digest = hashlib.sha256()
    while size:
        if not (block := source.read(min(size, 1 << 20))):
            raise EOFError
        digest.update(block)
        size -= len(block)
        if copy:
            copy.write(block)
    return digest.hexdigest()
