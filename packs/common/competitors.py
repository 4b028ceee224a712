"""Vendors' libraries, through CuPy and PyTorch, as variants of a case.

On CUDA and HIP a library works on the device's own stream and buffers. An OpenCL queue (AMD's default) can share
neither: there the library gets copies, made outside the timing, and each launch waits for its own end.
"""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from gpubench.harness.pack import MIB, Absent, Buffer, Device, Launch, Skip, Variant

_ON_AMD = {"cuBLAS": "rocBLAS", "cuFFT": "rocFFT", "cuRAND": "rocRAND", "CUB": "rocPRIM"}
_COPY_BYTES = 64 * MIB
_WAITS = "on its own queue, timed by the wall clock with a wait after each launch"


@dataclass
class Library:
    """CuPy or PyTorch, pointed at one device."""

    device: Device
    module: Any
    version: str
    shares_queue: bool
    wait: Callable[[], object]
    from_host: Callable[[NDArray[np.uint8]], Any]
    to_host: Callable[[Any], NDArray[np.uint8]]
    adopt: Callable[[Buffer], Any]
    empty: Callable[[int], Any]
    before_check: Launch = lambda: None  # for a call that makes its own output: put it in the pack's buffer
    _copies: dict[Buffer, Any] = field(default_factory=dict)

    def view(self, buffer: Buffer, dtype: str, count: int | None = None) -> Any:
        """The buffer's first `count` elements as the library's flat array. `dtype` is a name, such as float32."""
        if self.shares_queue:
            raw = self.adopt(buffer)
        else:
            if buffer not in self._copies:
                self._copies[buffer] = self.empty(buffer.nbytes)
            raw = self._copies[buffer]
        kind = getattr(self.module, dtype)
        size = self.module.empty(0, dtype=kind).itemsize
        return raw[: buffer.nbytes // size * size].view(kind)[:count]

    def copy_in(self) -> None:
        for buffer, raw in self._copies.items():
            for start in range(0, buffer.nbytes, _COPY_BYTES):
                part = buffer.read(np.uint8, min(_COPY_BYTES, buffer.nbytes - start), start)
                raw[start : start + part.size] = self.from_host(part)
        self.wait()

    def copy_out(self) -> None:
        for buffer, raw in self._copies.items():
            for start in range(0, buffer.nbytes, _COPY_BYTES):
                buffer.write(self.to_host(raw[start : start + _COPY_BYTES]), start)


def competitor(
    device: Device,
    name: str,
    build: Callable[[Library], Launch],
    check: Callable[[], str | None],
    reset: Launch,
    *,
    work: float | None = None,
    **detail: Any,
) -> Variant | Absent:
    """`name` is PyTorch, or CuPy or a library behind it (cuBLAS, cuFFT, cuRAND, CUB) and any words after it.

    `build` makes views and returns the launch. `check` and `reset` work on the pack's own buffers, as they do
    for its own kernels. Whatever keeps the library from running once becomes the reason of an absent row.
    """
    product, space, rest = name.partition(" ")
    shown = _ON_AMD.get(product, product) if device.info.vendor == "amd" else product
    try:
        if device.info.kind != "gpu":
            raise Skip(f"{shown} is measured on a GPU only")
        library = _torch(device) if product == "PyTorch" else _cupy(device)
        launch = build(library)
        reset()
        library.copy_in()  # unfilled copies could hold indices that lead anywhere
        launch()
        library.wait()
        version = library.version
        if product in _ON_AMD:
            version = f"{shown} {_vendor_version(library.module, product)} through {version}"
    except Exception as error:  # a missing package, library or kernel image each raises its own kind
        cause = " ".join(str(error).split())[:300]
        return Absent(shown + space + rest, cause if isinstance(error, Skip) else f"{type(error).__name__}: {cause}")

    def reset_all() -> None:
        reset()
        library.copy_in()

    def check_all() -> str | None:
        library.before_check()
        library.copy_out()
        return check()

    detail["version"] = version
    variant = Variant(shown + space + rest, launch, check_all, reset_all, role="competitor", work=work, detail=detail)
    if not library.shares_queue:
        variant.launch = lambda: (launch(), library.wait())
        detail["timing"] = _WAITS
    return variant


def _import(name: str, title: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise Skip(f"{title} is not installed") from error


def _index(device: Device, title: str, for_amd: bool, count: int, bus_of: Callable[[int], int]) -> int:
    """The library's number for our card. Measuring another card would be worse than measuring none."""
    if device.info.vendor != ("amd" if for_amd else "nvidia"):
        raise Skip(f"this {title} is built for {'ROCm' if for_amd else 'CUDA'}, which cannot drive {device.info.name}")
    if count and device.info.is_cuda_like:
        return int(getattr(device, "ordinal"))  # noqa: B009
    for index in range(count):
        if bus_of(index) == device.info.pci_bus:
            return index
    raise Skip(f"{title} does not see {device.info.name}")


def _can_share(device: Device) -> bool:
    """Asked once the library is loaded. A wheel may bring its own copy of HIP, to which our handles mean nothing."""
    if device.info.backend != "hip":
        return device.info.is_cuda_like
    return len({each.path for each in psutil.Process().memory_maps() if "/libamdhip64" in each.path}) == 1


def _as_array(buffer: Buffer) -> object:
    data = (getattr(buffer, "pointer"), False)  # noqa: B009
    interface = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": data, "version": 2}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=buffer)


def _cupy(device: Device) -> Library:
    cupy = _import("cupy", "CuPy")
    runtime = cupy.cuda.runtime
    index = _index(
        device, "CuPy", runtime.is_hip, runtime.getDeviceCount(), lambda i: runtime.getDeviceProperties(i)["pciBusID"]
    )
    cupy.cuda.Device(index).use()
    stream = cupy.cuda.Stream.null
    if shares := _can_share(device):
        with warnings.catch_warnings():  # its successor is missing from CuPy 13
            warnings.simplefilter("ignore", DeprecationWarning)
            stream = cupy.cuda.ExternalStream(int(getattr(device, "stream")), index)  # noqa: B009
    stream.use()

    def empty(nbytes: int) -> Any:
        with cupy.cuda.using_allocator(None):  # the pool would keep it from later cases
            return cupy.empty(nbytes, cupy.uint8)

    def adopt(buffer: Buffer) -> Any:
        if not runtime.is_hip:
            return cupy.asarray(_as_array(buffer))
        # On ROCm, CuPy refuses the array interface.
        memory = cupy.cuda.UnownedMemory(getattr(buffer, "pointer"), buffer.nbytes, buffer, index)  # noqa: B009
        return cupy.ndarray((buffer.nbytes,), cupy.uint8, cupy.cuda.MemoryPointer(memory, 0))

    version = f"CuPy {cupy.__version__}"
    return Library(device, cupy, version, shares, stream.synchronize, cupy.asarray, cupy.asnumpy, adopt, empty)


def _torch(device: Device) -> Library:
    torch = _import("torch", "PyTorch")
    cuda = torch.cuda
    index = _index(
        device,
        "PyTorch",
        bool(torch.version.hip),
        cuda.device_count(),
        lambda i: cuda.get_device_properties(i).pci_bus_id,
    )
    cuda.set_device(index)
    stream = cuda.default_stream()
    if shares := _can_share(device):
        stream = cuda.ExternalStream(int(getattr(device, "stream")), index)  # noqa: B009
    cuda.set_stream(stream)
    cuda.empty_cache()

    def on_card(data: object) -> Any:
        return torch.as_tensor(data, device=f"cuda:{index}")

    def empty(nbytes: int) -> Any:
        return torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{index}")

    def adopt(buffer: Buffer) -> Any:
        return on_card(_as_array(buffer))

    version, wait = f"PyTorch {torch.__version__}", stream.synchronize
    return Library(device, torch, version, shares, wait, on_card, lambda raw: raw.cpu().numpy(), adopt, empty)


def _vendor_version(cupy: Any, product: str) -> str:
    """Each library packs its three numbers into one integer in its own way."""
    hip = cupy.cuda.runtime.is_hip
    if product == "cuBLAS":
        cublas = importlib.import_module("cupy_backends.cuda.libs.cublas")
        code, major = cublas.getVersion(cupy.cuda.device.get_cublas_handle()), 10_000
    elif product == "cuFFT":
        code, major = importlib.import_module("cupy.cuda.cufft").getVersion(), 10_000 if hip else 1000
    elif product == "cuRAND":
        code, major = importlib.import_module("cupy_backends.cuda.libs.curand").getVersion(), 100_000 if hip else 1000
    else:
        code, major = importlib.import_module("cupy.cuda.cub").get_build_version(), 100_000
    return f"{code // major}.{code % major // 100}.{code % 100}" if isinstance(code, int) else str(code)
