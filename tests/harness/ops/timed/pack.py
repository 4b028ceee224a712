import numpy as np

from gpubench.harness.pack import Unit
from gpubench.harness.simple import kernel_case


def cases(context):
    for power in (10, 14, 17, 19, 21, 24):
        x, y = np.random.default_rng(1).random((2, 1 << power), np.float32)
        inputs, name = [x, y, np.uint64(len(x))], f"saxpy power={power}"
        yield kernel_case(
            context,
            "saxpy.cu",
            "saxpy",
            inputs=inputs,
            expected=2.5 * x + y,
            rtol=1e-6,
            name=name,
            unit=Unit("us", 1e-6),
            work=1,
        )
