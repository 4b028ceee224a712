"""What a pack sees of a device, whichever back end drives it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike, NDArray

from gpubench.harness.backends.source import PRELUDE, Defines, Source, assemble
from gpubench.harness.faults import OutOfMemory, Skip
from gpubench.harness.measure import background

Launch = Callable[[], object]
MIB = 1 << 20


class Info(Struct, kw_only=True):
    name: str
    backend: str
    kind: Literal["gpu", "cpu"]
    vendor: str
    arch: str
    driver: str
    toolkit: str
    units: int  # multiprocessors, compute units or cores
    memory_bytes: int
    max_buffer_bytes: int
    shared_bytes: int  # the most that one block can have
    max_threads: int
    l2_bytes: int  # 0 where it is not known
    f64: bool
    clock_mhz: float
    peak_bytes_per_s: float | None = None
    pci_bus: int | None = None
    uuid: str | None = None

    @property
    def is_cuda_like(self) -> bool:
        """CUDA or HIP: with graphs, peers, and a stream and pointers that libraries can share."""
        return self.backend in ("cuda", "hip")


class Timing(NamedTuple):
    device_s: float
    wall_s: float


class Buffer(ABC):
    """Device memory, freed with its last reference. Reads and writes wait for earlier launches."""

    nbytes: int

    def read(self, dtype: DTypeLike, count: int | None = None, start: int = 0) -> NDArray[Any]:
        """`count` elements (default: the rest) from element `start`."""
        size = np.dtype(dtype).itemsize
        out = np.empty(self.nbytes // size - start if count is None else count, dtype)
        if self._holds(start * size, out.nbytes):
            self._read(out, start * size)
        return out

    def read_into(self, out: NDArray[Any]) -> None:
        """Fill a contiguous array, such as one from `Device.pinned`."""
        if not out.flags.c_contiguous:
            raise ValueError("the array to read into must be contiguous")
        if self._holds(0, out.nbytes):
            self._read(out, 0)

    def write(self, array: NDArray[Any], start: int = 0) -> None:
        if self._holds(start * array.itemsize, array.nbytes):
            self._write(np.ascontiguousarray(array), start * array.itemsize)

    def part(self, offset: int, nbytes: int) -> "Buffer":
        """These bytes as a buffer, which keeps the whole alive. Any back end takes a multiple of 1024 as `offset`."""
        raise Skip("this back end cannot address a part of a buffer")

    def copy_from(self, other: "Buffer") -> None:
        """Queue a copy of all of `other`, which is as large."""
        self.write(other.read(np.uint8))

    def _holds(self, offset: int, nbytes: int) -> bool:
        if offset < 0 or offset + nbytes > self.nbytes:
            raise IndexError(f"bytes {offset} to {offset + nbytes} lie outside a buffer of {self.nbytes}")
        return nbytes > 0

    @abstractmethod
    def fill(self, byte: int) -> None:
        """Queue the driver's own memset."""

    @abstractmethod
    def _read(self, out: NDArray[Any], offset: int) -> None: ...

    @abstractmethod
    def _write(self, array: NDArray[Any], offset: int) -> None: ...


# Scalars carry their width: np.uint32(7), never 7. An array is passed by value, as a struct.
Argument = Buffer | np.generic | NDArray[Any]


class Kernel(ABC):
    def bind(self, blocks: int, threads: int, *arguments: Argument, shared_bytes: int = 0) -> Launch:
        """A launch with its arguments packed ahead. `shared_bytes` is CUDA's or HIP's dynamic shared memory."""
        for index, argument in enumerate(arguments):
            if not isinstance(argument, Buffer | np.generic | np.ndarray):
                raise TypeError(f"kernel argument {index} is a plain {type(argument).__name__}; use a numpy scalar")
        return self._bind(int(blocks), int(threads), arguments, shared_bytes)

    def __call__(self, blocks: int, threads: int, *arguments: Argument, shared_bytes: int = 0) -> None:
        self.bind(blocks, threads, *arguments, shared_bytes=shared_bytes)()

    def prefer_shared(self, percent: int) -> None:  # noqa: B027
        """A hint, on CUDA, of how much of the L1 cache to give to shared memory."""

    @abstractmethod
    def _bind(self, blocks: int, threads: int, arguments: Sequence[Argument], shared_bytes: int) -> Launch: ...


