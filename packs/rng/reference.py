"""Philox4x32-10 and the sequences made from it, on the host, at any positions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.pack import Mismatch

Positions = NDArray[Any]  # of uint64
Values = NDArray[Any]

LOW = 0xFFFFFFFF

# (counter, key, output), lowest word first, from D. E. Shaw Research's Random123 (tests/kat_vectors, BSD-3-Clause).
KNOWN_ANSWERS = (
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((LOW, LOW, LOW, LOW), (LOW, LOW), (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
)


@dataclass(frozen=True)
class Generator:
    key: int  # 64 bits
    stream: int = 0  # the counter's upper 64 bits; the lower number the blocks
    range: int = 1000  # of the bounded integers

    @property
    def reject_below(self) -> int:
        return (1 << 32) % self.range

    def blocks(self, numbers: Positions, later: int = 0) -> NDArray[np.uint64]:
        """Four rows of 32-bit words, from this stream or a `later` one."""
        stream, key0, key1 = self.stream + later, self.key & LOW, self.key >> 32
        x, y = numbers & LOW, numbers >> 32
        z, w = np.full_like(x, stream & LOW), np.full_like(x, stream >> 32 & LOW)
        for _ in range(10):
            even, odd = x * 0xD2511F53, z * 0xCD9E8D57
            x, y, z, w = (odd >> 32) ^ y ^ key0, odd & LOW, (even >> 32) ^ w ^ key1, even & LOW
            key0, key1 = (key0 + 0x9E3779B9) & LOW, (key1 + 0xBB67AE85) & LOW
        return np.stack([x, y, z, w])

    def draws(self, positions: Positions, bits: int, later: int = 0) -> NDArray[np.uint64]:
        """The stream, read as little-endian numbers of `bits` bits each."""
        per_block = 128 // bits
        numbers, column = np.unique(positions // per_block, return_inverse=True)
        x, y, z, w = self.blocks(numbers, later)
        bit = positions % per_block * bits
        halves = np.where(bit < 64, (x | y << 32)[column], (z | w << 32)[column])
        drawn: NDArray[np.uint64] = halves >> bit % 64 & (1 << bits) - 1
        return drawn


@dataclass(frozen=True)
class Distribution:
    mean: float
    variance: float
    kurtosis: float
    low: float
    high: float

    def check(self, what: str, values: Values) -> None:
        """The limits lie 6.5 standard errors out, and further for a few values, whose tails are not yet normal."""
        sample = values.astype(np.float64)
        inside = (sample >= self.low) & (sample <= self.high)
        if not inside.all():
            raise Mismatch(f"{what}: {sample[np.argmin(inside)]} lies outside {self.low} to {self.high}")
        scores = (sample - self.mean) / self.variance**0.5
        limit = 6.5 / sample.size**0.5 + 50 / sample.size
        if abs(scores.mean()) > limit:
            raise Mismatch(f"{what}: the mean of {sample.size} values is {sample.mean():g}, expected {self.mean:g}")
        if abs((spread := np.square(scores).mean()) - 1) > limit * (self.kurtosis - 1) ** 0.5:
            raise Mismatch(f"{what}: the variance of {sample.size} values is {spread:g} times what it should be")


UNIT = Distribution(1 / 2, 1 / 12, 1.8, 0, 1)
NORMAL = Distribution(0, 1, 3, -10, 10)
EXPONENTIAL = Distribution(1, 1, 9, 0, 40)


def integers_below(bound: int) -> Distribution:
    return Distribution((bound - 1) / 2, (bound**2 - 1) / 12, 1.8, 0, float(bound - 1))


@dataclass(frozen=True)
class Sequence:
    function: str  # in draws.cl
    dtype: np.dtype[Any]
    distribution: Distribution
    define: Callable[[Generator, Positions], Values]
    per_block: int  # values that one counter gives
    rtol: float = 0.0
    atol: float = 0.0

    def values(self, generator: Generator, positions: Positions) -> Values:
        return self.define(generator, positions).astype(self.dtype)


def _bounded(generator: Generator, positions: Positions) -> Values:
    products = generator.draws(positions, 32) * generator.range
    later = 0
    while (rejected := (products & LOW) < generator.reject_below).any():
        later += 1
        products[rejected] = generator.draws(positions[rejected], 32, later) * generator.range
    return products >> 32


def _exponential32(generator: Generator, positions: Positions) -> Values:
    unit = generator.draws(positions, 32).astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    return np.asarray(-np.log(unit.astype(np.float64)))


def _exponential64(generator: Generator, positions: Positions) -> Values:
    return np.asarray(-np.log((generator.draws(positions, 64) >> 11 | 1) * 2.0**-53))


def _box_muller(positions: Positions, exponential: Values, angle: Values) -> Values:
    return np.asarray(np.sqrt(2 * exponential) * np.where(positions & 1, np.sin(angle), np.cos(angle)))


def _normal32(generator: Generator, positions: Positions) -> Values:
    angle = generator.draws(positions | 1, 32).astype(np.int32) * (np.pi * 2**-31)
    return _box_muller(positions, _exponential32(generator, positions >> 1 << 1), angle)


def _normal64(generator: Generator, positions: Positions) -> Values:
    draw = generator.draws(positions | 1, 64)
    offset = draw % 2**52 * 2.0**-52 - 0.5
    quarter_turns = np.where(draw >> 62 & 1, 1 - offset, offset) + 2 * (draw >> 63)
    return _box_muller(positions, _exponential64(generator, positions >> 1 << 1), quarter_turns * (np.pi / 2))


def _integers(bits: int) -> Sequence:
    dtype = np.dtype(f"uint{bits}")
    return Sequence("bits", dtype, integers_below(1 << bits), lambda g, at: g.draws(at, bits), 128 // bits)


_F16, _F32, _F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

U8, U16, U32, U64 = _integers(8), _integers(16), _integers(32), _integers(64)
BOOL = Sequence("bools", U8.dtype, integers_below(2), lambda g, at: g.draws(at, 1), 128)
F16 = Sequence("uniform16", _F16, UNIT, lambda g, at: g.draws(at, 16) % 2**11 * 2.0**-11, 8)
F32 = Sequence("uniform32", _F32, UNIT, lambda g, at: (g.draws(at, 32) >> 8) * 2.0**-24, 4)
F64 = Sequence("uniform64", _F64, UNIT, lambda g, at: (g.draws(at, 64) >> 11) * 2.0**-53, 2)
BELOW32 = Sequence("below32", U32.dtype, integers_below(Generator.range), _bounded, 4)
BELOW64 = Sequence("below64", U64.dtype, integers_below(Generator.range), _bounded, 4)
# NVIDIA's fast logarithm and sine are within 2^-21, and a normal's radius, up to 6.8, multiplies that.
NORMAL32 = Sequence("normal32", _F32, NORMAL, _normal32, 4, rtol=4e-6, atol=8e-6)
EXPONENTIAL32 = Sequence("exponential32", _F32, EXPONENTIAL, _exponential32, 4, rtol=8e-6)
NORMAL64 = Sequence("normal64", _F64, NORMAL, _normal64, 2, rtol=2e-15, atol=1e-14)
EXPONENTIAL64 = Sequence("exponential64", _F64, EXPONENTIAL, _exponential64, 2, rtol=2e-15)
