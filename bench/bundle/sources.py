"""Which files may leave this machine: not what git ignores, nothing named like a credential, and not too much."""

import heapq
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpubench.bench.bundle import credentials, git
from gpubench.errors import GpubenchError

MAX_BYTES = 256 << 20
MAX_FILES = 20_000
LARGEST_NAMED = 5

_CLUTTER = frozenset(git.CLUTTER) - {".venv"}
_ENVIRONMENT = re.compile(r"(.*/)(?:pyvenv\.cfg|conda-meta/history)")
_OUR_RESULTS = re.compile(r"[^/]+/\d{8}T\d{6}Z/.*|results\.(?:md|csv)|report\.html", re.DOTALL)

Lister = Callable[[Path], dict[str, bool]]  # as `git.files`


class File(NamedTuple):
    path: str
    status: os.stat_result
    untracked: bool = False
    included: bool = False  # by --include


@dataclass
class Selection:
    """The contents of a bundle, by their names in it."""

    results: Path
    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # to their targets
    left_out: dict[str, tuple[str, str]] = field(default_factory=dict)  # with the path, and why: "it ..."

    def add(self, source: Path, name: str, lister: Lister, follow: bool, included: bool = False) -> None:
        """A link that stays inside `source` goes as a link. With `follow`, another goes as what it leads to."""
        if source.is_dir():
            self._add_folder(source, name, lister, follow, included, (source.resolve(),))
        elif source.is_file():
            self._take(name, File(str(source), source.stat(), included=included))

    def has(self, name: str) -> bool:
        """That file, or any in that folder."""
        inside = f"{name}/"
        return self.resolved(name) in self.files or any(each.startswith(inside) for each in self.files)

    def resolved(self, name: str) -> str:
        """Through any link of the bundle."""
        for link, target in self.links.items():
            if f"{name}/".startswith(f"{link}/"):
                return os.path.normpath(os.path.join(link, "..", target) + name[len(link) :])
        return name

    def _add_folder(
        self, folder: Path, name: str, lister: Lister, follow: bool, included: bool, roots: tuple[Path, ...]
    ) -> None:
        """`roots` are the real places of the source, and of each linked folder on the way here."""
        listed = lister(folder)
        self.left_out.pop(name, None)
        self.links.pop(name, None)
        environments = tuple(found[1] for each in listed if (found := _ENVIRONMENT.fullmatch(each)))
        results = f"{self.results}/"
        for relative, untracked in listed.items():
            path, goes_as = f"{folder}/{relative}", f"{name}/{relative}"
            if relative.startswith(environments) or not _CLUTTER.isdisjoint(relative.split("/")):
                continue
            if path.startswith(results) and _OUR_RESULTS.fullmatch(path, len(results)) and not included:
                continue
            try:
                status = os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):  # deleted, and not yet in git
                continue
            if not included and credentials.by_name(
                f"/{relative}/" if stat.S_ISDIR(status.st_mode) else f"/{relative}"
            ):
                self.left_out[goes_as] = path, "is named like a credential"
            elif stat.S_ISREG(status.st_mode):
                self._take(goes_as, File(path, status, untracked, included))
            elif stat.S_ISDIR(status.st_mode) and os.path.exists(f"{path}/.git"):
                self._add_folder(Path(path), goes_as, lister, follow, included, roots)
            elif stat.S_ISLNK(status.st_mode):
                self._add_link(Path(path), goes_as, lister, follow, included, roots)

    def _add_link(
        self, link: Path, name: str, lister: Lister, follow: bool, included: bool, roots: tuple[Path, ...]
    ) -> None:
        target = Path(os.path.realpath(link))
        if target.is_relative_to(roots[-1]):
            self.links[name] = os.path.relpath(target, link.parent.resolve())
        elif not target.exists() or any(each.is_relative_to(target) for each in (*roots, Path.home().resolve())):
            return  # a loop, or all of the home folder
        elif not (follow or included):
            self.left_out[name] = str(link), f"is a link that leads out of {roots[0]}"
        elif not included and credentials.by_name(f"{target}/" if target.is_dir() else str(target)):
            self.left_out[name] = str(link), "is a link to what is named like a credential"
        elif target.is_dir():
            self._add_folder(target, name, lister, follow, included, (*roots, target))
        elif target.is_file():
            self._take(name, File(str(link), target.stat(), included=included))

    def _take(self, name: str, file: File) -> None:
        untracked = self.files[name].untracked if name in self.files else file.untracked or file.included
        self.files[name] = file if untracked == file.untracked else file._replace(untracked=untracked)
        self.left_out.pop(name, None)
        self.links.pop(name, None)

    def check_size(self) -> None:
        size = sum(file.status.st_size for file in self.files.values())
        advice = "List what the pod does not need in a .gitignore, or let `setup` fetch it into $GPUBENCH_CACHE."
        if size > MAX_BYTES:
            largest = heapq.nlargest(LARGEST_NAMED, self.files.values(), key=lambda file: file.status.st_size)
            lines = "".join(f"  {file.status.st_size / (1 << 20):9,.1f} MiB  {file.path}\n" for file in largest)
            raise GpubenchError(
                f"The upload would be {size / (1 << 20):,.0f} MiB, and the limit is {MAX_BYTES >> 20} MiB. "
                f"Its largest files:\n{lines}{advice}"
            )
        if len(self.files) > MAX_FILES:
            folders = Counter("/".join(name.split("/")[1:-1][:3]) for name in self.files)
            lines = "".join(f"  {count:9,}  {folder}\n" for folder, count in folders.most_common(LARGEST_NAMED))
            raise GpubenchError(
                f"The upload would have {len(self.files):,} files, and the limit is {MAX_FILES:,}. "
                f"Its fullest folders:\n{lines}{advice}"
            )


