"""The shortest way to a kernel pack: one kernel, its inputs, and the output that numpy expects of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.backends.source import Defines
from gpubench.harness.check import bands
from gpubench.harness.check.decoys import Decoys, too_loose
from gpubench.harness.measure.queue import DeviceQueue
from gpubench.harness.pack import (
    Buffer,
    Case,
    Context,
    Device,
    Failure,
    Kernel,
    Launch,
    Mismatch,
    Unit,
    Variant,
    expect,
)

Input = NDArray[Any] | np.generic


def kernel_case(
    context: Context,
    file: str,
    kernel: str,
    *,
    inputs: Sequence[Input],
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
        programs = {
            (f"{label}, {size} threads".lstrip(", "), size): context.device.compile(
                context.folder / file, {"THREADS": size, **macros}
            )
            for label, macros in (defines or {"": {}}).items()
            for size in threads
        }
        rejected = _try_decoys(inputs, expected, rtol, atol)
        arguments = _Arguments(context.device, inputs, expected)

        def check() -> None:
            expect(kernel, arguments.output(), expected, rtol=rtol, atol=atol)

        for (label, size), program in programs.items():
            calls = _Launches(arguments, program.kernel(kernel), -(-(items or expected.size) // size), size)
            yield Variant(label, calls.launch, check, calls.reset, gate=lambda: rejected, graph=calls.graph)

    return Case(
        name or kernel,
        unit or Unit("GB/s", 1e9),
        array_bytes if work is None else work,
        variants,
        moved_bytes=array_bytes if work is None else None,
        working_set_bytes=array_bytes,
        queue=partial(DeviceQueue, context.device),
    )


def _try_decoys(inputs: Sequence[Input], expected: NDArray[Any], rtol: float, atol: float) -> list[str]:
    answers = {"zeros": np.zeros_like(expected)}
    for index, each in enumerate(inputs):
        if isinstance(each, np.ndarray) and each.size == expected.size and each.dtype.kind in "biufc":
            answers[f"a copy of inputs[{index}]"] = each.reshape(expected.shape)
    decoys = Decoys()
    for name, answer in answers.items():
        try:
            expect(name, answer, expected, rtol=rtol, atol=atol)
        except Mismatch:
            decoys.note(name, exact=False, passes=False)
        else:
            decoys.note(name, exact=np.array_equal(answer, expected), passes=True)
    if decoys.survivors:
        raise Failure(too_loose(decoys.survivors, rtol, atol))
    return [f"the check rejects {name}" for name in decoys.rejected]


@dataclass(frozen=True)
class _Array:
    original: Buffer  # which no kernel sees
    bands: bands.Bands


class _Arguments:
    """A case's arrays. Every call gets them written anew, at another address and between guard bands."""

    def __init__(self, device: Device, inputs: Sequence[Input], expected: NDArray[Any]) -> None:
        self.device, self._expected = device, expected
        # An element that the kernel leaves unwritten must not pass: NaN, or else the opposite of the answer.
        poison = np.full(expected.nbytes, bands.POISON, np.uint8) if expected.dtype.kind in "fc" else ~expected
        self._arguments: list[_Array | np.generic] = [
            _Array(device.upload(poison), bands.Bands("the output", bands.SENTINEL)),
            *(
                _Array(device.upload(each), bands.Bands(f"inputs[{index}]", bands.POISON))
                if isinstance(each, np.ndarray)
                else each
                for index, each in enumerate(inputs)
            ),
        ]
        self._arrays = [each for each in self._arguments if isinstance(each, _Array)]
        self._sets: list[list[Buffer]] = []
        self._start = 0

    def renew(self, count: int) -> list[list[Buffer | np.generic]]:
        """The arguments of `count` calls. `output` is the first one's."""
        self._start = bands.next_start()
        while len(self._sets) < count:
            self._sets.append([self.device.alloc(each.original.nbytes + bands.SPARE_BYTES) for each in self._arrays])
        placed = [map(self._place, self._arrays, wholes) for wholes in self._sets[:count]]
        return [[next(parts) if isinstance(each, _Array) else each for each in self._arguments] for parts in placed]

    def _place(self, array: _Array, whole: Buffer) -> Buffer:
        whole.fill(array.bands.byte)
        part = whole.part(self._start, array.original.nbytes)
        part.copy_from(array.original)
        return part

    def output(self) -> NDArray[Any]:
        for array, whole in zip(self._arrays, self._sets[0], strict=True):
            end = self._start + array.original.nbytes
            array.bands.check(whole.read(np.uint8, self._start), whole.read(np.uint8, start=end))
        out = self._sets[0][0].read(np.uint8, self._expected.nbytes, self._start)
        return out.view(self._expected.dtype).reshape(self._expected.shape)


class _Launches:
    """One variant's kernel, bound to the latest arguments."""

    def __init__(self, arguments: _Arguments, kernel: Kernel, blocks: int, threads: int) -> None:
        self._arguments, self._bind = arguments, partial(kernel.bind, blocks, threads)
        self._bound: list[Launch] = []

    def reset(self, count: int = 1) -> None:
        self._bound = [self._bind(*each) for each in self._arguments.renew(count)]

    def launch(self) -> None:
        for launch in self._bound:
            launch()

    def graph(self, count: int) -> Launch:
        self.reset(count)
        return self._arguments.device.graph(self.launch)
