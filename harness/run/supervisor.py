"""A run from start to end: it takes the stages in order and keeps the record, and never touches the device."""

import os
import signal
import time
from collections import Counter
from dataclasses import replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import IO, Any

from gpubench.errors import GpubenchError
from gpubench.harness.measure import findings, host, telemetry
from gpubench.harness.record import log, row
from gpubench.harness.record.schema import ALL, Measurement, StageRecord
from gpubench.harness.run import glance, ledger
from gpubench.harness.run.attempts import WHOLE_CASE, Attempts
from gpubench.harness.run.commands import Commands
from gpubench.harness.run.executor import Executor, Hung, Job, Lost
from gpubench.harness.run.folder import describe, result_line
from gpubench.harness.run.recorder import Recorder, Stopped, read_context
from gpubench.harness.spec.manifest import SILENCE_S, WALL_TIME, Stage
from gpubench.harness.spec.request import Pack, Plan, Request

# NVML's load is an average over up to a second, in which our own last run may still show.
LOAD_WINDOW_S = 1.1
MAX_HANGS = 3  # with nothing measured between them: then it is the card, and each wait is paid for

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(request: Request, plan: Plan, out: Path, zero: float) -> int:
    if (out / "run.json").exists():
        raise GpubenchError(f"{out} already holds a run. Give --out a new folder.")
    if missing := [name for name in plan.secrets if not os.environ.get(name)]:
        raise GpubenchError(f"The secret {missing[0]} is not set in this shell. Export it.")
    os.environ.update(plan.env)
    out.mkdir(parents=True, exist_ok=True)
    handlers = {number: signal.getsignal(number) for number in _STOPS}
    try:
        _on_stop(_interrupt)
        with (out / "log.txt").open("ab", buffering=0) as file:
            return Supervisor(request, plan, out.resolve(), zero, file).conduct()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _on_stop(handler: Any) -> None:
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    """Once only: a second signal must not cut short the saving of what the first one left."""
    _on_stop(signal.SIG_IGN)
    raise KeyboardInterrupt


