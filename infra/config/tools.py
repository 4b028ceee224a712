"""The programs that we run, wherever set-up put them."""

import contextlib
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.infra.config import projects

# Set by a caller of the CLI that itself waits for the boot and names what still bills. It selects no stack.
HAND_OVER_ENV = "GPUBENCH_HAND_OVER"
TABLE_S = 20.0


def find(program: str) -> str:
    """Our own environment's comes first: it need not be activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin"])
    if not (found := shutil.which(program, path=path)):
        raise GpubenchError(f"Cannot find the program `{program}`. `gpubench setup` installs it without root.")
    return found


def use_projects_programs(start: Path | None = None) -> None:
    """Set-up puts Pulumi and sshd in the project's environment, which need not be activated."""
    programs = str(projects.environment(projects.find(start)) / "bin")
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys([programs, *os.get_exec_path()]))


def account_home() -> str:
    """What Pulumi and OpenSSH take `~` for, whatever HOME says. Empty for a container's user without an account."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return ""


def rewrite_table(results: Path) -> None:
    """Have the client derive results.md again. A failure loses nothing: the next collect writes it too."""
    command = [sys.executable, "-m", "gpubench.bench.results.folder", str(results)]
    if results.is_dir():
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=TABLE_S)
