"""The OpenCL back end: AMD cards, a second lane on NVIDIA cards, and the CPU."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.backends import PCI_VENDORS
from gpubench.harness.backends.device import Argument, Buffer, Device, Info, Kernel, Launch
from gpubench.harness.faults import CompileError, DeviceError, Failure

# Read at import. pyopencl's own cache would stand between a timed build and the driver.
os.environ["PYOPENCL_NO_CACHE"] = "1"
import pyopencl as cl

warnings.simplefilter("ignore", cl.CompilerWarning)

_UNNAMED_BOARDS = ("", "AMD Radeon Graphics")  # what the driver calls a card that is missing from its table


def find() -> list[tuple[Info, Callable[[Info], Device]]]:
    # Two ICD files for one driver list its platform twice.
    platforms = {(platform.name, platform.version): platform for platform in reversed(cl.get_platforms())}
    handles = [handle for platform in reversed(platforms.values()) for handle in platform.get_devices()]
    return [(_describe(handle), partial(OpenclDevice, handle)) for handle in handles]


def _describe(handle: Any) -> Info:
    name, arch, bus = handle.name.strip(), "", None
    extensions = handle.extensions.split()
    if "cl_nv_device_attribute_query" in extensions:
        arch, bus = f"sm_{handle.compute_capability_major_nv}{handle.compute_capability_minor_nv}", handle.pci_bus_id_nv
    elif "cl_amd_device_attribute_query" in extensions:
        # AMD gives the architecture, such as gfx1100, as the name, and the bus as a signed byte.
        arch, bus, board = name, handle.topology_amd.bus & 0xFF, handle.board_name_amd.strip()
        name = arch if board in _UNNAMED_BOARDS else board
    gpu = bool(handle.type & cl.device_type.GPU)
    return Info(
        name=name,
        backend="opencl",
        kind="gpu" if gpu else "cpu",
        vendor=PCI_VENDORS.get(handle.vendor_id, handle.vendor.strip()) if gpu else handle.vendor.strip(),
        arch=arch,
        driver=handle.driver_version.strip(),
        toolkit=" ".join(handle.platform.version.split(",")[0].split()[:4]),
        units=handle.max_compute_units,
        memory_bytes=handle.global_mem_size,
        max_buffer_bytes=handle.max_mem_alloc_size,
        shared_bytes=handle.local_mem_size,
        max_threads=handle.max_work_group_size,
        # A GPU's driver gives an L1 here: AMD's that of one unit, NVIDIA's the sum of them all.
        l2_bytes=0 if gpu else handle.global_mem_cache_size,
        f64="cl_khr_fp64" in extensions,
        clock_mhz=handle.max_clock_frequency,
        pci_bus=bus,
    )


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(str(error)) from error


class OpenclBuffer(Buffer):
    def __init__(self, device: "OpenclDevice", nbytes: int, memory: Any = None) -> None:
        self.memory = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, nbytes) if memory is None else memory
        self.nbytes, self._device = nbytes, device

    def part(self, offset: int, nbytes: int) -> Buffer:
        self._holds(offset, nbytes)
        with _checked():
            return OpenclBuffer(self._device, nbytes, self.memory.get_sub_region(offset, nbytes))

    def copy_from(self, other: Buffer) -> None:
        assert isinstance(other, OpenclBuffer) and other.nbytes == self.nbytes
        with _checked():
            self._device.note(cl.enqueue_copy(self._device.queue, self.memory, other.memory))

    def fill(self, byte: int) -> None:
        # A one-byte pattern is many times slower on some drivers.
        pattern = np.full(next(size for size in (16, 4, 1) if self.nbytes % size == 0), byte, np.uint8)
        self._device.note(cl.enqueue_fill_buffer(self._device.queue, self.memory, pattern, 0, self.nbytes))

    def _read(self, out: NDArray[Any], offset: int) -> None:
        with _checked():
            cl.enqueue_copy(self._device.queue, out, self.memory, src_offset=offset)

    def _write(self, array: NDArray[Any], offset: int) -> None:
        with _checked():
            cl.enqueue_copy(self._device.queue, self.memory, array, dst_offset=offset)


class OpenclKernel(Kernel):
    def __init__(self, device: "OpenclDevice", kernel: Any, name: str) -> None:
        self._device, self._kernel, self.name = device, kernel, name
        self._count: int = kernel.num_args
        self._bound: object = None

    def _bind(self, blocks: int, threads: int, arguments: Sequence[Argument], shared_bytes: int) -> Launch:
        if shared_bytes:
            raise Failure(f"{self.name}: dynamic shared memory is CUDA's; declare a SHARED array for OpenCL")
        if len(arguments) != self._count:
            raise Failure(f"{self.name} takes {self._count} arguments, not {len(arguments)}")
        values = [each.memory if isinstance(each, OpenclBuffer) else np.array(each).tobytes() for each in arguments]
        device, kernel, token = self._device, self._kernel, object()

        def launch() -> None:
            try:
                if self._bound is not token:
                    self._bound = None
                    for index, value in enumerate(values):
                        kernel.set_arg(index, value)
                    self._bound = token
                device.note(cl.enqueue_nd_range_kernel(device.queue, kernel, (blocks * threads,), (threads,)))
            except cl.Error as error:
                raise DeviceError(f"launching {self.name} ({blocks} blocks of {threads}): {error}") from error

        return launch


class OpenclDevice(Device):
    def __init__(self, handle: Any, info: Info) -> None:
        super().__init__(info)
        self._handle = handle
        with _checked():
            self.context = cl.Context([handle])
            self.queue = cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._first: Any = None
        self._last: Any = None

    def note(self, event: Any) -> None:
        """The clock runs from the start of the first command to the end of the last."""
        self._last = event
        if self._first is None:
            self._first = event

    def sync(self) -> None:
        with _checked():
            self.queue.finish()

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        with _checked():
            memory = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped, _ = cl.enqueue_map_buffer(self.queue, memory, both_ways, 0, (nbytes,), np.dtype(np.uint8))
        return np.asarray(mapped)

    def _flags(self, arch: str | None) -> Sequence[str]:
        return []

    def _compile(self, text: str, flags: Sequence[str]) -> Any:
        try:
            return cl.Program(self.context, text).build(list(flags))
        except cl.Error as error:
            raise CompileError(f"{self.info.toolkit} refused the kernel:\n{error}") from error

    def _load(self, binary: Any) -> Any:
        return binary

    def _kernel(self, module: Any, name: str) -> Kernel:
        try:
            return OpenclKernel(self, cl.Kernel(module, name), name)
        except cl.Error as error:
            raise Failure(f"cannot load the kernel {name!r}: {error}") from error

    def _alloc(self, nbytes: int) -> Buffer | None:
        with _checked():
            try:
                buffer = OpenclBuffer(self, nbytes)
                # Drivers allocate at first use; a full card must show here and not inside a kernel.
                cl.enqueue_copy(self.queue, buffer.memory, np.zeros(1, np.uint8))
            except cl.MemoryError:
                return None
        return buffer

    def _start_clock(self) -> None:
        self._first = self._last = None

    def _stop_clock(self) -> float:
        self.sync()
        return 0.0 if self._first is None else float(self._last.profile.end - self._first.profile.start) / 1e9
