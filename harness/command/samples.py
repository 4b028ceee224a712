"""Many samples of one figure: keeping a fair few, and reading those that nvbench's `--jsonbin` writes."""

import math
import statistics
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gpubench.harness.command.numbers import Number
from gpubench.harness.command.rows import Figure
from gpubench.harness.record import units

MAX_SAMPLES = 1001  # kept of one row in one run; pytest-benchmark may take 100,000
MAX_FILE_BYTES = 16 << 20


class Times(NamedTuple):
    seconds: list[float]
    mean: float  # of all, before they were thinned


def kept(values: Sequence[float]) -> Sequence[int]:
    """Their places: evenly by rank, which keeps the median, and in their first order."""
    if len(values) <= MAX_SAMPLES or any(map(math.isnan, values)):
        return range(len(values))
    ranked = sorted(range(len(values)), key=values.__getitem__)
    return sorted(ranked[round(place * (len(values) - 1) / (MAX_SAMPLES - 1))] for place in range(MAX_SAMPLES))


def beside(results: Path) -> dict[str, Times]:
    """`out.json-bin/` has a file for each state: its times in seconds, as little-endian float32."""
    found = {}
    for path in results.with_name(f"{results.name}-bin").glob("*.bin"):
        if path.is_file() and 4 <= path.stat().st_size <= MAX_FILE_BYTES:
            data = path.read_bytes()
            seconds = struct.unpack_from(f"<{len(data) // 4}f", data)
            if all(0 < each < math.inf for each in seconds):
                found[_key(str(path))] = Times([seconds[place] for place in kept(seconds)], statistics.fmean(seconds))
    return found


def put_in(figure: Figure, files: Mapping[str, Times]) -> None:
    """In place of the figure's mean. A file with another mean is another run's."""
    if not figure.samples_file:
        return
    name, mean = figure.samples_file
    times = files.get(_key(name))
    if not times or not math.isclose(times.mean, mean, rel_tol=1e-4):
        return
    power = -1 if units.parse(figure.unit).is_rate else 1
    figure.samples = [Number(figure.samples[0].value * (each / mean) ** power, 0.0) for each in times.seconds]
    figure.detail["timer"] += " median"  # so that it is never compared with a mean
    figure.detail.pop("note", None)


def _key(path: str) -> str:
    """Older versions give the path from the working folder, and newer ones from the JSON."""
    return "/".join(PurePosixPath(path).parts[-2:])
