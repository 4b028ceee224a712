"""Vulkan beside the first back end on the kernels of `cross-backend`, with other barriers, batches and shapes.

    python -m tests.on_card.vulkan

Without a card it runs small, on lavapipe beside PoCL. A star marks what the pack runs.
"""

import time
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from unittest.mock import patch

from gpubench.harness.backends import vulkan_device
from gpubench.harness.backends.registry import choose
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Case, Context, Unit
from gpubench.harness.spec.request import find_pack
from gpubench.packs.common import sums
from gpubench.packs.gemm import pack as gemm
from gpubench.packs.stream import pack as stream

TARGET = 0.9
EXAMPLE = Path(__file__).parents[2] / "examples" / "kernel"
PACE = Pace(0.1, 5)


def measure(device, case):
    trial = Trial(case, Bench(device))
    trial.gate()
    return next(iter(trial.measure(PACE)))


def one(make, work, unit):
    return lambda device: Case("", unit, work, lambda: [make(device)])


def saxpy(count, shape=stream.SHAPES[0]):
    return one(lambda device: stream.Saxpy(device, count).variant("", shape), 12 * count, Unit("GB/s", 1e9))


def reduce(count, shape=sums.SHAPES[0]):
    return one(lambda device: sums.Sum(device, "float32", count).variant("", shape), 4 * count, Unit("GB/s", 1e9))


def product(order):
    return one(lambda device: gemm.Product(device, "f32", order).variant(""), 2 * order**3, Unit("TFLOP/s", 1e12))


def of_pack(name, device):
    pack = find_pack(name)
    return next(iter(pack.module().cases(Context(device, pack.folder, "standard" if on_gpu(device) else "quick"))))


def on_gpu(device):
    return device.info.kind == "gpu"


@contextmanager
def barrier(device, record):
    device.remote.ask("__setattr__", "barrier", record)
    try:
        yield
    finally:
        device.remote.ask("__delattr__", "barrier")


def line(title, peer, ours, case, setting=None, target=None):
    try:
        theirs = measure(peer, case(peer))
        with setting or ExitStack():
            row = measure(ours, case(ours))
        if not (row.value and theirs.value):
            raise RuntimeError(row.reason or theirs.reason)
    except Exception as error:
        print(f"{title:40}{type(error).__name__}: {str(error)[:300]}")
        return
    share = row.value / theirs.value if row.better == "higher" else theirs.value / row.value
    verdict = "" if target is None else "met" if share >= target else "MISSED"
    kinds = " ".join(each.kind for each in row.findings)
    print(f"{title:40}{row.value:10.4g}{theirs.value:10.4g} {row.unit:8}{share:6.0%} {verdict} {kinds}")


def main():
    choice, started = choose(), time.perf_counter()
    lanes = [lane for lane in choice.on("devices") if lane.info.backend == "vulkan"]
    if not lanes:
        raise SystemExit(choice.lacking("devices")["vulkan"])
    found = time.perf_counter()
    peer, ours = choice.first.device, lanes[0].device
    ours.alloc(16)
    print(ours.info, f"\nthe first lane's own card: {lanes[0] in choice.lanes}")
    print(f"found in {found - started:.2f} s, opened in {time.perf_counter() - found:.2f} s")
    print(f"{'':40}{'vulkan':>10}{peer.info.backend:>10}")

    count, order = (1 << 25, 1024) if on_gpu(peer) else (1 << 20, 256)
    show = partial(line, peer=peer, ours=ours)
    show("* saxpy", case=saxpy(count), target=TARGET)
    show("* reduce", case=reduce(count), target=TARGET)
    show("* gemm", case=product(order))
    show("  the example pack", case=partial(of_pack, str(EXAMPLE)))
    show("  an empty kernel", case=partial(of_pack, "launch"))
    for name, case, shapes in (("saxpy", saxpy, stream.SHAPES), ("reduce", reduce, sums.SHAPES)):
        show(f"  {name}, 8 times the length", case=case(8 * count))
        show(f"  {name}, slangpy's barrier", case=case(count), setting=barrier(ours, methodcaller("global_barrier")))
        show(f"  {name}, 512 to a batch", case=case(count), setting=patch.object(vulkan_device, "BATCH", 512))
        for shape in shapes[1:]:
            show(f"  {name}, {' x '.join(map(str, shape))}", case=case(count, shape))
    # What the barriers cost. It is no valid way to run: a wrong answer here means nothing.
    show("  reduce, no barriers", case=reduce(count), setting=barrier(ours, attrgetter("queue")))


if __name__ == "__main__":
    main()
