"""IgneumHash versions 1 and 15 on the host, straight from the definition. It shares no code with the kernels.

It needs no dataset: items come from the cache as they are read, for many nonces at once.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from gpubench.harness.measure import background

Words = NDArray[np.uint32]

CHAIN_ID = 7310
EPOCH_BLOCKS = 4096
PERIOD_BLOCKS = 300
LANES = 8
PARENTS = 256
PROGRAM_OPS = 64
ROW_BYTES = 128
GOLDEN = np.uint32(0x9E3779B1)
FNV_PRIME = np.uint32(0x01000193)

# An operation's first byte picks the first name whose bound is above it.
_OPERATIONS = {"add": 38, "sub": 76, "xor": 127, "rotl": 158, "rotr": 191, "mad": 256}


def tag(name: str, family: str = "A") -> bytes:
    text = f"IgneumHash/R0{family}/{name}".encode()
    return bytes([len(text)]) + text


def digest(message: bytes, length: int = 32) -> bytes:
    return blake3(message).digest(length)


def words(rows: Sequence[bytes]) -> Words:
    return np.frombuffer(b"".join(rows), "<u4").reshape(len(rows), -1).copy()


def rol(value: Words, count: Words | int) -> Words:
    left = np.asarray(count, np.uint32) & np.uint32(31)
    return np.asarray(value << left | value >> ((np.uint32(32) - left) & np.uint32(31)), np.uint32)


def ror(value: Words, count: Words | int) -> Words:
    return rol(value, np.uint32(32) - (np.asarray(count, np.uint32) & np.uint32(31)))


@dataclass(frozen=True)
class Params:
    version: int
    dataset_mib: int
    cache_mib: int

    @property
    def item_bytes(self) -> int:
        return 128 if self.version == 1 else 256

    @property
    def reads(self) -> int:
        return 64 if self.version == 1 else 256

    @property
    def items(self) -> int:
        return (self.dataset_mib << 20) // self.item_bytes

    @property
    def rows(self) -> int:
        return (self.cache_mib << 20) // ROW_BYTES

    @cached_property
    def record(self) -> bytes:
        dataset, cache = self.dataset_mib << 20, self.cache_mib << 20
        v1 = struct.pack(">IQIIIQIQI", self.version, dataset, 0, self.reads, LANES, EPOCH_BLOCKS, 1, cache, PARENTS)
        return v1 if self.version == 1 else v1 + struct.pack(">I16xIQ", self.item_bytes, PROGRAM_OPS, PERIOD_BLOCKS)

    def prefix(self, name: str) -> bytes:
        """How the `seed` and `final` messages begin."""
        return tag(name) + struct.pack(">QI", CHAIN_ID, self.version) + digest(self.record)

    def epoch_key(self, epoch: int) -> bytes:
        record = self.record if self.version == 1 else struct.pack(">I", 8) + self.record[4:60]
        return digest(
            tag("epoch") + struct.pack(">Q", CHAIN_ID) + record[:4] + digest(record) + epoch.to_bytes(8, "big")
        )


@lru_cache(maxsize=3)
def cache(params: Params, epoch: int) -> Words:
    return background.result(build_cache, params, epoch)


def build_cache(params: Params, epoch: int) -> Words:
    """The rows, then the first row again, so that a span never wraps."""
    key, label, link = params.epoch_key(epoch), tag("cache"), b""
    rows = bytearray()
    for index in range(params.rows):
        row = blake3(label + index.to_bytes(8, "big") + link, key=key).digest(ROW_BYTES)
        rows += row
        link = row[:32]
    rows += rows[:ROW_BYTES]
    return np.frombuffer(rows, "<u4").reshape(-1, ROW_BYTES // 4)


def items(params: Params, epoch: int, indices: Words) -> Words:
    width, mask = params.item_bytes // 4, np.uint32(params.rows - 1)
    spans = np.lib.stride_tricks.sliding_window_view(cache(params, epoch).ravel(), width)[:: ROW_BYTES // 4]
    mixed = spans[indices & mask]
    mixed[:, 0] ^= indices
    salts = (indices ^ np.arange(PARENTS, dtype=np.uint32)[:, None]) * FNV_PRIME
    for parent, salt in enumerate(salts):
        span = spans[(salt ^ mixed[:, parent % width]) & mask]
        mixed *= FNV_PRIME
        mixed ^= span
    key, label = params.epoch_key(epoch), tag("item")
    messages = [
        label + int(index).to_bytes(8, "big") + row.tobytes() for index, row in zip(indices, mixed, strict=True)
    ]
    return words([blake3(message, key=key).digest(params.item_bytes) for message in messages])


class Operation(NamedTuple):
    name: str
    to: int
    a: int
    b: int
    imm: int


def period_key(period: int) -> bytes:
    return digest(tag("key", "F") + struct.pack("<QQ32x", CHAIN_ID, period))


def program(period: int) -> list[Operation]:
    stream = digest(tag("program", "F") + period_key(period), 8 * PROGRAM_OPS)
    operations = []
    for index, (pick, to, a, b, imm) in enumerate(struct.iter_unpack("<4BI", stream)):
        name, base = next(name for name, bound in _OPERATIONS.items() if pick < bound), 8 * (index % 4)
        operations.append(Operation(name, base + to % 8, base + a % 8, base + b % 8, imm))
    return operations


def hashes(params: Params, epoch: int, period: int, header: bytes, nonces: Sequence[int]) -> list[bytes]:
    """Version 1 has no period."""
    seeds = [digest(params.prefix("seed") + header + nonce.to_bytes(8, "big")) for nonce in nonces]
    mixes = _mixes_v1(params, epoch, seeds) if params.version == 1 else _mixes_v15(params, epoch, period, seeds)
    return [digest(params.prefix("final") + seed + mix) for seed, mix in zip(seeds, mixes, strict=True)]


def _mixes_v1(params: Params, epoch: int, seeds: Sequence[bytes]) -> list[bytes]:
    state = words([digest(tag("lanes") + seed, 512) for seed in seeds]).reshape(-1, LANES, 16)
    lanes = np.arange(LANES)
    address = state[:, 0, 0] ^ state[:, 4, 8]
    for turn in range(params.reads):
        item = items(params, epoch, address & np.uint32(params.items - 1)).reshape(-1, LANES, 4)
        a, b, c, d = (state[:, :, k::4] for k in range(4))
        a += item
        b ^= a
        c += b * GOLDEN
        d[:] = ror(d ^ c, a)
        a ^= d >> (item & np.uint32(31))
        b[:] = rol(b + d, 7)
        c ^= rol(a, 17)
        d += b * c
        state = state[:, :, (5 * np.arange(16) + 1) % 16]
        near = state[:, lanes ^ (1 << turn % 3)]
        far = np.take_along_axis(state, ((lanes + 1 + state[:, :, 1] % 7) % LANES)[:, :, None], axis=1)
        state[:, :, 0] += near[:, :, 0]
        state[:, :, 1] ^= far[:, :, 1]
        state[:, :, 2] += rol(near[:, :, 2], 11)
        state[:, :, 3] ^= rol(far[:, :, 3], 23)
        address = state[:, (turn + 1) % LANES, 0]
    return [digest(tag("mix") + seed + each.tobytes()) for seed, each in zip(seeds, state, strict=True)]


def _mixes_v15(params: Params, epoch: int, period: int, seeds: Sequence[bytes]) -> list[bytes]:
    key, operations = period_key(period), program(period)
    key_words, reads = words([key])[0], np.arange(16)
    state = words([digest(tag("init", "F") + key + seed, 1024) for seed in seeds]).reshape(-1, LANES, 32)
    for _ in range(params.reads // 16):
        addresses = (state[:, reads % 8, 8 * (reads // 4)] ^ key_words[reads % 8]) & np.uint32(params.items - 1)
        batch = items(params, epoch, addresses.ravel()).reshape(-1, 16, LANES, 8)
        for read in range(16):
            base = 8 * (read // 4)
            state[:, :, base : base + 8] ^= batch[:, read] ^ np.roll(key_words, -(read % 4))
        for name, to, a, b, imm in operations:
            state[:, :, to] = operate(name, state[:, :, a], state[:, :, b], imm)
    return [digest(tag("mix", "F") + key + each.tobytes()) for each in state]


def operate(name: str, a: Words, b: Words, imm: int) -> Words:
    match name:
        case "add":
            return a + b + np.uint32(imm)
        case "sub":
            return a - b - np.uint32(imm)
        case "xor":
            return a ^ b ^ np.uint32(imm)
        case "rotl":
            return rol(a, imm) ^ b
        case "rotr":
            return ror(a, imm) ^ b
        case _:
            return a * b + np.uint32(imm)
