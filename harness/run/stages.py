"""Running one stage. This happens in a process of its own, which a kernel may hang or crash."""

import gc
import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec

from gpubench.harness.backends.registry import Choice, Lane
from gpubench.harness.faults import CompileError, DeviceError, Skip
from gpubench.harness.measure import background, recompile, telemetry
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial, ended_by
from gpubench.harness.mining import serve
from gpubench.harness.pack import Absent, Case, Context, Variant
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.schema import ALL, Measurement, usual_name
from gpubench.harness.run.attempts import WHOLE_CASE
from gpubench.harness.run.executor import Job
from gpubench.harness.spec.request import Pack
from gpubench.harness.spec.settings import Settings
from gpubench.text import plain

_sensor = cache(telemetry.sensor)


class _Step(NamedTuple):
    """`blank` is the row that stands for the step if it gives no other."""

    blank: Measurement
    run: Callable[[], Iterable[Measurement]]
    lane: Lane | None = None


def prepare(jobs: list[Job], choice: Choice, send: Callable[[str, Any], None]) -> None:
    """Listing a pack's cases starts its compiles. They go on in the background while its LIBRARIES are imported."""
    # A back end on request waits for its stage: Vulkan's process would sit on the card, and count as a neighbour.
    for job in jobs:
        StageRunner(job, replace(choice, unsought=[]), send).steps()
    with _importing():
        for pack in (pack for job in jobs for pack in job.packs if choice.first.info.kind == "gpu"):
            with suppress(Exception):  # a row will say why
                for name in getattr(pack.module(), "LIBRARIES", ()):
                    importlib.import_module(name)
                    send("alive", 0)
    if jobs[0].stage.kind != "gate":  # a gate times nothing, so the compiles can go on under it
        background.finish(partial(send, "alive", 0))


@contextmanager
def _importing() -> Iterator[None]:
    """Modules are never garbage. PyTorch's alone would add a tenth of a second to the collection after each case."""
    known = len(sys.modules)
    yield
    if len(sys.modules) > known:
        gc.collect()
        gc.freeze()


