"""Matrix products. The vendor's library gives the card's figure, and our best kernel stands beside it."""

import importlib
import math
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.pack import (
    Absent,
    Case,
    Context,
    Device,
    Launch,
    Mismatch,
    Program,
    Settings,
    Unit,
    Variant,
    expect,
)
from gpubench.packs.common.arrays import NOISE, POISON, THREADS, blocks_for, noise, require_f64
from gpubench.packs.common.competitors import Library, competitor
from gpubench.packs.common.sizes import Knob, Size
from gpubench.packs.gemm import matrix

FOLDER = Path(__file__).parent
LIBRARIES = ("cupy", "torch")
PORTABLE = ("f64", "f32")  # in 16 bits, plain multiply-adds would only repeat the f32 figure
TILE = 128
SAMPLED = 96  # rows, and as many columns
FULL_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION; else it may add parts in 16 bits
ORDER = Knob("order", 16384)


class Format(NamedTuple):
    dtype: str
    nbytes: int
    bits: int  # of precision, and the inputs use them all: zeros draw less power and run faster
    cuda_type: int  # cudaDataType


FORMATS = {
    "f64": Format("float64", 8, 53, 1),
    "f32": Format("float32", 4, 24, 0),
    "f16": Format("float16", 2, 11, 2),
    "bf16": Format("bfloat16", 2, 8, 14),
}

validate = ORDER.validate


def names(settings: Settings) -> list[str]:
    return list(FORMATS)


def cases(context: Context) -> Iterator[Case]:
    device = context.device
    for name, kind in FORMATS.items():
        size = ORDER.fit(context, 4096, 512, 3, partial(_matrix_bytes, kind))
        shapes = matrix.shapes(device, name, size.count, _pitch(size.count))
        program(device, name)
        for shape in shapes:
            shape.program(device, name)
        if name in PORTABLE:
            portable_program(device, name)
        yield case(name, name, size, partial(_variants, device, name, size.count, shapes))


def case(title: str, name: str, size: Size, variants: Any, **detail: Any) -> Case:
    held = 3 * size.count**2 * FORMATS[name].nbytes
    detail = size.detail(precision=name, **detail)
    unit, work = Unit("TFLOP/s", 1e12), 2 * size.count**3
    # The first few samples may agree only because the card has not yet met its power limit.
    return Case(
        size.name(title), unit, work, variants, choose=True, settles=False, working_set_bytes=held, detail=detail
    )


def program(device: Device, name: str) -> Program:
    return device.compile([NOISE, FOLDER / "entries.cu"], {"FORMAT": name.upper(), "BITS": FORMATS[name].bits})


