"""What Vulkan needs on a pod. It is a large download, so a pod without the host's driver gets none of it."""

import json
import os
from ctypes.util import find_library
from pathlib import Path

from gpubench.bench.pod import apt
from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.text import Say

WHEEL = "slangpy"
NVIDIA_DRIVER = "libGLX_nvidia.so.0"
# The loader, then what slangpy and NVIDIA's driver link to, though nothing is drawn. Each with its package.
SYSTEM_LIBRARIES = {
    "vulkan": "libvulkan1",
    "atomic": "libatomic1",
    "X11": "libx11-6",
    "Xext": "libxext6",
    "EGL": "libegl1",
}
_CHOSEN_BY_USER = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")


def has_driver(env: dict[str, str]) -> bool:
    """For a card. Mesa's drivers are the image's own, and need the card's render node."""
    manifests = [path for top in ("/etc", "/usr/share") for path in Path(top, "vulkan/icd.d").glob("*.json")]
    amd = any(path.name.startswith(("radeon", "amd")) for path in manifests) and any(Path("/dev/dri").glob("renderD*"))
    return amd or _has_nvidia_driver(env)


def _has_nvidia_driver(env: dict[str, str]) -> bool:
    """A container gets it only with the capability `graphics`."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return any(Path(folder, NVIDIA_DRIVER).exists() for folder in folders) or bool(find_library("GLX_nvidia"))


def install_libraries(say: Say) -> None:
    try:
        apt.install([package for library, package in SYSTEM_LIBRARIES.items() if not find_library(library)], say)
    except GpubenchError as error:
        say(f"Vulkan lacks a library, so its rows may be skipped. {error}")


def environment(folder: Path, env: dict[str, str]) -> dict[str, str]:
    """Some container runtimes inject NVIDIA's driver without the two files that announce it, so we bring our own."""
    if any(name in env for name in _CHOSEN_BY_USER) or not _has_nvidia_driver(env):
        return {}
    folder.mkdir(exist_ok=True)
    drivers = {
        "VK_ICD_FILENAMES": (folder / "icd.json", {"library_path": NVIDIA_DRIVER, "api_version": "1.3.0"}),
        "__EGL_VENDOR_LIBRARY_FILENAMES": (folder / "egl.json", {"library_path": "libEGL_nvidia.so.0"}),
    }
    for path, driver in drivers.values():
        write_whole(path, json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    return {name: str(path) for name, (path, _) in drivers.items()}
