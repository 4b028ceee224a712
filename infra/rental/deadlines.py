"""Moving a pod's deadline, for every layer that enforces it."""

import contextlib
import math
import shlex
from functools import partial

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Cloud
from gpubench.infra.config import names
from gpubench.infra.pricing import quotes
from gpubench.infra.remote import ssh
from gpubench.infra.rental import events as on
from gpubench.infra.rental import locks
from gpubench.infra.rental.state import Attempt, Phase
from gpubench.infra.rental.store import LOCK_S, Lease


def extend(lease: Lease, attempt: Attempt, seconds: float, budget_usd: float | None = None) -> None:
    """Move the deadline by `seconds`, within the budget, or within a new one."""
    deadline = attempt.deadline + seconds
    # Hosts that failed to boot have had their share.
    spent_usd = lease.spent_besides_usd(attempt)
    own_usd = attempt.budget_usd if budget_usd is None else budget_usd - spent_usd
    if deadline > attempt.limit + 1:
        room = clock.duration(attempt.limit - attempt.deadline)
        raise GpubenchError(
            f"This pod cannot live past {clock.moment(attempt.limit)}, {room} after its present deadline: that limit "
            f"was fixed when it was rented, so that its watchdog and `fab reap` can rely on it. Extend by less, or "
            f"destroy it and rent again with a larger maxMinutes and budgetUsd."
        )
    worst_usd = quotes.cost(attempt.usd_per_hour, attempt.once_usd, deadline - attempt.created + quotes.RESERVE_S)
    if worst_usd > own_usd + 1e-9:
        raise GpubenchError(
            f"That could cost {quotes.usd(worst_usd + spent_usd)} in all, and the budget is "
            f"{quotes.usd(own_usd + spent_usd)}. To allow it, add --budget {worst_usd + spent_usd + 0.005:.2f}"
        )
    move(lease, attempt, deadline, own_usd)


def move(lease: Lease, attempt: Attempt, deadline: float, budget_usd: float) -> None:
    """An earlier deadline holds at once. A later one holds only if the pod and its name have taken it too."""
    cloud = clouds.open_for(lease, attempt.cloud)
    before = lease.latest(attempt)
    attempt = lease.apply(attempt, on.Moved(deadline, budget_usd), must_save=True)
    if attempt.phase in (Phase.TERMINATING, Phase.GONE):
        raise GpubenchError(f"The pod of {lease.stack} is already being ended: {attempt.why}.")
    try:
        publish(lease, attempt, cloud)
    except BaseException:
        if deadline > before.deadline:  # the guard puts right whatever was half done
            lease.apply(attempt, on.Moved(min(lease.latest(attempt).deadline, before.deadline), before.budget_usd))
        raise


def publish(lease: Lease, attempt: Attempt, cloud: Cloud, wait_s: float = LOCK_S) -> None:
    """Tell the watchdog, through the pod's folder, and every `reap`, through the pod's name."""
    with contextlib.ExitStack() as held:
        # One at a time, and the newest: an older deadline that arrived last would end the pod early.
        with contextlib.suppress(OSError):  # a lease that is deleted has no other user
            held.enter_context(locks.held(lease.folder / "deadline.lock", wait_s))
        lease.reload()
        attempt = lease.latest(attempt)
        deadline, name = attempt.deadline, attempt.name
        write_on_pod(lease, attempt, deadline)
        if cloud.can_rename and attempt.pod_id:  # even to the recorded name: a rename may fail and yet succeed
            name = names.pod_name(lease.tag, deadline)
            clock.patiently(partial(cloud.rename, attempt.pod_id, name), 4)
        lease.apply(attempt, on.Published(deadline, name))


def paid_until(attempt: Attempt) -> float | None:
    """When the budget ends, traffic beyond the allowance aside: the watchdog meters that itself."""
    paid_s = quotes.paid_seconds(attempt.usd_per_hour, attempt.usd_once, attempt.budget_usd)
    return attempt.created + paid_s if math.isfinite(paid_s) else None


def write_on_pod(lease: Lease, attempt: Attempt, deadline: float) -> None:
    times = " ".join(str(int(each)) for each in (deadline, paid_until(attempt)) if each)
    script = f"cd {shlex.quote(attempt.root)} && echo {times} >.$$ && mv .$$ deadline && touch active"
    with ssh.connect(lease.login(attempt)) as connection:
        code, text = ssh.run(connection, script, seconds=ssh.CONNECT_S)
    if code:
        raise GpubenchError(f"The pod could not store its new deadline: {text.strip()!r:.200}")
