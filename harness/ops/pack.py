"""What stands in for a kernel pack's module. The client makes one too, so PyTorch is imported only to measure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from gpubench.harness.pack import Case, Context, Measurement, OutOfMemory, Settings, Skip
from gpubench.harness.spec.ops import Sources

SPEEDUPS = (0, 1, 2)  # the p of each fast_p


@dataclass(frozen=True)
class OpsPack:
    sources: Sources
    root: Path

    def names(self, settings: Settings) -> list[str] | None:
        """Only running a file of ops tells its cases."""
        return [problem.name for problem in self.sources.problems] or None

    def cases(self, context: Context) -> Iterable[Case]:
        if not find_spec("torch"):
            raise Skip("PyTorch is not installed here")
        from gpubench.harness.ops.cases import Session

        return Session(context, self.sources, self.root).cases()

    def derive(self, context: Context, rows: list[Measurement]) -> Iterator[Measurement]:
        if self.sources.candidate and self.sources.path.is_dir():
            yield from fast_p({each.name for each in self.sources.problems if not each.candidate}, rows)


def fast_p(unanswered: set[str], rows: list[Measurement]) -> Iterator[Measurement]:
    """KernelBench's score: the share of problems whose candidate is right, and over p times as fast as eager."""
    eager = {row.case: row.value for row in rows if row.variant == "eager"}
    own = [row for row in rows if row.role == "own"]
    # A candidate loses by being absent, or by needing more memory than there is where eager does not.
    lost = unanswered | {row.case for row in own if OutOfMemory.OPENING in (row.reason or "") and eager.get(row.case)}
    counted = [row for row in own if row.status != "skipped" or row.case in lost]
    for p in SPEEDUPS if counted else ():
        fast = sum(bool(row.value and (not p or (eager.get(row.case) or 0) > p * row.value)) for row in counted)
        note = f"{fast} of {len(counted)} problems; {len(own) - len(counted)} more were skipped"
        row = Measurement(stage="", pack="", case=f"fast_{p}", status="ok", unit="share", role="derived")
        row.value, row.detail["note"] = fast / len(counted), note
        yield row
