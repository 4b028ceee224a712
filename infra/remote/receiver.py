"""Asking for a run's files and storing them. A file gets its name only when all of it is here."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpubench.infra.remote import sender
from gpubench.infra.remote.index import Entry, Index, State
from gpubench.infra.remote.link import BadCopy, Begin, End, Link, Run, Skip, Small
from gpubench.infra.remote.sender import BLOCK

BATCHES_AHEAD = 8
QUICK_CHECK_BYTES = 16 * BLOCK  # of a larger file, only the first and last block are compared before more is fetched
SPARE_BYTES = 256 << 20  # that large files leave free; on a small disk, a twentieth
SMALL_SPARE_BYTES = 256 << 10
CHANGING = "it was still being written"
# The file's name or size is at fault, so no other try will store it.
_UNSTORABLE = (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EFBIG)


class Want(NamedTuple):
    entry: Entry
    target: str
    base: str | None  # the earlier copy or the part that `sums` describe
    held: int
    sums: list[str | None]


class Tally:
    """What is left of one pass, over all runs."""

    def __init__(self) -> None:
        self.files = self.bytes = 0
        self.promised = 0  # bytes asked for and not yet written


class Receiver:
    """One run in one pass. It writes only inside that run's folder and its index's."""

    def __init__(self, run: Run, index: Index, link: Link, tally: Tally, pass_id: int) -> None:
        self.run, self.index, self.link, self.tally, self.pass_id = run, index, link, tally, pass_id
        self.room = 0  # by how much its files may still outgrow their listed sizes
        self.no_space: Entry | None = None  # the first file that this disk had no room for
        self._top = f"{index.run_folder}/"
        self._made: set[str] = set()

    def wants(self, where: str, thorough: bool) -> Iterator[tuple[Receiver, list[Want]]]:
        self._made.clear()
        parts = set(os.listdir(self.index.folder)) - {"index"}
        empty = not parts and not os.listdir(self._top)
        for batch in self.index.entries(where):
            disk = shutil.disk_usage(self.index.folder)
            wants = []
            for entry in batch:
                want = Want(entry, self._top + self.index.name(entry), None, 0, [])
                if parts and (part := self.index.part(entry)).name in parts:
                    want = self._with_sums(want, str(part), thorough)
                elif not empty and os.access(want.target, os.R_OK) and os.path.isfile(want.target):
                    want = self._with_sums(want, want.target, thorough)
                needed = _on_disk(want)
                spare = SMALL_SPARE_BYTES if needed <= sender.CHUNK else min(SPARE_BYTES, disk.total // 20)
                if needed and needed + spare > disk.free - self.tally.promised:
                    self.no_space = self.no_space or entry
                    continue
                self.tally.promised += needed
                self.tally.bytes -= min(want.held, entry.size)
                wants.append(want)
            self.link.tick()
            if wants:
                yield self, wants

    def _with_sums(self, want: Want, base: str, thorough: bool) -> Want:
        with open(base, "rb", buffering=0) as file:
            held = os.fstat(file.fileno()).st_size
            sums: list[str | None] = []
            for start in range(0, held, BLOCK):
                self.link.tick()
                if thorough or held <= QUICK_CHECK_BYTES or start == 0 or start + 2 * BLOCK > held:
                    sums.append(sender.checksum(os.pread(file.fileno(), min(BLOCK, held - start), start)))
                else:
                    sums.append(None)
        return Want(want.entry, want.target, base, held, sums)

    def receive(self, wants: list[Want]) -> None:
        waiting = deque(wants)
        outcomes: list[tuple[int, int, str | None, int]] = []

        def note(want: Want, state: State, size: int, why: str | None = None) -> None:
            outcomes.append((state, size, why, want.entry.row))
            self.tally.files -= 1
            self.tally.promised -= _on_disk(want)

        try:
            while waiting:
                reply = self.link.next()
                if isinstance(reply, Small):
                    data, at = self.link.next(), 0
                    announced = sum(size or 0 for size, _ in reply.files)
                    if not isinstance(data, memoryview) or len(data) != announced or len(reply.files) > len(waiting):
                        raise BadCopy("The pod sent other files than it announced.")
                    for size, mtime_ns in reply.files:
                        want = waiting.popleft()
                        self.tally.bytes -= max(0, want.entry.size - want.held)
                        note(want, *self._store_small(want, None if size is None else data[at : at + size], mtime_ns))
                        at += size or 0
                elif isinstance(reply, Begin):
                    want = waiting.popleft()
                    note(want, *self._store(want, reply))
                elif isinstance(reply, Skip):
                    want = waiting.popleft()
                    self.tally.bytes -= max(0, want.entry.size - want.held)
                    note(want, State.WANTED, want.entry.size, reply.why)
                else:
                    raise BadCopy("The pod sent something that was not asked for.")
        finally:
            self.index.note(outcomes, self.pass_id)

    def _allow(self, want: Want, size: int) -> None:
        if size > want.entry.size:
            self.room -= size - want.entry.size
            if self.room < 0:
                raise BadCopy(f"The pod sent {want.entry.path!r:.200} at a size that is past the limit for a run.")

    def _store_small(self, want: Want, data: memoryview | None, mtime_ns: int) -> tuple[State, int, str | None]:
        size = want.held if data is None else len(data)
        self._allow(want, size)
        try:
            if data is None:
                if want.base is None:
                    raise BadCopy(f"The pod held back {want.entry.path!r:.200}, which is not here.")
                if want.base != want.target:
                    self._publish(want.base, want.target, mtime_ns)
            elif want.base is None:
                # With no earlier copy to keep, a draft would only double the cost of a small file.
                self._make_folder(want.target)
                _write(want.target, data, mtime_ns)
            else:
                part = str(self.index.part(want.entry))
                _write(part, data, mtime_ns)
                self._publish(part, want.target, mtime_ns)
        except OSError as error:
            return _refused(error, size)
        return State.HERE, size, None

    def _store(self, want: Want, begin: Begin) -> tuple[State, int, str | None]:
        self._allow(want, begin.size)
        if begin.keep > min(want.held, begin.size):
            raise BadCopy(f"The pod held back {want.entry.path!r:.200}, which is not here.")
        self.tally.bytes += begin.size - begin.keep - max(0, want.entry.size - want.held)
        part, size = self.index.part(want.entry), begin.keep
        unchanged = want.base == want.target and begin.keep == begin.size == want.held
        with contextlib.nullcontext() if unchanged else open(self._start_part(want, begin, part), "ab") as out:
            while isinstance(data := self.link.next(), memoryview):
                size += len(data)
                if not out or not data or size > begin.size:
                    raise BadCopy(f"The pod sent more of {want.entry.path!r:.200} than it announced.")
                out.write(data)
                self.tally.bytes -= len(data)
        self.tally.bytes -= begin.size - size
        if not isinstance(data, End) or (size < begin.size and data.change != "rewritten"):
            raise BadCopy(f"The pod sent less of {want.entry.path!r:.200} than it announced.")
        if data.change == "rewritten":
            return State.WANTED, begin.size, CHANGING
        try:
            if not unchanged:
                self._publish(str(part), want.target, begin.mtime_ns)
        except OSError as error:
            return _refused(error, size)
        if data.change == "grew":
            return State.UNCHECKED, size, CHANGING
        return State.UNCHECKED if None in want.sums and begin.keep > BLOCK else State.HERE, size, None

    def _start_part(self, want: Want, begin: Begin, part: Path) -> Path:
        """A part that holds the bytes to keep. The earlier copy stays, unless it is large and only gets longer."""
        if want.base == want.target and begin.keep == want.held > BLOCK:
            os.replace(want.target, part)
        elif want.base == want.target:
            disk = shutil.disk_usage(part.parent)
            if begin.size > BLOCK and disk.free - self.tally.promised - want.held < min(SPARE_BYTES, disk.total // 20):
                os.replace(want.target, part)  # there is no room for both
            else:
                with open(want.target, "rb") as earlier, part.open("wb") as out:
                    for start in range(0, begin.keep, BLOCK):
                        out.write(earlier.read(min(BLOCK, begin.keep - start)))
                        self.link.tick()
        part.touch()
        os.truncate(part, begin.keep)
        return part

    def _publish(self, part: str, target: str, mtime_ns: int) -> None:
        os.utime(part, ns=(mtime_ns, mtime_ns))
        self._make_folder(target)
        os.replace(part, target)

    def _make_folder(self, target: str) -> None:
        if (folder := target[: target.rindex("/")]) not in self._made:
            os.makedirs(folder, exist_ok=True)
            self._made.add(folder)


def fetch(link: Link, batches: Iterable[tuple[Receiver, list[Want]]]) -> None:
    """Requests run ahead of the answers, so that the link's delay is paid once."""
    asked: deque[tuple[Receiver, list[Want]]] = deque()
    for receiver, wants in batches:
        link.send("want", stamp=receiver.run.stamp, files=[(want.entry.path, want.held, want.sums) for want in wants])
        asked.append((receiver, wants))
        if len(asked) > BATCHES_AHEAD:
            Receiver.receive(*asked.popleft())
    while asked:
        Receiver.receive(*asked.popleft())


def _on_disk(want: Want) -> int:
    """What the file will add, in whole pages."""
    return max(0, (want.entry.size - want.held + 4095) & ~4095)


def _refused(error: OSError, size: int) -> tuple[State, int, str]:
    if error.errno not in _UNSTORABLE:
        raise error
    return State.WANTED, size, f"this disk cannot store it: {error.strerror}"


def _write(path: str, data: memoryview, mtime_ns: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
        os.utime(descriptor, ns=(mtime_ns, mtime_ns))
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)
