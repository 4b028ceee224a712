"""Numbers as programs print them. Nothing here guesses: an unclear number is an error that names the fix."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from gpubench.harness.faults import Failure

# Marks that can only separate thousands. A plain space also separates columns: see `refuse_spaced`.
GROUPING = "_'\u2019\u00a0\u2009\u202f"
MINUS = "\u2212\u2013"
# A hyphen that joins a number to a word, or to another number, is no sign.
SIGN = rf"(?:(?<![\w.)\]-])[-+{MINUS}]|\u2212)"
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)"
        rf"(?:[1-9]\d{{0,2}}(?P<mark>[{thousands}{GROUPING} ])(?:\d{{2,3}}(?P=mark))*\d{{3}}|\d*)"
        rf"(?:[{decimal}]\d+)?(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for decimal, thousands in (".,", ",.")
}
_BEFORE = re.compile(rf"(?:(?!\+){SIGN})?(?:\d+[.,{GROUPING}]|\d+[eE][-+]?)*\d*\Z")
_AFTER = re.compile(rf"\d*(?:[.,{GROUPING}]\d+)*(?:[eE][-+]?\d+)?")
_POWER = re.compile(r"[dD][-+]\d\d\b| ?[x*\u00d7] ?10(?:(?:\^|\*\*)\S+|[\u00b2\u00b3\u00b9\u2070-\u207b]+)")
_SPACED_BEFORE = re.compile(r"(?<![\w.,#/-])(?<!\d:)\d+ \Z")
_SPACED_AFTER = re.compile(r" \d+(?:[.,]\d+)?")
_HYPHENS = str.maketrans(MINUS, "--")
_REACH = 32  # characters on either side of a number that may be part of it


class Number(NamedTuple):
    value: float
    step: float  # of its last digit


def readings(number: str) -> dict[str, str]:
    """A number as Python would write it, if it has a decimal point and if it has a decimal comma."""
    number = number.translate(_HYPHENS)
    found = {}
    for decimal, shape in _NUMBER.items():
        if len(number) <= 64 and (match := shape.fullmatch(number)):
            plain = (number.replace(match["mark"], "") if match["mark"] else number).replace(decimal, ".")
            if math.isfinite(float(plain)):
                found[decimal] = plain
    return found


def of_text(plain: str) -> Number:
    """From a finite number as Python or JSON writes it."""
    exponent = Decimal(plain).as_tuple().exponent if len(plain.lower().partition("e")[2]) < 6 else 0
    return Number(float(plain), 10.0 ** min(300, int(exponent)))


def parse_numbers(numbers: Sequence[str], decimal: str | None = None) -> list[Number]:
    """One program writes all of a metric's numbers one way, so `987.5` settles what `1,234` means."""
    meanings = [readings(number) for number in numbers]
    marks = {decimal} if decimal else set(_NUMBER)
    for number, meaning in zip(numbers, meanings, strict=True):
        if not meaning:
            raise Failure(f"{number[:80]!r} is not a number")
        marks &= meaning.keys()
        if not marks:
            against = f'decimal = "{decimal}"' if decimal else "the decimal mark of the numbers before it"
            raise Failure(f"{number!r} does not fit {against}")
    for number, meaning in zip(numbers, meanings, strict=True):
        # A lone point is a decimal point, as C and Python print it. A lone comma could be either.
        if len(marks) > 1 and "," in number:
            raise Failure(
                f'{number!r} could be {meaning["."]} or {meaning[","]}; add decimal = "." (for the first) '
                'or decimal = "," to the metric'
            )
    return [of_text(meaning["." if "." in marks else ","]) for meaning in meanings]


def spaced(match: re.Match[str], start: int, end: int) -> tuple[str, str, str]:
    """The number, between the digits that stand one space away and that the pattern does not ask for."""
    text = match.string

    def stray(found: re.Match[str] | None) -> str:
        if not found:
            return ""
        inside = match.start() <= found.start() and found.end() <= match.end()
        without = text[match.start() : found.start()] + text[found.end() : match.end()]
        return "" if inside and not match.re.match(without) else found[0]

    near = start > 1 and text[start - 2].isdigit()
    before = _SPACED_BEFORE.search(text, max(0, start - _REACH), start) if near else None
    return stray(before), text[start:end], stray(_SPACED_AFTER.match(text, end, end + _REACH))


def refuse_spaced(found: Sequence[tuple[str, str, str]]) -> None:
    """`1 234.5` is one number or two columns. One program prints one way, so `64 98.5` or `1234.5` settles it."""
    if any(re.match(r"[-+]?\d{4}", number) for _, number, _ in found):
        return
    for side in (slice(0, 2), slice(1, 3)):
        pairs = [(each[1], whole) for each in found if (whole := "".join(each[side])) != each[1]]
        if pairs and all(readings(whole) for _, whole in pairs):
            number, whole = pairs[0]
            raise Failure(
                f"its pattern takes {number!r} out of {whole!r}, which is one number or two columns; let the group "
                "take it all, as (\\d[\\d ,.]*) does, or spell out the other column, as \\d+ ([\\d,.]+) does"
            )


def require_whole(match: re.Match[str], group: int, start: int, end: int) -> None:
    """`([0-9.]+)` finds 234.5 in `1,234.5`: refuse a capture that is only part of the number that was printed."""
    text, number = match.string, match.string[start:end]
    before = "" if text[start - 1 : start] in " \n" else _taken(_BEFORE.search(text, max(0, start - _REACH), start))
    after = _taken(_AFTER.match(text, end, end + _REACH))
    before = "" if before and is_spelt_out(match, group, start - 1) else before
    after = "" if after and is_spelt_out(match, group, end) else after
    if power := _POWER.match(text, end):
        raise Failure(f"its pattern takes {number!r} out of {number + power[0]!r}; have the program print it as 1.2e9")
    sign = before[-1:] if before[-1:] in ("-", *MINUS) else ""
    for whole in (before + number + after, before + number, number + after, sign + number):
        if whole != number and readings(whole):
            raise Failure(
                f"its pattern takes {number!r} out of {whole!r}; let the group take it all, as ([-+\\d,.e]+) does, "
                "or spell out what stands beside the number"
            )


def _taken(match: re.Match[str] | None) -> str:
    return match[0] if match else ""


def is_spelt_out(match: re.Match[str], group: int, place: int) -> bool:
    """Whether the pattern needs the mark at `place`, as it needs the comma between two fields."""
    text, offset = match.string, max(0, match.start() - _REACH)
    if text[place].isdigit() or not match.start() <= place < match.end():
        return False
    changed = match.re.match(f"{text[offset:place]}\0{text[place + 1 : match.end() + _REACH]}", match.start() - offset)
    return changed is None or changed.start(group) != match.start(group) - offset
