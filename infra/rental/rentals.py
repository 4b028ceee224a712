"""A stack's live pod, as the desk uses it. Nothing here needs Pulumi, or depends on the cloud."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.config.settings import PAID_CLOUDS
from gpubench.infra.remote import ssh, uploads
from gpubench.infra.rental import download, ending, guard, listings, reap, store
from gpubench.infra.rental.store import Attempt, Lease
from gpubench.text import Say

if TYPE_CHECKING:
    from fabric import Connection


class NotUp(GpubenchError):
    """The stack has no usable pod."""


class Rental:
    def __init__(self, lease: Lease, attempt: Attempt) -> None:
        self.lease, self.attempt = lease, attempt
        self.stack = lease.stack
        self.cloud = attempt.cloud
        self.root = attempt.root  # the pod's folder there, as an absolute path
        self.results = lease.results  # results/<stack>; `copy_home` makes each run's folder in it

    @property
    def idle_s(self) -> float | None:
        """How long the pod outlives its last use once every result is home. None if it waits for its deadline."""
        return None if self.attempt.free else self.lease.settings.idle_minutes * 60 or None

    def seconds_left(self) -> float:
        self.lease.reload()
        return self.attempt.deadline - self.lease.now()

    def cost_usd(self) -> float:
        """So far, with any hosts that failed to boot."""
        self.lease.reload()
        return self.lease.spent_usd()

    def record(self) -> dict[str, Any]:
        """The `rental` of a run's record."""
        attempt = self.attempt
        return {
            "stack": self.stack,
            "cloud": attempt.cloud,
            "tier": None if attempt.free else attempt.tier,
            "tag": self.lease.tag,
            "pod_id": attempt.pod_id,
            "machine": {} if attempt.free else attempt.machine,
            "usd_per_hour": attempt.usd_per_hour,
            "usd_besides": attempt.usd_once + self.lease.spent_besides_usd(attempt),
            "first_run": not self.lease.runs,
            "created": attempt.created,
            "deadline": attempt.deadline,
            "card": self.lease.card,
        }

    def connect(self, attending: bool = True) -> Connection:
        """A new, open connection with the host key pinned. The guard leaves copying to an `attending` process.

        Raises `ssh.Unreachable`, which is worth a retry, or `ssh.WrongHostKey` or `NotUp`, which are not.
        """
        # A run that the lease does not know of could go down with the pod unnamed.
        with self.lease.editing(must_save=attending):
            self.lease.attendant = os.getpid() if attending else self.lease.attendant
            self.attempt.used = True
        self._check_up()
        try:
            return ssh.connect(self.lease.login(self.attempt))
        except (ssh.Unreachable, ssh.WrongHostKey):
            if listings.relocate(self.lease, self.attempt):
                return ssh.connect(self.lease.login(self.attempt))
            self._check_up()
            raise

    def copy_home(self, connection: Connection, seconds: float = download.COPY_S) -> list[download.Copied]:
        return download.copy_home(self.lease, self.attempt, connection, seconds)

    def is_home(self, stamp: str) -> bool:
        """Whether the run has ended and is verified here, whoever copied it."""
        self.lease.reload()
        return self.lease.runs.get(stamp, False)

    def ssh_command(self, command: str | None = None) -> list[str]:
        """OpenSSH's command line for a login, or for one command, in the pod's folder with the image's PATH."""
        setup = f"cd {shlex.quote(self.root)} && touch active; [ ! -f env.sh ] || . ./env.sh"
        line = ssh.command_line(self.lease.login(self.attempt))
        script = f"{setup}\n{command}" if command else f'{setup}\nexec "${{SHELL:-sh}}" -i'
        return [line[0], *([] if command else ["-t"]), *line[1:], shlex.join(["sh", "-c", script])]

    def _check_up(self) -> None:
        if self.attempt is not self.lease.current or self.lease.closed:
            raise _not_up(self.stack, self.lease)


def find(stack: str, project: Path | None = None) -> Rental:
    """The stack's pod, or `NotUp`. With `project`, results go to that checkout from now on."""
    found = store.of_stack(stack)
    for lease in found:
        if (attempt := lease.current) and attempt.ready:
            if project and str(project) != lease.project:
                with lease.editing():
                    lease.project = str(project)
            revive_guard(lease)
            return Rental(lease, attempt)
    if not found and (damage := store.damaged().get(stack)):
        raise NotUp(f"The pod of {stack} may be billing, and cannot be used: {damage} `fab down` ends it.")
    raise _not_up(stack, next((lease for lease in found if lease.attempts), None))


