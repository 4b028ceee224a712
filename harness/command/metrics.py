"""A metric's rows, from the output of each run of the program. See docs/output.md."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpubench.harness.command import numbers, pooling, quantities, rows
from gpubench.harness.command.matches import MAX_CONTEXT, Match, matched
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
            elif len(samples) > 1:
                found = [each.number.value for each in samples]
                if not metric.pool:
                    pooling.require_one_thing([each.match for each in samples], found, lines, used)
                figure.findings = pooling.spread(found, metric.pool)
            figures[-1].append(figure)
    made = rows.of_figures(manifest, figures, times)
    heading = _other_heading(texts[0], runs[0], metric.unit)
    for row in made:
        if foreign:
            row.detail["printed_unit"] = foreign
        if left_out and row.status == "ok":
            row.findings.append(_left_out(left_out[0]))
        if heading and row.status == "ok":
            row.findings.append(heading)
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
        run.sort(key=lambda match: match.line)
        left_out += missed.left_out
        if not run:
            raise NoMatch(metric, text)
    return runs, left_out


def _other_heading(text: str, run: list[Match], unit: str) -> Finding | None:
    """Which column a heading's unit stands for cannot be known, so it converts nothing."""
    if any(match.quantity.unit or match.quantity.suffix for match in run):
        return None
    above = text.split("\n", run[0].line)[: run[0].line][-pooling.HEADING_REACH :]
    for line in reversed(above):
        if not re.search(r"(?<!\w)\d", line) and (named := quantities.named_in(line[:MAX_CONTEXT], unit)):
            if any(math.isclose(units.factor(each, unit) or 0, 1) for each in named):
                return None
            said = f"read as {unit}, but its heading says {named[0]}"
            return Finding("heading", f'{said}; if that is its unit, write unit = "{named[0]}"')
    return None


def _left_out(match: Match) -> Finding:
    text = f"left out: {match.printed!r} in {match.text[:120]!r}, which is unlike the matched lines"
    return Finding("left-out", f"{text}; let the pattern take it, or pass over it")
