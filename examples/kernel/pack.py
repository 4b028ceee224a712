from collections.abc import Iterator

import numpy as np

from gpubench.harness.pack import Case, Context
from gpubench.harness.simple import kernel_case


def cases(context: Context) -> Iterator[Case]:
    n = 100_003 if context.quick else 1 << 25  # on a card, well past its L2 cache
    a = np.float32(2.5)
    x, y = np.random.default_rng(1).random((2, n), np.float32)
    yield kernel_case(
        context,
        "kernel.cu",
        "saxpy",
        inputs=[a, x, y, np.uint64(n)],  # the kernel's arguments after `out`
        expected=a * x + y,
        rtol=1e-6,
        threads=[128, 256],
    )
