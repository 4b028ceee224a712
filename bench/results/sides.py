"""The stored runs that a name stands for, on each side of a comparison."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpubench.bench.results.figures import card_name, commit, joined, machine, standing
from gpubench.bench.results.folder import Result, locate, read
from gpubench.errors import GpubenchError
from gpubench.text import plain

MAX_RUNS = 20  # of one suite on one side


class _Summary(NamedTuple):
    """A run without its samples."""

    started: str
    path: Path
    suite: str
    machine: str
    card: str
    names: frozenset[str]
    commit: str
    checksum: str
    work: tuple[object, ...]
    complete: bool
    dirty: bool
    baseline: bool


class _Side(NamedTuple):
    runs: list[_Summary]  # newest first
    of_sources: bool  # it names a version, which any card may have run


def sides(a: str, b: str, results: Path, damaged: list[str]) -> tuple[list[Result], list[Result]]:
    """The runs that two names stand for, oldest first, in the suites that they share if there are any."""
    by_path = {name: _at_path(name, results, damaged) for name in (a, b)}
    stored = [] if all(by_path.values()) else _summaries(results, damaged)
    left, right = (
        _Side(_preferred(by_path[name]), False) if by_path[name] else _named(name, stored, results) for name in (a, b)
    )
    suites_a, suites_b = (dict.fromkeys(run.suite for run in side.runs) for side in (left, right))
    shared = suites_a.keys() & suites_b.keys()
    chosen: tuple[list[Path], list[Path]] = ([], [])
    for suite in suites_a | suites_b:
        own, other = (side._replace(runs=[run for run in side.runs if run.suite == suite]) for side in (left, right))
        for paths in chosen if suite in shared or not shared else ():
            runs = _with_repeats(_nearest(own, other))
            paths += [run.path for run in reversed(runs)]
            own, other = other, _Side(runs, False)
    return list(read(chosen[0], damaged)), list(read(chosen[1], damaged))


def title(side: list[Result]) -> str:
    """A side's runs, and the commit that they measured."""
    names = [result.name for result in side]
    runs = ", ".join(names) if len(names) <= 3 else f"{len(names)} runs from {names[0]} to {names[-1]}"
    commits = joined((commit(result.run) for result in side), ", ")
    return f"{runs} at {commits}" if commits else runs


def _at_path(name: str, results: Path, damaged: list[str]) -> list[_Summary]:
    path, problems = locate(name, results), list[str]()
    found = _summaries(path, problems) if path else []
    # A file of the user's may share its name with a branch.
    if path and problems and not found and (path.is_dir() or path.suffix == ".json"):
        raise GpubenchError(f"No readable run for {name!r}. {problems[0]}")
    damaged += problems if found else []
    return found


def _named(name: str, stored: list[_Summary], results: Path) -> _Side:
    if found := [run for run in stored if plain(name) in run.names]:
        return _Side(_preferred(found), False)
    digits = name.lower() if re.fullmatch("[0-9a-fA-F]{6,}", name) else None
    if digits and (found := [run for run in stored if run.checksum.startswith(digits)]):
        return _Side(_preferred(found), True)
    wanted = _revision(name, [Path.cwd(), results.parent]) or digits
    if wanted and (found := [run for run in stored if run.commit.startswith(wanted)]):
        # A commit means its own sources before edits on top of it.
        return _Side([run for run in found if not run.dirty] or found, True)
    if wanted and wanted != digits:
        raise GpubenchError(
            f"No readable run for {name!r}: none in {results} measured the commit {wanted[:10]}. "
            f"`fab run --against {name}` measures it beside the working tree."
        )
    raise GpubenchError(
        f"No readable run for {name!r}. It is no run, stack, card, label, bundle or git revision in {results}."
    )


def _revision(name: str, folders: Iterable[Path]) -> str | None:
    for folder in dict.fromkeys(folders):
        command = ["git", "-C", str(folder), "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"]
        try:
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, ValueError, subprocess.CalledProcessError):
            continue
    return None


def _preferred(runs: list[_Summary]) -> list[_Summary]:
    """The user's own version before the old side of an `--against`."""
    return [run for run in runs if not run.baseline] or runs


def _nearest(own: _Side, other: _Side) -> list[_Summary]:
    """Of a version's runs, those on the other side's machine, or else on its card."""
    theirs = other.runs if other.of_sources else other.runs[:1]
    machines, cards = {run.machine for run in theirs}, {run.card for run in theirs}
    near = [run for run in own.runs if run.machine in machines] or [run for run in own.runs if run.card in cards]
    return near if own.of_sources and near else own.runs


def _with_repeats(runs: list[_Summary]) -> list[_Summary]:
    """The newest run, and its complete repeats on the same machine."""
    return [*runs[:1], *(run for run in runs[1:] if run.work == runs[0].work and run.complete)][:MAX_RUNS]


def _summaries(place: Path, damaged: list[str]) -> list[_Summary]:
    return sorted(map(_summary, read([place], damaged)), key=lambda run: (run.started, run.path), reverse=True)


def _summary(result: Result) -> _Summary:
    path, run = result
    return _Summary(
        run.started,
        path,
        run.suite,
        machine(run),
        card_name(run),
        frozenset(map(plain, filter(None, (result.stack, path.parent.name, card_name(run), run.label)))),
        str(run.bundle.get("commit") or ""),
        str(run.bundle.get("sha256") or ""),
        (run.bundle.get("sha256"), run.arguments, run.label, machine(run)),
        standing(run) == "complete",
        bool(run.bundle.get("dirty")),
        bool(run.bundle.get("baseline")),
    )
