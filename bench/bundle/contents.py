"""Reading the chosen files: each is checked for credentials and cut into pieces, once until it changes."""

import os
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from gpubench.bench.bundle import credentials
from gpubench.bench.bundle.credentials import AccountKeys, Found
from gpubench.bench.bundle.sources import File
from gpubench.bench.pod.store import checksum
from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.masking import SHORTEST_LINE, Mask

LEAST_PIECE_BYTES = 24 << 10
MOST_PIECE_BYTES = 48 << 10
BATCH_BYTES = 32 << 20  # of files in memory at once
SETTLED_NS = 2 * 10**9  # some file systems' times are this coarse, so a newer file may change again unseen


class Piece(NamedTuple):
    """Where some bytes of the upload lie on this machine."""

    path: str
    offset: int
    size: int

    def read(self, name: str) -> bytes:
        """Only what was checked for credentials may go."""
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            file.seek(self.offset)
            if checksum(data := file.read(self.size)) == name:
                return data
        raise GpubenchError(f"{self.path} changed while it was being uploaded. Run the command again.")


class Seen(msgspec.Struct, array_like=True, gc=False):
    facts: tuple[int, int, int, int]
    pieces: list[tuple[str, int]]  # with their sizes
    found: Found | None


class _Opened(NamedTuple):
    file: File
    users: bool
    key: str  # in the index
    facts: tuple[int, int, int, int]
    content: bytes  # empty if there was no need to read it
    seen: Seen | None


class _Index(msgspec.Struct):
    rules: str = ""
    files: dict[str, Seen] = {}


class Reader:
    def __init__(self, keys: AccountKeys, secrets: dict[str, str], index: Path | None, copy: BinaryIO | None) -> None:
        """`index` remembers files from one run to the next. With `copy`, later edits cannot reach the upload."""
        self.keys, self.index, self.copy = keys, index, copy
        # A short value would be found in any file by chance.
        self.secrets = {name: Mask([value]).values for name, value in secrets.items() if len(value) >= SHORTEST_LINE}
        self.pieces: dict[str, Piece] = {}
        self._old, self._new = _Index(), _Index(credentials.rules_id(keys))
        self._settled_ns = time.time_ns() - SETTLED_NS
        with suppress(OSError, msgspec.MsgspecError):
            self._old = msgspec.msgpack.decode(index.read_bytes(), type=_Index) if index else self._old
        if self._old.rules != self._new.rules:
            self._old = _Index()

    def take(self, files: dict[str, File]) -> dict[str, list[str] | Found]:
        """For each name in the bundle, the names of its pieces, or what keeps it here."""
        taken: list[list[str] | Found] = []
        with ThreadPoolExecutor(1) as pool:
            for names in _batches(files):
                batch = [self._open(files[name], users=name.startswith("user/")) for name in names]
                taken += map(self._take, batch, self._examine(batch, pool))
        return dict(zip(files, taken, strict=True))

    def _open(self, file: File, users: bool) -> _Opened:
        status = file.status
        facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        key = f"{users:d}{file.path!a}"
        seen = self._old.files.get(key)
        if seen and seen.facts != facts:
            seen = None
        content = _read(file.path) if not seen or (users and self.secrets) or self.copy else b""
        grown = content and len(content) != status.st_size
        return _Opened(file, users, key, facts, content, None if grown else seen)

    def _examine(self, batch: list[_Opened], pool: Executor) -> list[Seen]:
        """Kingfisher searches the user's changed files on another core."""
        changed = [each.content if each.users and not each.seen else b"" for each in batch]
        theirs = pool.submit(lambda: [credentials.by_kingfisher(content) for content in changed])
        ours = [each.seen or self._first_look(each) for each in batch]
        for seen, found in zip(ours, theirs.result(), strict=True):
            seen.found = seen.found or found
        return ours

    def _first_look(self, opened: _Opened) -> Seen:
        pieces = [(checksum(each), len(each)) for each in _cut(opened.content)]
        return Seen(opened.facts, pieces, credentials.by_our_rules(opened.content, self.keys))

    def _take(self, opened: _Opened, seen: Seen) -> list[str] | Found:
        file, content, secrets = opened.file, opened.content, self.secrets if opened.users else {}
        if file.status.st_ctime_ns < self._settled_ns:
            self._new.files[opened.key] = seen
        held = next((name for name, values in secrets.items() if any(each in content for each in values)), None)
        found = seen.found or (Found(f"holds the value of {held}") if held else None)
        if found and (found.account or not file.included):
            return found
        path, offset = file.path, 0
        if self.copy:
            path, offset = self.copy.name, self.copy.tell()
            self.copy.write(content)
        for name, size in seen.pieces:
            self.pieces[name] = Piece(path, offset, size)
            offset += size
        return [name for name, _ in seen.pieces]

    def remember(self) -> None:
        if self.index and self._new != self._old:
            with suppress(OSError):  # it only saves time
                self.index.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self.index, msgspec.msgpack.encode(self._new), mode=0o600)


def _batches(files: dict[str, File]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, file in files.items():
        names.append(name)
        size += file.status.st_size
        if size >= BATCH_BYTES:
            yield names
            names, size = [], 0
    yield names


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise GpubenchError(f"Cannot read {os.path.normpath(path)}: {error.strerror}.") from None


def _cut(content: bytes) -> Iterator[memoryview]:
    """At line ends that the text before them picks, so that an edit changes one piece and shifts no other."""
    start = 0
    while start < len(content):
        limit = start + MOST_PIECE_BYTES
        end = content.find(b"\n", start + LEAST_PIECE_BYTES, limit)
        while end >= 0 and zlib.crc32(content[end - 64 : end]) % 64:
            end = content.find(b"\n", end + 1, limit)
        end = limit if end < 0 else end + 1
        yield memoryview(content)[start:end]
        start = end
