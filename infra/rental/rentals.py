"""A stack's live pod, as the commands use it. Nothing here needs Pulumi, or depends on the cloud."""

from __future__ import annotations

import contextlib
import shlex
import threading
from collections.abc import Callable, Iterator, Set
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.config import projects
from gpubench.infra.remote import ssh
from gpubench.infra.rental import ending, guard, listings, locks, reap, results, state, store
from gpubench.infra.rental import events as on
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.reconcile import Reconciler
from gpubench.infra.rental.state import Action, Attempt, Phase
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

if TYPE_CHECKING:
    from fabric import Connection

SIGNAL_S = 2.0  # what a download may take after Ctrl-C
DOWN_S = 120.0  # and in `fab down`


class NotUp(GpubenchError):
    """The stack has no usable pod."""


class Rental:
    def __init__(self, lease: Lease, attempt: Attempt) -> None:
        self.lease, self._attempt = lease, attempt
        self.stack = lease.stack
        self.cloud = attempt.cloud
        self.results = lease.results  # results/<stack>
        self._ahead: Future[Connection] | None = None

    @property
    def attempt(self) -> Attempt:
        return self.lease.latest(self._attempt)

    @property
    def root(self) -> str:
        """The pod's folder there, as an absolute path."""
        return self.attempt.root

    @property
    def idle_s(self) -> float | None:
        """How long the pod outlives its last use once all is downloaded. None if it waits for its deadline."""
        return None if self.attempt.free else self.lease.settings.idle_minutes * 60 or None

    def is_up(self) -> bool:
        """Whether it can still be reached. One that is draining takes no new job."""
        self.lease.reload()
        return state.download_action(self.attempt) is not None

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
            "usd_besides": attempt.once_usd - attempt.waived_usd + self.lease.spent_besides_usd(attempt),
            "first_run": not self.lease.runs,
            "created": attempt.created,
            "deadline": attempt.deadline,
            "card": self.lease.card,
            "gpu_count": self.lease.settings.gpu_count,
            "admission": attempt.admission,
            "rehearsal": clouds.is_rehearsed(attempt.cloud),
        }

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold this around a job, from before its upload until it is downloaded: `fab run` then spares the pod."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(FileNotFoundError):
                held.enter_context(locks.held(self.lease.folder / results.USERS_LOCK, store.LOCK_S, shared=True))
            # A run that the lease does not know of could go down with the pod unnamed.
            if not self.lease.apply(self.attempt, on.Used(), must_save=True).ready or self.lease.closed:
                raise _not_up(self.stack, self.lease)
            yield

    def started(self, stamp: str) -> None:
        """Note a job that the pod has taken."""
        self.lease.apply(self.attempt, on.Used())
        with contextlib.suppress(GpubenchError, OSError):  # the download meets the same trouble, and reports it
            results.admit(self.lease, stamp)

    def connect_ahead(self) -> None:
        """Start on the next `connect` now, so that a login's round trips pass while the caller does other work."""
        ahead: Future[Connection] = Future()
        self._ahead = ahead

        def work() -> None:
            try:
                ahead.set_result(ssh.connect(self.lease.login(self._attempt)))
            except Exception as error:
                ahead.set_exception(error)

        threading.Thread(target=work, daemon=True).start()

    def connect(self) -> Connection:
        """A new, open connection with the host key pinned.

        Raises `ssh.Unreachable`, which is worth a retry, or `ssh.WrongHostKey` or `NotUp`, which are not.
        """
        self._check_up()
        ahead, self._ahead = self._ahead, None
        try:
            return ahead.result() if ahead else ssh.connect(self.lease.login(self.attempt))
        except (ssh.Unreachable, ssh.WrongHostKey):
            if listings.relocate(self.lease, self.attempt):
                return ssh.connect(self.lease.login(self.attempt))
            self._check_up()
            raise

    @contextlib.contextmanager
    def downloading(self, connection: Connection | None, say: Say) -> Iterator[None]:
        """Meanwhile, files are downloaded as they appear, and the pod's deadline is kept even without a guard."""
        over = threading.Event()
        reconciler = Reconciler(self.lease, self.lease.note, lambda: not over.is_set(), connection)

        def work() -> None:
            told = False
            while not over.wait(0.5):
                reconciler.step()
                problem = reconciler.problem(self.attempt, Action.DOWNLOAD)
                if problem and not told and not isinstance(problem, ssh.Unreachable | locks.Busy):
                    told = True
                    say(f"Warning: results are not being downloaded; trying again meanwhile. {problem}")

        threading.Thread(target=work, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def download(self, connection: Connection | None, say: Say, cancelled: Callable[[], bool] = lambda: False) -> None:
        """Fetch all that the pod has now. Raises as `connect` does, or `StillBilling` if it cannot be stored."""
        meter = ending.Meter(self.lease, say)

        def pulse() -> bool:
            meter.show()
            return not cancelled()

        reconciler = Reconciler(self.lease, say, pulse, connection)
        while not reconciler.downloads:
            self._check_up()
            if cancelled():
                raise GpubenchError("Interrupted.")
            problem = reconciler.attempt(self.attempt, state.download_action(self.attempt) or Action.DOWNLOAD)
            if isinstance(problem, results.CannotStore):
                raise ending.ways_out(self.lease, self.attempt, problem)
            if isinstance(problem, locks.Busy):
                meter.show()
                clock.sleep(0.05)
            elif problem:
                raise problem

    def is_downloaded(self, stamp: str) -> bool:
        """Whether the run has ended and is verified here, whoever fetched it."""
        self.lease.reload()
        return self.lease.runs.get(stamp, False)

    def folder_of(self, stamp: str) -> Path:
        return results.folder_of(self.lease, stamp)

    def ssh_command(self, command: str | None = None, *, in_code: bool = False) -> list[str]:
        """OpenSSH's command line for a login, or for one command, with the image's PATH.

        It starts in the pod's folder, or `in_code`: in the newest run's working folder.
        """
        setup = f"cd {shlex.quote(self.root)} && touch active; [ ! -f env.sh ] || . ./env.sh"
        setup += "; [ ! -f code.sh ] || . ./code.sh; cd -P code 2>/dev/null" if in_code else ""
        line = ssh.command_line(self.lease.login(self.attempt))
        script = f"{setup}\n{command}" if command else f'{setup}\nexec "${{SHELL:-sh}}" -i'
        return [line[0], *([] if command else ["-t"]), *line[1:], shlex.join(["sh", "-c", script])]

    def _check_up(self) -> None:
        if not self.is_up() or not self.lease.folder.exists():
            raise _not_up(self.stack, self.lease)


def find(stack: str, project: Path | None = None) -> Rental:
    """The project's pod of that stack, or `NotUp`."""
    project = project or projects.find()
    found = store.of_stack(stack, project)
    for lease in found:
        for attempt in lease.billing:
            if state.download_action(attempt):
                lease.claim(project)
                guard.revive(lease)
                return Rental(lease, attempt)
    if not found and (damage := store.damaged().get(stack)):
        raise NotUp(f"The pod of {stack} may be billing, and cannot be used: {damage} `fab down` ends it.")
    raise _not_up(stack, next((lease for lease in found if lease.attempts), None))


def live(project: Path | None = None) -> list[str]:
    """The project's stacks that may have a pod."""
    return sorted({lease.stack for lease in store.of_project(project) if lease.billing} or store.damaged())


def end_now(stack: str, say: Say, patience_s: float = SIGNAL_S, project: Path | None = None) -> float:
    """The user's word for "now": what is not downloaded within `patience_s` is lost. Returns the cost in USD.

    It needs no Pulumi, whose state is left to clear, and stops an `up` in progress. Raises `ending.StillBilling`.
    """
    return sum(close(lease, Reason.NOW, say, patience_s) for lease in store.of_stack(stack, project))


def end_after_run(stack: str, say: Say, own: Set[str], project: Path | None = None) -> float:
    """End the pod once the runs `own` are downloaded, however long a broken link takes. Otherwise like `end_now`.

    A pod that has another command's job is left to the guard, which ends it after that: the stack stays `live`.
    """
    cost_usd = 0.0
    for lease in store.of_stack(stack, project):
        cost_usd += lease.spent_usd() if _leave_to_others(lease, own, say) else close(lease, Reason.FINISHED, say)
    return cost_usd


def close(
    lease: Lease,
    reason: Reason,
    say: Say,
    patience_s: float | None = None,
    cancelled: Callable[[], bool] = lambda: False,
) -> float:
    with contextlib.suppress(locks.Busy):  # the end goes ahead, and says so if the lock is never had
        lease.set(closed=True)
    end(lease, reason, say, patience_s, cancelled)
    return lease.spent_usd()


def end(
    lease: Lease,
    reason: Reason,
    say: Say,
    patience_s: float | None = None,
    cancelled: Callable[[], bool] = lambda: False,
) -> None:
    if locks.is_held(lease.folder / guard.EARLIER_GUARD):
        guard.revive(lease)
    try:
        ending.end(lease, reason, say, patience_s, cancelled=cancelled)
    finally:
        guard.revive(lease)


def release(lease: Lease, say: Say) -> set[str]:
    """End all that carries the lease's tag and delete the lease. Returns the other stacks that are still billing."""
    close(lease, Reason.DESTROYED, say)
    others = ending.last_look(lease, say)
    if used := {attempt.cloud for attempt in lease.attempts if not attempt.free}:
        others |= set(reap.stacks_up([], [name for name in clouds.PAID_CLOUDS if name not in used]).stacks)
    report(lease, say)
    store.remove(lease)
    return others | store.billing_stacks()


def forget(lease: Lease) -> None:
    """Take the user's word that the lease's pods are gone."""
    lease.set(forgotten=True, must_save=True)
    for attempt in lease.billing:
        lease.apply(attempt, on.Forgotten(lease.now()), must_save=True)


def report(lease: Lease, say: Say) -> None:
    """Say once what happened while nobody was looking, and what went down with the pod."""
    lease.reload()
    notes, lost, lines = lease.notes, lease.lost, [*lease.notes, *results.losses(lease)]

    def edit(lease: Lease) -> None:
        lease.notes = [note for note in lease.notes if note not in notes]
        lease.runs = {stamp: done for stamp, done in lease.runs.items() if stamp not in lost}
        lease.lost = {stamp: fate for stamp, fate in lease.lost.items() if stamp not in lost}

    for line in lines:
        say(line)
    lease.change(edit)


def _leave_to_others(lease: Lease, own: Set[str], say: Say) -> bool:
    pod = next((each for each in lease.billing if each.ready or each.reason is Reason.LAST_RUN), None)
    if not pod or pod.foreign:
        return False
    pending = set(results.pending(lease))
    shared = locks.is_held(lease.folder / results.USERS_LOCK) or bool(pending - own)
    if not shared and (pending or not pod.holds_results):
        return False
    pod = lease.apply(pod, on.End(lease.now(), Reason.LAST_RUN))
    unreached = Reconciler(lease, say).attempt(pod, Action.DOWNLOAD)
    if lease.latest(pod).phase is not Phase.DRAINING or (unreached and not shared):
        return False
    guard.revive(lease)
    say(
        f"Another command has a run on the pod, so it stays up. The guard ends it once that run is downloaded, "
        f"by {clock.moment(pod.deadline)} at the latest; `fab down --stack {lease.stack}` ends it now."
    )
    return True


def _not_up(stack: str, lease: Lease | None) -> NotUp:
    if not lease or not lease.attempts:
        return NotUp(f"The stack {stack} is not up. Start it with: pulumi up -s {stack}")
    if lease.current and not lease.closed:
        return NotUp(f"The pod of {stack} is not ready. Wait for `pulumi up -s {stack}`, or run it again.")
    last = lease.attempts[-1]
    when = f"ended by {clock.moment(last.ended)}" if last.ended else "is being ended"
    line = f"The pod of {stack} {when}: {last.why or 'it was destroyed'}. `pulumi up -s {stack}` rents another."
    return NotUp("\n".join([line, *results.losses(lease)]))
