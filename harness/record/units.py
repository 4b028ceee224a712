"""Units as programs print them: what each measures, and its size. A library would cost every pod an install."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

_TIMES = {
    "ps picosecond": 1e-12,
    "ns nsec nanosec nanosecond": 1e-9,
    "us \u03bcs usec \u03bcsec microsec microsecond": 1e-6,
    "ms msec millisec millisecond": 1e-3,
    "s sec second": 1.0,
    "min minute": 60.0,
    "h hr hour": 3600.0,
    "day": 86400.0,
}
_SECONDS = {name + plural: size for names, size in _TIMES.items() for name in names.split() for plural in ("", "s")}
_SECONDS = {name: size for name, size in _SECONDS.items() if not name.endswith("ss") and name != "hs"}
_PREFIXES = {"k": 1e3} | {letter: 1e3**power for power, letter in enumerate("KMGTPE", 1)}
_BINARY = {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)} | {"ki": 1024.0}
_WORDS = {"kilo": 1e3, "mega": 1e6, "giga": 1e9, "tera": 1e12, "thousand ": 1e3, "million ": 1e6, "billion ": 1e9}
_SMALL = {"m": 1e-3, "u": 1e-6, "\u03bc": 1e-6, "n": 1e-9}
# What is counted, by each of its spellings. Any other word counts itself.
_COUNTED = {
    "byte": "b byte",
    "bit": "bit",
    "hash": "h hash hashe",
    "flop": "flop",
    "op": "op iop operation",
    "iteration": "it iter iteration",
    "token": "t tok token",
    "frame": "f frame",
    "query": "q query querie",
    "request": "r req request",
    "element": "elem element",
    "cycle": "cycle clock tick",
    "joule": "j joule",
    "watt": "w watt",
}
_NOUNS = {spelling: noun for noun, spellings in _COUNTED.items() for spelling in spellings.split()}
# Rates that are written as one word.
_ONE_WORD = re.compile(r"(.*?(?:flop|op))s|(.{0,2}?[bfqrt])ps|(.?)hz", re.IGNORECASE)
_PER = re.compile(r"\s*/\s*|\s+per\s+")
_REMARK = re.compile(r"\s*[(\[].*[)\]]\s*$")


class Unit(NamedTuple):
    of: str  # `second`, `byte`, `hash`...; empty for a bare count
    per: str  # empty if it is no ratio
    size: float  # in `of` for each `per`

    def like(self, other: "Unit") -> bool:
        return (self.of, self.per) == (other.of, other.per)

    @property
    def is_time(self) -> bool:
        return self.of == "second" and self.per != "second"

    @property
    def is_rate(self) -> bool:
        return self.per == "second" and self.of != "second"


@lru_cache(maxsize=4096)
def parse(text: str) -> Unit:
    """Any text is a unit of something. A remark such as the one in `ms (p99)` is left out."""
    top, *under = _PER.split(_REMARK.sub("", " ".join(text.replace("\u00b5", "\u03bc").split())))
    if (word := _ONE_WORD.fullmatch(top)) and not under and _is_rate_word(word):
        top, under = word[1] or word[2] or f"{word[3]}cycle", ["s"]
    lower = [_time(each) or (each.casefold().removesuffix("s"), 1.0) for each in under]
    # `MS/s` is megasamples, and `GH/s` has no hours in it.
    is_rate = any(name == "second" for name, _ in lower)
    of, size = (_time(top) if not is_rate and not re.fullmatch("[kKMGTPE]?H", top) else None) or _counted(top)
    for _, each in lower:
        size /= each
    per = sorted((_NOUNS.get(name, name) for name, _ in lower), key=lambda name: name != "second")
    return Unit(" per ".join([of, *per[1:]]) if is_rate else of, per[0] if is_rate else " per ".join(per), size)


def _is_rate_word(word: re.Match[str]) -> bool:
    """`TOPS` and `GFlops` are rates; `loops` and `ops` are counts."""
    return not word[1] or bool(re.fullmatch(r"(?i:.?flop)|[kKMGTPE](?i:i?op)|I?OP", word[1]))


def _time(word: str) -> tuple[str, float] | None:
    return ("second", _SECONDS[word.casefold()]) if word.casefold() in _SECONDS else None


def _counted(word: str) -> tuple[str, float]:
    if bits := re.fullmatch(r"([kKMGTPE]i?)?b", word):
        return "bit", (_PREFIXES | _BINARY).get(bits[1], 1.0)
    if noun := _noun(word) if word not in _PREFIXES else None:
        return noun, 1.0
    for prefix, size in (_BINARY | _PREFIXES).items():
        rest = word.removeprefix(prefix).lstrip()
        if word.startswith(prefix) and _takes_prefix(prefix, rest):
            return _noun(rest) or rest.casefold().removesuffix("s"), size
    for prefix, size in _WORDS.items():
        if word.casefold().startswith(prefix):
            return _counted(word[len(prefix) :])[0], size
    first, noun = word[:1], _noun(word[1:])
    if first in _SMALL and noun in ("joule", "watt"):
        return noun, _SMALL[first]
    if first in "mgt" and noun in ("byte", "bit", "hash", "flop", "cycle"):  # `gb/s` and `mh/s`, as people type them
        return noun, _PREFIXES[first.upper()]
    return word.casefold().removesuffix("s"), 1.0


def _noun(word: str) -> str | None:
    return _NOUNS.get(word.casefold()) or _NOUNS.get(word.casefold().removesuffix("s"))


def _takes_prefix(prefix: str, rest: str) -> bool:
    """`Mkeys` has a prefix, and `Keys` has none."""
    return not rest or bool(_noun(rest)) or rest.casefold().removesuffix("s") in _PLAIN_NOUNS


_PLAIN_NOUNS = ("key", "sample", "item", "image", "img", "pixel", "ray", "sol", "cell", "event", "row", "step", "up")


def factor(printed: str, wanted: str) -> float | None:
    """What a figure in one unit is multiplied by to be in the other; None if they measure different things."""
    source, target = parse(printed), parse(wanted)
    return source.size / target.size if source.like(target) else None


def direction(text: str) -> Literal["higher", "lower"] | None:
    """Which way is better: known for a rate and for a time, and for nothing else."""
    unit = parse(text)
    if unit.is_rate:
        return "higher"
    return "lower" if unit.is_time or unit.of == "cycle" else None
