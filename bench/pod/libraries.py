"""The harness's own libraries, as this pod's driver and toolkit need them."""

from collections.abc import Callable
from pathlib import Path

from gpubench.bench.pod import machine

LIBRARIES = ["numpy", "msgspec", "tomli", "blake3", "psutil"]
NVRTC_WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc==13.*"}
PINNED = [*LIBRARIES, "pyopencl", "nvidia-ml-py", "pocl-binary-distribution", "rocm-bindings-hip", "slangpy", "uv"]
CONSTRAINTS = Path(__file__).resolve().parents[2] / "constraints.txt"

Version = Callable[[str], str | None]  # of an installed package


def missing(version: Version) -> tuple[list[str], list[str]]:
    """What the run cannot do without, and what only some of its rows need."""
    required, optional, major = LIBRARIES.copy(), [], cuda_major(version)
    if has_cuda():
        required += [] if version("cuda-bindings") else [f"cuda-bindings=={major}.*"]
        required += [] if _toolkit_major() == major or major not in NVRTC_WHEELS else [NVRTC_WHEELS[major]]
        optional += ["nvidia-ml-py", "pyopencl"]
    else:
        required.append("pyopencl")
        optional += ["rocm-bindings-hip"] if machine.has_rocm() else []
        # This CPU driver works only from inside pyopencl's own folder.
        if not (machine.has_opencl_driver() or version("pyopencl")):
            optional.append("pocl-binary-distribution")
    return [name for name in required if not version(name)], [name for name in optional if not version(name)]


def pins(names: list[str]) -> list[str]:
    """The tested versions of those of our libraries that are about to be installed."""
    ours = tuple(f"{name}==" for name in PINNED if name in names)
    lines = [line for line in CONSTRAINTS.read_text(encoding="utf-8").splitlines() if line.startswith(ours)]
    major, minor = machine.driver()
    if major in NVRTC_WHEELS and NVRTC_WHEELS[major] in names:  # a driver refuses the PTX of a newer NVRTC
        lines.append(f"{NVRTC_WHEELS[major].partition('==')[0]}<{major}.{minor + 1}")
    return lines


def has_cuda() -> bool:
    return machine.driver()[0] >= min(NVRTC_WHEELS)


def cuda_major(version: Version) -> int:
    if bindings := version("cuda-bindings"):
        return int(bindings.split(".")[0])
    usable = [major for major in NVRTC_WHEELS if major <= machine.driver()[0]] or [min(NVRTC_WHEELS)]
    toolkit = _toolkit_major()
    return toolkit if toolkit and toolkit in usable else max(usable)


def _toolkit_major() -> int | None:
    toolkit = machine.toolkit()
    return machine.toolkit_major(toolkit) if toolkit else None
