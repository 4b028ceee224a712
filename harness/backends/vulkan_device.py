"""The Vulkan back end. Kernels get buffers by their addresses, as on CUDA.

The driver lives in a process of its own (vulkan_server.py): Mesa's drivers and PoCL each load an LLVM, and two
versions of that crash one process.
"""

import itertools
import mmap
import signal
import subprocess
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Pipe
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.backends import apart, slang
from gpubench.harness.backends.device import MIB, Argument, Buffer, Device, Info, Kernel, Launch
from gpubench.harness.backends.vulkan_probe import Adapter
from gpubench.harness.faults import CompileError, DeviceError, Failure, Skip

SERVER = "gpubench.harness.backends.vulkan_server"
START_S = 30
# Calls to a message, and so to a command buffer. The card runs one while the next is recorded.
BATCH = 64
WINDOW_BYTES = 8 * MIB  # of memory that both processes map, through which reads and writes go piece by piece


class Remote:
    """Calls to the methods of the server, which does them in order. It knows buffers and launches by a key."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as file:
            file.truncate(WINDOW_BYTES)
            self.window = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            shared = theirs.fileno(), file.fileno()
            self._process = apart.start(SERVER, "serve", *shared, keep=shared)
        self._calls: deque[tuple[Any, ...]] = deque()
        self._keys = itertools.count()
        self.close = weakref.finalize(self, _end, self._process)

    def key(self, owner: object) -> int:
        key = next(self._keys)
        weakref.finalize(owner, self._calls.append, ("drop", key))
        return key

    def queue(self, *call: Any) -> None:
        self._calls.append(call)
        if len(self._calls) >= BATCH:
            self._send(wait=False)

    def ask(self, *call: Any, timeout_s: float | None = None) -> Any:
        """Also raises what a queued call did."""
        self._calls.append(call)
        self._send(wait=True)
        if not self._pipe.poll(timeout_s):
            self.close()
            raise DeviceError(f"the Vulkan driver hung for {timeout_s:g} s")
        try:
            answer, fault = self._pipe.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise DeviceError(f"the Vulkan driver crashed ({cause})") from None
        if fault:
            raise fault
        return answer

    def _send(self, wait: bool) -> None:
        with suppress(OSError):  # the next answer's absence will tell
            self._pipe.send(([self._calls.popleft() for _ in range(len(self._calls))], wait))


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # a process stuck inside a driver cannot be killed
        process.wait(10)


class VulkanBuffer(Buffer):
    def __init__(self, remote: Remote, nbytes: int, whole: "VulkanBuffer | None" = None, offset: int = 0) -> None:
        self.nbytes, self._remote, self._whole = nbytes, remote, whole
        self._key: int = whole._key if whole else remote.key(self)
        self._start: int = whole._start + offset if whole else 0
        self.pointer: int | None = whole.pointer + offset if whole and whole.pointer else None

    @classmethod
    def allocate(cls, remote: Remote, nbytes: int) -> "VulkanBuffer | None":
        buffer = cls(remote, nbytes)
        buffer.pointer = remote.ask("alloc", buffer._key, nbytes)
        return buffer if buffer.pointer else None

    def part(self, offset: int, nbytes: int) -> Buffer:
        self._holds(offset, nbytes)
        return VulkanBuffer(self._remote, nbytes, self, offset)

    def copy_from(self, other: Buffer) -> None:
        assert isinstance(other, VulkanBuffer) and other.nbytes == self.nbytes
        self._remote.queue("copy", self._key, self._start, other._key, other._start, self.nbytes)

    def fill(self, byte: int) -> None:
        self._remote.queue("fill", self._key, self._start, self.nbytes, byte)

    def _read(self, out: NDArray[Any], offset: int) -> None:
        for start, piece in _pieces(out, self._start + offset):
            self._remote.ask("read", self._key, start, piece.size)
            piece[:] = self._remote.window[: piece.size]

    def _write(self, array: NDArray[Any], offset: int) -> None:
        for start, piece in _pieces(array, self._start + offset):
            self._remote.window[: piece.size] = piece
            self._remote.ask("write", self._key, start, piece.size)


def _pieces(array: NDArray[Any], offset: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, WINDOW_BYTES):
        yield offset + start, data[start : start + WINDOW_BYTES]


class VulkanKernel(Kernel):
    def __init__(self, device: "VulkanDevice", program: int, name: str) -> None:
        self._device, self._program, self.name = device, program, name
        device.remote.ask("kernel", program, name)

    def _bind(self, blocks: int, threads: int, arguments: Sequence[Argument], shared_bytes: int) -> Launch:
        remote, most = self._device.remote, self._device.info.max_threads
        if shared_bytes:
            raise Failure(f"{self.name}: Vulkan has no dynamic shared memory; declare a SHARED array")
        # Vulkan leaves such checks to the caller.
        if not (0 < threads <= most and 0 < blocks < 1 << 32):
            raise Failure(f"{self.name}: cannot launch {blocks} blocks of {threads}; a block has 1 to {most} threads")
        values = [np.array(each.pointer, np.uint64) if isinstance(each, VulkanBuffer) else each for each in arguments]

        def launch(_alive: object = arguments) -> None:
            remote.queue("launch", key)

        key = remote.key(launch)
        remote.ask(
            "bind", key, self._program, self.name, blocks, threads, [np.array(each).tobytes() for each in values]
        )
        return launch


class _Module:
    def __init__(self, remote: Remote, text: str) -> None:
        self.key = remote.key(self)
        remote.ask("load", self.key, text)


class VulkanDevice(Device):
    prelude = slang.PRELUDE

    def __init__(self, adapter: Adapter, info: Info) -> None:
        super().__init__(info)
        self._adapter, self._defect = adapter, ""

    @cached_property
    def remote(self) -> Remote:
        """Started at first use, so that no earlier stage shares the card with it."""
        if not self._defect:
            remote = Remote()
            try:
                remote.ask("open", self._adapter.uuid, self._adapter.max_blocks, timeout_s=START_S)
            except Failure as error:
                self._defect = f"the Vulkan driver of {self.info.name} ({self.info.driver}) does not work: {error}"
            else:
                return remote
        raise Skip(self._defect)

    def close(self) -> None:
        if "remote" in vars(self):
            self.remote.close()

    def sync(self) -> None:
        if "remote" in vars(self):
            self.remote.ask("sync")

    def _flags(self, arch: str | None) -> Sequence[str]:
        return []

    def _compile(self, text: str, flags: Sequence[str]) -> str:
        """Slang itself runs when a kernel is first asked for."""
        if flags:
            raise CompileError(f"Slang takes no options here, and was given {' '.join(flags)}")
        return slang.respell(text)

    def _load(self, binary: str) -> _Module:
        return _Module(self.remote, binary)

    def _kernel(self, module: _Module, name: str) -> Kernel:
        return VulkanKernel(self, module.key, name)

    def _alloc(self, nbytes: int) -> Buffer | None:
        return VulkanBuffer.allocate(self.remote, nbytes)

    def _start_clock(self) -> None:
        self.remote.queue("start_clock")

    def _stop_clock(self) -> float:
        return float(self.remote.ask("stop_clock"))
