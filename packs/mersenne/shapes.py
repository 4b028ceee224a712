"""How a transform of a given length is laid out on a given device. The rules were tuned on an H100."""

import math
from dataclasses import dataclass
from itertools import product

from gpubench.harness.backends.device import Info
from gpubench.harness.pack import Skip
from gpubench.packs.mersenne import lengths

_UNIT = 16  # points that a thread holds in the last stage
_MAX_RADIX = 32
_MULTIPROCESSOR_BYTES = 227 << 10  # of shared memory
_SMALL_TILE = 4096  # points; with more, too few blocks are resident for one's loads to overlap another's arithmetic


@dataclass(frozen=True)
class Tile:
    """What one block transforms: see stages.h."""

    radices: tuple[int, int, int]
    lanes: int
    threads: int
    resident: int  # blocks on one multiprocessor, which bounds the registers of each

    @property
    def points(self) -> int:
        return math.prod(self.radices)

    @property
    def size(self) -> int:
        return self.points * self.lanes

    @property
    def shared_bytes(self) -> int:
        first, inner, last = self.radices
        return 16 * (self.size + first * inner + last + first)

    def defines(self) -> dict[str, int]:
        stages = dict(zip(("FIRST", "INNER", "LAST"), self.radices, strict=True))
        return {**stages, "LANES": self.lanes, "THREADS": self.threads, "RESIDENT": self.resident}


@dataclass(frozen=True)
class Shape:
    columns: Tile
    rows: Tile
    pieces: int = 1  # into which a row is cut in global memory

    @property
    def length(self) -> int:
        return 2 * self.columns.points * self.pieces * self.rows.points


def choose(length: int, info: Info) -> Shape:
    # OpenCL tells only what one block may have, which on NVIDIA's cards is far less than a multiprocessor has.
    room = _MULTIPROCESSOR_BYTES if info.backend == "opencl" else min(info.shared_bytes, _MULTIPROCESSOR_BYTES)
    fitting = []
    for lanes, height, pieces in product((4, 2), (1 << k for k in range(4, 13)), (1 << k for k in range(7))):
        width, rest = divmod(length, 2 * height * pieces)
        columns, rows = _tile(height, lanes, room, carries=True), _tile(width, 2, room, carries=False)
        if rest or not columns or not rows:
            continue
        if max(columns.shared_bytes, rows.shared_bytes) <= min(info.shared_bytes, _MULTIPROCESSOR_BYTES):
            fitting.append(Shape(columns, rows, pieces))
    if not fitting:
        raise Skip(f"{info.name} has too little shared memory for a transform of {lengths.name(length)} words")
    return min(fitting, key=_drawbacks)


def _drawbacks(shape: Shape) -> tuple[float, ...]:
    """Worst first. Cutting rows doubles the passes over memory, and two lanes read half a cache line at a time."""
    smaller, larger = sorted((shape.columns.size, shape.rows.size))
    cut = shape.pieces > 1
    return cut, cut and larger > _SMALL_TILE, -shape.columns.lanes, shape.pieces, larger / smaller


def _tile(points: int, lanes: int, room_bytes: int, carries: bool) -> Tile | None:
    last = _UNIT // lanes
    units, rest = divmod(points, last)
    if rest or units < 2:
        return None
    inner = min(math.gcd(units, 16 if units <= 16 * _MAX_RADIX else 32), units // 2)
    if units > inner * _MAX_RADIX:
        return None
    # Few threads with many registers do best, except that the wait for carries wants more warps to hide it.
    fit = room_bytes // (16 * (_UNIT + 1) * units)
    if units <= 144 or (carries and units <= 256):
        threads = 32 * -(-units // 32)
        resident = max(1, min(fit, 512 // threads))
    else:
        resident = max(1, min(fit, 4))
        threads = {4: 96, 3: 128, 2: 128, 1: 256}[resident]
    return Tile((units // inner, inner, last), lanes, threads, resident)
