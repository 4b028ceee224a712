"""What the pod last said that an unfinished run holds, and how much of it is here.

It lives beside the run's folder, where no name that a pod sends can reach it, with the files that are under way.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpubench.infra.remote import sender
from gpubench.infra.remote.link import BadCopy, Changes, Run

_PART = r"(?!\.\.?(?:/|\Z))[^\x00-\x1f\x7f/]{1,255}"
_PATH = re.compile(rf"{_PART}(?:/{_PART}){{0,{sender.MAX_DEPTH - 1}}}")
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS files (
    path TEXT UNIQUE, size INT, version INT, twin INT, state INT DEFAULT 0, pass INT DEFAULT 0, why TEXT
);
CREATE TABLE IF NOT EXISTS run (id INTEGER PRIMARY KEY, listed BLOB, saved INT);
"""


class State(IntEnum):
    WANTED = 0
    UNCHECKED = 1  # here, but pieced together without comparing all of it, or read while it grew
    HERE = 2
    DELETED = 3  # by the job. Our copy stays until what may have replaced it has come


class Entry(NamedTuple):
    row: int
    path: str
    size: int
    twin: bool  # its name differs from another's only by case
    why: str | None  # it could not be fetched


class Index:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder, self.folder = run_folder, self.beside(run_folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.db = sqlite3.connect(self.folder / "index")
        try:
            self.db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            self.db.close()
            if isinstance(error, sqlite3.OperationalError):
                raise
            (self.folder / "index").unlink()  # damaged by a power cut. The checksums will find what is here
            self.db = sqlite3.connect(self.folder / "index")
            self.db.executescript(_SCHEMA)
        self.ignores_case = (self.folder / "INDEX").exists()

    @staticmethod
    def beside(run_folder: Path) -> Path:
        return run_folder.with_name(f".download-{run_folder.name}")

    def close(self) -> None:
        self.db.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def listed(self) -> Run | None:
        row = self.db.execute("SELECT listed FROM run").fetchone()
        return msgspec.json.decode(row[0], type=Run) if row else None

    @property
    def saved(self) -> bool:
        """All that can come is here, and synced."""
        return bool(self.db.execute("SELECT 1 FROM run WHERE saved").fetchone())

    def note_saved(self) -> None:
        with self.db:
            self.db.execute("UPDATE run SET saved = 1")

    def begin(self, run: Run) -> None:
        """Until `commit`, the last listing stands."""
        self.db.execute("REPLACE INTO run VALUES (1, ?, 0)", [msgspec.json.encode(run)])
        if run.anew:
            # `pass` keeps the state for a file that turns out to be unchanged.
            self.db.execute(f"UPDATE files SET pass = -state, state = {State.DELETED:d} WHERE state < 3")

    def apply(self, changes: Changes) -> None:
        for path, *_ in changes.files:
            if not _PATH.fullmatch(path) or (len(path) > 63 and _too_long(path.encode())):
                raise BadCopy(f"The pod named a file {path!r:.200}, which is not a plain path inside its run.")
        gone = ((path,) for path in changes.gone)
        self.db.executemany(f"UPDATE files SET state = {State.DELETED:d}, pass = 0 WHERE path = ?", gone)
        self.db.executemany(
            """INSERT INTO files (path, size, version, twin) VALUES (?1, ?2, ?3, ?4) ON CONFLICT (path) DO UPDATE SET
            state = CASE WHEN size = ?2 AND version = ?3 AND twin = ?4 AND pass < 0 THEN -pass ELSE 0 END,
            size = ?2, version = ?3, twin = ?4, pass = 0, why = NULL""",
            changes.files,
        )

    def commit(self) -> None:
        self.db.commit()

    def total(self, where: str) -> tuple[int, int]:
        """Files and bytes."""
        files, size = self.db.execute(f"SELECT count(*), total(size) FROM files WHERE {where}").fetchone()
        return files, int(size)

    def entries(self, where: str) -> Iterator[list[Entry]]:
        """In batches: the record and the log, then by size. Small files keep their folders' order."""
        order = f"path NOT IN {sender.FIRST}, max(size, 65536), rowid"
        rows = [row for (row,) in self.db.execute(f"SELECT rowid FROM files WHERE {where} ORDER BY {order}")]
        for start in range(0, len(rows), sender.BATCH):
            chosen = ",".join(map(str, rows[start : start + sender.BATCH]))
            query = f"SELECT rowid, path, size, twin, why FROM files WHERE rowid IN ({chosen}) ORDER BY {order}"
            yield list(map(Entry._make, self.db.execute(query)))

    def note(self, outcomes: list[tuple[int, int, str | None, int]], pass_id: int) -> None:
        """Each is a state, a size, the reason for a failure, and a row."""
        with self.db:
            query = f"UPDATE files SET state = ?, size = ?, why = ?, pass = {pass_id:d} WHERE rowid = ?"
            self.db.executemany(query, outcomes)

    def lists(self, path: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM files WHERE path = ?", [path]).fetchone())

    def name(self, entry: Entry) -> str:
        """A Mac's disk takes `Out` and `out` for one name, so there the second file gets another."""
        if entry.twin and self.ignores_case:
            folder, slash, name = entry.path.rpartition("/")
            return f"{folder}{slash}{name[:60]}~{_digest(entry.path)[:8]}"
        return entry.path

    def part(self, entry: Entry) -> Path:
        return self.folder / _digest(entry.path)

    def purge(self) -> Iterator[None]:
        """Delete what the job deleted, a step at a time."""
        deleted = f"state = {State.DELETED:d}"
        for batch in self.entries(deleted):
            for entry in batch:
                self.part(entry).unlink(missing_ok=True)
                name = Path(self.name(entry))
                with contextlib.suppress(OSError):
                    (self.run_folder / name).unlink()
                    for parent in name.parents[:-1]:
                        os.rmdir(self.run_folder / parent)
                yield
        with self.db:
            if self.db.execute(f"DELETE FROM files WHERE {deleted}").rowcount and self.ignores_case:
                self.db.execute("UPDATE files SET pass = 0")  # `out` may have taken a new `Out` with it


def _too_long(path: bytes) -> bool:
    return len(path) > sender.MAX_PATH_BYTES or max(map(len, path.split(b"/"))) > 255


def _digest(path: str) -> str:
    return hashlib.sha256(path.encode()).hexdigest()[:32]
