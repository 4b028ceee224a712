"""The sum of an f32 array."""

import importlib
from collections.abc import Iterator
from functools import partial

from gpubench.harness.pack import Absent, Case, Context, Device, Launch, Settings, Variant
from gpubench.packs.common.competitors import Library, competitor
from gpubench.packs.common.sizes import ELEMENTS, memory_case
from gpubench.packs.common.sums import Sum, start_compiling

LIBRARIES = ("cupy", "torch")

validate = ELEMENTS.validate


def names(settings: Settings) -> list[str]:
    return ["sum f32"]


def cases(context: Context) -> Iterator[Case]:
    start_compiling(context.device, "float32")
    size = ELEMENTS.fit(context, 1 << 26, 1 << 24, 1, lambda count: 4 * count)
    yield memory_case("sum f32", size, 4, partial(_variants, context.device, size.count))


def _variants(device: Device, count: int) -> Iterator[Variant | Absent]:
    job = Sum(device, "float32", count)

    def cub(library: Library) -> Launch:
        module = importlib.import_module("cupy.cuda.cub")
        x, total = library.view(job.x.buffer, "float32", count), library.view(job.total, "float32")

        def launch() -> None:
            result = module.device_reduce(x, module.CUPY_CUB_SUM, (0,), ())
            # Given `out`, CuPy adds a copying kernel to every launch, which is not CUB's cost.
            library.before_check = partial(library.module.copyto, total, result)

        return launch

    def torch(library: Library) -> Launch:
        x, total = library.view(job.x.buffer, "float32", count), library.view(job.total, "float32")
        return partial(library.module.sum, x, 0, keepdim=True, out=total)

    yield from job.variants()
    yield competitor(device, "CUB", cub, job.check, job.reset)
    yield competitor(device, "PyTorch", torch, job.check, job.reset)
