"""Up, collect and destroy for many pods at once: a thread each, and whatever happens, each pod used is ended."""

import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpubench.bench.bundle.workload import Workload
from gpubench.bench.pod.jobs import LOST
from gpubench.bench.results.folder import read, write_results_md
from gpubench.bench.run import pods
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.collect import Collected, Collector
from gpubench.bench.run.feed import Feed
from gpubench.bench.run.schedule import Schedule
from gpubench.bench.setup.project import ignore_runs
from gpubench.errors import GpubenchError
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.config import projects
from gpubench.infra.rental.ending import StillBilling
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.rentals import Rental

BAD_INPUT = 2  # the harness's exit status
ROUND_MARGIN = 1.5  # a further round starts only with this many times its length left


class Fleet:
    """Nothing here prints: a stalled terminal must not keep a pod billing."""

    def __init__(self, project: Path, cards: list[CardRun], schedule: Schedule, keep: bool, feed: Feed) -> None:
        self.project, self.cards, self.schedule, self.keep, self.feed = project, cards, schedule, keep, feed
        self.stop = threading.Event()
        self.warnings: list[str] = []
        self._threads: list[threading.Thread] = []

    def run(self) -> None:
        """Returns once every pod is ended, kept, or known to be in doubt. So does an exception, such as Ctrl-C's."""
        ignore_runs(self.project, [card.stack for card in self.cards])
        over, interruption, ending = threading.Event(), None, False
        threading.Thread(target=self._serve_all, args=[over]).start()
        while not over.is_set():
            try:
                if self.stop.is_set() and not ending:
                    ending = True
                    self._end_all_at_once()
                over.wait(0.1)
            except BaseException as error:
                interruption = error
                self.stop.set()
        if interruption:
            raise interruption
        try:
            damaged = write_results_md(projects.results(self.project))
        except OSError as error:
            self.warnings.append(f"could not write results.md: {error.strerror}.")
        else:
            self.warnings += [f"left out of results.md: {damage}" for damage in damaged]

    def _serve_all(self, over: threading.Event) -> None:
        try:
            waiting = [card for card in self.cards if card.phase == "waiting"]
            # A pod that is free, or bills already, has nothing to gain by waiting.
            paying = sorted((c for c in waiting if c.quote and not c.settings.free), key=lambda c: c.usd_per_hour)
            for card in waiting:
                if card not in paying:
                    self._start(card)
            self._try_the_cheapest(paying)
            for card in paying:
                if card.phase == "waiting":
                    self._start(card)
            for thread in self._threads:
                thread.join()
            for card in self.cards:
                if card.phase == "kept" and self.stop.is_set():
                    self._end(card)
        finally:
            over.set()

    def _try_the_cheapest(self, paying: list[CardRun]) -> None:
        """One at a time until the pack has built somewhere, so that a typo costs one pod."""

        def proven() -> bool:
            # A bare command's failure may well be its card's, and it has no build to wait for.
            return all(each.plan.open_ended or each.proven for each in self.schedule.versions)

        for index, card in enumerate(paying[:-1]):
            if proven() or self.stop.is_set():
                return
            self.feed.say(card, "This pack has not built on a card yet, so the others wait for this one, the cheapest.")
            thread = self._start(card)
            while thread.is_alive() and card.phase != "ending" and not proven():
                thread.join(0.1)
            if any(map(_is_broken, card.results)):
                for other in paying[index + 1 :]:
                    other.phase, other.problem = "not started", f"Not rented, since the pack fails on {card.stack}."
                return
            if card.results and all(result.built for result in card.results):
                return

    def _start(self, card: CardRun) -> threading.Thread:
        card.phase = "running" if card.rental and card.rental.attempt.ready else "renting"
        thread = threading.Thread(target=self._serve, args=[card])
        thread.start()
        self._threads.append(thread)
        return thread

    def _serve(self, card: CardRun) -> None:
        if not card.rental and (objection := self._objection(card)):
            card.phase, card.problem = "not started", objection
            return
        card.started, failure = time.monotonic(), None
        try:
            if not card.rental or card.phase == "renting":
                card.used = True
                card.rental = pods.bring_up(self.project, card, partial(self.feed.say, card), self.stop)
            card.phase = "running"
            self._run_rounds(card, card.rental)
        except Exception as error:  # whatever it is, it must not cost the other pods, or leave this one up
            failure, known = error, isinstance(error, GpubenchError | OSError)
            card.problem = "Interrupted." if self.stop.is_set() else str(error) if known else repr(error)
        can_stay = card.problem and card.rental and card.rental.lease.current and not self.stop.is_set()
        # A pod that was up already may hold another run, which a refusal of ours must not end.
        if can_stay and (self.keep or not card.used):
            card.phase, card.ended = "kept" if card.used else "not started", time.monotonic()
        else:
            self._end(card, failure)
        card.comparison = self.schedule.verdict(card.results)

    def _objection(self, card: CardRun) -> str | None:
        """The quote may be minutes old by now."""
        try:
            if not self.stop.is_set():
                pods.check_unused(self.project, card.stack)
        except (GpubenchError, OSError) as error:
            return str(error)
        return "Interrupted." if self.stop.is_set() else None

    def _run_rounds(self, card: CardRun, rental: Rental) -> None:
        schedule, has_card = self.schedule, card.settings.card is not None
        for number in range(1, schedule.most_rounds + 1):
            began, card.round = time.monotonic(), number if schedule.baseline else 0
            # Both sides of a comparison are heard once; more rounds cannot mend a failure.
            for version in schedule.in_round(number):
                self._collect(card, rental, version, schedule.run_minutes(version, has_card, number))
            if card.problem or not schedule.wants_more(card.results):
                return
            quoted_s = 60 * (schedule.minutes(has_card, number + 1) - schedule.minutes(has_card, number))
            taken_s = time.monotonic() - began if number > 1 else 0.0  # the first one's build is not repeated
            if schedule.until_decided and rental.seconds_left() < ROUND_MARGIN * max(quoted_s, taken_s):
                self.feed.say(card, f"Stopping after round {number}: the deadline leaves no time for another.")
                return

    def _collect(self, card: CardRun, rental: Rental, version: Workload, minutes: float) -> None:
        card.done, card.activity = None, ""
        say, show = partial(self.feed.say, card), partial(self.feed.show, card)
        collector = Collector(rental, version, say, show, stop=self.stop, minutes=minutes)
        try:
            card.results.append(collector.collect())
        finally:
            card.used |= collector.started
            card.stamps += [collector.order.resume] if collector.order.resume else []
        if (problem := card.results[-1].problem) and not card.problem:
            late = rental.attempt.reason is Reason.DEADLINE
            card.problem = problem + " The pod's deadline had come: --minutes and --budget set it." * late

    def _end(self, card: CardRun, error: Exception | None = None) -> None:
        card.phase, card.done, card.activity, rental = "ending", None, "", card.rental
        pods.end(self.project, card, partial(self.feed.say, card), self.stop)
        if card.still_billing and isinstance(error, StillBilling):  # both say the same
            card.problem = "Its results are still on the pod."
        elif rental and len(card.stamps) > len(card.results):  # the last run was cut short, and its record came after
            folder = rental.folder_of(card.stamps[-1])
            card.results += [Collected(folder, LOST, each.run, "") for each in read([folder / "run.json"], [])]
        card.ended = time.monotonic()
        no_stock = isinstance(error, NoStock)
        card.phase = "no stock" if no_stock else "failed" if card.problem or card.still_billing else "done"

    def _end_all_at_once(self) -> None:
        """A pod's own thread may be deep in a copy or a boot, so the terminates are sent from others."""
        self.feed.say(None, "Interrupted: ending every pod now. This takes a few seconds.")
        for card in self.cards:
            if card.phase in ("renting", "running", "ending", "kept") and card.started is not None:
                threading.Thread(target=self._end_at_once, args=[card], daemon=True).start()

    def _end_at_once(self, card: CardRun) -> None:
        with suppress(GpubenchError, OSError):  # its own thread tries again, and reports
            pods.end_now(self.project, card.stack, partial(self.feed.say, card))


def _is_broken(result: Collected) -> bool:
    """Whether it failed as it would on any card, and not through this host or card."""
    if result.run is None or not result.run.measurements:
        return result.rc == BAD_INPUT
    return not result.built and any(row.status == "failed" for row in result.run.measurements)
