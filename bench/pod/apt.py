"""A pack's system packages."""

import os
import shutil
import subprocess

from gpubench.bench.pod.machine import failure
from gpubench.errors import GpubenchError
from gpubench.text import Say


def install(names: list[str], say: Say) -> None:
    if names and not shutil.which("dpkg-query"):
        say(f"This machine has no apt, so {', '.join(names)} must be there already.")
        return
    missing = [name for name in names if not _has(name)]
    if not missing:
        return
    if os.geteuid() != 0:
        raise GpubenchError(f"Only root can install what the pack needs: sudo apt-get install {' '.join(missing)}")
    say(f"Installing {', '.join(missing)} with apt.")
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=120"]
    failure([*apt, "update"])  # one broken source fails this, and matters only if the next step does too
    if why := failure([*apt, "install", "--no-install-recommends", "--no-remove", "--", *missing]):
        raise GpubenchError(f"apt could not install {', '.join(missing)}:\n{why}")


def _has(name: str) -> bool:
    package, _, version = name.partition("=")
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Version}", "--", package]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.startswith(f"installed {version}")
