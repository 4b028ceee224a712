"""Driving the Pulumi CLI for a stack. Safe to call from one thread per stack."""

import json
import re
import socket
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from gpubench.errors import GpubenchError, Interrupted
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.config import projects, settings, tools
from gpubench.infra.pricing.quotes import OverBudget
from gpubench.infra.pulumi import on_ready
from gpubench.infra.pulumi.process import Locked, NoStack
from gpubench.infra.pulumi.process import PulumiFailed as PulumiFailed
from gpubench.infra.pulumi.process import run as run
from gpubench.infra.rental import rentals, renting, store
from gpubench.infra.rental.events import Reason
from gpubench.text import Say

_FAILURES: dict[str, type[GpubenchError]] = {"NoStock": NoStock, "OverBudget": OverBudget}
_LOCK_OWNER = re.compile(r"created by \S*@(\S+) \(pid (\d+)\)")


def up(
    project: Path,
    stack: str,
    say: Say,
    overrides: Mapping[str, object] | None = None,
    stop: threading.Event | None = None,
) -> rentals.Rental:
    """Create the stack if need be, rent its pod and wait until it is usable. No tracked file changes.

    Raises `NoStock`, `OverBudget`, `Interrupted` once `stop` is set, or another `GpubenchError`. Call `destroy`
    afterwards in every case.
    """
    cancelled = stop.is_set if stop else lambda: False
    settings.load(project, stack, overrides)
    env = {settings.OVERRIDES_ENV: json.dumps(dict(overrides or {}))}
    for lease in store.of_stack(stack, project):
        lease.set(failure=None)
    try:
        _update(project, stack, "up", say, env, cancelled)
    except PulumiFailed:
        if cancelled():
            raise Interrupted("Interrupted.") from None
        for kind, text in (lease.failure for lease in store.of_stack(stack, project) if lease.failure):
            raise _FAILURES.get(kind, GpubenchError)(text) from None
        raise
    for lease in store.of_stack(stack, project):
        if lease.current and not lease.current.foreign:
            rental = rentals.Rental(lease, renting.rent(lease, say, cancelled))
            on_ready.run(rental, say, cancelled)
            return rental
    raise Interrupted("Interrupted.") if cancelled() else rentals.NotUp(f"{stack} has no pod that this machine rented.")


def destroy(project: Path, stack: str, say: Say) -> float:
    """End the stack's pod, then clear Pulumi's state. Returns what the rental cost in USD.

    `ending.StillBilling` means that the pod may be billing; after `PulumiFailed` only the state is left.
    """
    # First, so that no pod bills while Pulumi starts or waits for a lock.
    cost_usd = sum(rentals.close(lease, Reason.DESTROYED, say) for lease in store.of_stack(stack, project))
    for lease in store.of_stack(stack, project):
        rentals.report(lease, say)
    clear(project, stack, say)
    return cost_usd


def clear(project: Path, stack: str, say: Say) -> None:
    """`pulumi destroy`, and whatever a killed CLI left behind."""
    if "pending operation" in _update(project, stack, "destroy", say):
        _update(project, stack, "refresh", say, flags=["--clear-pending-creates"])


def unclean_stacks(project: Path) -> set[str]:
    """Those with resources in Pulumi's state, or with a lock in our own back end."""
    listed = json.loads(run(project, "stack", "ls", "--json") or "[]")
    return {each["name"] for each in listed if each.get("resourceCount")} | {
        lock.parent.name for lock in _locks(project)
    }


def _locks(project: Path) -> list[Path]:
    return [] if store.backend() else list(store.home().glob(f"state/.pulumi/locks/*/{_name(project)}/*/*"))


def _name(project: Path) -> str:
    found = re.search(r"^name:\s*([\w.-]+)", (project / "Pulumi.yaml").read_text(encoding="utf-8-sig"), re.MULTILINE)
    return found[1] if found else "gpubench"


def holder(project: Path, stack: str) -> Path | None:
    """The other project of this machine that has the stack up. All that have one name in Pulumi share its stacks."""
    for lease in store.everything():
        if (
            lease.stack == stack
            and lease.billing
            and lease.backend == store.backend()
            and not lease.belongs_to(project)
        ):
            theirs = Path(lease.project)
            if _name(project) == (_name(theirs) if projects.is_project(theirs) else "gpubench"):
                return projects.user_folder(theirs)
    return None


def is_colleagues(project: Path, stack: str) -> bool:
    """Whether the state holds what another machine or project put there."""
    if holder(project, stack):
        return True
    if store.has_own_state(project):
        return False
    try:
        deployment = json.loads(run(project, "stack", "export", "--stack", stack))["deployment"]
    except NoStack:
        return False
    states = {each["type"]: each.get("outputs") for each in (deployment or {}).get("resources") or []}
    pod = states.get("gpubench:index:Pod")
    if not (state := pod or states.get("gpubench:index:Lease")):
        return False
    known = [lease for lease in store.of_stack(stack, project) if lease.tag == state["tag"]]
    rented = [each.created for lease in known for each in lease.attempts if not each.foreign]
    return pod["created"] not in rented if pod else not known


def _update(
    project: Path,
    stack: str,
    verb: str,
    say: Say,
    env: Mapping[str, str] | None = None,
    cancelled: Callable[[], bool] = lambda: False,
    flags: list[str] | None = None,
) -> str:
    arguments = [verb, "--yes", "--skip-preview", "--stack", stack, *(flags or [])]
    arguments += ["--config-file", str(settings.pulumi_file(project, stack))]
    env = {**(env or {}), tools.HAND_OVER_ENV: "1"}
    try:
        return run(project, *arguments, env=env, cancelled=cancelled, warn=say)
    except PulumiFailed as error:
        if isinstance(error, NoStack):
            if verb != "up":
                return ""
            _create(project, stack)
        elif isinstance(error, Locked) and _holders_are_dead(error):
            # `cancel` removes any lock, a live update's too.
            run(project, "cancel", "--yes", "--stack", stack)
        elif drafts := [lock for lock in _locks(project) if lock.parent.name == stack and lock.suffix == ".tmp"]:
            # A full disk leaves half a lock, which Pulumi can neither read nor pass. It was never anyone's.
            for draft in drafts:
                draft.unlink(missing_ok=True)
        else:
            raise
    return run(project, *arguments, env=env, cancelled=cancelled, warn=say)


def _create(project: Path, stack: str) -> None:
    run(project, "stack", "init", "--no-select", stack)
    if stack not in settings.stack_names(project):  # Pulumi has left it a file with nothing but a salt
        (project / "stacks" / f"Pulumi.{stack}.yaml").unlink(missing_ok=True)


def _holders_are_dead(error: Locked) -> bool:
    owners = _LOCK_OWNER.findall(str(error))
    return bool(owners) and all(_is_dead(*owner) for owner in owners)


def _is_dead(host: str, pid: str) -> bool:
    try:
        return host == socket.gethostname() and (
            (process := psutil.Process(int(pid))).status() == psutil.STATUS_ZOMBIE or "pulumi" not in process.name()
        )
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False
