"""A number with what is printed around it: `1.4 s`, `1.2k items/s`, `1m3.2s`, `(us): 900`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpubench.harness.command.numbers import GROUPING, SIGN, Number
from gpubench.harness.faults import Failure
from gpubench.harness.record import units

NOT_A_NUMBER = r"[-+]?(?i:nan(?:\(\w+\))?|inf(?:inity)?)(?:(?!\w)|(?=[kMGTmun]?(?:s|i?B/s)\b))"
_NUMBER = rf"{SIGN}?(?<![\w.])(?:\d+(?:[.,{GROUPING}]\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
_PART = r" ?(?:(?:d|h|hrs?|m|min) ?|(?:days?|hours?|mins?|minutes?),? (?:and )?)"
_LARGER = rf"(?:\d+{_PART}){{1,3}}"  # the `1m` of `1m3.2s`
_LAST_PART = r"(?= ?(?:s|secs?|seconds?|m|mins?|minutes?)\b)"
_CLOCK = r"(?:\d+:){1,2}(?=[0-5]\d(?!\d))"  # the `1:` of `1:03.2`
_LEADING = rf"[(\[](?P<leading>{units.SPELLING})[)\]][ \t:=]*"
# A lone letter after a space is a prefix only at the end of a field: `M 1024` is a matrix's size.
_SUFFIX = r"(?:[kKMGT]i?| [kKMGT]i?(?= *(?:[,;)|]|$))| (?:thousand|million|billion))(?![\w/])"
# In `avg 12 min 10 max 14`, `min` is a label.
_LABEL = r"[ \t]+(?:\w+=|min:|min +[-\d.]+ *(?:[,;|)]|$|(?:[mun]s|max|avg|mean|med|std)))"
_ERROR = r" *(?:±|\+/?-) *[\d.,]+(?:[eE][-+]?\d+)?"  # between a number and its unit
_FIELD = rf" *[(\[,;|] *(?={units.SPELLING} *(?:[)\],;|]|$))"  # opens a field that holds only the unit
_AFTER = (
    rf"(?!{_LABEL})(?P<suffix>{_SUFFIX})?"
    rf"(?:(?:{_ERROR})?(?:{_FIELD}|[ \t\u00a0\u202f]{{0,8}})(?P<unit>{units.SPELLING})|(?P<minutes>m)\b)?"
)

ANY = re.compile(
    rf"(?:{_LEADING})?(?P<number>(?<![\w.]){_LARGER}\d+(?:[.,]\d+)?{_LAST_PART}"
    rf"|{_NUMBER}|(?<!\w){NOT_A_NUMBER})(?:{_AFTER})?",
    re.MULTILINE,
)
_AFTER_NUMBER = re.compile(_AFTER, re.MULTILINE)
_WORD_AFTER = re.compile(r" ?([^\W\d]+)\b(?![:=])")
_BEFORE_NUMBER = re.compile(rf"{_LEADING}\Z")
_SINCE_NUMBER = re.compile(rf"(?<![\w.])\d[\w.,]*(?:\W{{0,2}}{units.SPELLING}(?![=/]))?")
# A unit that is also an ordinary word, as in `kernel(s)`, `min:` and `gives us`, must not be taken for one.
_NAMED = re.compile(
    rf"[(\[]((?<= .)s|(?![a-z]\W|min\W){units.SPELLING})[)\]]"
    r"|(?<![^\W_])(?<!/)(?<!per_)(?<!per )(?:([^\W\d_]+(?:/|_per_)[^\W\d_]+)(?![\w/])"
    rf"|(?!(?i:mins?|second|hours?|days?|ps|flops|bytes|bits|[a-z])\b)({units.SPELLING}) *[:=]\W*\Z"
    r"|((?<=_)[mun]?s|(?i:[kmgtp]flops))\W*\Z)"
)
_LARGER_BEFORE = re.compile(rf"(?<![\w.]){_LARGER}\Z")
_SMALLER_AFTER = re.compile(rf"(?:{_PART}\d+(?:[.,]\d+)?){{1,3}}{_LAST_PART}")
_CLOCK_BEFORE = re.compile(r"(?<![\w.:#])(?:\d+:){1,2}\Z")
_CAPTURE = re.compile(rf"(?:{_LARGER}(?=\d)|{_CLOCK})?(?P<number>.*?\d)[.,]?\s*(?:[^\W\d][^\d]*)?", re.DOTALL)
_FINE = (
    "s|secs?|seconds?",
    "ms|msecs?|milliseconds?",
    "[u\u00b5\u03bc]s|usecs?|microseconds?",
    "ns|nsecs?|nanoseconds?",
)
# A unit, where a count of a finer one follows. The `120ms/step` of `12s 120ms/step` is none.
_BEFORE_FINER = "|".join(
    rf"{larger}(?=\d{{1,3}}(?:\.\d+)? ?(?:{'|'.join(_FINE[max(1, index) :])})(?![^\W\d]|/| per ))"
    for index, larger in enumerate(["[hm] ?", *(rf" ?(?:{each})(?:,? and |,? )?" for each in _FINE[:-1])])
)
_IN_PARTS = re.compile(
    rf"(?<![\w.])(?<!\d,)(?P<larger>(?:\d+{_PART}){{0,3}}(?:\d+(?:{_BEFORE_FINER})){{1,3}})"
    r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[^\W\d]+)"
)
_MAY_BE_IN_PARTS = re.compile(r"[cdhms],? ?\d{1,3}(?:\.\d+)? ?[mun\u00b5\u03bc]")
_PARTS = {"d": 86400.0, "h": 3600.0, "m": 60.0}
_REACH = 40


class Quantity(NamedTuple):
    number: str
    start: int  # of all of it, in the text
    end: int
    unit: str = ""
    suffix: str = ""  # the `k` of `1.2k`
    seconds: float = 0.0  # in the larger parts of a time

    @property
    def is_nan(self) -> bool:
        return not self.number[-1:].isdigit() and bool(re.fullmatch(NOT_A_NUMBER, self.number))


def number_span(text: str, start: int, end: int) -> tuple[int, int]:
    """The number in a capture that may also hold spaces, punctuation, a unit or the minutes of a time."""
    capture = text[start:end]
    start, capture = start + len(capture) - len(capture.lstrip()), capture.strip()
    if len(capture) < 100 and (match := _CAPTURE.fullmatch(capture)):
        return start + match.start("number"), start + match.end("number")
    return start, start + len(capture.rstrip(".,"))


def at(text: str, start: int, end: int, captured_from: int, wanted: str) -> Quantity:
    """The quantity whose number, or one of whose numbers, is `text[start:end]`. `wanted` is the metric's unit."""
    if smaller := _SMALLER_AFTER.match(text, end):
        end = smaller.end()
        start = end - len(re.split("[ a-z]", smaller[0])[-1])
    after = _AFTER_NUMBER.match(text, end, end + 2 * _REACH)
    suffix, unit = (after["suffix"] or "", after["unit"] or (after["minutes"] and "m") or "") if after else ("", "")
    found = Quantity(text[start:end], start, after.end() if after else end, unit, suffix.strip())
    word = None if unit or suffix or units.parse(wanted).is_known else _WORD_AFTER.match(text, end, end + _REACH)
    if word and units.factor(word[1], wanted):
        return found._replace(end=word.end(), unit=word[1])  # a word that only the metric knows, such as `Mkeys`
    near = max(0, start - _REACH)
    if captured_from < start and (clock := _CLOCK_BEFORE.search(text, captured_from, start)):
        seconds = sum(int(each) * 60.0**power for power, each in enumerate(reversed(clock[0].split(":")[:-1]), 1))
        found = found._replace(start=clock.start(), seconds=seconds, unit="s")
    smallest = "min" if found.unit == "m" else found.unit
    if units.SECONDS.get(smallest) in (1, 60) and (larger := _LARGER_BEFORE.search(text, near, found.start)):
        seconds = sum(int(count) * _PARTS[name] for count, name in re.findall(r"(\d+) ?([dhm])", larger[0]))
        return found._replace(start=larger.start(), seconds=found.seconds + seconds, unit=smallest)
    if found.unit:
        return found
    if leading := _BEFORE_NUMBER.search(text, near, start):
        return found._replace(start=leading.start(), unit=leading["leading"])
    # In `time (us) of add: 9` and `time_us=9`, the words since the last number say what this one is.
    label = _SINCE_NUMBER.split(text[max(0, start - 2 * _REACH) : start].rpartition("\n")[2])[-1]
    return found._replace(unit=next(reversed(_named_in(label, wanted)), ""))


