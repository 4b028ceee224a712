"""IgneumHash version 15: 256 reads of 256 bytes in 4 GiB, and a program that is redrawn every 300 blocks."""

import random
from dataclasses import dataclass, replace

from gpubench.harness.backends.device import Info
from gpubench.harness.backends.source import Source
from gpubench.harness.pack import Case, Context, Fresh, Miner, Settings
from gpubench.packs.igneumhash import reference, stages, vectors
from gpubench.packs.igneumhash.igneum import HEADERS, Igneum
from gpubench.packs.igneumhash.miner import PuzzleMiner, fresh_program
from gpubench.packs.igneumhash.puzzle import FOLDER, MAX_HEIGHT, Shape
from gpubench.packs.igneumhash.stages import derive as derive
from gpubench.packs.igneumhash.stages import validate as validate

BATCH = 1 << 21
# Many periods' programs narrow an address register, so that the L2 serves some reads and cards do not compare.
# Period 0 does so slightly. This one does not, and has a public vector.
PERIOD = 13

_EXPRESSIONS = {
    "add": "r[{a}] + r[{b}] + {imm}u",
    "sub": "r[{a}] - r[{b}] - {imm}u",
    "xor": "r[{a}] ^ r[{b}] ^ {imm}u",
    "rotl": "rol32(r[{a}], {imm}u % 32) ^ r[{b}]",
    "rotr": "ror32(r[{a}], {imm}u % 32) ^ r[{b}]",
    "mad": "r[{a}] * r[{b}] + {imm}u",
}


@dataclass(frozen=True)
class V15(Igneum):
    version = 15

    def detail(self) -> dict[str, int]:
        return super().detail() | {"period": self.period}

    def at(self, height: int) -> Igneum:
        return replace(super().at(height), period=height // reference.PERIOD_BLOCKS)

    def shapes(self, info: Info) -> list[Shape]:
        threads, resident = (128, 4) if info.vendor == "nvidia" else (64, 1)
        return [self.shape(threads, 1, resident, COMPACT=1)]

    def search_source(self) -> Source:
        lines = [
            f"    r[{operation.to}] = {_EXPRESSIONS[operation.name].format(**operation._asdict())};\n"
            for operation in reference.program(self.period)
        ]
        program = f"DEVICE void run_program(u32 *r) {{\n{''.join(lines)}}}\n"
        return [*HEADERS, FOLDER / "search.cl", FOLDER.with_name("igneum-v15") / "walk-v15.cl", program]


def names(settings: Settings) -> list[str]:
    return [*stages.names(settings), f"{stages.dataset_mib(settings, vectors.V15.dataset_mib)} MiB"]


def cases(context: Context) -> list[Case]:
    puzzle = V15(*stages.sizes(context, vectors.V15), period=PERIOD)
    puzzle.start_on_host()
    sweep = [replace(puzzle, dataset_mib=size) for size in stages.sweep_sizes(context)]
    found, first = stages.cases(context, puzzle, sweep, BATCH), replace(puzzle, period=0)
    if context.group == "gate" and first.public:
        # The vectors at the nonce's boundaries are published for period 0 only.
        name, batch = f"{first.dataset_mib} MiB, period 0", stages.batch_for(context, BATCH)
        found.append(stages.case(context, first, batch, name=name, whole=True))
    return found


def fresh(context: Context) -> Fresh:
    period = random.randint(1, MAX_HEIGHT // reference.PERIOD_BLOCKS)
    return fresh_program(context, V15(dataset_mib=1, cache_mib=1, period=period))


def miner(context: Context) -> Miner:
    return PuzzleMiner(context, V15(*stages.sizes(context, vectors.V15)), BATCH, reference.PERIOD_BLOCKS)
