"""One case's reference: it makes inputs, gives the right answer, and judges another. See docs/ops.md."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpubench.harness.faults import Mismatch
from gpubench.harness.ops import state, tensors, ties
from gpubench.harness.ops.declare import Function, Op
from gpubench.harness.ops.queue import HostQueue

MULTIPLE = 8  # of the reference's own error
# Any order of summation stays under these, and a run of f32 in TF32 does not.
FLOORS = {torch.float64: 1e-10, torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}

Arguments = dict[int | str, Any]  # by position, then by name
Outputs = dict[str, Any]  # by place


@dataclass(frozen=True)
class Kind:
    """How the op's own inputs are changed."""

    signed: bool = False
    scale: float = 1.0

    def __str__(self) -> str:
        changes = ["signed"] * self.signed + [f"scaled by {self.scale:g}"] * (self.scale != 1)
        return f"inputs {' and '.join(changes) or 'as made'}"


GIVEN = Kind()


@dataclass
class Limit:
    """Of one output, on one kind of inputs."""

    typical: float = 0.0  # the largest of several draws, since a lone sum may fall near zero
    error: float = 0.0  # the reference's own, as a share of |its answer| + typical


def invoke(function: Function, arguments: Arguments) -> Callable[[], Any]:
    """The call, with nothing left to do but make it."""
    by_name = {key: value for key, value in arguments.items() if isinstance(key, str)}
    torch.set_grad_enabled(any(each.requires_grad for each in tensors.tensors(arguments).values()))
    return partial(function, *(value for key, value in arguments.items() if isinstance(key, int)), **by_name)


def outputs_of(result: Any, arguments: Arguments, writes: Collection[int | str]) -> Outputs:
    trees = {"the output": result} | {f"argument {key}": arguments[key] for key in writes}
    found = (pair for name, tree in trees.items() for pair in tensors.leaves(tree, name))
    return {
        name: torch.tensor(each, dtype=torch.float64) if type(each) is float else each
        for name, each in found
        if each is not None
    }


