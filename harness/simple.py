"""The shortest way to a kernel pack: one kernel, its inputs, and the output that numpy expects of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.backends.source import Defines
from gpubench.harness.pack import Case, Context, Unit, Variant, expect


def kernel_case(
    context: Context,
    file: str,
    kernel: str,
    *,
    inputs: Sequence[NDArray[Any] | np.generic],
    expected: NDArray[Any],
    name: str | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    items: int | None = None,
    threads: Sequence[int] = (256,),
    defines: Mapping[str, Defines] | None = None,
    unit: Unit | None = None,
    work: float | None = None,
) -> Case:
    """A case for `kernel(out, *inputs)`, which must overwrite `out` with `expected` on every launch.

    It is launched with at least `items` threads, by default one for each element of the output. There is a variant
    for each block size in `threads` and each named set of `defines`. Without `unit` and `work`, the figure is GB/s
    over the arrays, each counted once.
    """
    if (unit is None) != (work is None):
        raise TypeError("give `unit` and `work` together: the work of one launch, and the unit of its rate")
    array_bytes = expected.nbytes + sum(each.nbytes for each in inputs if isinstance(each, np.ndarray))

    def variants() -> Iterator[Variant]:
        device = context.device
        programs = {
            (f"{label}, {size} threads".lstrip(", "), size): device.compile(
                context.folder / file, {"THREADS": size, **macros}
            )
            for label, macros in (defines or {"": {}}).items()
            for size in threads
        }
        out = device.alloc(expected.nbytes)
        buffers = {index: device.upload(each) for index, each in enumerate(inputs) if isinstance(each, np.ndarray)}
        arguments = [buffers.get(index, each) for index, each in enumerate(inputs)]

        def reset() -> None:
            for index, buffer in buffers.items():
                buffer.write(np.asarray(inputs[index]))
            # An element that the kernel leaves unwritten must not pass: NaN, or else the opposite of the answer.
            if expected.dtype.kind in "fc":
                out.fill(0xFF)
            else:
                out.write(~expected)

        def check() -> None:
            expect(kernel, out.read(expected.dtype).reshape(expected.shape), expected, rtol=rtol, atol=atol)

        for (label, size), program in programs.items():
            blocks = -(-(items or expected.size) // size)
            yield Variant(label, program.kernel(kernel).bind(blocks, size, out, *arguments), check, reset)

    return Case(
        name or kernel,
        unit or Unit("GB/s", 1e9),
        array_bytes if work is None else work,
        variants,
        moved_bytes=array_bytes if work is None else None,
        working_set_bytes=array_bytes,
    )
