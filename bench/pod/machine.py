"""The pod's own programs, and the GPU's software, which an SSH command's environment says nothing about."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

INSTALL_TIMEOUT_S = 1800


def toolkit() -> Path | None:
    """The CUDA toolkit that has NVRTC, if there is one."""
    nvcc = shutil.which("nvcc")
    named = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), nvcc and str(Path(nvcc).resolve().parents[1])]
    usual = ["/usr/local/cuda", "/opt/cuda", *sorted(map(str, Path("/usr/local").glob("cuda-*")), reverse=True)]
    return next((Path(each) for each in [*named, *usual] if each and toolkit_major(Path(each))), None)


def toolkit_major(folder: Path) -> int | None:
    names = [path.name for pattern in ("lib*", "lib/*-linux-gnu") for path in folder.glob(f"{pattern}/libnvrtc.so.*")]
    return max((int(found[1]) for name in names if (found := re.match(r"libnvrtc\.so\.(\d+)", name))), default=None)


def driver() -> tuple[int, int]:
    """The newest CUDA that the NVIDIA driver runs, such as (12, 8). (0, 0) without such a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0, 0
    return version.value // 1000, version.value % 1000 // 10


def has_rocm() -> bool:
    return Path("/dev/kfd").exists()


def has_opencl_driver() -> bool:
    return sys.platform == "darwin" or any(Path("/etc/OpenCL/vendors").glob("*.icd"))


def environment() -> dict[str, str]:
    """Ours, with the GPU's programs and libraries on the paths after whatever was there."""
    env = dict(os.environ)
    cuda = toolkit()
    homes = [Path("/usr/local/nvidia"), *([cuda] if cuda else []), Path("/opt/rocm")]
    for variable, leaves in (("PATH", ("bin",)), ("LD_LIBRARY_PATH", ("lib64", "lib"))):
        found = [
            str(home / leaf) for home in homes for leaf in leaves if (home / leaf).is_dir() and home != Path("/usr")
        ]
        folders = dict.fromkeys(filter(None, [*env.get(variable, "").split(os.pathsep), *found]))
        if folders:
            env[variable] = os.pathsep.join(folders)
    if cuda:
        env.setdefault("CUDA_HOME", str(cuda))
    return env


def failure(command: list[str], env: dict[str, str] | None = None, folder: Path | None = None) -> str | None:
    """Runs an installer. Returns the end of its output if it failed."""
    try:
        done = subprocess.run(
            command, env=env, cwd=folder, capture_output=True, text=True, errors="replace", timeout=INSTALL_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"It took longer than {INSTALL_TIMEOUT_S} s."
    if done.returncode == 0:
        return None
    lines = [line[:500] for line in (done.stdout + done.stderr).splitlines() if line.strip()]
    return (
        "\n".join(lines if len(lines) <= 24 else [*lines[:4], "...", *lines[-20:]]) or f"Exit status {done.returncode}."
    )
