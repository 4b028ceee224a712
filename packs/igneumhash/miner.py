"""The worker's side of a pack: the benchmark's kernel, driven by jobs."""

from collections.abc import Iterator, Sequence
from itertools import islice

from gpubench.harness.pack import Buffer, Context, Fresh, Kernel, Mismatch, Program
from gpubench.packs.igneumhash.output import LEAD_BYTES, Output
from gpubench.packs.igneumhash.puzzle import Puzzle
from gpubench.packs.igneumhash.search import Search
from gpubench.packs.igneumhash.stages import MIN_BATCH, batch_for

# The host takes up to 11 ms a hash, so only a job with an absurdly easy target has some shares left unchecked.
CHECKED_SHARES = 256  # of one job; after them, one in each piece
PIECE = 4096


class PuzzleMiner:
    can_prepare = True

    def __init__(self, context: Context, puzzle: Puzzle, full_batch: int, period_blocks: int) -> None:
        self.period_blocks = period_blocks
        self._device, self._puzzle = context.device, puzzle
        self._shape = puzzle.shapes(context.device.info)[0]
        self._output = Output(context.device, batch_for(context, full_batch))
        self._table: Buffer | None = None
        self._program: Program | None = None
        self._kernel: Kernel | None = None
        self._proven = False  # whether this kernel and table have given a right hash

    def prepare(self, height: int) -> None:
        puzzle = self._puzzle.at(height)
        if self._kernel is not None and puzzle == self._puzzle:
            return
        program, self._kernel = puzzle.compile(self._device, self._shape), None
        if self._program and self._program is not program:
            self._device.release(self._program)
        self._program, self._proven = program, False
        if not puzzle.shares_table(self._puzzle):
            self._table = None  # first, so that the card never holds two
        self._puzzle = puzzle
        self._table = self._table or puzzle.build_table(self._device)
        kernel = self._shape.kernel(program)
        # Some drivers finish compiling at the first launch, which must not be left to a job.
        self._output.search(kernel, self._shape, self._table, puzzle.job(bytes(32)), range(1), 0)
        self._device.sync()
        self._kernel = kernel

    def search(self, header: bytes, first: int, count: int, target: bytes) -> Iterator[tuple[int, bytes]]:
        assert self._kernel is not None and self._table is not None, "prepare comes first"
        job, limit, batch = self._puzzle.job(header), int.from_bytes(target[:LEAD_BYTES], "big"), self._output.batch
        room = CHECKED_SHARES
        for start in range(first, first + count, batch):
            nonces = range(start, min(start + batch, first + count))
            self._output.search(self._kernel, self._shape, self._table, job, nonces, limit)
            if not self._proven:  # a broken kernel may find no share at all, and so show none that is wrong
                self._hold(header, [(start, self._output.leads(0))])
                self._proven = True
            shares = self._output.shares(len(nonces), limit)
            while piece := [(nonces[index], found) for index, found in islice(shares, PIECE)]:
                self._hold(header, piece[:room] or piece[-1:])
                room = max(0, room - len(piece))
                yield from (share for share in piece if share[1] <= target)

    def _hold(self, header: bytes, shares: Sequence[tuple[int, bytes]]) -> None:
        """Each has a hash, or its lead."""
        hashes = self._puzzle.reference(header, [nonce for nonce, _ in shares])
        for (nonce, got), wanted in zip(shares, hashes, strict=True):
            if not wanted.startswith(got):
                raise Mismatch(f"nonce {nonce}: got {got.hex()}, expected {wanted.hex()}")

    def reference(self, height: int, header: bytes, nonce: int) -> bytes:
        return self._puzzle.at(height).reference(header, [nonce])[0]


def fresh_program(context: Context, puzzle: Puzzle) -> Fresh:
    """The worker's source for `puzzle`, whose dataset should be small: the source is the same at any size."""
    device = context.device
    shape = puzzle.shapes(device.info)[0]

    def check(program: Program) -> list[str]:
        table, output = puzzle.build_table(device), Output(device, MIN_BATCH)
        return list(Search(puzzle, shape, shape.kernel(program), table, output).gate(whole=False))

    return Fresh(puzzle.search_source(), shape.defines, check)
