"""The results row, worked out from a run's measurements."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from gpubench.errors import unknown
from gpubench.harness.record.schema import ALL, Cell, Finding, Measurement, Run, usual_name
from gpubench.harness.spec.manifest import Column, as_text
from gpubench.text import plain

_HARMLESS = ("drift", "noisy", "two-humped", "timer", "unknown")


def figure(value: float) -> str:
    """Four significant digits, with no exponent for a large number."""
    if abs(value) < 1e-3:
        return f"{value:.4g}"
    return f"{value:.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"


def value_text(row: Measurement, value: float) -> str:
    """A whole number that no samples stand behind is a count."""
    return f"{value:.0f}" if value == round(value) and not row.samples else figure(value)


def bound_text(row: Measurement) -> str:
    bound, clock = row.detail.get("bound"), row.detail.get("clock_mhz")
    if bound == "power":
        return f"bound by the power limit, at {clock} MHz"
    return f"bound by {bound}" if bound else ""


def notes(row: Sequence[Cell]) -> list[str]:
    """Each note once, after the columns that it concerns."""
    titles = defaultdict(list)
    for cell in row:
        titles[cell.note].append(cell.title)
    return [f"{', '.join(concerned)}: {note}" for note, concerned in titles.items() if note]


def verdict(run: Run) -> str:
    """The gate's: PASS, FAIL, UNFINISHED where its stage did not reach its end, or NOT RUN."""
    gates = [row for row in run.measurements if row.stage == "gate"]
    if any(row.status == "failed" for row in gates) or any(row.detail.get("mismatch") for row in run.measurements):
        return "FAIL"
    if not any(row.status == "ok" for row in gates):
        return "NOT RUN"
    return "UNFINISHED" if _due(run, "gate") or any(row.detail.get("unreached") for row in gates) else "PASS"


def cells(run: Run, columns: Sequence[Column]) -> list[Cell]:
    device, rows = run.device, run.measurements
    settings = [flag.removeprefix("--set=") for flag in run.arguments if flag.startswith("--set=")]
    only = [flag.replace("--only=", "only ", 1) for flag in run.arguments if flag.startswith("--only=")]
    head = {
        "card": device.get("name", "none"),
        "driver and toolkit": ", ".join(filter(None, (device.get("driver"), device.get("toolkit")))),
        "date": run.started[:10],
        "profile": " ".join([run.profile, *settings, *only]),
    }
    row = [Cell(title=title, text=text) for title, text in head.items()]
    by_case = defaultdict(list)
    for each in rows:
        by_case[each.stage, each.case].append(each)

    def cell(column: Column) -> Cell:
        """From its case's rows, so that thousands of cases do not each search them all."""
        own = [each for each in by_case[column.stage, column.case or ""] if _is_near(column, each)]
        return _cell(column, run, own or [each for each in rows if _is_near(column, each)])

    columns = [_respelt(column, rows) for column in columns]
    for column in [each for stated in columns for each in _expanded(stated, rows)] or _every_case(rows):
        under = column.denominator(columns) if column.over else None
        row.append(_ratio(cell(column), cell(_respelt(under, rows))) if under else cell(column))
    row.append(Cell(title="vectors", text=_vectors(run)))
    cost = run.rental.get("cost_usd")
    row.append(Cell(title="cost USD", text="unknown" if cost is None else f"{cost:.3f}", value=cost))
    if run.status != "complete":
        row.append(Cell(title="status", text="partial" if run.status == "running" else run.status))
    return row


def unmatched(run: Run, columns: Sequence[Column]) -> list[str]:
    """Columns that name what no row of a finished stage has: a slip, or else something that only other cards give."""
    if any(flag.startswith("--only=") for flag in run.arguments):
        return []
    finished = {stage.name for stage in run.stages if stage.status == "ok"}
    return [
        f"column {column.title!r}: {unknown(key, wanted, names)}"
        for column in (_respelt(each, run.measurements) for each in columns if each.stage in finished)
        for key, names in _names(column, run.measurements).items()
        if (wanted := getattr(column, key)) and wanted not in names and ALL not in names
    ]


def _names(column: Column, rows: Sequence[Measurement]) -> dict[str, set[str]]:
    rows = [row for row in rows if _in_stage(column, row)]
    return {
        "case": {name for row in rows for name in (row.case, usual_name(row.case))},
        "variant": {row.variant for row in rows if row.variant},
    }


def _respelt(column: Column, rows: Sequence[Measurement]) -> Column:
    """With its names as the rows write them, where only letter case or separators differ."""
    for key, names in _names(column, rows).items():
        if (wanted := getattr(column, key)) and len(same := [n for n in names if plain(n) == plain(wanted)]) == 1:
            column = structs.replace(column, **{key: same[0]})
    return column


def _vectors(run: Run) -> str:
    """A command pack has no gate: its own `pass` line stands in."""
    gate = verdict(run)
    checked = {row.detail.get("checked", True) for row in run.measurements if row.status == "ok"}
    if gate in ("PASS", "NOT RUN") and checked:
        return "PASS" if all(checked) else "unchecked"
    return gate


def _due(run: Run, stage: str) -> bool:
    return any(each.name == stage and each.status in ("pending", "running") for each in run.stages)


