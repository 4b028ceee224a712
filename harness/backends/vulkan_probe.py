"""Listing the Vulkan devices. slangpy tells neither their kind nor their place or memory, so this asks the loader."""

import ctypes
import struct
from typing import Any, NamedTuple

from gpubench.harness.faults import Skip

LOADER = "libvulkan.so.1"
_VULKAN_1_2 = 1 << 22 | 2 << 12  # which brought buffers' addresses
_GPU_TYPES = (1, 2, 3)  # integrated, discrete, virtual
_DEVICE_LOCAL = 1
_SHADER_FLOAT64 = 39  # its place among the features
_ROOM = 1024  # more than any structure below takes


class Adapter(NamedTuple):
    name: str
    gpu: bool
    vendor: int
    driver: str
    uuid: bytes
    pci_bus: int | None
    memory_bytes: int
    max_buffer_bytes: int
    shared_bytes: int
    max_threads: int
    max_blocks: int  # of one dispatch
    f64: bool


def adapters() -> list[Adapter]:
    try:
        loader = ctypes.CDLL(LOADER)
    except OSError:
        raise Skip(f"found no driver, nor the loader {LOADER}") from None
    application = _structure(0, None, "PIPII", 0, 0, 0, 0, _VULKAN_1_2)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(256)
    handles = (ctypes.c_void_p * count.value)()
    request = _structure(1, None, "IP", 0, ctypes.addressof(application))
    status = loader.vkCreateInstance(request, None, ctypes.byref(instance))
    status = status or loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    if status < 0 or not count.value:
        raise Skip("found no driver that sees a device")
    found = (_describe(loader, ctypes.c_void_p(handle)) for handle in handles[: count.value])
    # Two files that name one driver list its devices twice.
    return list({each.uuid: each for each in found}.values())


def _describe(loader: Any, handle: ctypes.c_void_p) -> Adapter:
    place = _structure(1000212000, None, "Ii", 0, -1)  # PCIBusInfoPropertiesEXT; a driver without it leaves the -1
    identity = _structure(1000071004, place)  # IDProperties
    driver = _structure(1000196000, identity)  # DriverProperties
    allocation = _structure(1000168000, driver)  # Maintenance3Properties
    properties = _structure(1000059001, allocation)  # Properties2
    loader.vkGetPhysicalDeviceProperties2(handle, properties)
    memory, features = ctypes.create_string_buffer(_ROOM), (ctypes.c_uint32 * _ROOM)()
    loader.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    loader.vkGetPhysicalDeviceFeatures(handle, features)

    vendor, _, kind, name = struct.unpack_from("III256s", properties, 24)
    shared_bytes, max_blocks, _, _, max_threads, max_width = struct.unpack_from("6I", properties, 528)
    heaps = struct.iter_unpack("QI4x", memory.raw[264 : 264 + 16 * struct.unpack_from("I", memory, 260)[0]])
    memory_bytes = max(size for size, flags in heaps if flags & _DEVICE_LOCAL)
    (bus,) = struct.unpack_from("i", place, 20)
    return Adapter(
        name=_text(name),
        gpu=kind in _GPU_TYPES,
        vendor=vendor,
        driver=" ".join(map(_text, struct.unpack_from("256s256s", driver, 20))),
        uuid=identity.raw[16:32],
        pci_bus=None if bus < 0 else bus,
        memory_bytes=memory_bytes,
        max_buffer_bytes=min(struct.unpack_from("Q", allocation, 24)[0], memory_bytes),
        shared_bytes=shared_bytes,
        max_threads=min(max_threads, max_width),
        max_blocks=max_blocks,
        f64=bool(features[_SHADER_FLOAT64]),
    )


def _structure(kind: int, following: Any = None, layout: str = "", *fields: int) -> Any:
    """Vulkan's structures start with their type and a link to the next."""
    memory = ctypes.create_string_buffer(_ROOM)
    struct.pack_into(f"IP{layout}", memory, 0, kind, ctypes.addressof(following) if following else 0, *fields)
    return memory


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace").strip()
