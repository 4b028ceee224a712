"""The process that holds a Vulkan device, through slangpy. vulkan_device.py calls the methods of `Server`."""

import ctypes
import mmap
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpubench.errors import GpubenchError
from gpubench.harness.backends import slang
from gpubench.harness.backends.source import assemble
from gpubench.harness.backends.vulkan_probe import LOADER
from gpubench.harness.faults import CompileError, DeviceError, Failure

FILL_THREADS = 256
_DEPRECATED = "31200"  # the warning by which the prelude refuses a function
_FILL = """
KERNEL fill(GLOBAL u32x4 *vectors, u64 count, u32 word) {
    if (global_id() < count) storeAligned<16>(vectors + global_id(), u32x4(word));
}
"""
# Kernels and copies wait for kernels and copies. slangpy's own barrier also takes in the graphics stages.
_STAGES = 0x800 | 0x1000
_BARRIER = struct.pack("IPII", 46, 0, 0x40 | 0x1000, 0x20 | 0x40 | 0x800 | 0x1000)  # from writes, to reads and writes
_WORD, _POINTER = ctypes.c_uint32, ctypes.c_void_p
_PipelineBarrier = ctypes.CFUNCTYPE(None, _POINTER, _WORD, _WORD, _WORD, *[_WORD, _POINTER] * 3)


class Dispatch(NamedTuple):
    pipeline: Any
    arguments: Any
    groups: Any


@contextmanager
def _compiling(slangpy: Any) -> Iterator[None]:
    try:
        yield
    except (slangpy.SlangCompileError, RuntimeError) as error:
        raise CompileError(f"Slang {slangpy.SLANG_BUILD_TAG} refused the kernel:\n{slang.reason(str(error))}") from None


class Program:
    """One source. A block's size is part of a pipeline, so there is one for each kernel and size."""

    def __init__(self, slangpy: Any, device: Any, text: str, options: dict[str, Any]) -> None:
        self._slangpy, self._device = slangpy, device
        self._pipelines: dict[tuple[str, int], tuple[Any, Any]] = {}
        with _compiling(slangpy):
            self._module = device.create_slang_session(options).load_module_from_source(slang.MODULE, text)

    def parameters(self, name: str) -> list[str]:
        # Among the source's own: Slang has a `step`, a `dot` and a `transpose` too.
        found = self._module.module_decl.find_children_of_kind(self._slangpy.DeclReflection.Kind.func, name)
        if not len(found):
            raise Failure(f"cannot load the kernel {name!r}: the source has none of that name")
        return [each.type.full_name for each in found[0].as_function().parameters]

    def _pipeline(self, name: str, threads: int) -> tuple[Any, Any]:
        if (name, threads) not in self._pipelines:
            session, text = self._module.session, slang.entry_point(name, self.parameters(name), threads)
            with _compiling(self._slangpy):
                caller = session.load_module_from_source(f"{name}_{threads}", text)
                linked = session.link_program([self._module, caller], [caller.entry_point(slang.ENTRY)])
                self._pipelines[name, threads] = linked, self._device.create_compute_pipeline(linked)
        return self._pipelines[name, threads]

    def bind(self, name: str, blocks: int, threads: int, values: Sequence[bytes], max_blocks: int) -> list[Dispatch]:
        linked, pipeline = self._pipeline(name, threads)
        parameters = linked.layout.entry_points[0].parameters
        sizes = [each.type_layout.stride for each in parameters if each.name.startswith(slang.ARGUMENT)]
        if sizes != list(map(len, values)):
            raise Failure(f"{name} takes arguments of {sizes} bytes, not {list(map(len, values))}")
        dispatches = []
        for first in range(0, blocks, max_blocks):
            arguments = self._device.create_root_shader_object(linked)
            cursor = self._slangpy.ShaderCursor(arguments).find_entry_point(0)
            for index, value in enumerate(values):
                cursor[f"{slang.ARGUMENT}{index}"].set_data(np.frombuffer(bytearray(value), np.uint8))
            cursor["gpubench_first"], cursor["gpubench_all"] = first, blocks
            dispatches.append(Dispatch(pipeline, arguments, self._slangpy.uint3(min(blocks - first, max_blocks), 1, 1)))
        return dispatches


