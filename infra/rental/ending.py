"""Ending pods: results home first, then terminate, then a listing that no longer shows them."""

import contextlib
import math
import os
from functools import partial

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import BadKey, Cloud, CloudError, NoKey, RateLimited
from gpubench.infra.config import names
from gpubench.infra.pricing import quotes
from gpubench.infra.remote import ssh
from gpubench.infra.rental import download, listings
from gpubench.infra.rental.store import Attempt, Lease
from gpubench.text import Say

TAKEOVER_S = 30.0  # how long the guard leaves a doomed pod to whoever doomed it
SHORTEST_COPY_S = 10.0
KNOCK_AGAIN_S = 3.0
ASK_AGAIN_S = 5.0  # a terminate that was accepted gets this long to show in the listing
RATE_LIMITED_S = 300.0  # a cloud that only asks us to queue is waited for this long


class StillBilling(GpubenchError):
    """A pod could not be shown to be gone."""


def end(lease: Lease, why: str, say: Say, copy_s: float = download.COPY_S) -> None:
    """End every pod of the lease, or raise `StillBilling`."""
    with lease.editing():
        # The deadline is what the budget can pay for, so a copy may hardly go past it.
        plan = [(each, min(copy_s, max(each.deadline - lease.now(), SHORTEST_COPY_S))) for each in lease.billing]
        for attempt, seconds in plan:
            attempt.doom(why, lease.now() + seconds + TAKEOVER_S)
    for attempt, seconds in plan:
        last_copy(lease, attempt, say, seconds)
        with lease.editing():
            attempt.doom(why, lease.now() + TAKEOVER_S)
    finish(lease, say, min(copy_s, SHORTEST_COPY_S))


def abandon(lease: Lease, attempt: Attempt, why: str, say: Say) -> None:
    """End one pod that holds no results."""
    with lease.editing():
        attempt.doom(why, lease.now())
    finish(lease, say)


def last_copy(lease: Lease, attempt: Attempt, say: Say, seconds: float) -> bool:
    """Returns whether a run came home. Failing here never keeps a pod billing: what is lost is named instead."""
    if not attempt.ready or attempt.emptied:
        return False
    try:
        return _empty_patiently(lease, attempt, say, seconds)
    except GpubenchError as error:
        if attempt.emptied:  # by another process, meanwhile
            return False
        if not attempt.used and all(lease.runs.values()):
            say("The pod no longer answers. Every run that was started on it is already home.")
            return False
        fate = "stays where it is" if attempt.free else "is lost with the pod, unless it was uploaded"
        say(f"Warning: could not copy results from the pod. {error} Whatever was not yet home {fate}.")
        return False


def _empty_patiently(lease: Lease, attempt: Attempt, say: Say, seconds: float) -> bool:
    until, told = clock.monotonic() + seconds, False
    while True:
        try:
            return _empty(lease, attempt, say, until - clock.monotonic())
        except ssh.Unreachable as error:
            lease.reload()  # whoever is in more of a hurry has moved the deadline in
            left_s = min(until - clock.monotonic(), attempt.deadline - lease.now())
            if not attempt.at_stake or left_s < 2 * KNOCK_AGAIN_S:
                raise
            if not told:
                told = True
                say(f"{error} It may hold results, so trying again for {clock.duration(left_s)} before ending it.")
        clock.sleep(KNOCK_AGAIN_S)


def _empty(lease: Lease, attempt: Attempt, say: Say, seconds: float) -> bool:
    runs = download.rescue(lease, attempt, say, seconds)
    for run in runs:
        say(f"{'Brought home' if run.whole else 'Brought home, unfinished'}: {run.folder}")
        for left in run.left[:5]:
            say(f"Warning: {left}")
    with lease.editing():
        attempt.emptied = True
    return bool(runs)


