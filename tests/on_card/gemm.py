"""Each matrix-core kernel beside cuBLAS, in TFLOP/s, after the pack's own check.

    python -m tests.on_card.gemm [ORDER...]

Each runs alone until the power limit has set its clock. Taken in short turns, a kernel inherits the clock of the one
before it, which moves its rate by a tenth.
"""

import itertools
import sys

from gpubench.harness.backends.registry import choose
from gpubench.harness.measure.stopping import launches
from gpubench.packs.common.competitors import competitor
from gpubench.packs.gemm import matrix
from gpubench.packs.gemm.pack import Product

SECONDS = 0.3  # to settle, and as long again to measure


def steady_s(device, variant):
    variant.reset()
    variant.launch()
    variant.check()
    count = launches(SECONDS, device.time(variant.launch, 4).device_s / 4)
    seconds = [device.time(variant.launch, count).device_s / count for _ in range(2)]
    variant.check()
    return seconds[-1]


def main(device, orders):
    print(device.info.name, device.info.toolkit)
    for order, name in itertools.product(orders, matrix.BYTES):
        product = Product(device, name, order)
        shapes = matrix.shapes(device, name, order, product.pitch)
        for shape in shapes:
            shape.program(device, name)
        peer = competitor(device, "cuBLAS", product.cublas, product.check, product.reset)
        seconds = {each.name: steady_s(device, each) for each in (*map(product.on_matrix_cores, shapes), peer)}
        for title, each in seconds.items():
            print(f"{order:5} {name:5}{title:32}{2 * order**3 / each / 1e12:7.1f}{seconds['cuBLAS'] / each:8.1%}")


if __name__ == "__main__":
    main(choose().first.device, list(map(int, sys.argv[1:])) or [4096, 8192, 1024, 5000])
