"""Putting the files that a run line makes into the run's folder, as hard links, while it runs."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from gpubench.harness.command import tree
from gpubench.harness.command.workspace import Workspace

LEAST_INTERVAL_S = 1.0
IDLE_FACTOR = 50  # looking for new files takes at most a fiftieth of one core from the job
ABOVE = "_root"  # holds what was made outside the folder in which the command starts


class Outputs:
    """Of one case: all the repeats of one run line."""

    def __init__(self, space: Workspace, target: Path, globs: Sequence[str]) -> None:
        self._space, self._target = space, target
        self._globs = [os.path.normpath(glob) for glob in globs]
        self._start = "" if space.folder == space.root else f"{space.folder.relative_to(space.root)}/"
        self._placed: dict[str, tuple[str, tuple[int, int, int]]] = {}
        self._before = self._snapshot()
        self._due = time.monotonic() + LEAST_INTERVAL_S
        self.made: tree.Snapshot = {}
        self.missed: dict[str, OSError] = {}

    @property
    def kept(self) -> int:
        return len(self._placed)

    def tick(self) -> None:
        if (started := time.monotonic()) > self._due:
            self.collect(may_copy=False)
            self._due = time.monotonic() + max(LEAST_INTERVAL_S, IDLE_FACTOR * (time.monotonic() - started))

    def collect(self, may_copy: bool = True) -> None:
        self.made, self.missed = tree.changed(self._before, self._snapshot()), {}
        for name in self._placed.keys() - self.made.keys():  # a link would keep its space in use
            with suppress(OSError):
                os.unlink(self._placed.pop(name)[0])
        fresh = [name for name, facts in self.made.items() if self._placed.get(name, ("", None))[1] != facts]
        fresh = list(filter(self._fetched, fresh))
        if new := [name for name in fresh if name not in self._placed]:
            with suppress(OSError), (self._space.marks / "linked").open("ab") as file:
                file.write(b"".join(os.fsencode(f"{self._space.root}/{name}\0") for name in new))
        for name in fresh:
            try:
                self._place(name, may_copy)
            except OSError as error:
                self.missed[name] = error

    def _place(self, name: str, may_copy: bool) -> None:
        source = f"{self._space.root}/{name}"
        if name in self._placed:
            target = self._placed[name][0]
            with suppress(FileNotFoundError):
                if os.path.samefile(source, target):
                    return
                os.unlink(target)
        else:
            inside = name.startswith(self._start)
            target = f"{self._target}/{name[len(self._start) :] if inside else f'{ABOVE}/{name}'}"
            while os.path.lexists(target):  # $GPUBENCH_OUT has a file of that name
                if os.path.exists(target) and os.path.samefile(source, target):
                    return
                target = "{}~{}".format(*os.path.splitext(target))
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.link(os.path.realpath(source) if os.path.islink(source) else source, target)
        except OSError as error:
            if not may_copy or error.errno == errno.ENOSPC:
                raise
            shutil.copy2(source, target)
        self._placed[name] = target, self.made[name]

    def _snapshot(self) -> tree.Snapshot:
        return tree.snapshot(self._space.root, wanted=self._entered)

    def _entered(self, cache: str) -> bool:
        """A glob reaches into a cache only by naming it."""
        return any(f"{glob}/".startswith(self._from_start(cache) + "/") for glob in self._globs)

    def _from_start(self, name: str) -> str:
        return os.path.relpath(f"/{name}", f"/{self._start}")

    def _fetched(self, name: str) -> bool:
        """A glob may match the path from the command's folder, a folder on that path, or the file's own name."""
        if not self._globs:
            return True
        path = self._from_start(name)
        return any(
            fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") or fnmatchcase(os.path.basename(path), each)
            for glob in self._globs
            for each in (glob, glob.replace("**/", ""))
        )


def unshare(space: Workspace, log: Callable[[str], None]) -> None:
    """Give the tree its own copy of each file that an earlier run's folder shares, before a line writes over it."""
    listing = space.marks / "linked"
    if not listing.exists():
        return
    for path in (Path(os.fsdecode(name)) for name in listing.read_bytes().split(b"\0") if name):
        if not path.is_file() or path.is_symlink() or path.stat().st_nlink == 1:
            continue
        draft = path.with_name(".gpubench-copy")
        try:
            shutil.copy2(path, draft)
            draft.replace(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            path.unlink()
            log(f"{path.name} is now only among the files of the run that made it: {error.strerror}")
    listing.unlink()
