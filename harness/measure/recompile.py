"""How long a new program takes to compile. Every compiler here caches, so no source is compiled twice."""

import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpubench.harness.backends.device import Device, Program
from gpubench.harness.backends.source import assemble
from gpubench.harness.faults import CompileError, Skip
from gpubench.harness.pack import Fresh
from gpubench.harness.record.detail import Detail
from gpubench.harness.record.schema import Measurement

SAMPLES = 3


def _in_process(device: Device, fresh: Fresh) -> tuple[Program, float]:
    started = time.perf_counter()
    program = device.compile(fresh.source, fresh.defines)
    program.wait()
    return program, time.perf_counter() - started


def _nvcc(device: Device, fresh: Fresh) -> tuple[Program, float]:
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        raise Skip("no nvcc on PATH or in /usr/local/cuda; use a devel image")
    flags = ["-cubin", f"-arch={device.info.arch}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(assemble(fresh.source, fresh.defines), encoding="utf-8")
        started = time.perf_counter()
        done = subprocess.run([nvcc, *flags, "kernel.cu"], cwd=folder, capture_output=True, errors="replace")
        seconds = time.perf_counter() - started
        if done.returncode:
            raise CompileError(f"nvcc refused the kernel:\n{done.stderr.strip() or done.stdout.strip()}")
        return device.adopt(Path(folder, "kernel.cubin").read_bytes(), " ".join(["nvcc", *flags])), seconds


class Compiler(NamedTuple):
    backend: str
    file: str
    compile: Callable[[Device, Fresh], tuple[Program, float]]


# NVRTC leads: checking any result compiles helper kernels with it, after which it is no longer cold.
COMPILERS = {
    "NVRTC": Compiler("cuda", "nvrtc.txt", _in_process),
    "nvcc": Compiler("cuda", "nvrtc.txt", _nvcc),
    "OpenCL": Compiler("opencl", "clbuild.txt", _in_process),
}


def measure(name: str, device: Device, draw: Callable[[], Fresh], log: Callable[[str], None]) -> Iterator[Measurement]:
    milliseconds = []
    for index in range(1 + SAMPLES):
        fresh = draw()
        program, seconds = COMPILERS[name].compile(device, fresh)
        fresh.check(program)
        milliseconds.append(seconds * 1e3)
        log(f"{name}: program {index + 1} of {1 + SAMPLES} compiled, run and checked")
    for case, samples in ((name, milliseconds[1:]), (f"{name} cold", milliseconds[:1])):
        yield timed_row(case, samples, detail={"compile": program.compile_line})


def timed_row(case: str, milliseconds: list[float], detail: Detail) -> Measurement:
    value = statistics.median(milliseconds)
    return Measurement(
        stage="",
        pack="",
        case=case,
        status="ok",
        value=value,
        unit="ms",
        samples=milliseconds,
        better="lower",
        detail={**detail, "on_host": True},
    )
