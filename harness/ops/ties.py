"""Integer outputs are exact, except where two answers are equally right."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

NUDGES = 64  # so many that no tie among millions escapes them all


def untied(got: Tensor, wanted: Tensor, inputs: Iterable[Tensor], nudged: Callable[[], Tensor | None]) -> Tensor:
    """Where `got` differs, and neither indexes an equal value nor is the reference's answer to `nudged` inputs."""
    wrong = got != wanted
    for source in inputs if got.dtype in (torch.int32, torch.int64) else ():
        for values, dimension, shape in _readings(source, wanted):
            ours, theirs = wanted.long().reshape(shape), got.long().reshape(shape)
            within = [bool(((each >= 0) & (each < values.shape[dimension])).all()) for each in (ours, theirs)]
            # A sort that names one element twice has lost another.
            if wrong.any() and all(within) and _repeats(theirs, dimension) <= _repeats(ours, dimension):
                same = values.gather(dimension, theirs) == values.gather(dimension, ours)
                wrong = wrong if not same.all() else torch.zeros_like(wrong)
    for _ in range(NUDGES):
        if not wrong.any() or (other := nudged()) is None or other.shape != got.shape:
            break
        wrong &= other != got
    return wrong


def _readings(source: Tensor, indices: Tensor) -> Iterable[tuple[Tensor, int, tuple[int, ...]]]:
    """Each way in which `indices` could point into `source`: the values, their dimension, and the indices' shape."""
    if indices.numel() == 1:
        yield source.reshape(-1), 0, (1,)
    for dimension in range(source.dim()):
        before, after = tuple(source.shape[:dimension]), tuple(source.shape[dimension + 1 :])
        if indices.shape == (*before, *after):
            yield source, dimension, (*before, 1, *after)
        elif (indices.shape[:dimension], indices.shape[dimension + 1 :]) == (
            before,
            after,
        ) and indices.dim() > dimension:
            yield source, dimension, tuple(indices.shape)


def _repeats(indices: Tensor, dimension: int) -> int:
    return int((indices.sort(dimension).values.diff(dim=dimension) == 0).sum())
