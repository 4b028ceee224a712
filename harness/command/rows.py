"""From the figures of each run of a program, however they were read, to the record's rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpubench.harness.command.numbers import Number
from gpubench.harness.record import units
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.schema import Better, Finding, Measurement, Status
from gpubench.harness.spec.manifest import Manifest
from gpubench.text import plain


@dataclass
class Figure:
    """What one run says of one row."""

    case: str
    variant: str = ""
    unit: str = ""
    samples: list[Number] = field(default_factory=list)
    better: Better | None = None
    baseline: str | None = None
    answer: str | None = None
    error: str | None = None
    skipped: str | None = None
    findings: list[Finding] = field(default_factory=list)
    detail: dict[str, Any] = field(default_factory=dict)
    samples_file: tuple[str, float] | None = None  # its name, and the mean in seconds of the times in it


def blank(manifest: Manifest, figure: Figure, status: Status, reason: str | None = None) -> Measurement:
    better = figure.better or units.direction(figure.unit)
    row = Measurement(
        stage="",
        pack=manifest.name,
        case=figure.case,
        variant=figure.variant,
        status=status,
        unit=figure.unit,
        better=better or "higher",
        reason=reason,
    )
    row.detail = from_pack(figure.detail | {"checked": bool(manifest.command and manifest.command.passes)})
    if not better:
        row.detail["better_unknown"] = True
    return row


def of_figures(manifest: Manifest, runs: Sequence[Sequence[Figure]], times: Sequence[float]) -> list[Measurement]:
    """`times` says when each run ended. A run has one figure at most for each case and variant."""
    repeats: dict[tuple[str, str], list[tuple[Figure, float]]] = defaultdict(list)
    for figures, time in zip(runs, times, strict=True):
        for figure in figures:
            repeats[figure.case, figure.variant].append((figure, time))
    rows = [_pooled(manifest, each, len(runs)) for each in repeats.values()]
    zeros = [row for row in rows if row.value == 0]
    # The smallest size of a sweep may well round to nothing.
    status: Status = "skipped" if any(row.value for row in rows) else "failed"
    for row in zeros:
        row.status, row.value, row.samples, row.times, row.findings = status, None, [], [], []
        row.reason = "the program printed 0, which is no measurement; give it more work or digits"
    _add_speedups(rows, [each[0][0].baseline for each in repeats.values()])
    return rows


def _pooled(manifest: Manifest, repeats: list[tuple[Figure, float]], runs: int) -> Measurement:
    figures = [figure for figure, _ in repeats]
    row, unit = blank(manifest, figures[0], "failed"), units.parse(figures[0].unit)
    answers = sorted({figure.answer for figure in figures if figure.answer})
    factors = [units.factor(figure.unit, figures[0].unit) for figure in figures]
    samples = [
        Number(value * factor, step * factor)
        for figure, factor in zip(figures, factors, strict=True)
        for value, step in figure.samples
        if factor
    ]
    values = [each.value for each in samples]
    if error := next((figure.error for figure in figures if figure.error), None):
        row.reason = error
    elif all(figure.skipped for figure in figures):
        row.status, row.reason = "skipped", figures[0].skipped
    elif len(answers) > 1:
        row.reason = f"the repeats gave different answers: {', '.join(answers[:4])}"
        row.detail["mismatch"] = True
    elif not values:
        row.reason = "the program gave no figure for it"
    elif sum(bool(figure.samples) for figure in figures) < runs or None in factors:
        row.reason = "it is missing from the output of some repeats"
    elif not all(map(math.isfinite, [*values, sum(values)])):
        row.reason = "the program gave nan or inf where a figure should stand"
    elif min(values) < 0 and (unit.is_rate or unit.is_time):
        row.reason = (
            f"the program printed {min(values):g} {row.unit}, and no {'rate' if unit.is_rate else 'time'} is negative"
        )
    else:
        row.status, row.value, row.answer = "ok", statistics.median(values), min(answers, default=None)
        row.samples, row.times = values, [time for figure, time in repeats for _ in figure.samples]
        row.findings = list({each.kind: each for figure in figures for each in figure.findings}.values())
        if step := sorted(samples)[len(samples) // 2].step:
            row.detail["resolution"] = step
    return row


def _add_speedups(rows: list[Measurement], baselines: list[str | None]) -> None:
    """Each variant's speed over its case's baseline, which is then shown as a competitor is."""
    bases = {
        row.case: row
        for row, baseline in zip(rows, baselines, strict=True)
        if baseline and plain(row.variant or "") == plain(baseline)
    }
    compared = set()
    for row, baseline in zip(rows, baselines, strict=True):
        base = bases.get(row.case)
        if not baseline or row is base or not row.value:
            continue
        factor = base and units.factor(base.unit or "", row.unit or "")
        if not base or not base.value or not factor or min(base.value, row.value) < 0:
            row.findings.append(Finding("baseline", f"no speed-up: this case has no like figure for {baseline!r}"))
        elif row.detail.get("better_unknown"):
            text = 'no speed-up: its unit does not say which way is better; add better = "lower" or "higher"'
            row.findings.append(Finding("baseline", text))
        else:
            ratio = row.value / (base.value * factor)
            row.detail["speedup"] = ratio if row.better == "higher" else 1 / ratio
            compared.add(row.case)
    for case in compared:
        bases[case].role = "competitor"
