"""`gpubench.run`, `load` and `compare`. Nothing here prompts, prints or exits. See docs/python.md."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpubench.bench.results import compare as comparing
from gpubench.bench.results import folder, sides
from gpubench.bench.results.pairs import Pair
from gpubench.bench.results.runs import Run
from gpubench.bench.results.verdict import Comparison
from gpubench.errors import GpubenchError
from gpubench.harness.record import schema
from gpubench.infra.config import projects

Place = str | os.PathLike[str]
Side = Place | Run | Sequence[Run]


class RunError(GpubenchError):
    """A card gave no whole run, or its pod may still bill. `runs` has what the cards did give."""

    def __init__(self, text: str, runs: list[Run] | None = None) -> None:
        super().__init__(text)
        self.runs = runs or []


class Verdicts(list[Pair]):
    """One for each figure, with the last word on them all."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison.pairs)
        self.outcome, self.summary, self.warnings = comparison.outcome, comparison.summary, comparison.warnings


def run(
    stacks: str | Sequence[str],
    pack: Place | None = None,
    *,
    command: str | Sequence[str] | None = None,
    suite: Place | None = None,
    budget: float | None = None,
    minutes: float | None = None,
    disk: int | None = None,
    image: str | None = None,
    hosts: int = 1,
    env: Mapping[str, object] | None = None,
    secrets: str | Sequence[str] = (),
    setup: str | None = None,
    fetch: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    candidate: Place | None = None,
    set: Mapping[str, object] | None = None,
    profile: str | None = None,
    backend: str | None = None,
    device: int | None = None,
    only: str | None = None,
    label: str | None = None,
) -> list[Run]:
    """Rents the cards, runs the work on each, downloads it and ends the rentals, as `gpubench run --yes` does.

    Work that fails is a run whose `status` says so. Bad input raises `GpubenchError` before anything is rented.
    """
    from gpubench.bench.run import launch
    from gpubench.bench.run.feed import Feed
    from gpubench.bench.run.options import checked
    from gpubench.harness.spec.request import Request

    if command is not None and not command:
        raise GpubenchError("The command is empty.")
    if not (command or pack or suite):
        raise GpubenchError("Say what to run: command=, pack= or suite=.")
    options = checked(stacks, hosts=hosts, budget=budget, minutes=minutes, disk=disk, image=image)
    request = Request(
        command=_words(command or ()),
        pack=os.fspath(pack) if pack else None,
        suite=os.fspath(suite) if suite else None,
        candidate=os.fspath(candidate) if candidate else None,
        env=tuple(f"{name}={value}" for name, value in (env or {}).items()),
        set=tuple(f"{name}={value}" for name, value in (set or {}).items()),
        secret=_words(secrets),
        setup=setup,
        fetch=_words(fetch),
        include=_words(include),
        profile=profile,
        backend=backend,
        device=device,
        only=only,
        label=label,
    )
    with launch.prepared(request, options, Feed(), lambda text: None) as fleet:
        notices = fleet.schedule.ours.notices()
        try:
            fleet.run()
        finally:  # a pod that may still bill outranks even Ctrl-C
            runs = [Run(each) for card in fleet.cards for each in card.records]
            billing = [f"{card.stack}: {why}" for card in fleet.cards if (why := card.still_billing)]
            if billing:
                raise RunError("\n".join(billing), runs)
    if missing := [card for card in fleet.cards if not card.records]:
        raise RunError(
            "\n".join(f"{card.stack}: {card.problem} {card.left_up or ''}".strip() for card in missing), runs
        )
    notices += [card.left_up for card in fleet.cards if card.left_up]
    for each in runs:
        each.warnings = [*notices, *each.warnings]
    return runs


def load(place: Place = "results") -> list[Run]:
    """The runs in a folder, of a stack, or in one run.json, oldest first. A damaged one is left out with a warning."""
    results = projects.results_here()
    found = folder.locate(os.fspath(place), results) or (results if place == "results" and results.exists() else None)
    if not found:
        raise GpubenchError(f"There is no {os.fspath(place)!r}, here or in {results}.")
    damaged: list[str] = []
    runs = sorted(map(Run, folder.read([found], damaged)), key=lambda each: (each.record.started, each.name))
    _warn(damaged)
    return runs


def compare(a: Side, b: Side, *, fail_if_slower: str | None = None) -> Verdicts:
    """Whether B is faster than A. A side is runs, oldest first, or a name as `gpubench compare` takes it."""
    limit = None if fail_if_slower is None else comparing.parse_percent(str(fail_if_slower))
    damaged: list[str] = []
    results = projects.results_here()
    if isinstance(a, str | os.PathLike) and isinstance(b, str | os.PathLike):
        found = sides.sides(os.fspath(a), os.fspath(b), results, damaged)
        left, right = ([each.run for each in side] for side in found)
    else:
        left, right = (_records(side, results, damaged) for side in (a, b))
    _warn(damaged)
    return Verdicts(comparing.compare(left, right, limit))


def _records(side: Side, results: Path, damaged: list[str]) -> list[schema.Run]:
    if isinstance(side, str | os.PathLike):
        return [each.run for each in sides.sides(os.fspath(side), os.fspath(side), results, damaged)[0]]
    runs = [side] if isinstance(side, Run) else side
    if len(cards := {each.card for each in runs}) != 1:
        raise GpubenchError(f"A side needs runs of one card, and this has {', '.join(sorted(cards)) or 'none'}.")
    return [each.record for each in runs]


def _words(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


def _warn(damaged: list[str]) -> None:
    for problem in dict.fromkeys(damaged):
        warnings.warn(f"left out: {problem}", stacklevel=3)
