"""What to measure: the flags that the harness and the client share, and the plan that they resolve to."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, structs

from gpubench.errors import GpubenchError, unknown
from gpubench.harness.backends import BACKENDS
from gpubench.harness.record.schema import usual_name
from gpubench.harness.spec import bare, ops, runs
from gpubench.harness.spec.checks import checked
from gpubench.harness.spec.manifest import (
    PROFILES,
    SILENCE_S,
    Column,
    Effort,
    Manifest,
    Profile,
    Stage,
    Suite,
    read_manifest,
    read_suite,
)
from gpubench.harness.spec.settings import VARIABLE, Settings
from gpubench.text import plain

PACKS = (Path(__file__).parents[2] / "packs").resolve()
SUITES = PACKS / "suites"
DEFAULT_SUITE = "igneum"
STAGE_HOOKS = {"recompile": "fresh", "serve": "miner"}


@dataclass(frozen=True)
class Pack:
    folder: Path  # where its commands start
    manifest: Manifest
    origin: Literal["manifest", "command", "ops"] = "manifest"  # the others have no pack.toml: an adapter made them
    sources: ops.Sources | None = None  # of an ops pack

    @property
    def ops(self) -> Path | None:
        """The user's file of ops, KernelBench problem or folder of problems."""
        return self.sources.path if self.sources else None

    @property
    def root(self) -> Path:
        """What is uploaded: its folder, or one above it."""
        return (self.folder / self.manifest.root).resolve()

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def built_in(self) -> bool:
        return self.origin == "manifest" and self.folder.parent == PACKS

    def module(self) -> Any:
        """A user's folder is imported as a package of its own, so that its files can import each other."""
        if self.sources:
            return importlib.import_module("gpubench.harness.ops.pack").OpsPack(self.sources, self.root)
        package = f"gpubench.packs.{self.folder.name}"
        if not self.built_in:
            package = f"gpubench_pack_{zlib.crc32(bytes(self.folder)):08x}"
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [str(self.folder)]
            sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
        return importlib.import_module(f"{package}.{Path(self.manifest.module).stem}")

    def settings(self, given: Settings, effort: Effort | None = None) -> Settings:
        """A kernel pack gets only its own keys, in lower case; a command gets them all as they were typed."""
        if not self.manifest.command:
            own = {key.lower() for key in self.manifest.settings}
            given = Settings.parse(f"{key.lower()}={value}" for key, value in given.items() if key.lower() in own)
        defaults = {key: str(value) for key, value in effort.set.items()} if effort else {}
        return Settings(defaults | given)

    def hook(self, name: str) -> Callable[[Settings], Any] | None:
        """One of a kernel pack's functions that need no device."""
        try:
            return None if self.manifest.command else getattr(self.module(), name, None)
        except Exception:  # it may need the pod's packages; the run itself reports a broken one
            return None

    def require_hook(self, kind: str) -> None:
        """Two kinds of stage call a function that most packs do not have."""
        if self.sources and kind not in ("gate", "measure"):
            raise GpubenchError(f"{self.ops} is timed call by call, so its stage cannot be of the kind {kind!r}.")
        if (name := STAGE_HOOKS.get(kind)) and self.hook("cases") and not self.hook(name):
            module = self.folder / self.manifest.module
            raise GpubenchError(f"A stage of the kind {kind!r} needs a function {name}(context) in {module}.")

    def case_names(self, given: Settings, effort: Effort) -> list[str] | None:
        """A kernel pack's. None where only a run can tell."""
        hook = self.hook("names")
        names = hook(self.settings(given, effort)) if hook else None
        return None if names is None else list(names)


def find_pack(name: str, base: Path = Path(), request: "Request | None" = None) -> Pack:
    """A file of ops, KernelBench problems, a folder (or its pack.toml), else a built-in pack."""
    path, request = base / Path(name).expanduser(), request or Request()
    if sources := ops.find(path, Path(request.candidate).expanduser() if request.candidate else None):
        root = Path(request.root).resolve() if request.root else None
        return Pack(sources.folder, ops.manifest_for(sources, root, Settings.parse(request.set)), "ops", sources)
    folder = path.parent if path.name == "pack.toml" else path
    if not (folder / "pack.toml").is_file():
        built_in = {plain(each.parent.name): each.parent for each in PACKS.glob("*/pack.toml")}
        if plain(name) in built_in:
            folder = built_in[plain(name)]
        elif folder.is_dir():
            raise GpubenchError(f"{folder} has no pack.toml. `fab new NAME` writes a working one.")
        else:
            raise unknown("pack or folder", name, (each.name for each in built_in.values()))
    return Pack(folder.resolve(), read_manifest(folder / "pack.toml"))


