"""Philox4x32-10 fills, beside the vendor's and the driver's memset. See docs/suites/rng.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpubench.harness.pack import Absent, Case, Context, Settings, Skip, Unit, Variant, expect
from gpubench.packs.common.sizes import ELEMENTS
from gpubench.packs.rng import curand, reference
from gpubench.packs.rng.fill import LAYOUTS, Expected, Kernels, Output

RATE = Unit("GiB/s", 1 << 30)
GENERATOR = reference.Generator(key=0x9E3779B97F4A7C15, stream=0x2545F4914F6CDD1D)
MEMSET_BYTE = 0x5A
LIBRARIES = ("cupy",)


@dataclass(frozen=True)
class Fill:
    name: str
    sequence: reference.Sequence
    call: curand.Call
    start: int = 0  # the number of its first value
    parts: int = 1  # values in an element

    def nbytes(self, elements: int) -> int:
        return elements * self.parts * self.sequence.dtype.itemsize


FILLS = (
    Fill("u8", reference.U8, curand.WORDS),
    Fill("u16", reference.U16, curand.WORDS),
    Fill("u32", reference.U32, curand.WORDS),
    Fill("u64", reference.U64, curand.WORDS),
    Fill("bool", reference.BOOL, curand.WORDS),
    Fill("f16", reference.F16, curand.WORDS),
    Fill("f32", reference.F32, curand.UNIFORM32),
    Fill("f64", reference.F64, curand.UNIFORM64),
    Fill("complex f64", reference.F64, curand.UNIFORM64, parts=2),
    Fill("u32 below 1000", reference.BELOW32, curand.WORDS),
    Fill("u64 below 1000", reference.BELOW64, curand.WORDS),
    Fill("normal f32", reference.NORMAL32, curand.NORMAL32),
    Fill("normal f32, odd start", reference.NORMAL32, curand.NORMAL32, start=1),
    Fill("normal f32, word 4", reference.NORMAL32, curand.NORMAL32, start=4),
    Fill("normal f64", reference.NORMAL64, curand.NORMAL64),
    Fill("normal f64, odd start", reference.NORMAL64, curand.NORMAL64, start=1),
    Fill("normal f64, word 6", reference.NORMAL64, curand.NORMAL64, start=3),
    Fill("exponential f32", reference.EXPONENTIAL32, curand.UNIFORM32),
    Fill("exponential f64", reference.EXPONENTIAL64, curand.UNIFORM64),
)


validate = ELEMENTS.validate


def names(settings: Settings) -> list[str]:
    return [fill.name for fill in FILLS]


def cases(context: Context) -> Iterator[Case]:
    info, kernels = context.device.info, Kernels(context.device, context.folder)
    for fill in FILLS:
        if info.kind == "gpu" and info.f64:  # the host's cores are idle, so they compile ahead
            for layout in LAYOUTS:
                kernels.program(fill.sequence, fill.start, layout)
        size = ELEMENTS.fit(context, 1 << 28, 1 << 18, 1, fill.nbytes)
        nbytes, variants = fill.nbytes(size.count), partial(_variants, kernels, fill, size.count)
        yield Case(
            size.name(fill.name),
            RATE,
            nbytes,
            variants,
            moved_bytes=nbytes,
            working_set_bytes=nbytes,
            detail=size.detail(),
        )


def _variants(kernels: Kernels, fill: Fill, elements: int) -> Iterator[Variant | Absent]:
    device = kernels.device
    if fill.sequence.dtype == np.float64 and not device.info.f64:
        raise Skip(f"{device.info.name} has no double precision")
    output = Output.allocate(device, fill.sequence, elements * fill.parts)
    expected = Expected(output, GENERATOR, fill.start)
    for layout in LAYOUTS:
        gate = partial(kernels.gate, fill.sequence, GENERATOR, fill.start, layout)
        yield Variant(layout, kernels.bind(output, GENERATOR, fill.start, layout), expected.check, output.poison, gate)
    yield curand.variant(device, fill.call, output, GENERATOR.key, fill.start)
    yield _memset(Output(output.buffer, reference.U8, output.buffer.nbytes))


def _memset(whole: Output) -> Variant:
    def check() -> None:
        sample = whole.sample()
        expect("the bytes of memset", sample, np.full_like(sample, MEMSET_BYTE))

    launch = partial(whole.buffer.fill, MEMSET_BYTE)
    return Variant("memset", launch, check, whole.poison, role="ceiling", work=whole.nbytes, moved_bytes=whole.nbytes)
