"""One pod's phase, and every rule about its time, money and results. Pure: see docs/architecture.md.

`apply` says what an event makes of a pod, and `next_action` what is to be done about it now.
Times are epoch seconds by the cloud's clock.
"""

import enum
from collections.abc import Set
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpubench.infra.clouds.base import Address, Machine, Pod
from gpubench.infra.config.settings import FREE_CLOUDS
from gpubench.infra.pricing import quotes
from gpubench.infra.rental import events as on
from gpubench.infra.rental.events import Reason

STOP_S = 30.0  # before the deadline, for a job to stop and its last files to be downloaded
BACKLOG_MARGIN = 1.5  # the link may slow down
LAST_DOWNLOAD_S = 10.0  # allowed to one who comes late to the deadline; the budget's reserve pays for it
DEAD_SILENCE_S = 120.0
HURRIED_SILENCE_S = 15.0
BOOT_GRACE_S = 30.0  # `up` gives up on a host first, so that it can show the host's log
LISTING_GAP_S = 45.0  # after a longer gap it may be we who were offline, so a count towards "dead" starts again
ROUND_S = 30.0
DOUBT_S = 5.0
DOWNLOAD_S = 10.0
IDLE_S = 1.0  # between two looks at a pod that is to end once the other commands let go of it
TERMINATE_S = 5.0  # a terminate that was accepted gets this long to show in the listing


class Phase(enum.Enum):
    REQUESTED = "requested"
    BOOTING = "booting"
    READY = "ready"
    DRAINING = "draining"
    TERMINATING = "terminating"
    GONE = "gone"


class Action(enum.Enum):
    WAIT = enum.auto()
    LIST = enum.auto()
    PUBLISH = enum.auto()  # tell the watchdog and the pod's name of a moved deadline
    DOWNLOAD = enum.auto()
    DRAIN = enum.auto()  # stop the jobs, then download for the last time
    TERMINATE = enum.auto()
    ACCOUNT = enum.auto()  # name in each run's record what went down with the pod


# Of two wishes to end a pod, the later in this list stands. Any other reason ends it without a download.
_URGENCY = [Reason.LAST_RUN, Reason.DEADLINE, Reason.FINISHED, Reason.DESTROYED, Reason.NOW]


class Attempt(Struct, frozen=True, kw_only=True):
    """One request to rent, recorded before it is sent, and the pod that came of it."""

    key: str  # unique in its lease. The name is too, but may change
    name: str
    cloud: str
    tier: str = ""
    key_id: str
    account: str | None = None
    foreign: bool = False  # rented from another machine, which has its SSH key and its guard
    machine: Machine = {}
    locations: tuple[str, ...] = ()  # where it was to be placed; empty for anywhere
    admission: dict[str, Any] | None = None  # what was advertised and what was found
    pod_id: str | None = None
    address: Address | None = None
    host_key: str | None = None
    root: str = ""  # the pod's folder, there
    on_ready: str | None = None  # the onReady command that has run on it

    phase: Phase = Phase.REQUESTED
    since: float = 0.0  # when it entered this phase; once GONE, when billing was shown to have stopped
    reason: Reason | None = None
    detail: str = ""
    patience_s: float | None = None  # how long after `since` the user wants it gone, whatever it holds

    usd_per_hour: float = 0.0
    quoted_usd_per_hour: float = 0.0
    usd_once: float = 0.0
    traffic_usd: float = 0.0
    waived_usd: float = 0.0  # of its rate, while it was loading. The deadline does not count on this
    budget_usd: float = 0.0
    created: float
    deadline: float  # what the budget pays for
    limit: float = 0.0  # how far `extend` may move it
    published: float | None = None  # the deadline that the watchdog and the name were last given
    boot_by: float | None = None

    settle_s: float = 60.0
    settled: float = 0.0  # before this, a listing without the pod may only be late
    seen: bool = False
    listed_at: float | None = None
    missing_since: float | None = None  # listed as stopped, or not at all, ever since
    terminated_at: float | None = None

    uses: int = 0
    holds_results: bool = False  # it may have some that are nowhere else
    downloaded_at: float | None = None  # when it last had nothing new
    silent_since: float | None = None
    backlog_bytes: int = 0
    backlog_s: float = 0.0
    drained: bool = False  # its last download left nothing behind
    accounted: bool = False

    @property
    def free(self) -> bool:
        return self.cloud in FREE_CLOUDS

    @property
    def ready(self) -> bool:
        return self.phase is Phase.READY

    @property
    def wanted(self) -> bool:
        return self.phase in (Phase.REQUESTED, Phase.BOOTING, Phase.READY)

    @property
    def ended(self) -> float | None:
        return self.since if self.phase is Phase.GONE else None

    @property
    def at_stake(self) -> bool:
        """Whether ending it could lose results. A free pod's are kept where they are."""
        return self.holds_results and not self.free

    @property
    def why(self) -> str:
        return self.detail or (on.WORDS[self.reason] if self.reason else "")

    @property
    def once_usd(self) -> float:
        """The quote's allowance for traffic, until the meter has passed it."""
        return max(self.usd_once, self.traffic_usd)

    def cost_usd(self, now: float) -> float:
        if not self.pod_id:
            return 0.0
        return quotes.cost(self.usd_per_hour, self.once_usd, (self.ended or now) - self.created) - self.waived_usd


