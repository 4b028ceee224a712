"""Printing a comparison, and its exit code for CI."""

import json
import sys

from rich.console import Console

from gpubench.bench.commands.task import ExitCode
from gpubench.bench.results.grid import GridLine, Styled, show_grid
from gpubench.bench.results.table import clipped, literal
from gpubench.bench.results.verdict import TITLES, Comparison, Outcome, cells, to_dict, to_markdown

FORMATS = ("md", "json")
EXIT_CODES: dict[Outcome, ExitCode] = {
    "ok": ExitCode.OK,
    "failed": ExitCode.FAILED,
    "unmatched": ExitCode.ERROR,
    "slower": ExitCode.SLOWER,
    "undecided": ExitCode.UNDECIDED,
    "wrong answer": ExitCode.WRONG_ANSWER,
}

_STYLES = {"faster": "green", "slower": "red", "undecided": "yellow", "wrong answer": "bold red", "failed": "bold red"}


def conclude(comparison: Comparison, name_a: str, name_b: str, format: str = "") -> ExitCode:
    """Print the comparison, and return the exit code that its summary explains."""
    if format == "json":
        print(json.dumps(to_dict(comparison, name_a, name_b)))
    elif format == "md":
        # UTF-8 like a file, whatever the locale.
        sys.stdout.buffer.write(to_markdown(comparison, name_a, name_b).encode(errors="replace"))
    else:
        show(comparison, name_a, name_b, Console())
    return EXIT_CODES[comparison.outcome]


def show(comparison: Comparison, name_a: str, name_b: str, console: Console) -> None:
    console.print(literal(f"A: {clipped(name_a)}\nB: {clipped(name_b)}", "bold"), soft_wrap=True)
    lines = []
    for pair in comparison.pairs:
        name, *figures, verdict = cells(pair)
        style = "dim" if pair.on_host or not pair.judged else ""
        lines.append(
            GridLine([Styled(name, style), *map(Styled, figures), Styled(verdict, _STYLES.get(pair.verdict, ""))])
        )
    show_grid(console, TITLES, lines, range(1, len(TITLES) - 1))
    for note in comparison.notes():
        console.print(literal(clipped(f"⚠ {note}"), "yellow"), soft_wrap=True)
    for warning in comparison.warnings:
        console.print(literal(f"warning: {clipped(warning)}", "yellow"), soft_wrap=True)
    style = "bold" if comparison.outcome == "ok" else "bold red"
    console.print(literal(clipped(comparison.summary), style), soft_wrap=True)
