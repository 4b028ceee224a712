"""What a metric's pattern matches in a program's output."""

import calendar
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpubench.harness.command import numbers, quantities
from gpubench.harness.command.quantities import Quantity
from gpubench.harness.faults import Failure
from gpubench.harness.record import units

MAX_MATCHES = 10_000  # of one metric in one run of the program
MAX_CONTEXT = 400  # characters of a line that are looked at, on either side of a figure

# A pattern that opens with a repeated class in a group of its own, as `([\d,.]+) GB/s` does.
_OPENING_RUN = re.compile(r"\((?:\?P<\w+>)?(\\[dwS]|\[\^?(?:\\.|[^\\\]])+\])\+\)(?![?*{])")
_LITERAL = re.compile(r"(?:\\s[*+?]?| [*+?])?([\w /]+)(?![?*{])")
# `3D`, `1.5B` and `4bit` are names, though they start as numbers do.
NAME = r"\d+(?:(?:\.\d+)?B|D|bit|d(?! ?\d+h))\b(?!/)"
_WORD = re.compile(
    rf"(?:(?!{NAME})\d\w*|{quantities.NOT_A_NUMBER})(?:/\w+|\s+{units.SPELLING})?|[(\[]{units.SPELLING}[)\]]"
    rf"|\?{units.SPELLING}|(?=[a-fA-F]*\d|\w{{8}})[0-9a-fA-F]{{6,}}\b|({NAME}|\w+)"
)
_DIGITS = re.compile(r"\d+")
_PLUS_MINUS = re.compile(r"(?:±|\+/-) *\Z")
_COUNTER = re.compile(r"(?i)^(it|iter|iteration|step|run|epoch|trial|rep|repeat|round|pass|loop|try|sample)_?\d+$")
_DATE = frozenset([*calendar.month_abbr, *calendar.day_abbr, "AM", "PM"])

Words = tuple[str, ...]  # in their order: `host to device` is not `device to host`


class Match(NamedTuple):
    case: str  # empty without such a group
    variant: str
    answer: str
    quantity: Quantity
    line: int
    before: str  # the rest of its line
    after: str
    printed: str
    lines_above: int = 0  # that the pattern also matched
    lines_below: int = 0
    doubt: str = ""  # why it cannot be read

    @property
    def text(self) -> str:
        return " ".join((self.before + self.printed + self.after).split())

    def wording(self) -> tuple[Words, Words]:
        """The words before and after the figure, without those that name its row."""
        named = words(f"{self.case}, {self.variant}, {self.answer}")
        before, after = (tuple(each for each in words(side) if each not in named) for side in (self.before, self.after))
        return before, after


def matched(pattern: re.Pattern[str], text: str, unit: str) -> list[Match]:
    found: list[Match] = []
    spaced: list[tuple[str, str, str]] = []
    line = counted = 0
    for match in _finditer(pattern, text):
        group, start, end = value_of(match)
        numbers.require_whole(match, group, start, end)
        spaced.append(numbers.spaced(match, start, end))
        line, counted = line + text.count("\n", counted, start) - text.count("\n", start, counted), start
        quantity = _quantity(match, group, start, end, unit)
        if (
            quantity.seconds
            and quantity.start < match.start() < start
            and re.match(" [a-z]", text[match.start() - 1 : start])
        ):
            quantity = quantity._replace(start=start, seconds=0.0)  # the pattern takes `min` for a label
        if (clock := quantities.clock_before(text, quantity)) and not numbers.is_spelt_out(match, group, start - 1):
            raise Failure(
                f"its pattern takes {quantity.number!r} out of {clock + quantity.number!r}; let the group take it "
                "all, as ([\\d:.]+) does, or spell out what stands before the number"
            )
        if _PLUS_MINUS.search(text, max(0, start - 8), start) and not text[match.start() : start].strip():
            raise Failure(f"its pattern takes the {quantity.number!r} after a ±; spell out what stands before it")
        found.append(describe(match, quantity, line, text))
        if len(found) > MAX_MATCHES:
            raise Failure(f"its pattern matches more than the limit of {MAX_MATCHES} times")
    numbers.refuse_spaced(spaced)
    return found


