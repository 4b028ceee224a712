"""Finding results in JSON, in a file or among whatever else a program printed."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gpubench.harness.command import samples
from gpubench.harness.command.formats import FORMATS, Format, Printed, UnknownFormat
from gpubench.harness.command.rows import Figure
from gpubench.harness.faults import Failure
from gpubench.text import one_line

MAX_ROWS = 10_000
MAX_BROKEN = 100  # lines that only look like JSON; each costs a pass over the text

_OPENING = re.compile(r'^[ \t]*((?:\[\s*)?\{\s*")', re.MULTILINE)
_KEY_OF_RESULTS = re.compile(r'"(?:case|benchmarks|results|build_commit)"')


def read(text: str, times: Mapping[str, samples.Times]) -> list[Figure]:
    entries: dict[Format, list[Any]] = defaultdict(list)
    for document in _documents(text):
        # Two of the formats have their entries in one list, or a line each.
        for entry in document if isinstance(document, list) else [document]:
            if isinstance(entry, dict) and (known := next((each for each in FORMATS if each.fits(entry)), None)):
                entries[known].append(entry)
    if not entries:
        raise UnknownFormat(f"it holds no results of {', '.join(each.name for each in FORMATS)}")
    figures: list[Figure] = []
    for known, found in entries.items():
        try:
            figures += known.read(found)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
            why = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise Failure(f"it cannot be read as results of {known.name}: {why}") from error
    if len(figures) > MAX_ROWS:
        raise Failure(f"it has more than the limit of {MAX_ROWS} rows")
    for figure in figures:
        figure.case, figure.variant = one_line(figure.case)[:300], one_line(figure.variant)[:200]
        samples.put_in(figure, times)
        figure.samples = [figure.samples[place] for place in samples.kept([each.value for each in figure.samples])]
    return figures


def numbered(figures: list[Figure]) -> list[Figure]:
    """Two results of one name are two rows."""
    seen: Counter[tuple[str, str]] = Counter()
    for figure in figures:
        key = figure.case, figure.variant
        seen[key] += 1
        figure.case += f" #{seen[key]}" if seen[key] > 1 else ""
    return figures


def _documents(text: str) -> Iterator[Any]:
    # Not msgspec, which refuses the NaN that Google Benchmark writes. Only the plain format needs a number's digits.
    decoder = json.JSONDecoder(parse_float=Printed if '"case"' in text else float, strict=False)
    at = broken = 0
    while opening := _OPENING.search(text, at):
        try:
            document, at = decoder.raw_decode(text, opening.start(1))
        except (ValueError, RecursionError) as error:
            at, broken = max(getattr(error, "pos", 0), opening.end()), broken + 1
            if _KEY_OF_RESULTS.search(text, opening.start(), at + 20) or broken > MAX_BROKEN:
                raise UnknownFormat(f"it is not valid JSON: {error}") from error
        else:
            yield document
