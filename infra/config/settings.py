"""A stack's settings, as people type them. See docs/settings.md."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpubench.errors import GpubenchError, unknown
from gpubench.files import write_whole
from gpubench.infra.clouds import FREE_CLOUDS as FREE_CLOUDS
from gpubench.infra.clouds import PAID_CLOUDS as PAID_CLOUDS
from gpubench.infra.clouds.base import PYTORCH_IMAGE as PYTORCH_IMAGE
from gpubench.infra.clouds.base import Tier
from gpubench.infra.config import cards, names, projects, regions, values
from gpubench.infra.config.values import parse_host as parse_host

TIERS: tuple[Tier, ...] = ("community", "secure")
OVERRIDES_ENV = "GPUBENCH_SETTINGS"
MAX_FILE_BYTES = 64 << 10
MAX_MINUTES = 7 * 24 * 60
MAX_GPUS = 1024
# Holds only the salt of an empty passphrase. Given no file, Pulumi would write one into the project.
NO_SETTINGS = Path(__file__).with_name("no-settings.yaml")
# With their defaults. Stating one of these means more than its value: see `Settings.stated`.
_BINDING = {"cloud": PAID_CLOUDS, "tier": TIERS, "bootMinutes": 10.0}
# A live pod can take these on. Any other setting is built into it.
_ADJUSTABLE = ("budgetUsd", "maxMinutes", "bootMinutes", "runMinutes", "settleSeconds", "onReady", "stated")

_PULUMIS_OWN = {"config", "encryptionsalt", "encryptedkey", "secretsprovider", "environment"}


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename="camel", eq=False):
    card: str | None = None
    cloud: tuple[str, ...] = ("local",)
    tier: tuple[Tier, ...] = TIERS
    whole_machine: bool = False
    budget_usd: float = 1.0
    max_minutes: float = 60.0
    boot_minutes: float = 10.0
    idle_minutes: float = 15.0
    run_minutes: float = 6.0
    settle_seconds: float = 60.0
    image: str | None = None
    disk_gb: int = 20
    host: str | None = None
    upload_url: str | None = None
    on_ready: str | None = None
    gpu_count: int = 1
    region: tuple[str, ...] = ()
    max_usd_per_hour: float | None = None
    vulkan: bool = False
    # An order of clouds or tiers that the user wrote is kept, and so is a limit on the boot. Older state does not say
    # what was written, so equality ignores this.
    stated: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._values() == other._values()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self.__struct_fields__ if name != "stated")

    def binds(self, name: str) -> bool:
        """Whether `cloud`, `tier` or `bootMinutes` is the user's own choice, and not ours to improve on."""
        return name in self.stated or msgspec.to_builtins(self)[name] != _BINDING[name]

    @property
    def free(self) -> bool:
        return self.cloud[0] in FREE_CLOUDS


def project_root(start: Path | None = None) -> Path:
    """The nearest project from here upwards, or else this folder's hidden one, which is made if need be."""
    project = projects.find(start)
    if projects.is_project(project):
        return project
    return projects.make_hidden(projects.holder((start or Path.cwd()).resolve()))


def built_in(settings: Settings) -> dict[str, Any]:
    """The settings that a live pod cannot take on: a change to one replaces it."""
    return {name: value for name, value in msgspec.to_builtins(settings).items() if name not in _ADJUSTABLE}


def stack_names(project: Path) -> list[str]:
    """The stacks that have a file."""
    paths = filter(_is_written, project.glob("stacks/Pulumi.*.yaml"))
    return sorted(path.name[len("Pulumi.") : -len(".yaml")] for path in paths)


def stack_file(project: Path, stack: str) -> Path:
    """It need not exist. `h100.host2` and, unless it has its own, `h100.x8` use the file of `h100`."""
    own = _path(project, names.original(names.checked_stack(stack)))
    return own if _is_written(own) else _path(project, names.without_gpus(names.original(stack))[0])


def pulumi_file(project: Path, stack: str) -> Path:
    """For Pulumi's --config-file."""
    return path if _is_written(path := stack_file(project, stack)) else NO_SETTINGS


def find_stack(project: Path, spelling: str) -> str:
    """The stack that a user means by `rtx4090`, `RTX 4090` or `h100:8`. Any card is a stack, file or no file."""
    word, colon, count = spelling.partition(":")
    stack = _find_one(project, word)
    if not colon:
        return stack
    gpus, stack = int(number("gpuCount", count, f"The count in {spelling!r:.80}")), names.without_gpus(stack)[0]
    return stack if gpus == load(project, stack).gpu_count else names.with_gpus(stack, gpus)


