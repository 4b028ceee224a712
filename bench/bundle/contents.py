"""Reading the chosen files: each is checked for credentials and cut into pieces, once until it changes."""

import os
import time
import zlib
from collections.abc import Iterator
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

    def take(self, file: File, users: bool) -> list[str] | Found:
        """The names of its pieces, or what keeps it here."""
        status = file.status
        facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        key = f"{users:d}{file.path!a}"
        seen, secrets = self._old.files.get(key), self.secrets if users else {}
        if seen and seen.facts != facts:
            seen = None
        content = _read(file.path) if not seen or secrets or self.copy else b""
        if not seen or (content and len(content) != status.st_size):
            pieces = [(checksum(each), len(each)) for each in _cut(content)]
            seen = Seen(facts, pieces, credentials.in_content(content, self.keys, thorough=users))
        if status.st_ctime_ns < self._settled_ns:
            self._new.files[key] = seen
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