def _quantity(match: re.Match[str], group: int, start: int, end: int, unit: str) -> Quantity:
    """`1s 200ms` is one time, unless the pattern asks for the other part beside its group. `1 s 200 ms` may be two."""
    text = match.string
    part, whole = quantities.at(text, start, end, match.start(group), unit), quantities.in_parts(text, start)
    if not whole:
        return part
    first, last = min(match.start(group), part.start), max(match.end(group), part.end)
    others = [each.start() for each in _DIGITS.finditer(text, whole.start, whole.end)]
    others = [at for at in others if not first <= at < last]
    alone = text[match.start() : whole.start] + text[first:last] + text[whole.end : match.end()]
    if any(match.start() <= at < match.end() for at in others) and not match.re.match(alone):
        return part
    if others and re.search(r"\d [mun\u00b5\u03bc]?s\b|s,", printed := text[whole.start : whole.end]):
        raise Failure(
            f"its pattern takes {part.number!r} out of {printed!r}, which is one time or two; let the group take it "
            "all, or spell out the other beside the group"
        )
    return whole


def _finditer(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """`finditer`, which alone would try every start inside a row of progress dots, in quadratic time.

    Where the opening class fails from the start of a run, it fails from the middle too, so those starts are left out.
    """
    opening = _OPENING_RUN.match(pattern.pattern)
    if not opening or re.search(r"\||\\[1-9]|\(\?P=", pattern.pattern):
        yield from pattern.finditer(text)
        return
    from_starts, end = re.compile(f"(?<!{opening[1]}){pattern.pattern}", pattern.flags), 0
    # Where plain text follows the number, lines without it are passed over at the speed of `find`.
    literal = _LITERAL.match(pattern.pattern, opening.end())
    needle = literal[1] if literal and not re.match(opening[1], "\n") else ""
    while (at := text.find(needle, end)) >= 0:
        while at > end and text[at - 1].isspace():
            at -= 1
        line = max(end, text.rfind("\n", end, at))
        # The last match may have ended in the middle of a run.
        if not (first := pattern.match(text, end) or from_starts.search(text, line)):
            return
        match = pattern.match(text, first.start())  # so that its `re` is the user's own pattern
        assert match
        yield match
        end = match.end()


def value_of(match: re.Match[str]) -> tuple[int, int, int]:
    """The group that holds the figure, and where its number starts and ends."""
    named, text = match.re.groupindex, match.string
    groups = [named["value"]] if "value" in named else set(range(1, match.re.groups + 1)) - set(named.values())
    taken = [
        (each, *quantities.number_span(text, *match.span(each))) for each in sorted(groups) if match[each] is not None
    ]
    if not taken:
        raise Failure(f"its pattern matched {match[0][:80]!r}, but no group holds the number")
    if len(taken) == 1:
        return taken[0]
    first, *others = [each for each in taken if numbers.readings(text[each[1] : each[2]])] or taken[:1]
    # An inner group, such as the fraction in `(\d+(\.\d+)?)`, is part of the outer one.
    if any(start >= match.end(first[0]) for _, start, _ in others):
        raise Failure(f"its pattern takes several numbers from {match[0][:80]!r}; name one (?P<value>...)")
    return first


def describe(match: re.Match[str], quantity: Quantity, line: int, text: str) -> Match:
    """`quantity` is in `text`, which may be the true line for which `match` was made on a stand-in."""
    parts = {name: " ".join(part.split())[:200] for name, part in match.groupdict("").items()}
    if (
        (unit := parts.get("unit"))
        and text is match.string
        and not quantity.start <= match.start("unit") < quantity.end
    ):
        quantity = quantity._replace(suffix=unit) if unit in units.PREFIXES else quantity._replace(unit=unit)
    start, end = quantity.start, quantity.end
    return Match(
        parts.get("case", ""),
        parts.get("variant", ""),
        parts.get("answer", ""),
        quantity,
        line,
        text[max(0, start - MAX_CONTEXT) : start].rpartition("\n")[2],
        text[end : end + MAX_CONTEXT].partition("\n")[0],
        text[start:end],
        text.count("\n", match.start(), start),
        text.count("\n", end, match.end()),
    )


def words(text: str) -> Words:
    """What a line says apart from its numbers, units, checksums and date. `fp16` is a word; `iter16` is `iter`."""
    return _words(tuple(filter(None, _WORD.findall(text))))


@lru_cache(maxsize=4096)
def _words(found: Words) -> Words:
    return tuple(dict.fromkeys(_COUNTER.sub(r"\1", word) for word in found if word not in _DATE))