def load(project: Path, stack: str, overrides: Mapping[str, object] | None = None) -> Settings:
    """The stack's settings, read without Pulumi. `overrides` are by the settings' own names: {"budgetUsd": 0.5}."""
    stack = find_stack(project, stack)
    path = stack_file(project, stack)
    if not _is_written(path):
        return resolve(project, stack, [], overrides)
    try:
        return resolve(project, stack, _file_entries(path), overrides)
    except GpubenchError as error:
        raise GpubenchError(f"{path}: {error}") from None


def states(project: Path, stack: str, name: str) -> bool:
    """Whether the stack's file has this setting."""
    return name in _read(_file_entries(pulumi_file(project, find_stack(project, stack))))


def resolve(
    project: Path, stack: str, entries: Iterable[tuple[str, object]], overrides: Mapping[str, object] | None = None
) -> Settings:
    """The settings in `entries`, with those that the stack's name implies."""
    found, path = _read(entries), stack_file(project, stack)
    base, gpus = names.without_gpus(names.original(stack))
    if gpus and path == _path(project, base):
        found["gpuCount"] = gpus
    if "card" not in found and not _is_written(path) and (card := cards.match(base, project)):
        found = {"card": card.name, "budgetUsd": _usual_budget(card, gpus or 1)} | found
    return _checked(found | _read((overrides or {}).items()))


def parse(entries: Iterable[tuple[str, object]], overrides: Mapping[str, object] | None = None) -> Settings:
    return _checked(_read(entries) | _read((overrides or {}).items()))


def add_stack(project: Path, spelling: str) -> str:
    """Write the file of a stack that has none, with the settings that it had without. Returns the stack."""
    stack = find_stack(project, spelling)
    path = _path(project, stack)
    if _is_written(path):
        raise GpubenchError(f"{stack} has a stack file already: {path}")
    now, usual = (msgspec.to_builtins(each) for each in (load(project, stack), parse([("card", "any")])))
    shown = {name: now[name] for name in _READERS if now[name] != usual[name] or name in ("budgetUsd", *now["stated"])}
    lines = [f"  gpubench:{name}: {msgspec.json.encode(value).decode()}\n" for name, value in shown.items()]
    path.parent.mkdir(exist_ok=True)
    write_whole(path, "".join([NO_SETTINGS.read_text(encoding="utf-8"), "config:\n", *lines]))
    return stack


def _path(project: Path, stack: str) -> Path:
    return project / "stacks" / f"Pulumi.{stack}.yaml"


def _is_written(path: Path) -> bool:
    """By a person. Pulumi leaves a file with only a salt for any stack that it is asked about."""
    try:
        with path.open("rb") as file:
            return not re.fullmatch(rb"encryptionsalt: \S+\s*", file.read(MAX_FILE_BYTES))
    except OSError:
        return path.exists()


def _find_one(project: Path, spelling: str) -> str:
    known = stack_names(project)
    base = names.without_gpus(names.original(spelling))[0]
    if names.original(spelling) in known or base in known:
        return spelling
    if len(alike := [name for name in known if values.spelt(name) == values.spelt(spelling)]) == 1:
        return alike[0]
    if card := cards.match(base, project):
        return names.checked_stack(card.name + spelling[len(base) :])
    if re.fullmatch(r"[\w.-]{1,100}", base) and _path(project, base).exists():
        return spelling  # loading it says what it lacks
    raise GpubenchError(
        f"Unknown stack or card {spelling!r:.80}. {cards.nearest(base, [*cards.load_cards(project), *known])}"
        f"The stacks are: {', '.join(known) or 'none'}. `fab cards` lists every card."
    )


def _usual_budget(card: cards.Card, gpus: int) -> float:
    """About an hour at the highest list price."""
    prices = [price for each in card.sold_on.values() for price in (each.community, each.secure) if price]
    return float(min(math.ceil(max(prices, default=1.0) * gpus), 10_000))


