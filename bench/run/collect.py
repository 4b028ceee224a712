"""One run on one pod: start it or find it again, follow it through broken connections, and download it."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench import __version__
from gpubench.bench.bundle.workload import Workload
from gpubench.bench.pod.agent import STAMP
from gpubench.bench.pod.jobs import LOST, Order
from gpubench.bench.results.folder import read
from gpubench.bench.run import session
from gpubench.bench.run.session import Event
from gpubench.bench.run.upload import Upload
from gpubench.errors import GpubenchError
from gpubench.harness.record.schema import Run
from gpubench.infra import clock
from gpubench.infra.remote import ssh
from gpubench.infra.rental.rentals import NotUp, Rental
from gpubench.infra.rental.results import JOB_DIED
from gpubench.masking import Mask
from gpubench.text import Say, printable

if TYPE_CHECKING:
    from fabric import Connection

MAX_SENDINGS = 4  # a pod may lack the agent, then the pages, then the pieces that those list
TOLD_BYTES = 1 << 20  # a smaller upload is over too soon to mention


@dataclass(frozen=True)
class Collected:
    folder: Path
    rc: int  # the harness's
    run: Run | None  # None if it never began to measure
    last_words: str

    @property
    def problem(self) -> str | None:
        """Why this is not a complete run."""
        if self.run is None:
            return self.last_words.removeprefix("error: ") or "The run ended before it wrote a record."
        if _died(self.run):
            why = "its pod restarted, or its disk is full" if self.rc == LOST else self.last_words
            return f"The run is partial: {why.removeprefix('error: ').rstrip('.')}."
        if self.run.status != "complete" or self.rc:
            return self.run.reason or f"The harness ended with status {self.rc}."
        return None

    @property
    def built(self) -> bool:
        """Whether the workload's code got as far as giving an answer, right or wrong."""
        rows = self.run.measurements if self.run else []
        return any(row.role == "own" and (row.status == "ok" or row.detail.get("mismatch")) for row in rows)


