"""How often a command pack's run line runs, and how long a quote should allow for a suite."""

import itertools
import math
from collections.abc import Mapping, Sequence

from gpubench.harness.measure.stopping import Pace
from gpubench.harness.spec.manifest import USUAL_MINUTES, WALL_TIME, Manifest, Profile, Stage, Suite, as_text

FULL_FACTOR = 4  # `full` times each variant nearly seven times as long, and compiles and gates no more
SETUP_MINUTES = 15  # before `setup` is given up, at the least: it may be installing PyTorch


def combinations(manifest: Manifest, given: Mapping[str, str]) -> list[dict[str, str]]:
    """One for each run of the parameters. `--set` picks one value of a parameter."""
    values = {
        name: [given[name]] if name in given else list(map(as_text, each)) for name, each in manifest.params.items()
    }
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def count(manifest: Manifest) -> int:
    return math.prod(map(len, manifest.params.values()))


def label(params: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())


def case_names(manifest: Manifest, stage: Stage, params: Mapping[str, str]) -> list[str] | None:
    """None where only a run can tell."""
    if stage.metrics == [] and manifest.command and not manifest.command.results:
        return [f"{WALL_TIME} {label(params)}".strip()]
    if not manifest.metrics or any(each.cases_from_output for each in manifest.metrics):
        return None
    return [f"{each.name} {label(params)}".strip() for each in manifest.metrics]


def sustained_s(stage: Stage, profile: Profile) -> tuple[float, float] | None:
    """The least and the most."""
    return Pace.of(stage.effort(profile), profile, stage.kind == "sustain").sustain


def timeout_s(manifest: Manifest, line: str) -> float:
    """`line` is `setup`, `build` or `run`."""
    usual = manifest.timeout or 60 * (manifest.minutes or USUAL_MINUTES)
    if line == "run":
        return usual
    least = SETUP_MINUTES if line == "setup" and not manifest.timeout else 0
    return max(usual, 60 * max(least, manifest.minutes or 0))


def suite_minutes(
    suite: Suite, manifests: Mapping[str, Manifest], given: Mapping[str, str], profile: Profile, rounds: int
) -> float:
    """`manifests` are by the names that the stages use."""
    if stated := suite.minutes.get(profile):
        return stated * rounds
    commands = kernels = sustained = 0.0
    for manifest in {each.name: each for each in manifests.values()}.values():
        stages = [stage for stage in suite.stages for name in stage.packs if manifests[name].name == manifest.name]
        if manifest.command:
            commands += _command_minutes(manifest, stages, given, profile, rounds)
        else:
            kernels += (manifest.minutes or USUAL_MINUTES) * (FULL_FACTOR if profile == "full" else 1)
            sustained += sum(bounds[1] / 60 for stage in stages if (bounds := sustained_s(stage, profile)))
    return commands + rounds * (max(kernels, sustained + 1) if sustained else kernels)


def _command_minutes(
    manifest: Manifest, stages: Sequence[Stage], given: Mapping[str, str], profile: Profile, rounds: int
) -> float:
    """`minutes` covers set-up, build and the first run. With either, and no `timeout`, most is taken to be theirs."""
    assert manifest.command
    first = manifest.minutes or USUAL_MINUTES
    prepared = manifest.command.setup or manifest.command.build
    further = min(
        first, timeout_s(manifest, "run") / 60, USUAL_MINUTES if prepared and not manifest.timeout else math.inf
    )
    total = 0.0
    for stage in stages:
        bounds = sustained_s(stage, profile)
        each = bounds[1] / 60 + further if bounds else further * (1 if stage.kind == "gate" else manifest.repeat)
        total += each * len(combinations(manifest.in_stage(stage, stages), given))
    return first - further + rounds * total
