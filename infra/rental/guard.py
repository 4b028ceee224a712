"""Starting the guard, and judging whether it is at work. `guard_process` is the guard itself.

One guard serves every lease that was rented with the same keys: its libraries would otherwise be loaded for each pod.
"""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from gpubench import __version__
from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.rental import listings, locks, store
from gpubench.infra.rental.store import Lease

ASSIGNMENT = "guard"  # in a lease's folder: its guard's name. The guard touches it, which is its heartbeat
EARLIER_GUARD = "guard.pid"  # that of a release with format 1, which would write the lease back in that format
STALE_S = 120.0  # longer than any one request or login can take
WAKING_S = 3.0


def root() -> Path:
    return store.home() / "guards"


def ensure(lease: Lease) -> bool:
    """Put the lease under a guard with this process's keys, unless it has one at work. Returns whether it had none."""
    if is_at_work(lease) and not lease.refused_key:
        return False
    try:
        keys = {name: os.environ[name] for name in _key_variables() if name in os.environ}
        name = _name_for(keys)
        if name == _assigned(lease) and not _has_beaten(lease):
            _kill(root() / f"{name}.pid")  # it hangs. Its successor takes over its other leases too
        _kill(lease.folder / EARLIER_GUARD)
        (lease.folder / ASSIGNMENT).write_text(name)
        _start(name, keys, lease)
    except OSError as error:
        raise GpubenchError(f"Cannot start the guard of {lease.stack}: {error}") from None
    lease.set(refused_key=None)
    lease.keep_spare_room()
    return True


def revive(lease: Lease) -> bool:
    """A restart of this machine kills the guard. One without the right key would only be in a better one's way."""
    if all(each.foreign and each.wanted for each in lease.billing) or (is_at_work(lease) and not lease.refused_key):
        return False
    with contextlib.suppress(GpubenchError):
        opened = [(each, clouds.open_for(lease, each.cloud)) for each in lease.billing]
        if all(listings.same_account(each, cloud) and cloud.key_id != lease.refused_key for each, cloud in opened):
            return ensure(lease)
    return False


def is_at_work(lease: Lease) -> bool:
    """By its heartbeat. After a laptop has slept, the next one is a moment away."""
    give_up = clock.monotonic() + WAKING_S
    while pid(lease):
        if _has_beaten(lease):
            return True
        if clock.monotonic() > give_up:
            break
        clock.sleep(0.1)
    return False


def pid(lease: Lease) -> int | None:
    return locks.holder(root() / f"{name}.pid") if (name := _assigned(lease)) else None


def _has_beaten(lease: Lease) -> bool:
    try:
        return abs(time.time() - (lease.folder / ASSIGNMENT).stat().st_mtime) < STALE_S
    except OSError:
        return False


def _assigned(lease: Lease) -> str | None:
    try:
        return (lease.folder / ASSIGNMENT).read_text(errors="replace")
    except OSError:
        return None


def _kill(path: Path) -> None:
    if holder := locks.holder(path):
        with contextlib.suppress(ProcessLookupError):
            os.kill(holder, signal.SIGKILL)
        with contextlib.suppress(locks.Busy), locks.held(path, WAKING_S):
            pass


def _key_variables() -> list[str]:
    return [*clouds.key_variables(), "GPUBENCH_UPLOAD_KEY"]


def _name_for(keys: dict[str, str]) -> str:
    """Two commands share a guard only if it would reach the same accounts, by the same route, with the same code."""
    routes = {name: value for name, value in os.environ.items() if name.upper().endswith(("_URL", "_PROXY", "_SOCK"))}
    facts = [sys.executable, __version__, Path(__file__).stat().st_mtime, keys, clouds.account_keys(), routes]
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()[:16]


def _start(name: str, keys: dict[str, str], lease: Lease) -> None:
    """Unless it runs: it looks for new leases by itself, and once more after giving up its lock."""
    root().mkdir(mode=0o700, exist_ok=True)
    path = root() / f"{name}.pid"
    # The child inherits the lock, which the system frees however the child dies. `pid` holds it for an instant.
    with contextlib.suppress(locks.Busy), locks.held(path, 0.05) as lock, (root() / "log").open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-m", "gpubench.infra.rental.guard_process", name, str(lock)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Keys go through a pipe: `ps` can show a process's environment.
            env={variable: value for variable, value in os.environ.items() if variable not in keys},
            cwd="/",
            pass_fds=[lock],
            start_new_session=True,
        )
        assert child.stdin
        with child.stdin as pipe:
            pipe.write(msgspec.json.encode((keys, lease)))
        path.write_text(str(child.pid))
