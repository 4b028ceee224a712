"""The transform lengths on offer, in words, and the exponents that each can square."""

import math
from collections.abc import Iterator

MAX_EXPONENT = 1_000_000_000
# Eight to an octave, from 2K to 64M, so that no exponent pays for more than an eighth too many words.
LENGTHS = (*(factor << shift for shift in range(8, 23) for factor in range(8, 16)), 64 << 20)
# Narrower words would not absorb a carry within three of them: see carry.h.
_MIN_BITS = 8


def max_exponent(length: int) -> int:
    """Round-off grows fourfold with each bit in a word, and a little faster than the root of the length."""
    return int(length * (18.42 - 0.275 * math.log2(length / (3 << 20))))


def fitting(exponent: int) -> Iterator[int]:
    """Shortest first."""
    return (length for length in LENGTHS if exponent <= max_exponent(length))


def working_bits(exponent: int, length: int) -> int:
    """A small exponent p is worked modulo 2^kp - 1, of which 2^p - 1 is a factor, to fill the words."""
    return -(-_MIN_BITS * length // exponent) * exponent


def name(length: int) -> str:
    """As GIMPS writes it."""
    return f"{length / (1 << 20):g}M" if length >= 1 << 20 else f"{length / 1024:g}K"
