"""`pack.toml` and suite files, read into checked types. See docs/packs.md."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, field, structs

from gpubench.errors import GpubenchError, unknown
from gpubench.files import read_toml
from gpubench.harness.backends import BACKENDS
from gpubench.harness.spec.metric import Metric, check_metrics
from gpubench.harness.spec.table import Line, Name, Table

MAX_FILE_BYTES = 1 << 20
SILENCE_S = 120.0
USUAL_MINUTES = 2.0
WALL_TIME = "wall time"  # the case of a command that gives no figure of its own

Profile = Literal["quick", "standard", "full"]
PROFILES: tuple[Profile, ...] = get_args(Profile)

FileName = Annotated[str, Meta(pattern=r"^[\w][\w.-]{0,99}$")]
Package = Annotated[str, Meta(pattern=r"^[A-Za-z0-9]")]  # never an installer's option
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Minutes = Annotated[float, Meta(gt=0, le=1440)]
Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
Value = str | bool | int | float
Params = dict[Variable, Annotated[list[Value], Meta(min_length=1)]]
Statuses = Annotated[list[Annotated[int, Meta(ge=0, le=255)]], Meta(min_length=1)]


def as_text(value: Value) -> str:
    """A parameter's value, as a command gets it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


class Effort(Table):
    """What a stage does differently in one profile."""

    seconds: Seconds | None = None  # of timing, for each variant; the least, in a `sustain` stage
    max_seconds: Seconds | None = None  # a `sustain` stage stops here even if the card has not levelled
    samples: Annotated[int, Meta(ge=1, le=1000)] | None = None
    set: dict[str, str | int] = {}  # defaults for --set


class Stage(Table):
    name: FileName
    kind: Literal["gate", "measure", "sustain", "recompile", "serve"] = "measure"
    packs: list[Name] = []
    groups: list[str] = field(default_factory=lambda: ["main"])
    # The first back end, every back end that sees the card, or every device of the machine.
    on: Literal["first", "backends", "devices"] = "first"
    files: list[FileName] = []  # written even if the stage is skipped; the first is the default
    timeout: Seconds = SILENCE_S  # without a sign of life
    quick: Effort = field(default_factory=Effort)
    standard: Effort = field(default_factory=Effort)
    full: Effort = field(default_factory=Effort)
    # For a command pack, in place of the manifest's own. An empty `pass` or `fail` means none.
    run: Line | None = None
    passes: str | None = field(name="pass", default=None)
    fail: str | None = None
    exits: Statuses | None = field(name="exit", default=None)
    params: Params | None = None
    metrics: list[Name] | None = None  # the names of those that it reads

    def effort(self, profile: Profile) -> Effort:
        return {"quick": self.quick, "standard": self.standard, "full": self.full}[profile]


class Over(Table):
    """What a ratio is divided by: the column's own figure, with these keys changed."""

    stage: str | None = None
    pack: str | None = None
    case: str | None = None
    variant: str | None = None
    params: dict[str, Value] = {}


class Column(Table):
    """A column of the results row: the best measurement that matches, on the first back end by default."""

    title: Name  # with {case} in it, one column for each case of the stage
    stage: str
    pack: str | None = None
    case: str | None = None
    variant: str | None = None
    params: dict[str, Value] = {}  # with {NAME} in the title, one column for each value of that parameter
    backend: str | None = None
    role: Literal["own", "competitor", "ceiling", "derived"] | None = None  # by default, own and derived rows
    detail: str | None = None  # show this key of its detail in place of its value
    over: Over | str | None = None  # makes it a ratio; text is the title of another column

    def __post_init__(self) -> None:
        if self.backend not in (None, *BACKENDS):
            raise ValueError(str(unknown("backend", self.backend or "", BACKENDS)))

    def denominator(self, columns: Sequence["Column"]) -> "Column | None":
        if isinstance(self.over, Over):
            changed = {key: value for key, value in structs.asdict(self.over).items() if value is not None}
            return structs.replace(self, over=None, **changed | {"params": self.params | self.over.params})
        return next((each for each in columns if each.title == self.over and each.over is None), None)


class Suite(Table):
    name: Name
    stages: Annotated[list[Stage], Meta(min_length=1)] = field(name="stage")
    description: str = ""
    minutes: dict[Profile, Minutes] = {}
    columns: list[Column] = field(name="column", default=[])


class Command(Table):
    run: Line
    setup: str | None = None
    build: str | None = None
    passes: Line | None = field(name="pass", default=None)
    fail: Line | None = None
    exits: Statuses = field(name="exit", default_factory=lambda: [0])
    results: Line | None = None  # a JSON file of a known format, or "-" for standard output


