"""Pure rules that turn samples and telemetry into reasons to distrust a figure. See docs/stages.md."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import median, quantiles
from typing import Any

from gpubench.harness.measure.stopping import JUDGED_SAMPLES, MIN_SAMPLES
from gpubench.harness.record import units
from gpubench.harness.record.schema import Finding, Measurement, Reading

CLOCK_GAP = 0.10
CLOCK_SLACK_S = 0.002  # waking the host after a launch
DRIFT = 0.02
HUMP_GAP = 0.03
NOISE = 0.10
SLOW_CLOCK = 0.80
SLOW_CLOCK_AT_LIMIT = 0.60  # matrix cores take a healthy H100 to 70% of its clock, to stay at its own power limit
THROTTLED_SHARE = 0.10
POWER_CAP = 0.98
NEAR_LIMIT = 0.97
BUSY_PERCENT = 50
IDLE_PERCENT = 5
SMALL_MEMORY = 0.85  # ECC and the driver take up to an eighth
READING_GAP_S = 0.25
RESOLUTION_US = 0.2  # single calls differ by this much, and by a few ticks of the card's clock, on any card
OVER_SHEET = 1.25  # a GeForce runs up to a fifth above the boost clock that its sheet assumes


def judge(
    row: Measurement, readings: Sequence[Reading], device: Mapping[str, Any], card: Mapping[str, Any] | None
) -> list[Finding]:
    """Everything that speaks against one figure. `readings` is the whole run's."""
    return judge_together([row], readings, device, card)[0]


def judge_together(
    rows: Sequence[Measurement], readings: Sequence[Reading], device: Mapping[str, Any], card: Mapping[str, Any] | None
) -> list[list[Finding]]:
    """For rows of one span of time, as the thousands that one run of a program may give."""
    window = during(rows[0], [each for each in readings if not each.gpu])
    shared = _of_cards(rows[0], window, readings, device, card)
    return [
        [_with_cause(each, window) for each in resolved_spread(row)]
        + [*unsettled(row), *above_peak(row, device), *above_sheet(row, card), *shared]
        for row in rows
    ]


def _of_cards(
    row: Measurement,
    window: Sequence[Reading],
    readings: Sequence[Reading],
    device: Mapping[str, Any],
    card: Mapping[str, Any] | None,
) -> list[Finding]:
    others = [_on_other_card(row, readings, gpu, each, card) for gpu, each in enumerate(device.get("others", ()), 1)]
    readings = [each for each in readings if not each.gpu]
    found = wrong_card(device, card)
    if device.get("kind") == "gpu":
        found += [*_state(window, readings, device), *unreadable(window, device)]
    return found + [finding for each in others for finding in each]


def highest_clock(readings: Sequence[Reading], device: Mapping[str, Any]) -> float:
    """A host that locks the clock low does so for the whole run, so the card's rated clock counts too."""
    return max(known([device.get("clock_mhz"), *(each.clock_mhz for each in readings)]), default=0)


def _state(window: Sequence[Reading], readings: Sequence[Reading], device: Mapping[str, Any]) -> list[Finding]:
    highest = highest_clock(readings, device)
    found = [*throttled(window, highest), *power_capped(window, device), *neighbour(window, device)]
    return found + slow_memory(window, device.get("memory_clock_mhz"))


def _on_other_card(
    row: Measurement, readings: Sequence[Reading], gpu: int, device: Mapping[str, Any], card: Mapping[str, Any] | None
) -> list[Finding]:
    """A command sees every card of the pod. A row of our own timing loop ran on one."""
    if "launches" in row.detail:
        return []
    readings = [each for each in readings if each.gpu == gpu]
    found = _state(during(row, readings), readings, device)
    found += wrong_card(device, card) if device.get("name") and device.get("memory_bytes") else []
    return [Finding(each.kind, f"GPU {device['index']}: {each.text}", each.value) for each in found]


def resolved_spread(row: Measurement) -> list[Finding]:
    microseconds = row.detail.get("cold_us", math.inf)
    return [each for each in spread(row.samples) if abs(each.value or 0) * microseconds > RESOLUTION_US]