def apply(pod: Attempt, event: on.Event) -> Attempt:
    match event:
        case on.Tick(at):
            return _tick(pod, at)
        case on.End():
            return _end(pod, event)
        case on.Answered():
            return _answered(pod, event)
        case on.Refused(at) if pod.pod_id is None:
            return _enter(pod, Phase.GONE, at, Reason.REFUSED)
        case on.Described(listed):
            return _priced(replace(pod, machine=pod.machine | listed.machine), listed)
        case on.Listed():
            return _listed(pod, event)
        case on.Pulling(boot_by, waived_usd) if pod.phase is Phase.BOOTING:
            return replace(pod, boot_by=boot_by, waived_usd=pod.waived_usd + waived_usd)
        case on.Checked(admission):
            return replace(pod, admission=admission)
        case on.LoggedIn(at, address, host_key, root, ready):
            pod = replace(pod, address=address, host_key=host_key, root=root)
            if ready and pod.phase is Phase.BOOTING:
                return _enter(replace(pod, downloaded_at=at), Phase.READY, at)
            return pod
        case on.Prepared(command):
            return replace(pod, on_ready=command)
        case on.Moved(deadline, budget_usd) if pod.wanted or pod.phase is Phase.DRAINING:
            if pod.reason is Reason.DEADLINE and deadline > pod.deadline:
                pod = replace(pod, phase=Phase.READY, reason=None)
            return replace(pod, deadline=deadline, budget_usd=budget_usd, published=None)
        case on.Published(deadline, name):
            return replace(pod, published=deadline, name=name)
        case on.Terminated(at) if pod.phase is Phase.TERMINATING:
            return replace(pod, terminated_at=at)
        case on.Forgotten(at) if pod.phase is not Phase.GONE:
            return _enter(pod, Phase.GONE, at, Reason.FORGOTTEN)
        case on.Accounted() if pod.phase is Phase.GONE:
            return replace(pod, accounted=True)
    return _download_event(pod, event) if pod.phase in (Phase.READY, Phase.DRAINING) else pod


def next_action(pod: Attempt, now: float, failing: Set[Action] = frozenset()) -> Action:
    """`failing` are those that the caller has just tried in vain: they must not keep the others waiting."""
    due: dict[Action, bool]  # the most urgent first
    if pod.phase is Phase.GONE:
        due = {Action.ACCOUNT: not pod.accounted}
    elif pod.phase is Phase.TERMINATING:
        # One that was never listed is first looked for: then its absence needs no settling time.
        looked = pod.seen or (pod.listed_at or 0) >= pod.since or Action.LIST in failing
        unproved = (pod.listed_at or 0) <= max(pod.since, pod.terminated_at or 0)
        due = {
            Action.TERMINATE: bool(pod.pod_id) and looked and _past(pod.terminated_at, TERMINATE_S, now),
            Action.LIST: unproved or _past(pod.listed_at, min(0.25 + (now - pod.since) / 2, DOUBT_S), now),
        }
    else:
        doubted = pod.missing_since is not None or pod.silent_since is not None
        idle_s = ROUND_S if pod.ready else IDLE_S
        pause_s = DOWNLOAD_S if pod.holds_results or doubted else idle_s
        due = {
            Action.DRAIN: download_action(pod) is Action.DRAIN,
            Action.LIST: _past(pod.listed_at or pod.created, DOUBT_S if doubted else ROUND_S, now),
            Action.PUBLISH: download_action(pod) is not None and pod.published != pod.deadline,
            Action.DOWNLOAD: download_action(pod) is Action.DOWNLOAD and _past(pod.downloaded_at, pause_s, now),
        }
    return next((action for action, is_due in due.items() if is_due and action not in failing), Action.WAIT)