def _every_case(rows: Sequence[Measurement]) -> list[Column]:
    """Without what is never the card's figure, or an absent back end beside a present one."""
    rows = [row for row in rows if row.stage != "gate" and row.detail.get("headline", True)]
    named = {(row.stage, row.pack) for row in rows if row.case != ALL}
    cases = {
        (row.stage, row.pack, row.case): row.unit
        for row in rows
        if row.case != ALL or row.status == "failed" or (row.stage, row.pack) not in named
    }
    several = len({pack for _, pack, _ in cases}) > 1
    return [
        Column(title=" ".join(filter(None, (pack if several else "", case, unit))), stage=stage, pack=pack, case=case)
        for (stage, pack, case), unit in cases.items()
    ]


def _expanded(column: Column, rows: Sequence[Measurement]) -> list[Column]:
    """The column for each case that it stands for, titled so that none is mistaken for the usual one."""
    rows = [row for row in rows if _in_stage(column, row) and row.role == "own" and row.case != ALL]
    cases = dict.fromkeys(row.case for row in rows)
    if "{case}" in column.title:
        titles = {case: column.title.replace("{case}", case) for case in cases}
        titles = titles or {ALL: column.title.replace("{case}", column.pack or column.stage)}
    else:
        titles = {
            case: column.title + _size(case) for case in cases if not column.params and usual_name(case) == column.case
        }
    return [structs.replace(column, title=title, case=case) for case, title in titles.items()] or [column]


def _ratio(top: Cell, bottom: Cell) -> Cell:
    """It shares the findings of both figures, or the fate of one that is missing."""
    if top.value is None or not bottom.value:
        texts = [each.text for each in (top, bottom) if each.value is None] or ["unknown"]
        return Cell(title=top.title, text="failed" if "failed" in texts else texts[0], ratio=True)
    value, findings = top.value / bottom.value, list(dict.fromkeys(top.findings + bottom.findings))
    return Cell(title=top.title, text=figure(value), value=value, findings=findings, ratio=True)


def _size(case: str) -> str:
    return case.removeprefix(usual_name(case))


def _in_stage(column: Column, row: Measurement) -> bool:
    if row.stage != column.stage or column.pack not in (None, row.pack) or "device" in row.detail:
        return False
    params = row.detail.get("params", {})
    return (row.case == ALL and not params) or all(
        params.get(name) == as_text(value) for name, value in column.params.items()
    )


def _health(title: str, run: Run) -> Cell:
    """One word for the machine. Uneven samples, or a value that cannot be read, do not speak against it."""
    found = {each.kind: each for row in run.measurements for each in row.findings if each.kind not in _HARMLESS}
    # Not every failure is the machine's: a wrong answer is, and so are the errors that the card counted.
    if any(row.status == "failed" and (row.detail.get("mismatch") or row.findings) for row in run.measurements):
        return Cell(title=title, text="FAULTY")
    if run.status != "complete" or any(flag.startswith("--only=") for flag in run.arguments):
        return Cell(title=title, text="unfinished")
    return Cell(title=title, text="doubtful" if found else "healthy", findings=list(found.values()))


def _is_near(column: Column, row: Measurement) -> bool:
    return _in_stage(column, row) and column.backend in (None, row.backend)


def _cell(column: Column, run: Run, nearby: Sequence[Measurement]) -> Cell:
    if column.detail == "verdict" and column.stage == "gate":
        return _health(column.title, run)
    rows = [
        row
        for row in nearby
        if column.case in (None, row.case, column.params and usual_name(row.case))
        and column.variant in (None, row.variant)
        and row.detail.get("headline", True)
    ]
    # Where ours is never the card's figure, the vendor's library stands in.
    roles = [column.role] if column.role else ["own", "derived"]
    rows = [row for row in rows if row.role in roles] or [
        row for row in rows if row.role == "competitor" and not column.role
    ]
    rows = [row for row in rows if row.backend == run.device.get("backend")] or rows
    best = Measurement.best(rows)
    if best is None:
        # With no row of its own, it shares the fate of its case or, failing that, of its stage.
        fate = rows or [row for row in nearby if row.case == column.case] or nearby
        return Cell(title=column.title, text=_absence(fate, _due(run, column.stage) and not rows))
    title = column.title + (_size(best.case) if column.case is None and not column.params else "")
    value = best.detail.get(column.detail) if column.detail else best.value
    if value is None and column.detail == "per_dollar" and run.rental.get("usd_per_hour") == 0:
        value = "free"
    if not isinstance(value, int | float):
        return Cell(title=title, text="unknown" if value is None else str(value))
    findings = [] if column.detail == "build_ms" else best.findings
    if column.detail == "ceiling_share":
        text, findings = f"{value:.1%}", findings + _ceilings_findings(best, nearby)
    else:
        text = str(value) if isinstance(value, int) else value_text(best, value)
    note = best.detail.get("note", "") if best.detail.get("burst") and not column.detail else ""
    return Cell(title=title, text=text, value=value, findings=findings, note=note)


def _ceilings_findings(own: Measurement, rows: Sequence[Measurement]) -> list[Finding]:
    """A share is no better than the ceiling under it, which may have been timed at another moment."""
    same = (own.pack, own.case, own.backend, "ceiling")
    ceiling = Measurement.best(row for row in rows if (row.pack, row.case, row.backend, row.role) == same)
    said = {finding.kind for finding in own.findings}
    found = ceiling.findings if ceiling else []
    return [structs.replace(each, text=f"its ceiling: {each.text}") for each in found if each.kind not in said]


def _absence(rows: Sequence[Measurement], due: bool) -> str:
    """`skipped` is only for what this machine cannot run, or what was not asked for."""
    if any(row.status == "failed" for row in rows):
        return "failed"
    return "not run" if due or any(row.detail.get("unreached") for row in rows) else "skipped"