def not_ignored(folder: Path, wanted: bool) -> dict[str, bool]:
    """As `git.files`. A folder with neither a repository nor a .gitignore can do without git."""
    if not (shutil.which("git") or git.top_of(folder)):
        names = list(_walk(str(folder), ""))
        if ".gitignore" not in map(os.path.basename, names):
            return dict.fromkeys(names, True)
    return git.files(folder, wanted)


def everything(folder: Path) -> dict[str, bool]:
    """A lister that asks git nothing."""
    return dict.fromkeys(_walk(str(folder), ""), False)


def _walk(folder: str, prefix: str) -> Iterator[str]:
    with os.scandir(folder) as found:
        for each in found:
            if not each.is_dir(follow_symlinks=False):
                yield prefix + each.name
            elif each.name not in git.CLUTTER:
                yield from _walk(each.path, f"{prefix}{each.name}/")


def matching(pattern: str, places: list[Path], roots: list[Path]) -> list[Path]:
    """What an --include names: as a shell would read it in any of the places, or failing that, at any depth."""
    path = Path(pattern).expanduser()
    if path.is_absolute():
        places, path = [Path(path.anchor)], path.relative_to(path.anchor)
    if path.name == "**":
        path = path.parent
    for glob, starts in ((str(path), places), (f"**/{path}", [] if "/" in pattern else roots)):
        try:
            literal = [start / glob for start in starts if os.path.lexists(start / glob)]
            found = literal or [each for start in starts for each in start.glob(glob)]
        except ValueError as error:
            raise GpubenchError(f"--include {pattern}: {error}.") from None
        if pattern and (paths := sorted({Path(os.path.normpath(each)) for each in found})):
            break
    else:
        raise GpubenchError(f"--include {pattern!r} names no file.")
    inside = [each for each in paths if any(map(each.is_relative_to, roots))]
    if not inside or any(Path.home().resolve().is_relative_to(each.resolve()) for each in inside):
        where = " or ".join(map(str, roots)) or "a workload of your own"
        raise GpubenchError(f"--include {pattern}: {paths[0]} lies outside {where}, which is all that is uploaded.")
    return inside
