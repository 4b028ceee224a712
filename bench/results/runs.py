"""A stored run as the Python API gives it. See docs/python.md."""

from pathlib import Path
from typing import Any, TypedDict

from gpubench.bench.results.figures import better, card_name, commit, remarks, standing, trouble
from gpubench.bench.results.folder import Result


class Row(TypedDict):
    """One figure, with enough of its run to be put in a table with those of others."""

    run: str
    stack: str
    card: str
    started: str
    commit: str
    label: str
    run_status: str
    stage: str
    pack: str
    case: str
    variant: str
    backend: str
    role: str
    status: str
    value: float | None
    unit: str
    better: str | None
    reason: str | None
    findings: list[str]
    samples: list[float]


class Run:
    """`record` is the whole of its run.json."""

    def __init__(self, result: Result) -> None:
        self.record = record = result.run
        self.name: str = result.name
        self.stack: str = result.stack
        self.folder: Path = result.path.parent
        self.card: str = card_name(record)
        self.status: str = standing(record).lower()
        self.reason: str | None = trouble(record) or None
        self.exit_status: int | None = record.exit_status
        self.cost_usd: float | None = record.rental.get("cost_usd")
        self.warnings: list[str] = record.warnings

    def __repr__(self) -> str:
        return f"<Run {self.name}: {self.record.suite} on {self.card}, {self.status}>"

    @property
    def rows(self) -> list[Row]:
        """A check that passed is no figure, so it has no row."""
        record = self.record
        return [
            Row(
                run=self.name,
                stack=self.stack,
                card=self.card,
                started=record.started,
                commit=commit(record),
                label=record.label,
                run_status=self.status,
                stage=row.stage,
                pack=row.pack,
                case=row.case,
                variant=row.variant or "",
                backend=row.backend or "",
                role=row.role,
                status=row.status,
                value=row.value,
                unit=row.unit or "",
                better=better(row),
                reason=row.reason,
                findings=[each.text for each in remarks(row)],
                samples=row.samples,
            )
            for row in record.measurements
            if row.stage != "gate" or row.status == "failed"
        ]

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        fields = {name: value for name, value in vars(self).items() if name != "record"}
        return fields | {"folder": str(self.folder), "rows": self.rows}
