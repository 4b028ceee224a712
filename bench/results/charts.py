"""What the report's charts show, as plain data. templates/report.js draws it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gpubench.bench.results.figures import Benchmark, figure, headline, joined, number, remarks, standing, variant_name
from gpubench.bench.results.folder import Result
from gpubench.bench.results.table import one_line
from gpubench.harness.record.row import figure as digits
from gpubench.harness.record.schema import Measurement, Run

MAX_POINTS = 1200  # of one line
MAX_BARS = 40  # of one card in one chart; the rest are listed
SUSTAINED_S = 5.0

_LEVELS = ("failed", "finding", "skipped", "plain")

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Measured:
    """A card's newest rows of one benchmark."""

    card: int
    result: Result
    benchmark: Benchmark
    rows: list[Measurement]

    @cached_property
    def caveat(self) -> str:
        status = standing(self.result.run)
        return "" if status == "complete" else one_line(f"from a run that is {status.lower()}: {self.result.name}")


class Note(NamedTuple):
    card: int
    level: str  # one of _LEVELS
    subject: str
    text: str
    lead: bool = True  # shown when all cards are, and not only beside its own


@dataclass
class Chart:
    kind: str  # bars, lines or timeline
    title: str
    subtitle: str = ""
    origin: str = ""  # its pack and stage
    marks: list[dict[str, Any]] = field(default_factory=list)  # each with its `card`
    notes: list[Note] = field(default_factory=list)
    axes: dict[str, Any] = field(default_factory=dict)

    @property
    def cards(self) -> list[int]:
        return sorted({mark["card"] for mark in self.marks} | {note.card for note in self.notes})

    def remark(self, each: Measured, row: Measurement, subject: str, lead: bool = True) -> None:
        if row.value is None:
            self.notes.append(Note(each.card, row.status, subject, one_line(row.reason or "no reason given"), lead))
        self.notes += [Note(each.card, "finding", subject, one_line(found.text), lead) for found in remarks(row)]

    def disclose(self, each: Measured) -> None:
        if caveat := each.caveat:
            self.notes.append(Note(each.card, "finding", "", caveat))

    def merged_notes(self) -> list[tuple[Note, list[int]]]:
        """Gravest first, each with its cards. What several rows or cards have in common is said once."""
        subjects: dict[Note, list[str]] = defaultdict(list)
        for note in self.notes:
            subjects[note._replace(subject="")].append(note.subject)
        drawn = Counter(mark["card"] for mark in self.marks)
        cards: dict[Note, list[int]] = defaultdict(list)
        for note, names in subjects.items():
            of_all = note.level == "plain" and len(names) == drawn[note.card]
            cards[note._replace(card=0, subject="" if of_all else one_line(joined(names, ", "), 160))].append(note.card)
        return sorted(cards.items(), key=lambda pair: _LEVELS.index(pair[0].level))


def is_sweep(each: Measured) -> bool:
    return each.benchmark.stage == "sweep" and each.rows[0].role != "derived" and _mib(each.rows[0]) is not None


def is_roofline(each: Measured) -> bool:
    return any(number(row.detail.get("intensity")) is not None for row in each.rows)


def bars(measured: Iterable[Measured]) -> list[Chart]:
    """One chart for each benchmark and unit."""
    groups: dict[tuple[Benchmark, str], list[tuple[Measured, Measurement]]] = defaultdict(list)
    units: dict[Benchmark, str] = {}
    pairs = [(each, row) for each in measured for row in each.rows]
    for each, row in pairs:
        if row.unit:
            units.setdefault(each.benchmark, row.unit)
    for each, row in pairs:
        groups[each.benchmark, row.unit or units.get(each.benchmark, "")].append((each, row))
    charts = []
    for (benchmark, unit), members in groups.items():
        lower = any(row.better == "lower" for _, row in members)
        direction = "" if members[0][1].role == "derived" else f"{'lower' if lower else 'higher'} is better"
        origin = one_line(joined([benchmark.pack, benchmark.stage]))
        chart = Chart(
            "bars",
            one_line(benchmark.case),
            one_line(joined(["ratio" if unit == "x" else unit, direction], ", ")),
            origin,
        )
        leads = {each.card: headline(each.rows) for each in {each.card: each for each, _ in members}.values()}
        drawn: dict[int, int] = defaultdict(int)
        for each, row in sorted(members, key=lambda member: (member[1].value or 0) * (1 if lower else -1)):
            name, lead = one_line(variant_name(row, each.result.run), 80), row is leads[each.card]
            chart.remark(each, row, name, lead or row.value is None)
            chart.disclose(each)
            if row.value is not None and drawn[each.card] >= MAX_BARS and not lead:
                chart.notes.append(Note(each.card, "plain", name, figure(row), False))
            elif row.value is not None:
                drawn[each.card] += 1
                chart.marks.append(_bar(each, row, row.value, name, lead))
                chart.notes += [Note(each.card, "plain", name, text, False) for text in _context(row)]
        charts.append(chart)
    return charts


