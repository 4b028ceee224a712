"""A metric's rows, from the output of each run of the program. See docs/output.md."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpubench.harness.command import headings, numbers, pooling, quantities, rows
from gpubench.harness.command.matches import Match, matched
from gpubench.harness.command.missed import Search
from gpubench.harness.command.numbers import Number
from gpubench.harness.command.rows import Figure
from gpubench.harness.faults import Failure
from gpubench.harness.record import units
from gpubench.harness.record.schema import Finding, Measurement
from gpubench.harness.spec.manifest import Manifest
from gpubench.harness.spec.metric import Metric
from gpubench.text import printable

MAX_CASES = 1000

_SPACES = "\u00a0\u2000-\u200a\u202f\u205f\u3000"
_ODD_SPACE = re.compile(rf"[{_SPACES}](?:(?<!\d.)|(?!\d{{3}}(?!\d)))")  # not one that separates thousands
_SPELT_SPACE = re.compile(rf"(?i)[{_SPACES}]|\\(?:xa0|u00a0|u20[0-5]\w|N\{{)")


class NoMatch(Failure):
    def __init__(self, metric: Metric, text: str) -> None:
        super().__init__(f"its pattern `{metric.pattern}` matches nothing in the output")
        self.text = text


class _Sample(NamedTuple):
    match: Match
    number: Number


def visible(output: bytes | bytearray) -> str:
    """The text that a terminal would be left showing: no colours, and only the last state of a progress bar."""
    text = "\r".join(map(printable, output.decode("utf-8-sig", errors="replace").split("\r")))
    if "\r" not in text:
        return text
    if text.endswith("\r") and "\n" not in text:  # CR is its only line end
        return text.replace("\r", "\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def measure(manifest: Manifest, metric: Metric, texts: Sequence[str], times: Sequence[float]) -> list[Measurement]:
    """A row for each case and variant. Raises Failure where no figure of the metric can be trusted."""
    if not _SPELT_SPACE.search(metric.pattern):
        texts = [text if text.isascii() else _ODD_SPACE.sub(" ", text) for text in texts]
    runs, left_out = _find(metric, texts)
    readable = [match for run in runs for match in run if not match.quantity.is_nan]
    # Without a unit of its own, a metric has the one that is printed first.
    printed = (match.quantity.unit for match in readable)
    unit = metric.unit or next((each for each in printed if units.parse(each).is_known or units.direction(each)), "")
    parsed = numbers.parse_numbers([match.quantity.number for match in readable], metric.decimal)
    converted, foreign = quantities.convert([match.quantity for match in readable], parsed, unit)
    values = iter(converted)
    several = sum(each.cases_from_output for each in manifest.metrics) > 1
    taken = {each.name for each in manifest.metrics if each is not metric}
    figures: list[list[Figure]] = []
    for text, run in zip(texts, runs, strict=True):
        by_row = defaultdict(list)
        for match in run:
            number = Number(float("nan"), 0.0) if match.quantity.is_nan else next(values)
            by_row[match.case, match.variant].append(_Sample(match, number))
        if len(by_row) > MAX_CASES:
            raise Failure(f"its groups make more than the limit of {MAX_CASES} rows")
        lines, used = text.split("\n") if len(by_row) < len(run) else [], {match.line for match in run}
        figures.append([])
        for (case, variant), samples in by_row.items():
            name = f"{metric.name} {case}" if case and (several or case in taken) else case or metric.name
            figure = Figure(name, variant, unit, [each.number for each in samples], metric.better, metric.baseline)
            # A long job prints a residue as it goes, so a run's answer is its last one.
            figure.answer = next((each.match.answer for each in reversed(samples) if each.match.answer), None)
            if nan := next((each.match for each in samples if each.match.quantity.is_nan), None):
                figure.error = (
                    f"the program printed {nan.quantity.number} where a figure should stand: {nan.text[:200]}"
                )
            elif doubt := next((each.match.doubt for each in samples if each.match.doubt), None):
                figure.error = doubt
            elif len(samples) > 1:
                found = [each.number.value for each in samples]
                if not metric.pool:
                    pooling.require_one_thing([each.match for each in samples], found, lines, used)
                figure.findings = pooling.spread(found, metric.pool)
            figures[-1].append(figure)
    made = rows.of_figures(manifest, figures, times)
    for row in made:
        if foreign:
            row.detail["printed_unit"] = foreign
        if left_out and row.status == "ok":
            row.findings.append(_left_out(left_out[0]))
    return made


def _find(metric: Metric, texts: Sequence[str]) -> tuple[list[list[Match]], list[Match]]:
    """Each run's matches in the order of its lines, and the figures that were left out."""
    pattern = re.compile(metric.pattern, re.MULTILINE)
    runs = [matched(pattern, text, metric.unit) for text in texts]
    search = Search(pattern, metric.unit, [match for run in runs for match in run])
    left_out = []
    for text, run in zip(texts, runs, strict=True):
        missed = search(text, run)
        run += missed.counted
        run[:] = headings.with_units(sorted(run, key=lambda match: match.line), text, metric.unit)
        left_out += missed.left_out
        if not run:
            raise NoMatch(metric, text)
    return runs, left_out


def _left_out(match: Match) -> Finding:
    text = f"left out: {match.printed!r} in {match.text[:120]!r}, which is unlike the matched lines"
    return Finding("left-out", f"{text}; let the pattern take it, or pass over it")
