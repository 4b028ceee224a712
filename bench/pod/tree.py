"""A workload's working tree, brought up to a bundle in place. What jobs made there stays, so builds are incremental."""

import json
import os
import shutil
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpubench.bench.pod.store import COMPILED, Entry, Store
from gpubench.files import write_whole

SECOND_NS = 10**9


@dataclass(frozen=True)
class Tree:
    folder: Path

    @property
    def marks(self) -> Path:
        """Where the harness notes that a set-up or a build is done."""
        return self.folder / "marks"

    def update(self, store: Store, pages: list[str]) -> str:
        """Returns the version, which is new whenever the sources are."""
        self.marks.mkdir(parents=True, exist_ok=True)
        wanted, state = store.entries(pages), self._state()
        had: dict[str, list[Any]] = state["files"]  # for each name, its entry and its status as we left it
        edited = state["pages"] != pages
        prepared_ns = max((path.stat().st_mtime_ns for path in self.marks.rglob("*") if path.is_file()), default=0)
        due: list[str] = []
        patched: list[str] = []
        for name, entry in wanted.items():
            status = _status(f"{self.folder}/{name}")
            if name not in had or had[name][0] != entry or not status:
                due.append(name)
            elif _facts(status) != had[name][1]:
                (patched if status.st_ctime_ns <= prepared_ns else due).append(name)
        if not (edited or due):
            return str(state["version"])
        if edited:
            if patched:  # the set-up or the build changed these, and must do so again
                shutil.rmtree(self.marks)
                self.marks.mkdir()
            due += patched
            # An update that is cut short belongs to no version, and may leave any name of either.
            had = {name: [None, None] for name in due} | had
            self._save({"pages": None, "version": "", "files": had})
        for name in sorted(had.keys() - wanted.keys(), reverse=True):
            self._remove(name, had.pop(name)[0])
        for name in sorted(due):
            had[name] = [wanted[name], _facts(self._place(name, wanted[name], store))]
        version = os.urandom(8).hex() if edited else state["version"]
        self._save({"pages": pages, "version": version, "files": had})
        return str(version)

    def _state(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "state.json").read_bytes()))
        except (FileNotFoundError, ValueError):
            return {"pages": None, "version": "", "files": {}}

    def _save(self, state: dict[str, Any]) -> None:
        write_whole(self.folder / "state.json", json.dumps(state))

    def _remove(self, name: str, entry: Entry | None) -> None:
        path = self.folder / name
        with suppress(OSError):  # a folder that holds a job's files stays
            path.rmdir() if entry and entry[0] == "folder" else path.unlink()
            os.removedirs(path.parent)

    def _place(self, name: str, entry: Entry, store: Store) -> os.stat_result:
        """Never by writing into the old file, which a run's results may share by a hard link."""
        kind, pieces = entry
        path = self.folder / name
        if kind == "folder":
            _make_folder(path)
            return path.lstat()
        _make_folder(path.parent)
        if old := _status(str(path)):
            shutil.rmtree(path) if stat.S_ISDIR(old.st_mode) else path.unlink()
        if kind == "link":
            path.symlink_to(pieces[0])
            return path.lstat()
        time_ns = time.time_ns()
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755 if kind == "program" else 0o644), "wb") as file:
            for data in map(store.read, pieces):
                if not file.tell() and data.startswith(COMPILED):
                    time_ns -= 3600 * SECOND_NS
                file.write(data)
        if old and old.st_mtime_ns // SECOND_NS == time_ns // SECOND_NS:
            time_ns += SECOND_NS  # Python's bytecode cache tells versions apart by whole seconds
        os.utime(path, ns=(time_ns, time_ns))
        return path.lstat()


def _make_folder(path: Path) -> None:
    """A job's file may be in the way."""
    if not path.is_dir():
        _make_folder(path.parent)
        path.unlink(missing_ok=True)
        path.mkdir()


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _facts(status: os.stat_result) -> list[int]:
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns, status.st_mode, status.st_ino]
