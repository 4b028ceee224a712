"""The results folder: finding its runs, deriving `results.md`, and showing one run in the terminal."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock
from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Table

from gpubench.bench.results.figures import (
    benchmarks,
    card_name,
    figure,
    joined,
    number,
    remarks,
    standing,
    trouble,
    variant_name,
)
from gpubench.bench.results.table import Line, line_of, literal, one_line, to_markdown
from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.harness.record.row import cells
from gpubench.harness.record.schema import Cell, Measurement, Run, load
from gpubench.infra.config import projects
from gpubench.text import plain

MAX_RECORD_BYTES = 64 << 20

_STYLES = {"ok": "bold", "skipped": "dim", "failed": "bold red"}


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
            damaged.append(one_line(str(error).replace(str(path), "/".join(path.parts[-3:]))))


def _load(path: Path) -> Run:
    if path.is_file() and path.stat().st_size > MAX_RECORD_BYTES:
        raise GpubenchError(f"{path} is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB.")
    run = load(path)
    try:
        run.row = run.row or msgspec.convert(msgspec.to_builtins(cells(run, [])), list[Cell])
    except (TypeError, ValueError, OverflowError) as error:
        raise GpubenchError(f"{path} is damaged: {error}") from error
    return run


def newest_first(lines: Iterable[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: (line.started, line.name), reverse=True)


def write_results_md(results_dir: Path) -> list[str]:
    """Derive results.md from the records, and return what was wrong with those that are left out."""
    damaged: list[str] = []
    if projects.is_guest(results_dir):  # a results.md there may be the user's own
        return damaged
    results_dir.mkdir(parents=True, exist_ok=True)
    # Without the lock, the slower of two collects could replace a table that has more runs than its own.
    with FileLock(results_dir / ".results.lock"):
        lines = newest_first(line_of(result.name, result.run) for result in read([results_dir], damaged))
        write_whole(results_dir / "results.md", to_markdown(lines, damaged))
    return damaged


def show(run: Run, console: Console | None = None) -> None:
    """Every figure of one run, with its findings beside it."""
    console = console or Console()
    heading = joined([card_name(run), run.suite, run.profile, run.label, f"{run.seconds:.0f} s"])
    console.print(literal(one_line(heading), "bold"))
    show_rows(run, console)
    if why := trouble(run):
        console.print(literal(f"{standing(run)}: {why[:4000]}", "bold red"), soft_wrap=True)


def show_runs(results: Sequence[Result], console: Console) -> None:
    """The figures of several runs, one for each card."""
    for result in results:
        show(result.run, console)


def show_cells(run: Run) -> None:
    """The results row, which is too wide for one line of a terminal."""
    console = Console()
    known = [cell for cell in run.row if cell.text != "skipped"]
    labels = [literal(one_line(f"{cell.title}: {cell.text}{' ⚠' * bool(cell.findings)}", 60)) for cell in known]
    console.print("", Columns(labels, padding=(0, 3), column_first=True))
    for text in dict.fromkeys(finding.text for cell in known for finding in cell.findings):
        console.print(literal(one_line(f"⚠ {text}", 400), "yellow"), soft_wrap=True)
    console.print()


def show_rows(run: Run, console: Console) -> None:
    table = Table("Benchmark", "Variant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Figure", justify="right", no_wrap=True)
    table.add_column("Notes")
    for column in table.columns:
        column.overflow = "fold"
    for benchmark, rows in benchmarks(run).items():
        for index, row in enumerate(rows):
            table.add_row(
                literal("" if index else one_line(str(benchmark))),
                literal(one_line(variant_name(row, run))),
                literal(one_line(figure(row), 40), _STYLES[row.status]),
                literal(_notes(row), "red" if row.status == "failed" else "yellow" if remarks(row) else "dim"),
            )
    if table.row_count:
        console.print(table)


def _notes(row: Measurement) -> str:
    share = number(row.detail.get("ceiling_share"))
    notes = [
        row.reason,
        row.answer and f"answer {row.answer}",
        f"{share:.0%} of the ceiling" if share else None,
        str(row.detail.get("note") or ""),
    ]
    return joined(
        (one_line(note, 240) for note in [*(f"⚠ {each.text}" for each in remarks(row)), *notes] if note), "\n"
    )


if __name__ == "__main__":  # for `pulumi destroy` and the guard, which bring runs home and know nothing of tables
    write_results_md(Path(sys.argv[1]))
