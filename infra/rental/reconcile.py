"""The one loop that acts on a lease's pods: it does what `state.next_action` says, and records what came of it.

The provider, the guard and the commands all run it, at the same time if need be.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Set
from typing import TYPE_CHECKING, NamedTuple

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Cloud
from gpubench.infra.remote import download, ssh
from gpubench.infra.rental import booting, deadlines, listings, locks, results, state
from gpubench.infra.rental import events as on
from gpubench.infra.rental.state import Action, Attempt, Phase
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

if TYPE_CHECKING:
    from fabric import Connection

CLOCK_CHECK_S = 25.0  # a laptop that has just woken has no network yet
SUSPENDED_TRIES = 6  # about ten seconds
STALLED_S = 30.0
STOP_JOBS_S = 15.0  # with less time left, it is better spent on downloading
PROGRESS_S = 3.0
HEARTBEAT_BYTES = 256
FILE_BYTES = 8192  # a file takes about as long as this much data, however small it is
SURE_S = 30.0  # of a download, before its pace may stop a job that has long to go
FRESH_LOOK_S = 60.0  # a large file keeps newer small ones waiting no longer than this


class Failure(NamedTuple):
    error: GpubenchError
    tries: int
    retry_at: float  # monotonic


class Reconciler:
    """`pulse` is called often, during a download too, which stops if it returns False."""

    def __init__(
        self,
        lease: Lease,
        say: Say,
        pulse: Callable[[], bool] = lambda: True,
        connection: Connection | None = None,
    ) -> None:
        self.lease, self.say, self.pulse, self.connection = lease, say, pulse, connection
        self.failures: dict[tuple[str, Action], Failure] = {}  # the latest try of each, if it failed
        self.downloads = 0  # that ran to their end
        self.wrote_runs = False
        self._clouds: dict[str, Cloud] = {}
        self._clock_offset: float | None = None  # as of the last listing
        self._doubted_at: float | None = None

    def run(self, until: Callable[[], bool], pause: Callable[[float], object] | None = None) -> None:
        acted = clock.monotonic()
        while not until():
            if self.step():
                acted = clock.monotonic()
            elif not until():
                (pause or clock.sleep)(min(0.05 + (clock.monotonic() - acted) / 4, 1.0))

    def step(self, skip: Set[Action] = frozenset()) -> bool:
        """Take the next action for each pod. Returns whether there was any."""
        self.lease.reload()
        acted = False
        for pod in [each for each in self.lease.attempts if not each.accounted or not each.ended]:
            # The change then holds in memory: `ending.finish` reports a lock that it never gets.
            with contextlib.suppress(locks.Busy):
                pod = self._tick(self.lease.latest(pod))
                action = state.next_action(pod, self.lease.now(), self._failing(pod) | skip)
                if action is not Action.WAIT:
                    acted = True
                    self.attempt(pod, action)
        return acted

    def attempt(self, pod: Attempt, action: Action) -> GpubenchError | None:
        """Returns what stood in the way. The action is then left alone for a while."""
        try:
            self._perform(pod, action)
        except (GpubenchError, OSError) as cause:
            error = cause if isinstance(cause, GpubenchError) else GpubenchError(str(cause))
            tries = self.failures[pod.key, action].tries + 1 if (pod.key, action) in self.failures else 1
            self.failures[pod.key, action] = Failure(error, tries, clock.monotonic() + clock.pause_after(error, tries))
            return error
        self.failures.pop((pod.key, action), None)
        return None

    def problem(self, pod: Attempt, *actions: Action) -> GpubenchError | None:
        return next((self.failures[pod.key, each].error for each in actions if (pod.key, each) in self.failures), None)

    def cloud(self, name: str) -> Cloud:
        if name not in self._clouds:
            self._clouds[name] = clouds.open_for(self.lease, name)
        return self._clouds[name]

    def _failing(self, pod: Attempt) -> set[Action]:
        now = clock.monotonic()
        return {action for (key, action), failure in self.failures.items() if key == pod.key and now < failure.retry_at}

    def _tick(self, pod: Attempt) -> Attempt:
        if state.apply(pod, on.Tick(self.lease.now())) == pod:
            self._doubted_at = None
            return pod
        if not self._clock_is_sound(pod):
            return self.lease.latest(pod)
        return self.lease.apply(pod, on.Tick(self.lease.now()))

    def _clock_is_sound(self, pod: Attempt) -> bool:
        """A deadline may seem to have come because this machine's clock was set. Only the cloud can tell."""
        if self._clock_offset is not None and abs(clock.now() - clock.monotonic() - self._clock_offset) < 5:
            return True
        self._doubted_at = self._doubted_at or clock.monotonic()
        if Action.LIST not in self._failing(pod) and not self.attempt(pod, Action.LIST):
            return True
        return clock.monotonic() - self._doubted_at >= CLOCK_CHECK_S

    def _perform(self, pod: Attempt, action: Action) -> None:
        lease = self.lease
        if action is Action.LIST:
            listings.observe(lease, self.cloud(pod.cloud))
            self._clock_offset = clock.now() - clock.monotonic()
        elif action is Action.TERMINATE:
            self.cloud(pod.cloud).terminate(pod.pod_id or "")
            lease.apply(pod, on.Terminated(lease.now()))
        elif action is Action.PUBLISH:
            deadlines.publish(lease, pod, self.cloud(pod.cloud), wait_s=0)
        else:
            with contextlib.ExitStack() as held:
                with contextlib.suppress(OSError):  # a lease that is deleted, or never written, has no other user
                    # Ctrl-Z in mid-download would otherwise keep the results on the pod until its deadline.
                    waited = self.failures.get((pod.key, action))
                    if pod.at_stake and waited and waited.tries >= SUSPENDED_TRIES:
                        locks.resume_holder(lease.folder / results.LOCK)
                    locks.sign(held.enter_context(locks.held(lease.folder / results.LOCK)))
                lease.reload()
                pod = lease.latest(pod)
                if action is Action.ACCOUNT and not pod.accounted:
                    self.wrote_runs |= bool(results.pending(lease))
                    results.account(lease, pod, self.say)
                elif action is state.download_action(pod):
                    self._download(pod, action)

    def _download(self, pod: Attempt, action: Action) -> None:
        lease, watch = self.lease, _Watch(self, pod, action)
        stop_jobs = action is Action.DRAIN and state.ends_by(pod) - lease.now() > STOP_JOBS_S
        wanted_by_others = locks.is_held(lease.folder / results.USERS_LOCK)
        try:
            if not pod.root:  # its lease was rebuilt
                pod = booting.log_in(lease, pod)
            report = results.fetch(lease, pod, watch.keep_going, stop_jobs, self.connection)
        except results.CannotStore:
            lease.free_spare_room()
            lease.apply(pod, on.Unstored(lease.now()))
            raise
        except GpubenchError as error:
            if isinstance(error, download.Stopped):
                if watch.silent_s < STALLED_S:
                    return
                error = ssh.Unreachable(f"The pod has sent nothing for {STALLED_S:.0f} s.")
            self._unreached(pod, error, watch)
            raise error from None
        last = action is Action.DRAIN or (pod.phase is Phase.DRAINING and not (report.busy or wanted_by_others))
        now = lease.now()
        finished = [run for run in report.runs if run.finished and not lease.runs.get(run.stamp)]
        for run in finished:
            results.name_death(run.folder)

        def edit(lease: Lease) -> None:
            lease.runs = lease.runs | {run.stamp: True for run in finished}
            lease.advance(pod, on.Downloaded(now, pod.uses, report.busy, last))

        lease.change(edit)
        self.downloads += 1
        self.wrote_runs |= bool(finished)
        for run in finished:
            self.say(f"Downloaded{'' if results.ran_to_its_end(run.folder) else ', unfinished'}: {run.folder}")
            for left in run.left[:5]:
                self.say(f"Warning: {left}")

    def _unreached(self, pod: Attempt, error: GpubenchError, watch: _Watch) -> None:
        lease = self.lease
        if watch.received and not isinstance(error, download.BadCopy):
            lease.apply(pod, on.Receiving(watch.bytes_left, watch.backlog_s))
        pod = lease.apply(pod, on.Unreached(lease.now(), watch.silent_s))
        tries = self.failures[pod.key, watch.action].tries if (pod.key, watch.action) in self.failures else 0
        # Not at every try, since it costs the cloud two requests.
        if state.download_action(pod) and (tries % 6 == 0 or isinstance(error, ssh.WrongHostKey)):
            has_moved = listings.relocate(lease, pod)
            if has_moved is False and isinstance(error, ssh.WrongHostKey) and not pod.free:
                lease.apply(pod, on.Reset(lease.now()))


