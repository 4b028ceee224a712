"""Up, collect and destroy for many pods at once: a thread each, and whatever happens, each pod used is ended."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpubench.bench.bundle.workload import Workload
from gpubench.bench.run.budget import Seat, check_unused
from gpubench.bench.run.collect import Collected, Collector
from gpubench.errors import GpubenchError
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.pulumi import on_ready
from gpubench.infra.rental import download, rentals, renting

BAD_INPUT = 2  # the harness's exit status


class Fleet:
    """Every pod runs `schedule` in order. Nothing here prints: a stalled terminal must not keep a pod billing."""

    def __init__(self, project: Path, seats: list[Seat], schedule: list[Workload], keep: bool) -> None:
        self.project, self.seats, self.schedule, self.keep = project, seats, schedule, keep
        self.messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def run(self) -> None:
        """Returns once every pod is ended, kept, or known to be in doubt."""
        threading.Thread(target=self._end_all_on_stop, daemon=True).start()
        waiting = [seat for seat in self.seats if seat.phase == "waiting"]
        # A pod that is free, or bills already, has nothing to gain by waiting.
        paying = sorted((s for s in waiting if s.quote and not s.settings.free), key=lambda seat: seat.usd_per_hour)
        for seat in waiting:
            if seat not in paying:
                self._start(partial(self._serve, seat))
        self._try_the_cheapest(paying)
        for seat in paying:
            if seat.phase == "waiting":
                self._start(partial(self._serve, seat))
        for thread in self._threads:
            thread.join()
        for seat in self.seats:
            if seat.phase == "kept" and self.stop.is_set():
                self._end(seat)

    def _try_the_cheapest(self, paying: list[Seat]) -> None:
        """One at a time until the pack has built somewhere, so that a typo costs one pod."""
        for index, seat in enumerate(paying[:-1]):
            if all(workload.proven for workload in self.schedule) or self.stop.is_set():
                return
            self._say(seat, "This pack has not built on a card yet, so the others wait for this one, the cheapest.")
            thread = self._start(partial(self._serve, seat))
            while thread.is_alive() and seat.phase != "ending" and not all(each.proven for each in self.schedule):
                thread.join(0.1)
            if any(map(_is_broken, seat.results)):
                for other in paying[index + 1 :]:
                    other.phase, other.problem = "not started", f"Not rented, since the pack fails on {seat.stack}."
                return
            if seat.results and all(result.built for result in seat.results):
                return

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work)
        thread.start()
        self._threads.append(thread)
        return thread

    def _serve(self, seat: Seat) -> None:
        if not seat.rental and (objection := self._objection(seat)):
            seat.phase, seat.problem = "not started", objection
            return
        seat.started, no_stock = time.monotonic(), False
        try:
            self._measure(seat)
        except Exception as error:  # whatever it is, it must not cost the other pods, or leave this one up
            no_stock = isinstance(error, NoStock)
            known = isinstance(error, GpubenchError | OSError)
            seat.problem = "Interrupted." if self.stop.is_set() else str(error) if known else repr(error)
        can_stay = seat.problem and seat.rental and seat.rental.lease.current and not self.stop.is_set()
        # A pod that was up already may hold another run, which a refusal of ours must not end.
        if can_stay and (self.keep or not seat.used):
            seat.phase, seat.ended = "kept" if seat.used else "not started", time.monotonic()
        else:
            self._end(seat, no_stock)

    def _objection(self, seat: Seat) -> str | None:
        """The quote may be minutes old by now."""
        try:
            if not self.stop.is_set():
                check_unused(self.project, [seat.stack])
        except (GpubenchError, OSError) as error:
            return str(error)
        return "Interrupted." if self.stop.is_set() else None

    def _measure(self, seat: Seat) -> None:
        say = partial(self._say, seat)
        if not seat.rental:
            seat.phase, seat.used = "renting", True
            seat.rental = pulumi_cli.up(self.project, seat.stack, say, seat.overrides, self.stop)
        elif not seat.rental.attempt.ready:
            seat.phase, seat.used = "renting", True
            renting.rent(seat.rental.lease, say, self.stop.is_set)
            seat.rental = rentals.find(seat.stack, self.project)
            on_ready.run(seat.rental, say, self.stop.is_set)
        seat.phase = "measuring"
        for number, workload in enumerate(self.schedule, 1):
            prefix = f"{number}/{len(self.schedule)} " if len(self.schedule) > 1 else ""
            collector = Collector(seat.rental, workload, say, partial(_note_progress, seat, prefix), stop=self.stop)
            try:
                seat.results.append(collector.collect())
            finally:
                seat.used |= collector.order.resume is not None
            seat.problem = seat.problem or seat.results[-1].problem
            # Both sides of a comparison are heard once; more rounds cannot mend a failure.
            if seat.problem and number >= 2:
                return

    def _end(self, seat: Seat, no_stock: bool = False) -> None:
        seat.phase, seat.progress, say = "ending", "", partial(self._say, seat)
        copy_s = pulumi_cli.QUICK_COPY_S if self.stop.is_set() else download.COPY_S
        try:
            seat.cost_usd = rentals.end_now(seat.stack, say, copy_s)
        except Exception as error:
            seat.still_billing = str(error) or repr(error)
        else:
            seat.rental = None
            try:
                pulumi_cli.destroy(self.project, seat.stack, say)
            except Exception as error:
                if seat.stack in rentals.live():  # its last look found another pod with our tag
                    seat.still_billing = str(error)
                say(f"Warning: `pulumi destroy -s {seat.stack}` must still clear its state. {error}")
        seat.ended = time.monotonic()
        seat.phase = "no stock" if no_stock else "failed" if seat.problem or seat.still_billing else "done"

    def _end_all_on_stop(self) -> None:
        """A pod's own thread may be deep in a copy or a boot, so the terminates are sent from here."""
        self.stop.wait()
        for seat in self.seats:
            if seat.phase in ("renting", "measuring", "ending", "kept"):
                threading.Thread(target=self._end_at_once, args=[seat], daemon=True).start()

    def _end_at_once(self, seat: Seat) -> None:
        with suppress(GpubenchError, OSError):  # its own thread tries again, and reports
            rentals.end_now(seat.stack, partial(self._say, seat), pulumi_cli.QUICK_COPY_S)

    def _say(self, seat: Seat, text: str) -> None:
        self.messages.put(f"{seat.stack}: {text}")


def _note_progress(seat: Seat, prefix: str, lines: str) -> None:
    seat.progress = prefix + lines.rpartition("\n")[2]


def _is_broken(result: Collected) -> bool:
    """Whether it failed as it would on any card, and not through this host or card."""
    if result.run is None or not result.run.measurements:
        return result.rc == BAD_INPUT
    return not result.built and any(row.status == "failed" for row in result.run.measurements)
