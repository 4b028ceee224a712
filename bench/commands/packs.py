"""The tasks for writing a pack: new and check."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, project_folder, task
from gpubench.errors import GpubenchError
from gpubench.text import printable

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request


@task(
    help={
        "name": "The pack's name, which is also its new folder.",
        "kind": "kernel (the default) or command; or an example: cuda, triton, miner, dnetc, gpuowl, "
        "babelstream, mixbench.",
    }
)
def new(c: Context, name: str, kind: str = "kernel") -> None:
    """Write a working pack to start from: fab new NAME."""
    from gpubench.bench.setup.scaffold import write_pack

    print(printable(write_pack(Path(name).expanduser(), kind)))


@task(
    help={
        "log": "Saved output of a command pack's program: try the patterns on it, and run nothing.",
        "out": "Keep the run in this new folder.",
    }
)
def check(c: Context, request: Request, log: str = "", out: str = "") -> ExitCode:
    """Try a pack on this machine, free, and say what could not be checked here."""
    from gpubench.bench.commands.check import check_log, check_run

    if not request.pack and not request.suite:
        raise GpubenchError("Name what to check: --pack DIR, or --suite FILE.")
    if log:
        return check_log(request.plan(), Path(log).expanduser())
    return check_run(request, project_folder(), Path(out).expanduser() if out else None)
