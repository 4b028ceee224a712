"""The tasks about what can be rented."""

from __future__ import annotations

from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, task

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request


@task(help={"stacks": "Stacks or cards, separated by commas (default: every card)."})
def cost(c: Context, request: Request, stacks: str = "") -> int:
    """Show the price, the stock, and the expected and worst cost of a run, on every cloud and tier. Rents nothing."""
    from gpubench.bench.commands import price_tables
    from gpubench.infra.config import settings

    plan = request.plan()
    plan.validate()
    minutes = plan.minutes(request.profile_for("gpu"))
    names = [name.strip() for name in stacks.split(",") if name.strip()]
    return ExitCode.OK if price_tables.show_costs(settings.project_root(), names, minutes) else ExitCode.ERROR
