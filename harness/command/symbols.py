"""The symbols that tell lines apart, as in `a + b` and `a / b`. Those of a number, a bar or a spinner do not."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from gpubench.harness.record import units

_ZEROS = str.maketrans("123456789", "000000000")
_FIGURE = re.compile(
    rf"(?:(?<![\w)\]])[-+\u2212<>~\u2248])?(?<!\w)\d[\d.,]*(?:[eE][-+]\d+)?(?: ?{units.SPELLING})?"
    rf"|[(\[]{units.SPELLING}[)\]]|\?{units.SPELLING}|--:--(?::--)?"
)
_BAR = re.compile(r"(?<=\[)[-=#<>*+._ \d]{3,}(?=\])|(?<=[|(])[-=#>*+][-=#>*+._ \d]{2,}(?=[|)])")
_RUN = re.compile(r"([-=#*+])\1\1")
_OPERATORS = frozenset("!#$&()*+-/<=>@[\\]^{|}~")
_SPINNER = frozenset("|/-\\")


def of_lines(lines: Sequence[str]) -> list[str]:
    """Each line's. Only the lines together show that `#` is a bar's first step, or `/` a spinner's."""
    outlines = [line.translate(_ZEROS) for line in lines]
    bars = {each for line in set(outlines) for each in _RUN.findall(line)}
    fill = dict.fromkeys(map(ord, bars | ({">"} if bars & {"=", "-"} else set())))
    found = [_symbols(line).translate(fill) for line in outlines]
    kinds = set(found)
    changing = {each for each in set().union(*kinds) if len({kind.count(each) for kind in kinds}) > 1}
    if changing <= _SPINNER and (len(changing) > 2 or "\\" in changing):
        return [each.translate(dict.fromkeys(map(ord, _SPINNER))) for each in found]
    return found


@lru_cache(maxsize=4096)
def _symbols(line: str) -> str:
    rest = _FIGURE.sub(" ", _BAR.sub("", line))
    # Shapes, from U+2500 on, are what bars and spinners are drawn with.
    return "".join(
        each for each in rest if each in _OPERATORS or ("\x7f" < each < "\u2500" and unicodedata.category(each) == "Sm")
    )
