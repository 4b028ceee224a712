"""The CUDA back end, on the driver API. It shares the primary context with CuPy and PyTorch."""

import os
import re
import uuid
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from gpubench.errors import GpubenchError
from gpubench.harness.backends import nvrtc
from gpubench.harness.backends.cuda_like import CudaLikeDevice, CudaLikeKernel, Driver
from gpubench.harness.backends.cuda_like import call as call
from gpubench.harness.backends.device import Argument, Device, Info, Launch

PARAM_INFO_SINCE = 12040  # cuFuncGetParamInfo came with CUDA 12.4

DRIVER = Driver(
    synchronize=driver.cuCtxSynchronize,
    alloc=driver.cuMemAlloc,
    free=driver.cuMemFree,
    alloc_pinned=driver.cuMemAllocHost,
    free_pinned=driver.cuMemFreeHost,
    memset=driver.cuMemsetD8Async,
    copy=driver.cuMemcpyDtoDAsync,
    copy_to_host=driver.cuMemcpyDtoHAsync,
    copy_from_host=driver.cuMemcpyHtoDAsync,
    enable_peer=driver.cuCtxEnablePeerAccess,
    stream_create=driver.cuStreamCreate,
    stream_synchronize=driver.cuStreamSynchronize,
    event_create=driver.cuEventCreate,
    event_record=driver.cuEventRecord,
    event_milliseconds=driver.cuEventElapsedTime,
    module_load=driver.cuModuleLoadData,
    module_unload=driver.cuModuleUnload,
    module_function=driver.cuModuleGetFunction,
    launch=driver.cuLaunchKernel,
    capture_begin=driver.cuStreamBeginCapture,
    capture_end=driver.cuStreamEndCapture,
    graph_instantiate=driver.cuGraphInstantiate,
    graph_launch=driver.cuGraphLaunch,
    graph_destroy=driver.cuGraphDestroy,
    executable_destroy=driver.cuGraphExecDestroy,
    relaxed_capture=driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
    out_of_memory=driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,
    peer_already_enabled=driver.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
)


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


class CudaKernel(CudaLikeKernel):
    _shared_limit = 0

    def prefer_shared(self, percent: int) -> None:
        carve_out = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        call(driver.cuFuncSetAttribute, self.function, carve_out, percent)

    def _bind(self, blocks: int, threads: int, arguments: Sequence[Argument], shared_bytes: int) -> Launch:
        if shared_bytes > self._shared_limit:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self.function, limit, shared_bytes)
            self._shared_limit = shared_bytes
        return super()._bind(blocks, threads, arguments, shared_bytes)

    def _parameter_sizes(self) -> list[int] | None:
        if _driver_version() < PARAM_INFO_SINCE:
            return None
        sizes: list[int] = []
        while not (found := driver.cuFuncGetParamInfo(self.function, len(sizes)))[0]:
            sizes.append(found[2])
        return sizes


class CudaDevice(CudaLikeDevice):
    _kernel_type = CudaKernel
    _remedy = "unset CUDA_ARCH, or use a toolkit that is no newer than the driver"

    def __init__(self, handle: Any, info: Info) -> None:
        self.arch = target(os.environ.get("CUDA_ARCH") or info.arch, info.arch)
        super().__init__(DRIVER, int(handle), call(driver.cuDevicePrimaryCtxRetain, handle), info)

    def activate(self) -> None:
        call(driver.cuCtxSetCurrent, self._context)

    def _flags(self, arch: str | None) -> Sequence[str]:
        return [f"-arch={target(arch, self.info.arch) if arch else self.arch}"]

    def _compile(self, text: str, flags: Sequence[str]) -> bytes:
        return nvrtc.compile_text(text, flags)