def download_action(pod: Attempt) -> Action | None:
    """A download goes on for as long as this stays the same."""
    if pod.foreign or pod.phase not in (Phase.READY, Phase.DRAINING):
        return None
    return Action.DOWNLOAD if pod.ready or pod.reason is Reason.LAST_RUN else Action.DRAIN


def ends_by(pod: Attempt) -> float:
    """When a draining pod is terminated, whatever it still holds."""
    paid = max(pod.deadline, pod.since + LAST_DOWNLOAD_S)
    return paid if pod.patience_s is None else min(paid, pod.since + pod.patience_s)


def _past(last: float | None, pause_s: float, now: float) -> bool:
    """A time far ahead was written by a wrong clock, and must not put anything off."""
    return last is None or not -2 < now - last < pause_s


def _enter(pod: Attempt, phase: Phase, at: float, reason: Reason | None = None, detail: str = "") -> Attempt:
    """The first reason stays, unless it was only a wish to drain and something else has now ended the pod."""
    if reason and (pod.reason is None or pod.phase is Phase.DRAINING):
        pod = replace(pod, reason=reason, detail=detail)
    return replace(pod, phase=phase, since=at)


def _tick(pod: Attempt, now: float) -> Attempt:
    if pod.phase is Phase.DRAINING:
        if pod.since > now + DOUBT_S:  # it was wished by a wrong clock
            pod = replace(pod, since=now)
        if now >= ends_by(pod):
            return _enter(pod, Phase.TERMINATING, now, None if pod.reason is Reason.NOW else Reason.DEADLINE)
    if pod.wanted or pod.reason is Reason.LAST_RUN:
        lead_s = STOP_S + BACKLOG_MARGIN * pod.backlog_s if pod.holds_results else 0.0
        if now >= pod.deadline - lead_s:
            return _end(pod, on.End(now, Reason.DEADLINE))
    if pod.wanted and not pod.ready and pod.boot_by and now >= pod.boot_by + BOOT_GRACE_S:
        return _end(pod, on.End(now, Reason.NEVER_BOOTED))
    return pod


def _end(pod: Attempt, wish: on.End) -> Attempt:
    if pod.phase is Phase.GONE:
        return pod
    if pod.phase is Phase.TERMINATING:  # so that it is asked for again at once
        return replace(pod, terminated_at=None)
    if not download_action(pod):
        return _enter(pod, Phase.TERMINATING, wish.at, wish.reason, wish.detail)
    if wish.reason is Reason.FINISHED and not pod.holds_results:  # another look would only be billed
        return _enter(replace(pod, drained=True), Phase.TERMINATING, wish.at, wish.reason, wish.detail)
    if wish.reason not in _URGENCY:  # it became ready meanwhile, and someone may be using it
        wish = replace(wish, reason=Reason.DESTROYED, detail=wish.detail or on.WORDS[wish.reason])
    if pod.reason and _URGENCY.index(wish.reason) < _URGENCY.index(pod.reason):
        return pod
    if pod.reason is wish.reason and (wish.patience_s is None or wish.at + wish.patience_s >= ends_by(pod)):
        return pod
    pod = _enter(pod, Phase.DRAINING, wish.at, wish.reason, wish.detail)
    return replace(pod, patience_s=wish.patience_s, silent_since=None, downloaded_at=None)


def _answered(pod: Attempt, answer: on.Answered) -> Attempt:
    pod = replace(pod, pod_id=answer.pod_id or pod.pod_id, settled=answer.at + pod.settle_s)
    if answer.pod:
        pod = apply(pod, on.Described(answer.pod))
    if pod.phase is Phase.GONE:  # we slept through the settling time, and were given up
        return _enter(replace(pod, accounted=False), Phase.TERMINATING, answer.at)
    if answer.pod_id and not answer.pod:
        return _end(pod, on.End(answer.at, Reason.BAD_HOST, detail="the cloud failed to start it"))
    return _enter(pod, Phase.BOOTING, answer.at) if answer.pod and pod.phase is Phase.REQUESTED else pod


