"""A stack's settings, as people type them. See docs/settings.md."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from gpubench.errors import GpubenchError, unknown
from gpubench.infra.clouds import FREE_CLOUDS as FREE_CLOUDS
from gpubench.infra.clouds import PAID_CLOUDS as PAID_CLOUDS
from gpubench.infra.clouds.base import Tier
from gpubench.infra.config import names, projects

TIERS: tuple[Tier, ...] = ("community", "secure")
OVERRIDES_ENV = "GPUBENCH_SETTINGS"
MAX_FILE_BYTES = 64 << 10
MAX_MINUTES = 7 * 24 * 60

_PULUMIS_OWN = {"config", "encryptionsalt", "encryptedkey", "secretsprovider", "environment"}
_HOST = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?:\[(?P<v6>[0-9a-fA-F:]+)\]|(?P<name>\w[\w.-]*))(?::(?P<port>\d+))?")


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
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

    @property
    def free(self) -> bool:
        return self.cloud[0] in FREE_CLOUDS


class Host(NamedTuple):
    user: str | None
    name: str
    port: int | None


def project_root(start: Path | None = None) -> Path:
    """The nearest project from here upwards, or else this folder's hidden one, which is made if need be."""
    project = projects.find(start)
    if projects.is_project(project):
        return project
    return projects.make_hidden(projects.holder((start or Path.cwd()).resolve()))


def stack_names(project: Path) -> list[str]:
    return sorted(path.name[len("Pulumi.") : -len(".yaml")] for path in project.glob("stacks/Pulumi.*.yaml"))


def stack_file(project: Path, stack: str) -> Path:
    return project / "stacks" / f"Pulumi.{names.original(names.checked_stack(stack))}.yaml"


def find_stack(project: Path, spelling: str) -> str:
    """The stack that a user means by `rtx4090` or `RTX 4090`."""
    known = stack_names(project)
    if names.original(spelling) in known:
        return spelling
    if len(alike := [name for name in known if _plain(name) == _plain(spelling)]) == 1:
        return alike[0]
    raise unknown("stack", spelling, known)


def load(project: Path, stack: str, overrides: Mapping[str, object] | None = None) -> Settings:
    """The stack's file, read without Pulumi. `overrides` are by the settings' own names: {"budgetUsd": 0.5}."""
    path = stack_file(project, find_stack(project, stack))
    try:
        return parse(_file_entries(path), overrides)
    except GpubenchError as error:
        raise GpubenchError(f"{path}: {error}") from None


def parse(entries: Iterable[tuple[str, object]], overrides: Mapping[str, object] | None = None) -> Settings:
    values = _read(entries) | _read((overrides or {}).items())
    # A card with no cloud must not be "measured" on this machine's CPU.
    values.setdefault("cloud", ("ssh",) if values.get("host") else PAID_CLOUDS if values.get("card") else ("local",))
    settings = msgspec.convert(values, Settings)
    if len(settings.cloud) > 1 and set(settings.cloud) & set(FREE_CLOUDS):
        raise GpubenchError("cloud: `local` and `ssh` cannot be part of a list, since they may hold any card.")
    if not settings.free and not settings.card:
        raise GpubenchError(f"The cloud {settings.cloud[0]} needs a `card`, such as `card: rtx4090`.")
    return settings


def parse_host(text: str) -> Host:
    found = _HOST.fullmatch(text)
    if not found or (found["port"] and not 0 < int(found["port"]) < 65536):
        raise ValueError("expected user@name:port, where the user and the port are optional")
    return Host(found["user"], found["v6"] or found["name"], int(found["port"]) if found["port"] else None)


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
    values: dict[str, Any] = {}
    for key, value in entries:
        namespace, _, spelling = key.rpartition(":")
        if namespace == "pulumi":
            continue
        if _plain(namespace) not in ("", "gpubench"):
            raise unknown("prefix", namespace, ["gpubench"])
        name = next((name for name in _READERS if _plain(name) == _plain(spelling)), None)
        if not name:
            raise unknown("setting", spelling, _READERS)
        if name in values:
            raise GpubenchError(f"The setting {name} is given twice.")
        try:
            values[name] = _READERS[name](value)
        except ValueError as error:
            shown = f" is {value!r:.80}" if name != "uploadUrl" and isinstance(value, str | float | int) else ""
            raise GpubenchError(f"{name}{shown}: {error}.") from None
    return values


