"""The run's folder: the record, the row and a text file for each stage, each replaced atomically."""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpubench.files import write_whole
from gpubench.harness.record import markdown, schema
from gpubench.harness.record.row import bound_text, notes, value_text, verdict
from gpubench.harness.record.schema import Measurement, Run
from gpubench.harness.spec.manifest import WALL_TIME, Stage

_SHOWN = {
    "seconds": "{:.1f} s",
    "speedup": "{:.2f}x the baseline",
    "timer": "timer: {}",
    "ceiling_share": "{:.1%} of the ceiling",
    "watts": "{:.0f} W",
    "l2_ratio": "{:.3g}x the L2",
    "version": "{}",
    "device": "on {}",
    "note": "{}",
}
RESERVE_BYTES = 32 << 20
_RESERVED = ("log.txt", "run.json", "row.md")


def describe(row: Measurement) -> str:
    name = " ".join(filter(None, (row.pack, row.case, row.variant, row.backend and f"[{row.backend}]")))
    if row.value is None:
        return f"{name}: {'NOT RUN' if row.detail.get('unreached') else row.status.upper()}: {row.reason}"
    if row.stage == "gate":
        return f"{name}: PASS" + "".join(f"\n    ok  {check}" for check in row.detail.get("checks", ()))
    extras = [form.format(row.detail.get(key)) for key, form in _SHOWN.items() if row.detail.get(key) is not None]
    extras = [each for each in (*extras, bound_text(row)) if each not in ("", "0.0 s")]
    extras += [f"answer {row.answer}"] if row.answer else []
    extras += [row.detail["pass_line"]] if row.case == WALL_TIME and "pass_line" in row.detail else []
    extras += ["unchecked"] if row.detail.get("checked") is False else []
    text = f"{name}: {value_text(row, row.value)} {row.unit}" + (f" ({', '.join(extras)})" if extras else "")
    return text + "".join(f"\n    ! {finding.text}" for finding in row.findings)


def result_line(run: Run) -> str:
    kinds = sorted({finding.kind for cell in run.row for finding in cell.findings})
    parts = [f"{cell.title}: {cell.text}{' (!)' if cell.findings else ''}" for cell in run.row]
    return " ".join(f"RESULT {' | '.join(parts)}{' | findings: ' if kinds else ''}{', '.join(kinds)}".split())


def _row_page(run: Run) -> str:
    texts = [cell.text + (" (!)" if cell.findings else "") for cell in run.row]
    said = [f"{cell.title}: {finding.text}" for cell in run.row for finding in cell.findings]
    said += [*filter(None, [run.reason]), *notes(run.row)]
    table = markdown.table([cell.title for cell in run.row], [texts])
    return table + "".join(f"\n- {markdown.escape(note)}" for note in said) + "\n"


def _stage_pages(run: Run, stages: Sequence[Stage]) -> Iterator[tuple[str, str]]:
    pages: dict[str, list[str]] = defaultdict(list)
    defaults = {stage.name: (stage.files or [f"{stage.name}.txt"])[0] for stage in stages} | {"gate": "gate.txt"}
    for row in run.measurements:
        pages[row.detail.get("file") or defaults[row.stage]].append(describe(row))
    unreached = {row.stage for row in run.measurements if row.detail.get("unreached")}
    for stage, state in zip(stages, run.stages, strict=True):
        if state.status not in ("pending", "running"):
            word = "NOT RUN" if state.status == "failed" or stage.name in unreached else "SKIPPED"
            for name in stage.files or [defaults[stage.name]]:
                pages[name] = pages[name] or [f"{word}: {state.reason or 'nothing was measured for this file'}"]
    gating = any(
        stage.kind == "gate" and state.status == "running" for stage, state in zip(stages, run.stages, strict=True)
    )
    if not gating and ("gate.txt" in pages or run.status != "running"):
        pages["gate.txt"].append(f"OVERALL: {verdict(run)}")
    for name, lines in pages.items():
        safe = re.sub(r"[^\w.-]|^\.", "_", name)
        yield f"stage-{safe}" if safe in _RESERVED else safe, "\n".join(lines) + "\n"


class Folder:
    def __init__(self, path: Path, stages: Sequence[Stage]) -> None:
        self.path, self._stages = path, stages
        self._written: dict[str, bytes] = {}
        self._reserve: list[IO[bytes]] = []

    def reserve(self) -> None:
        """Hold some of the disk back, in files with no name, so that a job that fills it cannot cost the record."""
        with suppress(OSError, AttributeError):  # a Mac has no posix_fallocate
            size = min(RESERVE_BYTES, shutil.disk_usage(self.path).free // 8)
            for _ in range(4):  # a later case may fill it again
                self._reserve.append(tempfile.TemporaryFile(dir=self.path))  # noqa: SIM115
                os.posix_fallocate(self._reserve[-1].fileno(), 0, size // 4)

    def make_room(self) -> bool:
        """Give up a part of the reserve, if any is left."""
        if not self._reserve:
            return False
        self._reserve.pop().close()
        return True

    def save(self, run: Run) -> None:
        """The record comes last, so that one that says it is complete has all of its files."""
        for name, text in (*_stage_pages(run, self._stages), ("row.md", _row_page(run))):
            self._replace(name, text.encode(errors="replace"))
        self._replace("run.json", schema.encode(run))

    def _replace(self, name: str, data: bytes) -> None:
        if self._written.get(name) != data:
            write_whole(self.path / name, data, durable=True)
            self._written[name] = data
