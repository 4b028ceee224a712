"""Naming, in a run's record, the files that did not come."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpubench.files import write_whole
from gpubench.infra.remote import sender
from gpubench.infra.remote.index import Entry, Index, State
from gpubench.text import one_line

MAX_RECORD_BYTES = 64 << 20
MAX_LINES = 10
PARTIAL = ".partial"


class Loss(NamedTuple):
    """As `Lost` in the record's schema."""

    path: str | None  # None for the files that are only counted
    reason: str
    size_bytes: int | None = None
    kept: str | None = None  # the file that holds what came of it
    files: int = 1

    def __str__(self) -> str:
        name = f"{self.files:,} more files" if self.path is None else repr(self.path)
        return one_line(f"{name}: {self.reason}" + (f"; what came is in {self.kept!r}" if self.kept else ""))


def name_losses(folder: Path, why: str) -> list[str]:
    """For a run that will get no more: name what is missing in its record. Returns lines for the terminal.

    After an OSError, it can be called again.
    """
    losses: list[Loss] = []
    saved = False
    if Index.beside(folder).is_dir():
        # Without its index, the record still says that the run is not complete.
        with contextlib.suppress(sqlite3.Error), contextlib.closing(Index(folder)) as index:
            saved, losses = index.saved, settle(index, why)
    if not saved:
        write_record(folder, why, losses)
    shutil.rmtree(Index.beside(folder), ignore_errors=True)
    lines = [one_line(f"The run {folder.name} is not complete: {why}")] if losses or not saved else []
    lines += [f"  Lost {loss}" for loss in losses[:MAX_LINES]]
    if rest := sum(loss.files for loss in losses[MAX_LINES:]):
        lines.append(f"  And {rest:,} more: see `lost` in {folder / 'run.json'}.")
    return lines


def settle(index: Index, why: str) -> list[Loss]:
    """What is not here whole. What came of such a file gets a name that says so."""
    run = index.listed()
    losses = [Loss(path, reason) for path, reason in run.left] if run else []
    unnamed = max(0, run.left_count - len(run.left)) if run else 0
    for batch in index.entries(f"state < {State.HERE:d}"):
        for entry in batch:
            kept = _keep_partial(index, entry)
            if len(losses) < 2 * sender.MAX_NAMED:
                losses.append(Loss(entry.path, entry.why or why, entry.size, kept))
            else:
                unnamed += 1
    return losses + [Loss(None, "too many to name", files=unnamed)] * bool(unnamed)


def _keep_partial(index: Index, entry: Entry) -> str | None:
    """An earlier copy gets the first name, and the start of a newer one the second."""
    name = index.name(entry)
    folder, slash, last = name.rpartition("/")
    stem = f"{folder}{slash}{last.encode()[:220].decode(errors='ignore')}"
    names = (stem + PARTIAL * count for count in range(1, 5))
    free = [each for each in names if not index.lists(each)]
    # The record and the log are read by name, and say themselves how far they go.
    sources = [index.part(entry)] if name in sender.FIRST else [index.run_folder / name, index.part(entry)]
    for source, kept in zip(filter(os.path.isfile, sources), free, strict=False):
        with contextlib.suppress(OSError):
            (index.run_folder / kept).parent.mkdir(parents=True, exist_ok=True)
            source.replace(index.run_folder / kept)
    return next((kept for kept in free if os.path.isfile(index.run_folder / kept)), None)


def write_record(folder: Path, why: str, losses: list[Loss]) -> None:
    """Every other field stays as the pod wrote it."""
    path = folder / "run.json"
    folder.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {"format": 1, "measurements": []}
    old = _Outcome()
    if path.exists():
        try:
            with path.open("rb") as file:
                text = file.read(MAX_RECORD_BYTES)
            old = msgspec.json.decode(text, type=_Outcome)
            record |= msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except (ValueError, RecursionError, IsADirectoryError, msgspec.MsgspecError):
            path.replace(folder / "run.json.unreadable")
    record["status"] = "failed" if old.status == "failed" else "interrupted"
    record["reason"] = old.reason if old.reason and why in old.reason else "; ".join(filter(None, [old.reason, why]))
    if losses:  # the job may have named some itself
        record["lost"] = [*old.lost, *(new for loss in losses if (new := loss._asdict()) not in old.lost)]
    if old.row:  # as the harness ends the row of a run that is not complete
        cells = [cell for cell in old.row if cell.get("title") != "status"]
        record["row"] = [*cells, {"title": "status", "text": record["status"]}]
    if (folder / "row.md").is_file() and record["reason"] != old.reason:
        with (folder / "row.md").open("a", encoding="utf-8") as page:
            page.write(f"- Not complete: {why}\n")
    write_whole(path, msgspec.json.encode(record) + b"\n", durable=True)


class _Outcome(msgspec.Struct):
    status: str = "complete"
    reason: str | None = None
    lost: list[dict[str, Any]] = []
    row: list[dict[str, Any]] = []
