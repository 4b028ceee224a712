"""The results row, worked out from a run's measurements."""

import math
from collections.abc import Sequence

from gpubench.harness.manifest import Column
from gpubench.harness.record import Cell, Measurement, Run


def figure(value: float) -> str:
    """Four significant digits, with no exponent for a large number."""
    if abs(value) < 1e-3:
        return f"{value:.4g}"
    return f"{value:.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"


def verdict(rows: Sequence[Measurement]) -> str:
    """The gate's: PASS, FAIL, or NOT RUN where nothing was checked."""
    gates = {row.status for row in rows if row.stage == "gate"}
    if "failed" in gates or any(row.detail.get("mismatch") for row in rows):
        return "FAIL"
    return "PASS" if "ok" in gates else "NOT RUN"


def cells(run: Run, columns: Sequence[Column]) -> list[Cell]:
    device, rows = run.device, run.measurements
    settings = [flag.removeprefix("--set=") for flag in run.arguments if flag.startswith("--set=")]
    head = {
        "card": device.get("name", "none"),
        "driver and toolkit": ", ".join(filter(None, (device.get("driver"), device.get("toolkit")))),
        "date": run.started[:10],
        "profile": " ".join([run.profile, *settings]),
    }
    row = [Cell(title=title, text=text) for title, text in head.items()]
    row += [_cell(column, run) for column in columns or _every_case(rows)]
    vectors = verdict(rows)
    if vectors == "NOT RUN" and (checked := {each.detail.get("checked", True) for each in rows if each.value}):
        vectors = "PASS" if all(checked) else "unchecked"
    row.append(Cell(title="vectors", text=vectors))
    cost = run.rental.get("cost_usd")
    row.append(Cell(title="cost USD", text="unknown" if cost is None else f"{cost:.3f}", value=cost))
    if run.status != "complete":
        row.append(Cell(title="status", text="partial" if run.status == "running" else run.status))
    return row


def _every_case(rows: Sequence[Measurement]) -> list[Column]:
    cases = {(row.stage, row.pack, row.case): row.unit for row in rows if row.stage != "gate"}
    several = len({pack for _, pack, _ in cases}) > 1
    return [
        Column(title=" ".join(filter(None, (pack if several else "", case, unit))), stage=stage, pack=pack, case=case)
        for (stage, pack, case), unit in cases.items()
    ]


def _cell(column: Column, run: Run) -> Cell:
    rows = [
        row
        for row in run.measurements
        if "device" not in row.detail
        and row.detail.get("headline", True)
        and all(getattr(column, key) in (None, getattr(row, key)) for key in ("stage", "pack", "variant", "backend"))
        and column.case in (None, row.case)
    ]
    # Where ours is never the card's figure, the vendor's library stands in.
    roles = [column.role] if column.role else ["own", "derived"]
    rows = [row for row in rows if row.role in roles] or [
        row for row in rows if row.role == "competitor" and not column.role
    ]
    rows = [row for row in rows if row.backend == run.device.get("backend")] or rows
    best = Measurement.best(rows)
    if best is None:
        return Cell(title=column.title, text="failed" if any(row.status == "failed" for row in rows) else "skipped")
    value = best.detail.get(column.detail) if column.detail else best.value
    if not isinstance(value, int | float):
        return Cell(title=column.title, text="unknown" if value is None else str(value))
    text = (
        f"{value:.1%}" if column.detail == "ceiling_share" else str(value) if isinstance(value, int) else figure(value)
    )
    return Cell(title=column.title, text=text, value=value, findings=best.findings)
