"""Reading a record's figures: which rows are benchmarks, which one speaks for the card, and how it is written."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpubench.harness.record import units
from gpubench.harness.record.row import figure as digits
from gpubench.harness.record.schema import Better, Finding, Measurement, Run


class Benchmark(NamedTuple):
    stage: str
    pack: str
    case: str

    def __str__(self) -> str:
        return " ".join(dict.fromkeys(part for part in (self.pack, self.stage, self.case) if part not in _UNSAID))


# Stage names that add nothing to a title.
_UNSAID = ("", "raw")
_UNCHECKED = Finding("unchecked", "unchecked: no `pass` line")


def benchmarks(run: Run) -> dict[Benchmark, list[Measurement]]:
    """The run's rows by benchmark. The gate's rows count checks, so they appear only for a failure of their own."""
    found = defaultdict(list)
    said = {
        (row.pack, row.case, row.variant, row.reason) for row in run.measurements if row.reason and row.stage != "gate"
    }
    for row in run.measurements:
        if row.stage != "gate" or (
            row.status == "failed" and (row.pack, row.case, row.variant, row.reason) not in said
        ):
            found[Benchmark(row.stage, row.pack, row.case)].append(row)
    return dict(found)


def speaks_for_card(row: Measurement) -> bool:
    """Not a kernel that is only there for its portability, nor a figure from another device of the machine."""
    return row.detail.get("headline") is not False and "device" not in row.detail


def is_named_variant(row: Measurement) -> bool:
    """A kernel's variants are tunings, of which the best stands for it. A command's or an op's are each a result."""
    return "speedup" in row.detail or bool(row.variant and "checked" in row.detail)


def is_users(row: Measurement) -> bool:
    """A command's `baseline` variant is shown as a competitor, but it is the user's code like the others."""
    return row.role == "own" or (row.role == "competitor" and "checked" in row.detail)


def headline(rows: list[Measurement]) -> Measurement | None:
    """The card's figure for one benchmark, or else the row that says why there is none."""
    allowed = [row for row in rows if speaks_for_card(row) and row.role != "ceiling"]
    ours = [row for row in allowed if row.role != "competitor"] or allowed
    return Measurement.best(ours) or min(ours, key=lambda row: row.status != "failed", default=None)


def number(value: Any) -> float | None:
    """A number from one of the record's free-form tables, which a pod wrote."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def better(row: Measurement) -> Better | None:
    """None where neither its unit nor its metric says which way is better."""
    return None if row.detail.get("better_unknown") else row.better


def timer(row: Measurement) -> str:
    """Figures of different timers are never compared as equals."""
    return str(row.detail.get("timer") or "batch")


def method(run: Run) -> str:
    """The timers and TF32 settings that the rows state."""
    rows = [row for row in run.measurements if row.value is not None]
    timers = joined((str(row.detail.get("timer") or "") for row in rows), ", ")
    tf32 = joined((str(row.detail.get("tf32") or "") for row in rows), "; ")
    return joined([timers and f"Timer: {timers}.", tf32 and f"TF32: {tf32}."], " ")


class Rate(NamedTuple):
    value: float
    unit: str


def work_rate(row: Measurement) -> Rate | None:
    """What an op's time comes to, where it declares its work."""
    rate = number(row.detail.get("rate"))
    return Rate(rate, str(row.detail.get("rate_unit") or "")) if rate and row.value else None


def per_dollar(row: Measurement, run: Run) -> Rate | None:
    """The work that one US dollar buys at the row's rate."""
    value, name = work_rate(row) or (row.value, row.unit or "")
    price, unit = number(run.rental.get("usd_per_hour")), units.parse(name)
    if not value or not price or not unit.is_rate or row.role == "derived" or "device" in row.detail:
        return None
    bought = number(value / unit.per_size * 3600 / price)
    return Rate(bought, units.per_dollar(name)) if bought and (work_rate(row) or row.better == "higher") else None


def figure(row: Measurement) -> str:
    return row.status if row.value is None else f"{digits(row.value)} {row.unit or ''}".rstrip()


def remarks(row: Measurement) -> list[Finding]:
    """What a reader must know before trusting the row."""
    unchecked = row.value is not None and row.detail.get("checked") is False
    return [*row.findings, *([_UNCHECKED] if unchecked else [])]


def variant_name(row: Measurement, run: Run) -> str:
    said = (run.device.get("backend"), *(row.variant or "").split())
    backend = None if row.backend in said else row.backend
    ceiling = "ceiling" if row.role == "ceiling" and "ceiling" not in (row.variant or "") else None
    return joined([row.variant, backend, str(row.detail.get("device") or ""), ceiling])


def standing(run: Run) -> str:
    """`complete` only if the run and all of its parts ended well."""
    if run.status in ("running", "interrupted") or (run.lost and run.status != "failed"):
        return "PARTIAL"
    if any(each.status in ("pending", "running") for each in run.stages):
        return "PARTIAL"
    statuses = {row.status for row in run.measurements if row.role == "own" or row.status == "ok"}
    if run.status == "failed" or "failed" in statuses | {stage.status for stage in run.stages}:
        return "FAILED"
    return "complete" if "ok" in statuses else "NO FIGURES"


def trouble(run: Run) -> str:
    """Why a run is not complete; empty if it is."""
    if standing(run) == "complete":
        return ""
    reasons = [
        run.reason,
        *(f"the record ends in the stage {stage.name}" for stage in run.stages if stage.status == "running"),
        *(f"{stage.name}: {stage.reason}" for stage in run.stages if stage.status == "failed"),
        *(f"{row.pack} {row.case}: {row.reason}" for row in run.measurements if row.status == "failed"),
        "some of its files were lost with its pod" if run.lost else None,
        "it did not finish" if run.status != "complete" else None,
        *(row.reason for row in run.measurements),
    ]
    return next((reason for reason in reasons if reason), "nothing was measured")


def card_name(run: Run) -> str:
    return str(run.device.get("name") or "unknown device")


def machine(run: Run) -> str:
    return str(run.device.get("uuid") or (card_name(run), run.host.get("name"), run.rental.get("machine")))


def settings(run: Run) -> list[str]:
    return sorted(flag.removeprefix("--set=") for flag in run.arguments if flag.startswith("--set="))


def chosen_backend(run: Run) -> str | None:
    """Where --backend took the run off the card's usual one. Its figures are then no repeat of the card's."""
    backend = str(run.device.get("backend"))
    usual = "cuda" if run.device.get("vendor") == "nvidia" else "opencl"
    return backend if backend != usual and f"--backend={backend}" in run.arguments else None


def joined(parts: Iterable[str | None], between: str = " · ") -> str:
    return between.join(dict.fromkeys(part for part in parts if part))


def commit(run: Run) -> str:
    """Short, and marked where the tree had edits on top of it. Empty outside a repository."""
    found = str(run.bundle.get("commit") or "")[:10]
    return f"{found}-dirty" if found and run.bundle.get("dirty") else found
