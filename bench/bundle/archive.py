"""A bundle's files, as a pod takes them and as a tarball."""

import hashlib
import json
import os
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpubench.bench.bundle.compress import write_gzip
from gpubench.bench.bundle.contents import Piece
from gpubench.bench.pod.store import COMPILED, Entry, checksum

FILES_A_PAGE = 64  # an edit sends its page again, and every run sends the list of pages
SOURCE_TIME = 1_600_000_000


@dataclass(frozen=True)
class Archive:
    """The same sources give the same one, on any machine."""

    entries: dict[str, Entry]
    pieces: dict[str, Piece]

    @cached_property
    def pages(self) -> dict[str, bytes]:
        """By their checksums."""
        count = 1 << (len(self.entries) // FILES_A_PAGE).bit_length()
        parts: dict[int, dict[str, Entry]] = defaultdict(dict)
        for name, entry in self.entries.items():
            parts[zlib.crc32(os.fsencode(name)) % count][name] = entry
        pages = (json.dumps(parts[number], sort_keys=True, separators=(",", ":")).encode() for number in sorted(parts))
        return {checksum(page): page for page in pages}

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256("".join(self.pages).encode()).hexdigest()

    def sizes(self) -> dict[str, int]:
        """Of all that a pod must have."""
        pages = {name: len(page) for name, page in self.pages.items()}
        return pages | {name: piece.size for name, piece in self.pieces.items()}

    def read(self, name: str) -> bytes:
        """A page or a piece."""
        return self.pages.get(name) or self.pieces[name].read(name)

    def write_tarball(self, path: Path) -> None:
        with path.open("wb") as file:
            write_gzip(file, self._tar())

    def _tar(self) -> Iterator[bytes]:
        # Other sources get another date: unpacked over the last, an edit of the same size would run as old bytecode.
        dated = SOURCE_TIME - int(self.sha256[:7], 16)
        for name, (kind, pieces) in sorted(self.entries.items()):
            member = tarfile.TarInfo(name)
            content = [] if kind == "link" else list(map(self.read, pieces))
            member.size, member.mode = sum(map(len, content)), 0o644 if kind == "file" else 0o755
            member.mtime = dated - 3600 if content and content[0].startswith(COMPILED) else dated
            if kind == "link":
                member.type, member.linkname = tarfile.SYMTYPE, pieces[0]
            elif kind == "folder":
                member.type = tarfile.DIRTYPE
            yield member.tobuf()
            yield from content
            yield bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)