def _priced(pod: Attempt, listed: Pod) -> Attempt:
    """No cloud takes a price cap, so the deadline follows the billed rate and the metered traffic."""
    rate = listed.usd_per_hour or pod.usd_per_hour
    # A stopped pod shows the rate of its disk alone.
    rate = rate if listed.state == "running" else max(rate, pod.usd_per_hour)
    priced = replace(pod, usd_per_hour=rate, traffic_usd=max(pod.traffic_usd, listed.traffic_usd or 0.0))
    if not pod.budget_usd or (rate <= pod.usd_per_hour and priced.once_usd <= pod.once_usd):
        return priced
    paid_s = quotes.paid_seconds(rate, priced.once_usd, pod.budget_usd)
    return replace(priced, deadline=min(pod.deadline, pod.created + paid_s))


def _listed(pod: Attempt, listing: on.Listed) -> Attempt:
    at, listed = listing.at, listing.pod
    if abs(at - (pod.listed_at or pod.silent_since or at)) > LISTING_GAP_S:
        pod = replace(pod, missing_since=None, silent_since=pod.silent_since and at)
    if listed is None:
        return pod if pod.phase is Phase.GONE else _absent(replace(pod, listed_at=at), listing)
    pod = _priced(replace(pod, listed_at=at, pod_id=listed.id, seen=True, key_id=listing.key_id), listed)
    if pod.phase is Phase.GONE:
        return _enter(replace(pod, terminated_at=None), Phase.TERMINATING, at)
    if pod.phase is Phase.REQUESTED:
        pod = _enter(pod, Phase.BOOTING, at)
    if listed.state in ("starting", "running") or not download_action(pod):
        return replace(pod, missing_since=None)
    pod = replace(pod, missing_since=pod.missing_since or at)
    if _has_settled(pod, at) or (pod.silent_since and not pod.at_stake):
        return _enter(pod, Phase.TERMINATING, at, Reason.STOPPED, f"it is {listed.state} ({listed.status})")
    return pod


def _absent(pod: Attempt, listing: on.Listed) -> Attempt:
    at, before = listing.at, listing.before
    if before.settled != pod.settled or not (before.seen or listing.asked >= pod.settled):
        return pod  # the listing may only be late
    pod = replace(pod, missing_since=pod.missing_since or at)
    if not pod.pod_id:
        return _enter(pod, Phase.GONE, at, Reason.UNANSWERED)
    if pod.phase is Phase.TERMINATING:
        return _enter(pod, Phase.GONE, at) if before.terminated_at or _has_settled(pod, at) else pod
    # It is terminated all the same, in case the listing was wrong.
    return _enter(pod, Phase.TERMINATING, at, Reason.VANISHED) if _has_settled(pod, at) or not pod.at_stake else pod


def _has_settled(pod: Attempt, now: float) -> bool:
    return pod.missing_since is not None and now - pod.missing_since >= pod.settle_s


def _download_event(pod: Attempt, event: on.Event) -> Attempt:
    draining = pod.phase is Phase.DRAINING
    match event:
        case on.Used():
            return replace(pod, uses=pod.uses + 1, holds_results=True)
        case on.Receiving(backlog_bytes, backlog_s):
            pod = replace(pod, silent_since=None, missing_since=None, holds_results=True)
            return replace(pod, backlog_bytes=backlog_bytes, backlog_s=backlog_s)
        case on.Downloaded(at, uses, busy, last):
            pod = replace(pod, silent_since=None, missing_since=None, backlog_bytes=0, backlog_s=0.0)
            pod = replace(pod, downloaded_at=at, holds_results=busy or uses != pod.uses)
            if draining and last and uses == pod.uses:
                return _enter(replace(pod, drained=not busy), Phase.TERMINATING, at)
        case on.Unreached(at, silent_s):
            pod = replace(pod, silent_since=pod.silent_since or at - silent_s)
            return _silent(pod, at) if draining else pod
        case on.Reset(at):
            return _enter(pod, Phase.TERMINATING, at, Reason.RESET)
        case on.Unstored(at):
            pod = replace(pod, silent_since=None, missing_since=None)
            if draining and pod.free:
                return _enter(pod, Phase.TERMINATING, at)
    return pod


def _silent(pod: Attempt, now: float) -> Attempt:
    """A draining pod that does not answer."""
    since = pod.silent_since or now
    if pod.reason is Reason.LAST_RUN:
        return pod
    if not pod.at_stake or (pod.reason is Reason.NOW and now - since >= HURRIED_SILENCE_S):
        return _enter(pod, Phase.TERMINATING, now)
    # Counted by listings: only while the cloud answers is the silence the pod's, and not our own link's.
    if pod.reason is Reason.DESTROYED and (pod.listed_at or since) - since >= DEAD_SILENCE_S:
        return _enter(pod, Phase.TERMINATING, now, Reason.SILENT)
    return pod
