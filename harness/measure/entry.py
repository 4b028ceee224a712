"""One variant's samples, and how they become its row."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from gpubench.harness.backends.device import Device, Timing
from gpubench.harness.measure import findings
from gpubench.harness.measure.calls import Calls
from gpubench.harness.pack import Case, Variant
from gpubench.harness.record.detail import from_pack
from gpubench.harness.record.schema import Finding, Measurement


@dataclass(eq=False)
class Entry:
    case: Case
    variant: Variant
    row: Measurement
    launch_s: float = 0.0
    sustained: bool = False
    taken: list[tuple[int, Timing]] = field(default_factory=list)
    calls: Calls | None = None

    @property
    def standing(self) -> bool:
        return self.row.reason is None

    def seconds(self) -> tuple[list[float], list[Finding]]:
        """Of one launch in each sample, and why they are not by the device's clock."""
        by_host = self.case.detail.get("timer") == "host"
        disagreement = [] if by_host or not self.taken else findings.clocks([timing for _, timing in self.taken])
        by_wall = by_host or disagreement
        return [(each.wall_s if by_wall else each.device_s) / count for count, each in self.taken], disagreement

    def conclude(self, device: Device) -> None:
        case, row, info = self.case, self.row, device.info
        seconds, disagreement = self.seconds()
        work = self.variant.work or case.work
        row.status, row.samples = "ok", [case.unit.value(work, each) for each in seconds]
        row.findings += [*disagreement, *(self.calls.findings if self.calls else ()), *self.variant.findings]
        detail: dict[str, Any] = {
            "ended": row.times[-1],
            "seconds": sum(timing.wall_s for _, timing in self.taken),
            "launches": sum(count for count, _ in self.taken),
        }
        if self.calls:
            detail |= self.calls.detail
        if case.declared:
            unit, amount = case.declared
            detail |= {"rate": unit.value(amount, statistics.median(seconds)), "rate_unit": unit.name}
        if self.sustained:
            # The figure is the card's steady rate, so the third in which it warmed up is set apart.
            cut = len(seconds) // 3
            detail["warm_up"] = {"samples": row.samples[:cut], "times": row.times[:cut]}
            row.samples, row.times, seconds = row.samples[cut:], row.times[cut:], seconds[cut:]
        row.value = statistics.median(row.samples)
        if (moved := self.variant.moved_bytes or case.moved_bytes) is not None:
            detail["bytes_per_s"] = moved / statistics.median(seconds)
        if case.working_set_bytes:
            detail["working_set_bytes"] = case.working_set_bytes
            if info.l2_bytes:
                detail["l2_ratio"] = case.working_set_bytes / info.l2_bytes
        if row.role != "competitor" and device.used:
            detail["compile"] = "; ".join(sorted(device.used))
        row.detail |= from_pack({**detail, **case.detail, **self.variant.detail})