class Server:
    """One in-order queue. Vulkan orders nothing by itself, so a barrier parts each command from the one before."""

    def __init__(self, window: NDArray[np.uint8]) -> None:
        self._window = window
        self._staging: Any = None
        self.objects: dict[int, Any] = {}
        self._dropped: list[object] = []  # slangpy cannot know which buffers an address keeps busy
        self._encoder: Any = None
        self._unordered = False

    def open(self, uuid: bytes, max_blocks: int) -> None:
        sys.modules["torch"] = None  # type: ignore[assignment]  # else slangpy spends seconds on importing it
        import slangpy

        slangpy.Logger.get().remove_all_outputs()  # its errors are also raised, and C draws a warning on most lines
        self.slangpy, self.max_blocks = slangpy, max_blocks
        self.options = {"optimization": slangpy.SlangOptimizationLevel.high, "warnings_as_errors": [_DEPRECATED]}
        self.device = slangpy.Device(
            slangpy.DeviceType.vulkan,
            adapter_luid=list(uuid),  # which is what it calls the UUID, on Linux
            enable_hot_reload=False,
            enable_rhi_validation=False,
            enable_cuda_launch_from_gfx=False,
        )
        self._stamps = self.device.create_query_pool(slangpy.QueryType.timestamp, 2)
        self._pipeline_barrier = _PipelineBarrier(("vkCmdPipelineBarrier", ctypes.CDLL(LOADER)))
        self._filler = Program(slangpy, self.device, assemble(_FILL, prelude=slang.PRELUDE), self.options)
        # A driver that lists a card may still be unable to run anything.
        self.alloc(-1, 16)
        self.fill(-1, 0, 16, 0)
        self.sync()

    def _next(self, *, waits: bool = True, writes: bool = True) -> Any:
        """The encoder, ready for one more command."""
        self._encoder = self._encoder or self.device.create_command_encoder()
        if waits and self._unordered:
            self.barrier(self._encoder)
        self._unordered = writes or (self._unordered and not waits)
        return self._encoder

    def barrier(self, encoder: Any) -> None:
        encoder.execute_callback(self._record_barrier)

    def _record_barrier(self, commands: Any) -> None:
        self._pipeline_barrier(commands.value, _STAGES, _STAGES, 0, 1, _BARRIER, 0, None, 0, None)

    def submit(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            self.device.submit_command_buffer(encoder.finish())

    def sync(self) -> None:
        self.submit()
        self.device.wait_for_idle()
        self._dropped.clear()

    def drop(self, key: int) -> None:
        self._dropped.append(self.objects.pop(key, None))

    def alloc(self, key: int, nbytes: int) -> int | None:
        """Its address, or None if the memory is full."""
        self.sync()
        kind, usage = self.slangpy.MemoryType.device_local, self.slangpy.BufferUsage.unordered_access
        try:
            self.objects[key] = self.device.create_buffer(nbytes, memory_type=kind, usage=usage)
        except RuntimeError:
            return None
        return int(self.objects[key].device_address)

    def copy(self, to: int, to_start: int, source: int, start: int, nbytes: int) -> None:
        if nbytes:
            self._next().copy_buffer(self.objects[to], to_start, self.objects[source], start, nbytes)

    def fill(self, key: int, start: int, nbytes: int, byte: int) -> None:
        """slangpy's own gives only zeros."""
        vectors, rest = divmod(nbytes, 16)
        if vectors:
            address, blocks = self.objects[key].device_address + start, -(-vectors // FILL_THREADS)
            values = [struct.pack("Q", address), struct.pack("Q", vectors), bytes([byte] * 4)]
            self._dispatch(self._filler.bind("fill", blocks, FILL_THREADS, values, self.max_blocks))
        if rest:
            self._next().upload_buffer_data(self.objects[key], start + 16 * vectors, np.full(rest, byte, np.uint8))

    def write(self, key: int, start: int, nbytes: int) -> None:
        self._next().upload_buffer_data(self.objects[key], start, self._window[:nbytes])
        self.sync()

    def read(self, key: int, start: int, nbytes: int) -> None:
        if self._staging is None or self._staging.size != nbytes:  # slangpy reads only a whole buffer
            kind, usage = self.slangpy.MemoryType.read_back, self.slangpy.BufferUsage.copy_destination
            self._staging = self.device.create_buffer(nbytes, memory_type=kind, usage=usage)
        self._next().copy_buffer(self._staging, 0, self.objects[key], start, nbytes)
        self.sync()
        self._window[:nbytes] = self._staging.to_numpy()

    def load(self, key: int, text: str) -> None:
        self.objects[key] = Program(self.slangpy, self.device, text, self.options)

    def kernel(self, program: int, name: str) -> None:
        self.objects[program].parameters(name)

    def bind(self, key: int, program: int, name: str, blocks: int, threads: int, values: Sequence[bytes]) -> None:
        self.objects[key] = self.objects[program].bind(name, blocks, threads, values, self.max_blocks)

    def launch(self, key: int) -> None:
        self._dispatch(self.objects[key])

    def _dispatch(self, dispatches: Sequence[Dispatch]) -> None:
        compute = self._next().begin_compute_pass()
        for each in dispatches:
            compute.bind_pipeline(each.pipeline, each.arguments)
            compute.dispatch_compute(each.groups)
        compute.end()

    def start_clock(self) -> None:
        self._next(writes=False).write_timestamp(self._stamps, 0)

    def stop_clock(self) -> float:
        self._next(waits=False, writes=False).write_timestamp(self._stamps, 1)  # it waits for earlier work by itself
        self.sync()
        start, stop = self._stamps.get_results(0, 2)
        return float(stop - start) / float(self.device.info.timestamp_frequency)


def serve(descriptor: int, window: int) -> None:
    """Until the other end closes. A call's fault is kept for the next answer."""
    pipe, server = Connection(descriptor), Server(np.frombuffer(mmap.mmap(window, 0), np.uint8))
    fault: Exception | None = None
    while True:
        calls, wait = pipe.recv()
        answer = None
        for name, *arguments in calls if wait else [*calls, ("submit",)]:
            try:
                result = getattr(server, name)(*arguments)
                answer = answer if name == "drop" else result
            except GpubenchError as error:
                fault = fault or error
            except Exception as error:  # slangpy adds the place in its own source
                fault = fault or DeviceError(str(error).partition("\n")[0] or repr(error))
        if wait:
            pipe.send((answer, fault))
            fault = None
