"""Keeping a run's record and log up to date on disk, with no secret in either."""

import os
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

import msgspec

from gpubench.errors import GpubenchError
from gpubench.harness.command.workspace import Tree
from gpubench.harness.measure import host
from gpubench.harness.record import row
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.journal import Journal
from gpubench.harness.record.schema import FORMAT, Lost, Measurement, Run, StageRecord
from gpubench.harness.run import ledger
from gpubench.harness.run.folder import Folder
from gpubench.harness.spec.request import Plan, Request
from gpubench.masking import Mask, credentials_in

MAX_NAMED_LOST = 100


class Stopped(GpubenchError):
    """The run cannot go on, through no fault of its input."""


class Context(msgspec.Struct):
    """What a pod's agent knows and the harness cannot."""

    rental: dict[str, Any] = {}
    bundle: dict[str, Any] = {}
    tree: Tree | None = None
    pod_age_s: float | None = None  # as the harness starts


def read_context() -> Context:
    path = os.environ.get("GPUBENCH_CONTEXT")
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=Context) if path else Context()
    except msgspec.MsgspecError as error:
        raise GpubenchError(f"GPUBENCH_CONTEXT ({path}): {error}") from error


class Recorder:
    def __init__(self, request: Request, plan: Plan, context: Context, out: Path, zero: float, log: IO[bytes]) -> None:
        self.plan, self.zero = plan, zero
        self.secrets = (*(os.environ[name] for name in plan.secrets), *credentials_in(request.argv()).values())
        self.journal = Journal(log, Mask(self.secrets), self.clock)
        self.folder = Folder(out, plan.suite.stages)
        self._pod_age_s = context.rental.get("pod_age_s", context.pod_age_s)
        self.run = Run(
            format=FORMAT,
            status="running",
            suite=plan.suite.name,
            label=self.journal.mask.text(request.label or ""),
            arguments=[self.journal.mask.text(each.encode(errors="replace").decode()) for each in request.argv()],
            started=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            host=host.describe(),
            rental=context.rental,
            bundle=context.bundle,
            stages=[StageRecord(name=stage.name) for stage in plan.suite.stages],
            measurements=[],
        )

    def clock(self) -> float:
        return time.monotonic() - self.zero

    def masked(self, measurement: Measurement) -> Measurement:
        """The same row, without a secret in any text that a program may have given it."""

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: hidden(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(hidden, value))
            return self.journal.mask.text(value) if isinstance(value, str) else value

        if self.secrets:
            for key in ("case", "variant", "answer", "reason"):
                setattr(measurement, key, hidden(getattr(measurement, key)))
            measurement.detail = from_pack(hidden(measurement.detail))
        return measurement

    def lose(self, name: str, reason: str) -> None:
        """Name a file that will go down with the pod."""
        lost = self.run.lost
        if len(lost) < MAX_NAMED_LOST:
            lost.append(Lost(path=self.journal.mask.text(name.encode(errors="replace").decode()), reason=reason))
        elif lost[-1].path:
            lost.append(Lost(path=None, reason=reason))
        else:
            lost[-1].files += 1

    def save(self) -> None:
        while True:
            try:
                return self._save()
            except OSError as error:
                if not self.folder.make_room():
                    raise Stopped(
                        f"Cannot write to {self.folder.path}: {error.strerror}. Free some space there."
                    ) from error

    def try_save(self) -> None:
        """While a job runs, which would take any room that was made."""
        with suppress(OSError):
            self._save()

    def _save(self) -> None:
        run = self.run
        run.seconds = self.clock()
        ledger.enter_cost(run, self._pod_age_s)
        run.row = row.cells(run, self.plan.suite.columns)
        self.folder.save(run)
