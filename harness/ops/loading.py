"""Importing the user's files as `python FILE` would see them, and KernelBench's as ops."""

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gpubench.errors import GpubenchError
from gpubench.harness.faults import DeviceError, Failure
from gpubench.harness.ops import declare, state, tensors
from gpubench.harness.ops.declare import Op
from gpubench.harness.ops.queue import HostQueue
from gpubench.harness.ops.variants import explained
from gpubench.harness.spec.ops import Problem

CANDIDATE = "ModelNew"

_numbers = itertools.count()


def _import(path: Path) -> ModuleType:
    """From its real file, which Triton reads, and as part of its package if it is in one."""
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    name = ".".join([*(each.name for each in reversed(packages)), f"gpubench_file_{next(_numbers)}"])
    for folder in map(str, [*(each.parent for each in packages[-1:]), path.parent]):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def ops_in(path: Path) -> list[Op]:
    before = len(declare.declared)
    _import(path)
    state.refuse_patches()
    if len(declare.declared) == before:
        raise Failure(f"importing {path.name} declared no op. Put @gpubench.op at its top level")
    return declare.declared[before:]


def problem_op(
    problem: Problem, queue: HostQueue, seed: int, attempt: Callable[[str], AbstractContextManager[object]]
) -> tuple[Op, GpubenchError | None]:
    """The op, and what kept its candidate from being built."""
    module, device, fault = _import(problem.path), queue.device, None

    def build(model: Any, on: torch.device) -> torch.nn.Module:
        """Weights are never copied: KernelBench's match by the seed and the order in which they are made."""
        with on:
            torch.manual_seed(seed)
            arguments = module.get_init_inputs()
            torch.manual_seed(seed)
            built: torch.nn.Module = model(*arguments)
        return built

    def on_card(model: torch.nn.Module) -> bool:
        return all(each.device == device for each in tensors.tensors([*model.parameters(), *model.buffers()]).values())

    # The card makes weights far sooner. But one made on the host has other values, so then all are made there.
    reference, candidates = build(module.Model, device), {}
    place = device if on_card(reference) else torch.device("cpu")
    if problem.candidate:
        try:
            with attempt(CANDIDATE), explained(device):
                try:
                    model = getattr(_import(problem.candidate), CANDIDATE)
                    if not on_card(candidate := build(model, place)) and place == device:
                        candidate = build(model, place := torch.device("cpu"))
                    candidates[CANDIDATE] = candidate.to(device)
                finally:
                    queue.sync()
                    state.refuse_patches()
        except DeviceError:
            raise
        except GpubenchError as error:
            fault = error
    if place != device:
        reference = build(module.Model, place)

    def make() -> Any:
        inputs = module.get_inputs()
        if device.type == "cpu":
            return inputs
        return tensors.mapped(inputs, lambda each: each.to(device) if isinstance(each, torch.Tensor) else each)

    return Op(problem.name, make, reference, dict(candidates)), fault
