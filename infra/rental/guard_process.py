"""The guard: a detached process on the user's machine that sees its leases' pods to their end.

It loads all that it will need as it starts, since its environment may be moved or deleted while a pod bills.
"""

import contextlib
import fcntl
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import BadKey
from gpubench.infra.config import tools
from gpubench.infra.remote import ssh
from gpubench.infra.rental import guard, locks, results, state, store
from gpubench.infra.rental.events import End, Reason
from gpubench.infra.rental.reconcile import Reconciler
from gpubench.infra.rental.state import Action, Attempt, Phase
from gpubench.infra.rental.store import Lease

TICK_S = 0.5
RETRY_S = 5.0
WORTH_A_NOTE = 3  # failures in a row


class Watch:
    """The guard's work for one lease. `beat` is its heartbeat, and returns whether the lease is still this guard's."""

    def __init__(self, lease: Lease, beat: Callable[[], bool]) -> None:
        self.lease, self.beat = lease, beat
        self.reconciler = Reconciler(lease, self._note, beat)
        self.noted: set[str] = set()

    def run(self) -> None:
        # The first listing loads what the cloud's client imports late.
        for pod in self.lease.billing:
            self.reconciler.attempt(pod, Action.LIST)
        while not all(pod.ended and pod.accounted for pod in self.lease.attempts):
            try:
                acted = self._step()
            except Exception:  # no fault of ours may end the watch, or pass for a heartbeat
                with contextlib.suppress(OSError):
                    traceback.print_exc()
                clock.sleep(RETRY_S)
                continue
            if not self.beat():
                return
            if not acted:
                clock.sleep(TICK_S)
        self._tabulate()

    def _step(self) -> bool:
        lease = self.lease
        if (pod := lease.current) and self._is_of_no_use(pod):
            with contextlib.suppress(locks.Busy):
                lease.apply(pod, End(lease.now(), Reason.FINISHED, detail="its SSH key was deleted"))
        # A command that follows a job downloads over its own connection, unless it has been suspended.
        fresh = all(abs(lease.now() - (pod.downloaded_at or 0)) < state.ROUND_S for pod in lease.billing)
        attended = fresh and locks.is_held(lease.folder / results.USERS_LOCK)
        before = lease.attempts
        acted = self.reconciler.step({Action.DOWNLOAD} if attended else set())
        for earlier in before:
            self._report(earlier, lease.latest(earlier))
        if all(pod.ready and pod.deadline - lease.now() > 2 * state.STOP_S + tools.TABLE_S for pod in lease.billing):
            self._tabulate()
        return acted

    def _is_of_no_use(self, pod: Attempt) -> bool:
        """Told by the key: our own lock files can keep the folder from being deleted with it."""
        needed = pod.foreign or pod.at_stake or self.lease.settings.upload_url
        return not needed and not (self.lease.folder / ssh.CLIENT_KEY).exists()

    def _report(self, earlier: Attempt, pod: Attempt) -> None:
        if earlier.wanted and pod.reason in (Reason.DEADLINE, Reason.NEVER_BOOTED, Reason.STOPPED, Reason.RESET):
            self._note(f"The guard is ending {pod.name}: {pod.why}.")
        elif earlier.wanted and pod.reason is Reason.VANISHED:
            self._note(f"{pod.name} is gone: {pod.why}.")
        for (key, action), (error, tries, _) in self.reconciler.failures.items():
            if key != pod.key or pod.ended or isinstance(error, locks.Busy):
                continue
            if isinstance(error, BadKey):
                self.lease.set(refused_key=self.reconciler.cloud(pod.cloud).key_id)
                self._note(
                    f"Warning: the guard could not end the pod with its key. `fab status` gives it yours. {error}"
                )
            elif tries >= WORTH_A_NOTE and pod.phase is Phase.TERMINATING and action in (Action.LIST, Action.TERMINATE):
                self._note(f"Warning: the guard has not been able to end the pod, and keeps trying. {error}")
            elif tries >= WORTH_A_NOTE and pod.holds_results and action in (Action.DOWNLOAD, Action.DRAIN):
                self._note(f"Warning: the guard could not download from the pod, and keeps trying. {error}")

    def _tabulate(self) -> None:
        if self.reconciler.wrote_runs:
            self.reconciler.wrote_runs = False
            tools.rewrite_table(self.lease.results.parent)

    def _note(self, text: str) -> None:
        if text not in self.noted:
            self.noted.add(text)
            with contextlib.suppress(locks.Busy):
                self.lease.note(text)


