"""`fab compare`: choosing the runs of each side, showing the verdicts, and the exit code for CI."""

import re
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from gpubench.bench.commands.task import ExitCode
from gpubench.bench.results.compare import Comparison, Pair
from gpubench.bench.results.figures import card_name, machine, standing
from gpubench.bench.results.folder import Result, locate, read
from gpubench.bench.results.table import literal, one_line
from gpubench.errors import GpubenchError
from gpubench.harness.record.row import figure
from gpubench.harness.record.schema import Run
from gpubench.text import plain

MAX_RUNS = 20  # of one suite on one side

_STYLES = {"faster": "green", "slower": "red", "undecided": "yellow", "wrong answer": "bold red", "failed": "bold red"}


class _Summary(NamedTuple):
    started: str
    path: Path
    suite: str
    work: tuple[object, ...]
    complete: bool
    second_best: bool


def sides(a: str, b: str, results: Path, damaged: list[str]) -> tuple[list[Result], list[Result]]:
    """The runs that two names stand for, in the suites that they share if there are any."""
    left, right = (_choose(name, results, damaged) for name in (a, b))
    shared = left.keys() & right.keys()
    runs_a, runs_b = (
        [result for suite, found in side.items() if suite in shared or not shared for result in found]
        for side in (left, right)
    )
    return runs_a, runs_b


def _choose(name: str, results: Path, damaged: list[str]) -> dict[str, list[Result]]:
    """Of each suite: the newest run, and its complete repeats on the same machine."""
    path = locate(name, results)
    found = _summaries([path], None, damaged) if path else []
    if not found and not (path and damaged):
        found = _summaries([results], name, damaged)
    if not found:
        why = damaged[0] if path and damaged else f"It is no run, stack, card, label, bundle or commit in {results}."
        raise GpubenchError(f"No readable run for {name!r}. {why}")
    found = [each for each in found if not each.second_best] or found
    suites: dict[str, list[_Summary]] = {}
    for each in sorted(found, key=lambda each: (each.started, each.path), reverse=True):
        chosen = suites.setdefault(each.suite, [each])
        if each not in chosen and each.work == chosen[0].work and each.complete and len(chosen) < MAX_RUNS:
            chosen.append(each)
    return {suite: list(read([each.path for each in chosen], damaged)) for suite, chosen in suites.items()}


def _summaries(places: list[Path], name: str | None, damaged: list[str]) -> list[_Summary]:
    return [
        _Summary(run.started, path, run.suite, _work(run), standing(run) == "complete", _is_second_best(run, name))
        for path, run in read(places, damaged)
        if name is None or _is_called(Result(path, run), name)
    ]


def _is_second_best(run: Run, name: str | None) -> bool:
    """A commit means its own sources before edits on top of it. Any other name means yours before an old baseline."""
    return bool(run.bundle.get("dirty" if name and _abbreviates(name, run, "commit") else "baseline"))


def _abbreviates(name: str, run: Run, key: str) -> bool:
    return bool(re.fullmatch("[0-9a-fA-F]{6,}", name)) and str(run.bundle.get(key) or "").startswith(name.lower())


def _is_called(result: Result, name: str) -> bool:
    run = result.run
    if any(_abbreviates(name, run, key) for key in ("sha256", "commit")):
        return True
    return plain(name) in map(plain, filter(None, (result.stack, result.path.parent.name, card_name(run), run.label)))


def _work(run: Run) -> tuple[object, ...]:
    return run.bundle.get("sha256"), run.arguments, run.label, machine(run)


def decide(comparison: Comparison, limit: float | None) -> tuple[ExitCode, str]:
    """With a limit, success needs proof: every figure's whole interval at or above it."""
    pairs = comparison.pairs
    if wrong := [pair for pair in pairs if pair.verdict == "wrong answer"]:
        return ExitCode.WRONG_ANSWER, f"Wrong or differing answers: {_names(wrong)}."
    if failed := [pair for pair in pairs if pair.verdict == "failed" and pair.judged]:
        return ExitCode.FAILED, f"Failed: {_names(failed)}."
    if all(pair.ratio is None for pair in pairs):
        return ExitCode.ERROR if limit is None else ExitCode.UNDECIDED, "A and B have no figure in common."
    judged = [pair for pair in pairs if pair.judged and not pair.on_host and pair.verdict != "unmatched"]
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
    aside = " Times on the host's CPU are not judged." if any(pair.on_host for pair in pairs) else ""
    return ExitCode.OK, f"Nothing in B is more than {percent} slower.{aside}"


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
    notes: dict[str, list[Pair]] = {}
    for pair in comparison.pairs:
        for note in pair.notes:
            notes.setdefault(note, []).append(pair)
        style = "dim" if pair.on_host or not pair.judged else ""
        table.add_row(
            literal(one_line(f"{pair.name} ({pair.unit})" if pair.unit else pair.name), style),
            *("-" if value is None else figure(value) for value in (pair.a, pair.b)),
            "-" if pair.ratio is None else f"{pair.ratio:.3f}",
            "{:.3f}-{:.3f}".format(*pair.interval) if pair.interval else "-",
            literal(pair.verdict + " ⚠" * bool(pair.notes), _STYLES.get(pair.verdict, "")),
        )
    console.print(table)
    for note, concerned in notes.items():
        console.print(literal(one_line(f"⚠ {_names(concerned)}: {note}"), "yellow"), soft_wrap=True)
    for warning in comparison.warnings:
        console.print(literal(f"warning: {one_line(warning)}", "yellow"), soft_wrap=True)
    code, sentence = decide(comparison, limit)
    console.print(literal(one_line(sentence), "bold red" if code else "bold"), soft_wrap=True)
    return code
