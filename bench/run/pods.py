"""All that a run asks of the rental and of Pulumi."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from gpubench.bench.run.card import CardRun
from gpubench.errors import GpubenchError
from gpubench.infra.config.settings import PAID_CLOUDS
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.pulumi import on_ready
from gpubench.infra.rental import reap, rentals, renting, store
from gpubench.infra.rental.rentals import Rental
from gpubench.infra.rental.state import Phase
from gpubench.text import Say


@contextmanager
def sole_run_on(project: Path, stack: str) -> Iterator[None]:
    """The first of two runs to finish would end the pod under the other."""
    where = hashlib.sha256(f"{store.backend()} {project}".encode(errors="replace")).hexdigest()[:8]
    lock = filelock.FileLock(store.home() / "running" / f"{stack}-{where}.lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise GpubenchError(f"Another `fab run` is using {stack}. Wait for it, or stop it first.") from None
    try:
        yield
    finally:
        lock.release()


def already_up(project: Path, stack: str) -> Rental | None:
    """The stack's pod, or one that a killed command left booting."""
    rental: Rental | None
    try:
        rental = rentals.find(stack, project)
    except rentals.NotUp:
        rental = _left_booting(project, stack)
    return rental if rental and rental.attempt.wanted and renting.is_alive(rental.lease) else None


def _left_booting(project: Path, stack: str) -> Rental | None:
    for lease in store.of_stack(stack, project):
        if (attempt := lease.current) and not (attempt.foreign or lease.closed or renting.is_under_way(lease)):
            return Rental(lease, attempt)
    return None


def check_unused(project: Path, stack: str) -> None:
    """A run ends its stacks afterwards, so it must never take one that is somebody else's."""
    if folder := pulumi_cli.holder(project, stack):
        raise GpubenchError(f"{stack} is up for the project {folder}. Wait for it, or end it there with `fab down`.")
    leases = store.of_stack(stack, project)
    in_use = any(lease.current and renting.is_alive(lease) for lease in leases)
    in_use |= any(pod.phase is Phase.DRAINING for lease in leases for pod in lease.billing)
    if in_use or pulumi_cli.is_colleagues(project, stack):
        raise GpubenchError(
            f"{stack} is in use by another command, or from another machine. "
            f"Wait for it, or end it with `fab down --stack {stack}`."
        )


def bring_up(project: Path, card: CardRun, say: Say, stop: threading.Event) -> Rental:
    """Rents the card's pod, or waits for the one that is booting."""
    if not card.rental:
        return pulumi_cli.up(project, card.stack, say, card.overrides, stop)
    renting.rent(card.rental.lease, say, stop.is_set)
    rental = rentals.find(card.stack, project)
    on_ready.run(rental, say, stop.is_set)
    return rental


def end_now(project: Path, stack: str, say: Say) -> float:
    """Gives up what a moment's download does not fetch. Returns the cost in USD, once the pod is shown to be gone."""
    return rentals.end_now(stack, say, project=project)


def end(project: Path, card: CardRun, say: Say, stop: threading.Event) -> None:
    """Ends the card's pod once its runs are downloaded, and clears Pulumi's state. Raises nothing."""
    try:
        if stop.is_set():
            card.cost_usd = end_now(project, card.stack, say)
        else:
            card.cost_usd = rentals.end_after_run(card.stack, say, set(card.stamps), project)
        if any(lease.billing for lease in store.of_stack(card.stack, project)):  # for another command's run
            card.shared = True
            return
    except Exception as error:
        card.still_billing = str(error) or repr(error)
        return
    card.rental = None
    try:
        pulumi_cli.destroy(project, card.stack, say)
    except Exception as error:
        if card.stack in rentals.live(project):  # its last look found another pod with our tag
            card.still_billing = str(error)
        say(f"Warning: `pulumi destroy -s {card.stack}` must still clear its state. {error}")


def spent_usd(project: Path, card: CardRun) -> float:
    if card.phase == "renting" or card.still_billing:
        return sum(lease.spent_usd() for lease in store.of_stack(card.stack, project) if lease.billing)
    rental = card.rental
    return rental.lease.spent_usd() if rental else card.cost_usd


def stacks_up(ask_accounts: bool) -> tuple[set[str], bool]:
    """The stacks that have a pod, and whether the accounts show that there are no more."""
    up = reap.stacks_up(store.everything(), PAID_CLOUDS if ask_accounts else ())
    return set(up.stacks), ask_accounts and up.complete
