"""Every task, under one namespace. Each imports what it needs when it runs, so that listing them is quick."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from invoke.collection import Collection
from invoke.context import Context
from invoke.tasks import Task

from gpubench.bench.commands import compare, money, packs, parser, prices, reports
from gpubench.bench.commands.task import ExitCode, chosen_stack, say, task
from gpubench.errors import GpubenchError

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request


def _count(flag: str, text: str, most: int) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 9 and 1 <= int(text) <= most):
        raise GpubenchError(f"--{flag} takes a whole number from 1 to {most}, not {text!r}.")
    return int(text)


@task(help={"out": "The file to write (default: build/gpubench.tar.gz)."})
def bundle(c: Context, request: Request, out: str = "") -> None:
    """Make the tarball that a pod would get. The same sources give the same checksum."""
    from gpubench.bench.bundle import workload
    from gpubench.infra.config.settings import project_root

    project = project_root()
    path = Path(out).expanduser() if out else project / "build" / "gpubench.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with workload.prepared(request, project, keep_as=path) as made:
        for notice in made.notices():
            say(notice)
        say(f"{made.bundle.sha256}  {path}")
        say(f"{made.bundle.file_count} files, {path.stat().st_size / 1024:,.0f} KiB. Unpacked, it runs with:")
        say(f"  {shlex.join(['python', '-m', 'harness', 'run', *made.bundle.argv, '--out=DIR'])}")


@task(
    help={
        "stack": "The stack whose pod measures (default: the only one that is up).",
        "replace": "Stop a different run that has the card, rather than wait for it.",
    }
)
def collect(c: Context, request: Request, stack: str = "", replace: bool = False) -> ExitCode:
    """Upload, gate, measure and copy home, on a pod that is up. Run it again to re-attach."""
    from gpubench.bench.bundle import workload
    from gpubench.bench.results import folder as results
    from gpubench.bench.run import collect
    from gpubench.infra.config import settings
    from gpubench.infra.remote import ssh
    from gpubench.infra.rental import rentals

    project = settings.project_root()
    with workload.prepared(request, project) as work:
        rental = rentals.find(chosen_stack(stack), project)
        for notice in collect.opening_notices(rental, work):
            say(notice)
        try:
            result = collect.Collector(rental, work, say, say, replace).collect()
        except (KeyboardInterrupt, GpubenchError) as error:
            if rental.lease.current is rental.attempt:
                say(collect.parting_notice(rental, isinstance(error, KeyboardInterrupt | ssh.Unreachable)))
            raise
    for damage in results.write_results_md(project / "results"):
        say(f"Warning: left out of results.md: {damage}")
    if result.run and not result.problem:
        results.show_cells(result.run)
    folder = collect.shown_path(result.folder)
    say(f"FAILED: {result.problem}\nWhat it wrote is in {folder}" if result.problem else f"Home and verified: {folder}")
    say(collect.closing_notice(rental))
    if not result.problem:
        return ExitCode.OK
    return ExitCode.ERROR if result.rc == ExitCode.ERROR else ExitCode.FAILED


@task(
    help={
        "stacks": "The cards, separated by commas: rtx3090,rtx4090.",
        "budget": "The most to spend on all of them, in USD (default: each stack's budgetUsd).",
        "hosts": "Rent each card on this many machines.",
        "yes": "Do not ask for confirmation.",
        "keep": "Leave a pod up if its run fails.",
        "against": "Also measure the workload as it is at this git commit, on the same pod, and compare.",
        "rounds": "With --against, how often each version runs (default: 4).",
        "fail_if_slower": "With --against, such as 3%: exit 3 if slower than that, and 4 if undecided.",
    }
)
def run(
    c: Context,
    request: Request,
    stacks: str = "",
    budget: str | None = None,
    hosts: str = "1",
    yes: bool = False,
    keep: bool = False,
    against: str | None = None,
    rounds: str | None = None,
    fail_if_slower: str | None = None,
) -> ExitCode:
    """Rent, measure and destroy one card or many, under one quote and one budget."""
    from gpubench.bench.commands import run
    from gpubench.bench.results.compare import parse_percent
    from gpubench.bench.run import budget as fleet_quote
    from gpubench.infra.config import settings

    if not against and (rounds or fail_if_slower):
        raise GpubenchError("Name the commit to compare with: --against GITREF.")
    options = run.Options(
        stacks=stacks,
        hosts=_count("hosts", hosts, fleet_quote.MAX_PODS),
        budget_usd=None if budget is None else settings.number("budgetUsd", budget, flag="--budget"),
        yes=yes,
        keep=keep,
        against=against,
        rounds=_count("rounds", rounds or "4", 50),
        slower_limit=None if fail_if_slower is None else parse_percent(fail_if_slower),
    )
    return run.run(request, options)


@task(help={"folder": "Where to make it. Files that are there already are kept."})
def init(c: Context, folder: str) -> None:
    """Make a project folder, in which the pulumi, fab and gpubench commands work: gpubench init DIR."""
    from gpubench.bench.setup import project

    path = Path(folder).expanduser().resolve()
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
