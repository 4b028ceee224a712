"""Squaring modulo 2^p - 1, as GIMPS's PRP and Lucas-Lehmer tests do. See docs/suites/mersenne.md."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpubench.harness.pack import Absent, Case, Context, Measurement, Mismatch, Settings, Skip, Unit, Variant, ratio
from gpubench.harness.record.detail import any_key
from gpubench.packs.common.competitors import Library, competitor
from gpubench.packs.mersenne import integers, jobs, lengths, shapes, vendor
from gpubench.packs.mersenne.chain import Chain
from gpubench.packs.mersenne.jobs import Job
from gpubench.packs.mersenne.laps import STRIDE, Laps
from gpubench.packs.mersenne.transform import Transform

UNIT = Unit("us", 1e-6)
# Short enough for a CPU at any length, and long enough to fill the longest transform.
_SMALL = Job.of("ll", 9941, 40)


def validate(settings: Settings) -> None:
    jobs.requested(settings, quick=False)


def names(settings: Settings) -> list[str]:
    return [f"M{job.exponent}" for quick in (False, True) for job in jobs.requested(settings, quick)]


def cases(context: Context) -> Iterator[Case]:
    if not context.device.info.f64:
        raise Skip(f"{context.device.info.name} has no double precision")
    once = bool(context.settings)
    for job in jobs.requested(context.settings, context.quick) if once else jobs.defaults(context.quick):
        transform = _transform(context, job.length)
        yield Case(
            f"M{job.exponent}",
            UNIT,
            job.iterations if once else STRIDE,
            partial(_requested if once else _default, context, job, transform),
            once=once,
            detail={"test": job.test, "exponent": job.exponent, "iterations": job.iterations},
        )


def derive(context: Context, rows: Sequence[Measurement]) -> Iterator[Measurement]:
    for case in dict.fromkeys(row.case for row in rows if row.role == "own"):
        own, library = ([row for row in rows if (row.case, row.role) == (case, role)] for role in ("own", "competitor"))
        best = Measurement.best(own)
        if best is None or best.value is None:
            continue
        hours = best.value * UNIT.scale * any_key(best.detail)["exponent"] / 3600
        whole = Measurement(stage="", pack="", case=f"{case} whole test", status="ok", value=hours, unit="h")
        whole.better, whole.role, whole.findings, whole.answer = "lower", "derived", best.findings, best.answer
        yield whole
        if Measurement.best(library):
            yield ratio(f"{case} gain over {library[0].variant}", library, own)


def _transform(context: Context, length: int) -> Transform:
    return Transform(context.device, shapes.choose(length, context.device.info))


def _kinds(context: Context) -> list[str]:
    """Fastest first. The fused kernel's blocks wait for their neighbours, which would idle all but one CPU core."""
    return ["fused", "split"] if context.device.info.kind == "gpu" else ["split"]


def _default(context: Context, job: Job, transform: Transform) -> Iterator[Variant | Absent]:
    for kind in _kinds(context):
        build = partial(transform.chain, fused=kind == "fused")
        laps = Laps(build(job), job, context.log)
        known = [_SMALL, Job.of("ll", 22679, 100)]
        if context.profile == "full":
            known.append(replace(job, test="ll", iterations=10000))
        gate = partial(_gate, context, build, known)
        yield Variant(kind, laps.launch, laps.check, laps.reset, gate, detail=laps.detail)
    yield _baseline(context, job)


def _baseline(context: Context, job: Job) -> Variant | Absent:
    made: list[Laps] = []

    def build(library: Library) -> Callable[[], None]:
        made.append(Laps(vendor.chain(context.device, job, partial(vendor.cufft, library)), job, context.log))
        return made[0].launch

    variant = competitor(context.device, "cuFFT", build, lambda: made[0].check(), lambda: made[0].reset())
    if isinstance(variant, Variant):
        made[0].detail = variant.detail
    return variant


def _gate(context: Context, build: Callable[[Job], Chain], known: Sequence[Job]) -> Iterator[str]:
    """Small exponents too run at the case's own length, through the very kernels that are timed."""
    for job in known:
        chain = build(job)
        chain.run(job.iterations, context.log)
        yield f"{job} matches {_verify(context, job, chain.number.length, chain.residue())}"


def _requested(context: Context, job: Job, transform: Transform) -> Iterator[Variant]:
    kind = _kinds(context)[0]
    build = partial(transform.chain, fused=kind == "fused")
    chain = build(job)
    detail: dict[str, Any] = {}

    def check() -> str:
        residue = chain.residue()
        detail.update(chain.number.describe(), checked_against=_verify(context, job, job.length, residue))
        return integers.res64(residue)

    launch = partial(chain.run, job.iterations, context.log)
    yield Variant(kind, launch, check, chain.forget, partial(_gate, context, build, [_SMALL]), detail=detail)


def _verify(context: Context, job: Job, length: int, residue: int) -> str:
    """Holds a residue to the best witness that there is, and names it."""
    if job.published:
        witness, wanted, residue = "the published residue", int(job.published, 16), residue & (1 << 64) - 1
    elif integers.is_quick(job):
        witness, wanted = "Python's integers", integers.term(job)
    else:
        # As in GIMPS's double checks, other words and weights make the same error twice all but impossible.
        other = next(each for each in lengths.fitting(job.exponent) if each != length)
        witness = f"a second run in {lengths.name(other)} words"
        context.log(f"M{job.exponent}: checking by {witness}")
        chain = _transform(context, other).chain(job, fused=_kinds(context)[0] == "fused")
        chain.run(job.iterations, context.log)
        wanted = chain.residue()
    if residue != wanted:
        raise Mismatch(
            f"{job} in {lengths.name(length)} words differs from {witness}: "
            f"it ends in {integers.res64(residue)}, against {integers.res64(wanted)}"
        )
    return witness
