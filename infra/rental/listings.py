"""What a listing of the account proves about a lease's pods. Only here does a pod come to count as gone."""

import contextlib
from typing import NamedTuple

from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Cloud, CloudError, Pod
from gpubench.infra.config import names
from gpubench.infra.pricing import quotes
from gpubench.infra.rental.store import Attempt, Lease


class OtherAccount(CloudError):
    """The key at hand is not shown to be of the account that rented, so its listing proves nothing."""


class Before(NamedTuple):
    """What was known when a listing was asked for. A pod that another process first sees meanwhile may be missing."""

    asked: float  # monotonic
    settled: dict[Attempt, float]
    seen: set[Attempt]


def observe(lease: Lease, cloud: Cloud, *, claim_strays: bool = False) -> list[Pod]:
    """List the account, and bring the lease's attempts on that cloud up to date."""
    known = before(lease, cloud)
    pods = cloud.pods()
    conclude(lease, cloud, known, pods, claim_strays=claim_strays)
    return pods


def before(lease: Lease, cloud: Cloud) -> Before:
    lease.reload()
    here = [each for each in lease.billing if each.cloud == cloud.name]
    return Before(clock.monotonic(), {each: each.settled for each in here}, {each for each in here if each.seen})


def conclude(lease: Lease, cloud: Cloud, known: Before, pods: list[Pod], *, claim_strays: bool = False) -> None:
    """`claim_strays` dooms pods that carry the tag but that this machine never asked for."""
    # By the clock of this very reply: ours may have been set since the last one.
    asked = clock.now() + cloud.skew_s - (clock.monotonic() - known.asked)
    overdue = [each for each, settled in known.settled.items() if each in known.seen or asked >= settled]
    absent = [each for each in overdue if not _match(each, pods)]
    unproved = [each for each in absent if not same_account(each, cloud)]
    with lease.editing():
        lease.skew_s = cloud.skew_s
        mine = [each for each in lease.attempts if each.cloud == cloud.name]
        for attempt in mine:
            if pod := _match(attempt, pods):
                _present(lease, attempt, pod, cloud)
        for attempt in absent:
            if attempt not in unproved and attempt.settled == known.settled[attempt] and attempt.ended is None:
                attempt.ended = lease.now()
        for pod in pods if claim_strays else []:
            if (name := names.parse(pod.name)) and name.tag == lease.tag and not any(_match(a, [pod]) for a in mine):
                lease.attempts.append(stray(pod, cloud, lease.now()))
    if unproved:
        raise OtherAccount(
            f"Could not check {unproved[0].name}: this {cloud.name} key is not the one that rented it, nor shown to "
            f"be of the same account. Set that key. If it is lost, end the pod in the cloud's console, then: "
            f"fab down --stack {lease.stack} --forget"
        )


def relocate(lease: Lease, attempt: Attempt) -> bool:
    """Ask the cloud what became of a pod that does not answer. True if a restart gave it another address."""
    with contextlib.suppress(CloudError):
        cloud = clouds.open_for(lease, attempt.cloud)
        observe(lease, cloud)
        pod = cloud.get(attempt.pod_id) if attempt.pod_id and attempt.ended is None else None
        if pod and pod.addresses and attempt.address not in pod.addresses:
            with lease.editing():
                attempt.address = pod.addresses[0]
            return True
    return False


def same_account(attempt: Attempt, cloud: Cloud) -> bool:
    return attempt.key_id == cloud.key_id or (attempt.account is not None and attempt.account == cloud.account())


def stray(pod: Pod, cloud: Cloud, now: float) -> Attempt:
    """A listed pod of ours that no lease here knows, as something to end."""
    return Attempt(
        name=pod.name,
        cloud=cloud.name,
        key_id=cloud.key_id,
        usd_per_hour=pod.usd_per_hour or 0.0,
        created=pod.created or now,
        deadline=now,
        pod_id=pod.id,
        seen=True,
        doomed="it was found in the account",
    )


def reprice(attempt: Attempt, pod: Pod) -> None:
    """Neither cloud takes a price cap, so the deadline follows the billed rate. Call it while editing the lease."""
    # A stopped pod shows the rate of its disk alone.
    if pod.usd_per_hour and (pod.usd_per_hour > attempt.usd_per_hour or pod.state == "running"):
        if pod.usd_per_hour > attempt.usd_per_hour:
            paid_s = quotes.paid_seconds(pod.usd_per_hour, attempt.usd_once, attempt.budget_usd)
            attempt.deadline = min(attempt.deadline, attempt.created + paid_s)
        attempt.usd_per_hour = pod.usd_per_hour


def _match(attempt: Attempt, pods: list[Pod]) -> Pod | None:
    return next(
        (pod for pod in pods if (pod.id == attempt.pod_id if attempt.pod_id else pod.name == attempt.name)), None
    )


def _present(lease: Lease, attempt: Attempt, pod: Pod, cloud: Cloud) -> None:
    attempt.pod_id, attempt.seen, attempt.key_id = pod.id, True, cloud.key_id
    attempt.stopped = pod.state in ("stopped", "dead")
    reprice(attempt, pod)
    if attempt.ended is not None:
        attempt.ended = None
        attempt.doom("it was listed after it had been given up", lease.now())
    elif attempt.ready and attempt.stopped:
        attempt.doom(f"it is {pod.state}, which still bills ({pod.status})", lease.now())
