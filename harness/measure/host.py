"""The machine round the card. Rentals of one model differ, and the host is often why."""

import os
import platform
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def describe() -> dict[str, Any]:
    cpu = platform.machine()
    with suppress(OSError):
        named = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        cpu = named[1] if named else cpu
    return {
        "name": platform.node(),
        "cpu": cpu,
        "cores": psutil.cpu_count(),
        "cores_allowed": cores_allowed(),
        "memory_bytes": psutil.virtual_memory().total,
        "os": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
    }


def cores_allowed(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores that this process may run on, or the container's quota if that is less."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # the quota may be "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def peak_bytes() -> int:
    """The most memory held by this process, plus the most held by any child that has ended."""
    peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak if sys.platform == "darwin" else peak * 1024


def descendants() -> set[int]:
    return {child.pid for child in psutil.Process().children(recursive=True)}
