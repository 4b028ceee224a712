"""IgneumHash version 1: 64 dependent reads of 128 bytes in a dataset of 1 GiB."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpubench.harness.backends.device import Info
from gpubench.harness.backends.source import Source
from gpubench.harness.pack import MIB, Buffer, Case, Context, Device, Measurement, Miner, Settings, ratio
from gpubench.packs.igneumhash import reference, stages, vectors
from gpubench.packs.igneumhash.igneum import HEADERS, Igneum
from gpubench.packs.igneumhash.miner import PuzzleMiner
from gpubench.packs.igneumhash.puzzle import FOLDER, Shape
from gpubench.packs.igneumhash.stages import validate as validate

BATCH = 1 << 24
INLINE_CASES = ("inline", "inline in L2")
INLINE_BATCH = 1 << 17
SMALL_CACHE_MIB = 1  # fits the L2 of every card, so that cards compare
HERE = FOLDER.with_name("igneum-v1")
WARPS = 12  # of warp-v1.cu on a multiprocessor
WARP_SHARED_BYTES = 32 * 35 * 16 + 1024  # its rows, and what CUDA keeps for each block


@dataclass(frozen=True)
class V1(Igneum):
    version = 1

    def shapes(self, info: Info) -> list[Shape]:
        if info.kind == "cpu":
            return [self.shape(64, 1, 1, INLINE=0, COMPACT=1)]
        if info.vendor != "nvidia":
            # One wavefront to a block makes the walk's barriers free.
            return [self.shape(64, nonces, 1, INLINE=0, COMPACT=0) for nonces in (2, 4)]
        if info.backend == "cuda" and info.shared_bytes >= WARPS * WARP_SHARED_BYTES:
            return [self.warp_shape()]  # it wins at every size on an H100 and an H200, so a trial would only cost time
        # Spare shared memory lets a new block start while an old one's last warp is still hashing.
        pairs = self.shape(128, 2, 8, INLINE=0, COMPACT=0)._replace(shared_percent=100)
        return [pairs, self.shape(256, 1, 5, INLINE=0, COMPACT=0)]

    def warp_shape(self, **changes: int) -> Shape:
        """`changes` are for tests/on_card/igneum.py, which tries others."""
        tuning = {"COMPACT": 0, "TOGETHER": 2, "SPLIT_SUMS": 1, "CALL_CHAIN": 1} | changes
        source = [*HEADERS, HERE / "round-v1.h", HERE / "warp-v1.cu"]
        return self.shape(32, 8, WARPS, **tuning)._replace(shared_percent=100, source=source)

    def search_source(self) -> Source:
        return [*HEADERS, FOLDER / "search.cl", HERE / "round-v1.h", HERE / "walk-v1.cl"]


@dataclass(frozen=True)
class Inline(V1):
    """The same hashes with no dataset: every item is computed from the cache as it is read."""

    @property
    def table_bytes(self) -> int:
        return self.cache_mib * MIB

    @property
    def reads(self) -> int:
        return self.params.reads * (reference.PARENTS + 1)

    def shapes(self, info: Info) -> list[Shape]:
        threads = 128 if info.vendor == "nvidia" else 64
        return [self.shape(threads, 1, 8, INLINE=1, COMPACT=1)]

    def build_table(self, device: Device) -> Buffer:
        return self.upload_cache(device)

    def check_table(self, table: Buffer, *, whole: bool) -> Iterator[str]:
        return self.check_cache()


def names(settings: Settings) -> list[str]:
    return [*stages.names(settings), *INLINE_CASES]


def cases(context: Context) -> list[Case]:
    puzzle = V1(*stages.sizes(context, vectors.V1))
    if context.group != "inline":
        sweep = [replace(puzzle, dataset_mib=size) for size in stages.sweep_sizes(context)]
        return stages.cases(context, puzzle, sweep, BATCH)
    inline, batch = Inline(puzzle.dataset_mib, puzzle.cache_mib), stages.batch_for(context, INLINE_BATCH)
    in_l2 = replace(inline, cache_mib=SMALL_CACHE_MIB)
    return [
        stages.case(context, inline, batch, name="inline", rest=True),
        stages.case(context, in_l2, batch, name="inline in L2", rest=True),
    ]


def derive(context: Context, rows: Sequence[Measurement]) -> Iterator[Measurement]:
    yield from stages.derive(context, rows)
    if context.group == "inline":
        for name in INLINE_CASES:
            inline = [row for row in rows if row.case == name]
            if inline:
                yield ratio(f"{name} over raw", inline, stages.own(rows, "raw"))


def miner(context: Context) -> Miner:
    return PuzzleMiner(context, V1(*stages.sizes(context, vectors.V1)), BATCH, reference.EPOCH_BLOCKS)
