"""A run from start to end: it takes the stages in order and keeps the record, and never touches the device."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

import msgspec

from gpubench.errors import GpubenchError
from gpubench.harness.measure import findings, host, telemetry
from gpubench.harness.record import row
from gpubench.harness.record.schema import ALL, FORMAT, Measurement, Run, StageRecord
from gpubench.harness.run import ledger
from gpubench.harness.run.executor import Executor, Hung, Job, Lost
from gpubench.harness.run.folder import Folder, describe, result_line
from gpubench.harness.spec.manifest import Stage
from gpubench.harness.spec.request import Pack, Plan, Request

# NVML's load is an average over up to a second, in which our own last run may still show.
LOAD_WINDOW_S = 1.1
MAX_HANGS = 3  # with nothing measured between them: then it is the card, and each wait is paid for


class _Stopped(GpubenchError):
    """The run cannot go on, through no fault of its input."""


class _Context(msgspec.Struct):
    rental: dict[str, Any] = {}
    bundle: dict[str, Any] = {}


def _read_context() -> _Context:
    path = os.environ.get("GPUBENCH_CONTEXT")
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=_Context) if path else _Context()
    except msgspec.MsgspecError as error:
        raise GpubenchError(f"GPUBENCH_CONTEXT ({path}): {error}") from error


def main(request: Request, plan: Plan, out: Path, zero: float) -> int:
    if (out / "run.json").exists():
        raise GpubenchError(f"{out} already holds a run. Give --out a new folder.")
    out.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)
    with (out / "log.txt").open("ab", buffering=0) as log:
        return Supervisor(request, plan, out.resolve(), zero, log).conduct()


class Supervisor:
    def __init__(self, request: Request, plan: Plan, out: Path, zero: float, log: IO[bytes]) -> None:
        self.request, self.plan, self.zero, self._log = request, plan, zero, log
        self.folder = Folder(out, plan.suite.stages)
        self.executor: Executor | None = None
        self.sampler: telemetry.Sampler | None = None
        self._hangs = 0
        self._skips_told: set[str | None] = set()
        context = _read_context()
        self.run = Run(
            format=FORMAT,
            status="running",
            suite=plan.suite.name,
            label=request.label or "",
            arguments=request.argv(),
            started=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            host=host.describe(),
            rental=context.rental,
            bundle=context.bundle,
            stages=[StageRecord(name=stage.name) for stage in plan.suite.stages],
            measurements=[],
        )

    def clock(self) -> float:
        return time.monotonic() - self.zero

    def note(self, text: str) -> None:
        with suppress(OSError):  # a full disk shows when the record is saved
            self._log.write(f"{text}\n".encode(errors="replace"))

    def say(self, text: str) -> None:
        self.note(text)
        with suppress(OSError, UnicodeError):  # a closed terminal must not cost the run
            print(text, flush=True)

    def log(self, text: str) -> None:
        self.say(f"[{self.clock():6.1f}s] {text}")

    def save(self) -> None:
        run = self.run
        run.seconds = self.clock()
        ledger.enter_cost(run, time.time())
        run.row = row.cells(run, self.plan.suite.columns)
        try:
            self.folder.save(run)
        except OSError as error:
            raise _Stopped(f"Cannot write to {self.folder.path}: {error.strerror}. Free some space there.") from error

    def conduct(self) -> int:
        run = self.run
        try:
            self._start()
            code = self._stages()
        except KeyboardInterrupt:
            run.status, run.reason, code = "interrupted", "The run was interrupted.", 130
        except GpubenchError as error:
            run.status, run.reason, code = "failed", str(error), 1 if isinstance(error, _Stopped) else 2
        finally:
            self._stop_executor()
            if self.sampler:
                self.sampler.stop()
        for stage, state in zip(self.plan.suite.stages, run.stages, strict=True):
            if state.status in ("pending", "running"):
                state.status, state.reason = "failed" if state.status == "running" else "skipped", run.reason
                self._keep_rows(stage, run.reason or "")
        run.host["harness_peak_bytes"] = host.peak_bytes()
        try:
            self.save()
        except _Stopped as error:  # the terminal still gets the row
            run.status, run.reason, code = "failed", str(error), 1
            run.row = row.cells(run, self.plan.suite.columns)
        for slip in row.unmatched(run, self.plan.users_columns):
            self.say(f"Warning: nothing filled {slip}")
        if run.reason:
            self.say(f"error: {run.reason}")
        self.say(result_line(run))
        return code

    def _start(self) -> None:
        run = self.run
        run.device = device = dict(self._executor().device)
        run.profile = self.request.profile_for(device["kind"])
        # A pod on loopback is this very machine, so it only gets the wrong-card finding.
        if device["kind"] == "cpu" and (card := run.rental.get("card")) and not run.rental.get("loopback"):
            raise GpubenchError(f"The pod shows no GPU, though a {card['name']} was asked for. Try another host.")
        if device["kind"] == "gpu":
            sensor = telemetry.sensor(device["vendor"], device["uuid"], device["pci_bus"])
            if (sensor.read(0).busy_percent or 0) > findings.IDLE_PERCENT:
                time.sleep(LOAD_WINDOW_S)
            device |= {**sensor.describe(), "busy_percent_before": sensor.read(0).busy_percent}
            self.sampler = telemetry.Sampler(sensor, run.telemetry, self.clock, host.descendants)
        self.log(f"{run.suite}, {run.profile}: {device['name']} on {device['backend']} ({device['toolkit']})")
        self.save()

    def _stages(self) -> int:
        run = self.run
        for stage, state in zip(self.plan.suite.stages, run.stages, strict=True):
            self._stage(stage, state)
            if stage.kind == "gate" and state.status == "failed":
                ledger.withdraw(run, None, "the gate failed")
                run.status, run.reason = "failed", f"The gate failed, so nothing was timed. {state.reason}"
                return 1
        rows = [each for each in run.measurements if each.stage != "gate"] or run.measurements
        if not rows and self.request.only:
            raise GpubenchError(f"--only {self.request.only!r} names no case, pack or stage of {run.suite}.")
        failed = next((state for state in run.stages if state.status == "failed"), None)
        if failed or not any(each.status == "ok" for each in rows):
            run.status = "failed"
            run.reason = failed.reason if failed else f"Nothing could be measured. {_why(rows)}"
            return 1
        run.status = "complete"
        return 0

    def _stage(self, stage: Stage, state: StageRecord) -> None:
        started, state.status = self.clock(), "running"
        packs = [self.plan.packs[name] for name in stage.packs]
        if stage.kind == "recompile":
            self._stop_executor()  # so that its first compile is really cold
        if self.sampler:
            self.sampler.expected = None if stage.kind == "serve" or any(pack.manifest.command for pack in packs) else 1
        for derive in (False, True) if stage.kind in ("measure", "sustain") else (False,):
            remaining = packs
            while remaining:
                remaining = self._attempt(stage, remaining, derive)
        state.seconds = self.clock() - started
        # Figures are shown only now: a wrong answer later in the stage would have withdrawn them.
        self._show(self._judge(state))
        for earlier in self.run.stages:
            if earlier.status == "ok" and earlier.name != "gate" and self._judge(earlier) and earlier.reason:
                self.log(f"{earlier.name}: figures above are WITHDRAWN: {earlier.reason}")
        if stage.kind == "gate":
            self.log(f"OVERALL: {row.verdict(self.run)}")
        self.save()

    def _show(self, rows: list[Measurement]) -> None:
        """A reason for skipping is told once a run. The stage's file has every row."""
        skips = Counter(each.reason for each in rows if each.status == "skipped")
        for each in rows:
            if each.status != "skipped":
                self.log(describe(each).partition("\n    ok")[0])
            elif each.reason not in self._skips_told:
                self._skips_told.add(each.reason)
                self.log(describe(each) + (f" ({skips[each.reason]} rows)" if skips[each.reason] > 1 else ""))

    def _judge(self, state: StageRecord) -> list[Measurement]:
        """Set a stage's status from its rows, and return them."""
        rows = [each for each in self.run.measurements if each.stage == state.name]
        failed = [each for each in rows if each.status == "failed" and each.role == "own"]
        state.status = "failed" if failed else "ok" if any(each.status == "ok" for each in rows) else "skipped"
        state.reason = None if state.status == "ok" else _why(failed or rows)
        return rows

    def _attempt(self, stage: Stage, packs: list[Pack], derive: bool) -> list[Pack]:
        """Run the stage for these packs. After a hang or a crash, return those that are still due."""
        profile, rows = self.request.profile_for(self.run.device["kind"]), self.run.measurements if derive else None
        job = Job(stage, packs, self.request, profile, self.folder.path / "files", self.zero, rows)
        current = Measurement(stage=stage.name, pack=packs[0].name, case=ALL, status="skipped")
        pending: list[Measurement] | None = None
        executor = self._executor()
        try:
            for kind, payload in executor.run(job, _patience(stage, packs)):
                if kind == "log":
                    self.log(payload)
                elif kind == "pending":
                    pending = payload
                elif kind == "begin":
                    current, pending = payload, pending and pending[1:]
                    if pending is not None:
                        self.save()
                elif kind == "row":
                    self._hangs = 0 if payload.status == "ok" else self._hangs
                    ledger.enter(self.run, payload)
        except Lost as lost:
            self.executor = None
            current.status, current.reason = "failed", str(lost)
            ledger.enter(self.run, current)
            for blank in pending or ():
                if blank.pack == current.pack:
                    blank.reason, blank.detail["unreached"] = f"the stage ended at {current.case}: {lost}", True
                    ledger.enter(self.run, blank)
            self._hangs += isinstance(lost, Hung)
            if self._hangs == MAX_HANGS:
                raise _Stopped(f"{MAX_HANGS} cases in a row hung, so the run ends. Try another host.") from lost
            due = {pack.name for pack in packs} if pending is None else {blank.pack for blank in pending}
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
                self.executor = Executor(self.request, self.run.rental.get("card"), self.note)
            except Lost as lost:
                if began:
                    raise _Stopped(f"{began['name']} is lost: {lost}") from lost
                raise
            now = self.executor.device
            if began and any(now[key] != began[key] for key in ("name", "backend", "uuid", "pci_bus")):
                raise _Stopped(
                    f"{began['name']} on {began['backend']} is lost, and {now['name']} on {now['backend']} "
                    "is not measured in its place. Try another host."
                )
        return self.executor

    def _stop_executor(self) -> None:
        if self.executor:
            self.executor.close()
            self.executor = None


def _patience(stage: Stage, packs: list[Pack]) -> float:
    """A command may be silent for as long as its own timeout allows."""
    timeouts = [pack.manifest.timeout or pack.manifest.minutes * 60 for pack in packs if pack.manifest.command]
    return stage.timeout + max(timeouts, default=0)


def _why(rows: list[Measurement]) -> str:
    reasons = [row for row in rows if row.reason]
    first = next((row for row in reasons if row.detail.get("mismatch")), reasons[0] if reasons else None)
    return describe(first) if first else "no case was selected"