@dataclass(frozen=True)
class Plan:
    suite: Suite
    packs: dict[str, Pack]  # by the name that the stages use
    settings: Settings
    suite_file: Path | None
    only: str | None
    env: Settings
    secrets: tuple[str, ...]  # the names of variables whose values only the environment holds

    @property
    def open_ended(self) -> bool:
        """A bare command may run until the deadline, and `minutes` is only the least that it needs."""
        return any(pack.origin == "command" for pack in self.packs.values())

    @property
    def variables(self) -> dict[str, str]:
        """What a command is given."""
        return {**self.env, **self.settings}

    @property
    def built_in(self) -> bool:
        return self.suite_file is not None and self.suite_file.parent == SUITES

    @property
    def users_columns(self) -> list[Column]:
        return [] if self.built_in else self.suite.columns

    @property
    def on_every_device(self) -> bool:
        """Whether kernels run in a stage on all `devices`, which also seeks the back ends that are on request."""
        due = (
            (stage, self.packs[name]) for stage in self.suite.stages if stage.on == "devices" for name in stage.packs
        )
        return any(self._may_run(stage, pack) for stage, pack in due if not pack.manifest.command)

    def _may_run(self, stage: Stage, pack: Pack) -> bool:
        if self.only is None or plain(self.only) in (plain(stage.name), plain(pack.name)):
            return True
        only = plain(usual_name(self.only))
        return any(
            cases is None or only in map(plain, map(usual_name, cases)) for cases in self._case_names(pack, stage)
        )

    def minutes(self, profile: Profile, rounds: int = 1) -> float:
        """What a quote should allow for `rounds` runs of one version on one pod."""
        manifests = {name: pack.manifest for name, pack in self.packs.items()}
        return runs.suite_minutes(self.suite, manifests, self.variables, profile, rounds)

    def validate(self) -> None:
        """Let the packs judge --set and --only. This imports them, and needs no device."""
        for pack in self.packs.values() if self.settings else ():
            if validate := pack.hook("validate"):
                validate(pack.settings(self.settings))
        for stage in () if self.built_in else self.suite.stages:  # ours are tested, and asking imports NumPy
            for name in stage.packs:
                self.packs[name].require_hook(stage.kind)
        if self.only is not None:
            self._check_only(self.only)

    def _check_only(self, only: str) -> None:
        valid = [stage.name for stage in self.suite.stages] + [pack.name for pack in self.packs.values()]
        if plain(only) in map(plain, valid):
            return
        for stage in self.suite.stages:
            if stage.kind == "recompile":
                from gpubench.harness.measure.recompile import COMPILERS

                valid += COMPILERS
            for name in stage.packs if stage.kind in ("measure", "sustain") else ():
                for cases in self._case_names(self.packs[name], stage):
                    if cases is None:
                        return
                    valid += [*cases, *map(usual_name, cases)]
        # Only a kernel pack's size is open until it runs.
        sized = not all(pack.manifest.command for pack in self.packs.values())
        if plain(usual_name(only) if sized else only) not in map(plain, valid):
            raise unknown(f"--only case, pack or stage of {self.suite.name}:", only, valid)

    def _case_names(self, pack: Pack, stage: Stage) -> list[list[str] | None]:
        if not pack.manifest.command:
            return [pack.case_names(self.settings, stage.effort(profile)) for profile in PROFILES]
        manifest = pack.manifest.in_stage(stage, self.suite.stages)
        return [runs.case_names(manifest, stage, each) for each in runs.combinations(manifest, self.variables)]