class _Watch:
    """Keeps a pod's rules in force while one of its downloads runs, which may be for hours."""

    def __init__(self, reconciler: Reconciler, pod: Attempt, action: Action) -> None:
        self.reconciler, self.pod, self.action = reconciler, pod, action
        self.received = self.bytes_left = self.files_left = self.files_done = 0
        self.silent_s = self.flowing_s = 0.0
        self.called = self.recorded = clock.monotonic()

    @property
    def backlog_s(self) -> float:
        """A slow start says little about the link, and a job that was stopped for it cannot be taken up again."""
        left, done = self.bytes_left + FILE_BYTES * self.files_left, self.received + FILE_BYTES * self.files_done
        seconds = left * self.flowing_s / max(done, 1)
        sure_s = min(seconds / 10, SURE_S) if self.action is Action.DOWNLOAD else 0.0
        return seconds if self.flowing_s >= max(sure_s, PROGRESS_S / 2) else self.pod.backlog_s

    def keep_going(self, progress: download.Progress) -> bool:
        reconciler, lease, now = self.reconciler, self.reconciler.lease, clock.monotonic()
        flowing = progress.received > self.received + HEARTBEAT_BYTES
        self.flowing_s += min(now - self.called, 1.0) if flowing else 0.0
        self.called, self.received, self.bytes_left = now, progress.received, progress.bytes_left
        self.files_done += max(0, self.files_left - progress.files_left)
        self.files_left, self.silent_s = progress.files_left, progress.silent_s
        with contextlib.suppress(locks.Busy):
            if flowing and now - self.recorded >= PROGRESS_S:
                self.recorded = now
                lease.apply(self.pod, on.Receiving(self.bytes_left, self.backlog_s))
            lease.reload()
            pod = reconciler._tick(lease.latest(self.pod))
            busy = reconciler._failing(pod) | {Action.DRAIN, Action.DOWNLOAD, Action.PUBLISH}
            # Traffic and a changed rate still move the deadline. A listing may hang, so none is begun near the end.
            has_time = state.ends_by(pod) - lease.now() > state.STOP_S
            if has_time and state.next_action(pod, lease.now(), busy) is Action.LIST:
                reconciler.attempt(pod, Action.LIST)
        self.pod = lease.latest(self.pod)
        if self.action is Action.DOWNLOAD and self.flowing_s > FRESH_LOOK_S:
            return False
        return reconciler.pulse() and state.download_action(self.pod) is self.action and self.silent_s < STALLED_S
