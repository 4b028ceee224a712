"""The second pack: a closed-form dataset, 128 dependent loads of 4 bytes, and a program drawn from the hour."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpubench.harness.backends.device import Info
from gpubench.harness.backends.source import Defines, Source
from gpubench.harness.pack import Buffer, Case, Context, Device, Fresh, Miner, expect
from gpubench.packs.hourly import hourly_reference as reference
from gpubench.packs.igneumhash import stages
from gpubench.packs.igneumhash.miner import PuzzleMiner, fresh_program
from gpubench.packs.igneumhash.puzzle import FOLDER, MAX_HEIGHT, Puzzle, Shape
from gpubench.packs.igneumhash.reference import Words
from gpubench.packs.igneumhash.stages import derive as derive
from gpubench.packs.igneumhash.stages import names as names
from gpubench.packs.igneumhash.stages import validate as validate

HERE = Path(__file__).parent
HEADERS = [FOLDER / "lanes.h", FOLDER / "output.h", HERE / "scramble.h"]
HOUR = 499_656  # since 1970: the first of 2027. Pinned, so that cards compare
DATASET_MIB = 1024
BATCH = 1 << 24
THREADS = 128
SAMPLED_RUNS, RUN_WORDS = 64, 1024

_EXPRESSIONS = {
    "add": "r[{to}] + rol32(r[{source}], {turn}) + {imm}u",
    "sub": "r[{to}] - rol32(r[{source}], {turn}) - {imm}u",
    "xor": "r[{to}] ^ rol32(r[{source}], {turn}) ^ {imm}u",
    "mul": "r[{to}] * {imm}u + rol32(r[{source}], {turn})",
}


@dataclass(frozen=True)
class Hourly(Puzzle):
    dataset_mib: int
    hour: int = HOUR

    @property
    def item_bytes(self) -> int:
        return 4

    @property
    def reads(self) -> int:
        return reference.LOADS

    def detail(self) -> dict[str, int]:
        return {"dataset_mib": self.dataset_mib, "hour": self.hour}

    def at(self, height: int) -> Puzzle:
        return replace(self, hour=height)

    def shares_table(self, other: Puzzle) -> bool:
        return other == self

    def reference(self, header: bytes, nonces: Sequence[int]) -> list[bytes]:
        return reference.trace(self.hour, self.dataset_mib, header, nonces)[0]

    def job(self, header: bytes) -> Words:
        return np.frombuffer(header + (self.table_bytes // 4 - 1).to_bytes(4, "little"), "<u4")

    def shapes(self, info: Info) -> list[Shape]:
        return [Shape(f"{THREADS}x1", THREADS, THREADS, {"THREADS": THREADS})]

    def needs_rests(self, info: Info) -> bool:
        """Far past the L2 it only waits for memory: an H100 then draws two thirds of its limit."""
        return not 0 < 4 * info.l2_bytes < self.table_bytes

    def search_source(self) -> Source:
        lines = ["DEVICE void run_pass(u32 *r, GLOBAL const u32 *RESTRICT dataset, u32 mask) {"]
        for step, operations in enumerate(reference.program(self.hour)):
            lines.append(f"    LOAD({step % 8}, {(step + 1) % 8});")
            lines += [f"    r[{each.to}] = {_EXPRESSIONS[each.name].format(**each._asdict())};" for each in operations]
        return [*HEADERS, HERE / "hourly.cl", "\n".join([*lines, "}\n"])]

    def build_source(self) -> tuple[Source, Defines]:
        return [*HEADERS, HERE / "fill.cl"], {}

    def build_table(self, device: Device) -> Buffer:
        dataset, blocks = device.alloc(self.table_bytes), self.table_bytes // 16 // THREADS
        device.compile(*self.build_source()).kernel("build")(blocks, THREADS, dataset, *reference.keys(self.hour))
        device.sync()
        return dataset

    def check_table(self, table: Buffer, *, whole: bool) -> Iterator[str]:
        for start in np.linspace(0, self.table_bytes // 4 - RUN_WORDS, SAMPLED_RUNS).astype(int).tolist():
            wanted = reference.dataset(self.hour, np.arange(start, start + RUN_WORDS).astype(np.uint32))
            expect(f"the dataset from word {start}", table.read(np.uint32, RUN_WORDS, start), wanted)
        yield f"dataset: {SAMPLED_RUNS * RUN_WORDS} words from first to last match the host reference"


def _puzzle(context: Context) -> Hourly:
    return Hourly(stages.dataset_mib(context.settings, stages.QUICK_DATASET_MIB if context.quick else DATASET_MIB))


def cases(context: Context) -> list[Case]:
    return stages.cases(context, _puzzle(context), [Hourly(size) for size in stages.sweep_sizes(context)], BATCH)


def fresh(context: Context) -> Fresh:
    return fresh_program(context, Hourly(dataset_mib=1, hour=random.randint(0, MAX_HEIGHT)))


def miner(context: Context) -> Miner:
    return PuzzleMiner(context, _puzzle(context), BATCH, period_blocks=1)
