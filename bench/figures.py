"""Reading a record's figures: which rows are benchmarks, which one speaks for the card, and how it is written."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpubench.harness.record import Measurement, Run


class Benchmark(NamedTuple):
    stage: str
    pack: str
    case: str

    def __str__(self) -> str:
        return " ".join(dict.fromkeys(part for part in (self.pack, self.stage, self.case) if part not in _UNSAID))


# Stage names that add nothing to a title.
_UNSAID = ("", "raw")


def benchmarks(run: Run) -> dict[Benchmark, list[Measurement]]:
    """The run's rows by benchmark. The gate's rows count checks, so they appear only where they failed."""
    found = defaultdict(list)
    for row in run.measurements:
        if row.stage != "gate" or row.status == "failed":
            found[Benchmark(row.stage, row.pack, row.case)].append(row)
    return dict(found)


def headline(rows: list[Measurement]) -> Measurement | None:
    """The card's figure for one benchmark, or else the row that says why there is none."""
    allowed = [row for row in rows if row.detail.get("headline") is not False and row.role != "ceiling"]
    ours = [row for row in allowed if row.role != "competitor"] or allowed
    return Measurement.best(ours) or min(ours, key=lambda row: row.status != "failed", default=None)


def number(value: Any) -> float | None:
    """A number from one of the record's free-form tables, which a pod wrote."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def digits(value: float) -> str:
    """Four significant digits or more, with no separators to misread."""
    if not value or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.4g}"
    if value.is_integer():
        return f"{value:.0f}"
    return f"{value:.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"


def figure(row: Measurement) -> str:
    return row.status if row.value is None else f"{digits(row.value)} {row.unit or ''}".rstrip()


def remarks(row: Measurement) -> list[str]:
    """What a reader must know before trusting the row."""
    found = [f"{finding.kind}: {finding.text}" for finding in row.findings]
    if row.detail.get("checked") is False and all(finding.kind != "unchecked" for finding in row.findings):
        found.append("unchecked: nothing verified the program's answer")
    return found


def standing(run: Run) -> str:
    """`complete` only if the run and all of its parts ended well."""
    if run.status in ("running", "interrupted") or any(stage.status == "running" for stage in run.stages):
        return "PARTIAL"
    statuses = {row.status for row in run.measurements}
    if run.status == "failed" or "failed" in statuses | {stage.status for stage in run.stages}:
        return "FAILED"
    return "complete" if "ok" in statuses else "NO FIGURES"


def trouble(run: Run) -> str:
    """Why a run is not complete; empty if it is."""
    if standing(run) == "complete":
        return ""
    reasons = [
        run.reason,
        *(f"{row.pack} {row.case}: {row.reason}" for row in run.measurements if row.status == "failed"),
        *(f"{stage.name}: {stage.reason}" for stage in run.stages if stage.status == "failed"),
        *(f"it stopped in the stage {stage.name}" for stage in run.stages if stage.status == "running"),
        "it did not finish" if run.status != "complete" else None,
        *(row.reason for row in run.measurements),
    ]
    return next((reason for reason in reasons if reason), "nothing was measured")


def card_name(run: Run) -> str:
    return str(run.device.get("name") or "unknown device")


def settings(run: Run) -> list[str]:
    """The run's --set pairs."""
    pairs = zip(["", *run.arguments], run.arguments, strict=False)
    return sorted(each.removeprefix("--set=") for flag, each in pairs if flag == "--set" or each.startswith("--set="))


def joined(parts: Iterable[str | None], between: str = " · ") -> str:
    return between.join(dict.fromkeys(part for part in parts if part))
