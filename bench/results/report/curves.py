"""Cases that differ in one number are drawn as a curve: a sweep, an op's shapes, a roofline."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpubench.bench.results.figures import better, figure, joined, number
from gpubench.bench.results.latest import Latest
from gpubench.bench.results.report.blocks import Dot, Line, Lines, link, name_of
from gpubench.bench.results.table import clipped
from gpubench.harness.record.schema import Measurement

MIN_DOTS = 3
MAX_CURVES = 12

_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
_PARAMETER = re.compile(rf"(?<!\S)(?:(?P<key>\w+)=(?P<value>{_NUMBER})|(?P<size>{_NUMBER}) ?(?P<unit>MiB))(?!\S)")

DIRECTIONS = {"higher": "higher is better", "lower": "lower is better", None: ""}


class Sweep(NamedTuple):
    title: str
    parameter: str
    members: list[tuple[float, Latest]]


def sweeps(found: Iterable[Latest]) -> list[Sweep]:
    """Each case goes in the curve of its parameter with the most values."""
    groups: dict[tuple[str, str, str, str, str], list[tuple[float, Latest]]] = defaultdict(list)
    for each in found:
        pack, stage, case, flags = each.work
        if each.lead and each.lead.role != "derived":
            for match in _PARAMETER.finditer(case[:240]):
                rest = " ".join((case[: match.start()] + case[match.end() :]).split())
                key = pack, stage, rest, flags, match["key"] or match["unit"]
                groups[key].append((float(match["value"] or match["size"]), each))
    made, used = [], set[int]()
    for key, members in sorted(groups.items(), key=lambda pair: -len(dict(pair[1]))):
        if len(dict(members)) >= MIN_DOTS and not used.issuperset(id(each) for _, each in members):
            used.update(id(each) for _, each in members)
            made.append(Sweep(clipped(joined(key[:4], " "), 120), key[4], sorted(members, key=lambda pair: pair[0])))
    return made[:MAX_CURVES]


def by_card(sweep: Sweep) -> Iterator[Lines]:
    return _drawn(sweep, lambda each: [(each.card, each.lead)] if each.lead else [], coloured=True)


def by_variant(sweep: Sweep) -> Iterator[Lines]:
    def named(each: Latest) -> list[tuple[str, Measurement]]:
        # The winner of a trial may be another at each size.
        return [("ours" if "trial" in row.detail else name_of(each, row) or "ours", row) for row in each.rows]

    return _drawn(sweep, named, coloured=False)


def _drawn(sweep: Sweep, rows: Callable[[Latest], list[tuple[str, Measurement]]], coloured: bool) -> Iterator[Lines]:
    charts: dict[str, Lines] = {}
    lines: dict[tuple[str, str], Line] = {}
    for x, each in sweep.members:
        for name, row in rows(each):
            if row.value is None:
                continue
            unit = clipped(row.unit or "", 40)
            about = joined([f"by {sweep.parameter}", DIRECTIONS[better(row)]], ", ")
            chart = charts.setdefault(unit, Lines(sweep.title, about, sweep.parameter, unit, []))
            if (unit, name) not in lines:
                style = "" if coloured else {"competitor": "dashed", "ceiling": "dotted"}.get(row.role, "")
                lines[unit, name] = Line(name, [], each.card if coloured else "", style)
                chart.lines.append(lines[unit, name])
            lines[unit, name].dots.append(_dot(x, each, row))
            l2 = number(each.run.device.get("l2_bytes"))
            if l2 and not coloured and sweep.parameter.casefold() == "mib":
                chart.marks = [(l2 / 2**20, f"L2 {l2 / 2**20:.3g} MiB")]
    for chart in charts.values():
        values = [dot.y for line in chart.lines for dot in line.dots]
        chart.log_y = 0 < 20 * min(values) < max(values)
        yield chart


def _dot(x: float, each: Latest, row: Measurement) -> Dot:
    text = clipped(joined([row.case, name_of(each, row), figure(row)]), 160)
    return Dot(x, row.value or 0, text, link(each, row), each.is_doubtful(row))


def rooflines(found: Iterable[Latest]) -> Iterator[Lines]:
    """Of one card. The roof is its memory's physical limit, and then the best rate that it gave."""
    groups = defaultdict(list)
    for each in found:
        for row in each.rows:
            intensity = number(row.detail.get("intensity"))
            if intensity and intensity > 0 and (row.value or 0) > 0 and row.role == "own":
                title = joined([row.pack, str(row.detail.get("precision") or row.case), each.work.flags], " ")
                groups[clipped(title, 120), clipped(row.unit or "", 40)].append((each, _dot(intensity, each, row)))
    for (title, unit), members in list(groups.items())[:MAX_CURVES]:
        dots = sorted(dot for _, dot in members)
        lines = [Line("measured", dots)]
        scale, peak = {"G": 1e9, "T": 1e12}.get(unit[:1]), number(members[0][0].run.device.get("peak_bytes_per_s"))
        if scale and peak and peak > 0:
            slope, top = peak / scale, max(dot.y for dot in dots)
            corners = (dots[0].x, min(dots[-1].x, max(dots[0].x, top / slope)), dots[-1].x)
            lines.append(Line("roof", [Dot(x, min(top, x * slope)) for x in corners], style="dotted"))
        yield Lines(title, "by operational intensity", "operations per byte", unit, lines, log_y=True)
