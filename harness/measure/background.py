"""Host work on spare cores, such as compiling. None of it runs while something is timed."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar

from gpubench.harness.backends import apart
from gpubench.harness.measure import host

MAX_WORKERS = 8  # a compiler's working memory is a few hundred MiB
PATIENCE_S = 30.0  # a compiler that hangs must cost only the case that needs it

T = TypeVar("T")


class Task(Generic[T]):
    """Done once: by a spare core, or else by whoever first needs the result."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._outcome: Future[T] = Future()

    def run(self) -> None:
        with self._lock:
            if not self._outcome.done():
                try:
                    self._outcome.set_result(self._work())
                except Exception as error:
                    self._outcome.set_exception(error)

    def result(self) -> T:
        self.run()
        return self._outcome.result()


_changed = threading.Condition()
_unfinished: set[Task[Any]] = set()
_running: set[Task[Any]] = set()
_holds: list[object] = []
_ahead: dict[Hashable, Task[Any]] = {}


def cores() -> int:
    return min(MAX_WORKERS, math.ceil(host.cores_allowed()))


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "background")


def start(work: Callable[[], T]) -> Task[T]:
    task = Task(work)
    with _changed:
        _unfinished.add(task)
    _workers().submit(_run, task)
    return task


def _run(task: Task[Any]) -> None:
    with _changed:
        _changed.wait_for(lambda: not _holds)
        _running.add(task)
    try:
        task.run()
    finally:
        with _changed:
            _running.discard(task)
            _unfinished.discard(task)
            _changed.notify_all()


def _wait_out(tasks: set[Task[Any]], alive: Callable[[], None]) -> None:
    with _changed:
        while tasks and _changed.wait(PATIENCE_S):
            alive()
        tasks.clear()


def finish(alive: Callable[[], None]) -> None:
    """Wait for all that was started."""
    _wait_out(_unfinished, alive)


@contextmanager
def paused(alive: Callable[[], None]) -> Iterator[None]:
    """Wait for what is running, and start no more. It would take the cores, and the interpreter, from the launches."""
    with _changed:
        _holds.append(alive)
    try:
        _wait_out(_running, alive)
        yield
    finally:
        with _changed:
            _holds.pop()
            _changed.notify_all()


def ahead(function: Callable[..., object], *arguments: Hashable) -> None:
    """Start a module's pure function in a process of its own, since threads share one interpreter. See `result`."""
    if (function, arguments) not in _ahead:
        here, elsewhere = partial(function, *arguments), partial(_in_child, function, *arguments)
        # On two cores, starting Python costs what it saves.
        _ahead[function, arguments] = start(elsewhere) if cores() > 2 else Task(here)


def result(function: Callable[..., T], *arguments: Hashable) -> T:
    """What `ahead` gave, which is kept for the process's life. Else the call is made now."""
    task: Task[T] | None = _ahead.get((function, arguments))
    return task.result() if task else function(*arguments)


def _in_child(function: Callable[..., object], *arguments: Hashable) -> object:
    try:
        return apart.call(function.__module__, function.__name__, *arguments)
    except apart.Crashed:  # for want of memory, say, with several at once
        return function(*arguments)
