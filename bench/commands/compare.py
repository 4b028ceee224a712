"""`fab compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, project_folder, task, warn_left_out

if TYPE_CHECKING:
    pass


@task(
    help={
        "a": "The baseline: a run's folder, a stack, a card, a label, or the start of a bundle's checksum or commit.",
        "b": "What to hold against it, named in the same way.",
        "fail_if_slower": "Such as 3%. Exit 3 if B is slower than that, and 4 if that is undecided.",
    }
)
def compare(c: Context, a: str, b: str, fail_if_slower: str = "") -> ExitCode:
    """Say whether B is faster than A: fab compare A B."""
    from gpubench.bench.commands.compare_view import conclude, sides
    from gpubench.bench.results.compare import compare, parse_percent

    limit = parse_percent(fail_if_slower) if fail_if_slower else None
    damaged: list[str] = []
    left, right = sides(a, b, project_folder() / "results", damaged)
    warn_left_out(damaged)
    names = [", ".join(result.name for result in side) for side in (left, right)]
    comparison = compare([result.run for result in left], [result.run for result in right])
    return conclude(comparison, names[0], names[1], limit)
