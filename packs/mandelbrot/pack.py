"""The Mandelbrot set in f64, with the Benchmarks Game's region and limit of 50 steps."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.measure import background
from gpubench.harness.pack import Case, Context, Device, Mismatch, Program, Settings, Unit, Variant
from gpubench.packs.common.arrays import POISON, THREADS, blocks_for, require_f64
from gpubench.packs.common.sizes import Knob

LIMIT = 50
STRIDE = 2  # steps between two looks at whether all four points have left; it divides LIMIT
SAMPLED_ROWS = 24
TOLERANCE = 1e-5  # the share of pixels that may differ: the host has no fused multiply-add
PIXELS = Knob("pixels", 65536)

validate = PIXELS.validate


def names(settings: Settings) -> list[str]:
    return ["mandelbrot"]


def cases(context: Context) -> Iterator[Case]:
    size = PIXELS.fit(context, 16000, 2000, 1, lambda pixels: pixels**2)
    program(context.device)
    background.ahead(_sampled, size.count)
    variants = partial(_variants, context.device, size.count)
    unit, pixels = Unit("Gpixel/s", 1e9), size.count**2  # a byte each
    yield Case(size.name("mandelbrot"), unit, pixels, variants, working_set_bytes=pixels, detail=size.detail())


def program(device: Device) -> Program:
    defines = {"THREADS": THREADS, "LIMIT": LIMIT, "STRIDE": STRIDE}
    return device.compile(Path(__file__).with_name("mandelbrot.cu"), defines)


def reference(pixels: int, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
    quarter = 0.5 / pixels  # whole numbers of it give the kernel's own coordinates, with one rounding
    c = ((4 * np.arange(pixels) - 3 * pixels) * quarter + 1j * ((4 * rows[:, None] - 2 * pixels) * quarter)).ravel()
    counts, where, z = np.zeros(c.size, np.uint8), np.arange(c.size), c
    for _ in range(LIMIT):
        inside = z.real**2 + z.imag**2 <= 4
        where, z, c = where[inside], z[inside], c[inside]
        counts[where] += 1
        z = z * z + c
    return counts.reshape(rows.size, pixels)


def _sampled(pixels: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    rows = np.unique(np.linspace(0, pixels - 1, SAMPLED_ROWS, dtype=np.int64))
    return rows, reference(pixels, rows)


def _variants(device: Device, pixels: int) -> Iterator[Variant]:
    require_f64(device)
    words = blocks_for(pixels, 4)
    counts = device.alloc(4 * words * pixels)
    rows, wanted = background.result(_sampled, pixels)

    def check() -> None:
        got = np.array([counts.read(np.uint8, pixels, 4 * words * int(row)) for row in rows])
        differing = int((got != wanted).sum())
        if differing > math.ceil(TOLERANCE * wanted.size) or got.max() > LIMIT:
            raise Mismatch(f"mandelbrot: {differing} of {wanted.size} sampled pixels differ from the host's")

    arguments = (counts, np.uint32(pixels), np.uint32(words), np.float64(0.5 / pixels))
    launch = program(device).kernel("mandelbrot").bind(blocks_for(words * pixels, THREADS), THREADS, *arguments)
    yield Variant("f64", launch, check, partial(counts.fill, POISON))
