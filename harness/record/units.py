"""Units as programs print them: what each measures, and its size. A library would cost every pod an install."""

import re
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

_TIMES = {
    "ps": 1e-12,
    "ns nsec nsecs nanosecond nanoseconds": 1e-9,
    "us \u00b5s \u03bcs usec usecs \u00b5sec \u03bcsec microsec microsecs microsecond microseconds": 1e-6,
    "ms msec msecs millis millisec millisecs millisecond milliseconds": 1e-3,
    "s sec secs second seconds": 1.0,
    "min mins minute minutes": 60.0,
    "h hr hrs hour hours": 3600.0,
    "day days": 86400.0,
}
SECONDS = {name: size for names, size in _TIMES.items() for name in names.split()}
PREFIXES = {
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
    **{letter: 1e3**power for power, letter in enumerate("KMGTPE", 1)},
    **{word: 1e3**power for power, word in enumerate(("kilo", "mega", "giga", "tera"), 1)},
    **{word: 1e3**power for power, word in enumerate(("thousand", "million", "billion"), 1)},
    "ki": 1024.0,
    "k": 1e3,
}
# What is counted, by its spellings in the singular. Any other word counts itself.
_COUNTED = {
    "byte": "b byte",
    "hash": "h hash hashe",
    "flop": "flop",
    "op": "op iop operation",
    "iteration": "it iter iteration",
    "token": "t tok token",
    "element": "elem element",
    "cycle": "cycle clock tick",
    "joule": "j joule",
    "watt": "w watt",
}
_NOUNS = {spelling: (noun, 1.0) for noun, spellings in _COUNTED.items() for spelling in spellings.split()}
_NOUNS["bit"] = ("byte", 1 / 8)
_PREFIXED = ("byte", "hash", "flop")  # for which people also type `gb/s` and `mh/s`
_LOWER_CASE = {"k": 1e3, "ki": 2.0**10, "m": 1e6, "mi": 2.0**20, "g": 1e9, "gi": 2.0**30, "t": 1e12, "ti": 2.0**40}
_SMALL = {"m": 1e-3, "u": 1e-6, "\u00b5": 1e-6, "\u03bc": 1e-6, "n": 1e-9}
# Rates that are written as one word. `TOPS` is one, and `ops` is a count.
_ONE_WORD = {
    r"(?i:([kmgtpe]?flop)s)": r"\1/s",
    r"([kKMGTPE](?i:i?op)|I?OP)[sS]": r"\1/s",
    r"([kKMGT]?i?B)(?i:ps)": r"\1/s",
    r"((?i:[kmgt]?i?))bps": r"\1bit/s",
    r"([kKMGT]?)(?i:hz)": r"\1cycle/s",
    r"(?i:fps)": "frames/s",
    r"(?i:([qrt])ps)": r"\1/s",
    r"([MGTP])F(?:/s)?": r"\1FLOP/s",
    r"([kKMGT][A-Z]{1,3}P)S": r"\1/s",  # GUPS, MLUPS, GTEPS
}
_PER = re.compile(r"\s*/\s*|\s*\bper\s+")
_REMARK = re.compile(r"(?<=\S)\s*[(\[].*")

# What may be a unit where it follows a number.
SPELLING = (
    r"(?!(?i:w/o|n/a|i/o)\b)"
    r"(?:(?:(?:[kKMGT]|thousand|million|billion) )?(?:[^\W\d]*/|(?:[^\W\d]+ )?per )[^\W\d]+(?:/[^\W\d]+)?"
    rf"|(?![SH]\b)(?i:{'|'.join(sorted(SECONDS, key=len, reverse=True))})"
    r"|(?i:[kmgtp]?i?(?:b|bytes?|bits?|bps)|[kmgtp]?(?:flops?|hz|cycles)|[fqrt]ps)|[kKMGTP](?i:i?ops)|I?OPS"
    r"|[MGTP]F|[kKMGT][A-Z]{1,3}PS|[mu\u00b5\u03bckM]?[JW])(?![^\W\d])"
)


