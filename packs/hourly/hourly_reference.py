"""The `hourly` hash on the host. docs/suites/igneum.md has its definition."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpubench.packs.igneumhash.reference import GOLDEN, Words, digest, rol, words

PASSES = 8
STEPS = 16  # in a pass: each is one load and then its operations
OPERATIONS_PER_STEP = 4
LOADS = PASSES * STEPS
NAMES = ("add", "sub", "xor", "mul")


class Operation(NamedTuple):
    """It changes register `to` by way of another, reversibly, so that no hour's addresses can narrow."""

    name: str
    to: int
    source: int
    turn: int
    imm: int


def keys(hour: int) -> Words:
    return np.frombuffer(digest(b"gpubench/hourly/keys" + hour.to_bytes(8, "little"), 8), "<u4")


def program(hour: int) -> list[list[Operation]]:
    """The operations of each step."""
    stream = digest(b"gpubench/hourly/program" + hour.to_bytes(8, "little"), 8 * STEPS * OPERATIONS_PER_STEP)
    drawn = [
        Operation(NAMES[pick % 4], to % 8, (to + 1 + source % 7) % 8, turn % 32, imm | 1)
        for pick, to, source, turn, imm in struct.iter_unpack("<4BI", stream)
    ]
    return [drawn[start : start + OPERATIONS_PER_STEP] for start in range(0, len(drawn), OPERATIONS_PER_STEP)]


def scramble(x: Words) -> Words:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return x ^ x >> np.uint32(16)


def dataset(hour: int, indices: Words) -> Words:
    first, second = keys(hour)
    return scramble(scramble(indices ^ first) + second)


def trace(hour: int, dataset_mib: int, header: bytes, nonces: Sequence[int]) -> tuple[list[bytes], Words]:
    """Each nonce's hash, and the word indices that it loads."""
    r = np.repeat(words([header]).T, len(nonces), axis=1)
    r[:2] ^= words([nonce.to_bytes(8, "little") for nonce in nonces]).T
    _diffuse(r)
    mask, loaded = np.uint32((dataset_mib << 18) - 1), []
    for step, operations in enumerate(program(hour) * PASSES):
        loaded.append(r[step % 8] & mask)
        r[(step + 1) % 8] += dataset(hour, loaded[-1])
        for name, to, source, turn, imm in operations:
            r[to] = _operate(name, r[to], rol(r[source], turn), np.uint32(imm))
    _diffuse(r)
    return [each.tobytes() for each in r.T], np.array(loaded).T


def _diffuse(r: Words) -> None:
    for step in range(16):
        r[step % 8] = scramble(r[step % 8] + r[(step - 1) % 8] + GOLDEN)


def _operate(name: str, old: Words, other: Words, imm: np.uint32) -> Words:
    match name:
        case "add":
            return old + other + imm
        case "sub":
            return old - other - imm
        case "xor":
            return old ^ other ^ imm
        case _:
            return old * imm + other
