"""From what a program printed and wrote to rows."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpubench.harness.command import documents, metrics, rows, samples
from gpubench.harness.command.formats import UnknownFormat
from gpubench.harness.command.rows import Figure
from gpubench.harness.faults import Failure, Mismatch
from gpubench.harness.measure import findings
from gpubench.harness.record.schema import Measurement
from gpubench.harness.spec.manifest import Command, Manifest

MAX_OUTPUT_BYTES = 16 << 20  # that are read for figures, over all repeats of one case


class Output(NamedTuple):
    """One finished run of the program."""

    text: str  # as `metrics.visible` leaves it
    time: float = 0.0  # when it ended, on the run's clock
    # By name: the file that `results` names or, without metrics and `results`, each .json file that this run wrote.
    files: Sequence[tuple[str, bytes]] = ()
    times: Mapping[str, samples.Times] = {}  # from the files that nvbench writes beside those


def read_rows(manifest: Manifest, outputs: Sequence[Output]) -> list[Measurement]:
    """Every row, failed ones too, pooled over the repeats. `check_output` has passed each of them."""
    texts, times = [output.text for output in outputs], [output.time for output in outputs]
    found = []
    for metric in manifest.metrics:
        try:
            found += metrics.measure(manifest, metric, texts, times)
        except Failure as error:
            ending = tail(error.text) if isinstance(error, metrics.NoMatch) else ""
            failure = Failure(f"pack.toml, metric {metric.name!r}: {error}{ending}")
            found.append(_failed(manifest, Figure(metric.name, unit=metric.unit, better=metric.better), failure))
    asked = bool(manifest.command and manifest.command.results)
    if asked or not manifest.metrics:
        try:
            found += rows.of_figures(manifest, [_results(output, asked) for output in outputs], times)
        except Failure as error:
            found.append(_failed(manifest, Figure("results"), error))
    return found


def _results(output: Output, asked: bool) -> list[Figure]:
    """Unless the pack has asked for them, files in other formats are passed over, and the output itself may serve."""
    if asked and not output.files:
        raise Failure("pack.toml: the program wrote no `results` file")
    by_file = {}
    for name, data in output.files:
        text = metrics.visible(data) if name == "-" else data.decode("utf-8-sig", errors="replace")
        by_file[name] = _figures("the output" if name == "-" else name, text, output, asked)
    if not any(by_file.values()):
        by_file = {"": _figures("the output", output.text, output, asked)}
    files_of = Counter(case for figures in by_file.values() for case in {figure.case for figure in figures})
    for name, figures in by_file.items():
        for figure in figures:
            figure.case = f"{name} {figure.case}" if files_of[figure.case] > 1 else figure.case
    return documents.numbered([figure for figures in by_file.values() for figure in figures])


def _figures(name: str, text: str, output: Output, asked: bool) -> list[Figure]:
    try:
        return documents.read(text, output.times)
    except Failure as error:
        if isinstance(error, UnknownFormat) and not asked:
            return []
        raise Failure(f"{name}: {error}") from None


def check_output(command: Command, text: str) -> None:
    """Raises Mismatch unless the output has the `pass` text and lacks the `fail` text."""
    if command.passes and not _has_whole(command.passes, text):
        raise Mismatch(f"pack.toml: the output lacks the `pass` line {command.passes!r}{tail(text)}")
    # Even inside a longer word: a figure is better refused than wrongly shown.
    if command.fail and (found := re.search(_spaced(command.fail), text)):
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.end() + 200].partition("\n")[0]
        raise Mismatch(f"pack.toml: the output has the `fail` text {command.fail!r}, in: {line.strip()[-300:]}")


def _spaced(line: str) -> str:
    return r"\s+".join(map(re.escape, line.split()))


def _has_whole(line: str, text: str) -> bool:
    """`PASS` is not found in `PASSED`, nor `0 errors` in `10 errors`, nor `errors: 0` in `errors: 0.5`."""
    if not (line := line.strip()):
        return False
    after = r"(?![.,]?\d|\w)" if line[-1].isdigit() else r"(?!\w)" if line[-1].isalnum() else ""
    joined = re.compile(r"(?:\w|\d[.,])\Z" if line[0].isdigit() else r"\w\Z")
    return any(
        not (line[0].isalnum() and joined.search(text, max(0, found.start() - 2), found.start()))
        for found in re.finditer(_spaced(line) + after, text)
    )


def failed_rows(manifest: Manifest, error: Failure) -> list[Measurement]:
    """A row for each metric of a run that gave no output to read."""
    figures = (Figure(metric.name, unit=metric.unit, better=metric.better) for metric in manifest.metrics)
    return [_failed(manifest, figure, error) for figure in figures]


def read_log(manifest: Manifest, log: Path) -> list[Measurement]:
    """The rows that a saved output of the program would give, or its saved `results` file."""
    assert manifest.command
    try:
        with log.open("rb") as file:
            output = file.read(MAX_OUTPUT_BYTES + 1)
        if len(output) > MAX_OUTPUT_BYTES:
            raise Failure(f"{log} is larger than the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
        text = metrics.visible(output)
        if manifest.metrics or manifest.command.results in (None, "-"):
            check_output(manifest.command, text)
        files = [(log.name, text.encode())] if manifest.command.results else []
        found = read_rows(manifest, [Output(text, files=files, times=samples.beside(log))])
    except Failure as error:
        return failed_rows(manifest, error) or [_failed(manifest, Figure("results"), error)]
    for row in found:
        row.findings += findings.spread(row.samples)
    return found


def tail(text: str) -> str:
    lines = [line[:200] for line in text[-4000:].splitlines() if line.strip()][-8:]
    return "\n".join([". The output ended:", *lines]) if lines else ". It printed nothing."


def _failed(manifest: Manifest, figure: Figure, error: Failure) -> Measurement:
    row = rows.blank(manifest, figure, "failed", str(error))
    if isinstance(error, Mismatch):
        row.detail["mismatch"] = True
    return row
