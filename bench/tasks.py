"""Every task, under one namespace. Each imports what it needs when it runs, so that listing them is quick."""

from __future__ import annotations

import hashlib
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from invoke.collection import Collection
from invoke.context import Context
from invoke.tasks import Task

from gpubench.bench.commands import compare, money, packs, parser, prices, reports
from gpubench.bench.commands.task import ExitCode, chosen_stack, project_folder, say, task
from gpubench.errors import GpubenchError

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request


VERBOSE_HELP = "Print every line of the pod's log."


@task(help={"out": "The file to write (default: build/gpubench.tar.gz)."})
def bundle(c: Context, request: Request, out: str = "") -> None:
    """Make the tarball that a pod would get. The same sources give the same checksum."""
    from gpubench.bench.bundle import workload
    from gpubench.infra.config.settings import project_root

    project = project_root()
    path = Path(out).expanduser() if out else project_folder() / "build" / "gpubench.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with workload.prepared(request, project, snapshot=False, keep_as=path) as made:
        for notice in made.notices():
            say(notice)
        say(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path}")
        say(f"Records name it {made.bundle.sha256[:12]}.")
        say(f"{made.bundle.file_count} files, {path.stat().st_size / 1024:,.0f} KiB. Unpacked, it runs with:")
        say(f"  {shlex.join(['python', '-m', 'harness', 'run', '--out=DIR', *made.bundle.argv])}")


@task(
    help={
        "stack": "The stack whose pod measures (default: the only one that is up).",
        "replace": "Stop a different run that has the card, rather than wait for it.",
        "verbose": VERBOSE_HELP,
    }
)
def collect(c: Context, request: Request, stack: str = "", replace: bool = False, verbose: bool = False) -> ExitCode:
    """Upload, run and download on a pod that is up: a suite, a pack, or `-- COMMAND`. Type it again to re-attach."""
    from gpubench.bench.bundle import credentials
    from gpubench.infra.rental import rentals

    rental = None
    with suppress(GpubenchError):  # a mistake in the workload is told first, before anyone rents a pod for it
        rental = rentals.find(chosen_stack(stack))
        rental.connect_ahead()  # it takes as long as importing the rest and reading the files
        if request.pack or request.command:
            credentials.load_ahead()

    from gpubench.bench.commands import collect

    return collect.collect(request, stack, rental, replace, verbose)


@task(
    help={
        "stacks": "The cards, separated by commas: rtx4090,b200,h100:8. `fab cards` lists them.",
        "budget": "The most to spend on all of them, in USD (default: each stack's budgetUsd).",
        "minutes": "How long the job may take. The pods' deadline follows it; the budget does not.",
        "disk": "The pods' disk, in GB.",
        "image": "The pods' container image.",
        "hosts": "Rent each card on this many machines.",
        "yes": "Do not ask for confirmation.",
        "keep": "Leave a pod up if its run fails.",
        "against": "Also measure the workload as it is at this git commit, on the same pod, and compare.",
        "rounds": "With --against, how often each version runs (default: 4; with a limit, until decided).",
        "fail_if_slower": "With --against, such as 3%: exit 3 if slower than that, and 4 if undecided.",
        "format": "md or json: print only that on standard output, and the rest on standard error.",
        "verbose": VERBOSE_HELP,
    }
)
def run(
    c: Context,
    request: Request,
    stacks: str = "",
    budget: str | None = None,
    minutes: str | None = None,
    disk: str | None = None,
    image: str | None = None,
    hosts: str = "1",
    yes: bool = False,
    keep: bool = False,
    against: str | None = None,
    rounds: str | None = None,
    fail_if_slower: str | None = None,
    format: str = "",
    verbose: bool = False,
) -> ExitCode:
    """Rent one card or many under one budget, run a suite, a pack or `-- COMMAND` on each, and end the rentals."""
    from gpubench.bench.commands import run
    from gpubench.bench.run.options import checked

    options = checked(
        stacks,
        hosts=hosts,
        budget=budget,
        minutes=minutes,
        disk=disk,
        image=image,
        keep=keep,
        against=against,
        rounds=rounds,
        fail_if_slower=fail_if_slower,
    )
    return run.run(request, options, yes, verbose, format.strip().lower())


@task(help={"folder": "Where to make it. Files that are there already are kept."})
def init(c: Context, folder: str) -> None:
    """Make a project folder, in which the pulumi, fab and gpubench commands work: gpubench init DIR."""
    from gpubench.bench.setup import project
    from gpubench.infra.config import projects
    from gpubench.infra.rental import rentals

    path = Path(folder).expanduser().resolve()
    hidden = projects.find(path)
    if projects.is_hidden(hidden) and projects.user_folder(hidden) == path and (up := rentals.live(hidden)):
        raise GpubenchError(f"{', '.join(up)} is up for {path}, and would not be the new project's. First: fab down")
    project.init(path, say)
    venv = project.set_up(path, say).name
    say(
        f"Ready. Try it, free:\n  cd {shlex.quote(folder)}\n  source {venv}/bin/activate\n  gpubench run --stacks local"
    )


@task
def setup(c: Context) -> None:
    """Install Pulumi, an SSH server and OpenCL where they are missing, and create the stacks."""
    from gpubench.bench.setup import project
    from gpubench.infra.config.settings import project_root

    project.set_up(project_root(), say)


_imported = [
    each
    for module in (compare, money, packs, prices, reports)
    for each in vars(module).values()
    if isinstance(each, Task)
]
namespace = Collection(bundle, collect, run, init, setup, *_imported)

# `fab` loads the fabfile before it parses the tasks, and offers no hook for that.
if fab := sys.modules.get("fabric.main"):
    fab.Fab.parse_tasks = parser.parse_tasks
