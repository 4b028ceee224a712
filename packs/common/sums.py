"""The sum of an array, or the dot product of two."""

import math
from typing import NamedTuple

import numpy as np

from gpubench.harness.pack import Device, Program, Variant, expect
from gpubench.packs.common import arrays
from gpubench.packs.common.arrays import FOLDER, POISON, Array, Term, blocks_for
from gpubench.packs.common.shapes import C_TYPES, defines, offered

BITS = 24  # exact in f32, and the sum of products still fits 64 bits


class Shape(NamedTuple):
    threads: int
    vectors: int  # loads in flight, for each thread and array
    rounds: int


SHAPES = (Shape(256, 4, 8), Shape(512, 4, 4), Shape(512, 4, 8), Shape(1024, 4, 4))


def program(device: Device, dtype: str, dot: bool, shape: Shape) -> Program:
    source = [FOLDER / "vectors.h", FOLDER / "block_sum.h", FOLDER / "sums.cu"]
    return device.compile(source, defines(shape, T=C_TYPES[dtype], SUM=C_TYPES[dtype], DOT=dot))


def start_compiling(device: Device, dtype: str, dot: bool = False) -> None:
    arrays.program(device)
    for shape in offered(device, SHAPES):
        program(device, dtype, dot, shape)


class Sum:
    """The inputs have a mean of zero, so the sum stays small and one lost element shows beside its rounding."""

    def __init__(self, device: Device, dtype: str, count: int, dot: bool = False) -> None:
        self.device, self.dot = device, dot
        self.x = Array(device, dtype, count, BITS).fill()
        self.y = Array(device, dtype, count, BITS).fill(0, 1) if dot else self.x
        self.total = device.alloc(self.x.dtype.itemsize)
        self.wanted = self.x.add_up(Term.NOISE_DOT if dot else Term.NOISE_SUM) * self.x.scale ** (1 + dot)
        self.tolerance = 16 * float(np.finfo(dtype).eps) * math.sqrt(count)

    def reset(self) -> None:
        self.total.fill(POISON)

    def check(self) -> None:
        self.x.expect_mix("the input", 1, 0)
        what = f"the {'dot product' if self.dot else 'sum'} of {self.x.count} elements"
        expect(what, self.total.read(self.x.dtype), [self.wanted], atol=self.tolerance)

    def variants(self) -> list[Variant]:
        shapes = offered(self.device, SHAPES)
        return [self.variant(f"{shape.threads} threads x {shape.vectors * shape.rounds}", shape) for shape in shapes]

    def variant(self, name: str, shape: Shape = SHAPES[0]) -> Variant:
        size = self.x.dtype.itemsize
        blocks = blocks_for(self.x.count * size, 16 * math.prod(shape))
        parts = self.device.alloc(blocks * size)
        kernel = program(self.device, self.x.dtype.name, self.dot, shape).kernel
        inputs = (self.x.buffer, self.y.buffer, np.uint64(self.x.count))
        tiles = kernel("sum_tiles").bind(blocks, shape.threads, parts, *inputs)
        finish = kernel("sum_parts").bind(1, shape.threads, self.total, parts, np.uint32(blocks))

        def reset() -> None:
            parts.fill(POISON)
            self.reset()

        return Variant(name, lambda: (tiles(), finish()), self.check, reset)
