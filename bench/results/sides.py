"""The stored runs that a name stands for, on each side of a comparison."""

import re
from pathlib import Path
from typing import NamedTuple

from gpubench.bench.results.figures import card_name, commit, joined, machine, standing
from gpubench.bench.results.folder import Result, locate, read
from gpubench.errors import GpubenchError
from gpubench.harness.record.schema import Run
from gpubench.text import plain

MAX_RUNS = 20  # of one suite on one side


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
    """Of each suite: the newest run, and its complete repeats on the same machine, oldest first."""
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
    return {suite: list(read([each.path for each in reversed(chosen)], damaged)) for suite, chosen in suites.items()}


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


def title(side: list[Result]) -> str:
    """A side's runs, and the commit that they measured."""
    names = [result.name for result in side]
    runs = ", ".join(names) if len(names) <= 3 else f"{len(names)} runs from {names[0]} to {names[-1]}"
    commits = joined((commit(result.run) for result in side), ", ")
    return f"{runs} at {commits}" if commits else runs
