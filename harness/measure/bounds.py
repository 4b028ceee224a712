"""Pure rules that say what holds a figure where it is, and only on evidence. See docs/stages.md."""

from statistics import median
from typing import NamedTuple

from gpubench.harness.measure import findings
from gpubench.harness.record.schema import Measurement, Run

NEAR_CEILING = 0.90
NEAR_PINS = 0.85  # refresh and turning the bus round take the rest
NEAR_SHEET = 0.70
PAST_L2 = 2.0  # a smaller working set is served by the L2, or is over before the memory is busy
FULL_CLOCK = 0.95  # a card names its power limit as a reason even for one step of its clock

_DISTURBED = {"neighbour", "throttled", "above-peak"}


class Clock(NamedTuple):
    mhz: float
    held: bool  # down, by the power limit


def explain(run: Run, row: Measurement) -> None:
    """Enter a row's clock and bound, and for a burst how it stands to the same case's sustained rate."""
    detail = row.detail
    if detail.get("on_host") or not ("launches" in detail or detail.get("sustained")):
        return
    clock, share = _clock(run, row), detail.get("ceiling_share")
    if clock:
        detail["clock_mhz"] = round(clock.mhz)
    if detail.get("burst") and row.value and (steady := _sustained(run, row)) and steady.value:
        over = row.value / steady.value
        share = over * steady.detail.get("ceiling_share", 0) or None
        detail["note"] = f"burst rate, between rests: {over:.2f}x the sustained rate"
        if clock and (slow := _clock(run, steady)) and slow.held:
            detail["note"] += f", in which the power limit held the clock at {slow.mhz:.0f} MHz against {clock.mhz:.0f}"
    if bound := _bound(run, row, clock, share):
        detail["bound"] = bound


def _bound(run: Run, row: Measurement, clock: Clock | None, share: float | None) -> str | None:
    rate, pins = row.detail.get("bytes_per_s"), run.device.get("peak_bytes_per_s")
    disturbed = any(each.kind in _DISTURBED for each in row.findings)
    streams = rate is not None and row.detail.get("l2_ratio", 0) >= PAST_L2
    if streams and not disturbed and (share >= NEAR_CEILING if share else pins and (rate or 0) >= NEAR_PINS * pins):
        return "memory"
    if not clock:
        return None
    if clock.held:
        return "power"
    # A ceiling makes our kernel's accesses, and nothing else. A library's may be others.
    under_ceiling = streams and share and row.role == "own"
    near_sheet = (findings.sheet_share(row, run.rental.get("card")) or 0) >= NEAR_SHEET
    return "arithmetic" if not disturbed and (under_ceiling or near_sheet) else None


def _clock(run: Run, row: Measurement) -> Clock | None:
    readings = [each for each in run.telemetry if not each.gpu]
    busy = findings.busy_readings(findings.during(row, readings))
    if run.device.get("kind") != "gpu" or not (speeds := findings.known(each.clock_mhz for each in busy)):
        return None
    slow = median(speeds) < FULL_CLOCK * findings.highest_clock(readings, run.device)
    return Clock(median(speeds), slow and findings.at_power_limit(busy))


def _sustained(run: Run, row: Measurement) -> Measurement | None:
    same = (row.pack, row.case, row.backend, row.role)
    return Measurement.best(
        each
        for each in run.measurements
        if "warm_up" in each.detail and (each.pack, each.case, each.backend, each.role) == same
    )
