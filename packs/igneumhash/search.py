"""One build of a search kernel as a variant: its gate, its timed batches and the check of their output."""

import random
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice

from gpubench.harness.pack import Buffer, Kernel, Mismatch
from gpubench.packs.igneumhash.output import EVERY_HASH, Output
from gpubench.packs.igneumhash.puzzle import Puzzle, Shape
from gpubench.packs.igneumhash.vectors import HEADER, NONCES

POISON = 0xA5
PARTIAL = 4099  # a prime, so it fits no tile
SHARES = 64  # that a timed batch finds, on average
SPOT_CHECKS = 4  # of each kind, leads and shares, from the last batch
MAX_RECHECKED = 256  # from the batches before it
MAX_REST_S = 0.1

# Where each boundary of the nonce falls among the gate's vectors.
_BOUNDARIES = {32: NONCES[2:4], 63: NONCES[4:6], 64: NONCES[6:] + NONCES[:2]}


@lru_cache(maxsize=32)
def _known(puzzle: Puzzle) -> dict[int, bytes]:
    return {}


def host_hashes(puzzle: Puzzle, nonces: Sequence[int]) -> dict[int, bytes]:
    """Every variant, stage and back end asks for much the same nonces, and the reference is slow."""
    known = _known(puzzle)
    if new := sorted(set(nonces) - known.keys()):
        known.update(zip(new, puzzle.reference(HEADER, new), strict=True))
    return {nonce: known[nonce] for nonce in nonces}


def check_reference(puzzle: Puzzle) -> Iterator[str]:
    if public := puzzle.public:
        for nonce, got in host_hashes(puzzle, tuple(public)).items():
            _expect(f"host reference, nonce {nonce}", got, public[nonce])
        yield f"the host reference gives {len(public)} of {len(public)} public vectors"


class Search:
    def __init__(self, puzzle: Puzzle, shape: Shape, kernel: Kernel, table: Buffer, output: Output) -> None:
        self._puzzle, self._shape, self._output, self._batch = puzzle, shape, output, output.batch
        self._search = partial(output.search, kernel, shape, table, puzzle.job(HEADER))
        self._limit = EVERY_HASH * SHARES // self._batch
        self._timed = range(-self._batch, 0)  # the last timed batch
        self._kept: list[tuple[int, bytes]] = []
        self._answer: str | None = None
        self._launched = 0.0

    def gate(self, *, whole: bool) -> Iterator[str]:
        """Without `whole`, only one of the three boundaries gets a full batch, and no block is checked whole."""
        public = self._puzzle.public
        block = range(min(self._shape.tile, self._batch) if whole else 0)
        known = host_hashes(self._puzzle, (*NONCES, *block)) | public
        source = "public" if set(NONCES) <= set(public) else "host reference"

        def hold(first: int, count: int, nonces: Sequence[int], where: str) -> None:
            self._output.poison(POISON)
            self._search(range(first, first + count), EVERY_HASH)
            for nonce in nonces:
                index, what = (nonce - first) % 2**64, f"vector at nonce {nonce}, {where}"
                _expect(what, self._output.hashes(index), known[nonce])
                _expect(f"the lead of the {what}", self._output.leads(index), known[nonce])

        for nonce in NONCES:
            hold(nonce, 1, [nonce], "alone")
        yield f"{len(NONCES)} {source} vectors, each alone"

        if block:  # the vectors fall on few of a block's threads
            hold(0, len(block), block, "in a block")
            yield f"all {len(block)} nonces of a block match the host reference"

        middle = self._batch // 2 + 3
        for bit, nonces in list(_BOUNDARIES.items())[: None if whole else 1]:
            hold(nonces[0] - middle, self._batch, nonces, "in a full batch")
            if bit == 32:
                self._answer = f"{self._output.checksum():08x} over {self._batch} hashes"
            yield f"{len(nonces)} {source} vectors in a batch of {self._batch} across nonce 2^{bit}"

        for nonce in sorted(set(public) - set(NONCES)):
            hold(nonce, 1, [nonce], "alone")
            hold(nonce - middle, self._batch, [nonce], "in a full batch")
            yield f"the public vector at nonce {nonce}, alone and in a batch of {self._batch}"

        count = min(PARTIAL, middle | 1)
        hold(2**32 + 1 - count, count, [2**32], f"last of {count}")
        if set(self._output.leads(count, min(self._shape.tile, self._batch - count))) != {POISON}:
            raise Mismatch(f"a partial batch of {count} wrote past its end")
        yield f"a partial batch of {count} ends on its {source} vector, and writes nothing after it"

    def reset(self) -> None:
        self._timed = range(-self._batch, 0)
        self._output.poison(POISON)

    def launch(self) -> None:
        # New nonces each time, so that output left by an earlier batch cannot pass for this one's.
        self._timed = range(self._timed.stop, self._timed.stop + self._batch)
        self._launched = time.monotonic()
        self._search(self._timed, self._limit)

    def keep(self) -> None:
        self._kept += self._shares(1)

    def keep_and_rest(self) -> None:
        """Idle for as long as the sample took. A card that reaches its power limit swings its clock for seconds,
        and a short measurement would show that swing and not the memory."""
        time.sleep(min(time.monotonic() - self._launched, MAX_REST_S))
        self.keep()

    def check(self) -> str | None:
        spots = [0, *random.Random(self._timed.start).sample(range(self._batch), SPOT_CHECKS - 2), self._batch - 1]
        samples = random.sample(self._kept, min(len(self._kept), MAX_RECHECKED)) + self._shares(SPOT_CHECKS)
        samples += [(self._timed[index], self._output.leads(index)) for index in spots]
        self._kept.clear()

        # A sample cannot find one bad hash in millions. A second pass over other poison finds any that does not repeat.
        timed = self._output.checksum()
        self._output.poison(POISON ^ 0xFF)
        self._search(self._timed, self._limit)
        wanted = host_hashes(self._puzzle, [nonce for nonce, _ in samples])  # while that runs
        for nonce, got in samples:
            _expect(f"nonce {nonce} of a timed batch, against the host reference", got, wanted[nonce])
        if (again := self._output.checksum()) != timed:
            raise Mismatch(f"a timed batch had the checksum {timed:08x}, and {again:08x} when repeated")
        return self._answer

    def _shares(self, most: int) -> list[tuple[int, bytes]]:
        shares = islice(self._output.shares(self._batch, self._limit), most)
        if found := [(self._timed[index], share) for index, share in shares]:
            return found
        raise Mismatch(f"a timed batch found no share, where about {SHARES} are due")


def _expect(what: str, got: bytes, wanted: bytes) -> None:
    """`got` is a hash or its lead."""
    if not wanted.startswith(got):
        raise Mismatch(f"{what}: got {got.hex()}, expected {wanted.hex()}")
