"""Locks between processes, which the system frees however their holder dies."""

import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.infra import clock


class Busy(GpubenchError):
    """Another process holds the lock."""


@contextmanager
def held(
    path: Path, wait_s: float = 0.0, *, shared: bool = False, cancelled: Callable[[], bool] = lambda: False
) -> Iterator[int]:
    """Yields the file's descriptor. Unlike `filelock`, it can be shared, and never remakes a deleted lease's folder."""
    descriptor, started = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), clock.monotonic()
    try:
        while True:
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if (waited_s := clock.monotonic() - started) >= wait_s or cancelled():
                    raise Busy(f"Another process holds {path}. Is it suspended?") from None
                clock.sleep(min(0.002 + waited_s / 4, 0.2))
        yield descriptor
    finally:
        os.close(descriptor)


def sign(descriptor: int) -> None:
    """Leave our process id in a lock that we hold."""
    os.pwrite(descriptor, b"%10d" % os.getpid(), 0)


def holder(path: Path) -> int | None:
    """The process id in a lock's file. The lock is what shows that the number is still its own."""
    try:
        return int(path.read_text()) if is_held(path) else None
    except (OSError, ValueError):
        return None


def resume_holder(path: Path) -> None:
    """Let a suspended process go on, in the background, with what it signed the lock for."""
    if pid := holder(path):
        with suppress(OSError):
            os.kill(pid, signal.SIGCONT)


def is_held(path: Path) -> bool:
    try:
        if path.exists():
            with held(path):
                pass
    except Busy:
        return True
    except OSError:
        pass
    return False
