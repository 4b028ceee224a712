"""Sustained matrix products: on the matrix cores through cuBLAS, and on the plain units with our own kernel.

The same inputs give the same bits each time, so a product that differs from the first is the card's fault.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gpubench.harness.pack import Absent, Case, Context, Device, Launch, Mismatch, Settings, Unit, Variant
from gpubench.packs.common.arrays import THREADS, blocks_for
from gpubench.packs.common.competitors import competitor
from gpubench.packs.gemm.pack import Product

SOURCE = Path(__file__).with_name("sums.cu")
ORDERS = {"f32": 4096, "bf16": 8192}
ON_CPU = 256


def names(settings: Settings) -> list[str]:
    return list(ORDERS)


def cases(context: Context) -> Iterator[Case]:
    for name, on_gpu in ORDERS.items():
        order = on_gpu if context.device.info.kind == "gpu" else ON_CPU
        variants = partial(_variants, context.device, name, order)
        yield Case(name, Unit("TFLOP/s", 1e12), 2 * order**3, variants, detail={"precision": name, "order": order})


def _variants(device: Device, name: str, order: int) -> list[Variant | Absent]:
    # CuPy's binding of rocBLAS has no bf16, so HIP would gain nothing here.
    if name == "bf16" and device.info.backend != "cuda":
        return [Absent("cuBLAS", "only on CUDA can a library's every product be checked on the card", role="own")]
    product = Product(device, name, order)
    if name == "f32":
        return [checked(product, "portable", product.variant("").launch)]
    library = competitor(device, "cuBLAS", product.cublas, product.check, product.reset)
    if isinstance(library, Absent):
        return [Absent(library.name, library.reason, role="own")]
    variant = checked(product, library.name, library.launch)
    variant.detail |= library.detail
    return [variant]


def checked(product: Product, name: str, multiply: Launch) -> Variant:
    device, count = product.device, product.c.nbytes // 16
    blocks = blocks_for(count, 16 * THREADS)
    sums, counts = device.alloc(4 * blocks * THREADS), device.upload(np.zeros(2, np.uint32))
    kernel = device.compile(SOURCE).kernel("compare")
    store, compare = (
        kernel.bind(blocks, THREADS, product.c, np.uint32(count), sums, np.uint32(first), counts) for first in (1, 0)
    )

    def gate() -> Iterator[str]:
        product.reset()
        multiply()
        product.check()
        store()
        product.c.write(product.c.read(np.uint8, 1, 16 * count - 1) ^ np.uint8(1), 16 * count - 1)
        compare()
        if (differing := counts.read(np.uint32)[0]) != 1:
            raise Mismatch(f"one flipped bit in a product changed {differing} checksums")
        counts.fill(0)
        yield "the first product is right, and one flipped bit in it is found"

    def keep() -> None:
        differing, products = map(int, counts.read(np.uint32))
        variant.detail |= {"products": products, "note": f"{products} products checked"}
        if differing:
            raise Mismatch(f"{differing} checksum(s) in {products} products differ from those of the first product")

    def check() -> None:
        keep()
        product.check()

    variant = Variant(name, lambda: (multiply(), compare()), check, product.reset, gate, keep)
    return variant
