"""Which files of a folder may leave this machine: not what git ignores, never a secret, and not too much."""

import fnmatch
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from gpubench.errors import GpubenchError

MAX_BYTES = 256 << 20
MAX_FILES = 20_000

CLUTTER = {".git", ".hg", "__pycache__", ".DS_Store", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".runpod", ".gpubench", ".pulumi"}
SECRET_FILES = (
    *(".env", ".env[._-]*", ".envrc", "*.env", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
    *("*api_key", "*api_key.txt", "credentials", "credentials.json"),
)
PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\n)+[A-Za-z0-9+/]")

Ignores = list[tuple[Path, GitIgnoreSpec]]


@dataclass
class Selection:
    """The files of a bundle, by their names in it."""

    results: Path
    files: dict[str, Path] = field(default_factory=dict)
    secrets: list[Path] = field(default_factory=list)
    size_bytes: int = 0

    def add(self, source: Path, name: str, inherit_ignores: bool) -> None:
        if source.is_dir():
            found = self._walk(source, _inherited(source) if inherit_ignores else [], frozenset())
        else:
            found = iter([source])
        for path in found:
            self.files[Path(name, path.relative_to(source)).as_posix()] = path
            self.size_bytes += path.stat().st_size
            if self.size_bytes > MAX_BYTES or len(self.files) > MAX_FILES:
                raise GpubenchError(
                    f"{source} is too large to upload: the limit is {MAX_BYTES >> 20} MiB and {MAX_FILES:,} files, "
                    f"passed at {path}. List what the pod does not need in a .gitignore, or let `build` fetch it."
                )

    def _walk(self, folder: Path, ignores: Ignores, above: frozenset[Path]) -> Iterator[Path]:
        """Links are followed, since a pod has nothing for them to point at."""
        ignores = ignores + _ignores_in(folder)
        above = above | {folder.resolve()}
        for path in sorted(folder.iterdir()):
            if path.name in CLUTTER or _ignored(path, ignores):
                continue
            real = Path(os.path.realpath(path)) if path.is_symlink() else path
            if _is_secret(path) or (real != path and _leads_to_secret(real)):
                self.secrets.append(path)
            elif path.is_file():
                yield path
            elif path.is_dir() and real not in above and not self._is_output(path):
                yield from self._walk(path, ignores, above)

    def _is_output(self, folder: Path) -> bool:
        return folder == self.results or (folder / "pyvenv.cfg").exists()


def holds_secret(content: bytes, keys: list[bytes]) -> bool:
    return any(key in content for key in keys) or PRIVATE_KEY.search(content) is not None


def _is_secret(path: Path) -> bool:
    name = path.name.lower()
    if path.is_dir():
        return name in SECRET_FOLDERS or name == ".env"
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in SECRET_FILES)


def _leads_to_secret(target: Path) -> bool:
    return _is_secret(target) or not SECRET_FOLDERS.isdisjoint(target.parts)


def _ignores_in(folder: Path) -> Ignores:
    path = folder / ".gitignore"
    if not path.is_file():
        return []
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        return [(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise GpubenchError(f"{path}: {error}") from error


def _inherited(folder: Path) -> Ignores:
    """The rules of the repository above `folder`, less any line of them that would hide the folder itself."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    rules = [rule for each in reversed(folder.parents) if each.is_relative_to(top) for rule in _ignores_in(each)]

    def hides(above: Path, pattern: Any) -> bool:
        return any(_ignored(path, [(above, GitIgnoreSpec([pattern]))]) for path in (folder, folder / "pack.toml"))

    return [(above, GitIgnoreSpec([each for each in spec.patterns if not hides(above, each)])) for above, spec in rules]


def _ignored(path: Path, ignores: Ignores) -> bool:
    slash = "/" if path.is_dir() else ""
    for folder, spec in reversed(ignores):  # the nearest file that speaks of the path decides
        verdict = spec.check_file(path.relative_to(folder).as_posix() + slash).include
        if verdict is not None:
            return bool(verdict)
    return False
