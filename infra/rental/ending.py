"""Ending a lease's pods: state the wish, then run the loop until they are shown to be gone."""

import contextlib
from collections.abc import Callable
from functools import partial

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import BadKey, CloudError, NoKey, RateLimited
from gpubench.infra.config import names
from gpubench.infra.pricing.quotes import usd
from gpubench.infra.remote.download import BadCopy
from gpubench.infra.rental import events as on
from gpubench.infra.rental import listings, locks, results, state
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.reconcile import Reconciler
from gpubench.infra.rental.state import Action, Attempt, Phase
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

RATE_LIMITED_S = 300.0  # a cloud that only asks us to queue is waited for this long
QUIET_S = 3.0  # an end that takes longer shows its progress
PROGRESS_S = 15.0


class StillBilling(GpubenchError):
    """A pod could not be shown to be gone."""


def end(
    lease: Lease,
    reason: Reason,
    say: Say,
    patience_s: float | None = None,
    detail: str = "",
    cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """End every pod of the lease, or raise `StillBilling`."""
    lease.reload()
    keys = {pod.key for pod in lease.billing}
    while True:
        wish(lease, reason, patience_s, detail)
        finish(lease, say, cancelled)
        if not any(pod.key in keys for pod in lease.billing):  # `extend` may have taken one back
            return


def wish(lease: Lease, reason: Reason, patience_s: float | None = None, detail: str = "") -> None:
    """From here on, whoever runs the loop ends them: the guard, if this process dies."""
    event = on.End(lease.now(), reason, patience_s, detail)

    def edit(lease: Lease) -> None:
        for pod in lease.billing:
            lease.advance(pod, event)

    with contextlib.suppress(locks.Busy):  # `finish` tries again
        lease.change(edit)


def abandon(lease: Lease, attempt: Attempt, why: str, say: Say) -> None:
    """End one pod that has not been used."""
    with contextlib.suppress(locks.Busy):
        lease.apply(attempt, on.End(lease.now(), Reason.BAD_HOST, detail=why))
    finish(lease, say)


def finish(lease: Lease, say: Say, cancelled: Callable[[], bool] = lambda: False) -> None:
    """Wait for the pods that are ending. Being `cancelled` leaves a long download to the guard."""
    waiter = _Waiter(lease, say, cancelled)
    waiter.reconciler.run(until=waiter.is_over)
    # A process that has the lock may be recording another pod.
    lease.change(lambda lease: None)


def catch_up(lease: Lease) -> None:
    """Do what is overdue for pods that are past draining, without waiting for any."""
    reconciler = Reconciler(lease, lease.note)
    for _ in range(4):
        for pod in lease.attempts:
            action = state.next_action(pod, lease.now())
            if pod.phase in (Phase.TERMINATING, Phase.GONE) and action is not Action.WAIT and not reconciler.failures:
                reconciler.attempt(pod, action)


def last_look(lease: Lease, say: Say) -> set[str]:
    """End anything else that carries the tag. Returns the other stacks that have pods in the same accounts."""
    others: set[str] = set()
    for name in dict.fromkeys(attempt.cloud for attempt in lease.attempts if not attempt.free):
        try:
            cloud = clouds.open_for(lease, name)
            pods = clock.patiently(partial(listings.observe, lease, cloud, claim_strays=True), 3)
        except CloudError as error:
            # The machine that rented knows every pod of the tag, and has shown each to be gone. No other does.
            if any(attempt.foreign for attempt in lease.attempts) and not lease.forgotten:
                raise StillBilling(f"Could not check {name} for other pods of {lease.tag}. {error}") from None
        else:
            others |= {ours.stack for pod in pods if (ours := names.parse(pod.name)) and ours.tag != lease.tag}
    finish(lease, say)
    return others


def ways_out(lease: Lease, pod: Attempt, problem: GpubenchError) -> StillBilling:
    rate = "is still up" if pod.free else f"still bills {usd(pod.usd_per_hour)}/h"
    size = f" ({pod.backlog_bytes / 1e6:,.0f} MB are left)" if pod.backlog_bytes else ""
    return StillBilling(
        f"{problem} The pod of {lease.stack} holds the only copy of its results{size}, so it {rate} until "
        f"{clock.moment(pod.deadline)} at the latest. To keep them, put that right and run "
        f"`pulumi destroy -s {lease.stack}`; the guard keeps trying too. "
        f"To give them up: `fab down --stack {lease.stack}`."
    )


class _Waiter:
    """Decides when waiting any longer is of no use."""

    def __init__(self, lease: Lease, say: Say, cancelled: Callable[[], bool]) -> None:
        self.lease, self.cancelled = lease, cancelled
        self.reconciler = Reconciler(lease, say, self._pulse)
        self.started = clock.monotonic()
        self.meter = Meter(lease, say)
        self.terminating: dict[str, float] = {}  # when each was first seen in that phase

    def is_over(self) -> bool:
        ending = [pod for pod in self.lease.attempts if not pod.wanted and not (pod.ended and pod.accounted)]
        self._pulse()
        for pod in ending:
            if pod.phase is Phase.DRAINING:
                self._check_draining(pod)
            elif pod.phase is Phase.TERMINATING:
                self._check_terminating(pod)
        # Billing has stopped by then, and whoever is in the way of the accounting does it.
        return all(pod.ended and self._gave_up_accounting(pod) for pod in ending)

    def _gave_up_accounting(self, pod: Attempt) -> bool:
        failure = self.reconciler.failures.get((pod.key, Action.ACCOUNT))
        return failure is not None and failure.tries >= 8

    def _left_to_guard(self) -> bool:
        return self.cancelled() and clock.monotonic() - self.started > state.STOP_S

    def _check_draining(self, pod: Attempt) -> None:
        problem = self.reconciler.problem(pod, Action.DRAIN)
        hopeless = results.CannotStore if pod.reason is not Reason.FINISHED else (results.CannotStore, BadCopy)
        if problem and isinstance(problem, hopeless):
            if pod.reason is not Reason.NOW:
                raise ways_out(self.lease, pod, problem)
            # Only our own failure gives the results up: the guard may run under limits that we do not.
            wish(self.lease, Reason.NOW, 0.0, pod.detail)
        if self._left_to_guard():
            raise ways_out(self.lease, pod, GpubenchError("Interrupted."))

    def _check_terminating(self, pod: Attempt) -> None:
        problem = self.reconciler.problem(pod, Action.LIST, Action.TERMINATE)
        waited_s = clock.monotonic() - self.terminating.setdefault(pod.key, clock.monotonic())
        # An absence has to last, unless the pod was listed before and its terminate accepted.
        settling = not pod.seen or pod.missing_since is not None
        patience_s = self.lease.settings.settle_seconds + settling * (pod.settle_s + 2)
        limit_s = RATE_LIMITED_S if isinstance(problem, RateLimited) else patience_s
        overdue = waited_s >= limit_s and (problem or (pod.listed_at or 0) > (pod.terminated_at or pod.since))
        if overdue or isinstance(problem, NoKey | BadKey | listings.OtherAccount):
            pods = ", ".join(f"{p.name} on {p.cloud} ({usd(p.usd_per_hour)}/h)" for p in self.lease.billing)
            raise StillBilling(
                f"NOT shown to be gone, and so possibly still billing: {pods}. "
                f"{problem or 'The cloud accepted the terminate, but still lists it.'} Run this again, or `fab reap`, "
                f"or end it in the cloud's console. Its guard, if it has one, keeps trying."
            )

    def _pulse(self) -> bool:
        self.meter.show(self.reconciler)
        return not self._left_to_guard()


class Meter:
    """Says, every so often, what a command is waiting for and what that costs."""

    def __init__(self, lease: Lease, say: Say) -> None:
        self.lease, self.say = lease, say
        self.speak_at = clock.monotonic() + QUIET_S
        self.backlogs: dict[str, int] = {}  # as last said

    def show(self, reconciler: Reconciler | None = None) -> None:
        if clock.monotonic() < self.speak_at:
            return
        for pod in self.lease.billing:
            if line := self._line(pod, reconciler.problem(pod, Action.DRAIN) if reconciler else None):
                self.speak_at = clock.monotonic() + PROGRESS_S
                self.backlogs[pod.key] = pod.backlog_bytes
                self.say(line)

    def _line(self, pod: Attempt, problem: GpubenchError | None) -> str | None:
        now = self.lease.now()
        if pod.phase is Phase.TERMINATING and not pod.seen:
            return f"{pod.name} is not listed, but may only be late. Watching for {clock.duration(pod.settled - now)}."
        if not state.download_action(pod):
            return None
        left_s = state.ends_by(pod) - now
        limit = f"It ends in {clock.duration(left_s)} at the latest, for {usd(pod.usd_per_hour * left_s / 3600)} more."
        if pod.silent_since is not None:
            cause = problem if problem and not isinstance(problem, locks.Busy) else "The pod does not answer."
            return f"{cause} It may hold results, so trying again; `fab down` gives them up. {limit}"
        if isinstance(problem, locks.Busy) and self.backlogs.get(pod.key) == pod.backlog_bytes:
            return f"The download is not advancing. {problem} If so, resume it or end it. {limit}"
        if pod.backlog_bytes:
            return (
                f"Downloading: {pod.backlog_bytes / 1e6:,.0f} MB are left, about {clock.duration(pod.backlog_s)} and "
                f"{usd(pod.usd_per_hour * pod.backlog_s / 3600)}. {limit}"
            )
        if pod.phase is not Phase.DRAINING:
            return None
        doing = "Waiting for another command's run" if pod.reason is Reason.LAST_RUN else "Stopping its jobs"
        return f"{doing}, and downloading the results. {limit}"