def portable_program(device: Device, name: str) -> Program:
    return device.compile(FOLDER / "gemm.cu", {"REAL": name, "RESIDENT": 8 // FORMATS[name].nbytes})


def _pitch(order: int) -> int:
    return blocks_for(order, TILE) * TILE


def _matrix_bytes(kind: Format, order: int) -> int:
    return _pitch(order) ** 2 * kind.nbytes


class Product:
    def __init__(self, device: Device, name: str, order: int) -> None:
        if name == "f64":
            require_f64(device)
        self.device, self.name, self.kind, self.order, self.pitch = device, name, FORMATS[name], order, _pitch(order)
        self.kernel = program(device, name).kernel
        self.a, self.b, self.c = (device.alloc(_matrix_bytes(self.kind, order)) for _ in range(3))
        # The libraries' fast kernels need whole 16-byte vectors, so they also multiply a little of the padding.
        self.aligned = blocks_for(order, 16) * 16
        self._sizes = (np.uint32(order), np.uint32(self.pitch))

        # Both edges, and enough between them to reach every tile of the usual size.
        rng = np.random.default_rng(order)
        self.rows, self.columns = (self._sample(rng) for _ in range(2))
        every, scale = np.arange(order), 2.0 ** (1 - self.kind.bits)
        a = noise(self.rows[:, None] * order + every, 0, self.kind.bits) * scale
        b = noise(every * order + self.columns[:, None], 1, self.kind.bits) * scale
        self.wanted = np.einsum("ik,jk->ij", a, b)
        for series, buffer in enumerate((self.a, self.b)):
            self.kernel("fill")(self.pitch, THREADS, buffer, *self._sizes, np.uint32(series))

    def _sample(self, rng: np.random.Generator) -> NDArray[np.int64]:
        spread = ((np.arange(SAMPLED) + rng.random(SAMPLED)) * self.order / SAMPLED).astype(np.int64)
        return np.unique([0, *spread, self.order - 1])

    def reset(self) -> None:
        self.c.fill(POISON)

    def check(self) -> None:
        missing = self.device.upload(np.zeros(1, np.uint32))
        self.kernel("count_missing")(self.order, THREADS, missing, self.c, *self._sizes)
        if count := int(missing.read(np.uint32)[0]):
            raise Mismatch(f"gemm {self.name}: {count} of {self.order**2} entries were not computed")
        # Tight enough to refuse a cheaper format: TF32 for f32, or f16 sums for f16.
        typical, rounding = math.sqrt(self.order) / 3, 2.0**-self.kind.bits
        summing = 2 * rounding if self.kind.nbytes == 2 else 16 * rounding * math.sqrt(self.order)
        got = [self._row(int(row))[self.columns] for row in self.rows]
        expect(f"gemm {self.name}, sampled entries", got, self.wanted, rtol=2 * rounding, atol=summing * typical)

    def _row(self, row: int) -> NDArray[np.float64]:
        if self.name == "bf16":
            entries = (self.c.read(np.uint16, self.order, row * self.pitch).astype(np.uint32) << 16).view(np.float32)
        else:
            entries = self.c.read(self.kind.dtype, self.order, row * self.pitch)
        return entries.astype(np.float64)

    def variant(self, name: str, early: int = 0) -> Variant:
        kernel = portable_program(self.device, self.name).kernel("gemm")
        arguments = (self.c, self.a, self.b, *self._sizes, np.uint32(early))
        launch = kernel.bind((self.pitch // TILE) ** 2, THREADS, *arguments)
        return Variant(name, launch, self.check, self.reset, detail={"headline": False})

    def on_matrix_cores(self, shape: matrix.Shape) -> Variant:
        job = matrix.Matrices(self.name, self.order, self.pitch, self.c, self.a, self.b)
        # At the first launch, where a refusal by the compiler or the driver costs only this row.
        bound = cache(partial(shape.launch, self.device, job))
        detail = {"headline": False, "sheet": f"{self.name}_tflops"}
        return Variant(str(shape), lambda: bound()(), self.check, self.reset, detail=detail)

    def cublas(self, library: Library) -> Launch:
        """Row-major A B is column-major B A."""
        cublas = importlib.import_module("cupy_backends.cuda.libs.cublas")
        handle = library.module.cuda.device.get_cublas_handle()
        if not library.module.cuda.runtime.is_hip:
            cublas.setMathMode(handle, FULL_PRECISION_SUMS)
        views = [library.view(each, "uint8") for each in (self.b, self.a, self.c)]
        stored, summed = self.kind, FORMATS["f64" if self.name == "f64" else "f32"]
        b, a, c = ((view.data.ptr, stored.cuda_type, self.pitch) for view in views)
        one, zero = np.ones(1, summed.dtype), np.zeros(1, summed.dtype)
        shape = (cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_N, self.aligned, self.aligned, self.aligned)
        how = (summed.cuda_type, cublas.CUBLAS_GEMM_DEFAULT)

        def launch(_alive: object = views) -> None:
            cublas.gemmEx(handle, *shape, one.ctypes.data, *b, *a, zero.ctypes.data, *c, *how)

        return launch

    def torch(self, library: Library) -> Launch:
        options = library.module.backends.cuda.matmul
        options.allow_tf32 = False
        options.allow_fp16_reduced_precision_reduction = options.allow_bf16_reduced_precision_reduction = False
        a, b, c = (
            library.view(each, self.kind.dtype).reshape(self.pitch, self.pitch)[: self.aligned, : self.aligned]
            for each in (self.a, self.b, self.c)
        )
        return partial(library.module.mm, a, b, out=c)


def _variants(device: Device, name: str, order: int, shapes: list[matrix.Shape]) -> Iterator[Variant | Absent]:
    product = Product(device, name, order)
    yield from map(product.on_matrix_cores, shapes)
    if name in PORTABLE:
        yield product.variant("portable")
    if name in PORTABLE and order % TILE:
        # Which order leaves the fewest multiprocessors idle in the last wave depends on the card and the size.
        side = product.pitch // TILE
        yield product.variant("portable, half the edge first", side)
        yield product.variant("portable, edge first", 2 * side - 1)
    for title, build in (("cuBLAS", product.cublas), ("PyTorch", product.torch)):
        yield competitor(device, title, build, product.check, product.reset, sheet=f"{name}_tflops")