class Program:
    """A source that is compiling in the background. The first `kernel` call waits for it."""

    def __init__(self, device: "Device", binary: background.Task[Any], compile_line: str) -> None:
        self.compile_line = compile_line
        self._device, self._binary = device, binary
        self._module: Any = None
        self._kernels: dict[str, Kernel] = {}

    def wait(self) -> None:
        self._binary.result()

    def kernel(self, name: str) -> Kernel:
        if self._module is None:
            self._module = self._device._load(self._binary.result())
        self._device.used.add(self.compile_line)
        if name not in self._kernels:
            self._kernels[name] = self._device._kernel(self._module, name)
        return self._kernels[name]


class Device(ABC):
    """One in-order queue on one device."""

    prelude = PRELUDE

    def __init__(self, info: Info) -> None:
        self.info = info
        self.used: set[str] = set()  # compile lines of the kernels asked for, for the record
        self._programs: dict[tuple[str, tuple[str, ...]], Program] = {}

    def compile(
        self, source: Source, defines: Defines | None = None, *, options: Sequence[str] = (), arch: str | None = None
    ) -> Program:
        """Returns at once, and compiles a text once. Ask for every program before the first kernel.

        `options` go to this back end's compiler; `arch` names another CUDA target than the card's own.
        """
        text, flags = assemble(source, defines, self.prelude), (*self._flags(arch), *options)
        if (text, flags) not in self._programs:
            line = " ".join((self.info.toolkit, *flags))
            self._programs[text, flags] = Program(self, background.start(partial(self._compile, text, flags)), line)
        return self._programs[text, flags]

    def release(self, program: Program) -> None:
        """For a process that compiles without end. None of the program's kernels may be launched again."""
        self._programs = {key: each for key, each in self._programs.items() if each is not program}
        if program._module is not None:
            self.sync()
            self._unload(program._module)
            program._module, program._kernels = None, {}

    def adopt(self, binary: bytes, compile_line: str) -> Program:
        """A program from another compiler's output."""
        return Program(self, background.Task(lambda: binary), compile_line)

    def alloc(self, nbytes: int) -> Buffer:
        buffer = self._alloc(int(nbytes)) if nbytes <= self.info.max_buffer_bytes else None
        if buffer is None:
            raise OutOfMemory(
                f"{OutOfMemory.OPENING}: {self.info.name} cannot give {nbytes / MIB:.0f} MiB more "
                f"(it has {self.info.memory_bytes // MIB} MiB, and {self.info.max_buffer_bytes // MIB} MiB at most "
                "in one buffer); close other programs on it or set a smaller size"
            )
        return buffer

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that the device copies to and from directly."""
        raise Skip("this back end has no pinned memory")

    def reach(self, other: "Device") -> bool:
        """Open the direct path to another card's memory. False if there is none."""
        return False

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.alloc(array.nbytes)
        buffer.write(array)
        return buffer

    def time(self, launch: Launch, count: int = 1, behind: Launch = lambda: None) -> Timing:
        """`count` launches back to back, by the device's clock and by the host's. `behind` is queued before them."""
        self.sync()
        behind()
        started = time.perf_counter()
        self._start_clock()
        for _ in range(count):
            launch()
        device_s = self._stop_clock()
        return Timing(device_s, time.perf_counter() - started)

    def graph(self, launch: Launch) -> Launch:
        """The same launches, replayed without Python between them where the back end can."""
        return launch

    def activate(self) -> None:  # noqa: B027
        """Make this the device that the thread's calls reach."""

    def close(self) -> None:  # noqa: B027
        """Leave the card, where that takes more than dropping the last reference."""

    def _unload(self, module: Any) -> None:  # noqa: B027
        """Where dropping the last reference does not free it."""

    @abstractmethod
    def sync(self) -> None: ...

    @abstractmethod
    def _flags(self, arch: str | None) -> Sequence[str]: ...

    @abstractmethod
    def _compile(self, text: str, flags: Sequence[str]) -> Any: ...

    @abstractmethod
    def _load(self, binary: Any) -> Any: ...

    @abstractmethod
    def _kernel(self, module: Any, name: str) -> Kernel: ...

    @abstractmethod
    def _alloc(self, nbytes: int) -> Buffer | None: ...

    @abstractmethod
    def _start_clock(self) -> None: ...

    @abstractmethod
    def _stop_clock(self) -> float: ...
