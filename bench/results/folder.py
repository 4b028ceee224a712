"""The results folder: finding and reading its runs, and deriving `results.md`."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock

from gpubench.bench.results.table import Line, clipped, line_of, to_markdown
from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.harness.record.row import cells
from gpubench.harness.record.schema import Cell, Run, load
from gpubench.infra.config import projects
from gpubench.masking import Mask, credentials_in
from gpubench.text import plain

MAX_RECORD_BYTES = 64 << 20


class Result(NamedTuple):
    path: Path
    run: Run

    @property
    def stack(self) -> str:
        return self.path.parent.parent.name

    @property
    def name(self) -> str:
        return f"{self.stack}/{self.path.parent.name}"


def locate(name: str, results: Path) -> Path | None:
    """A path as typed, or else one inside the results folder, or else a stack however it is spelt."""
    stacks = [path for path in results.glob("*") if plain(path.name) == plain(name)]
    places = [Path(name).expanduser(), results / name, *(stacks if len(stacks) == 1 else [])]
    return next((path for path in places if name and os.path.exists(path)), None)


def find_records(place: Path) -> Iterator[Path]:
    """`place` is a record, a run's folder or any folder above. What a run's commands wrote is not searched."""
    if place.is_file():
        yield place
    for folder, children, files in os.walk(place):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if "run.json" in files or "row.md" in files:
            children.clear()
            yield Path(folder, "run.json")


def read(places: Iterable[Path], damaged: list[str]) -> Iterator[Result]:
    """One run at a time, so that memory does not grow with their samples. Unreadable ones go to `damaged`."""
    for path in dict.fromkeys(path for place in places for path in find_records(place.resolve())):
        try:
            yield Result(path, _load(path))
        except GpubenchError as error:
            # Reports get passed on, so they name a record by its stack and stamp and not by a private path.
            damaged.append(clipped(str(error).replace(str(path), "/".join(path.parts[-3:]))))


def _load(path: Path) -> Run:
    if path.is_file() and path.stat().st_size > MAX_RECORD_BYTES:
        raise GpubenchError(f"{path} is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB.")
    run = load(path)
    try:
        # Earlier releases stored a `--set HF_TOKEN=...` as it was typed.
        if secrets := credentials_in(run.arguments).values():
            run = _masked(run, Mask(secrets))
        run.row = run.row or msgspec.convert(msgspec.to_builtins(cells(run, [])), list[Cell])
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise GpubenchError(f"{path} is damaged: {error}") from error
    return run


def _masked(run: Run, mask: Mask) -> Run:
    """Text by text, since a secret of digits may also be part of a number."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hidden(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(hidden, value))
        return mask.text(value) if isinstance(value, str) else value

    return msgspec.convert(hidden(msgspec.to_builtins(run)), Run)


def newest_first(lines: Iterable[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: (line.started, line.name), reverse=True)


def is_users_table(path: Path) -> bool:
    """A repository may have had a results.md before it became a project."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not re.match(rb"(# Results\n)?(\Z|\n## (Left out|.*\n\n\| run \| status \|))", file.read(4096))


def write_results_md(results_dir: Path) -> list[str]:
    """Derive results.md from the records, and return what was wrong with those that are left out."""
    damaged: list[str] = []
    if projects.is_guest(results_dir) or is_users_table(results_dir / "results.md"):
        return damaged
    results_dir.mkdir(parents=True, exist_ok=True)
    # Without the lock, the slower of two collects could replace a table that has more runs than its own.
    with FileLock(results_dir / ".results.lock"):
        lines = newest_first(line_of(result.name, result.run) for result in read([results_dir], damaged))
        write_whole(results_dir / "results.md", to_markdown(lines, damaged))
    return damaged


if __name__ == "__main__":  # for `pulumi destroy` and the guard, which download runs and know nothing of tables
    write_results_md(Path(sys.argv[1]))
