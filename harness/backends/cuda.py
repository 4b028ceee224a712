"""The CUDA back end, on the driver API. It shares the primary context with CuPy and PyTorch."""

import ctypes
import os
import re
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from gpubench.errors import GpubenchError
from gpubench.harness.backends import nvrtc
from gpubench.harness.backends.device import Argument, Buffer, Device, Info, Kernel, Launch
from gpubench.harness.faults import DeviceError, Failure

PARAM_INFO_SINCE = 12040  # cuFuncGetParamInfo came with CUDA 12.4


def call(function: Any, *arguments: Any) -> Any:
    """A driver call whose status is checked."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def _driver_version() -> int:
    return int(call(driver.cuDriverGetVersion))


def find() -> list[tuple[Info, Callable[[Info], Device]]]:
    call(driver.cuInit, 0)
    handles = [call(driver.cuDeviceGet, index) for index in range(call(driver.cuDeviceGetCount))]
    return [(_describe(handle), partial(CudaDevice, handle)) for handle in handles]


def _describe(handle: Any) -> Info:
    def read(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, attribute, handle))

    memory, version = int(call(driver.cuDeviceTotalMem, handle)), _driver_version()
    return Info(
        name=call(driver.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode().strip(),
        backend="cuda",
        kind="gpu",
        vendor="nvidia",
        arch=f"sm_{read('COMPUTE_CAPABILITY_MAJOR')}{read('COMPUTE_CAPABILITY_MINOR')}",
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
        toolkit=f"NVRTC {nvrtc.version()}",
        units=read("MULTIPROCESSOR_COUNT"),
        memory_bytes=memory,
        max_buffer_bytes=memory,
        shared_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        max_threads=read("MAX_THREADS_PER_BLOCK"),
        l2_bytes=read("L2_CACHE_SIZE"),
        f64=True,
        clock_mhz=read("CLOCK_RATE") / 1e3,
        # Two transfers a clock, which is given in kHz.
        peak_bytes_per_s=2e3 * read("MEMORY_CLOCK_RATE") * read("GLOBAL_MEMORY_BUS_WIDTH") / 8 or None,
        pci_bus=read("PCI_BUS_ID"),
        uuid=f"GPU-{uuid.UUID(bytes=bytes(call(driver.cuDeviceGetUuid, handle).bytes))}",
    )


def target(arch: str, native: str) -> str:
    """Machine code where the card can run it; else PTX, which the driver compiles."""
    wanted = re.fullmatch(r"(?:sm_?|compute_)?(\d+)\.?(\d)([af]?)", arch.strip().lower())
    if not wanted:
        raise GpubenchError(f"CUDA_ARCH is {arch!r}; write it like sm_86, or unset it to use the card's own.")
    major, minor, suffix = wanted.groups()
    runs = major == native[3:-1] and minor <= native[-1]
    return f"{'sm' if runs else 'compute'}_{major}{minor}{suffix}"


class CudaBuffer(Buffer):
    def __init__(self, pointer: Any, nbytes: int, stream: Any, whole: Buffer | None = None) -> None:
        self.pointer, self.nbytes, self._stream, self._whole = int(pointer), nbytes, stream, whole
        if whole is None:
            weakref.finalize(self, driver.cuMemFree, pointer)

    def part(self, offset: int, nbytes: int) -> Buffer:
        self._holds(offset, nbytes)
        return CudaBuffer(self.pointer + offset, nbytes, self._stream, self)

    def copy_from(self, other: Buffer) -> None:
        assert isinstance(other, CudaBuffer) and other.nbytes == self.nbytes
        call(driver.cuMemcpyDtoDAsync, self.pointer, other.pointer, self.nbytes, self._stream)

    def fill(self, byte: int) -> None:
        call(driver.cuMemsetD8Async, self.pointer, byte, self.nbytes, self._stream)

    def _read(self, out: NDArray[Any], offset: int) -> None:
        call(driver.cuMemcpyDtoHAsync, out.ctypes.data, self.pointer + offset, out.nbytes, self._stream)
        call(driver.cuStreamSynchronize, self._stream)

    def _write(self, array: NDArray[Any], offset: int) -> None:
        call(driver.cuMemcpyHtoDAsync, self.pointer + offset, array.ctypes.data, array.nbytes, self._stream)
        call(driver.cuStreamSynchronize, self._stream)


class CudaKernel(Kernel):
    def __init__(self, name: str, function: Any, stream: Any) -> None:
        self.name, self.function, self._stream = name, function, stream
        self._shared_limit = 0

    def prefer_shared(self, percent: int) -> None:
        carve_out = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        call(driver.cuFuncSetAttribute, self.function, carve_out, percent)

    def _allow(self, shared_bytes: int) -> None:
        if shared_bytes > self._shared_limit:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self.function, limit, shared_bytes)
            self._shared_limit = shared_bytes

    def _bind(self, blocks: int, threads: int, arguments: Sequence[Argument], shared_bytes: int) -> Launch:
        self._allow(shared_bytes)
        values = [np.array(np.uint64(each.pointer) if isinstance(each, CudaBuffer) else each) for each in arguments]
        if _driver_version() >= PARAM_INFO_SINCE:
            self._check(values)
        table = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        packed = (self.function, blocks, 1, 1, threads, 1, 1, shared_bytes, self._stream, ctypes.addressof(table), 0)

        # The driver reads through `table` at each launch, so the default argument keeps it all alive.
        def launch(_alive: object = (arguments, values, table)) -> None:
            (status,) = driver.cuLaunchKernel(*packed)
            if status:
                raise DeviceError(f"launching {self.name} ({blocks} blocks of {threads}) gave {status.name}")

        return launch

    def _check(self, values: Sequence[NDArray[Any]]) -> None:
        """CUDA would read past a short argument in silence; OpenCL checks this itself."""
        sizes: list[int] = []
        while not (found := driver.cuFuncGetParamInfo(self.function, len(sizes)))[0]:
            sizes.append(found[2])
        if sizes != [value.nbytes for value in values]:
            raise Failure(f"{self.name} takes arguments of {sizes} bytes, not {[value.nbytes for value in values]}")


class CudaDevice(Device):
    def __init__(self, handle: Any, info: Info) -> None:
        super().__init__(info)
        self.ordinal = int(handle)
        self.arch = target(os.environ.get("CUDA_ARCH") or info.arch, info.arch)
        self._context = call(driver.cuDevicePrimaryCtxRetain, handle)
        self.activate()
        # Other libraries must queue on this stream to be timed: int(stream) is their handle.
        self.stream = call(driver.cuStreamCreate, 0)
        self._start, self._stop = call(driver.cuEventCreate, 0), call(driver.cuEventCreate, 0)

    def activate(self) -> None:
        call(driver.cuCtxSetCurrent, self._context)

    def sync(self) -> None:
        call(driver.cuCtxSynchronize)

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        pointer = int(call(driver.cuMemAllocHost, nbytes))
        memory = (ctypes.c_uint8 * nbytes).from_address(pointer)
        weakref.finalize(memory, driver.cuMemFreeHost, pointer)
        return np.frombuffer(memoryview(memory), np.uint8)

    def reach(self, other: Device) -> bool:
        assert isinstance(other, CudaDevice)
        self.activate()
        (status,) = driver.cuCtxEnablePeerAccess(other._context, 0)
        return not status or bool(status == driver.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)

    def graph(self, launch: Launch) -> Launch:
        call(driver.cuStreamBeginCapture, self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launch()
        finally:
            captured = call(driver.cuStreamEndCapture, self.stream)
        executable = call(driver.cuGraphInstantiate, captured, 0)
        call(driver.cuGraphDestroy, captured)

        def replay(_alive: object = launch) -> None:
            call(driver.cuGraphLaunch, executable, self.stream)

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def _flags(self, arch: str | None) -> Sequence[str]:
        return [f"-arch={target(arch, self.info.arch) if arch else self.arch}"]

    def _compile(self, text: str, flags: Sequence[str]) -> bytes:
        return nvrtc.compile_text(text, flags)

    def _load(self, binary: bytes) -> Any:
        status, module = driver.cuModuleLoadData(binary)
        if status:
            raise Failure(
                f"the driver ({self.info.driver}) refused the code from {self.info.toolkit}: {status.name}; "
                "unset CUDA_ARCH, or use a toolkit that is no newer than the driver"
            )
        return module

    def _unload(self, module: Any) -> None:
        call(driver.cuModuleUnload, module)

    def _kernel(self, module: Any, name: str) -> Kernel:
        status, function = driver.cuModuleGetFunction(module, name.encode())
        if status:
            raise Failure(f"cannot load the kernel {name!r}: {status.name}")
        return CudaKernel(name, function, self.stream)

    def _alloc(self, nbytes: int) -> Buffer | None:
        status, pointer = driver.cuMemAlloc(nbytes)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        if status:
            raise DeviceError(f"cuMemAlloc of {nbytes} bytes gave {status.name}")
        return CudaBuffer(pointer, nbytes, self.stream)

    def _start_clock(self) -> None:
        call(driver.cuEventRecord, self._start, self.stream)

    def _stop_clock(self) -> float:
        call(driver.cuEventRecord, self._stop, self.stream)
        # Waiting on the whole context makes work on another stream show as a gap between the two clocks.
        self.sync()
        return float(call(driver.cuEventElapsedTime, self._start, self._stop)) / 1e3