def finish(lease: Lease, say: Say, copy_s: float = SHORTEST_COPY_S) -> None:
    """Terminate the doomed pods until a listing shows that they are gone."""
    sweeper = Sweeper(lease, say, copy_s)
    started, patience_s, told = clock.monotonic(), lease.settings.settle_seconds, False
    settling_s = max([0.0, *(each.settled - lease.now() for each in doomed(lease) if not each.seen)])
    for tries in range(10_000):
        problem = sweeper.sweep()
        if not (left := doomed(lease)):
            return
        limit_s = RATE_LIMITED_S if isinstance(problem, RateLimited) else min(settling_s, patience_s) + patience_s
        if isinstance(problem, NoKey | BadKey | listings.OtherAccount) or clock.monotonic() - started >= limit_s:
            break
        if not told and not problem and not any(each.seen for each in left):
            told = True
            say(f"{left[0].name} is not listed, but may only be late. Watching for {clock.duration(settling_s)}.")
        if tries or problem:
            clock.sleep(clock.pause_after(problem, tries + 2))
    pods = ", ".join(f"{each.name} on {each.cloud} ({quotes.usd(each.usd_per_hour)}/h)" for each in left)
    raise StillBilling(
        f"NOT shown to be gone, and so possibly still billing: {pods}. "
        f"{problem or 'The cloud accepted the terminate, but still lists it.'} "
        f"Run this again, or `fab reap`, or end it in the cloud's console. Its guard, if it has one, keeps trying."
    )


def doomed(lease: Lease) -> list[Attempt]:
    return [attempt for attempt in lease.billing if attempt.doomed]


class Sweeper:
    """Rounds of terminating and listing. It remembers between rounds what it has asked for."""

    def __init__(self, lease: Lease, say: Say, copy_s: float = SHORTEST_COPY_S) -> None:
        self.lease, self.say, self.copy_s = lease, say, copy_s
        self.brought_home = False
        self._clouds: dict[str, Cloud] = {}
        self._accepted: dict[str, float] = {}
        self._failed: set[str] = set()

    def cloud(self, name: str) -> Cloud:
        if name not in self._clouds:
            self._clouds[name] = clouds.open_for(self.lease, name)
        return self._clouds[name]

    def sweep(self) -> CloudError | None:
        """One round over the doomed pods. Returns what stood in the way, if anything did."""
        self.lease.reload()
        problems: list[CloudError] = []
        for name in dict.fromkeys(attempt.cloud for attempt in doomed(self.lease)):
            try:
                cloud = self.cloud(name)
            except CloudError as error:
                problems.append(error)
                continue
            # A pod that was never listed is first looked for: then its absence needs no settling time.
            first = [each for each in doomed(self.lease) if each.seen and not self._owed_a_copy(each)]
            problems += self._terminate(cloud, first)
            listed = True
            try:
                listings.observe(self.lease, cloud)
            except CloudError as error:
                problems.insert(0, error)
                listed = False
            rest = [each for each in doomed(self.lease) if each.cloud == name and each not in first]
            problems += self._terminate(cloud, [each for each in rest if self._may_go(each, listed)])
        return problems[0] if problems else None

    def _owed_a_copy(self, attempt: Attempt) -> bool:
        """The outage that kept a terminate from the cloud may have spoilt the last copy too."""
        return attempt.pod_id in self._failed and attempt.at_stake

    def _may_go(self, attempt: Attempt, listed: bool) -> bool:
        """Makes the copy that is owed. A terminate sent into an outage could be the first thing to get through."""
        if self._owed_a_copy(attempt):
            with contextlib.suppress(GpubenchError):
                self.brought_home |= _empty(self.lease, attempt, self.say, self.copy_s)
        # `published` is the deadline that the budget pays for: dooming has moved the other one in.
        return listed or not self._owed_a_copy(attempt) or self.lease.now() >= (attempt.published or 0)

    def _terminate(self, cloud: Cloud, attempts: list[Attempt]) -> list[CloudError]:
        problems = []
        for attempt in attempts:
            if attempt.cloud != cloud.name or not attempt.pod_id:
                continue
            if clock.monotonic() - self._accepted.get(attempt.pod_id, -math.inf) < ASK_AGAIN_S:
                continue
            try:
                cloud.terminate(attempt.pod_id)
                self._accepted[attempt.pod_id] = clock.monotonic()
                self._failed.discard(attempt.pod_id)
            except CloudError as error:
                problems.append(error)
                if not isinstance(error, RateLimited):
                    self._failed.add(attempt.pod_id)
        return problems


def unfinished(lease: Lease) -> list[str]:
    return [f"Warning: the run {stamp} {_fate(lease, stamp)}." for stamp, home in lease.runs.items() if not home]


def _fate(lease: Lease, stamp: str) -> str:
    for folder in (lease.results / stamp, lease.rescued / stamp):
        if os.path.isdir(folder):
            return f"is partial: its pod ended first. What came home is in {folder}"
    return f"is {'not home' if lease.settings.free else 'lost'}: its pod ended before any of it was copied"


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
