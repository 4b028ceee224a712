"""The cases that the stages ask for, and the ratios that follow from them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

from gpubench.errors import unknown
from gpubench.harness.pack import MIB, Case, Context, Device, Measurement, Settings, Unit, Variant, ratio
from gpubench.harness.record.detail import any_key
from gpubench.packs.igneumhash.ceiling import Chase, compile_chases
from gpubench.packs.igneumhash.output import Output, compile_audit
from gpubench.packs.igneumhash.puzzle import Puzzle
from gpubench.packs.igneumhash.reference import Params
from gpubench.packs.igneumhash.search import Search, check_reference

MHASH = Unit("Mhash/s", 1e6)
SWEEP_MIB = (64, 128, 256, 512, 1024)
QUICK_SWEEP_MIB = (1, 2, 4)
QUICK_DATASET_MIB = 4
QUICK_CACHE_MIB = 2
MIN_BATCH = 128


def dataset_mib(settings: Settings, default: int) -> int:
    return settings.power_of_two("dataset_mib", default, 1, 16384)


def cache_mib(settings: Settings, default: int) -> int:
    return settings.power_of_two("cache_mib", default, 1, 1024)


def batch_setting(settings: Settings, default: int) -> int:
    return settings.integer("batch", default, MIN_BATCH, 1 << 26)


def validate(settings: Settings) -> None:
    dataset_mib(settings, 1)
    cache_mib(settings, 1)
    batch_setting(settings, MIN_BATCH)


def names(settings: Settings) -> list[str]:
    every = [1 << power for power in range(SWEEP_MIB[-1].bit_length())]
    return [f"{size} MiB" for size in ([dataset_mib(settings, 1)] if "dataset_mib" in settings else every)]


def sizes(context: Context, public: Params) -> tuple[int, int]:
    """The dataset's and the cache's, in MiB."""
    dataset, cache = (QUICK_DATASET_MIB, QUICK_CACHE_MIB) if context.quick else (public.dataset_mib, public.cache_mib)
    return dataset_mib(context.settings, dataset), cache_mib(context.settings, cache)


def batch_for(context: Context, full: int) -> int:
    """`full` nonces take an H100 about 50 ms."""
    shift = 13 if context.device.info.kind == "cpu" else 3 if context.quick else 0
    return batch_setting(context.settings, max(full >> shift, MIN_BATCH))


def sweep_sizes(context: Context) -> list[int]:
    """The procedure's five, and smaller ones to below half of the L2, where the cliff begins."""
    if "dataset_mib" in context.settings:
        return [dataset_mib(context.settings, 1)]
    sweep = list(QUICK_SWEEP_MIB if context.quick else SWEEP_MIB)
    while sweep[0] > 1 and 2 * sweep[0] * MIB >= context.device.info.l2_bytes:
        sweep.insert(0, sweep[0] // 2)
    return sweep


def cases(context: Context, puzzle: Puzzle, sweep: Sequence[Puzzle], full_batch: int) -> list[Case]:
    """The groups that all three packs have."""
    batch = batch_for(context, full_batch)
    match context.group:
        case "gate":
            return [case(context, puzzle, batch, whole=True)]
        case "main":
            return [case(context, puzzle, batch, ceiling=True)]
        case "lanes":
            return [case(context, puzzle, batch, rest=True)]
        case "sweep":
            for each in sweep:
                each.start_on_host()
            return [case(context, each, batch, rest=True, file=f"sweep-{each.dataset_mib}.txt") for each in sweep]
    raise unknown("group", context.group, ("gate", "main", "lanes", "sweep"))


def case(
    context: Context,
    puzzle: Puzzle,
    batch: int,
    *,
    name: str | None = None,
    whole: bool = False,
    ceiling: bool = False,
    rest: bool = False,
    file: str | None = None,
) -> Case:
    device = context.device
    # Compiling starts now, and goes on while the host builds a cache or another case runs.
    device.compile(*puzzle.build_source())
    for shape in puzzle.shapes(device.info):
        puzzle.compile(device, shape)
    compile_audit(device)
    if ceiling:
        compile_chases(device, puzzle)
    rest = rest and device.info.kind == "gpu" and puzzle.needs_rests(device.info)
    return Case(
        name=name or f"{puzzle.dataset_mib} MiB",
        unit=MHASH,
        work=batch,
        variants=partial(_variants, device, puzzle, batch, whole, ceiling, rest),
        choose=not whole,
        moved_bytes=puzzle.moved_bytes(batch, device.info),
        working_set_bytes=puzzle.table_bytes,
        file=file,
        detail={"batch": batch, **puzzle.detail()},
    )


def _variants(device: Device, puzzle: Puzzle, batch: int, whole: bool, ceiling: bool, rest: bool) -> Iterator[Variant]:
    table, output = puzzle.build_table(device), Output(device, batch)
    passed = [*check_reference(puzzle), *puzzle.check_table(table, whole=whole)]
    for shape in puzzle.shapes(device.info):
        search = Search(puzzle, shape, shape.kernel(puzzle.compile(device, shape)), table, output)
        gate = partial(_gate, passed, search, whole)
        keep = search.keep_and_rest if rest else search.keep
        detail = {"burst": True, "note": "burst rate, between rests"} if rest else {}
        hooks = search.launch, search.check, search.reset, gate, keep
        yield Variant(shape.name, *hooks, detail=detail)
        passed = []
    if ceiling:
        yield Chase(device, puzzle, table, batch).fastest()


def _gate(passed: list[str], search: Search, whole: bool) -> Iterator[str]:
    yield from passed
    yield from search.gate(whole=whole)


def own(rows: Sequence[Measurement], stage: str) -> list[Measurement]:
    return [row for row in rows if row.stage == stage and row.role == "own"]


def derive(context: Context, rows: Sequence[Measurement]) -> Iterator[Measurement]:
    if context.group == "sweep":
        yield from _sweep_ratios(own(rows, "sweep"))
    elif context.group == "lanes" and context.device.info.backend == "cuda":
        opencl, cuda = ([row for row in own(rows, "opencl") if row.backend == name] for name in ("opencl", "cuda"))
        yield ratio("OpenCL over CUDA", opencl, cuda)


def _sweep_ratios(rows: Sequence[Measurement]) -> Iterator[Measurement]:
    by_size: dict[int, list[Measurement]] = {}
    for row in rows:
        if "dataset_mib" in row.detail:
            by_size.setdefault(any_key(row.detail)["dataset_mib"], []).append(row)
    yield ratio("64 MiB over 1024 MiB", by_size.get(64, []), by_size.get(1024, []))
    if len(by_size) > 1:
        yield _cliff(dict(sorted(by_size.items())))


def _cliff(by_size: dict[int, list[Measurement]]) -> Measurement:
    """The fastest size over the largest, and the step of the sweep at which the rate falls most."""
    rates = {size: best.value for size, rows in by_size.items() if (best := Measurement.best(rows)) and best.value}
    detail: dict[str, Any] = {}
    if len(rates) > 1:
        small, large = max(pairwise(rates), key=lambda step: rates[step[0]] / rates[step[1]])
        detail = {"between": f"{small}-{large} MiB", "note": f"steepest from {small} to {large} MiB"}
    *smaller, largest = by_size.values()
    return ratio("cliff", list(chain(*smaller)), largest, **detail)