def _bar(each: Measured, row: Measurement, value: float, name: str, lead: bool) -> dict[str, Any]:
    share = number(row.detail.get("ceiling_share")) if value == row.value else None
    text = joined(
        [
            digits(value) if abs(value) < 1e5 else f"{value:,.0f}".replace(",", "\u202f"),
            (share and f"{share:.0%}") or None,
        ]
    )
    warned = bool(remarks(row)) or bool(each.caveat)
    return {
        "card": each.card,
        "name": name,
        "value": value,
        "text": text,
        "role": row.role,
        "lead": lead,
        "warned": warned,
    }


def _context(row: Measurement) -> Iterator[str]:
    if ratio := number(row.detail.get("l2_ratio")):
        yield f"working set {ratio:.3g}x the L2"
    for text in (row.detail.get("version"), row.detail.get("note"), row.answer and f"answer {row.answer}"):
        if text:
            yield one_line(str(text), 200)


def economy(measured: Iterable[Measured]) -> list[Chart]:
    """Work for a dollar and for a joule (a rate per watt), for the first rate of each pack."""
    charts: dict[tuple[str, str], Chart] = {}
    firsts: dict[str, tuple[Benchmark, str]] = {}
    for each in measured:
        row = headline(each.rows)
        if row is None or not (row.unit or "").endswith(("/s", "/sec")):
            continue
        if firsts.setdefault(row.pack, (each.benchmark, row.unit or "")) != (each.benchmark, row.unit):
            continue
        work = (row.unit or "").rpartition("/")[0]
        for key, title, unit, why in (
            ("per_dollar", "per dollar", f"{work} for one US dollar", "this machine has no price"),
            ("per_joule", "per watt", f"{row.unit} per watt", "its power was not measured"),
        ):
            chart = Chart("bars", one_line(f"{row.case}, {title}"), one_line(unit), one_line(row.pack))
            chart = charts.setdefault((row.pack, key), chart)
            chart.remark(each, row, "")
            chart.disclose(each)
            if value := number(row.detail.get(key)):
                chart.marks.append(_bar(each, row, value, one_line(variant_name(row, each.result.run), 80), True))
                chart.marks.sort(key=lambda mark: -mark["value"])
            elif row.value is not None:
                chart.notes.append(Note(each.card, "skipped", "", why))
    return [chart for chart in charts.values() if chart.marks]


def sweeps(measured: Iterable[Measured]) -> list[Chart]:
    charts: dict[str, Chart] = {}
    lines: dict[tuple[str, int, str], dict[str, Any]] = {}
    for each in measured:
        pack = each.benchmark.pack
        chart = charts.setdefault(
            pack, Chart("lines", one_line(pack), "rate by working set", axes={"x": "MiB", "base": 2})
        )
        chart.disclose(each)
        ceiling = Measurement.best(row for row in each.rows if row.role == "ceiling")
        for name, row in (("", headline(each.rows)), ("ceiling", ceiling)):
            if row is None:
                continue
            chart.remark(each, row, one_line(joined([row.case, name], " ")), not name)
            if row.value is not None and (size := _mib(row)):
                if (pack, each.card, name) not in lines:
                    l2 = number(each.result.run.device.get("l2_bytes"))
                    lines[pack, each.card, name] = _line(chart, each, name, not name)
                    chart.marks[-1] |= {"dashed": bool(name), "l2": l2 / 2**20 if l2 and not name else None}
                    chart.axes["y"] = one_line(row.unit or "")
                _plot(lines[pack, each.card, name], size, row)
    return list(charts.values())


