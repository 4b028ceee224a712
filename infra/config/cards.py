"""The cards that can be rented: ours in cards.toml, and a project's own in a cards.toml beside its Pulumi.yaml."""

import datetime
import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli

from gpubench.errors import GpubenchError, unknown
from gpubench.files import read_typed
from gpubench.infra import clouds
from gpubench.text import plain

BUILT_IN = Path(__file__).with_name("cards.toml")
MAX_CARDS = 200
MAX_FILE_BYTES = 1 << 20

Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e6)]
Text = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class Sheet(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The vendor's peak figures."""

    memory_gbps: Positive | None = None
    f64_tflops: Positive | None = None
    f32_tflops: Positive | None = None
    f16_tflops: Positive | None = None
    bf16_tflops: Positive | None = None
    watts: Positive | None = None


class CloudCard(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A card on one cloud: its id there, and list prices in USD an hour."""

    id: Text
    community: Positive | None = None
    secure: Positive | None = None
    date: datetime.date | None = None

    def __post_init__(self) -> None:
        if (self.community or self.secure) and not self.date:
            raise ValueError("a list price needs its `date`")


class Card(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    name: str
    title: Text
    aliases: tuple[Text, ...] = ()
    device_pattern: Text
    memory_gb: Positive
    vendor: Literal["nvidia", "amd"] = "nvidia"
    arch: Text | None = None
    l2_mib: Positive | None = None
    image: Text | None = None  # for a card that the clouds' usual images do not suit
    sheet: Sheet = Sheet()
    sold_on: dict[str, CloudCard] = {}  # by cloud

    def __post_init__(self) -> None:
        try:
            re.compile(self.device_pattern)
        except re.error as error:
            raise ValueError(f"`device_pattern` is not a regular expression: {error}") from None

    def on(self, cloud: str) -> CloudCard | None:
        return self.sold_on.get(cloud)

    def for_record(self) -> dict[str, Any]:
        """The `card` of a run's `rental`."""
        fields = ("name", "device_pattern", "memory_gb", "l2_mib", "sheet")
        return {field: msgspec.to_builtins(getattr(self, field)) for field in fields}


def load_cards(project: Path | None = None) -> dict[str, Card]:
    """Every card by name. A project's card replaces ours of the same name."""
    return _built_in() | own_cards(project)


def own_cards(project: Path | None) -> dict[str, Card]:
    return _read(project / "cards.toml") if project and (project / "cards.toml").exists() else {}


def find_card(name: str, project: Path | None = None) -> Card:
    """The card as people spell it: `rtx4090`, `4090`, `RTX 4090` or `NVIDIA GeForce RTX 4090`."""
    if card := match(name, project):
        return card
    raise GpubenchError(
        f"Unknown card {name!r:.80}. {nearest(name, load_cards(project))}`fab cards` lists them all. "
        "Add your own in cards.toml, beside Pulumi.yaml."
    )


def match(name: str, project: Path | None = None) -> Card | None:
    cards, wanted = load_cards(project), _short(name)
    if plain(name) in cards:
        return cards[plain(name)]
    # One id of a cloud's can cover two cards, so our own spellings decide first.
    for spellings in (_own_spellings, _cloud_spellings):
        found = [card for card in cards.values() if wanted in map(_short, spellings(card))]
        if len(found) > 1:
            raise GpubenchError(f"The card {name!r} could be {' or '.join(card.name for card in found)}. Name one.")
        if found:
            return found[0]
    return None


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known names most like this one, or nothing."""
    by_short = {_short(each): each for each in known}
    near = [repr(by_short[each]) for each in difflib.get_close_matches(_short(name[:80]), by_short, cutoff=0.5)]
    return f"Did you mean {', '.join(near[:-1])}{' or ' * (len(near) > 1)}{near[-1]}? " if near else ""


def _short(name: str) -> str:
    return re.sub(r"^(nvidia|amd)?(geforce|instinct|radeon)?(rtx)?", "", plain(name))


def _own_spellings(card: Card) -> list[str]:
    return [card.name, card.title, *card.aliases]


def _cloud_spellings(card: Card) -> list[str]:
    return [sold.id for sold in card.sold_on.values()]


@functools.cache
def _built_in() -> dict[str, Card]:
    sold = {cloud: clouds.vendor(cloud).cards for cloud in clouds.PAID_CLOUDS}
    return {
        name: msgspec.structs.replace(card, sold_on={cloud: own[name] for cloud, own in sold.items() if name in own})
        for name, card in _read(BUILT_IN).items()
    }


def _read(path: Path) -> dict[str, Card]:
    try:
        # Names pasted from a web page bring no-break spaces.
        tables = tomli.loads(unicodedata.normalize("NFKC", read_typed(path, MAX_FILE_BYTES)))
    except (ValueError, RecursionError) as error:
        raise GpubenchError(f"Cannot read {path}: {error}") from None
    if len(tables) > MAX_CARDS:
        raise GpubenchError(f"{path} has {len(tables)} cards; the limit is {MAX_CARDS}.")
    cards: dict[str, Card] = {}
    for heading, table in tables.items():
        name = plain(heading)
        try:
            if name in cards:
                raise ValueError(f"an earlier card is also called {name!r}")
            cards[name] = _card(name, heading, table)
        except (ValueError, GpubenchError) as error:
            raise GpubenchError(f"{path}, card [{heading}]: {error}") from None
    return cards


def _card(name: str, heading: str, table: object) -> Card:
    if not isinstance(table, dict):
        raise ValueError("expected a table of settings under a [name] heading")
    own = [field for field in Card.__struct_fields__ if field not in ("name", "sold_on")]
    fields = _folded(table, [*own, *clouds.PAID_CLOUDS])
    for key, shape in {"sheet": Sheet, **dict.fromkeys(clouds.PAID_CLOUDS, CloudCard)}.items():
        if isinstance(fields.get(key), dict):
            fields[key] = _folded(fields[key], shape.__struct_fields__)
    if isinstance(fields.get("vendor"), str):
        fields["vendor"] = plain(fields["vendor"])
    sold_on = {cloud: _cloud_card(cloud, fields.pop(cloud)) for cloud in clouds.PAID_CLOUDS if cloud in fields}
    return msgspec.convert({"title": heading, **fields, "name": name, "sold_on": sold_on}, Card, strict=False)


def _cloud_card(cloud: str, table: object) -> CloudCard:
    try:
        return msgspec.convert(table, CloudCard, strict=False)
    except ValueError as error:
        raise ValueError(f"{cloud}: {error}".replace("`$.", f"`{cloud}.")) from None


def _folded(table: dict[str, Any], fields: Iterable[str]) -> dict[str, Any]:
    """The table with its keys spelt as in `fields`."""
    valid = {plain(field): field for field in fields}
    folded = {}
    for key, value in table.items():
        if not (field := valid.get(plain(key))):
            raise unknown("setting", key, valid.values())
        if field in folded:
            raise ValueError(f"`{field}` is given twice")
        folded[field] = value
    return folded
