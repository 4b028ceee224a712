"""NVIDIA's in-process compiler. It needs no card."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc

from gpubench.harness.backends.source import Defines, Source, assemble
from gpubench.harness.faults import CompileError


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise CompileError(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else results


def version() -> str:
    major, minor = _call(nvrtc.nvrtcVersion)
    return f"{major}.{minor}"


def architectures() -> list[str]:
    """Oldest first."""
    return [f"sm_{number}" for number in sorted(_call(nvrtc.nvrtcGetSupportedArchs))]


def compile_text(text: str, flags: Sequence[str]) -> bytes:
    """Machine code, or PTX where the flags name a `compute_` target."""
    program = _call(nvrtc.nvrtcCreateProgram, text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            message = log.rstrip(b"\0").decode(errors="replace").strip()
            raise CompileError(f"NVRTC {version()} ({' '.join(flags)}) refused the kernel:\n{message}")
        if any("compute_" in flag for flag in flags):
            return _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: Source, defines: Defines | None, arch: str, options: Sequence[str] = ()) -> bytes:
    return compile_text(assemble(source, defines), [f"-arch={arch}", *options])


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_call(get_size, program))
    _call(get, program, data)
    return bytes(data)