class Collector:
    """`say` gets our own messages, and `show` the lines of the pod's log. `minutes` is what the run should take."""

    def __init__(
        self,
        rental: Rental,
        workload: Workload,
        say: Say,
        show: Say,
        replace: bool = False,
        stop: threading.Event | None = None,
        minutes: float | None = None,
    ) -> None:
        self.stop = stop or threading.Event()
        self.rental, self.workload, self.say, self.show = rental, workload, say, show
        bundle = workload.bundle
        origin = {"sha256": bundle.sha256, "commit": bundle.commit, "dirty": bundle.dirty, "version": __version__}
        origin["baseline"] = bundle.baseline
        self.order = Order(
            key=bundle.key,
            stamp=time.strftime(STAMP, time.gmtime(rental.lease.now())),
            pages=list(bundle.archive.pages),
            tree=bundle.tree,
            folder=bundle.folder,
            argv=bundle.argv,
            needs=dataclasses.asdict(bundle.needs),
            env=dict(workload.plan.env),
            secrets=list(workload.secrets),
            context={"rental": rental.record(), "bundle": origin},
            seconds=(workload.minutes(rental.lease.card is not None) if minutes is None else minutes) * 60,
            replace=replace,
            home=[stamp for stamp, downloaded in rental.lease.runs.items() if downloaded],
        )
        self.upload = Upload(bundle.archive, rental.lease.folder / "sent")
        self.mask = Mask(workload.secrets.values())
        self.rc: int | None = None
        self.broken_since: float | None = None
        self.last_words = ""

    @property
    def started(self) -> bool:
        """Whether a run of ours is on the pod."""
        return self.order.resume is not None

    def collect(self) -> Collected:
        with self.rental.in_use():
            try:
                self._see_through()
            except NotUp:
                # Whoever ended the pod has downloaded the run first, if that could be done.
                if not self.rental.is_downloaded(self.order.resume or ""):
                    raise
        return self._read()

    def _see_through(self) -> None:
        """A broken link is waited out for as long as the pod lives: the run on it may be the only copy."""
        rental = self.rental
        while not self.stop.is_set():
            try:
                with rental.connect() as connection:
                    if self.rc is None:
                        with rental.downloading(connection, self.say):
                            self.rc = self._follow(connection)
                    return rental.download(connection, self._say_of_others, self.stop.is_set)
            except ssh.Unreachable as error:
                if rental.seconds_left() <= 0:
                    raise ssh.Unreachable(f"{error} Its deadline has passed.") from None
                if self.broken_since is None and not self.stop.is_set():
                    until = clock.moment(rental.attempt.deadline)
                    self.say(f"{error} Trying again until {until}; a run on the pod carries on meanwhile.")
                self.broken_since = self.broken_since or time.monotonic()
                self.stop.wait(min(0.1 + (time.monotonic() - self.broken_since) / 4, 10.0))
        raise GpubenchError("Interrupted.")

    def _say_of_others(self, text: str) -> None:
        """Our caller says where this run is."""
        if not (text.startswith("Downloaded") and text.endswith(self.order.resume or "")):
            self.say(text)

    def _follow(self, connection: Connection) -> int:
        rental, order = self.rental, self.order
        last = self._converse(connection)
        if last.kind == "late":
            more = int((last.seconds - order.seconds_left) / 60) + 2
            raise GpubenchError(
                f"This run needs about {clock.duration(last.seconds)}, and the pod ends in "
                f"{clock.duration(order.seconds_left)}, so it was not started. "
                f"Try `fab extend --stack {rental.stack} --minutes {more}`, or --profile quick."
            )
        if last.kind in ("wiped", "no agent") and order.resume:
            raise GpubenchError(
                f"The pod restarted with an empty disk, and the run {order.resume} went with it. "
                f"Any stages that were downloaded are in {rental.results / order.resume}. Collect again for a new run."
            )
        if last.kind != "ended" or not order.resume:
            raise GpubenchError(f"The pod of {rental.stack} could not run it: {self._clean(last.text[:2000])}")
        self.last_words = self._clean(last.text[-4000:]) or self.last_words
        return last.rc

    def _converse(self, connection: Connection) -> Event:
        rental, order, upload = self.rental, self.order, self.upload
        for _ in range(MAX_SENDINGS):
            if upload.due_bytes > TOLD_BYTES:
                self.say(f"Uploading {upload.due_bytes / (1 << 20):,.0f} MiB.")
            order.seconds_left, order.age_s = rental.seconds_left(), rental.lease.now() - rental.attempt.created
            data = upload.stream(order, {} if order.resume else self.workload.secrets)
            last = session.converse(rental, connection, upload, data, self._on_event)
            if order.resume or last.kind not in ("no agent", "upload"):
                return last
            if last.kind == "no agent":
                upload.want(upload.sizes)
        return Event("error", text="It does not keep what is uploaded.")

    def _on_event(self, event: Event) -> None:
        if event.kind in ("started", "attached") and event.stamp and not self.order.resume:
            self.rental.started(event.stamp)
        if self.stop.is_set():
            raise GpubenchError("Interrupted.")
        self.broken_since = None
        if event.kind in ("started", "attached") and not self.order.resume:
            self.order.resume = event.stamp
            self.show(f"{'Started' if event.kind == 'started' else 'Re-attached to'} the run {event.stamp}.")
        elif event.kind == "missing":
            self.upload.want(event.pieces)
        elif event.kind in ("setup", "log"):
            self.order.offsets = {str(name): offset for name, offset in event.offsets.items()}
            self._pass_on(event)

    def _pass_on(self, event: Event) -> None:
        if event.skipped:
            self.say(f"{event.skipped / 1e6:,.0f} MB of output came too fast to show. It is in log.txt.")
        if event.text:
            text = self._clean(event.text).removesuffix("\n")
            self.last_words = text.rpartition("\n")[2][:1000]
            (self.show if event.kind == "log" else self.say)(text)

    def _clean(self, text: str) -> str:
        """The pod has masked it already, but taking out a colour code may join the halves of a secret."""
        return self.mask.text(printable(text))

    def _read(self) -> Collected:
        rental, stamp = self.rental, self.order.resume or ""
        if self.rc != LOST and not rental.is_downloaded(stamp):
            raise GpubenchError(f"The run {stamp} ended, but the pod did not send it.")
        folder = rental.folder_of(stamp)
        damaged: list[str] = []
        runs = [each.run for each in read([folder / "run.json"], damaged)]
        # The record speaks for a job whose end we did not hear.
        rc = self.rc if self.rc is not None else 0 if runs and not _died(runs[0]) else LOST
        result = Collected(folder, rc, runs[0] if runs else None, damaged[0] if damaged else self.last_words)
        if result.run and result.built and (result.run.device.get("kind") == "gpu" or not rental.attempt.free):
            self.workload.mark_proven()
        return result


def _died(run: Run) -> bool:
    return run.status == "running" or run.reason == JOB_DIED


def shown_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
