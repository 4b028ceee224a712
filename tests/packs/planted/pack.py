import itertools

import numpy as np

from gpubench.harness.pack import Case, Unit
from gpubench.packs.burn.pack import checked
from gpubench.packs.common.competitors import competitor
from gpubench.packs.gemm.pack import Product
from gpubench.packs.memtest.pack import Memory


def flip(buffer):
    word = buffer.nbytes // 12
    buffer.write(buffer.read(np.uint32, 1, word) ^ np.uint32(1), word)


class BadCell(Memory):
    def sweep(self, keep, flipped, reading):
        super().sweep(keep, flipped, reading)
        if self.rounds == 2 and keep and flipped and not reading:
            flip(self.pieces[len(self.pieces) // 2][1])


def bad_product(device):
    on_card, launches = device.info.backend == "cuda", itertools.count()
    product = Product(device, *(("bf16", 8192) if on_card else ("f32", 128)))
    right = (
        competitor(device, "cuBLAS", product.cublas, product.check, product.reset) if on_card else product.variant("")
    )

    def multiply():
        right.launch()
        if next(launches) == 3:
            flip(product.c)

    return [checked(product, "planted", multiply)]


def cases(context):
    yield Case("memory", Unit("GB/s", 1e9), 1, lambda: [BadCell(context.device).variant()])
    yield Case("product", Unit("1/s"), 1, lambda: bad_product(context.device))
