"""`compile_time.py nvcc|NVRTC|OpenCL FILE`: how long a kernel that no cache has seen takes to compile, three times."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

Build = Callable[[str], object]
ARCH = os.environ.get("CUDA_ARCH", "sm_80")


def skip(why: str) -> NoReturn:
    print(why)
    sys.exit(77)  # the row is skipped, and the run goes on


def nvcc() -> Build:
    program = shutil.which("nvcc") or skip("this machine has no nvcc")

    def build(text: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cu").write_text(text)
            subprocess.run([program, "-cubin", f"-arch={ARCH}", "kernel.cu"], cwd=folder, check=True)

    return build


def nvrtc() -> Build:
    try:
        from cuda.bindings import nvrtc as api

        api.nvrtcVersion()
    except (ImportError, RuntimeError):
        skip("this machine has no NVRTC")

    def build(text: str) -> None:
        _, program = api.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
        if status := api.nvrtcCompileProgram(program, 1, [f"-arch={ARCH}".encode()])[0]:
            sys.exit(f"NVRTC refused the kernel: {status.name}")

    return build


def opencl() -> Build:
    try:
        import pyopencl as api

        kind = api.device_type.GPU if os.environ.get("GPUBENCH_DEVICE_KIND") == "gpu" else api.device_type.CPU
        context = api.Context([next(each for platform in api.get_platforms() for each in platform.get_devices(kind))])
    except Exception:  # a missing package, driver or device each raises its own kind
        skip("no OpenCL driver sees this device")
    return lambda text: api.Program(context, text).build()


build = {"nvcc": nvcc, "NVRTC": nvrtc, "OpenCL": opencl}[sys.argv[1]]()
for attempt in range(4):
    source = f"#define SALT {random.getrandbits(32)}u\n{Path(sys.argv[2]).read_text()}"
    started = time.perf_counter()
    build(source)
    if attempt:  # the first loads the compiler
        print(f"compiled in {(time.perf_counter() - started) * 1e3:.1f} ms")
