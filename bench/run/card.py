"""One card of a run, from its quote to the end of its pod."""

import time
from dataclasses import dataclass, field
from typing import Literal

from gpubench.bench.results.folder import Result
from gpubench.bench.results.verdict import Comparison
from gpubench.bench.run.collect import Collected
from gpubench.infra import clock
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import quotes
from gpubench.infra.pricing.quotes import Quote
from gpubench.infra.rental.rentals import Rental

Phase = Literal["waiting", "renting", "running", "ending", "done", "failed", "no stock", "not started", "kept"]


@dataclass(eq=False)
class CardRun:
    stack: str
    settings: Settings
    overrides: dict[str, object] = field(default_factory=dict)
    quote: Quote | None = None  # None without stock, and for a pod that was up already
    rental: Rental | None = None
    used: bool = False  # this command has brought its pod up, or has a run on it
    shared: bool = False  # its pod stays up for the run of another command
    stamps: list[str] = field(default_factory=list)  # of our runs on the pod, finished or not
    phase: Phase = "waiting"
    round: int = 0  # of a comparison, from 1
    done: float | None = None  # the share of the present run that is over, once its harness has said
    activity: str = ""
    problem: str | None = None
    results: list[Collected] = field(default_factory=list)
    comparison: Comparison | None = None
    started: float | None = None
    ended: float | None = None
    cost_usd: float = 0.0
    still_billing: str | None = None

    @property
    def records(self) -> list[Result]:
        return [Result(each.folder / "run.json", each.run) for each in self.results if each.run]

    @property
    def left_up(self) -> str | None:
        """For a pod that outlives the run on purpose: what it bills, until when, and the ways to it."""
        if not (rental := self.rental):
            return None
        rate, until = quotes.usd(rental.attempt.usd_per_hour), clock.moment(rental.attempt.deadline)
        ways = f"`fab ssh --stack {self.stack}` logs in; `fab down --stack {self.stack}` ends it"
        if self.shared:
            return f"{self.stack} still bills {rate}/h for another command's run, until {until} at the latest."
        idle = f", or until it is idle for {clock.duration(rental.idle_s)}" if rental.idle_s else ""
        why = "is kept, and" if self.phase == "kept" else "was up already and is left as it was: it still"
        return f"{self.stack} {why} bills {rate}/h until {until}{idle}. {ways}."

    @property
    def seconds(self) -> float:
        return 0.0 if self.started is None else (self.ended or time.monotonic()) - self.started

    @property
    def usd_per_hour(self) -> float:
        return self.quote.usd_per_hour if self.quote else self.rental.attempt.usd_per_hour if self.rental else 0.0

    @property
    def expected_usd(self) -> float:
        if self.quote:
            return self.quote.expected_usd
        return quotes.cost(self.usd_per_hour, 0.0, self.settings.run_minutes * 60 + quotes.USUAL_TEARDOWN_S)

    @property
    def most_usd(self) -> float:
        """Its whole budget: the offer that is taken in the end may be dearer than the quote."""
        if self.quote:
            return 0.0 if self.settings.free else self.settings.budget_usd
        if self.rental and not self.rental.attempt.ready and not self.settings.free:
            return self.rental.lease.settings.budget_usd  # its host may yet be given up for another
        if self.rental:
            left_s = self.rental.seconds_left() + quotes.RESERVE_S
            return self.rental.cost_usd() + quotes.cost(self.usd_per_hour, 0.0, left_s)
        return 0.0
