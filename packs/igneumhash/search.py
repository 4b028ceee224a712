"""One build of a search kernel as a variant: its gate, its timed batches and the check of their output."""

import random
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gpubench.harness.pack import Buffer, Kernel, Mismatch
from gpubench.packs.igneumhash.audit import Output
from gpubench.packs.igneumhash.puzzle import HASH_BYTES, Puzzle, Shape
from gpubench.packs.igneumhash.vectors import HEADER, NONCES

POISON = 0xA5
PARTIAL = 4099  # a prime, so it fits no tile
_POISONED_HASH = np.full(HASH_BYTES, POISON, np.uint8)
SPOT_CHECKS = 8  # from the last batch
MAX_RECHECKED = 256  # from the batches before it

# Where each boundary of the nonce falls among the gate's vectors.
_BOUNDARIES = {32: NONCES[2:4], 63: NONCES[4:6], 64: NONCES[6:] + NONCES[:2]}


@lru_cache(maxsize=256)
def host_hashes(puzzle: Puzzle, nonces: tuple[int, ...]) -> dict[int, bytes]:
    """Every variant and back end asks for the same nonces, and the reference is slow."""
    return dict(zip(nonces, puzzle.reference(HEADER, nonces), strict=True))


def check_reference(puzzle: Puzzle) -> Iterator[str]:
    if puzzle.public:
        for (nonce, got), wanted in zip(host_hashes(puzzle, NONCES).items(), puzzle.public, strict=True):
            _expect(f"host reference, nonce {nonce}", got, wanted)
        yield f"the host reference gives the {len(NONCES)} public vectors"


class Search:
    def __init__(self, puzzle: Puzzle, shape: Shape, kernel: Kernel, table: Buffer, output: Output, batch: int) -> None:
        self._puzzle, self._shape, self._kernel = puzzle, shape, kernel
        self._table, self._output, self._batch = table, output, batch
        self._job = puzzle.job(HEADER)
        self._first = -batch  # of the last timed batch
        self._kept: list[tuple[int, bytes]] = []
        self._answer: str | None = None

    def gate(self, *, whole: bool) -> Iterator[str]:
        """Without `whole`, only one of the three boundaries gets a full batch."""
        known = dict(zip(NONCES, self._puzzle.public, strict=False)) or host_hashes(self._puzzle, NONCES)
        source = "public" if self._puzzle.public else "host reference"
        for nonce, wanted in known.items():
            self._output.buffer.write(_POISONED_HASH)
            self._hash(nonce, 1)
            _expect(f"{source} vector at nonce {nonce}, alone", self._output.read(0), wanted)
        yield f"{len(known)} {source} vectors, each alone"

        middle = self._batch // 2 + 3
        for bit, nonces in list(_BOUNDARIES.items())[: None if whole else 1]:
            self._output.buffer.fill(POISON)
            self._hash(nonces[0] - middle, self._batch)
            for index, nonce in enumerate(nonces, middle):
                _expect(f"{source} vector at nonce {nonce}, in a full batch", self._output.read(index), known[nonce])
            if bit == 32:
                self._answer = f"{self._output.checksum(self._batch):08x} over {self._batch} hashes"
            yield f"{len(nonces)} {source} vectors in a batch of {self._batch} across nonce 2^{bit}"

        self._output.buffer.fill(POISON)
        count = min(PARTIAL, middle | 1)
        self._hash(2**32 + 1 - count, count)
        _expect(f"{source} vector at nonce {2**32}, last of {count}", self._output.read(count - 1), known[2**32])
        if set(self._output.read(count, min(self._shape.tile, self._batch - count))) != {POISON}:
            raise Mismatch(f"a partial batch of {count} wrote past its end")
        yield f"a partial batch of {count} ends on its {source} vector, and writes nothing after it"

    def reset(self) -> None:
        self._first = -self._batch
        self._output.buffer.fill(POISON)

    def launch(self) -> None:
        # New nonces each time, so that output left by an earlier batch cannot pass for this one's.
        self._first += self._batch
        self._hash(self._first, self._batch)

    def keep(self) -> None:
        self._kept.append(self._sample(random.randrange(self._batch)))

    def check(self) -> str | None:
        spots = random.Random(self._first).sample(range(self._batch), SPOT_CHECKS - 2)
        samples = random.sample(self._kept, min(len(self._kept), MAX_RECHECKED))
        samples += [self._sample(index) for index in (0, *spots, self._batch - 1)]
        self._kept.clear()
        wanted = host_hashes(self._puzzle, tuple(nonce for nonce, _ in samples))
        for nonce, got in samples:
            _expect(f"nonce {nonce} of a timed batch, against the host reference", got, wanted[nonce])

        # A sample cannot find one bad hash in millions. A second pass over other poison finds any that does not repeat.
        timed = self._output.checksum(self._batch)
        self._output.buffer.fill(POISON ^ 0xFF)
        self._hash(self._first, self._batch)
        if (again := self._output.checksum(self._batch)) != timed:
            raise Mismatch(
                f"the batch from nonce {self._first} had checksum {timed:08x}, and {again:08x} when repeated"
            )
        return self._answer

    def _hash(self, first: int, count: int) -> None:
        self._shape.bind(self._kernel, self._table, self._output.buffer, self._job, first, count)()

    def _sample(self, index: int) -> tuple[int, bytes]:
        return self._first + index, self._output.read(index)


def _expect(what: str, got: bytes, wanted: bytes) -> None:
    if got != wanted:
        raise Mismatch(f"{what}: got {got.hex()}, expected {wanted.hex()}")
