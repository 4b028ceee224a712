"""The inclusive scan of an i32 array. Sums wrap, so every element has one right value."""

import importlib
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpubench.harness.pack import (
    MIB,
    Absent,
    Case,
    Context,
    Device,
    Launch,
    Mismatch,
    Program,
    Settings,
    Variant,
    expect,
)
from gpubench.packs.common import arrays
from gpubench.packs.common.arrays import POISON, THREADS, Array, Term, blocks_for, noise
from gpubench.packs.common.competitors import Library, competitor
from gpubench.packs.common.shapes import defines
from gpubench.packs.common.sizes import ELEMENTS, memory_case

FOLDER = Path(__file__).parent
VECTORS = arrays.FOLDER / "vectors.h"
PASS_VECTORS = 8
LIBRARIES = ("cupy", "torch")


class Shape(NamedTuple):
    threads: int
    vectors: int
    resident: int  # blocks on one multiprocessor


SHAPES = (Shape(256, 8, 5), Shape(128, 16, 6))
PREFETCH_BYTES = 5 * MIB  # further ahead, lines leave the L2 before they are used

validate = ELEMENTS.validate


def names(settings: Settings) -> list[str]:
    return ["scan i32"]


def cases(context: Context) -> Iterator[Case]:
    arrays.program(context.device)
    passes_program(context.device)
    for shape in _shapes(context.device):
        lookback_program(context.device, shape)
    size = ELEMENTS.fit(context, 1 << 26, 1 << 23, 2, lambda count: 4 * count)
    yield memory_case("scan i32", size, 8, partial(_variants, context.device, size.count))


def _shapes(device: Device) -> tuple[Shape, ...]:
    return SHAPES if device.info.backend == "cuda" else ()


def passes_program(device: Device) -> Program:
    macros: dict[str, int | str] = {"T": "u32", "SUM": "u32", "THREADS": THREADS, "VECTORS": PASS_VECTORS}
    return device.compile([VECTORS, arrays.FOLDER / "block_sum.h", FOLDER / "passes.cu"], macros)


def lookback_program(device: Device, shape: Shape) -> Program:
    return device.compile([VECTORS, FOLDER / "lookback.cu"], defines(shape, T="u32"))


class Scan:
    def __init__(self, device: Device, count: int) -> None:
        self.device, self.count = device, count
        self.x = Array(device, "int32", count, bits=32).fill()
        self.out = Array(device, "int32", count, self.x.bits)

    def check(self) -> str:
        """An array is the scan of x exactly when each step from one element to the next is x's element."""
        if wrong := self.out.add_up(Term.WRONG_STEPS):
            raise Mismatch(f"scan: {wrong} of {self.count} elements are not the one before plus the input")
        for index, values in self.out.windows():
            steps = noise(index[1:], 0, self.x.bits)
            wanted = np.cumsum([values[0] if index[0] else noise(index[:1], 0, self.x.bits)[0], *steps])
            expect(f"scan from element {index[0]}", values, wanted.astype(np.int32))
        self.out.expect_guard("scan")
        return self.out.checksum()

    def three_passes(self) -> Variant:
        kernel = passes_program(self.device).kernel
        tiles, count = blocks_for(self.count, 4 * THREADS * PASS_VECTORS), np.uint64(self.count)
        sums, carries = self.device.alloc(4 * tiles), self.device.alloc(4 * tiles)
        passes = [
            kernel("sum_tiles").bind(tiles, THREADS, sums, self.x.buffer, count),
            kernel("scan_sums").bind(1, THREADS, carries, sums, np.uint32(tiles)),
            kernel("scan_tiles").bind(tiles, THREADS, self.out.buffer, self.x.buffer, carries, count),
        ]

        def reset() -> None:
            for buffer in (sums, carries, self.out.buffer):
                buffer.fill(POISON)

        return Variant("three passes", lambda: [each() for each in passes], self.check, reset)

    def look_back(self, shape: Shape, prefetch_bytes: int) -> Variant:
        kernel = lookback_program(self.device, shape).kernel("scan")
        tile = 4 * shape.threads * shape.vectors
        tiles, sizes = blocks_for(self.count, tile), (np.uint64(self.count), np.uint32(prefetch_bytes // (4 * tile)))
        states = [self.device.upload(np.zeros(tiles, np.uint64)) for _ in range(2)]
        turns = itertools.cycle(
            kernel.bind(tiles, shape.threads, self.out.buffer, self.x.buffer, *pair, *sizes)
            for pair in (states, states[::-1])
        )
        name = f"look-back, {shape.threads} threads x {shape.vectors}" + ", prefetch" * bool(prefetch_bytes)
        return Variant(name, lambda: next(turns)(), self.check, self.out.poison)


def _variants(device: Device, count: int) -> Iterator[Variant | Absent]:
    scan = Scan(device, count)
    unscanned = False

    def reset_in_place() -> None:
        nonlocal unscanned
        scan.out.fill()
        unscanned = True

    # CuPy offers CUB's scan in place only. The first launch after a reset is the one that is checked;
    # later ones move the same bytes in a spare array, since a scan of a scan has no cheap reference.
    def cub(library: Library) -> Launch:
        module = importlib.import_module("cupy.cuda.cub")
        spare = Array(device, "int32", count, scan.x.bits).fill()
        first, later = (library.view(each.buffer, "int32", count) for each in (scan.out, spare))

        def launch() -> None:
            nonlocal unscanned
            module.device_scan(first if unscanned else later, module.CUPY_CUB_CUMSUM)
            unscanned = False

        return launch

    def torch(library: Library) -> Launch:
        x, out = (library.view(each.buffer, "int32", count) for each in (scan.x, scan.out))
        return partial(library.module.cumsum, x, 0, dtype=out.dtype, out=out)

    for shape, prefetch in itertools.product(_shapes(device), (min(PREFETCH_BYTES, device.info.l2_bytes // 4), 0)):
        yield scan.look_back(shape, prefetch)
    yield scan.three_passes()
    yield competitor(device, "CUB", cub, scan.check, reset_in_place)
    yield competitor(device, "PyTorch", torch, scan.check, scan.out.poison)
