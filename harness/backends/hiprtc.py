"""AMD's compiler. It needs no card, and runs in a child process: some targets and sources crash it."""

import struct
from collections.abc import Sequence
from typing import Any

from gpubench.harness.backends import apart
from gpubench.harness.faults import CompileError

_NOTE = struct.pack("<I", 32) + b"AMDGPU\0\0"  # the type and owner of the ELF note that describes the kernels


def compile_text(text: str, flags: Sequence[str]) -> bytes:
    try:
        return bytes(apart.call(__name__, "_compile_here", text, flags))
    except (apart.Crashed, RuntimeError) as error:  # the latter is the bindings' word for a missing library
        raise CompileError(f"hiprtc ({' '.join(flags)}) failed: {error}") from error


def kernels(binary: bytes) -> dict[str, dict[str, Any]]:
    """What a code object says of each kernel: its arguments, shared memory, registers and wave width."""
    from msgspec import msgpack

    at = binary.index(_NOTE)
    (size,) = struct.unpack_from("<I", binary, at - 4)
    return {each[".name"]: each for each in msgpack.decode(binary[at + len(_NOTE) :][:size])["amdhsa.kernels"]}


def _compile_here(text: str, flags: Sequence[str]) -> bytearray:
    from rocm.bindings import hiprtc

    def output(get_size: Any, get: Any) -> bytearray:
        if data := bytearray(get_size(program)[1]):
            get(program, data)
        return data

    _, program = hiprtc.hiprtcCreateProgram(text.encode(), b"kernel.hip", 0, [], [])
    (status,) = hiprtc.hiprtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    if status:
        log = output(hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
        message = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
        raise CompileError(f"hiprtc ({' '.join(flags)}) refused the kernel:\n{message}")
    return output(hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)
