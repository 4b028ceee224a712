"""Turning a listing of an account into events for a lease's pods."""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Address, Cloud, CloudError, Pod
from gpubench.infra.config import names
from gpubench.infra.remote import ssh
from gpubench.infra.rental import events as on
from gpubench.infra.rental.state import Attempt, Phase
from gpubench.infra.rental.store import Lease


class OtherAccount(CloudError):
    """The key at hand is not shown to be of the account that rented, so its listing proves nothing."""


class Before(NamedTuple):
    """What was known when a listing was asked for. A pod that another process first sees meanwhile may be missing."""

    asked: float  # monotonic
    attempts: list[Attempt]


def observe(lease: Lease, cloud: Cloud, *, claim_strays: bool = False) -> list[Pod]:
    """List the account, and bring the lease's attempts on that cloud up to date."""
    known = before(lease, cloud)
    pods = cloud.pods()
    conclude(lease, cloud, known, pods, claim_strays=claim_strays)
    return pods


def before(lease: Lease, cloud: Cloud) -> Before:
    lease.reload()
    return Before(clock.monotonic(), [each for each in lease.attempts if each.cloud == cloud.name])


def conclude(lease: Lease, cloud: Cloud, known: Before, pods: list[Pod], *, claim_strays: bool = False) -> None:
    """`claim_strays` ends pods that carry the tag but that this machine never asked for."""
    # By the clock of this very reply: ours may have been set since the last one.
    skew_s, now = cloud.skew_s, clock.now() + cloud.skew_s
    asked = now - (clock.monotonic() - known.asked)
    found = [(each, _match(each, pods)) for each in known.attempts]
    unproved = [each for each, pod in found if not pod and not each.ended and not same_account(each, cloud)]
    tagged = [pod for pod in pods if claim_strays and (name := names.parse(pod.name)) and name.tag == lease.tag]

    def edit(lease: Lease) -> None:
        lease.skew_s = skew_s
        for attempt, pod in found:
            if attempt not in unproved:
                lease.advance(attempt, on.Listed(now, asked, attempt, pod, cloud.key_id))
        for pod in tagged:
            if not any(_match(each, [pod]) for each in lease.attempts if each.cloud == cloud.name):
                lease.add(_own(pod, cloud, now, lease) if lease.rebuilt else stray(pod, cloud, now))

    lease.change(edit)
    if unproved:
        raise OtherAccount(
            f"Could not check {unproved[0].name}: this {cloud.name} key is not the one that rented it, nor shown to "
            f"be of the same account. Set that key. If it is lost, end the pod in the cloud's console, then: "
            f"fab down --stack {lease.stack} --forget"
        )


def relocate(lease: Lease, attempt: Attempt) -> bool | None:
    """Ask the cloud where a pod is that does not answer. Returns whether it has moved, or None for no answer."""
    with contextlib.suppress(CloudError):
        cloud = clouds.open_for(lease, attempt.cloud)
        observe(lease, cloud)
        pod = cloud.get(attempt.pod_id) if attempt.pod_id and not lease.latest(attempt).ended else None
        if pod and pod.state == "running" and pod.addresses:
            # Of several, one may be blocked from here, or lead to the cloud's own server, which has another host key.
            others = [each for each in pod.addresses if each != attempt.address] if len(pod.addresses) > 1 else []
            address = next((each for each in others if _takes_login(lease, attempt, each)), None)
            if address or attempt.address not in pod.addresses:
                address = address or pod.addresses[0]
                lease.apply(attempt, on.LoggedIn(lease.now(), address, attempt.host_key, attempt.root, False))
            return address is not None
    return None


def _takes_login(lease: Lease, attempt: Attempt, address: Address) -> bool:
    with contextlib.suppress(GpubenchError), ssh.connect(lease.login(attempt)._replace(address=address)):
        return True
    return False


def same_account(attempt: Attempt, cloud: Cloud) -> bool:
    return attempt.key_id == cloud.key_id or (attempt.account is not None and attempt.account == cloud.account())


def stray(pod: Pod, cloud: Cloud, now: float) -> Attempt:
    """A listed pod of ours that no lease here knows, as something to end."""
    return Attempt(
        key=f"{cloud.name} {pod.id}",
        name=pod.name,
        cloud=cloud.name,
        key_id=cloud.key_id,
        usd_per_hour=pod.usd_per_hour or 0.0,
        created=pod.created or now,
        deadline=now,
        pod_id=pod.id,
        seen=True,
        phase=Phase.TERMINATING,
        since=now,
        reason=on.Reason.STRAY,
    )


def _own(pod: Pod, cloud: Cloud, now: float, lease: Lease) -> Attempt:
    """A stray that the lease's key may still open."""
    name = names.parse(pod.name)
    return replace(
        stray(pod, cloud, now),
        phase=Phase.DRAINING,
        reason=on.Reason.DESTROYED,
        holds_results=True,
        deadline=name.limit if name else now,
        published=name.limit if name else now,
        budget_usd=lease.settings.budget_usd,
        settle_s=lease.settings.settle_seconds,
    )


def _match(attempt: Attempt, pods: list[Pod]) -> Pod | None:
    return next(
        (pod for pod in pods if (pod.id == attempt.pod_id if attempt.pod_id else pod.name == attempt.name)), None
    )
