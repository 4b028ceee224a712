"""The HIP back end, through AMD's bindings. It has been compiled for, and has never met a card."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

from rocm.bindings import hip

from gpubench.harness.backends import hiprtc
from gpubench.harness.backends.cuda_like import CudaLikeDevice, CudaLikeKernel, Driver, call
from gpubench.harness.backends.device import Info


def _forgetting(function: Any, *more: int) -> Any:
    """For a call whose failure we outlive. HIP keeps its last error, and PyTorch's next launch would raise it."""

    @wraps(function)
    def forgetful(*arguments: Any) -> Any:
        results = function(*arguments, *more)
        if results[0]:
            hip.hipGetLastError()
        return results

    return forgetful


DRIVER = Driver(
    synchronize=hip.hipDeviceSynchronize,
    alloc=_forgetting(hip.hipMalloc),
    free=hip.hipFree,
    alloc_pinned=_forgetting(hip.hipHostMalloc, 0),
    free_pinned=hip.hipHostFree,
    memset=hip.hipMemsetD8Async,
    copy=hip.hipMemcpyDtoDAsync,
    copy_to_host=hip.hipMemcpyDtoHAsync,
    copy_from_host=hip.hipMemcpyHtoDAsync,
    enable_peer=_forgetting(hip.hipDeviceEnablePeerAccess),
    stream_create=hip.hipStreamCreateWithFlags,
    stream_synchronize=hip.hipStreamSynchronize,
    event_create=hip.hipEventCreateWithFlags,
    event_record=hip.hipEventRecord,
    event_milliseconds=hip.hipEventElapsedTime,
    module_load=_forgetting(hip.hipModuleLoadData),
    module_unload=hip.hipModuleUnload,
    module_function=_forgetting(hip.hipModuleGetFunction),
    launch=hip.hipModuleLaunchKernel,
    capture_begin=hip.hipStreamBeginCapture,
    capture_end=hip.hipStreamEndCapture,
    graph_instantiate=hip.hipGraphInstantiateWithFlags,
    graph_launch=hip.hipGraphLaunch,
    graph_destroy=hip.hipGraphDestroy,
    executable_destroy=hip.hipGraphExecDestroy,
    relaxed_capture=hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed,
    out_of_memory=hip.hipError_t.hipErrorOutOfMemory,
    peer_already_enabled=hip.hipError_t.hipErrorPeerAccessAlreadyEnabled,
)


def cards() -> list[Info]:
    """Each is opened too, so that a runtime that crashes at that is never loaded beside OpenCL."""
    call(hip.hipInit, 0)
    return [HipDevice(ordinal, _describe(ordinal)).info for ordinal in range(call(hip.hipGetDeviceCount))]


def _describe(ordinal: int) -> Info:
    card, code = call(hip.hipGetDeviceProperties, ordinal), call(hip.hipRuntimeGetVersion)
    version = f"{code // 10_000_000}.{code // 100_000 % 100}"
    return Info(
        name=card.name.strip() or card.gcnArchName,
        backend="hip",
        kind="gpu",
        vendor="amd",
        arch=card.gcnArchName,
        driver=f"HIP {version}",
        toolkit=f"hiprtc {version}",
        units=card.multiProcessorCount,
        memory_bytes=card.totalGlobalMem,
        max_buffer_bytes=card.totalGlobalMem,
        shared_bytes=card.sharedMemPerBlock,
        max_threads=card.maxThreadsPerBlock,
        # Left to the data sheet, with the memory's peak: HIP's L2 is not the last cache, nor its clock the pins' rate.
        l2_bytes=0,
        f64=True,
        clock_mhz=card.clockRate / 1e3,
        pci_bus=card.pciBusID,
    )


class HipKernel(CudaLikeKernel):
    def _parameter_sizes(self) -> list[int]:
        arguments = hiprtc.kernels(self._binary)[self.name].get(".args", [])
        return [each[".size"] for each in arguments if not each[".value_kind"].startswith("hidden")]


class HipDevice(CudaLikeDevice):
    _kernel_type = HipKernel
    _remedy = "use an image whose ROCm supports this card"

    def __init__(self, ordinal: int, info: Info) -> None:
        super().__init__(DRIVER, ordinal, ordinal, info)

    def activate(self) -> None:
        call(hip.hipSetDevice, self._context)

    def _flags(self, arch: str | None) -> Sequence[str]:
        return [f"--offload-arch={self.info.arch}"]

    def _compile(self, text: str, flags: Sequence[str]) -> bytes:
        return hiprtc.compile_text(text, flags)
