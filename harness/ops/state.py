"""PyTorch's global state, which must be the same for every variant."""

import re
import time
from typing import Any

import torch
from torch.nn import functional

from gpubench.harness.faults import Failure

_TRUSTED = [
    (owner, name, getattr(owner, name))
    for owner, names in (
        (time, "perf_counter monotonic time"),
        (torch, "equal allclose isclose"),
        (torch.Tensor, "item max abs"),
        (torch.cuda, "synchronize Event _sleep"),
        (torch.cuda.Event, "record elapsed_time"),
    )
    for name in names.split()
]
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def refuse_patches() -> None:
    """Put back the clocks and comparisons that were replaced, and fail what replaced them."""
    patched = [(owner, name, ours) for owner, name, ours in _TRUSTED if getattr(owner, name) is not ours]
    for owner, name, ours in patched:
        setattr(owner, name, ours)
    if patched:
        raise Failure(f"it replaced {patched[0][0].__name__}.{patched[0][1]}, which timing and checks rely on")


def tf32() -> tuple[bool, bool]:
    """Whether matrix products and convolutions may use it."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # since 2.9, whose older flags raise once a newer one has been set
        return matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return matmul.allow_tf32, cudnn.allow_tf32


def set_tf32(allowed: tuple[bool, bool]) -> None:
    if tf32() != allowed:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed


def describe_tf32(allowed: tuple[bool, bool]) -> str:
    return "matmul {}, convolution {}".format(*("on" if each else "off" for each in allowed))


def stop_dropout() -> None:
    """No two implementations drop the same elements. Timed calls are checked too, so it is off for all."""

    def keep(input: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return input

    for name in _DROPOUTS:
        setattr(functional, name, keep)


def without_dropout(model: torch.nn.Module) -> None:
    """For a kernel that does its own, at a rate that it reads from its module."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if type(value) is float and re.search(
                "dropout|pdrop", f"{type(module).__name__ * (name == 'p')}{name}", re.I
            ):
                setattr(module, name, 0.0)
