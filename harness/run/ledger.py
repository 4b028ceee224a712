"""Entering rows into the record: findings, power and money, and withdrawing what a wrong answer discredits."""

import statistics
from collections.abc import Iterable, Sequence

from gpubench.harness.measure import bounds, findings
from gpubench.harness.record import units
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.schema import Measurement, Reading, Run, StageRecord, usual_name
from gpubench.harness.run.folder import describe
from gpubench.harness.spec.manifest import WALL_TIME

# NVML's power is a one-second average, so only a row that had the card to itself for longer gets a figure.
POWER_LAG_S = 1.0
POWER_MIN_S = 2.0
ALONE_SHARE = 0.9

_KEPT = ("file", "mismatch", "device")


def enter(run: Run, row: Measurement, shared: bool = True) -> None:
    """Where a pack's cases have `shared` kernels, one wrong answer withdraws them all."""
    if row.stage == "gate":
        _enter_gate(run, row)
    else:
        # The telemetry says nothing of a compile time, or of another device.
        if row.status == "ok" and "started" in row.detail and "device" not in row.detail:
            row.findings += findings.judge(row, run.telemetry, run.device, run.rental.get("card"))
            _add_economy(run, row)
            bounds.explain(run, row)
        else:
            row.findings += findings.spread(row.samples)
        run.measurements = [*(each for each in run.measurements if not _is_draft_of(row, each)), row]
    mine = [each for each in run.measurements if each.pack == row.pack]
    if shared and (wrong := next((each for each in mine if each.detail.get("mismatch")), None)):
        withdraw(mine, f"withdrawn, since {wrong.pack} gave a wrong answer: {wrong.reason}")


def replace(run: Run, earlier: Sequence[Measurement], rows: Sequence[Measurement]) -> None:
    """A command's rows for one case, in place of those that its first repeats gave."""
    if measured := [row for row in rows if row.status == "ok" and row.stage != "gate"]:
        judged = findings.judge_together(measured, run.telemetry, run.device, run.rental.get("card"))
        for row, found in zip(measured, judged, strict=True):
            # Whoever runs a test suite did not ask how well its wall time is known.
            row.findings += [each for each in found if each.kind != "unknown" or usual_name(row.case) != WALL_TIME]
            _add_economy(run, row)
            bounds.explain(run, row)
    gone = set(map(id, earlier))
    run.measurements = [*(each for each in run.measurements if id(each) not in gone), *rows]


def _is_draft_of(row: Measurement, earlier: Measurement) -> bool:
    def key(each: Measurement) -> tuple[object, ...]:
        return each.stage, each.pack, each.case, each.variant, each.backend, each.times[:1]

    return "launches" in row.detail and key(earlier) == key(row)


def _enter_gate(run: Run, row: Measurement) -> None:
    """A case is gated again before every timing. It keeps one row: its first failure, else its first pass."""

    def key(each: Measurement) -> tuple[object, ...]:
        return each.stage, each.pack, each.case, each.backend, each.detail.get("device")

    rank = {"skipped": 0, "ok": 1, "failed": 2}
    for index, earlier in enumerate(run.measurements):
        if key(earlier) == key(row):
            if rank[row.status] > rank[earlier.status]:
                run.measurements[index] = row
            return
    run.measurements.append(row)


def leave_out(run: Run, fault: Measurement) -> None:
    """An experimental kernel's wrong answer discredits its own figures, and those derived from them, but no others."""
    name = " ".join(filter(None, (fault.pack, fault.variant, f"on {fault.backend}")))
    run.warnings.append(f"{name} is experimental, and was left out after this fault: {fault.reason}")
    rows = [row for row in run.measurements if row.pack == fault.pack and row.status == "ok" and row.stage != "gate"]
    its = [row for row in rows if row.backend == fault.backend and fault.variant in ("", row.variant)]
    if its and fault.detail.get("mismatch"):
        derived = [row for row in rows if row.role == "derived"]
        withdraw([*its, *derived], f"withdrawn, since {name} gave a wrong answer: {fault.reason}")


def withdraw(rows: Iterable[Measurement], reason: str) -> None:
    for row in rows:
        if row.status == "ok" and row.stage != "gate":
            row.status, row.reason, row.value, row.answer = "failed", reason, None, None
            row.samples, row.times, row.findings = [], [], []
            row.detail = from_pack({key: value for key, value in row.detail.items() if key in _KEPT})


def enter_cost(run: Run, pod_age_s: float | None) -> None:
    """A pod's first run bears its boot, its one-off charges and the hosts that failed before it.

    `pod_age_s` is the pod's age as the run began: the pod's own clock may be set to anything.
    """
    rental = run.rental
    if (price := rental.get("usd_per_hour")) is None:
        return
    rental["cost_usd"] = price * run.seconds / 3600
    if pod_age_s is not None:
        rental["billed_usd"] = price * (pod_age_s + run.seconds) / 3600 + rental.get("usd_besides", 0)
        if rental.get("first_run"):
            rental["cost_usd"] = rental["billed_usd"]


def _add_economy(run: Run, row: Measurement) -> None:
    detail = row.detail
    unit = units.parse(row.unit or "")
    rate = row.value / unit.per_size if row.value and row.better == "higher" and unit.is_rate else None  # each second
    # A command's power is that of all the cards that it kept busy.
    cards = range(1 if "launches" in detail else 1 + len(run.device.get("others", ())))
    settled = (_settled([each for each in run.telemetry if each.gpu == gpu], row) for gpu in cards)
    if watts := [known for readings in settled if (known := findings.known(each.watts or None for each in readings))]:
        detail["watts"] = sum(map(statistics.fmean, watts))
        if rate:
            detail["per_joule"] = rate / detail["watts"]
    if rate and run.rental.get("usd_per_hour"):
        detail["per_dollar"] = rate * 3600 / run.rental["usd_per_hour"]


def _settled(readings: list[Reading], row: Measurement) -> list[Reading]:
    """The readings whose power is the row's alone."""
    detail = row.detail
    started, ended = detail["started"], detail["ended"]
    if "launches" in detail and detail["seconds"] >= max(POWER_MIN_S, ALONE_SHARE * (ended - started)):
        return [each for each in readings if started + POWER_LAG_S <= each.t <= ended]
    # A command leaves the card idle as it starts and between its runs, and its rate leaves that time out.
    settled, idle_at = [], started
    for each in readings if detail.get("sustained") else ():
        if (each.busy_percent or 0) < 100 * ALONE_SHARE:
            idle_at = max(idle_at, each.t)
        elif idle_at + POWER_LAG_S <= each.t <= ended:
            settled.append(each)
    return settled


def judge(run: Run, state: StageRecord) -> list[Measurement]:
    """Set a stage's status from its rows, and return them."""
    rows = [each for each in run.measurements if each.stage == state.name]
    failed = [each for each in rows if each.status == "failed" and each.role == "own"]
    state.status = "failed" if failed else "ok" if any(each.status == "ok" for each in rows) else "skipped"
    state.reason = None if state.status == "ok" else why(failed or rows)
    return rows


def why(rows: list[Measurement]) -> str:
    reasons = [row for row in rows if row.reason]
    first = next((row for row in reasons if row.detail.get("mismatch")), reasons[0] if reasons else None)
    return describe(first) if first else "no case was selected"
