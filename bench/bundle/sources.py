"""Which files of a folder may leave this machine: not what git ignores, never a secret, and not too much."""

import fnmatch
import os
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from gpubench.errors import GpubenchError
from gpubench.infra.clouds.keys import fingerprint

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
KEY_VARIABLE = re.compile(
    rb"_KEY(?:(?<=RUNPOD_API_KEY)|(?<=VAST_API_KEY)|(?<=GPUBENCH_UPLOAD_KEY))"
    rb"[\"'\]:=, \t-]{1,16}(?=[\w-]{0,200}\d)[\w-]{12,}(?![\w(-])"  # a value with a digit: no placeholder, name or call
)
WORD_MASK = re.sub(rb"[\w-]", b"w", bytes(range(256)))
LONG_WORD = re.compile(b"w" * 32 + b"w*")  # spelt out, it is found ten times as fast. No cloud's key is shorter
LINE = re.compile(r"(!?)((?:\\.|.)*?)(/?) *$")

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


def holds_secret(content: bytes, keys: list[bytes], key_ids: Set[str] = frozenset()) -> bool:
    """`key_ids` are the fingerprints of keys that this shell does not have."""
    if any(key in content for key in keys) or PRIVATE_KEY.search(content) or KEY_VARIABLE.search(content):
        return True
    return bool(key_ids) and any(fingerprint(word) in key_ids for word in _possible_keys(content))


def _possible_keys(content: bytes) -> Iterator[str]:
    for found in LONG_WORD.finditer(content.translate(WORD_MASK)):
        yield content[found.start() : found.end()].decode().strip("-")  # as in ${KEY:-...}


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
        return [(folder, GitIgnoreSpec.from_lines(map(_exact, lines)))]
    except ValueError as error:
        raise GpubenchError(f"{path}: {error}") from error


def _exact(line: str) -> str:
    """Git holds a line against a path alone, and pathspec against its parents too, so that `!src` frees src/secret.

    So each line, and each path in `_ignored`, gets a last part that no file has, which also tells folders from files.
    """
    sign, glob, slash = LINE.findall(line)[0]
    if not glob or line.startswith("#"):
        return ""
    glob = glob + "/*" if glob.endswith("/**") else glob if "/" in glob else "**/" + glob.replace("**", "*")
    return f"{sign}{glob}/\0{'d' if slash else '?'}"


def _inherited(folder: Path) -> Ignores:
    """The rules of the repository above `folder`. If together they hide the pack itself, less the lines that do."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    rules = [rule for each in reversed(folder.parents) if each.is_relative_to(top) for rule in _ignores_in(each)]
    deciding = {folder: rules, folder / "pack.toml": rules + _ignores_in(folder)}
    hidden = [path for path, ignores in deciding.items() if _ignored(path, ignores)]

    def hides(above: Path, pattern: Any) -> bool:
        return any(_ignored(path, [(above, GitIgnoreSpec([pattern]))]) for path in hidden)

    return [(above, GitIgnoreSpec([each for each in spec.patterns if not hides(above, each)])) for above, spec in rules]


def _ignored(path: Path, ignores: Ignores) -> bool:
    end = "/\0d" if path.is_dir() else "/\0f"
    for folder, spec in reversed(ignores):  # the nearest file that speaks of the path decides
        verdict = spec.check_file(path.relative_to(folder).as_posix() + end).include
        if verdict is not None:
            return bool(verdict)
    return False
