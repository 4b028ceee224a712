"""Slips in a suite or a pack that would otherwise show only after the run is paid for, or never."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from gpubench.errors import GpubenchError, unknown
from gpubench.harness.spec import runs
from gpubench.harness.spec.manifest import PROFILES, Column, Manifest, Stage, Suite, as_text

MAX_COMBINATIONS = 1000

_COMMAND_KEYS = {
    "run": "run",
    "passes": "pass",
    "fail": "fail",
    "exits": "exit",
    "params": "params",
    "metrics": "metrics",
}


def checked(path: Path, suite: Suite, manifests: Mapping[str, Manifest], given: Mapping[str, str]) -> Suite:
    """With a column for each value of a parameter that a title names. `manifests` are by the stages' names for them."""
    for stage in suite.stages:
        mine = [manifests[name] for name in stage.packs]
        if problem := _stage_problem(stage, [each for each in mine if each.command], len(mine)):
            raise GpubenchError(f"{path}, stage {stage.name!r}: {problem}")
    columns = [each for column in suite.columns for each in _for_each_value(column, suite, manifests, given)]
    suite = structs.replace(suite, columns=columns)
    for column in columns:
        if problem := _column_problem(column, suite, manifests):
            raise GpubenchError(f"{path}, column {column.title!r}: {problem}")
    return suite


def _for_each_value(
    column: Column, suite: Suite, manifests: Mapping[str, Manifest], given: Mapping[str, str]
) -> list[Column]:
    found: dict[str, Column] = {}
    for manifest in _staged(column, suite, manifests):
        for params in [*runs.combinations(manifest, {}), *runs.combinations(manifest, given)]:
            title, named = (
                column.title,
                {name: value for name, value in params.items() if f"{{{name}}}" in column.title},
            )
            for name, value in named.items():
                title = title.replace(f"{{{name}}}", value)
            found[title] = structs.replace(column, title=title, params={**column.params, **named})
    return list(found.values()) or [column]


def _staged(column: Column, suite: Suite, manifests: Mapping[str, Manifest]) -> list[Manifest]:
    mine = [
        manifests[name].in_stage(stage) for stage in suite.stages if stage.name == column.stage for name in stage.packs
    ]
    return [each for each in mine if column.pack in (None, each.name)]


def _stage_problem(stage: Stage, commands: Sequence[Manifest], packs: int) -> object:
    if not commands:
        stray = [name for key, name in _COMMAND_KEYS.items() if getattr(stage, key) is not None]
        return stray and f"`{stray[0]}` is for a pack with a [command], and the stage has none."
    if stage.kind in ("recompile", "serve"):
        return (
            f"{commands[0].name} is a command pack and times itself, so it cannot be of the kind {stage.kind!r}. "
            "Give the stage a `run` line of its own."
        )
    if len(commands) == packs and (stray := _kernel_keys(stage)):
        return f"`{stray[0]}` means nothing to a command pack. Use `params`, `repeat`, or a `run` line for the stage."
    known = [metric.name for each in commands for metric in each.metrics]
    for name in stage.metrics or ():
        if name not in known:
            return unknown("metric", name, known)
    for manifest in (each.in_stage(stage) for each in commands):
        if (count := runs.count(manifest)) > MAX_COMBINATIONS:
            return f"`params` makes {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}."
        for name, values in manifest.params.items():
            if len(set(map(as_text, values))) < len(values):
                return f"the parameter {name} has one value twice. For repeats, use `repeat`."
    return None


def _kernel_keys(stage: Stage) -> list[str]:
    timed = ("samples",) if stage.kind == "sustain" else ("samples", "seconds", "max_seconds")
    given = {"groups": stage.groups != ["main"], "on": stage.on != "first"}
    given |= {key: any(getattr(stage.effort(profile), key) for profile in PROFILES) for key in timed}
    return [key for key in given if given[key]]


def _column_problem(column: Column, suite: Suite, manifests: Mapping[str, Manifest]) -> object:
    sides = [column]
    if column.over is not None:
        if not (under := column.denominator(suite.columns)):
            return unknown("column", str(column.over), (each.title for each in suite.columns if not each.over))
        sides.append(under)
    for side in sides:
        stages = [stage for stage in suite.stages if side.stage in (stage.name, "gate")]
        if not stages:
            return unknown("stage", side.stage, ["gate", *(stage.name for stage in suite.stages)])
        names = [manifests[name].name for stage in stages for name in stage.packs]
        if side.pack and side.pack not in names:
            return unknown("pack", side.pack, names)
    return None
