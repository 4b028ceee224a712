"""Where ops run: on a card that PyTorch drives, else on the CPU, for which they need no back end."""

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import psutil

from gpubench.errors import GpubenchError
from gpubench.harness.backends.device import Device, Info
from gpubench.harness.backends.registry import Choice, Lane
from gpubench.harness.measure import host

VENDORS = ("nvidia", "amd")


@dataclass
class _Host:
    """As much of a Device as the timing loop asks of one whose cases bring their own queue."""

    info: Info
    used: set[str] = field(default_factory=set)

    def activate(self) -> None: ...

    def sync(self) -> None: ...


def has_pytorch_support(info: Info) -> bool:
    return info.kind == "gpu" and info.vendor in VENDORS


def card_or_host(choose: Callable[[], Choice], named: bool) -> Choice:
    """A device that was `named` in the flags has to be there."""
    with suppress(*([] if named else [GpubenchError])):
        if has_pytorch_support((choice := choose()).first.info):
            return choice
    memory = psutil.virtual_memory().total
    info = Info(
        name=host.describe()["cpu"],
        backend="cpu",
        kind="cpu",
        vendor="",
        arch=platform.machine(),
        driver="",
        toolkit="PyTorch",
        units=psutil.cpu_count() or 1,
        memory_bytes=memory,
        max_buffer_bytes=memory,
        shared_bytes=0,
        max_threads=0,
        l2_bytes=0,
        f64=True,
        clock_mhz=0,
    )
    lane = Lane(info, lambda info: cast(Device, _Host(info)))
    return Choice(lane, [lane], [lane], {})
