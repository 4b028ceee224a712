"""Running `setup` and `build` only when what they made is out of date."""

import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from gpubench.files import write_whole
from gpubench.harness.command import tree
from gpubench.harness.command.workspace import Workspace

MAX_READ_BYTES = 1 << 20
MAX_BUILD_FILES = 1000  # that are searched for a variable
BUILD_FILES = ("Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "setup.py")

_SCRIPT = re.compile(r"[Mm]akefile|CMakeLists\.txt$|\.(?:mk|mak|inc|cmake|sh|bash)$")
_COMPILED = (b"\x7fELF", b"!<ar", b"\xcf\xfa\xed\xfe")


class _Mark(Struct):
    """What a line last did in this tree."""

    key: str = ""  # empty until it has succeeded
    seconds: float = 0.0
    products: dict[str, tuple[int, int] | None] = {}  # None where it need only be there
    own: list[str] = []  # the names in the line that it made itself
    compiles: bool = False


def set_up(
    space: Workspace, line: str, env: Mapping[str, str], given: Mapping[str, str], run: Callable[[], object]
) -> bool:
    """Again only when the line changes, or a file or variable that it names. Says whether it ran."""
    mark = _read(space.mark("setup"))

    def key() -> str:
        # What it compiled depends on sources that it need not name, as with a plain `make`.
        named = {word: _content(space, word, mark) for word in _words(line) if word not in mark.own}
        variables = given if mark.compiles else named_variables(space.folder, line, given)
        return _digest(space, env, line, named, variables, space.version if mark.compiles else "")

    if mark.key == key() and _intact(space, mark):
        return False
    absent = [word for word in _words(line) if not os.path.exists(space.folder / word)]
    space.mark("build").unlink(missing_ok=True)
    try:
        before, made = _watched(space, "setup", mark, run)
    finally:
        mark.own = sorted({*mark.own, *(word for word in absent if os.path.exists(space.folder / word))})
    mark.compiles = mark.compiles or any(_is_compiled(space.root, name) for name in made)
    # The agent restores a source that the line overwrote. The build may go on with a file that it made.
    mark.products = {name: None for name, facts in mark.products.items() if not facts and (space.root / name).exists()}
    mark.products |= {name: made[name][:2] if name in before and name not in mark.products else None for name in made}
    mark.key = key()
    _write(space.mark("setup"), mark)
    return True


def build(
    space: Workspace, line: str, env: Mapping[str, str], given: Mapping[str, str], run: Callable[[], object]
) -> float:
    """Again only for other sources or variables, or if its products were touched. Returns its seconds."""
    mark, key = _read(space.mark("build")), _digest(space, env, line, given, space.version)
    if mark.key == key and _intact(space, mark):
        return mark.seconds
    _, made = _watched(space, "build", mark, run)
    mark.key, mark.products = key, {name: facts[:2] for name, facts in made.items()}
    _write(space.mark("build"), mark)
    return mark.seconds


def named_variables(folder: Path, line: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Those that the line names, or a file that it names, or a makefile or script that any of these leads to."""
    texts = [os.fsencode(line), *_build_files(folder, line)] if variables else []
    # As a variable, and not as a word of a comment: $N, ${N}, $(N), $ENV{N}, environ["N"], or a makefile's N ?= 1.
    uses = rb"""(?:\$(?:ENV)?[({]?|(?:environ|getenv)[\w.]*[(\[]["']|\bifn?def +)(\w+)|\b(\w+) *\?="""
    used = {os.fsdecode(one or other) for text in texts for one, other in re.findall(uses, text)}
    return {name: value for name, value in variables.items() if name in used}


def _build_files(folder: Path, line: str) -> Iterator[bytes]:
    waiting = [folder / word for word in (".", *_words(line))]
    seen: set[str] = set()
    while waiting and len(seen) < MAX_BUILD_FILES:
        path = Path(os.path.normpath(waiting.pop()))
        if os.path.isdir(path):  # as after `cd`, `make -C` or `add_subdirectory`
            waiting += [path / name for name in BUILD_FILES]
        elif str(path) not in seen and (text := _small_file(path)):
            seen.add(str(path))
            yield text
            named = (word.lstrip("/") for word in _words(os.fsdecode(text))) if _SCRIPT.search(path.name) else ()
            for word in (re.sub(r"^\$\{\w+\}/", "", each) for each in named):
                places = {path.parent / word, folder / word}
                waiting += [each for each in places if _SCRIPT.search(word) or os.path.isdir(each)]


def _watched(
    space: Workspace, kind: str, mark: _Mark, run: Callable[[], object]
) -> tuple[tree.Snapshot, tree.Snapshot]:
    """Runs the line. Returns the tree as it was, and what changed."""
    mark.key = ""
    _write(space.mark(kind), mark)
    before = tree.snapshot(space.root, tree.ENVIRONMENT_FILES)
    started = time.monotonic()
    run()
    mark.seconds = time.monotonic() - started
    return before, tree.changed(before, tree.snapshot(space.root, tree.ENVIRONMENT_FILES))


def _intact(space: Workspace, mark: _Mark) -> bool:
    found = ((tree.version_of(space.root / name), wanted) for name, wanted in mark.products.items())
    return all(now and wanted in (None, now) for now, wanted in found)


def _words(line: str) -> list[str]:
    """Whatever may be a path: quoted text whole, and `.` of `.[dev]`."""
    line = re.sub(r"\b(?:echo|printf) [^;&|<>\n$`]*", " ", line)
    quoted = [one or other for one, other in re.findall(r"""'([^']+)'|"([^"]+)\"""", line)]
    return sorted({*quoted, *re.findall(r"""[^\s'"=;&|<>()\[\]]+""", line)})


def _content(space: Workspace, word: str, mark: _Mark) -> object:
    """What tells whether the sources that a word names have changed."""
    path = Path(os.path.normpath(space.folder / word))
    if not path.is_relative_to(space.root):
        return None
    if space.folder.is_relative_to(path):
        return space.version
    if os.path.isdir(path):
        prefix = f"{path.relative_to(space.root)}/"
        return sorted(
            (name, facts[:2]) for name, facts in tree.snapshot(path).items() if prefix + name not in mark.products
        )
    paths = [path] if os.path.exists(path) else map(Path, glob.glob(os.path.join(glob.escape(str(space.folder)), word)))
    return [
        tree.version_of(each) if (small := _small_file(each)) is None else hashlib.sha256(small).hexdigest()
        for each in sorted(paths)
        if os.path.relpath(each, space.root) not in mark.products
    ]


def _small_file(path: Path) -> bytes | None:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_READ_BYTES:
            return path.read_bytes()
    return None


def _is_compiled(root: Path, name: str) -> bool:
    """From our sources: what lies in a repository that the line cloned has its own."""
    with suppress(OSError), (root / name).open("rb") as file:
        return file.read(4) in _COMPILED and not any(
            (root / each / ".git").exists() for each in Path(name).parents[:-1]
        )
    return False


def _digest(space: Workspace, env: Mapping[str, str], *parts: object) -> str:
    python = shutil.which("python", path=env.get("PATH"))
    return hashlib.sha256(ascii((str(space.folder), python, parts)).encode()).hexdigest()


def _read(path: Path) -> _Mark:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _Mark)
    except (OSError, ValueError):
        return _Mark()


def _write(path: Path, mark: _Mark) -> None:
    write_whole(path, json.dumps(msgspec.structs.asdict(mark)))  # unlike msgspec, it takes any file's name
