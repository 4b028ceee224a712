"""What a kernel pack imports. See docs/packs.md.

A pack's module defines `cases(context) -> Iterable[Case]`, and may define:

    validate(settings) -> None                        refuse a bad --set, with no device, before renting
    names(settings) -> Iterable[str]                  every case that a device may give: checks --only likewise
    derive(context, rows) -> Iterable[Measurement]    ratios and the like, from the pack's rows so far
    fresh(context) -> Fresh                           for a `recompile` stage
    miner(context) -> Miner                           for `worker --serve` and a `serve` stage
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gpubench.harness.backends.device import MIB, Buffer, Device, Kernel, Launch, Program
from gpubench.harness.backends.source import Defines, Source
from gpubench.harness.faults import Failure, Mismatch, OutOfMemory, Skip
from gpubench.harness.measure.queue import Queue
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.schema import Better, Finding, Measurement, Role
from gpubench.harness.record.units import direction
from gpubench.harness.spec.settings import Settings

__all__ = [
    "MIB",
    "Absent",
    "Buffer",
    "Case",
    "Context",
    "Device",
    "Failure",
    "Fresh",
    "Kernel",
    "Launch",
    "Measurement",
    "Miner",
    "Mismatch",
    "OutOfMemory",
    "Program",
    "Settings",
    "Skip",
    "Unit",
    "Variant",
    "expect",
    "ratio",
]

_PIECE = 1 << 16


@dataclass(frozen=True)
class Context:
    device: Device
    folder: Path
    profile: str = "standard"  # quick, standard or full
    settings: Settings = field(default_factory=Settings)
    group: str = "main"  # which of the pack's cases the stage asks for
    log: Callable[[str], None] = lambda text: None  # a line of progress; it also shows that the stage is alive
    # Names a part of a case. If the process is lost inside it, the case starts again and that part raises Failure.
    attempt: Callable[[str], AbstractContextManager[object]] = nullcontext

    @property
    def quick(self) -> bool:
        return self.profile == "quick"


class Unit:
    """Unit("GB/s", 1e9) is work per second. Unit("us", 1e-6) is seconds per unit of work."""

    def __init__(self, name: str, scale: float = 1.0, better: Better | None = None) -> None:
        self.name, self.scale, self.better = name, scale, better or direction(name) or "higher"

    def value(self, work: float, seconds: float) -> float:
        return (work / seconds if self.better == "higher" else seconds / work) / self.scale


@dataclass
class Variant:
    """One way to do a case's work. Variants may share buffers.

    The gate runs `gate`, then `reset`, `launch` and `check`. The last timed launches also come after
    a `reset`, and `check` judges their own output. Any number of launches may lie between the two.
    """

    name: str
    launch: Launch  # queue one launch's work, without waiting for it
    check: Callable[[], str | None]  # raise Mismatch if the output is wrong; may return the row's answer
    reset: Launch  # restore the inputs and poison the outputs
    gate: Callable[[], Iterable[str]] | None = None  # known answers: yield a line for each check that passed
    keep: Launch | None = None  # after each timed sample: save a little of its output for `check`, across resets
    role: Role = "own"  # a `ceiling` in the same unit gives the other rows their `ceiling_share`
    work: float | None = None  # where it differs from the case's
    moved_bytes: float | None = None  # likewise
    detail: dict[str, Any] = field(default_factory=dict)  # read after the last check
    findings: list[Finding] = field(default_factory=list)  # likewise
    # These three are for a case with a `queue`.
    after: Callable[[], object] | None = None  # one more check, after the timed calls
    # In place of `reset` and `launch`: that many calls on buffers of their own, as a graph. `check` judges the first.
    graph: Callable[[int], Launch] | None = None
    # Whether all its work starts after a hold of that many seconds, and ends before what is queued next.
    ordered: Callable[[float], bool] | None = None
    # Not yet proven on a card. If it is wrong, crashes or hangs, the run leaves it out, warns, and goes on.
    experimental: bool = False


@dataclass
class Absent:
    """A variant that cannot run here. It keeps its row."""

    name: str
    reason: str
    role: Role = "competitor"


@dataclass
class Case:
    name: str
    unit: Unit
    work: float  # in one launch: bytes, hashes, operations
    # Called only if the case is run, and dropped after it: allocate here. It may raise Skip.
    variants: Callable[[], Iterable[Variant | Absent]]
    choose: bool = False  # a short trial picks the fastest own variant, and only that one is reported
    once: bool = False  # a job that the user asked for: after `gate`, one timed launch and no warm-up
    moved_bytes: float | None = None  # what one launch must move past the L2, held against the physical peak
    working_set_bytes: int | None = None
    file: str | None = None  # its text file, where that is not the stage's
    detail: dict[str, Any] = field(default_factory=dict)
    declared: tuple[Unit, float] | None = None  # for a figure that is a time: the work that also gives a rate
    queue: Callable[[], Queue] | None = None  # given, a sample is one launch after a `reset`, and not a batch
    settles: bool = True  # False takes every sample, even where the first few agree


@dataclass
class Fresh:
    """A program that no compiler has seen, and a check that runs it."""

    source: Source
    defines: Defines
    check: Callable[[Program], object]  # raises Mismatch


class Miner(Protocol):
    can_prepare: bool  # whether it can compile a new program
    period_blocks: int  # heights this far apart need a new program, or else a new dataset

    def prepare(self, height: int) -> None:
        """Quick when there is nothing to do."""

    def search(self, header: bytes, first: int, count: int, target: bytes) -> Iterable[tuple[int, bytes]]:
        """Every (nonce, hash) at or below the target, in order, at the prepared height, in bounded memory.

        It holds what it finds to the host reference, and raises Mismatch rather than give a wrong hash.
        """

    def reference(self, height: int, header: bytes, nonce: int) -> bytes:
        """One hash, from the host."""


def expect(what: str, got: ArrayLike, wanted: ArrayLike, *, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Raise Mismatch with the first element that differs. Exact by default; NaN never passes."""
    left, right = np.asarray(got), np.asarray(wanted)
    if left.shape != right.shape or not left.size:
        raise Mismatch(f"{what}: got shape {left.shape}, expected {right.shape}, which must not be empty")
    left, right = left.reshape(-1), right.reshape(-1)
    same = left == right
    # Piece by piece, since isclose makes several temporaries of its input's size.
    for start in range(0, same.size if rtol or atol else 0, _PIECE):
        piece = slice(start, start + _PIECE)
        if not same[piece].all():
            same[piece] = np.isclose(left[piece], right[piece], rtol=rtol, atol=atol)
    if not same.all():
        index = int(np.argmin(same))
        raise Mismatch(
            f"{what}: element {index} is {left[index]}, expected {right[index]} "
            f"({same.size - int(same.sum())} of {same.size} differ)"
        )


def ratio(case: str, top: Sequence[Measurement], bottom: Sequence[Measurement], **detail: Any) -> Measurement:
    """A derived row: the best of `top` over the best of `bottom`. It inherits their findings, or a reason."""
    row = Measurement(
        stage="", pack="", case=case, status="skipped", unit="x", role="derived", detail=from_pack(detail)
    )
    pair = []
    findings: list[Finding] = []
    for rows in (top, bottom):
        best = Measurement.best(rows)
        if best is None or not best.value:
            row.reason = f"{rows[0].case}: {rows[0].reason}" if rows else "its parts were not measured"
            if any(each.status == "failed" or each.detail.get("unreached") for each in rows):
                row.status = "failed"
            return row
        pair.append(best.value)
        findings += [finding for finding in best.findings if all(finding.kind != f.kind for f in findings)]
    row.status, row.value, row.findings = "ok", pair[0] / pair[1], findings
    return row
