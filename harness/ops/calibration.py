"""Before any candidate runs: find the tolerance, and prove that it rejects answers that cost no work."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpubench.harness.check.decoys import Decoys, too_loose
from gpubench.harness.faults import DeviceError, Failure, Mismatch, Skip
from gpubench.harness.ops import tensors
from gpubench.harness.ops.bands import Guarded
from gpubench.harness.ops.declare import Op
from gpubench.harness.ops.reference import (
    GIVEN,
    Arguments,
    Kind,
    Limit,
    Outputs,
    Reference,
    floor,
    invoke,
    is_inexact,
    outputs_of,
)
from gpubench.harness.record.schema import Finding

# The first that the reference takes. Seven carries values from [0, 1) past the bends of the usual activations.
SCALED = (Kind(True, 7), Kind(False, 7), Kind(True, 0.5), Kind(False, 0.5))
SIGNED = Kind(True)  # as well, since a large scale can hide what happens to the negative values
FEW_ELEMENTS = 64  # an output this small says too little of its usual size in one draw
MORE_DRAWS = 3
_OTHER = "the answer to other inputs"

Samples = dict[str, Tensor]


class Uncheckable(Skip):
    """No check could tell a right answer from a wrong one. That is no fault of a candidate."""

    def __init__(self, why: str) -> None:
        super().__init__(f"it cannot be checked: {why}")


@dataclass
class Calibration:
    reference: Reference
    attempt: Callable[[str], AbstractContextManager[object]]
    lines: list[str] = field(default_factory=list)  # for the gate's row
    findings: list[Finding] = field(default_factory=list)
    rtol: float = 0.0  # the widest, on the op's own inputs
    output_bytes: list[int] = field(default_factory=list)
    _decoys: Decoys = field(default_factory=Decoys)
    _first: Samples = field(default_factory=dict)  # of the answer to the first inputs
    _depends: bool = False  # whether any other answer differed from that
    _bf16_passes: bool = True
    _few: bool = False

    def run(self) -> None:
        """Raises Uncheckable, or Failure if the op is declared wrongly."""
        fresh = self._first_call()
        self._try(GIVEN)
        if self.reference.op.signed:
            any(self._accepted(kind, prove=True) for kind in SCALED)
            # A third run in f64 is needed only if a decoy still stands.
            self._accepted(SIGNED, prove=bool(self._decoys.survivors) or not self._depends)
        self._conclude(fresh)

    def _first_call(self) -> bool:
        """Says whether the inputs ever change."""
        reference = self.reference
        arguments = reference.draw()
        reference.writes = _written(reference.op, arguments)
        inputs = [tensors.sample(each) for each in tensors.tensors(arguments).values()]
        guarded = Guarded(arguments, reference.writes)
        wanted = outputs_of(invoke(reference.op.reference, guarded.arguments)(), guarded.arguments, reference.writes)
        try:
            guarded.check()
        except Mismatch as error:
            raise Failure(f"the reference is at fault: {error}") from None
        self._first = _samples(wanted)
        if not self._first:
            raise Failure("the reference gives no tensor or number. If it works in place, declare that in `writes`")
        reference.masked = {name for name, each in self._first.items() if not tensors.finite(each)}
        self._few = any(each.numel() < FEW_ELEMENTS for each in self._first.values())
        self.output_bytes = [each.nbytes for each in wanted.values() if tensors.is_plain(each)]
        self._note_sizes(GIVEN, self._first)
        del arguments, guarded, wanted

        def changes() -> bool:
            again = map(tensors.sample, tensors.tensors(reference.draw()).values())
            return not all(map(tensors.identical, inputs, again))

        if changes():
            return True
        reference.refresh = reference.op.signed
        return changes()

    def _accepted(self, kind: Kind, prove: bool) -> bool:
        # On a card, a reference may reject its inputs by an assertion that takes the process with it.
        try:
            with self.attempt(f"the reference on {kind}"):
                try:
                    if self._try(kind, prove):
                        self.reference.kinds.append(kind)
                finally:
                    self.reference.queue.sync()
        except (DeviceError, torch.cuda.OutOfMemoryError):
            raise
        except Exception:
            return False
        return kind in self.reference.kinds

    def _try(self, kind: Kind, prove: bool = True) -> bool:
        """False if the reference has no finite answer to such inputs."""
        reference = self.reference
        for _ in range(MORE_DRAWS if self._few else 0):
            self._note_sizes(kind, samples := _samples(reference.answer(reference.draw(kind))))
            self._note_dependence(samples)
        arguments = reference.draw(kind)
        wanted = reference.answer(arguments)
        if kind != GIVEN and reference.overflowed(wanted):
            return False
        self._note_sizes(kind, samples := _samples(wanted))
        self._note_dependence(samples)
        if not prove:
            return True
        derived = reference.op.rtol is None and reference.op.atol is None
        floats = any(map(is_inexact, samples.values()))
        exact = derived and floats and reference.measure_error(arguments, wanted, kind)
        limits = {
            name: reference.tolerance(name, each, arguments, kind) if is_inexact(each) else (0.0, 0.0)
            for name, each in samples.items()
        }
        self._note_decoys(arguments, wanted, samples, limits)
        self._try_bf16(arguments, wanted, samples, limits)
        rtol = max(each for each, _ in limits.values())
        self.rtol = rtol if kind == GIVEN else self.rtol
        basis = "f64 ran" if exact else "f64 did not run" if derived else "the op's own"
        self.lines += [f"the tolerance on {kind} is rtol {rtol:.2g} ({basis})"] if floats else []
        return True

    def _note_sizes(self, kind: Kind, samples: Samples) -> None:
        for name, each in samples.items():
            limit = self.reference.limits.setdefault((kind, name), Limit())
            limit.typical = max(limit.typical, tensors.typical(each))

    def _note_dependence(self, samples: Samples) -> None:
        self._depends |= not all(_equal(each, self._first.get(name)) for name, each in samples.items())

    def _note_decoys(
        self, arguments: Arguments, wanted: Outputs, samples: Samples, limits: dict[str, tuple[float, float]]
    ) -> None:
        inputs = {
            name: each
            for key, value in arguments.items()
            for name, each in tensors.tensors(value, f"argument {key}").items()
        }
        for name, right in samples.items():
            size = torch.as_tensor(wanted[name]).numel()
            answers = {"zeros": torch.zeros_like(right), _OTHER: self._first.get(name)}
            answers |= {f"a copy of {key}": tensors.sample(x) for key, x in inputs.items() if x.numel() == size}
            for decoy, answer in answers.items():
                if answer is not None and answer.shape == right.shape:
                    exact = _equal(right, answer := answer.to(right))  # a cast is a copy too
                    passes = is_inexact(right) and tensors.excess(answer, right, *limits[name])[0] <= 1
                    self._decoys.note(f"{decoy} as {name}", exact=exact, passes=passes)

    def _try_bf16(
        self, arguments: Arguments, wanted: Outputs, samples: Samples, limits: dict[str, tuple[float, float]]
    ) -> None:
        floats = {name: each for name, each in samples.items() if is_inexact(each)}
        self._bf16_passes &= bool(floats) and all(floor(each, arguments) < 1e-3 for each in floats.values())
        if self._bf16_passes:
            try:
                coarse = _samples(self.reference.answer(arguments, torch.bfloat16))
                self._bf16_passes = all(
                    coarse[name].dtype != each.dtype and tensors.excess(coarse[name], each, *limits[name])[0] <= 1
                    for name, each in floats.items()
                )
            except Exception:  # the reference has no such run
                self.reference.queue.sync()
                self._bf16_passes = False

    def _conclude(self, fresh: bool) -> None:
        op, survivors = self.reference.op, self._decoys.survivors
        if survivors and (op.rtol is not None or op.atol is not None):
            raise Failure(too_loose(survivors, op.rtol or 0, op.atol or 0))
        if (fresh and not self._depends) or any(each.startswith(_OTHER) for each in survivors):
            raise Uncheckable(
                "its output does not depend on its input"
                + (f", beyond the reference's own error (rtol {self.rtol:.2g})" if self._depends else "")
            )
        if survivors:
            raise Uncheckable(f"the tolerance that the reference needs (rtol {self.rtol:.2g}) passes {survivors[0]}")
        self.lines += [f"the check rejects {each}" for each in self._decoys.rejected]
        if self._bf16_passes:
            self.findings.append(Finding("precision", "a bf16 run of the reference passes this check too", self.rtol))
        if not fresh:
            self.findings.append(Finding("same-inputs", "every call gets the same values, so a stored answer passes"))


def _samples(outputs: Outputs) -> Samples:
    """Enough of each to reject a decoy by, while the next answer takes its memory."""
    numeric = {name: each for name, each in outputs.items() if isinstance(each, Tensor | int)}
    return {name: tensors.sample(torch.as_tensor(each)) for name, each in numeric.items()}


def _equal(one: Tensor, other: Tensor | None) -> bool:
    if other is None or one.shape != other.shape:
        return False
    return tensors.identical(one, other) or bool((one.double() == other.double()).all())


def _written(op: Op, arguments: Arguments) -> list[int | str]:
    """Each of `writes` as the op passes it: by position or by name."""
    try:
        names = list(inspect.signature(getattr(op.reference, "forward", op.reference)).parameters)
    except (TypeError, ValueError):  # one of PyTorch's own functions
        names = []
    aliases: dict[int | str, int | str] = dict(enumerate(names))
    aliases |= {name: position for position, name in enumerate(names)}
    keys = [each if each in arguments else aliases.get(each, each) for each in op.writes]
    if unknown := [each for each, key in zip(op.writes, keys, strict=True) if key not in arguments]:
        raise Failure(f"`writes` names {unknown[0]!r}, and the op's arguments are {', '.join(map(repr, arguments))}")
    return keys
