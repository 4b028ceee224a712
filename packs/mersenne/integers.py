"""The same arithmetic in Python's integers."""

import numpy as np

from gpubench.packs.mersenne.jobs import TESTS, Job
from gpubench.packs.mersenne.tables import Integers


def reduced(value: int, exponent: int) -> int:
    """The least non-negative residue modulo 2^exponent - 1, in linear time."""
    while value.bit_length() > exponent:
        cut = max(1, value.bit_length() // exponent // 2) * exponent
        value = (value >> cut) + (value & (1 << cut) - 1)
    modulus = (1 << exponent) - 1
    return 0 if abs(value) == modulus else value + modulus if value < 0 else value


def term(job: Job) -> int:
    value, addend = TESTS[job.test]
    for _ in range(job.iterations):
        value = reduced(value * value + addend, job.exponent)
    return value


def is_quick(job: Job) -> bool:
    """Whether `term` takes a few seconds at most. Python multiplies by Karatsuba's method."""
    return bool(job.iterations * (job.exponent**1.585 + 1e5) < 1e11)


def res64(residue: int) -> str:
    return f"{residue & (1 << 64) - 1:016x}"


def sum_of_powers(digits: Integers, starts: Integers) -> int:
    """The sum of digit * 2^start, for signed digits of up to 44 bits and starts that rise."""
    limbs = np.zeros(starts[-1] // 16 + 1, np.int64)
    np.add.at(limbs, starts >> 4, digits << (starts & 15))
    # Every fourth limb makes a string of 64-bit fields, which do not overlap.
    return sum(
        sign * int.from_bytes(np.maximum(sign * limbs[k::4], 0).astype("<u8").tobytes(), "little") << 16 * k
        for k in range(4)
        for sign in (1, -1)
    )
