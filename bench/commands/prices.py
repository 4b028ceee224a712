"""The tasks about what can be rented."""

from __future__ import annotations

from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, say, task

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request


@task(help={"add": "Write a stack file for this card, such as l40s or h100:8, so that `pulumi up` can rent it."})
def cards(c: Context, add: str = "") -> None:
    """List the cards that can be rented, with their memory, price and stock."""
    from gpubench.bench.commands import price_tables
    from gpubench.infra.config import projects

    if add:
        _add_stack(add)
    else:
        price_tables.show_cards(projects.find())


def _add_stack(spelling: str) -> None:
    import json

    from gpubench.errors import GpubenchError
    from gpubench.infra.config import projects, settings, tools
    from gpubench.infra.pulumi import process

    project = projects.find()
    if projects.is_hidden(project):
        raise GpubenchError("Stack files belong to a project: gpubench init DIR. `gpubench run` needs none.")
    tools.use_projects_programs(project)
    present = {each["name"] for each in json.loads(process.run(project, "stack", "ls", "--json"))}
    stack = settings.add_stack(project, spelling)
    if stack not in present:
        process.run(project, "stack", "init", "--no-select", stack)
    say(f"Wrote {settings.stack_file(project, stack).relative_to(project)}. Rent it with: pulumi up -s {stack}")


@task(help={"stacks": "Stacks or cards, separated by commas (default: the project's stacks and its own cards)."})
def cost(c: Context, request: Request, stacks: str = "") -> int:
    """Show the price, the stock, and the expected and worst cost of a run, on every cloud and tier. Rents nothing."""
    from gpubench.bench.commands import price_tables
    from gpubench.infra.config import settings

    plan = request.plan()
    plan.validate()
    minutes = plan.minutes(request.profile_for("gpu"))
    names = [name.strip() for name in stacks.split(",") if name.strip()]
    return ExitCode.OK if price_tables.show_costs(settings.project_root(), names, minutes) else ExitCode.ERROR