def during(row: Measurement, readings: Sequence[Reading]) -> list[Reading]:
    started, ended = row.detail.get("started"), row.detail.get("ended")
    if started is None or ended is None:
        return []
    return [reading for reading in readings if started - READING_GAP_S <= reading.t <= ended + READING_GAP_S]


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def clocks(timings: Sequence[tuple[float, float]]) -> list[Finding]:
    """(device, wall) seconds. A busy host delays some samples; a wrong timer spoils them all."""
    if all(device > 0 for device, _ in timings) and any(
        device <= wall * 1.02 and wall - device <= CLOCK_GAP * wall + min(CLOCK_SLACK_S, wall / 2)
        for device, wall in timings
    ):
        return []
    share = median(device / wall for device, wall in timings)
    return [Finding("timer", f"the device's timer saw {share:.0%} of the wall time, so the wall time is used", share)]


def spread(samples: Sequence[float]) -> list[Finding]:
    """Drift, two humps or plain noise: the first that explains the samples."""
    if len(samples) < MIN_SAMPLES or not (middle := abs(median(samples))):
        return []
    if len(samples) < JUDGED_SAMPLES:
        return _no_majority(sorted(samples), middle)
    third = len(samples) // 3
    first, last = samples[:third], samples[-third:]
    change = (median(last) - median(first)) / middle
    if abs(change) > DRIFT and abs(change) * middle > 2 * max(_width(first), _width(last)):
        return [Finding("drift", f"drift: the last third of the samples is {change:+.1%} from the first", change)]
    ordered, least = sorted(samples), max(3, len(samples) // 5)
    cut = max(range(least, len(ordered) - least + 1), key=lambda index: ordered[index] - ordered[index - 1])
    low, high = ordered[:cut], ordered[cut:]
    if high[0] - low[-1] > max(HUMP_GAP * middle, 2 * _width(low), 2 * _width(high)):
        text = f"two-humped: {len(low)} samples near {median(low):.4g} and {len(high)} near {median(high):.4g}"
        return [Finding("two-humped", text, (median(high) - median(low)) / middle)]
    if (noise := _width(samples) / middle) > NOISE:
        return [Finding("noisy", f"noisy: the middle half of the samples spans {noise:.0%}", noise)]
    return []


def _no_majority(ordered: Sequence[float], middle: float) -> list[Finding]:
    """A few samples show no shape, but most of them must still agree."""
    noise = min(high - low for low, high in zip(ordered, ordered[len(ordered) // 2 :], strict=False)) / middle
    text = f"noisy: even the closest {len(ordered) // 2 + 1} of the {len(ordered)} samples span {noise:.0%}"
    return [Finding("noisy", text, noise)] if noise > NOISE else []


def _with_cause(finding: Finding, window: Sequence[Reading]) -> Finding:
    """The samples do differ, but a card's power controller is no fault of its host."""
    busy = busy_readings(window)
    speeds = known(each.clock_mhz for each in busy)
    if not at_power_limit(busy) or len(set(speeds)) < 2:
        return finding
    cause = f"; the power limit moved the clock between {min(speeds):.0f} and {max(speeds):.0f} MHz"
    return Finding(finding.kind, finding.text + cause, finding.value)


def busy_readings(window: Sequence[Reading]) -> list[Reading]:
    """An idle card lowers its clock by itself. A short case, or one that rests, may never look fully busy."""
    loaded = [each for each in window if each.busy_percent is None or each.busy_percent > IDLE_PERCENT]
    return [each for each in loaded if each.busy_percent is None or each.busy_percent >= BUSY_PERCENT] or loaded


def at_power_limit(busy: Sequence[Reading]) -> bool:
    return 2 * sum(map(_held_by_power, busy)) > len(busy)


def _held_by_power(reading: Reading) -> bool:
    """AMD's sysfs gives no reasons, so there the watts tell."""
    if reading.throttle is not None:
        return "power" in reading.throttle
    return bool(reading.limit_watts and (reading.watts or 0) >= NEAR_LIMIT * reading.limit_watts)


def _width(samples: Sequence[float]) -> float:
    low, _, high = quantiles(samples, n=4, method="inclusive")
    return high - low


def unsettled(row: Measurement) -> list[Finding]:
    if row.detail.get("levelled") is not False:
        return []
    seconds = row.detail["seconds"]
    text = f"rate or temperature had not levelled after {seconds:.0f} s; use --profile full"
    return [Finding("unsettled", text, seconds)]


def above_peak(row: Measurement, device: Mapping[str, Any]) -> list[Finding]:
    by_unit = (row.value or 0) * (units.factor(row.unit or "", "B/s") or 0)
    rate, peak = row.detail.get("bytes_per_s", by_unit), device.get("peak_bytes_per_s")
    # After a flush, a call's own writes may still be in the L2 when it ends.
    cached = (device.get("l2_bytes") or 0) / row.detail.get("cold_us", math.inf) * 1e6
    if not peak or rate - cached <= peak:
        return []
    text = f"{rate / 1e9:.0f} GB/s is above the memory's physical limit of {peak / 1e9:.0f}"
    if l2_ratio := row.detail.get("l2_ratio"):
        text += f"; the working set is {l2_ratio:.2g}x the L2"
    return [Finding("above-peak", text, rate / peak)]


def sheet_share(row: Measurement, card: Mapping[str, Any] | None) -> float | None:
    peak = (card or {}).get("sheet", {}).get(f"{row.detail.get('precision')}_tflops")
    return row.value / peak if row.unit == "TFLOP/s" and peak and row.value else None


def above_sheet(row: Measurement, card: Mapping[str, Any] | None) -> list[Finding]:
    if not row.value or (share := sheet_share(row, card) or 0) <= OVER_SHEET:
        return []
    text = f"{row.value:.4g} TFLOP/s is above the card's {row.detail['precision']} peak of {row.value / share:g}"
    return [Finding("above-peak", text, share)]


def wrong_card(device: Mapping[str, Any], card: Mapping[str, Any] | None) -> list[Finding]:
    if not card:
        return []
    gigabytes, paid = device["memory_bytes"] / 2**30, card.get("memory_gb") or 0
    if not re.search(card.get("device_pattern") or "", device["name"], re.IGNORECASE):
        return [Finding("wrong-card", f"not the card that was paid for: {device['name']}, not {card['name']}")]
    if gigabytes < SMALL_MEMORY * paid:
        return [Finding("wrong-card", f"not the card that was paid for: {gigabytes:.0f} GB, not {paid}", gigabytes)]
    return []


def throttled(window: Sequence[Reading], highest: float) -> list[Finding]:
    busy = busy_readings(window)
    speeds = known(each.clock_mhz for each in busy)
    slow = bool(speeds) and median(speeds) < (SLOW_CLOCK_AT_LIMIT if at_power_limit(busy) else SLOW_CLOCK) * highest
    busy = busy or list(window)  # a brake counts at any load
    braked = sum(bool(set(each.throttle or ()) - {"power"}) for each in busy)
    if not slow and braked <= THROTTLED_SHARE * len(busy):
        return []
    text = "throttled"
    if reasons := sorted({reason for each in busy for reason in each.throttle or ()}):
        text += f" ({', '.join(reasons)})"
    if speeds:
        text += f": {median(speeds):.0f} MHz against {highest:.0f}"
    if celsius := known(each.celsius for each in busy):
        text += f" at {max(celsius):.0f} C"
    return [Finding("throttled", text, median(speeds) if speeds else None)]


def slow_memory(window: Sequence[Reading], rated: float | None) -> list[Finding]:
    speeds = known(each.memory_clock_mhz for each in busy_readings(window))
    if not speeds or not rated or (speed := median(speeds)) >= SLOW_CLOCK * rated:
        return []
    return [Finding("throttled", f"throttled: the memory ran at {speed:.0f} MHz against {rated:.0f}", speed)]


def power_capped(window: Sequence[Reading], device: Mapping[str, Any]) -> list[Finding]:
    limits, default = known(each.limit_watts for each in window), device.get("default_limit_watts")
    if not limits or not default or min(limits) >= POWER_CAP * default:
        return []
    text = f"power-capped at {min(limits):.0f} W, below the card's default of {default:.0f} W"
    return [Finding("power-capped", text, min(limits))]


def neighbour(window: Sequence[Reading], device: Mapping[str, Any]) -> list[Finding]:
    counts = known(each.neighbours for each in window)
    if any(counts):
        return [Finding("neighbour", f"a neighbour: {max(counts)} other process(es) on the card", max(counts))]
    # A container may not see other containers' processes, but it sees their load.
    if (busy := device.get("busy_percent_before") or 0) > IDLE_PERCENT:
        return [Finding("neighbour", f"a neighbour: the card was {busy:.0f}% busy before the run began", busy)]
    return []


def unreadable(window: Sequence[Reading], device: Mapping[str, Any]) -> list[Finding]:
    fields = {
        "clock_mhz": "clock",
        "celsius": "temperature",
        "limit_watts": "power limit",
        "throttle": "throttle reasons",
        "neighbours": "other processes",
    }
    missing = [name for key, name in fields.items() if all(getattr(each, key) is None for each in window)]
    if not device.get("default_limit_watts") and "power limit" not in missing:
        missing.append("default power limit")
    return [Finding("unknown", f"unknown, since it could not be read: {', '.join(missing)}")] if missing else []
