"""Large seeded arrays that are made and checked on the device, and that the host can verify at any index."""

from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.pack import Device, Mismatch, Program, Skip, expect

FOLDER = Path(__file__).parent
NOISE = FOLDER / "noise.h"
POISON = 0xFF  # a NaN in every floating-point format
THREADS = 256

_SPAN = 64 * THREADS
_GUARD = 64  # poisoned elements past the end, which show a kernel that reads or writes there
_WINDOW = 4096


class Term(IntEnum):
    """What `add_up` in arrays.cu sums."""

    CHECKSUM = 0
    NOISE_SUM = 1
    NOISE_DOT = 2
    WRONG_STEPS = 3


def blocks_for(count: int, each: int) -> int:
    return -(-count // each)


def noise(index: NDArray[Any], series: int, bits: int) -> NDArray[np.int64]:
    z = (index.astype(np.uint64) * np.uint64(2) + np.uint64(series + 1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    signed: NDArray[np.int64] = (z ^ (z >> np.uint64(31))).view(np.int64) >> (64 - bits)
    return signed


def require_f64(device: Device) -> None:
    if not device.info.f64:
        raise Skip(f"{device.info.name} has no double precision")


def program(device: Device) -> Program:
    defines = {"THREADS": THREADS, "SPAN": _SPAN, "HAS_F64": device.info.f64}
    return device.compile([NOISE, FOLDER / "arrays.cu"], defines)


class Array:
    """Element i of the mix (first, second) is first * noise(i, 0) + second * noise(i, 1), times `scale`.

    With few enough `bits`, sums and small multiples of mixes are exact, with or without fused multiply-adds.
    """

    def __init__(self, device: Device, dtype: str, count: int, bits: int) -> None:
        if dtype == "float64":
            require_f64(device)
        self.device, self.dtype, self.count, self.bits = device, np.dtype(dtype), count, bits
        self.scale = 2.0 ** (1 - bits) if self.dtype.kind == "f" else 1
        self.buffer = device.alloc((count + _GUARD) * self.dtype.itemsize)

    def poison(self) -> None:
        self.buffer.fill(POISON)

    def fill(self, first: int = 1, second: int = 0) -> "Array":
        self.poison()
        float_bytes = np.uint32(self.dtype.itemsize if self.dtype.kind == "f" else 0)
        mix = (np.uint32(self.bits), np.int32(first), np.int32(second), np.float32(self.scale))
        fill = program(self.device).kernel("fill")
        fill(blocks_for(self.count, _SPAN), THREADS, self.buffer, np.uint64(self.count), float_bytes, *mix)
        return self

    def add_up(self, term: Term) -> int:
        """As a signed 64-bit integer."""
        count = self.buffer.nbytes // 4 if term == Term.CHECKSUM else self.count
        blocks = blocks_for(count, _SPAN)
        parts = self.device.alloc(8 * blocks)
        add_up = program(self.device).kernel("add_up")
        add_up(blocks, THREADS, parts, self.buffer, np.uint64(count), np.uint32(term), np.uint32(self.bits))
        return int(parts.read(np.int64).sum())

    def checksum(self) -> str:
        return f"{self.add_up(Term.CHECKSUM) % (1 << 64):016x}"

    def windows(self) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """Indices and values at both ends and at a few places between."""
        size = min(_WINDOW, self.count)
        for start in np.unique(np.linspace(0, self.count - size, 6, dtype=np.int64)):
            yield np.arange(start, start + size), self.buffer.read(self.dtype, size, int(start))

    def expect_mix(self, what: str, first: int, second: int) -> None:
        """The host's own opinion, so that the device is not its only judge."""
        for index, values in self.windows():
            mix = first * noise(index, 0, self.bits) + second * noise(index, 1, self.bits)
            expect(f"{what} from element {index[0]}", values, mix * self.scale)

    def expect_guard(self, what: str) -> None:
        if (self.buffer.read(np.uint8, start=self.count * self.dtype.itemsize) != POISON).any():
            raise Mismatch(f"{what}: it wrote past the end of its {self.count} elements")
