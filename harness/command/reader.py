"""From what a program printed and wrote to rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpubench.harness.command import metrics
from gpubench.harness.faults import Failure, Mismatch
from gpubench.harness.record.schema import Measurement
from gpubench.harness.spec.manifest import Command, Manifest
from gpubench.harness.spec.metric import Metric

MAX_OUTPUT_BYTES = 16 << 20  # that are read for figures, over all repeats of one case


class Output(NamedTuple):
    """One finished run of the program."""

    text: str  # as `metrics.visible` leaves it
    time: float = 0.0  # when it ended, on the run's clock
    # By name: the file that `results` names or, without metrics and `results`, each .json file that this run wrote.
    files: Sequence[tuple[str, bytes]] = ()


def read_rows(manifest: Manifest, outputs: Sequence[Output]) -> list[Measurement]:
    """Every metric's rows, failed ones too, pooled over the repeats. `check_output` has passed each of them."""
    rows = []
    for metric in manifest.metrics:
        try:
            rows += metrics.measure(manifest, metric, [_find(metric, output) for output in outputs])
        except Failure as error:
            rows.append(_failed(manifest, metric, Failure(f"pack.toml, metric {metric.name!r}: {error}")))
    return rows


def check_output(command: Command, text: str) -> None:
    """Raises Mismatch unless the output has the `pass` text and lacks the `fail` text."""
    if command.passes:
        try:
            metrics.require_pass(command.passes, text)
        except Mismatch as error:
            raise Mismatch(f"pack.toml: {error}{tail(text)}") from None
    if command.fail and command.fail in text:
        raise Mismatch(f"pack.toml: the output has the `fail` text {command.fail!r}{tail(text)}")


def failed_rows(manifest: Manifest, error: Failure) -> list[Measurement]:
    """A row for each metric of a run that gave no output to read."""
    return [_failed(manifest, metric, error) for metric in manifest.metrics]


def read_log(manifest: Manifest, log: Path) -> list[Measurement]:
    """The rows that a saved output of the program would give."""
    assert manifest.command
    try:
        with log.open("rb") as file:
            output = file.read(MAX_OUTPUT_BYTES + 1)
        if len(output) > MAX_OUTPUT_BYTES:
            raise Failure(f"{log} is larger than the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
        text = metrics.visible(output)
        check_output(manifest.command, text)
        return read_rows(manifest, [Output(text)])
    except Failure as error:
        return failed_rows(manifest, error)


def tail(text: str) -> str:
    lines = [line[:200] for line in text[-4000:].splitlines() if line.strip()][-8:]
    return "\n".join([". The output ended:", *lines]) if lines else ". It printed nothing."


def _find(metric: Metric, output: Output) -> list[metrics.Match]:
    try:
        return metrics.find(metric, output.text, output.time)
    except Failure as error:
        raise Failure(f"{error}{tail(output.text)}") from None


def _failed(manifest: Manifest, metric: Metric, error: Failure) -> Measurement:
    row = metrics.blank(manifest, metric, "failed", str(error))
    if isinstance(error, Mismatch):
        row.detail["mismatch"] = True
    return row
