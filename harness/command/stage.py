"""One case of a command pack: its repeats, with rows for those that have finished. See docs/packs.md."""

import math
import os
import shutil
import statistics
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from gpubench.harness.command import metrics, samples, tree
from gpubench.harness.command.job import Job, Ran
from gpubench.harness.command.outputs import Outputs
from gpubench.harness.command.reader import MAX_OUTPUT_BYTES, Output, check_output, failed_rows, read_rows
from gpubench.harness.faults import Failure, Mismatch, Skip
from gpubench.harness.measure.stopping import levelled
from gpubench.harness.record.detail import Detail
from gpubench.harness.record.schema import ALL, Finding, Measurement, Reading, Status
from gpubench.harness.spec import runs
from gpubench.harness.spec.manifest import WALL_TIME, Manifest, Profile, Stage
from gpubench.masking import SHORTEST_LINE, Mask

FULL_DISK_BYTES = 1 << 20
GLANCED_BYTES = 2 << 20  # of output that is searched for JSON results that no manifest asked for
SAVE_FACTOR = 20  # the repeats so far are read and saved once they have run this much longer than that takes


@dataclass(frozen=True)
class Case:
    stage: Stage
    manifest: Manifest  # with the stage's overrides
    params: Mapping[str, str]
    given: Mapping[str, str]  # --set and --env
    profile: Profile
    files: Path  # where what it makes in its working folder goes
    fetch: Sequence[str]


