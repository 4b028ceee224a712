"""`run.json`: everything that a run measured, and under what conditions. See docs/record.md."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gpubench.errors import GpubenchError
from gpubench.harness.record.detail import Detail

FORMAT = 1
ALL = "all"  # the case of a row that stands for a whole pack

Status = Literal["ok", "skipped", "failed"]
Better = Literal["higher", "lower"]
Role = Literal["own", "competitor", "ceiling", "derived"]


def usual_name(case: str) -> str:
    """A case of the user's own size is named like `triad elements=1000`."""
    return re.sub(r"( \w+=\S+)+$", "", case)


class Finding(Struct, frozen=True):
    """A reason to distrust a figure, with the number that caused it."""

    kind: str
    text: str
    value: float | None = None


class Measurement(Struct, kw_only=True):
    stage: str
    pack: str
    case: str
    variant: str | None = ""
    backend: str | None = ""
    status: Status
    value: float | None = None
    unit: str | None = ""
    samples: list[float] = []
    answer: str | None = None
    reason: str | None = None
    findings: list[Finding] = []
    better: Better = "higher"
    role: Role = "own"
    # When each sample ended, in seconds since the run started: the telemetry's clock.
    times: list[float] = []
    detail: Detail = msgspec.field(default_factory=Detail)

    @staticmethod
    def best(rows: Iterable["Measurement"]) -> "Measurement | None":
        """The best of the rows that have a value."""
        measured = [row for row in rows if row.value is not None]
        return max(measured, key=lambda row: (row.value or 0) * (1 if row.better == "higher" else -1), default=None)


class Reading(Struct, kw_only=True, omit_defaults=True):
    """The card's state at one moment. None means that it could not be read."""

    t: float
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    celsius: float | None = None
    watts: float | None = None
    limit_watts: float | None = None
    busy_percent: float | None = None
    throttle: list[str] | None = None
    neighbours: int | None = None
    gpu: int = 0


class Lost(Struct, kw_only=True):
    """A file of the run that did not come from the pod whole."""

    path: str | None  # None: `files` more, too many to name
    reason: str
    size_bytes: int | None = None
    kept: str | None = None  # the file that holds what came of it
    files: int = 1


class StageRecord(Struct, kw_only=True):
    name: str
    status: Literal["pending", "running", "ok", "skipped", "failed"] = "pending"
    seconds: float = 0.0
    reason: str | None = None


class Cell(Struct, kw_only=True):
    """One column of the results row. `text` is what tables show."""

    title: str
    text: str
    value: float | None = None
    findings: list[Finding] = []
    ratio: bool = False  # of two figures, so no measurement holds it
    note: str = ""  # how to read the figure, where that is no reason to distrust it


class Run(Struct, kw_only=True):
    format: int
    # A run that went down with its pod stays "running": it is partial.
    status: Literal["running", "complete", "failed", "interrupted"] = "complete"
    reason: str | None = None
    exit_status: int | None = None  # of the user's command: the first that was not accepted, else the last
    warnings: list[str] = []
    suite: str = ""
    profile: str = ""
    label: str = ""
    arguments: list[str] = []
    started: str = ""
    seconds: float = 0.0
    device: dict[str, Any] = {}
    host: dict[str, Any] = {}
    rental: dict[str, Any] = {}
    bundle: dict[str, Any] = {}
    stages: list[StageRecord] = []
    row: list[Cell] = []
    measurements: list[Measurement]
    telemetry: list[Reading] = []
    lost: list[Lost] = []


class _Format(Struct):
    format: int


def load(path: Path) -> Run:
    try:
        data = path.read_text(encoding="utf-8-sig")
        try:
            run = msgspec.json.decode(data, type=Run)
        except msgspec.ValidationError:
            _check_format(path, msgspec.json.decode(data, type=_Format).format)  # a later one may have any shape
            raise
        _check_format(path, run.format)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise GpubenchError(f"{path} is not a readable record: {error}") from error
    for row in run.measurements:
        if (row.status == "ok") != (row.value is not None):
            raise GpubenchError(f"{path} is damaged: {row.pack} {row.case} is {row.status} with value {row.value}.")
    return run


def _check_format(path: Path, found: int) -> None:
    if found != FORMAT:
        raise GpubenchError(f"{path} has format {found}; this gpubench reads format {FORMAT}. Upgrade it.")


def encode(run: Run) -> bytes:
    return msgspec.json.encode(run) + b"\n"