class Manifest(Table):
    name: Name
    description: str = ""
    module: FileName = "pack.py"  # a kernel pack's Python
    settings: dict[str, str] = {}  # a kernel pack's --set keys, each with its meaning
    not_on: list[str] = []  # the back ends that cannot take a kernel pack's kernels
    stages: list[Stage] = field(name="stage", default=[])  # what --pack runs; by default, one that measures
    columns: list[Column] = field(name="column", default=[])  # of --pack's row; by default, every case
    root: Line = "."  # what is uploaded, from the pack's folder
    secrets: list[Variable] = []
    command: Command | None = None
    params: Params = {}
    metrics: list[Metric] = field(name="metric", default=[])
    pip: list[Line] = []
    pip_cuda: list[Line] = []
    pip_rocm: list[Line] = []
    apt: list[Package] = []
    image: Line | None = None
    disk_gb: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    repeat: Annotated[int, Meta(ge=1, le=1000)] = 1
    minutes: Minutes | None = None  # by default, USUAL_MINUTES
    timeout: Seconds | None = None  # for the build and for each run of a command; by default, `minutes`

    def in_stage(self, stage: Stage, stages: Sequence[Stage] = ()) -> "Manifest":
        """With what the stage overrides. By default it reads the metrics that none of `stages` names."""
        if not self.command:
            return self
        given = {key: getattr(stage, key) for key in ("run", "passes", "fail", "exits")}
        command = structs.replace(self.command, **{key: new or None for key, new in given.items() if new is not None})
        if stage.metrics is None:
            claimed = {name for each in stages for name in each.metrics or ()}
            metrics = [each for each in self.metrics if each.name not in claimed] or self.metrics
        else:
            metrics = [each for each in self.metrics if each.name in stage.metrics]
        params = self.params if stage.params is None else stage.params
        return structs.replace(self, command=command, metrics=metrics, params=params)


_TOP_LEVEL = ("pip", "apt", "image", "disk_gb", "root", "secrets", "repeat", "minutes", "timeout")
_LOWER_CASE_VALUES = ("better", "kind", "on", "backend", "role", "not_on")
T = TypeVar("T", Manifest, Suite)


def read_manifest(path: Path) -> Manifest:
    data = _read(path)
    # TOML puts a key that is typed at the end of the file, or beside `run`, inside that table.
    metrics = data.get("metric")
    for table in [data.get("command"), *(metrics if isinstance(metrics, list) else [])]:
        if isinstance(table, dict):
            data |= {key: table.pop(key) for key in _TOP_LEVEL if key in table and key not in data}
    manifest = _convert(path, data, Manifest)
    if manifest.command and manifest.command.results and manifest.metrics:
        raise GpubenchError(f"{path}: `results` stands in place of [[metric]] tables. Keep one of the two.")
    if not manifest.command and (manifest.metrics or not (path.parent / manifest.module).is_file()):
        raise GpubenchError(f"{path}: a pack needs a [command] table with a run line, or the file {manifest.module}.")
    if manifest.params and not manifest.command:
        raise GpubenchError(f"{path}: [params] is for a pack with a [command]. A kernel pack makes its own cases.")
    if manifest.not_on and manifest.command:
        raise GpubenchError(f"{path}: `not_on` is for a kernel pack. A command uses no back end of ours.")
    for backend in manifest.not_on:
        if backend not in BACKENDS:
            raise unknown(f"back end in `not_on` of {path}:", backend, BACKENDS)
    root = (path.parent / manifest.root).resolve()
    if not path.parent.resolve().is_relative_to(root):
        raise GpubenchError(f'{path}: `root` must be the pack\'s folder or one above it, such as "..". It is {root}.')
    _check_stages(path, manifest.stages)
    check_metrics(path, manifest.metrics)
    return manifest


def read_suite(path: Path) -> Suite:
    suite = _convert(path, _read(path), Suite)
    _check_stages(path, suite.stages)
    for stage in suite.stages:
        if not stage.packs:
            raise GpubenchError(f"{path}: the stage {stage.name!r} needs a list of packs.")
    return suite


def _check_stages(path: Path, stages: list[Stage]) -> None:
    """Rows are filed by their stage's name, and every check's row is filed under `gate`."""
    names = [stage.name for stage in stages]
    for stage in stages:
        if names.count(stage.name) > 1:
            raise GpubenchError(f"{path}: the stage {stage.name!r} needs a name of its own.")
        if (stage.name == "gate") != (stage.kind == "gate"):
            raise GpubenchError(f'{path}: in the stage {stage.name!r}, name = "gate" and kind = "gate" go together.')


def _read(path: Path) -> dict[str, Any]:
    return dict(_lowered(path, read_toml(path, MAX_FILE_BYTES)))


def _lowered(path: Path, value: Any, key: str = "", in_column: bool = False) -> Any:
    """Keys in lower case, and a lone value as a list of one where a list is meant."""
    in_column = in_column or key == "column"
    if isinstance(value, list):
        return [_lowered(path, each, key if key in _LOWER_CASE_VALUES else "", in_column) for each in value]
    if isinstance(value, dict) and key == "params" and not in_column:
        return {name: each if isinstance(each, list) else [each] for name, each in value.items()}
    if key == "exit" and not isinstance(value, list):
        return [value]
    if isinstance(value, dict) and key not in ("set", "settings", "params"):
        lowered = {name.lower(): _lowered(path, each, name.lower(), in_column) for name, each in value.items()}
        if len(lowered) < len(value):
            raise GpubenchError(f"{path}: two of the keys {', '.join(value)} differ only in letter case.")
        return lowered
    return value.lower() if key in _LOWER_CASE_VALUES and isinstance(value, str) else value


def _convert(path: Path, data: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        stray = re.match(r"Object contains unknown field `(.*?)`(?: - at `\$\.(?:.*\.)?(\w+)[^.]*`)?", str(error))
        if not stray:
            raise GpubenchError(f"{path}: {str(error).replace('$.', '')}") from error
        tables: dict[str | None, type[Table]] = {
            None: kind,
            "command": Command,
            "metric": Metric,
            "stage": Stage,
            "column": Column,
            "over": Over,
        }
        valid = [each.encode_name for each in msgspec.structs.fields(tables.get(stray[2], Effort))]
        where = f" in [{stray[2]}]" if stray[2] else ""
        raise GpubenchError(f"{path}{where}: {unknown('key', stray[1], valid)}") from error