class Reference:
    def __init__(self, op: Op, values: dict[str, Any], queue: HostQueue, seed: int, tf32: tuple[bool, bool]) -> None:
        self.op, self.queue, self.tf32 = op, queue, tf32
        self.writes: list[int | str] = []
        self.kinds = [GIVEN]  # of inputs, that it takes
        self.refresh = False  # the op makes the same values every time, so each draw is scaled a little
        self.masked: set[str] = set()
        self.limits: dict[tuple[Kind, str], Limit] = {}
        self._values, self._random = values, random.Random(seed)

    def draw(self, kind: Kind = GIVEN) -> Arguments:
        device, seed = self.queue.device, self._random.getrandbits(63)
        # Each time, since a candidate may have set a seed of its own.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        with device:
            made = self.op.make(**self._values)
        positional = made if isinstance(made, tuple | list) else [made]
        arguments: Arguments = dict(made) if isinstance(made, dict) else dict(enumerate(positional))
        scale = kind.scale * (self._random.uniform(0.5, 1) if self.refresh else 1)
        if kind.signed or scale != 1:
            arguments = tensors.rescaled(arguments, lambda each: tensors.signs(each, scale) if kind.signed else scale)
        return arguments

    def answer(self, arguments: Arguments, dtype: torch.dtype | None = None, tf32: bool = True) -> Outputs:
        """`arguments` stay as they are. With `dtype`, in that precision."""
        function, arguments = self.op.reference, tensors.cloned(arguments) if self.writes else arguments
        if dtype:
            function, arguments = tensors.cast((function, arguments), dtype)
        state.set_tf32(self.tf32 if tf32 else (False, False))
        outputs = outputs_of(invoke(function, arguments)(), arguments, self.writes)
        self.queue.sync()
        return outputs

    def overflowed(self, outputs: Outputs) -> bool:
        """Whether an output has infinities or NaNs, unless it has them on the op's own inputs too, as a mask does."""
        plain = (each for name, each in outputs.items() if isinstance(each, Tensor) and name not in self.masked)
        return not all(map(tensors.finite, plain))

    def measure_error(self, arguments: Arguments, wanted: Outputs, kind: Kind) -> bool:
        """Against f64; where that fails or does not fit, against a run without TF32. Says whether f64 ran."""
        try:
            truth, exact = self.answer(arguments, torch.float64), True
        except Exception:
            truth, exact = {}, False
        self.queue.sync()
        truth = truth or self.answer(arguments, tf32=False)
        for name, each in wanted.items():
            if is_inexact(each) and isinstance(true := truth.get(name), Tensor) and true.shape == each.shape:
                limit = self.limits.setdefault((kind, name), Limit())
                typical = max(limit.typical, tensors.typical(tensors.sample(each)))
                limit.error = max(limit.error, tensors.excess(each, true, 1, typical, undefined=0)[0])
        return exact

    def tolerance(self, name: str, wanted: Tensor, arguments: Arguments, kind: Kind) -> tuple[float, float]:
        """rtol and atol."""
        if self.op.rtol is not None or self.op.atol is not None:
            return self.op.rtol or 0, self.op.atol or 0
        limit = self.limits.get((kind, name), Limit())
        rtol = max(floor(wanted, arguments), MULTIPLE * limit.error)
        return rtol, rtol * max(limit.typical, tensors.typical(tensors.sample(wanted)))

    def judge(self, got: Outputs, arguments: Arguments, kind: Kind) -> None:
        """Raises Mismatch. The reference runs only now, so its answer was nowhere in memory for a kernel to find."""
        wanted = self.answer(arguments)
        if kind != GIVEN and self.overflowed(wanted):
            return  # two right kernels may differ there
        if got.keys() != wanted.keys():
            raise Mismatch(f"it gave {', '.join(got) or 'nothing'}, and the reference {', '.join(wanted)}")
        for name, right in wanted.items():
            if not isinstance(right, Tensor):
                if type(got[name]) is not type(right) or got[name] != right:
                    raise Mismatch(f"{name} is {got[name]!r:.80}, expected {right!r:.80}")
            elif (form := _form(got[name])) != _form(right):
                raise Mismatch(f"{name} is {form}, expected {_form(right)}")
            elif is_inexact(right):
                self._judge_floats(name, got[name], wanted, arguments, kind)
            else:
                self._judge_integers(name, got[name], right, arguments, kind)

    def _judge_floats(self, name: str, got: Tensor, wanted: Outputs, arguments: Arguments, kind: Kind) -> None:
        right = wanted[name]
        rtol, atol = self.tolerance(name, right, arguments, kind)
        times, index = tensors.excess(got, right, rtol, atol)
        if times <= 1:
            return
        # These very inputs may be harder than those that set the tolerance. No later check inherits that.
        kept = self.limits
        self.limits = {key: Limit(each.typical, each.error) for key, each in kept.items()}
        try:
            self.measure_error(arguments, wanted, kind)
            rtol, atol = self.tolerance(name, right, arguments, kind)
        finally:
            self.limits = kept
        times, index = tensors.excess(got, right, rtol, atol)
        if times > 1:
            near = right.dtype == torch.float32 and times * rtol < 0.02 and self.queue.cold
            raise Mismatch(
                f"{_element(name, got, right, index)}, on {kind}: {times:.3g} times the tolerance (rtol {rtol:.2g}, "
                f"atol {atol:.2g})" + ("; TF32 or 16 bits inside would explain that" if near else "")
            )

    def _judge_integers(self, name: str, got: Tensor, right: Tensor, arguments: Arguments, kind: Kind) -> None:
        def nudged() -> Tensor | None:
            changed = tensors.rescaled(arguments, lambda x: 1 + (2 * torch.rand_like(x) - 1) * floor(x, {}))
            other = self.answer(changed).get(name)
            return other if isinstance(other, Tensor) else None

        inputs = [each for each in tensors.tensors(arguments).values() if each.device == got.device]
        if (wrong := ties.untied(got, right, inputs, nudged).reshape(-1)).any():
            index = int(wrong.byte().argmax())
            raise Mismatch(f"{_element(name, got, right, index)}, on {kind} ({int(wrong.sum())} differ)")


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def floor(output: Tensor, arguments: Arguments) -> float:
    """By the coarsest of the output's type and the inputs', in which an honest kernel may keep its partial results."""
    inputs = [each for each in tensors.tensors(arguments).values() if is_inexact(each) and each.element_size() > 1]
    types = [each.dtype.to_real() if each.is_complex() else each.dtype for each in (output, *inputs)]
    return max(FLOORS.get(each) or torch.finfo(each).eps for each in types)


def _form(value: Any) -> str:
    """A subclass could put its work off until it is read."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    kind = "Tensor" if type(value) is torch.nn.Parameter else type(value).__name__
    return f"a {kind} of {str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} on {value.device}"


def _element(name: str, got: Tensor, right: Tensor, index: int) -> str:
    ours, theirs = (tensors.numbers(each)[index].item() for each in (right, got))
    return f"element {index} of {name} is {theirs:.7g}, expected {ours:.7g}"
