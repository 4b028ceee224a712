"""The `region` setting: countries by their ISO 3166 codes, and groups of them."""

import re

from gpubench.errors import GpubenchError, unknown
from gpubench.text import plain

_EU = "AT BE BG CY CZ DE DK EE ES FI FR GR HR HU IE IT LT LU LV MT NL PL PT RO SE SI SK"
GROUPS = {
    "eu": _EU,
    "europe": f"{_EU} AD AL BA CH GB IS LI MC MD ME MK NO RS SM UA",
    "north-america": "CA MX US",
    "south-america": "AR BO BR CL CO EC GY PE PY SR UY VE",
    "asia": "AE AM AZ BD BH CN GE HK ID IL IN JO JP KG KH KR KW KZ LK MN MO MY NP OM PH PK QA SA SG TH TR TW UZ VN",
    "oceania": "AU NZ",
    "africa": "DZ EG ET GH KE MA MU NG RW SN TN TZ UG ZA",
}
_SPELLINGS = {plain(group): group for group in GROUPS} | {"uk": "GB", "usa": "US"}


def checked(words: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_one, words)))


def countries(region: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted({code for each in region for code in GROUPS.get(each, each).split()}))


def _one(word: str) -> str:
    if plain(word) in _SPELLINGS:
        return _SPELLINGS[plain(word)]
    if re.fullmatch("[A-Za-z]{2}", word):
        return word.upper()
    raise GpubenchError(f"{unknown('region', word[:80], GROUPS)} Name a country by its two letters, such as US or DE.")