def _checked(found: dict[str, Any]) -> Settings:
    # Nothing is ever "measured" on this machine's CPU unless the stack says so.
    if not any(map(found.get, ("card", "cloud", "host"))):
        raise GpubenchError("The stack names no `card`, `cloud` or `host`. For this machine, write `cloud: local`.")
    usual = {"cloud": ("ssh",) if found.get("host") else PAID_CLOUDS}
    settings = msgspec.convert(usual | found | {"stated": [name for name in _BINDING if name in found]}, Settings)
    if len(settings.cloud) > 1 and set(settings.cloud) & set(FREE_CLOUDS):
        raise GpubenchError("cloud: `local` and `ssh` cannot be part of a list, since they may hold any card.")
    if not settings.free and not settings.card:
        raise GpubenchError(f"The cloud {settings.cloud[0]} needs a `card`, such as `card: rtx4090`.")
    if settings.free and settings.gpu_count > 1:
        raise GpubenchError(
            f"A number of GPUs is for rented cards: `{settings.cloud[0]}` has whatever its machine has."
        )
    return settings


def number(name: str, value: object, flag: str | None = None) -> float:
    """A flag's value, by the rules of the setting `name`."""
    try:
        return float(_read([(name, value)])[name])
    except GpubenchError as error:
        raise GpubenchError(str(error).replace(name, flag or name, 1)) from None


def _file_entries(path: Path) -> list[tuple[str, object]]:
    import yaml

    def pairs(node: yaml.Node | None) -> list[tuple[str, yaml.Node]]:
        if node is None or node.value == "":
            return []
        if not isinstance(node, yaml.MappingNode):
            raise GpubenchError(f"Line {node.start_mark.line + 1} should read `name: value`, with the space.")
        return [(str(key.value), value) for key, value in node.value]

    def plain(node: yaml.Node) -> object:
        if isinstance(node, yaml.SequenceNode):
            return [each.value for each in node.value]
        return {} if isinstance(node, yaml.MappingNode) else node.value

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GpubenchError(f"The file is larger than the limit of {MAX_FILE_BYTES >> 10} KiB.")
        # Nodes keep what loading would hide: a name given twice, and `010` before YAML makes it 8.
        text = re.sub(r"(?<=\S) *\t[ \t]*", " ", path.read_text(encoding="utf-8-sig"))  # PyYAML alone refuses tabs here
        if "\u00a0" in text:  # Pulumi reads the file too, and takes it for a letter
            line = text.count("\n", 0, text.index("\u00a0")) + 1
            raise GpubenchError(f"Line {line} has a no-break space, as text from a web page does: retype it.")
        top = pairs(yaml.compose(text, yaml.BaseLoader))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise GpubenchError(f"Cannot read it: {error}") from None
    for key, _ in top:
        if key not in _PULUMIS_OWN:
            raise GpubenchError(f"Pulumi would ignore `{key}`. Settings belong under `config:`, indented.")
    return [(key, plain(node)) for section, config in top if section == "config" for key, node in pairs(config)]


def _read(entries: Iterable[tuple[str, object]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in entries:
        namespace, _, spelling = key.rpartition(":")
        if namespace == "pulumi":
            continue
        if values.spelt(namespace) not in ("", "gpubench"):
            raise unknown("prefix", namespace, ["gpubench"])
        name = next((name for name in _READERS if values.spelt(name) == values.spelt(spelling)), None)
        if not name:
            raise unknown("setting", spelling, _READERS)
        if name in found:
            raise GpubenchError(f"The setting {name} is given twice.")
        try:
            found[name] = _READERS[name](value)
        except ValueError as error:
            shown = f" is {value!r:.80}" if name != "uploadUrl" and isinstance(value, str | float | int) else ""
            raise GpubenchError(f"{name}{shown}: {error}.") from None
    return found


_MINUTES = "minutes?|mins?|m"
_READERS: dict[str, Callable[[object], object]] = {
    "card": values.one_value,
    "gpuCount": values.whole("x|gpus?", 1, MAX_GPUS),
    "cloud": values.choices("cloud", PAID_CLOUDS + FREE_CLOUDS),
    "tier": values.choices("tier", TIERS),
    "region": lambda value: regions.checked(values.several(value)),
    "wholeMachine": values.flag,
    "budgetUsd": values.amount_in(r"\$|usd", 10_000),
    "maxUsdPerHour": values.amount_in(r"\$|usd|/h", 10_000),
    "maxMinutes": values.amount_in(_MINUTES, MAX_MINUTES),
    "bootMinutes": values.amount_in(_MINUTES, 120),
    "idleMinutes": values.amount_in(_MINUTES, MAX_MINUTES, zero=True),
    "runMinutes": values.amount_in(_MINUTES, MAX_MINUTES),
    "settleSeconds": values.amount_in("seconds?|s", 600),
    "image": values.image,
    "vulkan": values.flag,
    "diskGb": values.whole("gb", 8, 4000),
    "host": values.host,
    "uploadUrl": values.address,
    "onReady": values.one_value,
}
