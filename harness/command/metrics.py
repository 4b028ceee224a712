"""Numbers out of a program's output. Nothing here guesses: an unclear number is an error that names the fix."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubench.harness.faults import Failure, Mismatch
from gpubench.harness.record.schema import Measurement, Status, better_for
from gpubench.harness.spec.manifest import Manifest
from gpubench.harness.spec.metric import Metric

MAX_MATCHES = 10_000  # of one metric in one run of the program
MAX_CASES = 1000

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufeff]")

# Marks that can only separate thousands. A plain space also separates columns: see `_refuse_spaced`.
_GROUPING = "_'\u2019\u00a0\u2009\u202f"
_MINUS = "\u2212"
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)"
        rf"(?:[1-9]\d{{0,2}}(?P<mark>[{thousands}{_GROUPING} ])(?:\d{{2,3}}(?P=mark))*\d{{3}}|\d*)"
        rf"(?:[{decimal}]\d+)?(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for decimal, thousands in (".,", ",.")
}
_BEFORE = re.compile(rf"(?:(?<![^\s=:(\[])[-{_MINUS}])?(?:\d+[.,{_GROUPING}]|\d+[eE][-+]?)*\d*\Z")
_AFTER = re.compile(rf"\A\d*(?:[.,{_GROUPING}]\d+)*(?:[eE][-+]?\d+)?")
_SPACED_BEFORE = re.compile(r"(?<![\w.,#/-])(?<!\d:)\d+ \Z")
_SPACED_AFTER = re.compile(r" \d+(?:[.,]\d+)?")
# A pattern that opens with a repeated class in a group of its own, as `([\d,.]+) GB/s` does.
_OPENING_RUN = re.compile(r"\((?:\?P<\w+>)?(\\[dwS]|\[\^?(?:\\.|[^\\\]])+\])\+\)(?![?*{])")


class Match(NamedTuple):
    case: str  # empty without a group named `case`
    number: str
    answer: str | None
    time: float


def visible(output: bytes | bytearray) -> str:
    """The text that a terminal would be left showing: no colours, and only the last state of a progress bar."""
    text = _CONTROLS.sub("", _ESCAPES.sub("", output.decode("utf-8-sig", errors="replace")))
    if text.endswith("\r") and "\n" not in text:  # CR is its only line end
        return text.replace("\r", "\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def require_pass(line: str, text: str) -> None:
    """`0 errors` is not found in `10 errors`, nor `errors: 0` in `errors: 0.5`."""
    words = r"\s+".join(map(re.escape, line.split()))
    before = r"(?<!\w)" if line[0].isalnum() else ""
    after = r"(?![.,]?\d)" if line[-1].isdigit() else ""
    if not words or not re.search(before + words + after, text):
        raise Mismatch(f"the output lacks the `pass` line {line!r}")


def readings(number: str) -> dict[str, float]:
    """What a number means with a decimal point and with a decimal comma, where it is well formed."""
    number = number.replace(_MINUS, "-")
    found = {}
    for decimal, shape in _NUMBER.items():
        if len(number) <= 64 and (match := shape.fullmatch(number)):
            value = float((number.replace(match["mark"], "") if match["mark"] else number).replace(decimal, "."))
            if math.isfinite(value):
                found[decimal] = value
    return found


def parse_numbers(numbers: Sequence[str], decimal: str | None = None) -> list[float]:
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
                f'{number!r} could be {meaning["."]:g} or {meaning[","]:g}; add decimal = "." (for the first) '
                'or decimal = "," to the metric'
            )
    return [meaning["." if "." in marks else ","] for meaning in meanings]


def find(metric: Metric, text: str, time: float) -> list[Match]:
    """Every match in the visible output of one run."""
    pattern = re.compile(metric.pattern, re.MULTILINE)
    named = pattern.groupindex
    unnamed = [index for index in range(1, pattern.groups + 1) if index not in named.values()]
    others = [index for name, index in named.items() if name not in ("case", "answer")]
    groups = [named["value"]] if "value" in named else unnamed or others
    found: list[Match] = []
    spaced: list[tuple[str, str, str]] = []
    for match in _matches(pattern, text):
        taken = [index for index in groups if match[index] is not None]
        if not taken:
            raise Failure(f"its pattern matched {match[0][:80]!r}, but no group holds the number")
        numeric = [index for index in taken if readings(_trimmed(match[index]))] or taken[:1]
        # An inner group, such as the fraction in `(\d+(\.\d+)?)`, is part of the outer one.
        numeric[1:] = [index for index in numeric[1:] if match.start(index) >= match.end(numeric[0])]
        if len(numeric) > 1:
            raise Failure(f"its pattern takes several numbers from {match[0][:80]!r}; name one (?P<value>...)")
        number = _whole_number(match, numeric[0])
        spaced.append(_spaced(match, numeric[0]))
        parts = {name: " ".join(part.split())[:200] for name, part in match.groupdict("").items()}
        found.append(Match(parts.get("case", ""), number, parts.get("answer") or None, time))
        if len(found) > MAX_MATCHES:
            raise Failure(f"its pattern matches more than the limit of {MAX_MATCHES} times")
    if not found:
        raise Failure(f"its pattern `{metric.pattern}` matches nothing in the output")
    _refuse_spaced(spaced)
    return found


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """`finditer`, which alone would try every start inside a row of progress dots, in quadratic time.

    Where the opening class fails from the start of a run, it fails from the middle too, so those starts are left out.
    """
    opening = _OPENING_RUN.match(pattern.pattern)
    if not opening or re.search(r"\||\\[1-9]|\(\?P=", pattern.pattern):
        yield from pattern.finditer(text)
        return
    from_starts, end = re.compile(f"(?<!{opening[1]}){pattern.pattern}", pattern.flags), 0
    # The last match may have ended in the middle of a run.
    while first := pattern.match(text, end) or from_starts.search(text, end):
        match = pattern.match(text, first.start())  # so that its `re` is the user's own pattern
        assert match
        yield match
        end = match.end()


def _trimmed(capture: str) -> str:
    return capture.strip().rstrip(".,")  # `[\d,.]+` also takes the punctuation after a number


def _span(match: re.Match[str], group: int) -> tuple[int, int]:
    number = _trimmed(match[group])
    start = match.string.index(number, match.start(group))
    return start, start + len(number)


def _spaced(match: re.Match[str], group: int) -> tuple[str, str, str]:
    """The number, between the digits that stand one space away and that the pattern does not ask for."""
    text, (start, end) = match.string, _span(match, group)

    def stray(found: re.Match[str] | None) -> str:
        if not found:
            return ""
        inside = match.start() <= found.start() and found.end() <= match.end()
        without = text[match.start() : found.start()] + text[found.end() : match.end()]
        return "" if inside and not match.re.match(without) else found[0]

    before, after = _SPACED_BEFORE.search(text, max(0, start - 32), start), _SPACED_AFTER.match(text, end, end + 32)
    return stray(before), text[start:end], stray(after)


def _refuse_spaced(found: Sequence[tuple[str, str, str]]) -> None:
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


def _whole_number(match: re.Match[str], group: int) -> str:
    """`([0-9.]+)` finds 234.5 in `1,234.5`: refuse a capture that is only part of the number that was printed."""
    text, (start, end) = match.string, _span(match, group)
    number = text[start:end]
    before = "".join(_BEFORE.findall(text[max(0, start - 32) : start]))
    after = "".join(_AFTER.findall(text[end : end + 32]))
    before = "" if before and _spelt_out(match, group, start - 1) else before
    after = "" if after and _spelt_out(match, group, end) else after
    for whole in (before + number + after, before + number, number + after):
        if whole != number and readings(whole):
            raise Failure(
                f"its pattern takes {number!r} out of {whole!r}; let the group take it all, as ([-+\\d,.e]+) does, "
                "or spell out what stands beside the number"
            )
    return number


def _spelt_out(match: re.Match[str], group: int, place: int) -> bool:
    """Whether the pattern needs the mark at `place`, as it needs the comma between two fields."""
    text, offset = match.string, max(0, match.start() - 32)
    if text[place].isdigit() or not match.start() <= place < match.end():
        return False
    changed = match.re.match(f"{text[offset:place]}\0{text[place + 1 : match.end() + 32]}", match.start() - offset)
    return changed is None or changed.start(group) != match.start(group) - offset


def measure(manifest: Manifest, metric: Metric, runs: Sequence[Sequence[Match]]) -> list[Measurement]:
    """A row for each case, from the matches of every run of the program."""
    matches = [match for run in runs for match in run]
    values = iter(parse_numbers([match.number for match in matches], metric.decimal))
    cases: dict[str, list[tuple[int, Match, float]]] = defaultdict(list)
    for index, run in enumerate(runs):
        for match in run:
            cases[match.case].append((index, match, next(values)))
    if len(cases) > MAX_CASES:
        raise Failure(f"its group `case` makes more than the limit of {MAX_CASES} rows")
    several = sum(each.cases_from_output for each in manifest.metrics) > 1
    taken = {each.name for each in manifest.metrics if each is not metric}
    rows = []
    for case, found in cases.items():
        samples = [value for _, _, value in found]
        # A long job prints a residue as it goes, so a run's answer is its last one.
        answers = set({index: match.answer for index, match, _ in found if match.answer}.values())
        row = blank(manifest, metric, "failed")
        if case:
            row.case = f"{metric.name} {case}" if several or case in taken else case
        if len(answers) > 1:
            row.reason = f"the repeats gave different answers: {', '.join(sorted(answers)[:4])}"
            row.detail["mismatch"] = True
        elif len({index for index, _, _ in found}) < len(runs):
            row.reason = "it is missing from the output of some repeats"
        elif (median := statistics.median(samples)) == 0:
            row.reason = (
                f"the program printed {found[0][1].number}, which is no measurement; give it more work or digits"
            )
        else:
            row.status, row.value, row.answer = "ok", median, min(answers, default=None)
            row.samples, row.times = samples, [match.time for _, match, _ in found]
        rows.append(row)
    return rows


def blank(manifest: Manifest, metric: Metric, status: Status, reason: str | None = None) -> Measurement:
    checked = bool(manifest.command and manifest.command.passes)
    return Measurement(
        stage="",
        pack=manifest.name,
        case=metric.name,
        status=status,
        unit=metric.unit,
        better=metric.better or better_for(metric.unit),
        reason=reason,
        detail={"checked": checked},
    )
