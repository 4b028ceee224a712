"""`fab compare`: choosing the runs of each side, showing the verdicts, and the exit code for CI."""

import re
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from gpubench.bench.compare import Comparison, Pair
from gpubench.bench.figures import card_name, digits, standing
from gpubench.bench.results import Result, read
from gpubench.bench.table import literal, one_line
from gpubench.bench.task import ExitCode
from gpubench.errors import GpubenchError
from gpubench.harness.record import Run
from gpubench.harness.request import plain

MAX_RUNS = 20  # of one suite on one side

_STYLES = {"faster": "green", "slower": "red", "undecided": "yellow", "wrong answer": "bold red", "failed": "bold red"}


def choose(name: str, results: Path, damaged: list[str]) -> list[Result]:
    """A path, or else a stack, card, label, bundle or commit. Of each suite: the newest run, and its repeats."""
    path = next((each for each in (Path(name).expanduser(), results / name) if name and each.exists()), None)
    suites: dict[str, list[Result]] = {}
    for result in read([path or results], damaged):
        if path or _is_called(result, name):
            result.run.telemetry.clear()
            suites.setdefault(result.run.suite, []).append(result)
    if not suites:
        why = damaged[0] if path and damaged else f"It is no run, stack, card, label, bundle or commit in {results}."
        raise GpubenchError(f"No readable run for {name!r}. {why}")
    chosen = []
    for found in suites.values():
        newest, *older = sorted(found, key=lambda result: (result.run.started, result.path), reverse=True)
        repeats = [each for each in older if _work(each.run) == _work(newest.run) and standing(each.run) == "complete"]
        chosen += [newest, *repeats][:MAX_RUNS]
    return chosen


def _is_called(result: Result, name: str) -> bool:
    run = result.run
    hashes = [str(run.bundle.get(key) or "") for key in ("sha256", "commit")]
    if re.fullmatch("[0-9a-fA-F]{6,}", name) and any(each.startswith(name.lower()) for each in hashes):
        return True
    return plain(name) in map(plain, filter(None, (result.stack, result.path.parent.name, card_name(run), run.label)))


def _work(run: Run) -> tuple[object, ...]:
    return run.bundle.get("sha256"), run.arguments, run.label, run.device.get("uuid"), card_name(run), run.host


def decide(comparison: Comparison, limit: float | None) -> tuple[ExitCode, str]:
    """With a limit, success needs proof: every figure's whole interval at or above it."""
    pairs = comparison.pairs
    if wrong := [pair for pair in pairs if pair.verdict == "wrong answer"]:
        return ExitCode.WRONG_ANSWER, f"Wrong or differing answers: {_names(wrong)}."
    if failed := [pair for pair in pairs if pair.verdict == "failed"]:
        return ExitCode.FAILED, f"Failed: {_names(failed)}."
    if all(pair.ratio is None for pair in pairs):
        return ExitCode.ERROR if limit is None else ExitCode.UNDECIDED, "A and B have no figure in common."
    judged = [pair for pair in pairs if pair.judged and pair.verdict != "unmatched"]
    if limit is None:
        verdicts = [pair.verdict for pair in judged or pairs]
        counts = ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts))
        return ExitCode.OK, f"B against A: {counts}."
    percent = f"{100 * limit:g}%"
    if slower := [pair for pair in judged if pair.interval and pair.interval[1] < 1 - limit]:
        return ExitCode.SLOWER, f"B is more than {percent} slower: {_names(slower)}."
    if unsure := [pair for pair in judged if not pair.interval or pair.interval[0] < 1 - limit]:
        return ExitCode.UNDECIDED, f"Undecided whether B is more than {percent} slower: {_names(unsure)}."
    if not comparison.complete or not judged:
        return ExitCode.UNDECIDED, "Undecided: a run is not complete, or has no figure of its own to judge."
    return ExitCode.OK, f"Nothing in B is more than {percent} slower."


def _names(pairs: list[Pair]) -> str:
    more = f" and {len(pairs) - 3} more" if len(pairs) > 3 else ""
    return "; ".join(pair.name for pair in pairs[:3]) + more


def conclude(comparison: Comparison, name_a: str, name_b: str, limit: float | None) -> ExitCode:
    """Print the comparison, and return the exit code that its last line explains."""
    console = Console()
    console.print(literal(f"A: {one_line(name_a)}\nB: {one_line(name_b)}", "bold"), soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Benchmark", overflow="fold")
    for title in ("A", "B", "Speed B/A", "95% interval"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    for pair in comparison.pairs:
        name = literal(one_line(f"{pair.name} ({pair.unit})" if pair.unit else pair.name), "" if pair.judged else "dim")
        for note in pair.notes:
            name.append(literal(f"\n⚠ {one_line(note, 240)}", "yellow"))
        table.add_row(
            name,
            *("-" if value is None else digits(value) for value in (pair.a, pair.b)),
            "-" if pair.ratio is None else f"{pair.ratio:.3f}",
            "{:.3f}-{:.3f}".format(*pair.interval) if pair.interval else "-",
            literal(pair.verdict, _STYLES.get(pair.verdict, "")),
        )
    console.print(table)
    for warning in comparison.warnings:
        console.print(literal(f"warning: {one_line(warning)}", "yellow"), soft_wrap=True)
    code, sentence = decide(comparison, limit)
    console.print(literal(one_line(sentence), "bold red" if code else "bold"), soft_wrap=True)
    return code