class CaseRunner:
    """`publish` gets all of the case's rows so far, each time in place of the last."""

    def __init__(
        self,
        job: Job,
        case: Case,
        clock: Callable[[], float],
        readings: Sequence[Reading],
        publish: Callable[[list[Measurement]], None],
    ) -> None:
        assert case.manifest.command
        self.job, self.case, self.command = job, case, case.manifest.command
        self.clock, self.readings, self.publish = clock, readings, publish
        self.bounds = runs.sustained_s(case.stage, case.profile)
        self.outputs: Outputs | None = None
        self.exit_status: int | None = None
        self._done: list[tuple[Output, float]] = []  # each with its seconds
        self._saved, self._save_at, self._hopeless = 0, 0.0, False
        self._detail: Detail = {"checked": bool(self.command.passes)}

    def run(self) -> list[Measurement]:
        """The final rows. If it is interrupted, those of the finished repeats have been published."""
        case = self.case
        varying = {**{name: str(value) for name, value in case.stage.effort(case.profile).set.items()}, **case.params}
        try:
            self._detail |= self.job.prepare(case.given, varying)
            self.outputs = Outputs(self.job.space, case.files, case.fetch)
            env = self.job.environment({**varying, **case.given})
            if self.bounds:
                env["GPUBENCH_SECONDS"] = str(math.ceil(self.bounds[0]))
            return self._gate(env) if case.stage.kind == "gate" else self._repeat(env)
        except KeyboardInterrupt:
            if self._done:
                self.publish(self._rows(partial=True))
            raise
        except Skip as lack:
            return self._finish(self._blanks(Failure(str(lack)), "skipped"))
        except (Failure, OSError, ValueError) as error:
            failure = error if isinstance(error, Failure) else Failure(f"it could not be run: {error}")
            if isinstance(error, Mismatch) or shutil.disk_usage(self.job.around.files.parent).free > FULL_DISK_BYTES:
                return self._finish(self._blanks(failure, "failed"))
            # The disk, and not the program, is at fault, so the repeats that finished still count.
            row = self._row(ALL, "failed", f"The disk is full; raise `disk_gb`. {failure}")
            return (self._rows(partial=True) if self._done else []) + self._finish([row])

    def _gate(self, env: Mapping[str, str]) -> list[Measurement]:
        self._once(env, MAX_OUTPUT_BYTES)
        checks = [f"it exited with status {self.exit_status}"]
        checks += [f"it printed {self.command.passes}"] if self.command.passes else []
        checks += [f"it did not print {self.command.fail}"] if self.command.fail else []
        row = self._row(ALL, "ok")
        row.value, row.unit, row.detail = len(checks), "checks", {"checks": checks}
        return self._finish([row])

    def _repeat(self, env: Mapping[str, str]) -> list[Measurement]:
        room, repeats = MAX_OUTPUT_BYTES, self.case.manifest.repeat
        self._detail["started"] = self.clock()
        while True:
            if repeats > 1 and not self.bounds:
                self.job.around.journal.log(f"{self.job.pack.name}: run {len(self._done) + 1} of {repeats}")
            self._done.append(self._once(env, room))
            room -= len(self._done[-1][0].text)
            self._detail["ended"] = self.clock()
            if self._sustained() if self.bounds else len(self._done) == repeats:
                return self._rows()
            self._save()
            if self._hopeless:  # further repeats would only cost money
                return self._rows(partial=True)

    def _save(self) -> None:
        if len(self._done) > self._saved and (now := self.clock()) >= self._save_at:
            rows = self._rows(partial=True)
            self._saved, self._hopeless = len(self._done), all(row.status == "failed" for row in rows)
            self.publish(rows)
            self._save_at = self.clock() + SAVE_FACTOR * (self.clock() - now)

    def _tick(self) -> None:
        assert self.outputs
        self.outputs.tick()
        self._save()

    def _sustained(self) -> bool:
        """Whether it has run for its least time and levelled, or for its most."""
        assert self.bounds
        (least, most), seconds = self.bounds, self._detail["ended"] - self._detail["started"]
        if seconds >= least and least < most:
            rows = [row for row in self._read(self._done) if row.samples]
            celsius = {round(each.t): each.celsius for each in self.readings if not each.gpu}
            self._detail["levelled"] = all(
                levelled(row.times, row.samples, [celsius.get(round(t)) for t in row.times]) for row in rows
            )
        return seconds >= most or self._detail.get("levelled", False)

    def _once(self, env: Mapping[str, str], room: int) -> tuple[Output, float]:
        assert self.outputs
        command, manifest = self.command, self.case.manifest
        read = manifest.metrics or command.passes or command.fail or command.results == "-"
        timeout_s = runs.timeout_s(manifest, "run") + (self.bounds[1] if self.bounds else 0)
        before = self._result_files(env)
        ran = self.job.run(
            "run", command.run, env, timeout_s, room if read else min(room, GLANCED_BYTES), bool(read), self._tick
        )
        ended = self.clock()
        self.exit_status = self._detail["exit_status"] = ran.outcome.code
        self.job.judge("run", ran, command.exits)
        # A short secret may also be some digits of a figure. It is masked later, in the rows' text alone.
        hidden = Mask(each for each in self.job.around.secrets if len(each) >= SHORTEST_LINE)
        text = metrics.visible(hidden.hide(ran.output))
        check_output(command, text)
        if command.passes and (at := text.find(command.passes)) >= 0:
            self._detail["pass_line"] = text[text.rfind("\n", 0, at) + 1 :][:200].partition("\n")[0]
        written = [path for path, facts in self._result_files(env).items() if before.get(path) != facts]
        files = [(name, hidden.hide(data)) for name, data in self._results(ran, written)]
        times = {name: each for path in written for name, each in samples.beside(path).items()}
        return Output(text, ended, files, times), ran.outcome.seconds

    def _result_files(self, env: Mapping[str, str]) -> dict[Path, object]:
        """The files that may hold its figures, each with what tells whether it has been written since."""
        assert self.outputs
        space, out = self.job.space, self.job.around.files
        if self.case.manifest.metrics or self.command.results == "-" or self.case.stage.kind == "gate":
            return {}
        if self.command.results:
            name = string.Template(self.command.results).safe_substitute(env)
            return {path: facts for path in (space.folder / name, out / name) if (facts := tree.version_of(path))}
        if self.exit_status is not None:
            self.outputs.collect(may_copy=False)
        found = {out / name: facts for name, facts in tree.snapshot(out).items() if name.endswith(".json")}
        found |= {space.root / name: facts for name, facts in self.outputs.made.items() if name.endswith(".json")}
        return dict(sorted({facts: (path, facts) for path, facts in found.items()}.values()))  # a link counts once

    def _results(self, ran: Ran, written: list[Path]) -> list[tuple[str, bytes]]:
        """Only what this very run wrote: an earlier one's file would give its figures again."""
        named = self.command.results if self.case.stage.kind != "gate" else None
        if named == "-":
            return [("-", ran.stdout)]
        if named and not written:
            raise Failure(f"pack.toml: `run` did not write {named}, the file that `results` names")
        files, room = [], MAX_OUTPUT_BYTES
        for path in sorted(written[:1] if named else written, key=os.path.getsize):
            if (room := room - path.stat().st_size) >= 0:
                files.append((path.name, path.read_bytes()))
            elif named:
                raise Failure(f"pack.toml: {named} is larger than the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
        return files

    def _rows(self, partial: bool = False) -> list[Measurement]:
        # As for a kernel, the first third of a sustained stage is its warm-up.
        rows = self._finish(self._read(self._done[len(self._done) // 3 :] if self.bounds else self._done))
        seconds, wanted = self._detail["ended"] - self._detail["started"], self.case.manifest.repeat
        for row in (each for each in rows if each.status == "ok"):
            row.detail |= {"seconds": seconds, "repeats": len(self._done)}
            if self.bounds:
                row.detail["sustained"] = True
            if partial:
                how = f"{seconds:.0f} s of the stage" if self.bounds else f"{len(self._done)} of {wanted} repeats"
                row.findings.append(Finding("partial", f"partial: from only {how}", len(self._done)))
        return rows

    def _read(self, done: Sequence[tuple[Output, float]]) -> list[Measurement]:
        if not (rows := read_rows(self.case.manifest, [output for output, _ in done])):
            row = self._row(WALL_TIME, "ok")
            row.samples, row.times = [seconds for _, seconds in done], [output.time for output, _ in done]
            row.value = statistics.median(row.samples)
            return [row]
        # A run's samples are only known to lie within it.
        lengths = {output.time: seconds for output, seconds in done}
        for row in rows if self.bounds else ():
            counts = [(end, len(list(same))) for end, same in groupby(row.times)]
            row.times = [
                end - lengths.get(end, 0) * (1 - (i + 1) / count) for end, count in counts for i in range(count)
            ]
        return rows

    def _blanks(self, error: Failure, status: Status) -> list[Measurement]:
        gate, manifest = self.case.stage.kind == "gate", self.case.manifest
        rows = failed_rows(manifest, error) if manifest.metrics and not gate else []
        rows = rows or [self._row(ALL if gate or self.command.results else WALL_TIME, status, str(error))]
        for row in rows:
            row.status = status
            if isinstance(error, Mismatch):
                row.detail["mismatch"] = True
        return rows

    def _row(self, case: str, status: Status, reason: str | None = None) -> Measurement:
        row = Measurement(stage="", pack=self.job.pack.name, case=case, status=status, reason=reason)
        if case == WALL_TIME:
            row.unit, row.better = "s", "lower"
        return row

    def _finish(self, rows: list[Measurement]) -> list[Measurement]:
        for row in rows:
            row.stage, row.detail = self.case.stage.name, {**self._detail, **row.detail}
            if label := runs.label(self.case.params):
                row.detail["params"] = {**row.detail.get("params", {}), **self.case.params}
                row.case = label if row.case == ALL else f"{row.case} {label}"
        return rows
