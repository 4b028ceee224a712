"""The one timing loop: gate, warm up, sample in interleaved rounds, and check the timed output."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any, TypeVar

from gpubench.errors import GpubenchError
from gpubench.harness.backends.device import Device, Timing
from gpubench.harness.faults import Mismatch, Skip
from gpubench.harness.measure import background, calls, stopping
from gpubench.harness.measure.entry import Entry
from gpubench.harness.measure.queue import Queue
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.pack import Absent, Case, Variant
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.schema import Measurement

TRIAL_ROUNDS = 3
SUSTAINED_SAMPLE_S = 0.5
MIN_LAUNCH_S = 1e-6

T = TypeVar("T")


@dataclass
class Bench:
    """A device, and the stage's view of time, temperature and the log."""

    device: Device
    clock: Callable[[], float] = time.monotonic
    celsius: Callable[[], float | None] = lambda: None
    log: Callable[[str], None] = lambda text: None
    alive: Callable[[], None] = lambda: None
    attempt: Callable[[str], AbstractContextManager[object]] = nullcontext  # as in Context
    leave_out: Callable[[str, Exception], Exception] = lambda variant, error: error  # gives what its row says instead


def ended_by(error: Exception, row: Measurement, log: Callable[[str], None]) -> Measurement:
    """Turn a row into the record of why it has no figure."""
    row.status, row.value, row.samples, row.times = "skipped" if isinstance(error, Skip) else "failed", None, [], []
    row.reason = str(error)
    if not isinstance(error, GpubenchError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        row.reason = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
    if isinstance(error, Mismatch) and row.role == "own":
        row.detail["mismatch"] = True
    if row.status == "failed":
        log(f"failed: {' '.join(filter(None, (row.case, row.variant)))}: {row.reason}")
    return row


class Trial:
    """One case on one device. `gate` comes first; `measure` times only what passed it."""

    def __init__(self, case: Case, bench: Bench, *, own_only: bool = False) -> None:
        self.case, self.bench = case, bench
        bench.device.activate()
        bench.device.used.clear()
        started = time.perf_counter()
        self._queue = case.queue() if case.queue else None
        offered = []
        for each in case.variants():
            offered += [each] if each.role == "own" or not own_only else []
            bench.alive()  # on a new card, each vendor's library may compile for a minute
        bench.device.sync()
        self._detail = {"build_ms": (time.perf_counter() - started) * 1e3, **case.detail}
        self._entries = [Entry(case, each, self._row(each)) for each in offered if isinstance(each, Variant)]
        self._absent = [self._row(each) for each in offered if isinstance(each, Absent)]

    def _row(self, variant: Variant | Absent) -> Measurement:
        return Measurement(
            stage="",
            pack="",
            case=self.case.name,
            variant=variant.name,
            status="skipped",
            reason=variant.reason if isinstance(variant, Absent) else None,
            unit=self.case.unit.name,
            better=self.case.unit.better,
            role=variant.role,
            detail=from_pack(dict(self._detail)),
        )

    def _standing(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.standing]

    def _guard(self, entry: Entry, step: Callable[..., T], *arguments: Any) -> T | None:
        """One variant's fault spares the others, unless it broke the device: then `sync` raises."""
        variant = entry.variant
        try:
            with self.bench.attempt(variant.name) if self._queue or variant.experimental else nullcontext():
                try:
                    return step(*arguments)
                except Exception:
                    self._sync()
                    raise
        except Exception as error:
            self._sync()
            if variant.experimental:
                error, entry.row.detail["headline"] = self.bench.leave_out(variant.name, error), False
            ended_by(error, entry.row, self.bench.log)
            return None
        finally:
            self.bench.alive()

    def _sync(self) -> None:
        (self._queue or self.bench.device).sync()

    def gate(self) -> Measurement | None:
        """The row of the stage `gate`, which counts the checks that our own variants passed."""
        passed: list[str] = []
        for entry in self._entries:
            variant, lines = entry.variant, list[str]()
            self._guard(entry, self._gate_one, variant, lines)
            passed += [f"{variant.name}: {line}" for line in lines if variant.role == "own" and entry.standing]
        own = [row for row in (*(entry.row for entry in self._entries), *self._absent) if row.role == "own"]
        row = Measurement(stage="gate", pack="", case=self.case.name, status="ok", value=len(passed), unit="checks")
        row.detail = {"checks": passed, "build_ms": self._detail["build_ms"]}
        if failed := [each for each in own if each.status == "failed"]:
            row.status, row.value, row.variant, row.reason = "failed", None, failed[0].variant, failed[0].reason
            row.detail["mismatch"] = any(each.detail.get("mismatch") for each in failed)
        elif own and all(each.reason for each in own):
            row.status, row.value, row.reason = "skipped", None, own[0].reason
        elif not passed:
            return None
        return row

    def _gate_one(self, variant: Variant, passed: list[str]) -> None:
        for line in variant.gate() if variant.gate else ():
            passed.append(line)
            self.bench.alive()
        if not self.case.once:
            variant.reset()
            variant.launch()
            self._sync()
            variant.check()
            passed.append("the output of one launch")

    def measure(self, pace: Pace) -> Iterator[Measurement]:
        """A sustained row comes twice if more is timed after it, so that a crash there cannot take it."""
        with background.paused(self.bench.alive):
            yield from self._time(pace)
        yield from self._results()

    def _time(self, pace: Pace) -> Iterator[Measurement]:
        if self.case.once:
            for entry in self._standing():
                self._sample(entry, 1, last=True)
        elif self._queue and not pace.sustain:
            self._time_calls(self._queue, pace)
        else:
            # The card warms up under any of them, so they share the time.
            for entry in (entries := self._standing()):
                self._guard(entry, self._warm_up, entry, pace.warm_up_s / len(entries))
            ranked = self._choose(pace) if self.case.choose else []
            yield from self._time_batches(pace)
            for chosen, runner_up in pairwise(ranked):
                if chosen.standing or not chosen.variant.experimental:
                    break
                self._entries.append(runner_up)
                yield from self._time_batches(pace)

    def _time_batches(self, pace: Pace) -> Iterator[Measurement]:
        for entry in [entry for entry in self._standing() if pace.sustain and entry.variant.role == "own"]:
            self._sustain(entry, pace)
            if entry.standing and not all(each.taken for each in self._standing()):
                entry.conclude(self.bench.device)
                yield entry.row
        self._rounds([entry for entry in self._standing() if not entry.taken], pace)

    def _results(self) -> list[Measurement]:
        for entry in self._standing():
            if entry.row.status != "ok":
                entry.conclude(self.bench.device)
        rows = [entry.row for entry in self._entries] + self._absent
        ceiling = Measurement.best(row for row in rows if row.role == "ceiling")
        for row in rows:
            if ceiling and ceiling.value and row.value and row.role != "ceiling":
                share = row.value / ceiling.value
                row.detail["ceiling_share"] = share if row.better == "higher" else 1 / share
        if self._queue:
            calls.add_speedups([(entry.row, entry.calls.kernels) for entry in self._standing() if entry.calls])
        return rows

    def _time_calls(self, queue: Queue, pace: Pace) -> None:
        for entry in self._entries:
            entry.calls = calls.Calls(entry.variant, queue, pace)

        def each(step: Callable[..., object], *arguments: object) -> list[object]:
            return [self._guard(entry, step, entry.calls, *arguments) for entry in self._standing()]

        each(calls.Calls.warm_up)
        each(calls.Calls.prepare, calls.best_timer(queue, lambda: all(each(calls.Calls.fits_a_graph)), self.bench.log))
        self._rounds(self._standing(), pace)
        each(calls.Calls.finish)

    def _warm_up(self, entry: Entry, seconds: float) -> None:
        """By time, not by count: clocks take as long to rise for a short kernel as for a long one."""
        count, spent = 1, 0.0
        if self._queue:
            entry.variant.reset()
        while spent + entry.launch_s / 2 < seconds:
            wall_s = self.bench.device.time(entry.variant.launch, count).wall_s
            entry.launch_s, spent = max(wall_s / count, MIN_LAUNCH_S), spent + wall_s
            count = min(8 * count, stopping.launches(seconds / 2, entry.launch_s))

    def _choose(self, pace: Pace) -> list[Entry]:
        """Keeps the best of our own variants. Returns them all, the best first."""
        rivals = [entry for entry in self._standing() if entry.variant.role == "own"]
        if len(rivals) < 2:
            return rivals
        close = rivals
        for index in range(TRIAL_ROUNDS):
            for entry in close:
                count = stopping.launches(pace.warm_up_s / TRIAL_ROUNDS, entry.launch_s)
                # Only the first round is run by all, so it is checked. The gate has just checked a single launch.
                self._sample(entry, count, last=index == 0 and count > 1)
            close = self._contenders([entry for entry in close if entry.standing])
            if len(close) < 2:
                break
        rivals = [entry for entry in rivals if entry.standing]
        for entry in rivals:
            entry.conclude(self.bench.device)
        trial = {entry.variant.name: entry.row.value for entry in rivals}
        sign = 1 if self.case.unit.better == "lower" else -1
        rivals.sort(key=lambda entry: (entry not in close, sign * (entry.row.value or 0)))
        for entry in rivals:
            entry.row, entry.taken = self._row(entry.variant), []
            entry.row.detail["trial"] = trial
        self._entries = [each for each in self._entries if each not in rivals[1:]]
        return rivals

    def _contenders(self, rivals: Sequence[Entry]) -> list[Entry]:
        """The end of its warm-up counts as one more timing of each."""
        costs = [
            [each / (entry.variant.work or self.case.work) for each in (entry.launch_s, *entry.seconds()[0])]
            for entry in rivals
        ]
        return list(compress(rivals, stopping.contenders(costs)))

    def _rounds(self, entries: Sequence[Entry], pace: Pace) -> None:
        """In turn, so that a change of clocks falls on every variant alike."""
        wanted = [(entry, entry.calls.rounds if entry.calls else pace.rounds(entry.launch_s)) for entry in entries]
        settles = self.case.settles and not self._queue
        for index in range(max((rounds for _, rounds in wanted), default=0)):
            due = [(entry, rounds) for entry, rounds in wanted if entry.standing and index < rounds]
            settled = settles and pace.settled(entry.seconds()[0] for entry, _ in due)
            for entry, rounds in due:
                count = 1 if entry.calls else stopping.launches(pace.seconds / rounds, entry.launch_s)
                self._sample(entry, count, settled or index == rounds - 1)
            if settled:
                break

    def _sustain(self, entry: Entry, pace: Pace) -> None:
        entry.sustained = True
        least, most = pace.sustain or (0.0, 0.0)
        count = stopping.launches(min(SUSTAINED_SAMPLE_S, least / 10), entry.launch_s)
        started, level, told = self.bench.clock(), False, 0.0
        celsius: list[float | None] = []
        while entry.standing:
            elapsed = self.bench.clock() - started + count * entry.launch_s  # with the last sample, which is to come
            if len(entry.taken) >= stopping.MIN_SAMPLES and elapsed >= least:
                seconds = [each.device_s for _, each in entry.taken]
                level = stopping.levelled(entry.row.times, seconds, celsius, self.bench.device.info.arch)
                if level or elapsed >= most:
                    break
            if elapsed - told >= 10:
                told = elapsed
                self.bench.log(f"{self.case.name}: {elapsed:.0f} s of {most:.0f} at most")
            self._sample(entry, count, last=False)
            celsius.append(self.bench.celsius())
        if entry.standing:
            self._sample(entry, count, last=True)
        if entry.standing and most > least:
            entry.row.detail["levelled"] = level

    def _sample(self, entry: Entry, count: int, last: bool) -> None:
        self._guard(entry, self._one_call if entry.calls else self._batch, entry, count, last)

    def _one_call(self, entry: Entry, count: int, last: bool) -> None:
        assert entry.calls
        entry.row.detail.setdefault("started", self.bench.clock())
        seconds = entry.calls.sample(last)
        entry.taken.append((count, Timing(seconds, seconds)))
        entry.row.times.append(self.bench.clock())

    def _batch(self, entry: Entry, count: int, last: bool) -> None:
        if last or self._queue:  # there, another variant's reset has moved the buffers
            entry.variant.reset()
        entry.row.detail.setdefault("started", self.bench.clock())
        entry.taken.append((count, self.bench.device.time(entry.variant.launch, count)))
        entry.row.times.append(self.bench.clock())
        if entry.variant.keep:
            entry.variant.keep()
        if last:
            entry.row.answer = entry.variant.check()
