"""CUPTI's activity trace: when each kernel, copy and memset ran, on every stream. It needs no privileges."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

BUFFER_BYTES = 512 << 10  # a new one is made after every call, so it is small; CUPTI asks for more if it needs them
NAME_CHARS = 120
_FORCED = 1  # deliver a buffer even if work that it lists is still running


class Activity(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


class Trace:
    def __init__(self) -> None:
        from cupti import cupti

        self._cupti, kind = cupti, cupti.ActivityKind
        self._kinds = {kind.CONCURRENT_KERNEL: "", kind.MEMCPY: "memcpy", kind.MEMSET: "memset"}
        self._activities: list[Activity] = []
        cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), self._receive)

    def _receive(self, records: list[Any]) -> None:
        self._activities += [
            Activity(self._kinds[each.kind] or each.name, each.start, each.end)
            for each in records
            if each.kind in self._kinds
        ]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Tracing slows every launch on the host, so it is on only while samples are taken."""
        for kind in self._kinds:
            self._cupti.activity_enable(kind)
        try:
            yield
        finally:
            for kind in self._kinds:
                self._cupti.activity_disable(kind)

    def drain(self) -> list[Activity]:
        self._cupti.activity_flush_all(_FORCED)
        activities, self._activities = self._activities, []
        return activities


@cache
def trace() -> Trace:
    return Trace()


def after(marker: str, activities: list[Activity]) -> list[Activity] | None:
    """What ran from the marker's start on, in order; None if the trace lacks it.

    The card was idle when the marker was launched, so this needs no host clock, which may be microseconds off.
    """
    ordered = sorted(activities, key=lambda each: each.start_ns)
    mark = next((each for each in ordered if marker in each.name and each.end_ns), None)
    return mark and [each for each in ordered if each is not mark and each.end_ns > mark.start_ns]


@cache
def readable(name: str) -> str:
    """A C++ kernel's name, without what all of PyTorch's have in common."""
    if name.startswith("_Z"):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]  # CUPTI's own binding links it
        demangle.restype = ctypes.c_char_p
        name = (demangle(name.encode(), None, None, None) or name.encode()).decode()
    return re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)[:NAME_CHARS]
