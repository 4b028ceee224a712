"""The cases of a file of ops, or of KernelBench problems."""

import gc
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from gpubench.errors import GpubenchError
from gpubench.harness.faults import OutOfMemory, Skip
from gpubench.harness.ops import loading, state, tensors
from gpubench.harness.ops.calibration import Calibration, Uncheckable
from gpubench.harness.ops.declare import Function, Op, Work
from gpubench.harness.ops.queue import queue_for
from gpubench.harness.ops.reference import Reference
from gpubench.harness.ops.variants import Caller, explained
from gpubench.harness.pack import Absent, Case, Context, Unit, Variant
from gpubench.harness.spec.ops import Options, Problem, Sources

HOST_COPIES = 8  # of its inputs, that a case needs at most: the host has no allocator that refuses in time

_DEFAULT_TF32 = state.tf32()


class Session:
    def __init__(self, context: Context, sources: Sources, root: Path) -> None:
        self._context, self._sources, self._options = context, sources, Options.of(context.settings)
        self._queue = queue_for(context.device)
        self._device, self._tf32 = self._queue.device, _DEFAULT_TF32
        if self._device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
        os.chdir(sources.folder)
        sys.path[:0] = [str(each) for each in (root, root / "src") if each.is_dir() and str(each) not in sys.path]
        state.stop_dropout()
        # The stage collects garbage after each case, and would walk all of PyTorch's objects every time.
        gc.freeze()

    def cases(self) -> Iterator[Case]:
        for problem in self._sources.problems:
            yield self._case(problem.name, partial(self._problem_variants, problem))
        if self._sources.problems:
            return
        with explained(self._device):
            ops = loading.ops_in(self._sources.path)
        self._tf32 = state.tf32()  # as the file leaves it
        for op in ops:
            for name, values in op.combinations():
                case = self._case(name, partial(self._variants, op, name, values))
                with explained(self._device):
                    moved, flops = _work(op.bytes, values), _work(op.flops, values)
                declared = (Unit("TFLOP/s", 1e12), flops) if flops else (Unit("GB/s", 1e9), moved) if moved else None
                yield replace(case, moved_bytes=moved, declared=declared)

    def _case(self, name: str, variants: Callable[[], Iterator[Variant | Absent]]) -> Case:
        detail = {"version": f"PyTorch {torch.__version__}", "seed": self._options.seed}
        on_card = self._device.type == "cuda"
        detail["tf32"] = state.describe_tf32(self._tf32 if on_card else (False, False))
        if not on_card and self._context.device.info.kind == "gpu":
            detail["device"] = "the CPU"
        return Case(name, Unit("us", 1e-6), 1, variants, detail=detail, queue=lambda: self._queue)

    def _problem_variants(self, problem: Problem) -> Iterator[Variant | Absent]:
        if self._sources.candidate and not problem.candidate:
            yield Absent(loading.CANDIDATE, "no candidate has this problem's name or number", "own")
            return
        self._forget()
        with explained(self._device):
            op, fault = loading.problem_op(problem, self._queue, self._options.seed, self._context.attempt)
        yield from self._variants(op, problem.name, {}, fault)

    def _variants(
        self, op: Op, name: str, values: dict[str, Any], fault: GpubenchError | None = None
    ) -> Iterator[Variant | Absent]:
        self._forget()
        seed = self._options.seed ^ zlib.crc32(name.encode())
        calibration = Calibration(Reference(op, values, self._queue, seed, self._tf32), self._context.attempt)
        try:
            with explained(self._device):
                for each in (op.reference, *op.candidates.values()):
                    if isinstance(each, torch.nn.Module):
                        state.without_dropout(each.to(self._device))
                self._refuse_what_would_swap(op, values)
                state.set_tf32(self._tf32)
                calibration.run()
        except Skip as skip:
            self._queue.sync()
            names = [*op.candidates, *([loading.CANDIDATE] if fault else [])]
            yield from (Absent(each, str(skip), "own") for each in names)
            if isinstance(skip, Uncheckable):  # the reference is right by definition
                yield replace(Caller(calibration).variant("eager", op.reference, "competitor"), check=lambda: None)
            else:
                yield Absent("eager", str(skip))
            return
        except Exception:
            self._queue.sync()
            raise
        caller = Caller(calibration)
        if fault:
            yield caller.variant(loading.CANDIDATE, partial(_raise, fault), "own")
        yield from (caller.variant(key, each, "own") for key, each in op.candidates.items())
        yield caller.variant("eager", op.reference, "competitor")
        if self._options.compile:
            yield caller.variant("torch.compile", _compiled(op.reference), "competitor")

    def _forget(self) -> None:
        """Each case is compiled for its own shapes, and finds the card's memory in one piece."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _refuse_what_would_swap(self, op: Op, values: dict[str, Any]) -> None:
        needed = 0
        if self._device.type == "cpu":
            with suppress(Exception), torch.device("meta"):  # it may need values to make its inputs
                needed = HOST_COPIES * sum(each.nbytes for each in tensors.tensors(op.make(**values)).values())
        if needed > psutil.virtual_memory().available:
            raise OutOfMemory(f"{OutOfMemory.OPENING}: it does not fit, as checking it takes {needed / 2**30:.0f} GiB")


def _compiled(reference: Function) -> Function:
    # One of PyTorch's own functions has no Python frame to compile.
    compiled: Function = torch.compile(lambda *arguments, **keywords: reference(*arguments, **keywords), dynamic=False)
    return compiled


def _work(work: Work | None, values: dict[str, Any]) -> float | None:
    return float(work(**values)) if callable(work) else work


def _raise(error: Exception, *arguments: Any, **keywords: Any) -> None:
    raise error
