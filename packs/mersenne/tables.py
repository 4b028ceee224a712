"""Twiddles and weights. They are worked out in extended precision, since their errors add to the round-off."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_QUARTER_TURN = 2 * np.arctan(np.longdouble(1))


def roots(powers: Integers, n: int, less: int = 0) -> NDArray[np.complex128]:
    """exp(-2 pi i powers / n) - less. Whole quarter turns are taken out exactly."""
    quarters = (8 * powers + n) // (2 * n)
    angle = (4 * powers - quarters * n) * (_QUARTER_TURN / n)
    turned = (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]
    return np.asarray(turned - less, np.complex128)


def frequencies(radices: Sequence[int]) -> Integers:
    """The frequency that each position holds after in-place stages of these radices."""
    return np.arange(np.prod(radices, dtype=np.int64)).reshape(radices[::-1]).transpose().ravel()


def stage(rows: Integers, height: int, before: Sequence[int], radix: int) -> NDArray[np.complex128]:
    """[row, part, input]: the twiddles of one stage, for these rows of a transform that is `height` deep so far."""
    known = rows[:, None] + height * frequencies(before)
    return roots(known[:, :, None] * np.arange(radix), height * known.shape[1] * radix)


def twiddles(rows: Integers, height: int, radices: Sequence[int]) -> NDArray[np.complex128]:
    """The table of stages.h: the last stage's common factors, then each row's own twiddles."""
    *early, last = radices
    common = stage(np.zeros(1, np.int64), 1, early, last)[0].transpose()
    own = [stage(rows, height, early[:depth], radix).reshape(len(rows), -1) for depth, radix in enumerate(early)]
    nudges = roots(rows[:, None] * np.arange(last), height * common.size, less=1)
    return np.concatenate([common.ravel(), np.hstack([nudges, *own]).ravel()])


def weights(bits: int, length: int, rows: Integers) -> NDArray[Any]:
    """carry.h's shares of the weights, and of their inverses: one for each row, then one for each place in a row."""
    width = length // len(rows)
    excess = -bits * np.concatenate([rows * width, np.arange(width)]) % length
    excess[: len(rows)] -= length
    weight = np.exp2(excess / np.longdouble(length))
    inverse = 1 / weight
    inverse[: len(rows)] /= length // 2  # the transform's own scale
    shares = np.zeros((2, len(excess)), [("factor", "f8"), ("excess", "i4"), ("unused", "i4")])
    shares["factor"], shares["excess"] = (weight, inverse), excess
    return shares