def live() -> list[str]:
    """The stacks that may have a pod, by this machine's leases."""
    up = {lease.stack for lease in store.everything() if lease.billing and lease.backend == store.backend()}
    return sorted(up or store.damaged())


def revive_guard(lease: Lease) -> bool:
    """A restart of this machine kills the guard. One without the right key would only be in a better one's way."""
    if all(each.foreign and not each.doomed for each in lease.billing) or (guard.pid(lease) and not lease.refused_key):
        return False
    with contextlib.suppress(GpubenchError):
        opened = [(each, clouds.open_for(lease, each.cloud)) for each in lease.billing]
        if all(listings.same_account(each, cloud) for each, cloud in opened):
            if lease.refused_key not in (None, *(cloud.key_id for _, cloud in opened)):
                guard.stop(lease)
                with lease.editing():
                    lease.refused_key = None
            return guard.ensure(lease)
    return False


def end_now(stack: str, say: Say, copy_s: float = download.COPY_S) -> float:
    """Copy home, terminate and prove it, without Pulumi, and stop an `up` in progress. Returns the cost in USD.

    Raises `ending.StillBilling`. Pulumi's state is left for `destroy` to clear.
    """
    return sum(close(lease, say, copy_s) for lease in store.of_stack(stack))


def close(lease: Lease, say: Say, copy_s: float = download.COPY_S) -> float:
    with lease.editing():
        lease.closed = True
    end(lease, say, copy_s)
    return lease.spent_usd()


def end(lease: Lease, say: Say, copy_s: float = download.COPY_S) -> None:
    """End the lease's pods. What could not be copied from one is fetched from its uploads."""
    try:
        ending.end(lease, "it was destroyed", say, copy_s)
    finally:
        revive_guard(lease)
    uncopied = [each for each in lease.attempts if each.ready and not each.emptied and not each.free]
    if uncopied and lease.settings.upload_url:
        try:
            fetched = uploads.read_back(lease.settings.upload_url, lease.stack, lease.results)
        except (GpubenchError, OSError) as error:
            say(f"Warning: could not read the pod's uploads. {error} Try: fab logs --stack {lease.stack}")
            return
        with lease.editing():
            for attempt in uncopied:
                attempt.emptied = True
            lease.runs |= {run.stamp: True for run in fetched if run.finished}
        for run in (run for run in fetched if run.stored):
            say(f"Read back the uploaded log and record: {lease.results / run.stamp}")


def release(lease: Lease, say: Say) -> set[str]:
    """End all that carries the lease's tag and delete the lease. Returns the other stacks that are still billing."""
    close(lease, say)
    others = ending.last_look(lease, say)
    if used := {attempt.cloud for attempt in lease.attempts if not attempt.free}:
        others |= set(reap.stacks_up([], [name for name in PAID_CLOUDS if name not in used]).stacks)
    report(lease, say)
    guard.stop(lease)
    store.remove(lease)
    return others | store.billing_stacks()


def forget(lease: Lease) -> None:
    """Take the user's word that the lease's pods are gone."""
    with lease.editing(must_save=True):
        lease.forgotten = True
        for attempt in lease.billing:
            attempt.ended = lease.now()


def report(lease: Lease, say: Say) -> None:
    """Say once what happened while nobody was looking, and what went down with the pod."""
    with lease.editing():
        lines = [*lease.notes, *ending.unfinished(lease)]
        lease.notes, lease.runs = [], {}
    for line in lines:
        say(line)


def _not_up(stack: str, lease: Lease | None) -> NotUp:
    if not lease or not lease.attempts:
        return NotUp(f"The stack {stack} is not up. Start it with: pulumi up -s {stack}")
    if lease.current and not lease.closed:
        return NotUp(f"The pod of {stack} is not ready. Wait for `pulumi up -s {stack}`, or run it again.")
    last = lease.attempts[-1]
    when = f"ended by {clock.moment(last.ended)}" if last.ended else "is being ended"
    why = last.doomed or "its watchdog, the cloud or another user ended it"
    lines = [f"The pod of {stack} {when}: {why}. `pulumi up -s {stack}` rents another.", *ending.unfinished(lease)]
    return NotUp("\n".join(lines))