def _plain(text: str) -> str:
    return re.sub(r"[\s_.-]", "", text.casefold())


def _text(value: object) -> str | None:
    if value is not None and not isinstance(value, str | float | int):
        raise ValueError("expected one plain value, and no secret")
    text = "" if value is None else str(value).strip()
    return None if text in ("", "~", "null") else text


def _amount(unit: str, most: float, zero: bool = False) -> Callable[[object], float]:
    def read(value: object) -> float:
        text = re.sub(rf"^(?:{unit})\s*|\s*(?:{unit})$", "", _text(value) or "", flags=re.IGNORECASE)
        if re.fullmatch(r"[\d.]*,[\d.,]*", text):
            raise ValueError("a comma could mean decimals or thousands; write it like 0.50 or 1000")
        if re.fullmatch(r"\+?0\d+", text):
            raise ValueError("YAML reads a leading zero as octal; leave it out")
        if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
            raise ValueError("expected a number")
        amount = float(text)
        if not (0 < amount <= most or (zero and amount == 0)):
            raise ValueError(f"expected {'0 or more' if zero else 'more than 0'}, and at most {most:g}")
        return amount

    return read


def _gigabytes(value: object) -> int:
    amount = _amount("gb", 4000)(value)
    if amount < 8 or amount % 1:
        raise ValueError("expected a whole number, 8 or more")
    return int(amount)


def _flag(value: object) -> bool:
    text = (_text(value) or "").casefold()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return text in ("true", "yes", "on", "1")


def _choices(kind: str, valid: tuple[str, ...]) -> Callable[[object], tuple[str, ...]]:
    def read(value: object) -> tuple[str, ...]:
        # Pulumi hands a list over as JSON text.
        items = value if isinstance(value, list | tuple) else re.split(r"[\[\]\"',;]", _text(value) or "")
        chosen = []
        for item in filter(None, map(_text, items)):
            name = re.sub("(ai|io|cloud)$", "", _plain(item))
            if name not in valid:
                raise unknown(kind, item, valid)
            chosen.append(name)
        if not chosen:
            raise ValueError(f"expected one or more of {', '.join(valid)}")
        return tuple(dict.fromkeys(chosen))

    return read


def _image(value: object) -> str | None:
    if (text := _text(value)) and not re.fullmatch(r"[A-Za-z0-9][\w./:@-]{0,254}", text, re.ASCII):
        raise ValueError("expected an image's name, such as nvidia/cuda:12.8.1-devel-ubuntu22.04")
    return text


def _host(value: object) -> str | None:
    if text := _text(value):
        parse_host(text)
    return text


def _url(value: object) -> str | None:
    if not (text := _text(value)):
        return None
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or not re.fullmatch(r"[!-~]{1,200}", text):
        raise ValueError("expected an http:// or https:// address of at most 200 characters, without spaces")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("leave out any login or query: settings are not secret. Put a key in GPUBENCH_UPLOAD_KEY")
    return text.rstrip("/")


_MINUTES = "minutes?|mins?|m"
_READERS: dict[str, Callable[[object], object]] = {
    "card": _text,
    "cloud": _choices("cloud", PAID_CLOUDS + FREE_CLOUDS),
    "tier": _choices("tier", TIERS),
    "wholeMachine": _flag,
    "budgetUsd": _amount(r"\$|usd", 10_000),
    "maxMinutes": _amount(_MINUTES, MAX_MINUTES),
    "bootMinutes": _amount(_MINUTES, 120),
    "idleMinutes": _amount(_MINUTES, MAX_MINUTES, zero=True),
    "runMinutes": _amount(_MINUTES, MAX_MINUTES),
    "settleSeconds": _amount("seconds?|s", 600),
    "image": _image,
    "diskGb": _gigabytes,
    "host": _host,
    "uploadUrl": _url,
    "onReady": _text,
}