def rooflines(measured: Iterable[Measured]) -> list[Chart]:
    """A chart for each precision. The roof is the card's own: its best rate, and its memory's physical limit."""
    charts: dict[tuple[str, str], Chart] = {}
    lines: dict[tuple[str, str, int], dict[str, Any]] = {}
    for each in measured:
        for row in each.rows:
            intensity = number(row.detail.get("intensity"))
            key = row.pack, str(row.detail.get("precision") or row.case)
            chart = Chart("lines", one_line(" ".join(key)), "rate by operational intensity")
            chart = charts.setdefault(key, chart)
            chart.remark(each, row, one_line(joined([row.case, row.variant], " ")))
            chart.disclose(each)
            if row.value and intensity and row.role == "own":
                if (*key, each.card) not in lines:
                    lines[(*key, each.card)] = _line(chart, each, "", True)
                    scale = {"G": 1e9, "T": 1e12}.get((row.unit or " ")[0])
                    peak = number(each.result.run.device.get("peak_bytes_per_s"))
                    chart.marks[-1]["slope"] = peak / scale if peak and scale else None
                    chart.axes = {"x": "operations per byte", "y": one_line(row.unit or ""), "base": 10, "log": True}
                _plot(lines[(*key, each.card)], intensity, row)
    return list(charts.values())


def _line(chart: Chart, each: Measured, name: str, lead: bool) -> dict[str, Any]:
    chart.marks.append({"card": each.card, "name": name, "lead": lead, "points": []})
    return chart.marks[-1]


def _plot(line: dict[str, Any], x: float, row: Measurement) -> None:
    line["points"].append((x, row.value, one_line(f"{row.case}: {figure(row)}"), bool(remarks(row))))


def _mib(row: Measurement) -> float | None:
    if named := re.search(r"(\d{1,9}(?:\.\d+)?) ?MiB", row.case):
        return float(named[1])
    size = number(row.detail.get("working_set_bytes"))
    return size / 2**20 if size and size > 0 else None


def timeline(card: int, result: Result) -> Chart:
    """Rate, clock, temperature and power on one time axis."""
    run = result.run
    chart = Chart("timeline", one_line(run.suite), one_line(result.name))
    chart.disclose(Measured(card, result, Benchmark("", "", ""), []))
    own = [row for row in run.measurements if row.role == "own" and row.value and len(row.times) > 1]
    longest = max(own, key=lambda row: len(row.times) > 4 and row.times[-1] - row.times[0], default=None)
    if longest and (len(own) == 1 or longest.times[-1] - longest.times[0] >= SUSTAINED_S):
        _panel(chart, card, f"{longest.pack} {longest.case}, {longest.unit}", _samples(longest))
        chart.notes += [Note(card, "finding", "", one_line(found.text)) for found in remarks(longest)]
    elif own:
        shares = sorted((time, 100 * value / (row.value or 1)) for row in own for time, value in _samples(row))
        _panel(chart, card, "each sample, % of its figure", shares, dots=True)
    unknown = []
    for title, points in _telemetry(run):
        _panel(chart, card, title, points)
        unknown += [] if points else [title.partition(",")[0]]
    if unknown:
        chart.notes.append(Note(card, "plain", "", f"unknown, since it could not be read: {', '.join(unknown)}"))
    return chart


def _telemetry(run: Run) -> Iterator[tuple[str, Points]]:
    for title, key in (("clock, MHz", "clock_mhz"), ("temperature, °C", "celsius"), ("power, W", "watts")):
        yield title, [(each.t, value) for each in run.telemetry if (value := getattr(each, key)) is not None]


def _samples(row: Measurement) -> Points:
    warm_up = row.detail.get("warm_up")
    columns = [warm_up.get(key) for key in ("times", "samples")] if isinstance(warm_up, dict) else []
    early = zip(*columns, strict=False) if all(isinstance(column, list) for column in columns) else []
    points = [(time, value) for time, value in early if number(time) is not None and number(value) is not None]
    return points + list(zip(row.times, row.samples, strict=False))


def _panel(chart: Chart, card: int, title: str, points: Points, dots: bool = False) -> None:
    if points:
        thinned = [(round(time, 2), float(f"{value:.6g}")) for time, value in _extremes(points)]
        chart.marks.append({"card": card, "name": one_line(title, 60), "lead": True, "points": thinned, "dots": dots})


def _extremes(points: Sequence[tuple[float, float]]) -> Points:
    """Fewer points, keeping every dip and spike."""
    step = -(-2 * len(points) // MAX_POINTS)
    runs = (sorted(points[start : start + step], key=lambda point: point[1]) for start in range(0, len(points), step))
    return [point for run in runs for point in sorted({run[0], run[-1]})]