def in_parts(text: str, place: int) -> Quantity | None:
    """The time such as `1s 200ms`, which ends in a part of a second, that has a digit at `place`."""
    near = max(0, place - 2 * _REACH), place + 2 * _REACH
    for found in _IN_PARTS.finditer(text, *near) if _MAY_BE_IN_PARTS.search(text, *near) else ():
        if found.start() <= place < found.end():
            parts = re.findall(r"(\d+) ?([^\W\d]+)", found["larger"])
            seconds = sum(int(count) * (units.SECONDS.get(name) or _PARTS[name[0]]) for count, name in parts)
            return Quantity(found["number"], *found.span(), found["unit"], seconds=seconds)
    return None


@lru_cache(maxsize=4096)
def _named_in(label: str, wanted: str) -> tuple[str, ...]:
    """The units of the same kind as `wanted` that a label names."""
    spelt = (each.replace("_per_", "/") for match in _NAMED.finditer(label) for each in match.groups() if each)
    return tuple(each for each in spelt if wanted and units.factor(each, wanted))


def every(line: str, wanted: str) -> list[Quantity]:
    spans = (number_span(line, *match.span("number")) for match in ANY.finditer(line))
    return list(dict.fromkeys(in_parts(line, start) or at(line, start, end, start, wanted) for start, end in spans))


