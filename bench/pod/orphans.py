"""Keeping hold of every process that a job starts, even one that leaves its session and clears its environment."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
PATIENCE_S = 5.0  # a driver can hold a killed process


def adopt() -> None:
    """From now on, a descendant whose parent ends becomes our child. Only Linux can do that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_for(pid: int) -> int:
    """Its exit status, or minus the signal that killed it. Adopted children that end meanwhile are reaped."""
    while (ended := os.wait())[0] != pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


def kill_all() -> None:
    """Each child's own children come to us as it dies, so this goes on until there is none."""
    until = time.monotonic() + PATIENCE_S
    with suppress(ChildProcessError):
        while time.monotonic() < until:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found
