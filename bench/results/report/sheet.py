"""A card against its data sheet, so that a renter sees at once that a host is slow."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpubench.bench.results.figures import card_name, joined, number, speaks_for_card
from gpubench.harness.record.row import figure
from gpubench.harness.record.schema import Measurement, Run, usual_name
from gpubench.infra.config.cards import Card

# For each key of a sheet: its title, its unit, and the share of it below which a card is slow. No card reaches its
# sheet, whose arithmetic assumes the boost clock, and matrix cores at full load run into the power limit.
_KEYS = {
    "memory_gbps": ("Memory", "GB/s", 0.75),
    "f64_tflops": ("f64", "TFLOP/s", 0.65),
    "f32_tflops": ("f32", "TFLOP/s", 0.60),
    "f16_tflops": ("f16", "TFLOP/s", 0.40),
    "bf16_tflops": ("bf16", "TFLOP/s", 0.40),
}
_FULL_POWER = 0.98
_UNITS = {
    "GB/s": {"MB/s": 1e-3, "GB/s": 1.0, "GiB/s": 2**30 / 1e9, "TB/s": 1e3},
    "TFLOP/s": {"GFLOP/s": 1e-3, "TFLOP/s": 1.0},
}


@dataclass(frozen=True)
class Gauge:
    title: str
    text: str
    share: float
    floor: float | None  # None where the figure cannot be judged
    source: str
    row: Measurement | None

    @property
    def low(self) -> bool:
        return self.floor is not None and self.share < self.floor


def card_of(run: Run, cards: Iterable[Card]) -> Mapping[str, Any]:
    """The card that was paid for; on the user's own machine, the one that the device says it is."""
    if isinstance(paid := run.rental.get("card"), dict):
        return paid
    named = (card for card in cards if re.search(card.device_pattern, card_name(run), re.IGNORECASE))
    return next((card.for_record() for card in named), {})


def gauges(run: Run, rows: Iterable[Measurement], card: Mapping[str, Any]) -> list[Gauge]:
    sheet = dict(card["sheet"]) if isinstance(card.get("sheet"), dict) else {}
    if peak := number(run.device.get("peak_bytes_per_s")):
        sheet.setdefault("memory_gbps", peak / 1e9)
    candidates = [row for row in rows if row.value and speaks_for_card(row)]
    found = []
    for key, (title, unit, floor) in _KEYS.items():
        scales, stated = _UNITS[unit], number(sheet.get(key))
        measured = [
            ((row.value or 0) * scales[row.unit], row)
            for row in candidates
            if row.detail.get("sheet") == key and row.unit in scales
        ]
        if stated and measured:
            value, row = max(measured, key=lambda pair: (_has_usual_size(pair[1]), pair[0]))
            text = f"{figure(value)} of {stated:.5g} {unit}"
            source = joined([row.pack, row.case, row.variant], " ")
            # A quick figure is timed before the clocks have risen, and a size of the user's may not fill the card.
            judged = run.profile != "quick" and _has_usual_size(row)
            found.append(Gauge(title, text, value / stated, floor if judged else None, source, row))
    limit, rated = number(run.device.get("limit_watts")), number(sheet.get("watts"))
    if limit and rated:
        found.append(Gauge("Power limit", f"{limit:.0f} of {rated:.0f} W", limit / rated, _FULL_POWER, "", None))
    return found


def _has_usual_size(row: Measurement) -> bool:
    return row.case == usual_name(row.case)


def facts(run: Run) -> str:
    memory, l2 = (number(run.device.get(key)) for key in ("memory_bytes", "l2_bytes"))
    price = number(run.rental.get("usd_per_hour"))
    return joined(
        [
            f"{memory / 2**30:.0f} GiB" if memory else None,
            f"{l2 / 2**20:.3g} MiB L2" if l2 else None,
            f"driver {run.device['driver']}" if run.device.get("driver") else None,
            str(run.host.get("cpu") or ""),
            joined([str(run.rental.get(key) or "") for key in ("cloud", "tier")], " "),
            f"${price:.2f} an hour" if price else None,
        ]
    )
