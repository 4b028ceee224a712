"""Many runs, each reduced to what a history or a report needs: where it came from, and its own figures."""

import gc
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec import Struct

from gpubench.bench.results.figures import (
    Benchmark,
    better,
    card_name,
    chosen_backend,
    commit,
    joined,
    machine,
    number,
    standing,
    timer,
    trouble,
)
from gpubench.bench.results.folder import Result, find_records, read
from gpubench.bench.results.table import clipped
from gpubench.harness.record.schema import Better, Measurement, Run

BATCH = 100  # records; fewer are read sooner than a process starts
MAX_PROCESSES = 8

T = TypeVar("T")


class Work(NamedTuple):
    """A benchmark under the flags that may change it. Figures are only ever compared within one."""

    pack: str
    stage: str
    case: str
    flags: str

    def __str__(self) -> str:
        return _title(self)


class Figure(Struct, array_like=True, gc=False):
    """One of the pack's own rows."""

    variant: str
    value: float | None  # None where it failed
    unit: str
    better: Better | None
    method: str
    row: int  # its place among the run's measurements
    findings: tuple[str, ...]  # their kinds
    on_host: bool
    control: str  # a competitor or ceiling that was measured beside it
    control_value: float


class Summary(Struct, gc=False):
    path: Path
    name: str
    card: str
    suite: str
    started: str
    machine: str
    pod: str
    commit: str
    dirty: bool
    revision: str  # the commit for a reader, or else the time
    bundle: str
    baseline: bool  # the old side of an --against
    label: str
    status: str
    trouble: str
    usd_per_hour: float | None
    cost_usd: float | None
    works: dict[Work, list[Figure]]

    @property
    def version(self) -> str:
        """Equal for runs of the same sources. A run that says nothing of its sources stands alone."""
        return self.commit if self.commit and not self.dirty else f"{self.commit}+{self.bundle or self.name}"


def digest(places: Iterable[Path], reduce: Callable[[Result], T], damaged: list[str]) -> list[T]:
    """`reduce` of every readable run, on several cores. No process holds more than one record at a time."""
    paths = list(dict.fromkeys(path for place in places for path in find_records(place.resolve())))
    batches = [paths[start : start + BATCH] for start in range(0, len(paths), BATCH)]
    if len(batches) <= 1:
        done = [_digest(reduce, paths)]
    else:
        # Records hold no cycles, and looking for some among millions of new objects takes a fifth of the time.
        gc.disable()
        try:
            with ProcessPoolExecutor(min(len(batches), os.cpu_count() or 1, MAX_PROCESSES), None, gc.disable) as pool:
                done = list(pool.map(partial(_digest, reduce), batches))
        finally:
            gc.enable()
    damaged += [problem for _, problems in done for problem in problems]
    return [each for reduced, _ in done for each in reduced]


def _digest(reduce: Callable[[Result], T], paths: list[Path]) -> tuple[list[T], list[str]]:
    damaged: list[str] = []
    return [reduce(result) for result in read(paths, damaged)], damaged


def summarise(result: Result, places: dict[Work, list[int]] | None = None) -> Summary:
    """`places` are its `works`, if the caller has them already."""
    run = result.run
    return Summary(
        path=result.path,
        name=clipped(result.name),
        card=card_of(run),
        suite=clipped(run.suite),
        started=clipped(run.started, 40),
        machine=machine(run),
        pod=f"{machine(run)} {run.rental.get('pod_id')}",
        commit=clipped(str(run.bundle.get("commit") or ""), 80),
        dirty=bool(run.bundle.get("dirty")),
        revision=clipped(commit(run) or run.started[:16].replace("T", " ") or result.name, 80),
        bundle=clipped(str(run.bundle.get("sha256") or ""), 80),
        baseline=bool(run.bundle.get("baseline")),
        label=clipped(run.label),
        status=standing(run),
        trouble=clipped(trouble(run)),
        usd_per_hour=number(run.rental.get("usd_per_hour")),
        cost_usd=number(run.rental.get("cost_usd")),
        works={work: _figures(run, rows) for work, rows in (places or works(run)).items()},
    )


def card_of(run: Run) -> str:
    name = clipped(card_name(run), 80).removeprefix("NVIDIA ").removeprefix("GeForce ")
    count = number(run.rental.get("gpu_count"))
    return f"{count:.0f} x {name}" if count and count > 1 else name


def works(run: Run) -> dict[Work, list[int]]:
    """The places of the run's rows, by work. The gate's rows count checks, and are no figures."""
    cut = run.arguments.index("--") if "--" in run.arguments else len(run.arguments)
    flags = tuple(sorted(flag[6:] for flag in run.arguments[:cut] if flag.startswith(("--set=", "--env="))))
    if backend := chosen_backend(run):
        flags += (backend,)
    flags += ("quick",) * (run.profile == "quick")
    # Every bare command in a folder has that folder's name for its pack.
    if command := run.arguments[cut:]:
        flags += (shlex.join(command),)
    found = defaultdict(list)
    for index, row in enumerate(run.measurements):
        if row.stage != "gate":
            found[_work(row.pack, row.stage, row.case, flags)].append(index)
    return dict(found)


@cache
def _work(pack: str, stage: str, case: str, flags: tuple[str, ...]) -> Work:
    """`--pack` calls its one stage raw, where a suite may name it after the pack."""
    stage = "" if stage in ("raw", pack) else stage
    unsaid = (flag for flag in flags if f" {flag} ".lower() not in f" {case} ".lower())
    return Work(pack, stage, case, " ".join(unsaid))


@cache
def _title(work: Work) -> str:
    name = str(Benchmark(work.stage, work.pack, work.case))
    return clipped(f"{name} [{work.flags}]" if work.flags else name, 240)


def method(row: Measurement) -> str:
    """Figures that were timed in different ways are never compared."""
    return "sustained" if "warm_up" in row.detail else timer(row)


def _figures(run: Run, indices: list[int]) -> list[Figure]:
    rows, backend = run.measurements, run.device.get("backend")
    others = [rows[index] for index in indices if rows[index].role in ("competitor", "ceiling")]
    control = _control(others) if others else None
    beside = (control.variant or control.role, control.value or 0) if control else ("", 0.0)
    found = []
    for index in indices:
        row = rows[index]
        if row.role == "own" and row.status != "skipped" and "device" not in row.detail:
            # The winner of a trial stands for the pack, whichever it was this time.
            variant = "" if "trial" in row.detail else row.variant or ""
            if row.backend != backend:
                variant = joined([variant, row.backend])
            kinds = tuple(each.kind for each in row.findings) if row.findings else ()
            on_host = bool(row.detail.get("on_host"))
            found.append(
                Figure(variant, row.value, row.unit or "", better(row), method(row), index, kinds, on_host, *beside)
            )
    return found


def _control(rows: list[Measurement]) -> Measurement | None:
    """Chosen by name and not by speed, so that every run chooses the same one."""
    usable = [row for row in rows if (row.value or 0) > 0 and "device" not in row.detail]
    return min(usable, key=lambda row: (row.role != "competitor", row.variant or ""), default=None)
