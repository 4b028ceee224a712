"""A stand-in for NVIDIA's driver and AMD's runtime, beneath the vendors' real bindings and compilers.

    subprocess.run([sys.executable, ...], env=driver.environment("cuda", folder))
    python -m tests.standins.driver cuda python -m harness run ...

Buffers are host memory (of one from 64 MiB on, only the first MiB is written), and events read the host's clock.
Code is loaded, and its kernels' names and parameters are read from it. Launches are checked, and compute nothing.

STANDIN_LOG      a file that gets each call with its arguments
STANDIN_ARCH     sm_90, or gfx942:sramecc+:xnack-
STANDIN_CARDS    1
STANDIN_FAULT    such as hipInit=crash, hipInit=hang, or cuMemAlloc=2 for a status
STANDIN_VERSION  13000, CUDA's
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so"}
ROCM = Path(sys.prefix, "rocm")  # `make test-hip` installs AMD's compiler here


def environment(backend, folder, **settings):
    """Ours, for a process that is to see the stand-in. It is built in `folder`; `log=...` sets STANDIN_LOG."""
    library = Path(folder, "lib", LIBRARIES[backend])
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-fPIC", f"-D{backend.upper()}", f"-Wl,-soname,{library.name}"]
        subprocess.run(["gcc", *flags, Path(__file__).with_suffix(".c"), "-o", library, "-ldl"], check=True)
        if backend == "hip" and ROCM.exists():
            library.with_name("libhiprtc.so").symlink_to(ROCM / "lib" / "libhiprtc.so")
    env = os.environ | {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    paths = [str(library.parent), *([str(ROCM / "lib")] if backend == "hip" else []), env.get("LD_LIBRARY_PATH")]
    env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return env | ({"ROCM_PATH": str(folder)} if backend == "hip" else {})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.call(sys.argv[2:], env=environment(sys.argv[1], scratch)))
