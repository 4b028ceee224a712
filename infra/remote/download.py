"""One pass of copying runs from a pod, which is not trusted: what changed, small files first, resumably."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shlex
import sqlite3
import time
import zlib
from collections.abc import Callable, Set
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from gpubench import files
from gpubench.errors import GpubenchError
from gpubench.infra.remote import losses, sender, ssh
from gpubench.infra.remote.index import Index, State
from gpubench.infra.remote.link import BadCopy, Changes, Link, Listed, Run
from gpubench.infra.remote.losses import name_losses
from gpubench.infra.remote.receiver import CHANGING, Receiver, Tally, fetch

if TYPE_CHECKING:
    from fabric import Connection

__all__ = ["BadCopy", "Progress", "Report", "RunCopy", "Source", "Stopped", "download", "name_losses"]

MAX_BYTES = 100 << 30
MAX_FILES = 200_000
MAX_RUNS = 1000
SETTLED_S = 60  # a live run's file that has not changed for this long is compared in full
SYNC_EACH_FILES = 200  # for more, syncing the whole disk is quicker
STAMP = re.compile(r"[A-Za-z0-9][\w.:+-]{0,99}", re.ASCII)

_WANTED = f"state = {State.WANTED:d}"
_SMALL = f"(size <= {sender.BLOCK} OR path IN {sender.FIRST})"


class Source(NamedTuple):
    login: ssh.Login
    root: str  # the pod's folder
    python: str | None = None  # None: the pod's own


class Progress(NamedTuple):
    """Of one pass. What is left is 0 until the pod has listed it."""

    received: int
    bytes_left: int
    files_left: int
    silent_s: float  # spent waiting for the pod since its last byte


class RunCopy(msgspec.Struct):
    stamp: str
    folder: Path
    finished: bool  # it had ended before the pass, and all that may come is here, verified and synced to disk
    whole: bool  # its job saw it to the end, rather than dying with a restart of the pod
    left: list[str]  # files that can never come, each with its reason


class Report(msgspec.Struct):
    runs: list[RunCopy]
    busy: bool  # the pod has, or will have, more
    received: int


class Stopped(GpubenchError):
    """`keep_going` said no. The next pass resumes."""


def download(
    source: Source,
    results: Path,
    *,
    done: Set[str],
    admit: Callable[[str], None],
    keep_going: Callable[[Progress], bool],
    stop_jobs: bool = False,
    connection: Connection | None = None,
) -> Report:
    """Bring every run that is not `done` into `results`, and mark the finished ones on the pod.

    `admit` is called before a run's folder is written to, and `keep_going` several times a second, both in this thread.
    Raises Unreachable or WrongHostKey for the link, BadCopy for the pod, and OSError for this machine's disk.
    """
    tally = Tally()

    def report(received: int, silent_s: float) -> None:
        if not keep_going(Progress(received, max(0, tally.bytes), max(0, tally.files), silent_s)):
            raise Stopped("The download was stopped.")

    link = Link(report)
    with contextlib.ExitStack() as stack:
        this = _Pass(link, tally, results, stack)
        try:
            link.tick()
            limits = {"max_bytes": MAX_BYTES, "max_files": MAX_FILES, "stamp": STAMP.pattern}
            link.send("hello", done=sorted(done), tokens=_tokens(results, done), stop_jobs=stop_jobs, **limits)
            stack.enter_context(link.running(_script(source), source.login, connection))
            busy = this.read_listings(done, admit)
            this.fetch_files()
            runs = this.conclude()
        except sqlite3.OperationalError as error:
            code = errno.ENOSPC if "full" in str(error) else errno.EIO
            raise OSError(code, os.strerror(code), str(results)) from error
        except sqlite3.DatabaseError as error:
            for receiver in this.receivers:  # the next pass finds what is here by its checksums
                (receiver.index.folder / "index").unlink(missing_ok=True)
            raise OSError(errno.EIO, "The index of the download was damaged", str(results)) from error
    return Report(runs, busy or not all(run.finished for run in runs), link.received)


def _tokens(results: Path, done: Set[str]) -> dict[str, str]:
    tokens = {}
    for path in results.glob(f"{Index.beside(Path('*'))}/index"):
        if (stamp := path.parent.name.partition("-")[2]) not in done:
            with contextlib.suppress(sqlite3.Error), contextlib.closing(Index(results / stamp)) as index:
                if run := index.listed():
                    tokens[stamp] = run.token
    return tokens


def _script(source: Source) -> str:
    python = shlex.quote(source.python) if source.python else "$(command -v venv/bin/python || echo python3)"
    idle = sender.frame(sender.MESSAGE, zlib.compress(msgspec.json.encode(Listed(busy=False))))
    # A pod that has run nothing may have no Python.
    return (
        f"cd {shlex.quote(source.root)} 2>/dev/null && {{ [ -d runs ] || [ -d jobs ]; }} || "
        f"""{{ printf '{"".join(chr(92) + f"{byte:03o}" for byte in idle)}'; exit; }}\n"""
        f"exec {python} -I -S -c {shlex.quote(_SENDER)}"
    )


_SENDER = Path(sender.__file__).read_text(encoding="utf-8")  # now: a guard may outlive its installation


class _Pass:
    def __init__(self, link: Link, tally: Tally, results: Path, stack: contextlib.ExitStack) -> None:
        self.link, self.tally, self.results, self.stack = link, tally, results, stack
        self.receivers: list[Receiver] = []
        self.id = time.time_ns()

    def read_listings(self, done: Set[str], admit: Callable[[str], None]) -> bool:
        """Returns whether a job runs or waits."""
        message = self.link.next()
        while isinstance(message, Run):
            run, stamps = message, [each.run.stamp for each in self.receivers]
            if not STAMP.fullmatch(run.stamp) or run.stamp.lower() in map(str.lower, [*done, *stamps]):
                raise BadCopy(f"The pod named a run {run.stamp!r:.100}, which it may not send.")
            if len(stamps) >= MAX_RUNS:
                raise BadCopy(f"The pod has more than the limit of {MAX_RUNS} runs.")
            admit(run.stamp)
            index = self.stack.enter_context(contextlib.closing(Index(self.results / run.stamp)))
            index.run_folder.mkdir(exist_ok=True)
            receiver = Receiver(run, index, self.link, self.tally, self.id)
            self.receivers.append(receiver)
            index.begin(run)
            allowed = 2 * MAX_FILES
            while isinstance(message := self.link.next(), Changes):
                allowed -= len(message.gone) + len(message.files) or sender.BATCH
                if allowed < 0:
                    raise BadCopy(f"The pod listed more than the limit of {MAX_FILES:,} files a run.")
                index.apply(message)
            count, size = index.total(f"state != {State.DELETED:d}")
            if count > MAX_FILES or size > MAX_BYTES:
                raise BadCopy(f"The pod listed more than the limit of {MAX_FILES:,} files or {MAX_BYTES >> 30} GiB.")
            index.commit()
            receiver.room = MAX_BYTES - size
            deleted, deleted_size = index.total(f"state = {State.DELETED:d}")
            if count + deleted > MAX_FILES or size + deleted_size > MAX_BYTES:
                self._purge(index)
        if not isinstance(message, Listed):
            raise BadCopy("The pod sent something that belongs to no run.")
        return message.busy

    def fetch_files(self) -> None:
        steps = [(each, f"{_WANTED} AND {size}") for size in (_SMALL, f"NOT {_SMALL}") for each in self.receivers]
        self._fetch(steps, thorough=False)
        for each in self.receivers:
            self._purge(each.index)
        # Times and sizes miss a write through a memory map, and say nothing of our own disk. So whatever did not come
        # whole in this pass is compared by checksum before its run counts as finished.
        unproven = f"NOT (state = {State.HERE:d} AND pass = {self.id})"
        settled = f"state = {State.UNCHECKED:d} AND pass < {self.id - SETTLED_S * 10**9}"
        # A deleted file may have held the name, or the room, that another needs.
        again = f"({settled} OR {_WANTED} AND why IS NOT '{CHANGING}')"
        for each in self.receivers:
            each.no_space = None
        self._fetch([(each, unproven if each.run.finished else again) for each in self.receivers], thorough=True)

    def _fetch(self, steps: list[tuple[Receiver, str]], thorough: bool) -> None:
        totals = [each.index.total(where) for each, where in steps]
        self.tally.files, self.tally.bytes = sum(total[0] for total in totals), sum(total[1] for total in totals)
        batches = (each.wants(where, thorough) for (each, where), total in zip(steps, totals, strict=True) if total[0])
        fetch(self.link, itertools.chain.from_iterable(batches))

    def _purge(self, index: Index) -> None:
        for _ in index.purge():
            self.link.tick()

    def conclude(self) -> list[RunCopy]:
        runs = []
        for each in self.receivers:
            run, index = each.run, each.index
            finished = run.finished and not each.no_space
            lost = losses.settle(index, "it could not be fetched") if finished else []
            if lost:
                count = sum(loss.files for loss in lost)
                losses.write_record(index.run_folder, f"{count:,} of its files could not be downloaded", lost)
            if finished:
                self._sync(index)
                index.note_saved()
            left = lost if finished else [losses.Loss(*pair) for pair in run.left]
            runs.append(RunCopy(run.stamp, index.run_folder, finished, finished and run.whole, list(map(str, left))))
        for each in self.receivers:
            if entry := each.no_space:
                what = f"{os.strerror(errno.ENOSPC)} for {entry.path!r:.200} ({entry.size / 1e6:,.1f} MB)"
                raise OSError(errno.ENOSPC, what, str(self.results))
        if stamps := [run.stamp for run in runs if run.finished]:
            # The runs are safe whatever happens now, and the next pass marks them again.
            with contextlib.suppress(ssh.Unreachable, BadCopy, Stopped):
                self.link.send("mark", stamps=stamps)
                self.link.next()
        for each in self.receivers:
            if each.run.stamp in stamps:
                each.index.remove()
        return runs

    def _sync(self, index: Index) -> None:
        few = index.total("1")[0] <= SYNC_EACH_FILES
        self.link.wait_for(lambda: _sync_folder(index.run_folder, few))


def _sync_folder(folder: Path, each_file: bool) -> None:
    if each_file:
        for path in [*folder.rglob("*"), folder, *folder.parents[:3]]:
            if path.is_file():
                files.sync(path)
            else:
                with contextlib.suppress(OSError):  # not every file system can sync a folder
                    files.sync(path)
    else:
        os.sync()
    if flush := getattr(fcntl, "F_FULLFSYNC", None):  # a Mac's fsync stops at the drive's cache
        with contextlib.suppress(OSError), open(Index.beside(folder) / "index", "rb") as file:
            fcntl.fcntl(file, flush)
