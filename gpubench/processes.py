"""Ending processes with all that they started."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil


def kill_trees(roots: Callable[[], Iterable[psutil.Process]]) -> None:
    """Kill `roots()` and their descendants. All are stopped first, since one that forked would leave an orphan."""
    stopped: set[psutil.Process] = set()
    for _ in range(100):  # one that we may not signal could fork for ever
        found = set(roots())
        for root in list(found):
            with suppress(psutil.Error):
                found.update(root.children(recursive=True))
        if not (found := found - stopped - {psutil.Process()}):
            break
        stopped |= found
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
    for process in stopped:
        with suppress(psutil.Error):
            process.kill()


def children(pid: int) -> list[psutil.Process]:
    try:
        return list(psutil.Process(pid).children())
    except psutil.Error:
        return []


def marked(variable: str, value: str) -> list[psutil.Process]:
    """Those with this in their environment: a detached process keeps that, though it has lost its parent."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(variable) == value:
                found.append(process)
    return found
