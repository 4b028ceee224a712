"""RC5-72 key search. See docs/suites/rc5.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpubench.errors import GpubenchError
from gpubench.harness.pack import Absent, Case, Context, Failure, Measurement, Program, Settings, Unit, Variant, ratio
from gpubench.packs.rc5 import cipher
from gpubench.packs.rc5.search import MAX_COUNT, MAX_HITS, RSA_KEY, Job, Search

RATE = Unit("Gkeys/s", 1e9)
COUNT = {"gpu": 1 << 32, "cpu": 1 << 20}
BENCHMARK, SEARCH, GAIN = "RC5-72", "search", "own architecture gain"
OLDEST = "oldest target"


@dataclass(frozen=True)
class Core:
    """A kernel's shape, named as dnetc names its own."""

    pipes: int  # keys that a thread has in flight
    threads: int
    plain: bool = False  # leave NVIDIA's register banks and pipes to the compiler

    @property
    def name(self) -> str:
        return f"{self.pipes}-pipe {self.threads}-thd{' plain' if self.plain else ''}"


DEFAULT = Core(2, 128)
CORES = tuple(Core(pipes, threads) for pipes in (1, 2, 4) for threads in (64, 128, 256))
QUICK_CORES = (Core(1, 64), DEFAULT, Core(4, 256))


def validate(settings: Settings) -> None:
    _asked(settings, 1)


def _asked(settings: Settings, default_count: int) -> Job | None:
    """The search that --set names. Without a ciphertext, a key is planted in its range."""
    if not settings.keys() & {"plaintext", "ciphertext", "start", "count"}:
        return None
    start = int.from_bytes(settings.hex("start", cipher.KEY_BYTES), "big") if "start" in settings else 0
    count = settings.integer("count", min(default_count, cipher.KEYS - start), 1, 10**30)
    if start + count > cipher.KEYS:
        raise settings.refuse("count", f"runs past 2^72: only {cipher.KEYS - start} keys lie from {start:018x} on")
    if count > MAX_COUNT:
        raise settings.refuse("count", f"is over the limit of 2^{MAX_COUNT.bit_length() - 1} keys in one search")
    blocks = [settings.hex(key, cipher.BLOCK_BYTES) for key in ("plaintext", "ciphertext") if key in settings]
    if len(blocks) == 1:
        raise GpubenchError("A search needs both --set plaintext=HEX and --set ciphertext=HEX, of 16 hex digits each.")
    return Job(blocks[0], blocks[1], start, count) if blocks else Job.plant(start + count - 1, start, count)


def names(settings: Settings) -> list[str]:
    return [SEARCH if _asked(settings, 1) else BENCHMARK]


def cases(context: Context) -> Iterator[Case]:
    count = COUNT[context.device.info.kind]
    if job := _asked(context.settings, count):
        detail = {"start": f"{job.start:018x}", "count": job.count}
        yield Case(SEARCH, RATE, job.count, partial(_search, context, job), once=True, detail=detail)
    else:
        # The range starts on a thread's first key, as a work unit does, and holds the key of RSA's test contest.
        job = Job.plant(RSA_KEY, (RSA_KEY - count * 7 // 8) >> 8 << 8, count)
        yield Case(BENCHMARK, RATE, count, partial(_benchmark, context, job))


def _can_pin(context: Context) -> bool:
    """Whether the card has the two register banks that the kernel's PINNED is written for."""
    info = context.device.info
    return info.backend == "cuda" and int(info.arch.removeprefix("sm_")) >= 70


def program(context: Context, core: Core, arch: str | None = None) -> Program:
    pinned = _can_pin(context) and not core.plain
    defines = {"PIPES": core.pipes, "THREADS": core.threads, "PINNED": pinned, "MAX_HITS": MAX_HITS}
    return context.device.compile(context.folder / "search.cl", defines, arch=arch)


def _variant(search: Search, built: Program, core: Core, job: Job) -> Variant:
    kernel, detail = built.kernel("search"), {"compile": built.compile_line}

    def check() -> str | None:
        keys = [f"{key:018x}" for key in search.keys(job)]
        if len(keys) != 1:
            detail["note"] = f"these keys all fit: {', '.join(keys)}" if keys else "no key in this range fits"
        return keys[0] if keys else None

    launch, gate = partial(search.launch, kernel, core.threads, job), partial(search.gate, kernel, core.threads)
    return Variant(core.name, launch, check, search.poison, gate, detail=detail)


def _search(context: Context, job: Job) -> Iterator[Variant]:
    yield _variant(Search(context.device, context.log), program(context, DEFAULT), DEFAULT, job)


def _benchmark(context: Context, job: Job) -> Iterator[Variant | Absent]:
    cores = list(QUICK_CORES if context.quick else CORES)
    if _can_pin(context):
        cores.append(replace(DEFAULT, plain=True))
    programs = {core: program(context, core) for core in cores}
    oldest = _oldest_target(context)
    old_program = program(context, DEFAULT, oldest) if oldest else None
    search = Search(context.device, context.log)
    for core, built in programs.items():
        yield _variant(search, built, core, job)
    if not old_program:
        yield Absent(OLDEST, "OpenCL compiles for the device itself; only CUDA has older targets")
        return
    try:
        variant = _variant(search, old_program, DEFAULT, job)
    except Failure as error:  # it is PTX, which a driver older than the toolkit refuses though it runs the others
        yield Absent(OLDEST, str(error))
        return
    variant.detail["note"] = f"{DEFAULT.name} compiled for {oldest}"
    yield replace(variant, name=OLDEST, role="competitor")


def _oldest_target(context: Context) -> str | None:
    if context.device.info.backend != "cuda":
        return None
    from gpubench.harness.backends import nvrtc

    return nvrtc.architectures()[0]


def derive(context: Context, rows: Sequence[Measurement]) -> Iterator[Measurement]:
    rows = [row for row in rows if row.case == BENCHMARK and row.backend == context.device.info.backend]
    default = [row for row in rows if row.variant == DEFAULT.name]
    for title, among in (("default core", default), ("fastest core", [row for row in rows if row.role == "own"])):
        if best := Measurement.best(among):
            yield Measurement(
                stage="",
                pack="",
                case=title,
                variant=best.variant,
                status="ok",
                value=best.value,
                unit=best.unit,
                findings=best.findings,
                role="derived",
            )
    if rows:
        yield ratio(GAIN, default, [row for row in rows if row.variant == OLDEST])
