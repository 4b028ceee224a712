"""`fab compare`."""

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, project_folder, task, warn_left_out
from gpubench.errors import unknown


@task(
    help={
        "a": "The baseline: a run's folder, a stack, a card, a label, a git revision, or a bundle's checksum.",
        "b": "What to hold against it, named in the same way.",
        "fail_if_slower": "Such as 3%. Exit 3 if B is slower than that, and 4 if that is undecided.",
        "format": "md or json, in place of the terminal's table.",
    }
)
def compare(c: Context, a: str, b: str, fail_if_slower: str = "", format: str = "") -> ExitCode:
    """Say whether B is faster than A: fab compare A B."""
    from gpubench.bench.commands.compare_view import FORMATS, conclude
    from gpubench.bench.results.compare import compare, parse_percent
    from gpubench.bench.results.sides import sides, title

    if format and format.lower() not in FORMATS:
        raise unknown("format", format, FORMATS)
    limit = parse_percent(fail_if_slower) if fail_if_slower else None
    damaged: list[str] = []
    left, right = sides(a, b, project_folder() / "results", damaged)
    warn_left_out(damaged)
    comparison = compare([result.run for result in left], [result.run for result in right], limit)
    return conclude(comparison, title(left), title(right), format.lower())
