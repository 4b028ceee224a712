"""Finding Vulkan devices. A driver that a container has only half of may crash or hang, so a child process asks."""

import importlib.metadata
import os
import uuid
from collections.abc import Callable
from functools import partial

from gpubench.harness.backends import PCI_VENDORS, apart, vulkan_probe
from gpubench.harness.backends.device import Device, Info
from gpubench.harness.backends.vulkan_device import START_S, VulkanDevice
from gpubench.harness.backends.vulkan_probe import Adapter
from gpubench.harness.faults import Skip


def find() -> list[tuple[Info, Callable[[Info], Device]]]:
    try:
        adapters: list[Adapter] = apart.call(vulkan_probe.__name__, "adapters", timeout_s=START_S)
        toolkit = f"slangpy {importlib.metadata.version('slangpy')}"
    except apart.Crashed as error:
        raise Skip(f"its driver {error}") from error
    except importlib.metadata.PackageNotFoundError:
        raise Skip("the package slangpy is not installed") from None
    return [(describe(each, toolkit), partial(VulkanDevice, each)) for each in adapters]


def describe(adapter: Adapter, toolkit: str) -> Info:
    """Vulkan tells neither a card's units nor its clock or caches: those come from an earlier back end."""
    gpu, vendor = adapter.gpu, PCI_VENDORS.get(adapter.vendor, f"{adapter.vendor:#x}")
    return Info(
        # A driver that runs on the CPU has a name like a card's.
        name=adapter.name if gpu else f"CPU ({adapter.name.partition(' (')[0]})",
        backend="vulkan",
        kind="gpu" if gpu else "cpu",
        vendor=vendor if gpu else "",
        arch="",
        driver=adapter.driver,
        toolkit=toolkit,
        units=0 if gpu else os.cpu_count() or 1,
        memory_bytes=adapter.memory_bytes,
        max_buffer_bytes=adapter.max_buffer_bytes,
        shared_bytes=adapter.shared_bytes,
        max_threads=adapter.max_threads,
        l2_bytes=0,
        f64=adapter.f64,
        clock_mhz=0,
        pci_bus=adapter.pci_bus if gpu else None,
        uuid=f"GPU-{uuid.UUID(bytes=adapter.uuid)}" if gpu and vendor == "nvidia" else None,
    )
