"""A callable as a variant of the timing loop: every call gets new values, at a new address."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from gpubench.errors import GpubenchError
from gpubench.harness.check.bands import POISON
from gpubench.harness.faults import DeviceError, Failure, Mismatch, OutOfMemory, Skip
from gpubench.harness.ops import state, tensors
from gpubench.harness.ops.bands import Guarded, guarded_allocations
from gpubench.harness.ops.calibration import Calibration
from gpubench.harness.ops.declare import Function
from gpubench.harness.ops.reference import GIVEN, Arguments, Kind, invoke, outputs_of
from gpubench.harness.pack import Launch, Variant
from gpubench.harness.record.schema import Role
from gpubench.text import one_line

SLOW_INTERPRETER_S = 3.0
WATCHED = 1 << 16  # elements of each output, for a change after the call has returned
REASON_CHARS = 1500

_NEEDS_A_CARD = re.compile(r"cuda|nvidia|\bgpu|active driver|InterpreterError", re.IGNORECASE)


@contextmanager
def explained(device: torch.device) -> Iterator[None]:
    """Tells what this machine lacks from what is wrong with the user's code, and names the user's own line."""
    try:
        yield
    except GpubenchError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if not re.search(r"-packages/|/harness/ops/|contextlib|^<", each.filename)]
        text = f"{type(error).__name__}: {str(error).strip()}"
        short = one_line(text)[:200]
        if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
            raise OutOfMemory(f"{OutOfMemory.OPENING}: it does not fit ({short.partition('. GPU')[0]})") from None
        if isinstance(error, ModuleNotFoundError) and error.name == "triton" and device.type == "cpu":
            raise Skip("Triton is not installed here") from None
        line = theirs[-1].line if theirs and isinstance(error, AssertionError) else ""
        if device.type == "cpu" and _NEEDS_A_CARD.search(f"{text} {line}"):
            raise Skip(f"it needs a card ({short})") from None
        if len(text) > REASON_CHARS:  # a compiler's: its first error is near the start, and its verdict at the end
            text = f"{text[: REASON_CHARS // 2]} ... {text[-REASON_CHARS // 2 :]}"
        place = f" ({os.path.relpath(theirs[-1].filename)}, line {theirs[-1].lineno})" if theirs else ""
        raise Failure(text + place) from None


@dataclass
class _Call:
    kind: Kind
    originals: Arguments  # which the callable never sees
    guarded: Guarded
    launch: Callable[[], Any]
    result: Any = None


class Caller:
    """The calls of one case. It keeps only the latest, so that memory does not grow with the variants."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration, self._reference = calibration, calibration.reference
        self._device = self._reference.queue.device
        self._calls: list[_Call] = []

    def variant(self, name: str, function: Function, role: Role) -> Variant:
        own = role == "own"
        return Variant(
            name,
            self._launch,
            self._check,
            lambda: self._reset(function),
            gate=(lambda: self._gate(function)) if own else None,
            after=(lambda: self._once(function, self._reference.kinds[:2][-1])) if own else None,
            graph=lambda count: self._graph(function, count),
            ordered=(lambda hold_s: self._ordered(function, hold_s)) if own else None,
            role=role,
            findings=list(self._calibration.findings) if own else [],
            detail={"tolerance": self._calibration.rtol},
        )

    def _reset(self, function: Function, kind: Kind = GIVEN, count: int = 1) -> None:
        self._calls.clear()
        with explained(self._device):
            state.set_tf32(self._reference.tf32)
            for _ in range(count):
                originals = self._reference.draw(kind)
                guarded = Guarded(originals, self._reference.writes)
                self._calls.append(_Call(kind, originals, guarded, invoke(function, guarded.arguments)))
            # The allocator hands these blocks back as the outputs.
            sizes = self._calibration.output_bytes
            [torch.full([size], POISON, dtype=torch.uint8, device=self._device) for size in sizes]

    def _launch(self) -> None:
        try:
            for call in self._calls:
                call.result = call.launch()
        except Exception:
            with explained(self._device):  # only now, as the host's clock is running
                raise

    def _check(self) -> None:
        """Every call of a graph: one that skipped its work would lower the mean of all."""
        while self._calls:
            self._check_next()

    def _check_next(self) -> None:
        call = self._calls.pop()
        with explained(self._device):
            got = outputs_of(call.result, call.guarded.arguments, self._reference.writes)
            watched = {name: tensors.sample(each, WATCHED) for name, each in got.items() if tensors.is_plain(each)}
            state.refuse_patches()
            call.guarded.check()
            originals, kind = call.originals, call.kind
            del call
            self._reference.judge(got, originals, kind)
            for name, early in watched.items():
                if not tensors.identical(early, tensors.sample(got[name], WATCHED)):
                    raise Mismatch(f"{name} changed after the call had returned: another thread does its work")

    def _once(self, function: Function, kind: Kind) -> None:
        self._reset(function, kind)
        self._launch()
        self._reference.queue.sync()
        self._check()

    def _gate(self, function: Function) -> Iterator[str]:
        yield from self._calibration.lines
        interpreter, started = _Interpreter(), perf_counter()
        with interpreter.doubting(self._reference.draw) if self._device.type == "cpu" else nullcontext():
            for kind in self._reference.kinds:
                self._once(function, kind)
                yield str(kind)
                if interpreter.ran and perf_counter() - started > SLOW_INTERPRETER_S:
                    raise Skip(f"it is right on {GIVEN} in Triton's interpreter, which is too slow for more")
            if self._within_bands(function):
                yield "no write outside what it allocates"
        if interpreter.ran:
            raise Skip("its answers are right in Triton's interpreter; only a card can time it")

    def _within_bands(self, function: Function) -> bool:
        self._reset(function)
        try:
            with guarded_allocations() as allocations:
                self._launch()
        except Exception:  # it ran without the bands, so this is no fault of its own: it may resize a tensor
            self._reference.queue.sync()
            return False
        self._reference.queue.sync()
        while allocations:
            allocations.pop().check()
        self._check()
        return True

    def _ordered(self, function: Function, hold_s: float) -> bool:
        """Work that starts early reads zeros, and work that ends late changes the output under the check."""
        self._reset(function)
        call, queue = self._calls[0], self._reference.queue
        call.guarded.clear()
        queue.sync()
        queue.hold(hold_s)
        call.guarded.refill(call.originals)
        del call
        self._launch()
        try:
            self._check()
        except Mismatch:
            return False
        finally:
            queue.sync()
        return True

    def _graph(self, function: Function, count: int) -> Launch:
        self._reset(function, count=count)
        graph = torch.cuda.CUDAGraph()
        with self._calibration.attempt("capturing a graph"):
            try:
                with torch.cuda.graph(graph):
                    self._launch()
            except Exception as error:
                # PyTorch's generator and allocator stay in the capture for good, so the case needs a new process.
                self._reference.queue.fault = "it cannot be captured in a graph"
                raise DeviceError(self._reference.queue.fault) from error
        # Work on another stream has just run instead of being captured. Its answer must not pass for the graph's.
        for call in self._calls:
            call.originals = self._reference.draw()
            call.guarded.refill(call.originals)
        replay: Launch = graph.replay
        return replay


class _Interpreter:
    """Triton's, which runs a kernel with numpy."""

    def __init__(self) -> None:
        if builder := self._builder:
            builder.grid_dim = None

    @property
    def _builder(self) -> Any:
        return getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)

    @property
    def ran(self) -> bool:
        return getattr(self._builder, "grid_dim", None) is not None

    @contextmanager
    def doubting(self, draw: Callable[[], Arguments]) -> Iterator[None]:
        try:
            yield
        except Mismatch:
            if self.ran and any(each.dtype == torch.bfloat16 for each in tensors.tensors(draw()).values()):
                raise Skip("Triton's interpreter cannot compute in bfloat16") from None
            raise