class Request(Struct, frozen=True, kw_only=True):
    suite: str | None = None
    pack: str | None = None
    profile: str | None = None  # by default `standard`, and `quick` on a CPU
    backend: str | None = None
    device: int | None = None
    only: str | None = None
    label: str | None = None
    set: tuple[str, ...] = ()
    env: tuple[str, ...] = ()  # NAME=VALUE; a lone NAME takes its value from this process
    secret: tuple[str, ...] = ()  # names
    fetch: tuple[str, ...] = ()  # globs
    include: tuple[str, ...] = ()  # globs, for the upload
    candidate: str | None = None
    command: tuple[str, ...] = ()  # the words after `--`
    setup: str | None = None
    minutes: float | None = None  # a command may take this long, unless its pack states a `timeout`
    folder: str | None = None  # where the command starts; by default, the current folder
    root: str | None = None  # by default, the repository that holds the folder

    def __post_init__(self) -> None:
        if self.suite and self.pack:
            raise GpubenchError("Give --suite or --pack, not both.")
        if self.command and (self.suite or self.pack):
            raise GpubenchError("Give a command after `--`, or --suite or --pack, not both.")
        if self.setup is not None and not self.command:
            raise GpubenchError("--setup is for a command after `--`. A pack has `setup` in its [command] table.")
        if self.only is not None and self.command:
            raise GpubenchError("--only chooses among a pack's cases. A command after `--` runs whole: leave it out.")
        if outside := next((glob for glob in self.fetch if glob.startswith(("/", "~/"))), None):
            raise GpubenchError(
                f"--fetch {outside}: give a path from the command's folder. Of other places, only $GPUBENCH_OUT is "
                "downloaded."
            )
        for name in self.secret:
            if not VARIABLE.fullmatch(name):  # it may be the value itself, so it is not shown
                raise GpubenchError("--secret takes only a variable's name. Export the value in this shell first.")
        structs.force_setattr(self, "env", tuple(map(_with_value, self.env)))
        for flag, valid in (("profile", PROFILES), ("backend", tuple(BACKENDS))):
            if (value := getattr(self, flag)) is not None:
                if value.lower() not in valid:
                    raise unknown(flag, value, valid)
                structs.force_setattr(self, flag, value.lower())

    def argv(self) -> list[str]:
        """The flags of `python -m harness run`. The command comes last, so put any further flag before them."""
        flags = structs.asdict(self)
        command = flags.pop("command")
        return [
            f"--{flag}={each}"
            for flag, value in flags.items()
            for each in (value if isinstance(value, tuple) else [value])
            if each is not None
        ] + (["--", *command] if command else [])

    def profile_for(self, kind: str) -> Profile:
        """`kind` is `gpu` or `cpu`."""
        default: Profile = "quick" if kind == "cpu" else "standard"
        return next((profile for profile in PROFILES if profile == self.profile), default)

    def plan(self) -> Plan:
        pack = self._pack()
        if self.candidate and not (pack and pack.sources):
            raise GpubenchError("--candidate needs --pack, with a KernelBench problem or a folder of them.")
        if pack:
            path = pack.folder / "pack.toml"
            own = pack.manifest.stages or [Stage(name="raw", timeout=pack.manifest.timeout or SILENCE_S)]
            stages = [structs.replace(each, packs=[pack.name]) for each in own]
            suite, packs = Suite(name=pack.name, stages=stages, columns=pack.manifest.columns), {pack.name: pack}
        else:
            path = _find_suite(self.suite or DEFAULT_SUITE)
            suite = read_suite(path)
            packs = {name: find_pack(name, path.parent) for stage in suite.stages for name in stage.packs}
        _check_names(path, packs)
        if all(self.backend in each.manifest.not_on for each in packs.values()):
            raise GpubenchError(
                f"{suite.name} does not run on {self.backend}. Leave out --backend, or name other work."
            )
        packs = {name: self._given_time(each) for name, each in packs.items()}
        settings, env = Settings.parse(self.set), Settings.parse(self.env, "--env")
        suite = checked(path, suite, {name: each.manifest for name, each in packs.items()}, {**env, **settings})
        if not any(pack.manifest.command for pack in packs.values()):
            if self.fetch:
                raise GpubenchError(f"--fetch chooses among the files of a command, and {suite.name} runs none.")
            valid = {key.lower() for pack in packs.values() for key in pack.manifest.settings}
            for key in settings:
                if key.lower() not in valid:
                    raise unknown(f"--set key for {suite.name}:", key, valid)
        secrets = dict.fromkeys([*self.secret, *(name for each in packs.values() for name in each.manifest.secrets)])
        if both := [name for name in secrets if name in env or name in settings]:
            raise GpubenchError(f"{both[0]} is a secret, so its value comes from the shell. Leave it out of the flags.")
        return Plan(suite, packs, settings, None if pack else path, self.only, env, tuple(secrets))

    def _given_time(self, pack: Pack) -> Pack:
        manifest, seconds = pack.manifest, 60 * (self.minutes or 0)
        if not manifest.command or manifest.timeout or seconds <= runs.timeout_s(manifest, "run"):
            return pack
        return replace(pack, manifest=structs.replace(manifest, timeout=seconds))

    def _pack(self) -> Pack | None:
        """Each way in but a suite is an adapter that makes a pack."""
        if self.command:
            folder, root = Path(self.folder or ".").resolve(), Path(self.root).resolve() if self.root else None
            return Pack(folder, bare.manifest_for(self.command, folder, root, self.setup), "command")
        return find_pack(self.pack, request=self) if self.pack else None


def _with_value(pair: str) -> str:
    if "=" in pair:
        return pair
    if pair not in os.environ:
        raise GpubenchError(f"--env {pair}: this shell has no such variable. Export it, or write {pair}=VALUE.")
    return f"{pair}={os.environ[pair]}"


def _check_names(path: Path, packs: dict[str, Pack]) -> None:
    folders: dict[str, Path] = {}
    for pack in packs.values():
        # Rows are filed by their pack's name.
        if (other := folders.setdefault(pack.name, pack.folder)) != pack.folder:
            raise GpubenchError(f"{path}: {other} and {pack.folder} are both named {pack.name!r}. Rename one.")


def _find_suite(name: str) -> Path:
    if name.endswith(".toml"):
        return Path(name).expanduser().resolve()
    built_in = {path.stem: path for path in SUITES.glob("*.toml")}
    if name.lower() not in built_in:
        raise unknown("suite", name, built_in)
    return built_in[name.lower()]
