"""The cards that can be rented: ours in cards.toml, and a project's own in a cards.toml beside its Pulumi.yaml."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli

from gpubench.errors import GpubenchError, unknown
from gpubench.infra import clouds
from gpubench.text import plain

BUILT_IN = Path(__file__).with_name("cards.toml")
MAX_CARDS = 200
MAX_FILE_BYTES = 1 << 20
CUDA_IMAGE = "nvidia/cuda:12.8.1-devel-ubuntu22.04"
ROCM_IMAGE = "rocm/dev-ubuntu-22.04:7.0-complete"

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


class Listing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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
    device_pattern: Text
    memory_gb: Positive
    vendor: Literal["nvidia", "amd"] = "nvidia"
    arch: Text | None = None
    l2_mib: Positive | None = None
    sheet: Sheet = Sheet()
    listings: dict[str, Listing] = {}  # by cloud

    def __post_init__(self) -> None:
        try:
            re.compile(self.device_pattern)
        except re.error as error:
            raise ValueError(f"`device_pattern` is not a regular expression: {error}") from None

    @property
    def image(self) -> str:
        return CUDA_IMAGE if self.vendor == "nvidia" else ROCM_IMAGE

    def listing(self, cloud: str) -> Listing | None:
        return self.listings.get(cloud)

    def for_record(self) -> dict[str, Any]:
        """The `card` of a run's `rental`."""
        fields = ("name", "device_pattern", "memory_gb", "l2_mib", "sheet")
        return {field: msgspec.to_builtins(getattr(self, field)) for field in fields}


def load_cards(project: Path | None = None) -> dict[str, Card]:
    """Every card by name. A project's card replaces ours of the same name."""
    sold = {cloud: clouds.vendor(cloud).cards for cloud in clouds.PAID_CLOUDS}
    cards = {
        name: msgspec.structs.replace(card, listings={cloud: own[name] for cloud, own in sold.items() if name in own})
        for name, card in _read(BUILT_IN).items()
    }
    if project and (own := project / "cards.toml").exists():
        cards |= _read(own)
    return cards


def find_card(name: str, project: Path | None = None) -> Card:
    """The card as people spell it: `rtx4090`, `RTX 4090` or `NVIDIA GeForce RTX 4090`."""
    cards = load_cards(project)
    wanted = plain(name)
    if wanted in cards:
        return cards[wanted]
    found = [card for card in cards.values() if wanted in _spellings(card)]
    if len(found) > 1:
        raise GpubenchError(f"The card {name!r} could be {' or '.join(card.name for card in found)}. Name one.")
    if not found:
        raise GpubenchError(f"{unknown('card', name, cards)} Add your own in cards.toml, beside Pulumi.yaml.")
    return found[0]


def _spellings(card: Card) -> set[str]:
    return {plain(card.title), *(plain(listing.id) for listing in card.listings.values())}


def _read(path: Path) -> dict[str, Card]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        # Names pasted from a web page bring no-break spaces.
        tables = tomli.loads(unicodedata.normalize("NFKC", path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, RecursionError) as error:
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
    own = [field for field in Card.__struct_fields__ if field not in ("name", "listings")]
    fields = _folded(table, [*own, *clouds.PAID_CLOUDS])
    for key, shape in {"sheet": Sheet, **dict.fromkeys(clouds.PAID_CLOUDS, Listing)}.items():
        if isinstance(fields.get(key), dict):
            fields[key] = _folded(fields[key], shape.__struct_fields__)
    if isinstance(fields.get("vendor"), str):
        fields["vendor"] = plain(fields["vendor"])
    listings = {cloud: _listing(cloud, fields.pop(cloud)) for cloud in clouds.PAID_CLOUDS if cloud in fields}
    return msgspec.convert({"title": heading, **fields, "name": name, "listings": listings}, Card, strict=False)


def _listing(cloud: str, table: object) -> Listing:
    try:
        return msgspec.convert(table, Listing, strict=False)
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
