"""Nested arguments and outputs: walking, copying and comparing them."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

CHUNK = 1 << 25  # elements compared at once, which bounds the temporaries
SAMPLE = 1 << 22


def leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value in nested tuples, lists, dicts and dataclasses, with its place."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree)}
    if isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{name}[{key!r}]")
    else:
        yield name, tree


def tensors(tree: Any, name: str = "") -> dict[str, Tensor]:
    return {place: each for place, each in leaves(tree, name) if isinstance(each, Tensor)}


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = copy.copy(tree)
        for each in dataclasses.fields(tree):
            object.__setattr__(tree, each.name, mapped(getattr(tree, each.name), change))
        return tree
    if isinstance(tree, dict):
        return {key: mapped(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        values = [mapped(each, change) for each in tree]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    return change(tree)


def is_plain(value: Any) -> bool:
    """A tensor that is no more than numbers in memory."""
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def whole(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def moved(tree: Any, move: Callable[[Tensor], UntypedStorage]) -> Any:
    """The same views of other memory, so that strides are kept, and arguments that overlap still do."""
    storages: dict[int, UntypedStorage] = {}

    def change(old: Any) -> Any:
        if not is_plain(old) or not old.numel():
            return old.clone() if isinstance(old, Tensor) else old
        if (address := old.untyped_storage().data_ptr()) not in storages:
            storages[address] = move(old)
        new = torch.empty(0, dtype=old.dtype, device=old.device)
        new.set_(storages[address], old.storage_offset(), old.shape, old.stride())
        return new.requires_grad_(old.requires_grad)

    return mapped(tree, change)


def cloned(tree: Any) -> Any:
    return moved(tree, lambda each: each.untyped_storage().clone())


def cast(tree: Any, dtype: torch.dtype) -> Any:
    """With every floating tensor and module in that precision."""

    def change(each: Any) -> Any:
        if isinstance(each, torch.nn.Module):
            return copy.deepcopy(each).to(dtype)
        if isinstance(each, Tensor) and each.is_floating_point():
            return each.detach().to(dtype).requires_grad_(each.requires_grad)
        return each

    return mapped(tree, change)


def rescaled(tree: Any, factor: Callable[[Tensor], Tensor | float]) -> Any:
    """Each floating tensor times `factor(its values)`. Whole numbers are labels or masks, and stay as they are."""

    def move(old: Tensor) -> UntypedStorage:
        values = whole(old.untyped_storage(), old.dtype)
        if not old.is_floating_point() or old.element_size() < 2 or bool(((some := sample(old)) == some.round()).all()):
            return old.untyped_storage()
        by = factor(values)
        return (by.mul_(values) if isinstance(by, Tensor) else values * by).untyped_storage()

    return moved(tree, move)


def signs(values: Tensor, scale: float) -> Tensor | float:
    """The sign follows from the value, so that a symmetric matrix stays so, and a triangular one keeps its zeros."""
    low, high = (each.item() for each in torch.aminmax(values))
    return scale if low < 0 < high or not high - low > 0 else (values * (997 / (high - low))).sin_().sign_().mul_(scale)


def numbers(value: Tensor) -> Tensor:
    """Flat and real."""
    value = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).reshape(-1)


def sample(value: Tensor, size: int = SAMPLE) -> Tensor:
    """A copy of evenly spaced elements, or of all. The step is odd, so that it does not follow one column."""
    flat = numbers(value)
    return flat[:: flat.numel() // size | 1].clone()


def identical(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, so a NaN equals itself. Both are flat."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    word = torch.int64 if one.numel() and one.nbytes % 8 == 0 else torch.uint8
    return bool(torch.equal(one.view(word), other.view(word)))


def finite(value: Tensor) -> bool:
    flat = numbers(value)
    if not flat.is_floating_point() or not flat.numel():
        return True
    return all(math.isfinite(each.item()) for each in torch.aminmax(flat if flat.element_size() > 1 else flat.float()))


def typical(some: Tensor) -> float:
    """The size of a usual element. Zeros and the largest value, which may be a mask's filling, say nothing of it."""
    sizes = some.double().abs().nan_to_num(0, 0)
    if not sizes.numel():
        return 0
    top = sizes.max()
    usual = sizes * (sizes < top)
    return float(usual.sum() / count if (count := int(usual.count_nonzero())) else top)


def excess(got: Tensor, wanted: Tensor, rtol: float, atol: float, *, undefined: float = math.inf) -> tuple[float, int]:
    """The largest |got - wanted| / (atol + rtol |wanted|), and where. NaN and infinity match only themselves."""
    got, wanted = numbers(got), numbers(wanted)
    wide = torch.float64 if torch.float64 in (got.dtype, wanted.dtype) else torch.float32
    worst, place = 0.0, 0
    for start in range(0, wanted.numel(), CHUNK):
        left, right = (each[start : start + CHUNK].to(wide) for each in (got, wanted))
        ratios = (left - right).div_(right.abs().mul_(rtol).add_(atol)).abs_()
        if not math.isfinite(top := ratios.max().item()):
            ratios.nan_to_num_(undefined, undefined).masked_fill_((left == right) | (left.isnan() & right.isnan()), 0)
            top = ratios.max().item()
        if top > worst:
            worst, place = top, start + (int(ratios.argmax()) if top > 1 else 0)
    return worst, place
