"""A manifest's `[[metric]]`: how one figure is found in a program's output."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from gpubench.errors import GpubenchError, unknown
from gpubench.harness.record.schema import Better
from gpubench.harness.spec.table import Line, Name, Table

GROUPS = ("value", "case", "variant", "unit", "answer")


class Metric(Table):
    name: Name
    pattern: Line
    unit: str = ""
    better: Better | None = None  # by default, from the unit
    decimal: Literal[".", ","] | None = None  # the program's decimal mark, where its numbers leave that open
    baseline: Name | None = None  # the variant that the others get a speed-up over
    pool: bool = False  # its matches are repeats, however they differ

    @property
    def cases_from_output(self) -> bool:
        return "case" in re.compile(self.pattern).groupindex


def check_metrics(path: Path, metrics: Sequence[Metric]) -> None:
    names = Counter(metric.name for metric in metrics)
    for metric in metrics:
        if names[metric.name] > 1:
            raise GpubenchError(f"{path}: the metric {metric.name!r} needs a name of its own.")
        try:
            pattern = re.compile(metric.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise GpubenchError(f"{path}: the pattern of metric {metric.name!r} is not valid: {error}.") from error
        if stray := next((name for name in pattern.groupindex if name not in GROUPS), None):
            raise GpubenchError(f"{path}, metric {metric.name!r}: {unknown('group', stray, GROUPS)}")
        if metric.baseline and "variant" not in pattern.groupindex:
            raise GpubenchError(f"{path}: the metric {metric.name!r} has a baseline, so it needs (?P<variant>...).")
        if "value" not in pattern.groupindex and pattern.groups == len(pattern.groupindex):
            raise GpubenchError(f"{path}: the pattern of metric {metric.name!r} needs (parentheses) round the number.")
