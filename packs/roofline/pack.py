"""The roofline: the same read of memory under more and more arithmetic, as in mixbench."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpubench.harness.pack import Case, Context, Device, Launch, Program, Settings, Unit, Variant, expect
from gpubench.packs.common import arrays
from gpubench.packs.common.arrays import POISON, Array, Term, blocks_for, noise
from gpubench.packs.common.shapes import C_TYPES, defines
from gpubench.packs.common.sizes import ELEMENTS

SOURCE = [arrays.FOLDER / "vectors.h", arrays.FOLDER / "block_sum.h", Path(__file__).with_name("roofline.cu")]
DTYPES = {name: dtype for dtype, name in C_TYPES.items()}
INTENSITIES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)  # operations a byte
QUICK_INTENSITIES = (0, 1, 4, 16, 64)
BITS = 17  # a thread's sum stays exact in f32, and a block's fits 32 bits
OFFSET = 3


class Shape(NamedTuple):
    threads: int = 128
    chains: int = 32  # elements that a thread holds
    unroll: int = 8
    resident: int = 4


SHAPE = Shape()

validate = ELEMENTS.validate


def names(settings: Settings) -> list[str]:
    return list(DTYPES)


def cases(context: Context) -> Iterator[Case]:
    arrays.program(context.device)
    for name, dtype in DTYPES.items():
        program(context.device, name, SHAPE)
        width = np.dtype(dtype).itemsize
        size = ELEMENTS.fit(context, (1 << 28) // width, (1 << 25) // width, 1, width.__mul__)
        yield Case(
            size.name(name),
            Unit("TIOP/s" if name == "i32" else "TFLOP/s", 1e12),
            size.count,
            partial(_variants, context, name, size.count),
            moved_bytes=width * size.count,
            working_set_bytes=width * size.count,
            detail=size.detail(precision=name),
        )


def program(device: Device, name: str, shape: Shape) -> Program:
    return device.compile(SOURCE, defines(shape, T=name, SUM="i32", UNITS=1 if name == "i32" else 1 << (BITS - 1)))


class Chains:
    """Each step is x * factor + OFFSET, in units of the input's last bit."""

    def __init__(self, device: Device, name: str, count: int, shape: Shape = SHAPE) -> None:
        self.name, self.shape, self.tile = name, shape, shape.threads * shape.chains
        self.x = Array(device, DTYPES[name], count, BITS).fill()
        self.blocks = blocks_for(count, self.tile)
        self.sums = device.alloc(4 * self.blocks)
        self.kernel = program(device, name, shape).kernel("chains")
        self.total = self.x.add_up(Term.NOISE_SUM)
        self.sampled = np.unique(np.linspace(0, self.blocks - 1, 6, dtype=np.int64))
        index = self.sampled[:, None] * self.tile + np.arange(self.tile)
        self.sampled_sums = (noise(index, 0, BITS) * (index < count)).sum(axis=1)

    def bind(self, steps: int, factor: int = 1) -> Launch:
        scalars = (np.uint32(steps), self.x.dtype.type(factor), self.x.dtype.type(OFFSET * self.x.scale))
        arguments = (self.sums, self.x.buffer, np.uint64(self.x.count), *scalars)
        return self.kernel.bind(self.blocks, self.shape.threads, *arguments)

    def reset(self) -> None:
        self.sums.fill(POISON)

    def check(self, steps: int, factor: int = 1) -> None:
        """The last block's missing elements are zeros that take every step too."""
        times, plus = factor**steps, OFFSET * sum(factor**step for step in range(steps)) * self.tile
        sums, what = self.sums.read(np.int32), f"{self.name} after {steps} steps"
        expect(f"{what}, sampled blocks", sums[self.sampled], times * self.sampled_sums + plus)
        expect(f"{what}, all blocks", sums.sum(dtype=np.int64), times * self.total + plus * self.blocks)

    def gate(self) -> Iterator[str]:
        """The timed launches multiply by 1, which would not show a missing multiplication."""
        for steps in (self.shape.unroll, self.shape.unroll + 1):
            self.reset()
            self.bind(steps, factor=-1)()
            self.check(steps, factor=-1)
            yield f"{self.name}: {steps} steps with a factor of -1"

    def variant(self, intensity: int) -> Variant:
        width = self.x.dtype.itemsize
        steps = intensity * width // 2
        operations = 2 * steps + 1  # with the addition to the sum
        variant = Variant(f"{intensity} per byte", self.bind(steps), partial(self.check, steps), self.reset)
        variant.work, variant.detail = operations * self.x.count, {"intensity": operations / width}
        return variant


def _variants(context: Context, name: str, count: int) -> list[Variant]:
    chains = Chains(context.device, name, count)
    variants = [chains.variant(each) for each in (QUICK_INTENSITIES if context.quick else INTENSITIES)]
    variants[-1].gate = chains.gate
    # The data sheet's f64 figure is that of the tensor cores, where a card has them.
    if name == "f32":
        variants[-1].detail["sheet"] = "f32_tflops"
    return variants
