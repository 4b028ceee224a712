"""The guard: a detached process on the user's machine that sees a lease's pods to their end.

It imports the SSH and HTTP libraries only when it has work, because sixteen guards may be waiting at once.
"""

import contextlib
import fcntl
import math
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import IO

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.clouds.base import BadKey, Cloud, CloudError
from gpubench.infra.config import tools
from gpubench.infra.rental import booting, deadlines, download, ending, listings, store
from gpubench.infra.rental.store import Attempt, Lease

TICK_S = 1.0
ROUND_S = 30.0
RETRY_S = 5.0
LAST_COPIES_S = (90.0, 12.0)  # before the deadline: one for the bulk, and one for the last rows
CLOCK_CHECK_S = 25.0  # a laptop that has just woken has no network yet
BOOT_GRACE_S = 30.0  # `up` gives up on a host first, so that it can show the host's log
KEY_VARIABLES = ("RUNPOD_API_KEY", "VAST_API_KEY", "GPUBENCH_UPLOAD_KEY")


def ensure(lease: Lease) -> bool:
    """Start the lease's guard unless it is running. Returns whether it had to be started."""
    try:
        with (lease.folder / "guard.pid").open("a+") as lock:
            if not _take(lock):
                return False
            # The child inherits the lock, which the system frees however the child dies.
            command = [sys.executable, "-m", "gpubench.infra.rental.guard", lease.tag, str(lock.fileno())]
            # Keys go through a pipe: `ps` can show a process's environment.
            env = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
            with (lease.folder / "guard.log").open("ab") as log:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=env,
                    cwd="/",
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            assert child.stdin
            with child.stdin as pipe:
                keys = {name: os.environ[name] for name in os.environ.keys() - env.keys()}
                pipe.write(msgspec.json.encode((keys, lease)))
            lock.truncate(0)
            lock.write(str(child.pid))
    except OSError as error:
        raise GpubenchError(f"Cannot start the guard of {lease.stack}: {error}") from None
    lease.keep_spare_room()
    return True


def pid(lease: Lease) -> int | None:
    """The running guard's. The lock is what shows that the number is still its own."""
    try:
        with (lease.folder / "guard.pid").open() as lock:
            return None if _take(lock) else int(lock.read())
    except (OSError, ValueError):
        return None


