"""Our own transform: two passes over memory for each iteration, one along columns and one along rows."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.backends.device import Argument
from gpubench.harness.backends.source import Defines, Source
from gpubench.harness.pack import Buffer, Device, Launch, Program
from gpubench.packs.mersenne import butterflies, tables
from gpubench.packs.mersenne.chain import FOLDER, Chain, Number, Passes
from gpubench.packs.mersenne.jobs import Job
from gpubench.packs.mersenne.shapes import Shape, Tile

_BAND = 2  # see stages.h


def sources(shape: Shape) -> list[tuple[Source, Defines]]:
    """The programs of the column pass and of the row pass. Neither depends on the exponent."""
    common = [FOLDER / "common.h", FOLDER / "stages.h"]
    columns: Source = [butterflies.source(shape.columns.radices), *common, FOLDER / "carry.h", FOLDER / "columns.cl"]
    rows: Source = [butterflies.source((*shape.rows.radices, shape.pieces)), *common, FOLDER / "rows.cl"]
    return [
        (columns, {**shape.columns.defines(), "BAND": _BAND}),
        (rows, {**shape.rows.defines(), "COLUMNS": shape.columns.lanes, "PIECES": shape.pieces, "BAND": _BAND}),
    ]


@lru_cache(maxsize=1)
def _row_twiddles(height: int, pieces: int, radices: tuple[int, ...]) -> tuple[NDArray[np.complex128], ...]:
    pairs = np.arange(height // 2 + 1)
    rows = (pairs[:, None] + height * np.arange(pieces)).ravel()
    return tables.twiddles(rows, height * pieces, radices), tables.stage(pairs, height, (), pieces)


class Transform:
    """One length's kernels, which start compiling at once."""

    def __init__(self, device: Device, shape: Shape) -> None:
        self.device, self.shape = device, shape
        self._columns, self._rows = (device.compile(*each) for each in sources(shape))

    def chain(self, job: Job, fused: bool) -> Chain:
        """The job's sequence at this transform's length, with buffers of its own."""
        device, shape, columns = self.device, self.shape, self.shape.columns
        # columns.cl stores a row by its last-stage output, then by its unit. Its transform runs backwards.
        frequencies = tables.frequencies(columns.radices).reshape(-1, columns.radices[-1]).transpose().ravel()
        number = Number(device, job.exponent, shape.length, -frequencies % columns.points, 2 * columns.lanes)
        spectrum = device.alloc(16 * (columns.points // 2 + _BAND) * shape.pieces * shape.rows.size)
        twiddles = device.upload(tables.twiddles(np.zeros(1, np.int64), 1, columns.radices))
        first = (spectrum, twiddles, number.layout, number.weights, number.inverses, number.carries)

        def bind(name: str, blocks: int, *rest: Argument) -> Launch:
            return self._bind(self._columns, columns, name, blocks, *first, *rest)

        def from_words(addend: int) -> Launch:
            return bind("from_words", number.runs, number.below, number.words, np.int32(addend))

        def carry(addend: int, tag: int) -> Launch:
            rest = (number.round_off, number.below, np.int32(addend), np.uint32(tag))
            return bind("carry_columns", number.runs + 1, *rest)

        to_words = bind("to_words", number.runs, number.round_off, number.words)
        passes = Passes(self._columns, from_words, self._square(spectrum), to_words, carry if fused else None)
        return Chain(device, number, passes, job.test)

    def _square(self, spectrum: Buffer) -> list[Launch]:
        tile, height, pieces = self.shape.rows, self.shape.columns.points, self.shape.pieces
        pairs = height // 2 + 1
        row_twiddles, cut_twiddles = map(self.device.upload, _row_twiddles(height, pieces, tile.radices))
        square = self._bind(self._rows, tile, "square_rows", pairs * pieces, spectrum, row_twiddles)
        if pieces == 1:
            return [square]
        threads = math.gcd(tile.size, 128)
        arguments = (pairs * tile.size // threads, threads, spectrum, cut_twiddles)
        return [self._rows.kernel("cut_rows").bind(*arguments), square, self._rows.kernel("join_rows").bind(*arguments)]

    def _bind(self, program: Program, tile: Tile, name: str, blocks: int, *arguments: Argument) -> Launch:
        shared_bytes = tile.shared_bytes if self.device.info.backend == "cuda" else 0
        return program.kernel(name).bind(blocks, tile.threads, *arguments, shared_bytes=shared_bytes)
