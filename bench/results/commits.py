"""Putting versions of the sources in order: git's where it knows them, and else the order they were measured in."""

import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpubench.bench.results.survey import Summary
from gpubench.bench.results.table import clipped


def subjects(folder: Path, runs: Sequence[Summary]) -> dict[str, str]:
    """Of the runs' commits that the repository round `folder` holds, parents first."""
    # The last measured goes first: that breaks git's ties, such as between the commits of a shallow clone.
    measured = ranks(runs, ())
    latest_first = sorted(runs, key=lambda run: -measured[run.version])
    wanted = dict.fromkeys(run.commit for run in latest_first if re.fullmatch("[0-9a-f]{40,64}", run.commit))
    if not wanted:
        return {}
    command = ["git", "-C", str(folder), "rev-list", "--date-order", "--reverse", "--oneline", "--no-abbrev"]
    try:
        done = subprocess.run(
            [*command, "--ignore-missing", "--stdin"], input="\n".join(wanted).encode(), capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return {}
    lines = (line.partition(" ") for line in done.stdout.decode(errors="replace").split("\n"))
    return {commit: clipped(subject, 100) for commit, _, subject in lines if commit in wanted}


def ranks(runs: Iterable[Summary], known: Iterable[str]) -> dict[str, int]:
    """The place of each version. `known` are commits, parents first."""
    in_git = {commit: place for place, commit in enumerate(known)}
    runs = sorted(runs, key=lambda run: (run.started, run.name))
    # Whichever side of an --against happened to run first, the baseline is the older.
    seen: set[str] = set()
    for index, run in enumerate(runs):
        if index and run.baseline and run.version not in seen:
            last = runs[index - 1]
            if last.pod == run.pod and not last.baseline:
                runs[index - 1 : index + 1] = run, last
        seen.add(run.version)
    places: dict[str, tuple[int, bool, int]] = {}
    newest = -1
    for run in runs:
        newest = max(newest, in_git.get(run.commit, -1))
        exact = run.commit in in_git and not run.dirty
        places.setdefault(run.version, (in_git.get(run.commit, newest), not exact, len(places)))
    return {version: rank for rank, version in enumerate(sorted(places, key=places.__getitem__))}
