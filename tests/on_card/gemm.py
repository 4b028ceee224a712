"""Every shape of the matrix-core kernels beside cuBLAS, through the pack's own check and timing.

    python -m tests.on_card.gemm [ORDER...]

A star marks the shapes that the pack offers.
"""

import itertools
import sys
from functools import partial

from gpubench.harness.backends.registry import choose
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Case, Unit
from gpubench.packs.common.competitors import competitor
from gpubench.packs.gemm import matrix
from gpubench.packs.gemm.matrix import Hopper, Sync
from gpubench.packs.gemm.pack import Product

F64 = [Sync(128, 128, 4, 4), Sync(128, 128, 5, 8), Sync(128, 64, 4, 4), Sync(64, 128, 4, 8), Sync(64, 64, 3, 4)]
SYNC = [Sync(128, 256, 4, 16), Sync(256, 128, 3, 16), Sync(256, 128, 4, 16), Sync(128, 256, 3, 16, band=16)]
HOPPER = [
    Hopper(256, 4, 1),
    Hopper(256, 3, 2, slabs=4),
    Hopper(256, 4, 2, band=4),
    Hopper(256, 4, 2, band=16),
    Hopper(128, 6, 2),
]
PACE = Pace(0.2, 5)


def variants(device, name, order):
    product = Product(device, name, order)
    offered = matrix.shapes(device, name, order, product.pitch)
    others = F64 if name == "f64" else SYNC + HOPPER if name == "bf16" else []
    others = [each for each in others if device.info.arch == "sm_90" and product.pitch % 256 == 0]
    shapes = {("* " if each in offered else "  ") + repr(each): each for each in offered + others}
    for shape in shapes.values():
        shape.program(device, name)
    for title, shape in shapes.items():
        variant = product.on_matrix_cores(shape)
        variant.name = title
        yield variant
    yield competitor(device, "cuBLAS", product.cublas, product.check, product.reset)


def main(device, orders):
    print(device.info.name, device.info.toolkit)
    for order, name in itertools.product(orders, matrix.BYTES):
        case = Case(name, Unit("TFLOP/s", 1e12), 2 * order**3, partial(variants, device, name, order))
        trial = Trial(case, Bench(device))
        trial.gate()
        rows = list(trial.measure(PACE))
        peer = next(row.value for row in rows if row.role == "competitor")
        for row in rows:
            share = f"{row.value / peer:5.0%}" if row.value and peer else ""
            figure = f"{row.value:7.1f} {share}" if row.value else row.reason[:100]
            print(f"{order:5} {name:4} {row.variant:62} {figure}", flush=True)


if __name__ == "__main__":
    main(choose().first.device, list(map(int, sys.argv[1:])) or [4096, 8192, 1024, 5000])
