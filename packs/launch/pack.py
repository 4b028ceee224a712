"""What one kernel launch costs, when they are queued back to back."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gpubench.harness.pack import Absent, Case, Context, Device, Launch, Program, Settings, Unit, Variant, expect

LAUNCHES = 10_000


def names(settings: Settings) -> list[str]:
    return ["empty kernel"]


def cases(context: Context) -> Iterator[Case]:
    variants = partial(_variants, context.device, context.device.compile(Path(__file__).with_name("launch.cu")))
    yield Case("empty kernel", Unit("us", 1e-6), LAUNCHES, variants, detail={"batch": LAUNCHES})


def _variants(device: Device, program: Program) -> Iterator[Variant | Absent]:
    counter = device.alloc(4)
    tick = program.kernel("tick").bind(1, 1, counter)
    queued = 0

    def batch() -> None:
        for _ in range(LAUNCHES):
            tick()

    def counted(launch: Launch) -> None:
        nonlocal queued
        launch()
        queued += LAUNCHES

    def reset() -> None:
        nonlocal queued
        counter.fill(0)
        queued = 0

    def check() -> None:
        expect("the count of launches that ran", counter.read(np.uint32), [max(queued, LAUNCHES) % (1 << 32)])

    yield Variant("queue", partial(counted, batch), check, reset, detail={"on_host": True})
    if device.info.is_cuda_like:
        yield Variant("graph", partial(counted, device.graph(batch)), check, reset)
    else:
        yield Absent("graph", "graphs are CUDA's and HIP's", role="own")
