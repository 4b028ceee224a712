"""Memory bandwidth, with BabelStream's kernels, sizes and way of counting bytes."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpubench.harness.pack import Absent, Case, Context, Device, Launch, Mismatch, Program, Settings, Variant
from gpubench.packs.common import arrays, sums
from gpubench.packs.common.arrays import Array, blocks_for
from gpubench.packs.common.competitors import Library, competitor
from gpubench.packs.common.shapes import C_TYPES, defines, offered
from gpubench.packs.common.sizes import ELEMENTS, memory_case

SOURCE = [arrays.FOLDER / "vectors.h", Path(__file__).with_name("stream.cu")]
SCALAR = 3
LIBRARIES = ("cupy", "torch")


class Shape(NamedTuple):
    threads: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.threads} threads x {self.vectors}"


class Operation(NamedTuple):
    arrays: int
    mix: tuple[int, int]  # its result, as multiples of x and y
    formula: str


OPERATIONS = {
    "copy": Operation(2, (1, 0), "x"),
    "mul": Operation(2, (SCALAR, 0), "scalar * x"),
    "add": Operation(3, (1, 1), "x + y"),
    "triad": Operation(3, (1, SCALAR), "x + scalar * y"),
}
SHAPES = (Shape(256, 1), Shape(256, 4), Shape(1024, 1))

validate = ELEMENTS.validate


def names(settings: Settings) -> list[str]:
    return [*OPERATIONS, "dot", "saxpy"]


def cases(context: Context) -> Iterator[Case]:
    device = context.device
    for dtype, shape in product(("float64", "float32"), offered(device, SHAPES)):
        program(device, dtype, shape)
    sums.start_compiling(device, "float64", dot=True)
    doubles = ELEMENTS.fit(context, 1 << 25, 1 << 22, 3, lambda count: 8 * count)
    for name, operation in OPERATIONS.items():
        variants = partial(_elementwise, device, name, doubles.count)
        sheet: dict[str, Any] = {"sheet": "memory_gbps"} if name == "triad" else {}
        yield memory_case(name, doubles, 8 * operation.arrays, variants, **sheet)
    yield memory_case("dot", doubles, 16, partial(_dot, device, doubles.count))
    floats = ELEMENTS.fit(context, 1 << 26, 1 << 23, 2, lambda count: 4 * count)
    yield memory_case("saxpy", floats, 12, partial(_saxpy, device, floats.count), held=8)


def program(device: Device, dtype: str, shape: Shape) -> Program:
    return device.compile(SOURCE, defines(shape, T=C_TYPES[dtype]))


def bind(name: str, shape: Shape, out: Array, x: Array, y: Array, scalar: int) -> Launch:
    blocks = blocks_for(out.count * out.dtype.itemsize, 16 * shape.threads * shape.vectors)
    arguments = (out.buffer, x.buffer, y.buffer, out.dtype.type(scalar), np.uint64(out.count))
    return program(out.device, out.dtype.name, shape).kernel(name).bind(blocks, shape.threads, *arguments)


def _checker(name: str, out: Array, mix: tuple[int, int]) -> Callable[[], str]:
    """Overwrites `out`: the expected checksum is that of the result made from the seeds, in integers."""
    wanted = out.fill(*mix).checksum()

    def check() -> str:
        out.expect_mix(name, *mix)
        if (got := out.checksum()) != wanted:
            raise Mismatch(f"{name}: the checksum of {out.count} elements is {got}, expected {wanted}")
        return got

    return check


def _views(library: Library, *ours: Array) -> list[Any]:
    return [library.view(each.buffer, each.dtype.name, each.count) for each in ours]


def _cupy_kernel(library: Library, formula: str) -> Any:
    return library.module.ElementwiseKernel("T x, T y, T scalar", "T out", f"out = {formula}", "stream")


def _elementwise(device: Device, name: str, count: int) -> Iterator[Variant | Absent]:
    operation = OPERATIONS[name]
    x, out = (Array(device, "float64", count, bits=50).fill() for _ in range(2))
    y = Array(device, "float64", count, x.bits).fill(0, 1) if operation.arrays == 3 else x
    check = _checker(name, out, operation.mix)

    def cupy(library: Library) -> Launch:
        out_, x_, y_ = _views(library, out, x, y)
        return partial(_cupy_kernel(library, operation.formula), x_, y_, np.float64(SCALAR), out_)

    def torch(library: Library) -> Launch:
        out_, x_, y_ = _views(library, out, x, y)
        return {
            "copy": partial(out_.copy_, x_),
            "mul": partial(library.module.mul, x_, SCALAR, out=out_),
        }.get(name, partial(library.module.add, x_, y_, alpha=operation.mix[1], out=out_))

    for shape in offered(device, SHAPES):
        yield Variant(str(shape), bind(name, shape, out, x, y, SCALAR), check, out.poison)
    yield competitor(device, "CuPy", cupy, check, out.poison)
    yield competitor(device, "PyTorch", torch, check, out.poison)


def _dot(device: Device, count: int) -> Iterator[Variant | Absent]:
    dot = sums.Sum(device, "float64", count, dot=True)

    def build(function: Any, library: Library) -> Launch:
        total = library.view(dot.total, "float64").reshape(())
        return partial(function, *_views(library, dot.x, dot.y), out=total)

    def cublas(library: Library) -> Launch:
        return build(importlib.import_module("cupy.cublas").dot, library)

    yield from dot.variants()
    yield competitor(device, "cuBLAS", cublas, dot.check, dot.reset)
    yield competitor(device, "PyTorch", lambda library: build(library.module.dot, library), dot.check, dot.reset)


class Saxpy:
    """y += a * x, in place. a is 2, then 1, -1, 1, -1, ...: y stays exact, and never returns to its start."""

    def __init__(self, device: Device, count: int) -> None:
        self.x = Array(device, "float32", count, bits=22).fill(0, 1)
        self.y = Array(device, "float32", count, self.x.bits)
        self._checks = {added: _checker("saxpy", self.y, (1, added)) for added in (2, 3)}
        self._added = 0
        self._step_back = self.stepper(partial(bind, "triad", SHAPES[0], self.y, self.y, self.x))

    def reset(self) -> None:
        self.y.fill()
        self._added = 0

    def check(self) -> str:
        """The answer is the checksum of y + 2x, wherever the launches stopped."""
        if self._added == 3:
            self._checks[3]()
            self._step_back()
        return self._checks[2]()

    def stepper(self, bind_scalar: Callable[[int], Launch]) -> Launch:
        steps = {added: (a, bind_scalar(a)) for added, a in ((0, 2), (2, 1), (3, -1))}

        def launch() -> None:
            a, step = steps[self._added]
            step()
            self._added += a

        return launch

    def variant(self, name: str, shape: Shape = SHAPES[0]) -> Variant:
        launch = self.stepper(partial(bind, "triad", shape, self.y, self.y, self.x))
        return Variant(name, launch, self.check, self.reset)


def _saxpy(device: Device, count: int) -> Iterator[Variant | Absent]:
    saxpy = Saxpy(device, count)

    def cupy(library: Library) -> Launch:
        x, y = _views(library, saxpy.x, saxpy.y)
        kernel = _cupy_kernel(library, OPERATIONS["triad"].formula)
        return saxpy.stepper(lambda a: partial(kernel, y, x, np.float32(a), y))

    def torch(library: Library) -> Launch:
        x, y = _views(library, saxpy.x, saxpy.y)
        return saxpy.stepper(lambda a: partial(y.add_, x, alpha=a))

    for shape in offered(device, SHAPES):
        yield saxpy.variant(str(shape), shape)
    yield competitor(device, "CuPy", cupy, saxpy.check, saxpy.reset)
    yield competitor(device, "PyTorch", torch, saxpy.check, saxpy.reset)
