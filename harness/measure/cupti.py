"""CUPTI's activity trace: when each kernel, copy and memset ran, on every stream. It needs no privileges."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

BUFFER_BYTES = 64 << 10  # a new one is made after every call, so it is small; CUPTI asks for more if it needs them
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
            Activity(name or each.name, each.start, each.end)
            for each in records
            if (name := self._kinds.get(each.kind)) is not None
        ]

    @contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        """The list is filled at the end. Reading a record costs far more than switching the trace on and off."""
        activities = self._activities = []
        for kind in self._kinds:
            self._cupti.activity_enable(kind)
        try:
            yield activities
        finally:
            for kind in self._kinds:
                self._cupti.activity_disable(kind)
            self._cupti.activity_flush_all(_FORCED)


@cache
def trace() -> Trace:
    return Trace()


def without(marker: str, activities: list[Activity]) -> list[Activity] | None:
    """All but the marker, which was launched first, in order. None if the trace lacks it."""
    ordered = sorted(activities, key=lambda each: each.start_ns)
    mark = next((each for each in ordered if marker in each.name and each.end_ns), None)
    return mark and [each for each in ordered if each is not mark and each.end_ns]


@cache
def readable(name: str) -> str:
    """A C++ kernel's name, without what all of PyTorch's have in common."""
    if name.startswith("_Z"):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]  # CUPTI's own binding links it
        demangle.restype = ctypes.c_char_p
        name = (demangle(name.encode(), None, None, None) or name.encode()).decode()
    return re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)[:NAME_CHARS]