class Guard:
    """A thread for each lease that names it."""

    def __init__(self, name: str, lock: int) -> None:
        self.name, self.lock = name, lock
        self.threads: dict[str, threading.Thread] = {}

    def run(self) -> None:
        while True:
            if not self._adopt():
                # Whoever assigned a lease before this saw the lock held, and counts on us.
                fcntl.flock(self.lock, fcntl.LOCK_UN)
                if not self._waiting() or not self._lock_again():
                    return
            clock.sleep(TICK_S)

    def watch(self, lease: Lease) -> None:
        self.threads[lease.tag] = threading.Thread(target=Watch(lease, self._heart(lease)).run)
        self.threads[lease.tag].start()

    def _adopt(self) -> bool:
        self.threads = {tag: thread for tag, thread in self.threads.items() if thread.is_alive()}
        for lease in self._waiting():
            self.watch(lease)
        return bool(self.threads)

    def _waiting(self) -> list[Lease]:
        found = []
        for path in store.root().glob(f"*/{guard.ASSIGNMENT}"):
            with contextlib.suppress(OSError, GpubenchError):
                if path.parent.name not in self.threads and path.read_text(errors="replace") == self.name:
                    found.append(store.load(path.parent.name))
        return [lease for lease in found if lease and not all(pod.ended and pod.accounted for pod in lease.attempts)]

    def _lock_again(self) -> bool:
        for _ in range(10):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            clock.sleep(0.01)
        return False  # a successor has it

    def _heart(self, lease: Lease) -> Callable[[], bool]:
        def beat() -> bool:
            path = lease.folder / guard.ASSIGNMENT
            with contextlib.suppress(OSError):  # a lease that was deleted is still ours to end
                if path.read_text(errors="replace") not in (self.name, ""):
                    return False
                os.utime(path)
            return True

        return beat


def _load_everything() -> None:
    for module in ("fabric", "paramiko", "requests", "encodings.idna", "gpubench.infra.remote.ssh_settings"):
        importlib.import_module(module)
    for name in (*clouds.PAID_CLOUDS, *clouds.FREE_CLOUDS):
        importlib.import_module(f"{clouds.__name__}.{name}")
    # `requests` reads its certificates from the environment for every connection.
    if not os.environ.get("REQUESTS_CA_BUNDLE") and not os.environ.get("CURL_CA_BUNDLE"):
        with contextlib.suppress(OSError):
            copy = (
                Path(f"/proc/self/fd/{os.memfd_create('ca')}") if sys.platform == "linux" else guard.root() / "ca.pem"
            )
            copy.write_bytes(Path(importlib.import_module("certifi").where()).read_bytes())
            os.environ["REQUESTS_CA_BUNDLE"] = str(copy)


def main() -> None:
    name, lock = sys.argv[1], int(sys.argv[2])
    os.set_inheritable(lock, False)
    first: Lease | None = None  # its file may be deleted before we have started
    with contextlib.suppress(msgspec.DecodeError):  # our starter was killed as it wrote; key files may still serve
        keys, first = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[dict[str, str], Lease])
        os.environ.update(keys)
    _load_everything()
    process = Guard(name, lock)
    if first:
        process.watch(first)
    process.run()


if __name__ == "__main__":
    main()