class StageRunner:
    """Sends `log`, `alive`, `pending`, `begin`, `part`, `left out`, `row` and `end`. Raises if the device is lost."""

    def __init__(self, job: Job, choice: Choice, send: Callable[[str, Any], None]) -> None:
        self.job, self.stage, self.choice, self.send = job, job.stage, choice, send
        self.log: Callable[[str], None] = partial(send, "log")
        self._attempt = partial(job.attempts.running, tell=partial(send, "part"))

    def clock(self) -> float:
        return time.monotonic() - self.job.zero

    def steps(self) -> list[_Step]:
        if self.job.derive_from is not None:
            return [step for pack in self.job.packs for step in self._derivations(pack, self.job.derive_from)]
        # Listing every case first lets the packs compile in the background while earlier ones are set up.
        return [step for pack in self.job.packs for step in self._steps(pack)]

    def run(self) -> None:
        steps = [step for step in self.steps() if not self.job.attempts.is_done(step.blank)]
        self.send("pending", [step.blank for step in steps])
        while steps:
            self._take(steps.pop(0))
            gc.collect()
        for lane in self.choice.everything:
            if self.stage.on == "devices" and self.choice.is_extra(lane.info.backend):
                lane.close()  # a process of its own would pass for a neighbour in later stages

    def _begin(self, blank: Measurement) -> None:
        self.send("begin", blank)
        self.job.attempts.begin(blank)

    def _take(self, step: _Step) -> None:
        blank = step.blank
        self._begin(blank)
        try:
            for row in step.run():
                row.stage = "gate" if row.stage == "gate" else blank.stage
                row.pack, row.backend = blank.pack, row.backend or blank.backend
                if row.stage == blank.stage:
                    row.detail = {**blank.detail, **row.detail}
                self.send("row", _portable(row))
        except Exception as error:
            cause = self._unusable(blank.pack, step.lane, error) or error
            if isinstance(cause, DeviceError):
                raise
            self.send("row", _portable(ended_by(cause, blank, self.log)))
        self.send("end", None)

    def _unusable(self, pack: str, lane: Lane | None, error: Exception) -> Exception | None:
        """A second driver that lists the card but can compile nothing is as good as absent. Containers have these."""
        if lane is None or lane is self.choice.first:
            return None
        if self.choice.is_extra(lane.info.backend):
            return (
                Skip(str(error)) if isinstance(error, CompileError) else self._leave_out(pack, lane, WHOLE_CASE, error)
            )
        # Once a kernel has run, a fault may be that kernel's doing, and must not pass for a skip.
        if (lane.opened and not isinstance(error, CompileError)) or not lane.defect:
            return None
        return Skip(f"the {lane.info.backend} driver of {lane.info.name} does not work: {lane.defect}")

    def _leave_out(self, pack: str, lane: Lane, variant: str, error: Exception) -> Exception:
        if isinstance(error, Skip):
            return error
        row = Measurement(stage="", pack=pack, case=ALL, variant=variant, backend=lane.info.backend, status="failed")
        ended_by(error, row, lambda text: None)
        if self.job.attempts.leave_out(row):
            self.send("left out", _portable(row))
        return Skip(f"it is experimental, and was left out after this fault: {row.reason}")

    def _blank(self, pack: Pack, backend: str, case: str = ALL, **detail: Any) -> Measurement:
        return Measurement(
            stage=self.stage.name,
            pack=pack.name,
            case=case,
            backend=backend,
            status="skipped",
            detail=from_pack(detail),
        )

    def _context(self, pack: Pack, lane: Lane, group: str) -> Context:
        lane.device.activate()
        return Context(lane.device, pack.folder, self.job.profile, self._settings(pack), group, self.log, self._attempt)

    def _settings(self, pack: Pack) -> Settings:
        # The client turns a --set that is a credential into a secret.
        secrets = {name: os.environ[name] for name in self.job.request.secret}
        return pack.settings(
            Settings(Settings.parse(self.job.request.set) | secrets), self.stage.effort(self.job.profile)
        )

    def _wanted(self, pack: Pack, case: str | None = None) -> bool:
        only = self.job.request.only
        names = [self.stage.name, pack.name, *([case, usual_name(case)] if case else [])]
        return only is None or plain(only) in map(plain, names)

    def _steps(self, pack: Pack) -> Iterator[_Step]:
        first = self.choice.first.info.backend
        self._begin(self._blank(pack, first))
        if self.stage.kind == "recompile":
            yield from self._recompile_steps(pack)
        elif self.stage.kind == "serve":
            if self._wanted(pack):
                yield _Step(self._blank(pack, first, "ready"), partial(self._serve, pack))
        else:
            for lane in self.choice.on(self.stage.on):
                blank = self._blank(pack, lane.info.backend)
                self._begin(blank)
                try:
                    with self._attempt(WHOLE_CASE) if self.choice.is_extra(lane.info.backend) else nullcontext():
                        yield from self._case_steps(pack, lane)
                except Exception as error:
                    yield _Step(blank, partial(_raise, error), lane)
            for backend, why in self.choice.lacking(self.stage.on).items() if self._wanted(pack) else ():
                yield _Step(self._blank(pack, backend), partial(_raise, Skip(why)))

    def _case_steps(self, pack: Pack, lane: Lane) -> Iterator[_Step]:
        if lane.info.backend in pack.manifest.not_on:
            if self._wanted(pack):
                raise Skip(f"{pack.name} does not run on {lane.info.backend}")
            return
        names = Counter[str]()
        with _importing():
            module = pack.module()
        for group in self.stage.groups:
            for case in module.cases(self._context(pack, lane, group)):
                if not self._wanted(pack, case.name):
                    continue
                # Rows are filed by their case, so two sizes under one name would show as the better of them.
                names[case.name] += 1
                if names[case.name] > 1 and self.stage.kind != "gate":
                    case = replace(case, name=f"{case.name} #{names[case.name]}")
                blank = self._blank(pack, lane.info.backend, case.name, **case.detail)
                blank.unit, blank.better = case.unit.name, case.unit.better
                if case.file and self.stage.kind != "gate":
                    blank.detail["file"] = case.file
                if lane not in self.choice.lanes:
                    blank.detail["device"] = lane.info.name
                yield _Step(blank, partial(self._case, pack, lane, case), lane)

    def _case(self, pack: Pack, lane: Lane, case: Case) -> Iterator[Measurement]:
        if extra := self.choice.is_extra(lane.info.backend):
            case = replace(case, variants=partial(_as_experiments, case.variants))
        with self._attempt(WHOLE_CASE) if case.queue or extra else nullcontext():
            yield from self._trial(pack, lane, case)

    def _trial(self, pack: Pack, lane: Lane, case: Case) -> Iterator[Measurement]:
        info, gate_only = lane.info, self.stage.kind == "gate"
        sensor = _sensor(info.vendor, info.uuid, info.pci_bus) if self.stage.kind == "sustain" else telemetry.Sensor()
        bench = Bench(lane.device, self.clock, lambda: sensor.read(0).celsius, self.log, lambda: self.send("alive", 0))
        bench.attempt, bench.leave_out = self._attempt, partial(self._leave_out, pack.name, lane)
        trial = Trial(case, bench, own_only=gate_only)
        if gate := trial.gate():
            if lane not in self.choice.lanes:
                gate.detail["device"] = info.name
            yield gate
        if not gate_only:
            effort = self.stage.effort(self.job.profile)
            yield from trial.measure(Pace.of(effort, self.job.profile, self.stage.kind == "sustain"))

    def _recompile_steps(self, pack: Pack) -> Iterator[_Step]:
        for name, compiler in recompile.COMPILERS.items():
            if self._wanted(pack, name):
                blank = self._blank(pack, compiler.backend, name, file=compiler.file)
                blank.unit, blank.better = "ms", "lower"
                lane = next((lane for lane in self.choice.lanes if lane.info.backend == compiler.backend), None)
                yield _Step(blank, partial(self._recompile, pack, name, lane), lane)

    def _recompile(self, pack: Pack, name: str, lane: Lane | None) -> Iterable[Measurement]:
        if lane is None:
            raise Skip(self.choice.absent[recompile.COMPILERS[name].backend])
        pack.require_hook("recompile")
        context = self._context(pack, lane, self.stage.groups[0])
        return recompile.measure(name, lane.device, partial(pack.module().fresh, context), self.log)

    def _serve(self, pack: Pack) -> Iterable[Measurement]:
        pack.require_hook("serve")
        return serve.measure(pack, self._context(pack, self.choice.first, "main"), self.job.request.device)

    def _derivations(self, pack: Pack, rows: list[Measurement]) -> Iterator[_Step]:
        mine = [row for row in rows if row.pack == pack.name and row.stage != "gate"]
        measured = any(row.stage == self.stage.name and row.status == "ok" for row in mine)
        if measured and hasattr(pack.module(), "derive"):
            for group in self.stage.groups:
                derive = partial(pack.module().derive, self._context(pack, self.choice.first, group), mine)
                yield _Step(self._blank(pack, self.choice.first.info.backend), derive)


def _as_experiments(variants: Callable[[], Iterable[Variant | Absent]]) -> Iterator[Variant | Absent]:
    for each in variants():
        if isinstance(each, Variant):
            each.experimental = True
        yield each


def _raise(error: Exception) -> Iterable[Measurement]:
    raise error


def _portable(row: Measurement) -> Measurement:
    """Plain JSON values: a pack may leave numpy scalars in a row."""
    text = msgspec.json.encode(row, enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    row = msgspec.json.decode(text, type=Measurement)
    if row.status == "ok" and row.value is None:
        row.status, row.reason = "failed", "the figure is not a finite number"
    return row
