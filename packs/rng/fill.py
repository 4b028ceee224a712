"""Filling a buffer on the device, and judging what it then holds."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpubench.harness.pack import Buffer, Device, Launch, Program, expect
from gpubench.packs.rng.reference import BELOW32, BELOW64, KNOWN_ANSWERS, U32, Generator, Sequence, Values

THREADS, STEPS, RESIDENT = 128, 8, 8
VECTOR_BYTES = 16
TILE_BYTES = THREADS * STEPS * VECTOR_BYTES
OVERLAP_BYTES = 128  # of shifted tiles, so that no block needs a word of the next
# How many threads write side by side: a whole block, or as many as cover one 128-byte line.
LAYOUTS = {"tile": THREADS, "chunk": 8}

POISON = 0xFF  # NaN as a float, and out of range as a bool or a bounded integer
GUARD_BYTES = 256
WINDOWS, WINDOW_VALUES = 64, 1024
GATE_RANGES = (3 << 30, 63 << 26)  # they reject a quarter of the draws, and so few that some threads have none


@dataclass(frozen=True)
class Output:
    """Room for `count` values, and a guard behind them that no fill may touch."""

    buffer: Buffer
    sequence: Sequence
    count: int

    @classmethod
    def allocate(cls, device: Device, sequence: Sequence, count: int) -> "Output":
        guards = count * sequence.dtype.itemsize // GUARD_BYTES + 2
        return cls(device.alloc(guards * GUARD_BYTES), sequence, count)

    @property
    def nbytes(self) -> int:
        return self.count * self.sequence.dtype.itemsize

    def poison(self) -> None:
        self.buffer.fill(POISON)

    @cached_property
    def windows(self) -> list[range]:
        """All of a small fill. Of a large one: both ends, and a seeded place in each of its equal parts."""
        if self.count <= 2 * WINDOWS * WINDOW_VALUES:
            return [range(self.count)]
        part = self.count // WINDOWS
        inner = np.arange(1, WINDOWS - 1) * part
        inner += np.random.default_rng(self.count).integers(part - WINDOW_VALUES, size=inner.size)
        return [range(start, start + WINDOW_VALUES) for start in (0, *inner.tolist(), self.count - WINDOW_VALUES)]

    def sample(self) -> Values:
        return np.concatenate([self.buffer.read(self.sequence.dtype, len(each), each.start) for each in self.windows])

    def check_guard(self) -> None:
        guard = self.buffer.read(np.uint8, GUARD_BYTES, self.nbytes)
        expect("the bytes after the end", guard, np.full_like(guard, POISON))


def _shift(sequence: Sequence, start: int) -> int:
    return start * sequence.dtype.itemsize % VECTOR_BYTES // 4


def _tile_bytes(sequence: Sequence, start: int) -> int:
    return TILE_BYTES - OVERLAP_BYTES * bool(_shift(sequence, start))


@dataclass(frozen=True)
class Kernels:
    device: Device
    folder: Path

    def program(self, sequence: Sequence, start: int, layout: str) -> Program:
        """For a fill whose first value is number `start`, which must lie on a 32-bit word."""
        defines: dict[str, int | str] = {
            "VALUES": sequence.function,
            "SHIFT": _shift(sequence, start),
            "TILE": _tile_bytes(sequence, start) // VECTOR_BYTES,
            "THREADS": THREADS,
            "TEAM": LAYOUTS[layout],
            "STEPS": STEPS,
            "RESIDENT": RESIDENT,
        }
        source = [self.folder / "draws.cl", self.folder / "fill.cl"]
        return self.device.compile(source, {**defines, "HAS_F64": sequence.dtype == np.float64})

    def bind(self, output: Output, generator: Generator, start: int, layout: str) -> Launch:
        first = start * output.sequence.dtype.itemsize // VECTOR_BYTES
        wide = map(np.uint64, (output.nbytes, first, generator.stream, generator.key))
        narrow = map(np.uint32, (generator.range, generator.reject_below))
        kernel = self.program(output.sequence, start, layout).kernel("fill")
        blocks = -(-output.nbytes // _tile_bytes(output.sequence, start))
        return kernel.bind(blocks, THREADS, output.buffer, *wide, *narrow)

    def gate(self, sequence: Sequence, generator: Generator, start: int, layout: str) -> Iterator[str]:
        block = Output.allocate(self.device, U32, 4)
        for (x, y, z, w), (key0, key1), wanted in KNOWN_ANSWERS:
            block.poison()
            self.bind(block, Generator(key0 | key1 << 32, z | w << 32), 4 * (x | y << 32), layout)()
            expect(f"Philox4x32-10 of the counter that begins {x:08x}", block.sample(), wanted)
        yield f"{len(KNOWN_ANSWERS)} known answers of Philox4x32-10"

        # A whole tile on each side of one with a carry between the counter's words, and a ragged end.
        per_tile = TILE_BYTES // sequence.dtype.itemsize
        output = Output.allocate(self.device, sequence, per_tile * 7 // 2 + 21)
        start += (sequence.per_block << 32) - per_tile * 3 // 2
        for bound in GATE_RANGES[: None if sequence in (BELOW32, BELOW64) else 1]:
            output.poison()
            self.bind(output, replace(generator, range=bound), start, layout)()
            Expected(output, replace(generator, range=bound), start).compare()
        yield f"all {output.count} values of a fill across counter 2^32"


@dataclass(frozen=True)
class Expected:
    """What the host finds for a fill from value number `start`."""

    output: Output
    generator: Generator
    start: int

    @cached_property
    def values(self) -> Values:
        places = [np.arange(each.start, each.stop, dtype=np.uint64) for each in self.output.windows]
        return self.output.sequence.values(self.generator, np.concatenate(places) + np.uint64(self.start))

    def compare(self) -> Values:
        sample, sequence = self.output.sample(), self.output.sequence
        expect("the sampled values", sample, self.values, rtol=sequence.rtol, atol=sequence.atol)
        self.output.check_guard()
        return sample

    def check(self) -> str | None:
        """The answer is a checksum of the first values, where every card must give the same bits."""
        sample, sequence = self.compare(), self.output.sequence
        sequence.distribution.check("the sampled values", sample)
        return None if sequence.rtol else f"{zlib.crc32(sample[:WINDOW_VALUES].tobytes()):08x}"