def stop(lease: Lease) -> None:
    if running := pid(lease):
        with contextlib.suppress(ProcessLookupError):
            os.kill(running, signal.SIGKILL)
        for _ in range(200):  # until its lock is free for another
            if pid(lease) != running:
                break
            clock.sleep(0.01)


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Guard:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.sweeper = ending.Sweeper(lease, self._note)
        self.next_round = clock.monotonic() + ROUND_S
        self.next_sweep = -math.inf
        self.clock_offset = clock.now() - clock.monotonic()
        self.clock_jumped = False
        self.done: set[tuple[float, float, float]] = set()
        self.noted: set[str] = set()
        self.table_due = False

    def watch(self, release: Callable[[], None]) -> None:
        lease = self.lease
        while True:
            clock.sleep(TICK_S)
            lease.reload()
            if not lease.billing:
                # Under the lock, or `up` could add a pod and count on a guard that is leaving.
                with lease.editing():
                    if not lease.billing:
                        return release()
            try:
                self._tick()
            except Exception:  # no fault of ours may end the watch
                with contextlib.suppress(OSError):
                    traceback.print_exc()
                clock.sleep(RETRY_S)

    def _tick(self) -> None:
        lease = self.lease
        offset = clock.now() - clock.monotonic()
        if abs(offset - self.clock_offset) > 5:
            # The laptop slept, or someone set its clock. Only the cloud can say which.
            self.clock_offset, self.clock_jumped = offset, True
            give_up = clock.monotonic() + CLOCK_CHECK_S
            self._observe()
            while self.clock_jumped and clock.monotonic() < give_up:
                clock.sleep(TICK_S)
                self._observe()
        for attempt in lease.billing:
            self._enforce(attempt)
        if any(attempt.deadline <= lease.now() for attempt in ending.doomed(lease)):
            self._sweep()
        elif clock.monotonic() >= self.next_round:
            self.next_round = clock.monotonic() + ROUND_S
            self._round()

    def _enforce(self, attempt: Attempt) -> None:
        lease, now = self.lease, self.lease.now()
        if not attempt.doomed and self._reason_to_end(attempt):
            with lease.editing():  # `extend` may just have spoken
                if why := self._reason_to_end(attempt):
                    attempt.doom(why, now)
            if why:
                self._note(f"The guard is ending {attempt.name}: {why}.")
        due = [lead for lead in (*LAST_COPIES_S, 0.0) if attempt.deadline - now <= lead]
        if not due or not attempt.ready or not lease.folder.exists() or (attempt.doomed and min(due)):
            return
        step = (attempt.created, attempt.deadline, max(min(due), LAST_COPIES_S[-1]))
        if step not in self.done:
            self.done.add(step)
            if attempt.doomed:
                self.table_due |= ending.last_copy(lease, attempt, self._note, ending.SHORTEST_COPY_S)
            else:
                self._copy(attempt, max(attempt.deadline - now - 1, 3.0))

    def _reason_to_end(self, attempt: Attempt) -> str | None:
        lease = self.lease
        if lease.now() >= attempt.deadline:
            return "its deadline has come"
        if attempt.foreign:
            return None
        if not attempt.ready and lease.now() >= booting.boot_deadline(lease, attempt) + BOOT_GRACE_S:
            return "nobody saw it become usable within bootMinutes"
        if lease.closed and not lease.settings.upload_url and not lease.folder.exists():
            return "its lease and SSH key were deleted, so nobody can use it"
        return None

    def _sweep(self) -> None:
        if clock.monotonic() >= self.next_sweep:
            problem = self.sweeper.sweep() or (self.sweeper.sweep() if ending.doomed(self.lease) else None)
            self.next_sweep = clock.monotonic() + max(RETRY_S, clock.pause_after(problem, 1))
            if problem:
                self._note(f"Warning: the guard has not been able to end the pod, and keeps trying. {problem}")

    def _round(self) -> None:
        lease, attempt = self.lease, self.lease.current
        # Nothing here may make the guard late for the deadline.
        if not attempt or not attempt.ready or (spare_s := attempt.deadline - lease.now() - LAST_COPIES_S[0]) < 0:
            return
        if attempt.published != attempt.deadline:
            with contextlib.suppress(GpubenchError):
                deadlines.publish(lease, attempt, self.sweeper.cloud(attempt.cloud))
        if self.clock_jumped or not self._attended():
            self._observe()
            if attempt is lease.current:
                self._copy(attempt, min(max(spare_s, ending.SHORTEST_COPY_S), download.COPY_S))
                if attempt.deadline - lease.now() > LAST_COPIES_S[0] + tools.TABLE_S:
                    self.tabulate()

    def tabulate(self) -> None:
        if self.table_due or self.sweeper.brought_home:
            self.table_due = self.sweeper.brought_home = False
            tools.rewrite_table(self.lease.results.parent)

    def _attended(self) -> bool:
        try:
            os.kill(self.lease.attendant or 0, 0)
        except OSError:
            return False
        return bool(self.lease.attendant)

    def _observe(self) -> None:
        before = [attempt for attempt in self.lease.billing if attempt.ready]
        with contextlib.suppress(CloudError):
            for name in dict.fromkeys(attempt.cloud for attempt in self.lease.billing):
                self._list(self.sweeper.cloud(name))
            self.clock_jumped = False
        for attempt in before:
            if attempt.ended is not None and not attempt.doomed:
                self._note(f"{attempt.name} is gone: its watchdog, the cloud or another user ended it.")

    def _list(self, cloud: Cloud) -> None:
        try:
            listings.observe(self.lease, cloud)
        except BadKey as error:
            with self.lease.editing():
                self.lease.refused_key = cloud.key_id
            self._note(f"Warning: the guard could not end the pod with its key. `fab status` gives it yours. {error}")
            raise

    def _copy(self, attempt: Attempt, seconds: float) -> None:
        try:
            for run in download.rescue(self.lease, attempt, self._note, seconds):
                self.table_due = True
                if run.finished:
                    cut = "" if run.whole else ", unfinished: its job had died"
                    self._note(
                        f"The guard brought home {run.folder}{cut}." + "".join(f" {left}." for left in run.left[:5])
                    )
        except GpubenchError as error:
            if attempt.used:
                self._note(f"Warning: the guard could not copy results from the pod. {error}")

    def _note(self, text: str) -> None:
        if text not in self.noted:
            self.noted.add(text)
            self.lease.note(text)


def main() -> None:
    tag, lock = sys.argv[1], int(sys.argv[2])
    os.set_inheritable(lock, False)
    try:
        keys, lease = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[dict[str, str], Lease | None])
    except msgspec.DecodeError:  # our starter was killed as it wrote; key files may still serve
        keys, lease = {}, store.load(tag)
    os.environ.update(keys)
    if lease:
        guard = Guard(lease)
        guard.watch(release=lambda: os.close(lock))
        guard.tabulate()


if __name__ == "__main__":
    main()