class Unit(NamedTuple):
    of: str  # `second`, `byte`, `hash`...; empty for a bare count
    size: float  # of one, in `of`
    per: tuple[str, ...] = ()
    per_size: float = 1.0

    @property
    def is_time(self) -> bool:
        return self.of == "second"

    @property
    def is_rate(self) -> bool:
        return "second" in self.per

    @property
    def is_known(self) -> bool:
        return self.is_time or self.of in _COUNTED


@lru_cache(maxsize=4096)
def parse(text: str) -> Unit:
    """Any text is a unit of something. The other words of `latency ms` or `GB/s (read)` are left out."""
    top, *under = _PER.split(_spelt_out(text))
    below = [_word(each, may_be_time=True) for each in under]
    per, per_size = tuple(sorted(each.of for each in below)), 1.0
    for each in below:
        per_size *= each.size
    # `MS/s` is megasamples, and `H/s` has no hours in it.
    words = [_word(each, may_be_time="second" not in per and each != "H") for each in top.split() or [""]]
    main = next((each for each in words if each.is_known), words[-1])
    scale = words[0].size if len(words) > 1 and not words[0].of else 1.0
    return Unit(main.of, main.size * scale, per, per_size)


def _spelt_out(text: str) -> str:
    text = _REMARK.sub("", " ".join(text.split()))
    return next((match.expand(rate) for shape, rate in _ONE_WORD.items() if (match := re.fullmatch(shape, text))), text)


def _word(word: str, may_be_time: bool) -> Unit:
    if may_be_time and word.lower() in SECONDS:
        return Unit("second", SECONDS[word.lower()])
    if word in PREFIXES:
        return Unit("", PREFIXES[word])
    word = re.sub(r"^([KMGTPE]i?)b$", r"\1bit", word)
    for prefixes, nouns in (({"": 1.0} | PREFIXES, _COUNTED), (_SMALL, ("joule", "watt")), (_LOWER_CASE, _PREFIXED)):
        for prefix, size in prefixes.items():
            noun, each = _NOUNS.get(_singular(word[len(prefix) :])) or _NOUNS.get(word[len(prefix) :].lower(), ("", 0))
            if word.startswith(prefix) and noun in nouns:
                return Unit(noun, size * each)
    return Unit(_singular(word), 1.0)


def _singular(word: str) -> str:
    return word.lower().removesuffix("s") if len(word) > 2 else word.lower()


def meanings(text: str) -> list[Unit]:
    """Only another unit can tell whether an unknown word has a prefix, as `Mkeys` has and `Keys` has not."""
    unit, word = parse(text), (_PER.split(text.strip())[0].split() or [""])[-1]
    splits = [] if unit.is_known else [each for each in PREFIXES if word.startswith(each) and word not in PREFIXES]
    return [unit, *(unit._replace(of=_singular(word[len(each) :]), size=unit.size * PREFIXES[each]) for each in splits)]


@lru_cache(maxsize=4096)
def factor(printed: str, wanted: str) -> float | None:
    """What a figure in one unit is multiplied by to be in the other; None if they measure different things."""
    for source, target in product(meanings(printed), meanings(wanted)):
        if (source.of, source.per) == (target.of, target.per):
            return source.size / target.size * target.per_size / source.per_size
    return None


def per_dollar(rate: str) -> str:
    """`Mhash/s` buys `Mhash/$`, and `TFLOPS` buys `TFLOP/$`."""
    top, *under = _PER.split(_spelt_out(rate))
    return "/".join([top, *(each for each in under if each.lower() not in SECONDS), "$"])


def direction(text: str) -> Literal["higher", "lower"] | None:
    """Which way is better: known for a rate and for a time, and for nothing else. `ms saved` is no plain time."""
    unit = parse(text)
    if unit.is_rate:
        return "higher"
    one_word = len(_PER.split(_REMARK.sub("", text.strip()))[0].split()) == 1
    return "lower" if one_word and unit.of in ("second", "cycle") else None
