"""The command packs of a run. They need no device of ours, so the supervisor starts them itself."""

import os
import re
import time
import zlib
from collections.abc import Callable

from gpubench.harness.command.job import Job, Surroundings
from gpubench.harness.command.outputs import Outputs
from gpubench.harness.command.stage import Case, CaseRunner
from gpubench.harness.command.workspace import Tree
from gpubench.harness.record.schema import Measurement, usual_name
from gpubench.harness.run import ledger
from gpubench.harness.run.recorder import Recorder
from gpubench.harness.spec import runs
from gpubench.harness.spec.manifest import Stage
from gpubench.harness.spec.request import Pack, Plan, Request
from gpubench.text import plain

SAVE_S = 30.0  # while a line runs, so that a record that goes down with its pod has the telemetry


class Commands:
    def __init__(self, request: Request, plan: Plan, recorder: Recorder, tree: Tree | None) -> None:
        self.request, self.plan, self.recorder, self.run = request, plan, recorder, recorder.run
        self.profile = request.profile_for(self.run.device["kind"])
        self._files = recorder.folder.path / "files"
        self._around = Surroundings(
            self._files, self._variables(), recorder.journal, recorder.secrets, tree, self._tick
        )
        self._jobs: dict[str, Job] = {}
        self._save_at = time.monotonic() + SAVE_S
        self._rejected = False
        self._made = self._kept = 0
        packs = [(stage, plan.packs[name]) for stage in plan.suite.stages for name in stage.packs]
        self._cases = sum(len(self._cases_of(stage, pack)) for stage, pack in packs if pack.manifest.command)

    def measure(self, stage: Stage, pack: Pack, begin: Callable[[int, int, str], None]) -> None:
        """`begin` gets each case's number, the count of cases, and its name."""
        cases = self._cases_of(stage, pack)
        for number, params in enumerate(cases, 1):
            if pack.name not in self._jobs:
                self._jobs[pack.name] = Job(pack, self._around)
            begin(number, len(cases), f"{pack.name} {runs.label(params)}".strip())
            self._case(stage, pack, params)

    def _cases_of(self, stage: Stage, pack: Pack) -> list[dict[str, str]]:
        manifest = pack.manifest.in_stage(stage, self.plan.suite.stages)
        return [
            params
            for params in runs.combinations(manifest, self.plan.variables)
            if stage.kind == "gate"
            or (names := runs.case_names(manifest, stage, params)) is None
            or any(self._wanted(stage, pack, name) for name in names)
        ]

    def _wanted(self, stage: Stage, pack: Pack, case: str) -> bool:
        only = self.request.only
        return only is None or plain(only) in map(plain, (stage.name, pack.name, case, usual_name(case)))

    def _case(self, stage: Stage, pack: Pack, params: dict[str, str]) -> None:
        entered: list[Measurement] = []

        def enter(rows: list[Measurement]) -> None:
            rows = [
                row for row in rows if row.stage == "gate" or row.status != "ok" or self._wanted(stage, pack, row.case)
            ]
            for row in rows:
                row.backend = self.run.device["backend"]
            ledger.replace(self.run, entered, list(map(self.recorder.masked, rows)))
            entered[:] = rows

        def publish(rows: list[Measurement]) -> None:
            enter(rows)
            self.recorder.try_save()

        # One case's files keep their own paths. With more, each would write over the last one's.
        parts = (stage.name, pack.name if len(stage.packs) > 1 else "", runs.label(params))
        folder = _folder_name("-".join(filter(None, parts))) if self._cases > 1 else ""
        manifest, given = pack.manifest.in_stage(stage, self.plan.suite.stages), self.plan.variables
        case = Case(stage, manifest, params, given, self.profile, self._files / folder, self.request.fetch)
        runner = CaseRunner(self._jobs[pack.name], case, self.recorder.clock, self.run.telemetry, publish)
        try:
            enter(runner.run())
        finally:
            if runner.exit_status is not None and not self._rejected:
                self.run.exit_status = runner.exit_status
                self._rejected = runner.exit_status not in runner.command.exits
            if runner.outputs:
                self._collect(runner.outputs)
        self.recorder.save()

    def _collect(self, outputs: Outputs) -> None:
        try:
            outputs.collect()
        except KeyboardInterrupt:  # it comes only once
            self._collect(outputs)
            raise
        while outputs.missed and self.recorder.folder.make_room():
            outputs.collect()
        self._made, self._kept = self._made + len(outputs.made), self._kept + outputs.kept
        for name, error in outputs.missed.items():
            self.recorder.lose(name, f"it could not be put in the run's folder: {error.strerror}")

    def _variables(self) -> dict[str, str]:
        device = self.run.device
        variables = {"GPUBENCH_PROFILE": self.profile, "GPUBENCH_DEVICE": device["name"]}
        variables["GPUBENCH_DEVICE_KIND"] = device["kind"]
        if device["vendor"] == "nvidia":
            variables["CUDA_ARCH"] = os.environ.get("CUDA_ARCH") or device["arch"]
        if device["uuid"] and self.request.device is not None:  # otherwise it sees every card of the pod
            variables["CUDA_VISIBLE_DEVICES"] = device["uuid"]
        return variables

    def _tick(self) -> None:
        if time.monotonic() > self._save_at:
            self._save_at = time.monotonic() + SAVE_S
            self.recorder.try_save()

    def close(self) -> None:
        if self.request.fetch and self._made and not self._kept:
            self.run.warnings.append(f"--fetch matched none of the {self._made} files that the run made.")
        for job in self._jobs.values():
            job.space.close()


def _folder_name(name: str) -> str:
    """Different for different names."""
    safe = re.sub(r"[^\w=.-]", "_", name.replace(" ", "-"))
    return (
        safe if safe == name.replace(" ", "-") and len(safe) <= 60 else f"{safe[:50]}-{zlib.crc32(name.encode()):08x}"
    )
