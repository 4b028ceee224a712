"""What CUDA's driver and HIP do alike: buffers, kernels, a stream, its clock and its graphs."""

import ctypes
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.backends.device import Argument, Buffer, Device, Info, Kernel, Launch
from gpubench.harness.faults import DeviceError, Failure


class Driver(NamedTuple):
    """A vendor's bindings. Each call takes the arguments of CUDA's, and returns a status and then its results."""

    synchronize: Any
    alloc: Any
    free: Any
    alloc_pinned: Any
    free_pinned: Any
    memset: Any
    copy: Any
    copy_to_host: Any
    copy_from_host: Any
    enable_peer: Any
    stream_create: Any
    stream_synchronize: Any
    event_create: Any
    event_record: Any
    event_milliseconds: Any
    module_load: Any
    module_unload: Any
    module_function: Any
    launch: Any
    capture_begin: Any
    capture_end: Any
    graph_instantiate: Any
    graph_launch: Any
    graph_destroy: Any
    executable_destroy: Any
    relaxed_capture: Any  # a mode; the other two are statuses
    out_of_memory: Any
    peer_already_enabled: Any


def call(function: Any, *arguments: Any) -> Any:
    """A driver call whose status is checked."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else results


class CudaLikeBuffer(Buffer):
    def __init__(self, driver: Driver, stream: Any, pointer: int, nbytes: int, whole: Buffer | None = None) -> None:
        self.pointer, self.nbytes = pointer, nbytes
        self._driver, self._stream, self._whole = driver, stream, whole
        if whole is None:
            weakref.finalize(self, driver.free, pointer)

    def part(self, offset: int, nbytes: int) -> Buffer:
        self._holds(offset, nbytes)
        return CudaLikeBuffer(self._driver, self._stream, self.pointer + offset, nbytes, self)

    def copy_from(self, other: Buffer) -> None:
        assert isinstance(other, CudaLikeBuffer) and other.nbytes == self.nbytes
        call(self._driver.copy, self.pointer, other.pointer, self.nbytes, self._stream)

    def fill(self, byte: int) -> None:
        call(self._driver.memset, self.pointer, byte, self.nbytes, self._stream)

    def _read(self, out: NDArray[Any], offset: int) -> None:
        call(self._driver.copy_to_host, out.ctypes.data, self.pointer + offset, out.nbytes, self._stream)
        call(self._driver.stream_synchronize, self._stream)

    def _write(self, array: NDArray[Any], offset: int) -> None:
        call(self._driver.copy_from_host, self.pointer + offset, array.ctypes.data, array.nbytes, self._stream)
        call(self._driver.stream_synchronize, self._stream)


class CudaLikeKernel(Kernel):
    def __init__(self, driver: Driver, stream: Any, name: str, function: Any, binary: bytes) -> None:
        self.name, self.function = name, function
        self._driver, self._stream, self._binary = driver, stream, binary

    def _bind(self, blocks: int, threads: int, arguments: Sequence[Argument], shared_bytes: int) -> Launch:
        values = [np.array(np.uint64(each.pointer) if isinstance(each, CudaLikeBuffer) else each) for each in arguments]
        # The driver would read past a short argument in silence; OpenCL checks this itself.
        sizes, given = self._parameter_sizes(), [value.nbytes for value in values]
        if sizes not in (None, given):
            raise Failure(f"{self.name} takes arguments of {sizes} bytes, not {given}")
        table = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        packed = (self.function, blocks, 1, 1, threads, 1, 1, shared_bytes, self._stream, ctypes.addressof(table), 0)
        start = self._driver.launch

        # The driver reads through `table` at each launch, so the default argument keeps it all alive.
        def launch(_alive: object = (arguments, values, table)) -> None:
            (status,) = start(*packed)
            if status:
                raise DeviceError(f"launching {self.name} ({blocks} blocks of {threads}) gave {status.name}")

        return launch

    @abstractmethod
    def _parameter_sizes(self) -> list[int] | None:
        """In bytes. None where the driver cannot tell."""


class CudaLikeDevice(Device):
    _kernel_type: type[CudaLikeKernel]
    _remedy: str  # for code that the driver refuses

    def __init__(self, driver: Driver, ordinal: int, context: Any, info: Info) -> None:
        """`context` is the driver's name for this card, in `activate` and to its peers."""
        super().__init__(info)
        self.ordinal, self._driver, self._context = ordinal, driver, context
        self.activate()
        # Other libraries must queue on this stream to be timed: int(stream) is their handle.
        self.stream = call(driver.stream_create, 0)
        self._start, self._stop = call(driver.event_create, 0), call(driver.event_create, 0)

    def sync(self) -> None:
        call(self._driver.synchronize)

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        pointer = int(call(self._driver.alloc_pinned, nbytes))
        memory = (ctypes.c_uint8 * nbytes).from_address(pointer)
        weakref.finalize(memory, self._driver.free_pinned, pointer)
        return np.frombuffer(memoryview(memory), np.uint8)

    def reach(self, other: Device) -> bool:
        assert isinstance(other, CudaLikeDevice)
        self.activate()
        (status,) = self._driver.enable_peer(other._context, 0)
        return not status or bool(status == self._driver.peer_already_enabled)

    def graph(self, launch: Launch) -> Launch:
        driver = self._driver
        call(driver.capture_begin, self.stream, driver.relaxed_capture)
        try:
            launch()
        finally:
            captured = call(driver.capture_end, self.stream)
        executable = call(driver.graph_instantiate, captured, 0)
        call(driver.graph_destroy, captured)

        def replay(_alive: object = launch) -> None:
            call(driver.graph_launch, executable, self.stream)

        weakref.finalize(replay, driver.executable_destroy, executable)
        return replay

    def _load(self, binary: bytes) -> tuple[Any, bytes]:
        status, module = self._driver.module_load(binary)
        if status:
            raise Failure(
                f"the driver ({self.info.driver}) refused the code from {self.info.toolkit}: {status.name}; "
                f"{self._remedy}"
            )
        return module, binary

    def _unload(self, module: tuple[Any, bytes]) -> None:
        call(self._driver.module_unload, module[0])

    def _kernel(self, module: tuple[Any, bytes], name: str) -> Kernel:
        handle, binary = module
        status, function = self._driver.module_function(handle, name.encode())
        if status:
            raise Failure(f"cannot load the kernel {name!r}: {status.name}")
        return self._kernel_type(self._driver, self.stream, name, function, binary)

    def _alloc(self, nbytes: int) -> Buffer | None:
        status, pointer = self._driver.alloc(nbytes)
        if status == self._driver.out_of_memory:
            return None
        if status:
            raise DeviceError(f"{self._driver.alloc.__name__} of {nbytes} bytes gave {status.name}")
        return CudaLikeBuffer(self._driver, self.stream, int(pointer or 0), nbytes)

    def _start_clock(self) -> None:
        call(self._driver.event_record, self._start, self.stream)

    def _stop_clock(self) -> float:
        call(self._driver.event_record, self._stop, self.stream)
        # Waiting on the whole context makes work on another stream show as a gap between the two clocks.
        self.sync()
        return float(call(self._driver.event_milliseconds, self._start, self._stop)) / 1e3