class Supervisor:
    def __init__(self, request: Request, plan: Plan, out: Path, zero: float, file: IO[bytes]) -> None:
        self.request, self.plan, self.zero, self.context = request, plan, zero, read_context()
        self.recorder = recorder = Recorder(request, plan, self.context, out, zero, file)
        self.run, self.folder, self.clock, self.save = recorder.run, recorder.folder, recorder.clock, recorder.save
        self.say, self.log = recorder.journal.say, recorder.journal.log
        self.executor: Executor | None = None
        self.commands: Commands | None = None
        self.sampler: telemetry.Sampler | None = None
        self._hangs = 0
        self._left_out = Attempts().left_out
        self._told: set[str | None] = set()  # reasons

    def conduct(self) -> int:
        run = self.run
        try:
            self._start()
            code = self._stages()
        except KeyboardInterrupt:
            run.status, run.reason, code = "interrupted", "The run was interrupted.", 130
        except GpubenchError as error:
            run.status, code = "failed", 1 if isinstance(error, Stopped) else 2
            run.reason = self.recorder.journal.mask.text(str(error))
        finally:
            _on_stop(signal.SIG_IGN)
            self._stop_executor()
            if self.commands:
                self.commands.close()
            if self.sampler:
                self.sampler.stop()
        if run.lost and not code:
            run.status, run.reason, code = "failed", f"{run.lost[0].path} is lost: {run.lost[0].reason}.", 1
        for stage, state in zip(self.plan.suite.stages, run.stages, strict=True):
            if state.status in ("pending", "running"):
                state.status, state.reason = "failed" if state.status == "running" else "skipped", run.reason
                self._keep_rows(stage, run.reason or "")
        run.host["harness_peak_bytes"] = host.peak_bytes()
        while self.folder.make_room():
            pass
        try:
            self.save()
        except Stopped as error:  # the terminal still gets the row
            run.status, run.reason, code = "failed", str(error), 1
            run.row = row.cells(run, self.plan.suite.columns)
        for warning in [
            *run.warnings,
            *(f"nothing filled {slip}" for slip in row.unmatched(run, self.plan.users_columns)),
        ]:
            self.say(f"Warning: {warning}")
        told = {each.reason for each in run.measurements if each.status == "failed"} & self._told
        if run.reason and not any(each and run.reason.endswith(each) for each in told):
            self.say(f"error: {run.reason}")
        self.say(result_line(run))
        return code

    def _start(self) -> None:
        run = self.run
        self.folder.reserve()
        run.device = device = self._device()
        run.profile = self.request.profile_for(device["kind"])
        # In a rehearsal the pod is the client's own machine, which need have no GPU.
        if device["kind"] == "cpu" and (card := run.rental.get("card")) and not run.rental.get("rehearsal"):
            raise GpubenchError(f"The pod shows no GPU, though a {card['name']} was asked for. Try another host.")
        if device["kind"] == "gpu":
            sensor = telemetry.sensor(device["vendor"], device["uuid"], device["pci_bus"])
            if (sensor.read(0).busy_percent or 0) > findings.IDLE_PERCENT:
                time.sleep(LOAD_WINDOW_S)
            device |= {**sensor.describe(), "busy_percent_before": sensor.read(0).busy_percent}
            # Unless --device names one, a command sees every card.
            all_cards = self.request.device is None and any(pack.manifest.command for pack in self.plan.packs.values())
            others = telemetry.other_cards(sensor) if all_cards else []
            device |= {"others": [facts for facts, _ in others]} if others else {}
            sensors = [other for _, other in others]
            self.sampler = telemetry.Sampler(sensor, run.telemetry, self.clock, host.descendants, sensors)
        through = f" on {device['backend']} ({device['toolkit']})" if device["backend"] else ""
        self.log(f"{run.suite}, {run.profile}: {device['name']}{through}")
        self.commands = Commands(self.request, self.plan, self.recorder, self.context.tree)
        self.save()

    def _device(self) -> dict[str, Any]:
        chosen = self.request.backend or self.request.device is not None
        if chosen or not all(pack.manifest.command for pack in self.plan.packs.values()):
            return dict(self._executor().device)
        try:
            return (self.plan.open_ended and glance.at_a_glance()) or dict(self._executor().device)
        except Lost:  # a command may need no device
            return glance.the_host()
        finally:
            self._stop_executor()

    def _prepare(self) -> None:
        """Compile for all stages of the first process. Not for a user's pack, whose `cases` may do other work."""
        jobs = [
            self._job(stage, packs)
            for stage in takewhile(lambda stage: stage.kind != "recompile", self.plan.suite.stages)
            if (packs := [pack for name in stage.packs if (pack := self.plan.packs[name]).built_in])
        ]
        if self.executor and jobs and not self.request.only:
            self.log("compiling")
            try:
                self.executor.prepare(jobs, SILENCE_S)
            except Lost:  # the stage whose fault it is will meet it again, and only its rows will fail
                self.executor = None

    def _job(self, stage: Stage, packs: list[Pack]) -> Job:
        profile = self.request.profile_for(self.run.device["kind"])
        return Job(stage, packs, self.request, profile, self.folder.path / "files", self.zero)

    def _stages(self) -> int:
        run = self.run
        for stage, state in zip(self.plan.suite.stages, run.stages, strict=True):
            self._stage(stage, state)
            if stage.kind == "gate" and state.status == "failed":
                ledger.withdraw(run.measurements, "the gate failed")
                run.status, run.reason = "failed", f"The gate failed, so nothing was timed. {state.reason}"
                return 1
        rows = [each for each in run.measurements if each.stage != "gate"] or run.measurements
        if not rows and self.request.only:
            raise GpubenchError(f"--only {self.request.only!r} names no case, pack or stage of {run.suite}.")
        failed = next((state for state in run.stages if state.status == "failed"), None)
        if failed or not any(each.status == "ok" for each in rows):
            run.status = "failed"
            run.reason = self._reason(failed) if failed else f"Nothing could be measured. {ledger.why(rows)}"
            return 1
        run.status = "complete"
        return 0

    def _reason(self, failed: StageRecord) -> str | None:
        """A bare command has one row, which needs no naming."""
        own = (each.reason for each in self.run.measurements if each.status == "failed" and each.case == WALL_TIME)
        return next(own, failed.reason) if self.plan.open_ended else failed.reason

    def _stage(self, stage: Stage, state: StageRecord) -> None:
        started, state.status = self.clock(), "running"
        packs = [self.plan.packs[name] for name in stage.packs]
        if stage.kind == "recompile":
            self._stop_executor()  # so that its first compile is really cold
        elif stage is self.plan.suite.stages[0]:
            self._prepare()
        if self.sampler:
            self.sampler.expected = None if stage.kind == "serve" or any(pack.manifest.command for pack in packs) else 1
            self.sampler.with_children = stage.on == "devices"  # Vulkan's driver has a process of its own
        for commands, group in groupby(packs, key=lambda pack: bool(pack.manifest.command)):
            (self._run_commands if commands else self._run_kernels)(stage, list(group))
        state.seconds = self.clock() - started
        # Figures are shown only now: a wrong answer later in the stage would have withdrawn them.
        self._show(ledger.judge(self.run, state))
        for earlier in self.run.stages:
            if earlier.status == "ok" and earlier.name != "gate" and ledger.judge(self.run, earlier) and earlier.reason:
                self.log(f"{earlier.name}: figures above are WITHDRAWN: {earlier.reason}")
        if stage.kind == "gate":
            self.log(f"OVERALL: {row.verdict(self.run)}")
        self.save()

    def _run_commands(self, stage: Stage, packs: list[Pack]) -> None:
        assert self.commands
        for pack in packs:
            self.commands.measure(stage, pack, lambda step, steps, name: self._progress(stage, step, steps, name))

    def _run_kernels(self, stage: Stage, packs: list[Pack]) -> None:
        for derive in (False, True) if stage.kind in ("measure", "sustain") else (False,):
            remaining, attempts = packs, Attempts(self._left_out)
            while remaining:
                remaining = self._attempt(stage, remaining, derive, attempts)

    def _progress(self, stage: Stage, step: int, steps: int, name: str) -> None:
        stages = self.plan.suite.stages
        self.log(log.progress(stages.index(stage) + 1, len(stages), step, steps, f"{stage.name}: {name}"))

    def _show(self, rows: list[Measurement]) -> None:
        """A reason for skipping or failing is told once a run. The stage's file has every row."""
        reasons = Counter(each.reason for each in rows)
        for each in rows:
            if each.status == "ok":
                self.log(describe(each).partition("\n    ok")[0])
            elif each.reason not in self._told:
                self._told.add(each.reason)
                # A command's last lines are just above.
                text = describe(each).partition(" The output ended:\n")[0]
                self.log(text + (f" ({reasons[each.reason]} rows)" if reasons[each.reason] > 1 else ""))

    def _attempt(self, stage: Stage, packs: list[Pack], derive: bool, attempts: Attempts) -> list[Pack]:
        """Run the stage for these packs. After a hang or a crash, return those that are still due."""
        job = replace(self._job(stage, packs), derive_from=self.run.measurements if derive else None, attempts=attempts)
        current = Measurement(stage=stage.name, pack=packs[0].name, case=ALL, status="skipped")
        pending: list[Measurement] | None = None
        executor, steps = self._executor(), 0
        shared = all(pack.origin == "manifest" for pack in packs)
        try:
            for kind, payload in executor.run(job, stage.timeout):
                if kind == "log":
                    self.log(payload)
                elif kind == "pending":
                    pending, steps = payload, len(payload)
                elif kind == "begin":
                    current, pending = payload, pending and pending[1:]
                    attempts.begin(current)
                    if pending is not None:
                        self.save()
                    if pending is not None and not derive:
                        name = f"{current.pack} {current.case} on {current.backend}"
                        self._progress(stage, steps - len(pending), steps, name)
                elif kind == "part":
                    attempts.part = payload
                elif kind == "left out":
                    attempts.leave_out(payload)
                    ledger.leave_out(self.run, self.recorder.masked(payload))
                elif kind == "end":
                    attempts.finish()
                elif kind == "row":
                    self._hangs = 0 if payload.status == "ok" else self._hangs
                    ledger.enter(self.run, self.recorder.masked(payload), shared)
        except Lost as lost:
            self.executor = None
            # A variant's hang is not the card's, which had just made the case's buffers.
            self._hangs += isinstance(lost, Hung) and attempts.part in (None, WHOLE_CASE)
            due = {pack.name for pack in packs} if pending is None else {blank.pack for blank in pending}
            if self._hangs < MAX_HANGS and attempts.blame(str(lost)):
                return [pack for pack in packs if pack.name in due | {current.pack}]
            current.status, current.reason = "failed", str(lost)
            ledger.enter(self.run, self.recorder.masked(current), shared)
            for blank in pending or ():
                if blank.pack == current.pack:
                    blank.reason, blank.detail["unreached"] = f"the stage ended at {current.case}: {lost}", True
                    ledger.enter(self.run, self.recorder.masked(blank), shared)
            if self._hangs == MAX_HANGS:
                raise Stopped(f"{MAX_HANGS} cases in a row hung, so the run ends. Try another host.") from lost
            return [pack for pack in packs if pack.name in due - {current.pack}]
        return []

    def _keep_rows(self, stage: Stage, reason: str) -> None:
        """A stage that never ran, or was cut short, still has a row for each pack."""
        for name in stage.packs:
            blank = Measurement(stage=stage.name, pack=self.plan.packs[name].name, case=ALL, status="skipped")
            blank.reason, blank.backend, blank.detail = reason, self.run.device.get("backend", ""), {"unreached": True}
            self.run.measurements.append(blank)

    def _executor(self) -> Executor:
        """A new process chooses its device afresh, and a card that a crash took down is no longer on offer."""
        if self.executor is None:
            began = self.run.device
            try:
                self.executor = Executor(self.request, self.run.rental.get("card"), self.recorder.journal.note)
            except Lost as lost:
                if began:
                    raise Stopped(f"{began['name']} is lost: {lost}") from lost
                raise
            now = self.executor.device
            if began and any(now[key] != began[key] for key in ("name", "backend", "uuid", "pci_bus")):
                raise Stopped(
                    f"{began['name']} on {began['backend']} is lost, and {now['name']} on {now['backend']} "
                    "is not measured in its place. Try another host."
                )
        return self.executor

    def _stop_executor(self) -> None:
        if self.executor:
            self.executor.close()
            self.executor = None
