"""Each card's latest figures in the formats of Bencher and of github-action-benchmark."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpubench.bench.results.figures import better, joined, remarks
from gpubench.bench.results.latest import Latest, is_the_cards, quartiles
from gpubench.bench.results.table import clipped
from gpubench.harness.record.schema import Better, Measurement

MAX_MEASURE_CHARS = 64  # Bencher's limit


class Exported(NamedTuple):
    name: str
    latest: Latest
    row: Measurement


def chosen(found: Iterable[Latest], left_out: list[str]) -> list[Exported]:
    """The pack's own figures. Neither tracker can show a failure, or a figure that is not the card's."""
    kept: dict[str, Exported] = {}
    for each in _named(found):
        if is_the_cards(each.row):
            kept.setdefault(each.name, each)
        else:
            why = each.row.reason or joined(finding.text for finding in each.row.findings) or "it is not above zero"
            left_out.append(clipped(f"{each.name}: {why}"))
    return list(kept.values())


def _named(found: Iterable[Latest]) -> Iterator[Exported]:
    for each in found:
        for figure in each.summary.works[each.work]:
            name = joined([each.card, str(each.work), clipped(figure.variant, 80)], " / ")
            yield Exported(name, each, each.run.measurements[figure.row])


def to_bencher(figures: Iterable[Exported]) -> str:
    """Bencher Metric Format, version 0. The measure is named after the unit, so that no plot mixes two."""
    found = {}
    for name, _, row in figures:
        bounds = dict(zip(("lower_value", "upper_value"), quartiles(row) or (), strict=False))
        found[name] = {clipped(row.unit or "", MAX_MEASURE_CHARS) or "value": {"value": row.value, **bounds}}
    return json.dumps(found, indent=1) + "\n"


def to_action_benchmark(figures: Iterable[Exported], direction: Better) -> str:
    """A file has one direction, so rates and times take one each."""
    found = []
    for name, each, row in figures:
        if better(row) == direction:
            spread = quartiles(row)
            about = [f"commit {each.summary.revision}" if each.summary.commit else "", f"run {each.summary.name}"]
            about += [f"⚠ {each.summary.trouble}" if each.summary.trouble else ""]
            about += [f"⚠ {clipped(finding.text)}" for finding in remarks(row)]
            found.append(
                {"name": name, "unit": clipped(row.unit or "", 40), "value": row.value, "extra": joined(about, "\n")}
                | ({"range": f"± {(spread[1] - spread[0]) / 2:.3g}"} if spread else {})
            )
    return json.dumps(found, indent=1) + "\n"
