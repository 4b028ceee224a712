"""The rate that a hash would reach if its dependent random reads were all it did, on the same dataset."""

import random
from functools import partial

import numpy as np

from gpubench.harness.backends.device import Info
from gpubench.harness.backends.source import Defines
from gpubench.harness.pack import Buffer, Device, Program, Variant, expect
from gpubench.packs.igneumhash.puzzle import FOLDER, Puzzle
from gpubench.packs.igneumhash.reference import GOLDEN, LANES, Words

SOURCE = [FOLDER / "lanes.h", FOLDER / "chase.cl"]
THREADS = 128
THREAD_READS = 256  # so many that writing the sums costs a thousandth of the traffic
_WORD = 0xFFFFFFFF


def shapes(item_bytes: int, info: Info) -> dict[int, Defines]:
    """By the number of chains that a thread follows at once."""
    common = {"ITEM_BYTES": item_bytes, "THREADS": THREADS, "THREAD_READS": THREAD_READS}
    return {chains: common | {"CHAINS": chains} for chains in ((1, 2, 4) if info.kind == "gpu" else (4,))}


def compile_chases(device: Device, puzzle: Puzzle) -> dict[int, Program]:
    return {chains: device.compile(SOURCE, each) for chains, each in shapes(puzzle.item_bytes, device.info).items()}


class Chase:
    def __init__(self, device: Device, puzzle: Puzzle, table: Buffer, batch: int) -> None:
        self._device, self._puzzle, self._table = device, puzzle, table
        self._programs = compile_chases(device, puzzle)
        self._width = 1 if puzzle.item_bytes == 4 else LANES
        self._mask = table.nbytes // puzzle.item_bytes - 1
        self._groups = -(-batch * puzzle.reads // (THREAD_READS * THREADS)) * THREADS
        self._sums = device.alloc(4 * self._groups * self._width)
        self._salt = 0

    def fastest(self) -> Variant:
        chains = min(self._programs, key=self._seconds)
        hashes = self._groups * THREAD_READS / self._puzzle.reads
        return Variant(
            name=f"random reads x{chains}",
            launch=partial(self._launch, chains),
            check=partial(self._check, chains),
            reset=partial(self._sums.fill, 0),
            role="ceiling",
            work=hashes,
            moved_bytes=self._puzzle.moved_bytes(hashes, self._device.info),
        )

    def _seconds(self, chains: int) -> float:
        return min(self._device.time(partial(self._launch, chains)).device_s for _ in range(2))

    def _launch(self, chains: int) -> None:
        self._salt = random.getrandbits(32)
        arguments = (self._table, self._sums, np.uint32(self._mask), np.uint32(self._salt))
        self._programs[chains].kernel("chase")(self._groups * self._width // THREADS, THREADS, *arguments)

    def _check(self, chains: int) -> None:
        for group in (0, random.randrange(self._groups), self._groups - 1):
            items = [self._follow(group * chains + n, THREAD_READS // chains) for n in range(chains)]
            wanted = np.sum(items, axis=(0, 1, 3), dtype=np.uint32)
            got = self._sums.read(np.uint32, self._width, group * self._width)
            expect(f"the sums of random-read group {group}", got, wanted)

    def _follow(self, chain: int, reads: int) -> list[Words]:
        """The items that a chain reads, each cut into its threads' parts."""
        x, words, items = self._salt, self._puzzle.item_bytes // 4, []
        for _ in range(reads):
            x = (x + chain) * int(GOLDEN) & _WORD
            x ^= x >> 15
            item = self._table.read(np.uint32, words, (x & self._mask) * words)
            x ^= int(item[0])
            items.append(item.reshape(self._width, -1))
        return items
