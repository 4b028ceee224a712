"""What a view is made of. Python decides all that is said; the scripts in templates/ only draw it."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct

from gpubench.bench.results.figures import figure, variant_name
from gpubench.bench.results.latest import Latest
from gpubench.bench.results.table import clipped
from gpubench.harness.record.schema import Measurement

WHOSE = {"own": "ours", "competitor": "baseline", "ceiling": "ceiling", "derived": "derived"}


class Cell(Struct, omit_defaults=True, gc=False):
    text: str
    href: str = ""
    order: float | None = None  # what it is sorted by
    tone: str = ""  # good, warn, bad or soft


class Bar(Struct, omit_defaults=True):
    label: str
    value: float
    text: str
    href: str = ""
    tone: str = ""  # as a cell's, or else the card whose colour it has
    card: str = ""
    doubtful: bool = False


class Dot(NamedTuple):
    x: float
    y: float
    text: str = ""
    href: str = ""
    doubtful: bool = False


class Line(Struct, omit_defaults=True):
    name: str
    dots: list[Dot]
    card: str = ""
    style: str = ""  # dashed for a baseline, dotted for a limit


class Block(Struct, tag_field="kind", tag=str.lower, omit_defaults=True):
    title: str


class Bars(Block):
    about: str
    bars: list[Bar]
    ratios: bool = False  # drawn either way from 1, on a scale of logarithms


class Lines(Block):
    about: str
    x: str
    y: str
    lines: list[Line]
    log_y: bool = False
    marks: list[tuple[float, str]] = []  # upright rules


class Table(Block):
    titles: list[str]
    rows: list[list[Cell | str]]


class Gauges(Block):
    about: str
    gauges: list[tuple[Cell, float, float | None, str]]  # the figure, its share of the sheet, the floor, its source


class Trend(Block):
    """A series. It is the bulk of a long history, so the page's script joins it to the list of runs."""

    about: str
    unit: str
    card: str
    points: list[tuple[int, int, float | None, float | None, bool]]  # run, row, value, adjusted, doubtful
    changes: list[tuple[int, str, str]]  # point, text, tone
    listed: bool = False


class Picker(NamedTuple):
    label: str
    options: list[tuple[str, str]]  # text and address


class View(Struct, omit_defaults=True):
    address: str
    answer: str
    blocks: list[Block]
    notes: list[str] = []
    pickers: list[Picker] = []
    method: str = ""  # how the answer is worked out; it stands below


class Question(NamedTuple):
    title: str
    brief: Cell  # its answer in a few words
    applies: bool
    views: list[View]  # the first is its front page


def address(*parts: object) -> str:
    return "#" + "/".join(_quoted(str(part)) for part in parts)


@cache
def _quoted(part: str) -> str:
    return quote(part, safe="", errors="replace")


def link(each: Latest, row: Measurement) -> str:
    return address("figure", each.summary.name, each.index(row))


def name_of(each: Latest, row: Measurement) -> str:
    return clipped(variant_name(row, each.run), 80)


def figure_cell(each: Latest, row: Measurement, tone: str = "") -> Cell:
    """With its unit, so that a copied row still says what it is."""
    text = clipped(figure(row), 60)
    if row.value is None:
        return Cell(text, link(each, row), tone="bad" if row.status == "failed" else "soft")
    if each.is_doubtful(row):
        return Cell(f"{text} ⚠", link(each, row), row.value, "warn")
    return Cell(text, link(each, row), row.value, tone)


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[str], most: int = 3) -> str:
    found = list(dict.fromkeys(names))
    if len(found) > most:
        found[most - 1 :] = [f"{len(found) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def picker(label: str, options: Iterable[tuple[str, str]]) -> list[Picker]:
    """None where there is nothing to choose."""
    found = [(clipped(text, 60), href) for text, href in options]
    return [Picker(label, found)] if len(found) > 1 else []
