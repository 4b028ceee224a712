"""The uploaded pieces, each named by its checksum, so that none is sent twice.

A bundle is a list of pages. A page is a piece too, and maps some of the bundle's names to their entries.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from gpubench.errors import GpubenchError
from gpubench.files import write_whole

Kind = Literal["file", "program", "link", "folder"]
Entry = tuple[Kind, list[str]]  # with a file's pieces, or a link's target

# What a compiler made. It gets an older time than its sources, or `make` would take it for fresh.
COMPILED = (b"\x7fELF", b"!<arch>", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


def checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def pieces_of(entries: Iterable[Entry]) -> set[str]:
    return {piece for kind, pieces in entries if kind != "link" for piece in pieces}


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / "pieces"

    def receive(self, stream: BinaryIO) -> int:
        """Each piece follows a line with its name and size. Those before a broken link are kept."""
        self.folder.mkdir(exist_ok=True)
        total = 0
        while line := stream.readline():
            name, size = line.decode().split()
            data = stream.read(int(size))
            if checksum(data) != name:
                raise GpubenchError("A file was damaged on its way to the pod.")
            write_whole(self.folder / name, data)
            total += len(data)
        return total

    def read(self, piece: str) -> bytes:
        path = self.folder / piece
        data = path.read_bytes()
        if checksum(data) != piece:  # a power cut can leave a file empty
            path.unlink()
            raise GpubenchError("An uploaded file was damaged on the pod's disk. The same command sends it again.")
        return data

    def entries(self, pages: list[str]) -> dict[str, Entry]:
        return {name: entry for page in pages for name, entry in json.loads(self.read(page)).items()}

    def missing(self, pages: list[str]) -> list[str]:
        there = set(os.listdir(self.folder))
        needed = {*pages, *pieces_of(self.entries([page for page in pages if page in there]).values())}
        return sorted(needed - there)

    def prune(self, kept_pages: set[str], older_than: float) -> None:
        """A newer piece may be part of another terminal's upload."""
        there = set(os.listdir(self.folder))
        kept = kept_pages.union(*(pieces_of(self.entries([page]).values()) for page in kept_pages & there))
        for path in (self.folder / name for name in there - kept):
            with suppress(OSError):
                if path.stat().st_mtime < older_than:
                    path.unlink()
