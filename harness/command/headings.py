"""The unit of a figure that is printed without one, from its table's heading."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from gpubench.harness.command.matches import MAX_CONTEXT, Match
from gpubench.harness.command.pooling import HEADING_REACH
from gpubench.harness.command.quantities import conversion
from gpubench.harness.record import units

_NUMBER = re.compile(r"(?<![\w.])\d+(?:[.,]\d+)*")
_LETTER = re.compile(r"[^\W\d]")
_TOKEN = re.compile(r"(?<![^\W_])(?<!/)(?<!per )[^\W\d_]+(?:(?:/|_per_| per )[^\W\d_]+)?(?![^\W_]|[-/]|::)")
_SPELLING = re.compile(units.SPELLING)
_ORDINARY = re.compile(r"(?i:mins?|second|hours?|days?|ps|flops|bytes|bits|[a-z])")  # as likely a column's title
# `99% (us)` is a heading, though it has a number. `12 (us)` and `(us): 12` are figures.
_BRACKETED = re.compile(rf"[(\[](?<!\d.)(?<!\d .){units.SPELLING}[)\]](?![:= ]*[-+]?[\d.]+(?![\d.]|%|th))")
_AFTER_WORD = re.compile(r"[a-z] (?:[mun]s|[mun]sec|[kKMGT]\w+/s|[GT]FLOPS)\b(?![:=]| ?[\d.])")
_NO_FIGURE = re.compile(r"(?i)\s(?:n/a|nan|inf|oom|skipped|failed)\b")
_TIMED = re.compile(r"(?i)(?:time|latency|elapsed|duration|avg|mean|median)[ /(\[_]\Z")
_ZEROS = str.maketrans("123456789", "000000000")
_GAP = re.compile(r"\S(?:  +|\t)\s*\S")
_CELL = re.compile(r"\S+(?: \S+)*")
_FIELD = re.compile(r"\S+(?: [(\[]\S+)?")

Span = tuple[int, int]


class _Named(NamedTuple):
    unit: str
    start: int
    marked: bool  # as in `(us)` and `time_us`, so that it is no word of a sentence


def with_units(run: Sequence[Match], text: str, wanted: str) -> list[Match]:
    """A figure under another unit than `wanted` gets that unit, or else the reason why it cannot be read."""
    if not wanted or all(match.quantity.unit for match in run):
        return list(run)
    lines, outlines, found = text.split("\n"), text.translate(_ZEROS).split("\n"), []
    heading, has_rows, ended, at = "", False, math.inf, 0
    for match in run:
        for index in range(at, match.line):
            kind = _kind(outlines[index][:MAX_CONTEXT], wanted)
            if kind == "heading":
                heading, has_rows, ended = lines[index][:MAX_CONTEXT], False, math.inf
            elif kind == "row":
                has_rows = True
            elif kind == "words" or (has_rows and kind == "blank"):
                ended = min(ended, index)
        at = match.line
        under = heading and not match.quantity.unit and match.line - ended <= HEADING_REACH
        found.append(_under(match, heading, wanted, ended > match.line) if under else match)
    return found


@lru_cache(maxsize=4096)
def _kind(line: str, wanted: str) -> Literal["heading", "row", "words", "rule", "blank"]:
    numbered = _NUMBER.search(line)
    if (not numbered or _BRACKETED.search(line) or _AFTER_WORD.search(line)) and _named(line, wanted):
        return "heading"
    if numbered or _NO_FIGURE.search(line):
        return "row"
    return "words" if _LETTER.search(line) else "rule" if line.strip() else "blank"


def _under(match: Match, heading: str, wanted: str, in_table: bool) -> Match:
    named = _named(heading, wanted)
    others = [
        each.unit
        for each in named
        if (by := conversion(each.unit, wanted)) and (by.inverse or not math.isclose(by.factor, 1))
    ]
    if not others:
        return match
    if in_table and (unit := _of_column(match, heading, named)):
        return match._replace(quantity=match.quantity._replace(unit=unit))
    return match._replace(
        doubt=f"the heading {' '.join(heading.split())[:200]!r} may give {match.printed!r} another unit than {wanted}. "
        f'If that is its unit, write unit = "{others[0]}"; if not, leave `unit` out and give `better`'
    )


@lru_cache(maxsize=4096)
def _named(line: str, wanted: str) -> tuple[_Named, ...]:
    """The units of the same kind as `wanted`."""
    found, is_table = [], bool(_GAP.search(line) or re.search(r"\||[,;]\S", line)) or len(line.split()) == 1
    for token in _TOKEN.finditer(line):
        unit, before, after = token[0].replace("_per_", "/"), line[: token.start()], line[token.end() :]
        title, slash, under = unit.partition("/")
        if slash and _TIMED.search(title + slash):  # `time/us`
            unit, before = under, before + title + "_"
        if not (_SPELLING.fullmatch(unit) and conversion(unit, wanted)):
            continue
        bracketed = before.endswith(("(", "[")) and after.startswith((")", "]"))
        marked = bracketed or (before.endswith("_") and not after.startswith("_"))
        if _ORDINARY.fullmatch(unit):
            # `kernel(s)` is a plural, but `Time(s)` and `time (s)` are times.
            timed = _TIMED.search(before) or re.search(r"(?:^|\W)[(\[]\Z", before)
            counts = marked and bool(timed) and (unit.lower() != "min" or not bracketed or is_table)
        else:
            said = before.lower().endswith(" in ") or bool(_TIMED.search(before))
            counts = marked or is_table or said or "/" in unit or units.parse(unit).is_rate
        if counts:
            found.append(_Named(unit, token.start(), marked))
    return tuple(found)


def _of_column(match: Match, heading: str, named: Sequence[_Named]) -> str:
    """Empty unless every way of telling the figure's column gives one unit."""
    row, at = match.before + match.printed + match.after, len(match.before)
    if max(at, len(heading)) >= MAX_CONTEXT:
        return ""
    heading = re.sub(r"^#", " ", heading)

    def units_in(cell: Span) -> set[str]:
        return {each.unit for each in named if cell[0] <= each.start < cell[1]} or {""}

    found: set[str] = set()
    delimiter = next((each for each in "|\t;," if heading.count(each) == row.count(each) > 0), None)
    ways = [re.compile(f"[^{delimiter}]*(?:[{delimiter}]|$)")] if delimiter else [_CELL, _FIELD]
    spaced = bool(_GAP.search(heading))
    for way in ways if delimiter or spaced or all(each.marked for each in named) else []:
        cells, fields = ([each.span() for each in way.finditer(line)] for line in (heading, row))
        own = next((field for field in fields if field[0] <= at < field[1]), None)
        if not own or len(cells) < 2 or len(_NUMBER.findall(row[own[0] : own[1]].partition("±")[0])) > 1:
            continue
        if len(cells) == len(fields):
            found |= units_in(cells[fields.index(own)])
        elif spaced and "\t" not in heading + row and len(over := _overlapping(own, cells)) == 1:
            found |= units_in(over[0]) - {""} if _overlapping(over[0], fields) == [own] else set()
    # A title, as `Latency (us)` is, over lines with one number each.
    is_title = len(named) == 1 and not (delimiter or spaced) and (named[0].marked or len(heading.split()) == 1)
    if is_title and found <= {""} and len(_NUMBER.findall(row)) == 1 and not _NUMBER.search(heading):
        return named[0].unit if " " not in heading[named[0].start :].strip() else ""
    return found.pop() if len(found) == 1 else ""


def _overlapping(span: Span, others: Sequence[Span]) -> list[Span]:
    return [each for each in others if each[0] < span[1] and span[0] < each[1]]
