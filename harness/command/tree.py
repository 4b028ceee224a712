"""Telling which files of a folder a shell line made or changed."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# By a path from the root: the size, the time of the last write, and the inode.
Snapshot = dict[str, tuple[int, int, int]]

_CACHES = {
    *(".git", ".hg", "__pycache__", ".cache", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox"),
    *(".nox", ".eggs", ".ipynb_checkpoints", "node_modules", ".triton", ".nv", ".ccache"),
}
ENVIRONMENT_FILES = frozenset({"pyvenv.cfg", "conda-meta"})
CACHE_FILES = ENVIRONMENT_FILES | {"CACHEDIR.TAG"}  # https://bford.info/cachedir/


def snapshot(
    root: Path, signs: frozenset[str] = CACHE_FILES, wanted: Callable[[str], bool] = lambda _: False
) -> Snapshot:
    """Its regular files, and links to them. A cache, known by its name or by one of `signs` in it, must be `wanted`."""
    found: Snapshot = {}
    folders = [""]
    while folders:
        prefix = folders.pop()
        try:
            with os.scandir(f"{root}/{prefix}") as listing:
                entries = list(listing)
        except OSError:  # the job has removed it
            continue
        if prefix and _is_cache(prefix[:-1].rpartition("/")[2], entries, signs) and not wanted(prefix):
            continue
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{prefix}{entry.name}/")
                elif stat.S_ISREG((facts := entry.stat()).st_mode):
                    found[prefix + entry.name] = facts.st_size, facts.st_mtime_ns, facts.st_ino
            except OSError:
                continue
    return found


def _is_cache(name: str, entries: "list[os.DirEntry[str]]", signs: frozenset[str]) -> bool:
    named = name in _CACHES or name.endswith(".egg-info") or name.startswith("torchinductor_")
    return named or any(entry.name in signs for entry in entries)


def changed(before: Snapshot, after: Snapshot) -> Snapshot:
    return {name: facts for name, facts in after.items() if before.get(name) != facts}


def version_of(path: Path) -> tuple[int, int] | None:
    """Its size and the time of its last write, which a faithful copy keeps."""
    with suppress(OSError, ValueError):
        facts = path.stat()
        return facts.st_size, facts.st_mtime_ns
    return None
