"""The pod's Python environment: what its own Python lacks is installed once, into a folder of ours."""

import importlib.metadata
import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

from gpubench.bench.pod import machine
from gpubench.errors import GpubenchError

LIBRARIES = ["numpy", "msgspec", "tomli", "blake3", "psutil"]
NVRTC_WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc==13.*"}
PINNED = [*LIBRARIES, "pyopencl", "nvidia-ml-py", "pocl-binary-distribution"]
CONSTRAINTS = Path(__file__).resolve().parents[2] / "constraints.txt"
INSTALL_TIMEOUT_S = 900

Say = Callable[[str], None]


def overlay(folder: Path) -> Path:
    """A virtual environment that sees every package of this Python, and installs into itself. Returns its python."""
    nested = sys.prefix != sys.base_prefix
    venv.create(folder, system_site_packages=not nested, symlinks=True)
    if nested:
        # PREFIXES is where NVIDIA's loaders look for their wheels.
        lines = [f"import site; site.addsitedir({each!a})" for each in site.getsitepackages([sys.prefix])]
        lines.append(f"import site; site.PREFIXES.append({sys.prefix!a})")
        (_site_packages(folder) / "overlay.pth").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / "bin" / "python"


def requirements(packs: dict[str, list[str]]) -> tuple[list[str], list[str]]:
    """What the run cannot do without, and what only some of its rows need."""
    required, optional = LIBRARIES + packs["pip"], []
    driver, _ = machine.driver()
    toolkit = machine.toolkit()
    toolkit_major = machine.toolkit_major(toolkit) if toolkit else None
    major = _cuda_major(driver, toolkit_major)
    if driver >= min(NVRTC_WHEELS):
        required += [] if _version("cuda-bindings") else [f"cuda-bindings=={major}.*"]
        required += [] if toolkit_major == major or major not in NVRTC_WHEELS else [NVRTC_WHEELS[major]]
        optional += ["nvidia-ml-py", "pyopencl", *packs["pip_cuda"]]
    else:
        required.append("pyopencl")
        optional += packs["pip_rocm"] if machine.has_rocm() else []
        # This CPU driver works only from inside pyopencl's own folder.
        if not (machine.has_opencl_driver() or _version("pyopencl")):
            optional.append("pocl-binary-distribution")

    def missing(names: list[str]) -> list[str]:
        named = dict.fromkeys(name.replace("{cuda}", str(major)) for name in names)
        return [name for name in named if not (re.fullmatch(r"[\w.-]+", name) and _version(name))]

    return missing(required), missing(optional)


def pins(names: list[str], own_packages: bool) -> list[str]:
    """The tested versions of those of our libraries that are about to be installed."""
    ours = tuple(f"{name}==" for name in PINNED if name in names)
    lines = [line for line in CONSTRAINTS.read_text(encoding="utf-8").splitlines() if line.startswith(ours)]
    major, minor = machine.driver()
    # A driver refuses the PTX of a newer NVRTC. A pack's own packages, such as torch, choose their NVRTC themselves.
    if major in NVRTC_WHEELS and NVRTC_WHEELS[major] in names and not own_packages:
        lines.append(f"{NVRTC_WHEELS[major].partition('==')[0]}<{major}.{minor + 1}")
    return lines


def prepare_python(folder: Path, packs: dict[str, list[str]], say: Say) -> Path:
    """Returns the Python to run the harness with."""
    python, settled = folder / "bin" / "python", folder / "settled.json"
    if not settled.exists():
        overlay(folder)
        _remember(settled, [])
    required, optional = requirements(packs)
    known = json.loads(settled.read_text(encoding="utf-8"))
    if new := [name for name in required + optional if name not in known]:
        say(f"Installing {', '.join(new)}.")
        _remember(settled, [])  # a new version may displace what an earlier run asked for
        (folder / "pins.txt").write_text("\n".join(pins(required + optional, bool(packs["pip"]))), encoding="utf-8")
        _install(python, required, optional, say)
        _remember(settled, required + optional)
    return python if any(_site_packages(folder).glob("*.dist-info")) else Path(sys.executable)


def prepare_system(names: list[str], say: Say) -> None:
    if names and not shutil.which("dpkg-query"):
        say(f"This machine has no apt, so {', '.join(names)} must be there already.")
        return
    missing = [name for name in names if not _has_deb(name)]
    if not missing:
        return
    if os.geteuid() != 0:
        raise GpubenchError(f"Only root can install what the pack needs: sudo apt-get install {' '.join(missing)}")
    say(f"Installing {', '.join(missing)} with apt.")
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=120"]
    _failure([*apt, "update"])  # one broken source fails this, and matters only if the next step does too
    if failure := _failure([*apt, "install", "--no-install-recommends", "--no-remove", "--", *missing]):
        raise GpubenchError(f"apt could not install {', '.join(missing)}:\n{failure}")


def _install(python: Path, required: list[str], optional: list[str], say: Say) -> None:
    has_pip = _version("pip") or (python.parent / "pip3").exists()
    if not has_pip and (failure := _failure([str(python), "-m", "ensurepip"])):
        raise GpubenchError(f"{sys.executable} has no pip. Install python3-pip on the pod.\n{failure}")
    pip = [str(python), "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    pip += ["--no-compile", "--no-warn-script-location", "--prefer-binary", "--retries", "2"]
    install = [*pip, "--constraint", str(python.parents[1] / "pins.txt"), "--"]
    if not _failure(install + required + optional):
        return
    if required and (not optional or _failure(install + required)):
        install = [*pip, "--"]  # for the optional ones too, or a pin would displace what the pack asked for
        if failure := _failure(install + required):
            raise GpubenchError(f"pip could not install {', '.join(required)}:\n{failure}")
        say("The tested versions of our libraries do not fit this Python or the pack's packages, so pip chose others.")
    for name in optional:
        if failure := _failure([*install, name]):
            say(f"Could not install {name}, so the rows that need it are skipped: {failure.splitlines()[-1]}")


def _cuda_major(driver: int, toolkit: int | None) -> int:
    if bindings := _version("cuda-bindings"):
        return int(bindings.split(".")[0])
    usable = [major for major in NVRTC_WHEELS if major <= driver] or [min(NVRTC_WHEELS)]
    return toolkit if toolkit and toolkit in usable else max(usable)


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _has_deb(name: str) -> bool:
    package, _, version = name.partition("=")
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Version}", "--", package]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.startswith(f"installed {version}")


def _failure(command: list[str]) -> str | None:
    """The end of the command's output if it failed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=INSTALL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"It took longer than {INSTALL_TIMEOUT_S} s."
    if done.returncode == 0:
        return None
    return "\n".join((done.stdout + done.stderr).strip().splitlines()[-12:]) or f"Exit status {done.returncode}."


def _remember(path: Path, names: list[str]) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(names), encoding="utf-8")
    draft.replace(path)


def _site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))