def clock_before(text: str, quantity: Quantity) -> str:
    """The `1:` of `1:03.2`, where the rest was taken for the whole."""
    if quantity.seconds or quantity.unit not in ("", "s") or not re.match(r"[0-5]\d(?!\d)", quantity.number):
        return ""
    clock = _CLOCK_BEFORE.search(text, max(0, quantity.start - _REACH), quantity.start)
    return clock[0] if clock and clock[0].strip("0:") else ""


class Conversion(NamedTuple):
    factor: float
    inverse: bool = False  # `s/it` for `it/s`, as progress bars print a slow loop


@lru_cache(maxsize=4096)
def conversion(printed: str, wanted: str) -> Conversion | None:
    """More lenient than `units.factor`, since the user has said that these lines hold the metric."""
    if printed == "m":
        printed = "min"
    if (exact := units.factor(printed, wanted)) is not None:
        return Conversion(exact)
    source, target = units.parse(printed), units.parse(wanted)
    if source.is_time and target.is_time:  # `ms/step` for `us`
        return Conversion(source.size / target.size)
    if source.is_rate and target.is_rate and not source.of and source.per == target.per:  # `Gi/s` for `GB/s`
        return Conversion(source.size / _prefix(wanted) * target.per_size / source.per_size)
    if source.per == (target.of,) and target.per == (source.of,):
        return Conversion(source.per_size * target.per_size / source.size / target.size, inverse=True)
    return None


def convert(quantities: Sequence[Quantity], numbers: Sequence[Number], unit: str) -> tuple[list[Number], str | None]:
    """In `unit`. Also returns the printed unit where it could not be converted, and is taken for another name of it."""
    foreign = sorted({each.unit for each in quantities if each.unit and not conversion(each.unit, unit)})
    if foreign and (len({each.unit for each in quantities} - {""}) > 1 or _conflicts(foreign[0], unit)):
        raise Failure(f"a figure is printed in {foreign[0]!r}, which cannot be converted to its unit {unit!r}")
    prefix = 1.0 if units.parse(unit).is_time else _prefix(unit)
    mixed = any(not each.suffix and not each.unit for each in quantities)
    converted = []
    for quantity, (value, step) in zip(quantities, numbers, strict=True):
        scale = units.PREFIXES.get(quantity.suffix, 1.0)
        if quantity.suffix and not quantity.unit and prefix != 1:
            if mixed or scale < prefix / 1.1:
                raise Failure(
                    f"in {quantity.number + quantity.suffix!r}, {quantity.suffix} could multiply the unit {unit!r} "
                    "or replace its prefix; give the metric a unit without a prefix"
                )
            # Beside `MiB`, a bare `G` is binary too.
            scale = units.PREFIXES.get(quantity.suffix + "i" * (prefix % 5 != 0), scale) / prefix
        value = value * scale + quantity.seconds / units.SECONDS.get(quantity.unit, 1.0)
        by = (quantity.unit and conversion(quantity.unit, unit)) or Conversion(1.0)
        if by.inverse and value:
            value, step = 1 / value, step / value / value
        converted.append(Number(_tidy(value * by.factor), _tidy(step * scale * by.factor)))
    return converted, foreign[0] if foreign else None


def _tidy(value: float) -> float:
    """1.02 ms is 1020 us, and not 1019.9999999999999."""
    return float(f"{value:.15g}")


def _prefix(unit: str) -> float:
    """Of an unknown word, `Mkeys` is taken to have one and `Tokens` none: k, M and G are rarely its first letter."""
    first, *split = units.meanings(unit)
    return split[-1].size if split and re.match("[MG]|k(?!e)", unit) else first.size


def _conflicts(printed: str, wanted: str) -> bool:
    """`samples/s` may be another name for `images/s`. `ms` is none for `GB/s`, nor `ksol/s` for `Mhash/s`."""
    source, target = units.parse(printed), units.parse(wanted)
    if not (target.is_known or target.is_rate) or (target.is_time and len(printed) == 1):  # `time 12 B 32`
        return False
    if source.is_rate and target.is_rate:
        physical = {source.of, target.of} <= {"byte", "flop", "hash"}
        return physical or (_prefix(printed), source.per_size) != (_prefix(wanted), target.per_size)
    return source.is_known or source.is_rate
