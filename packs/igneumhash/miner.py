"""The worker's side of a pack: the benchmark's kernel, driven by jobs."""

from collections.abc import Iterator

import numpy as np

from gpubench.harness.pack import Buffer, Context, Fresh, Kernel, Program
from gpubench.packs.igneumhash.audit import Output
from gpubench.packs.igneumhash.puzzle import HASH_BYTES, Puzzle
from gpubench.packs.igneumhash.search import Search
from gpubench.packs.igneumhash.stages import MIN_BATCH, batch_for

PIECE = 1 << 16  # hashes brought to the host at once, when a target is so easy that most meet it


class PuzzleMiner:
    can_prepare = True

    def __init__(self, context: Context, puzzle: Puzzle, full_batch: int, period_blocks: int) -> None:
        self.period_blocks = period_blocks
        self._device, self._puzzle = context.device, puzzle
        self._shape = puzzle.shapes(context.device.info)[0]
        self._batch = batch_for(context, full_batch)
        self._output = Output(context.device, self._batch)
        self._table: Buffer | None = None
        self._kernel: Kernel | None = None

    def prepare(self, height: int) -> None:
        puzzle = self._puzzle.at(height)
        if self._kernel is not None and puzzle == self._puzzle:
            return
        program, self._kernel = puzzle.compile(self._device, self._shape), None
        if not puzzle.shares_table(self._puzzle):
            self._table = None  # first, so that the card never holds two
        self._puzzle = puzzle
        self._table = self._table or puzzle.build_table(self._device)
        kernel = program.kernel("search")
        # Some drivers finish compiling at the first launch, which must not be left to a job.
        self._shape.bind(kernel, self._table, self._output.buffer, puzzle.job(bytes(32)), 0, 1)()
        self._device.sync()
        self._kernel = kernel

    def search(self, header: bytes, first: int, count: int, target: bytes) -> Iterator[tuple[int, bytes]]:
        assert self._kernel is not None and self._table is not None, "prepare comes first"
        job = self._puzzle.job(header)
        for start in range(first, first + count, self._batch):
            size = min(self._batch, first + count - start)
            self._shape.bind(self._kernel, self._table, self._output.buffer, job, start, size)()
            yield from ((start + index, found) for index, found in self._likely(size, target) if found <= target)

    def _likely(self, size: int, target: bytes) -> Iterator[tuple[int, bytes]]:
        candidates = self._output.candidates(size, target)
        if candidates is not None:
            yield from ((index, self._output.read(index)) for index in candidates)
            return
        for start in range(0, size, PIECE):
            piece = self._output.read(start, min(PIECE, size - start))
            for index in np.flatnonzero(np.frombuffer(piece, ">u4")[::8] <= int.from_bytes(target[:4], "big")).tolist():
                yield start + index, piece[index * HASH_BYTES : (index + 1) * HASH_BYTES]

    def reference(self, height: int, header: bytes, nonce: int) -> bytes:
        return self._puzzle.at(height).reference(header, [nonce])[0]


def fresh_program(context: Context, puzzle: Puzzle) -> Fresh:
    """The worker's source for `puzzle`, whose dataset should be small: the source is the same at any size."""
    device = context.device
    shape = puzzle.shapes(device.info)[0]

    def check(program: Program) -> list[str]:
        table, output = puzzle.build_table(device), Output(device, MIN_BATCH)
        return list(Search(puzzle, shape, program.kernel("search"), table, output, MIN_BATCH).gate(whole=False))

    return Fresh(puzzle.search_source(), shape.defines, check)
