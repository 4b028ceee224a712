"""Describing the device for a run that opens none: a command may need neither CUDA's bindings nor OpenCL."""

import os
from contextlib import suppress
from typing import Any

from gpubench.harness.measure import host


def at_a_glance() -> dict[str, Any] | None:
    """At once, where a back end takes up to a second to load. None if only a back end can tell."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return None
    if os.path.exists("/dev/nvidiactl"):
        with suppress(Exception):  # a missing package, library or driver each raises its own kind
            return _first_nvidia_card()
        return None
    return None if any(map(os.path.exists, ("/dev/kfd", "/dev/dri", "/dev/dxg"))) else the_host()


def the_host() -> dict[str, Any]:
    machine = host.describe()
    unknown = dict.fromkeys(("backend", "vendor", "arch", "driver", "toolkit"), "") | dict.fromkeys(("uuid", "pci_bus"))
    return {"name": machine["cpu"], "kind": "cpu", "memory_bytes": machine["memory_bytes"], **unknown}


def _first_nvidia_card() -> dict[str, Any]:
    import pynvml as nvml

    nvml.nvmlInit()
    card = nvml.nvmlDeviceGetHandleByIndex(0)
    cuda = nvml.nvmlSystemGetCudaDriverVersion()
    memory_hz = nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_MEM) * 1e6
    return {
        "name": nvml.nvmlDeviceGetName(card),
        "backend": "cuda",
        "kind": "gpu",
        "vendor": "nvidia",
        "arch": "sm_{}{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(card)),
        "toolkit": f"CUDA {cuda // 1000}.{cuda % 1000 // 10}",
        "memory_bytes": nvml.nvmlDeviceGetMemoryInfo(card).total,
        "clock_mhz": nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_SM),
        "peak_bytes_per_s": 2 * memory_hz * nvml.nvmlDeviceGetMemoryBusWidth(card) / 8,
        "uuid": nvml.nvmlDeviceGetUUID(card),
        "pci_bus": None,
    }
