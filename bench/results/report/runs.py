"""How was this figure obtained? The list of runs, and each run as the page keeps it."""

import base64
import shlex
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from gpubench.bench.results.figures import better, joined, number, remarks
from gpubench.bench.results.report.blocks import WHOSE, Cell, Question, Table, View, address, counted, picker
from gpubench.bench.results.survey import Summary, Work
from gpubench.bench.results.table import clipped
from gpubench.harness.record.row import notes
from gpubench.harness.record.schema import Measurement, Run

TITLE = "Runs"
MAX_POINTS = 1200  # of one line in a timeline
SUSTAINED_S = 5.0

Points = list[tuple[float, float]]

_short = lru_cache(maxsize=4096)(clipped)


def question(runs: Sequence[Summary], records: Mapping[str, Run]) -> Question:
    """`runs` are newest first. `records` hold at least each card's newest run of each suite."""
    suites: dict[str, dict[str, Summary]] = defaultdict(dict)
    for run in runs:
        if run.name in records and not run.baseline:
            suites[run.suite].setdefault(run.card, run)
    pickers = picker("Show", [("Every run", "#runs"), *((f"The row of {it}", address("runs", it)) for it in suites)])
    rows: list[list[Cell | str]] = [
        [
            Cell(run.name, address("run", run.name)),
            run.status if run.status == "complete" else Cell(run.status, tone="bad"),
            run.card,
            run.suite,
            run.revision if run.commit else "",
            run.started[:16].replace("T", " "),
            run.label,
            "" if run.cost_usd is None else Cell(f"${run.cost_usd:.3f}", order=run.cost_usd),
        ]
        for run in runs
    ]
    table = Table("Every run", ["Run", "Status", "Card", "Work", "Commit", "Started (UTC)", "Label", "Cost"], rows)
    cost, bad = sum(run.cost_usd or 0 for run in runs), sum(run.status != "complete" for run in runs)
    brief = counted(len(runs), "run") + (f", ${cost:,.2f}" if cost else "")
    answer = f"{counted(len(runs), 'run')} on {counted(len({run.card for run in runs}), 'card')}"
    answer += f"{f', for ${cost:,.2f}' if cost else ''}. {f'{bad:,} did not end well.' if bad else 'All ended well.'}"
    if len(runs) == 1 and not bad:
        answer = f"{runs[0].suite or 'The run'} ended well on {runs[0].card}{f', for ${cost:,.3f}' if cost else ''}."
    views = [View("#runs", answer, [table], pickers=pickers)]
    for suite, cards in suites.items():
        cells = {
            card: {"run": Cell(run.name, address("run", run.name)), **dict(_row(run.name, records[run.name]))}
            for card, run in cards.items()
        }
        titles = dict.fromkeys(title for each in cells.values() for title in each)
        rows = [[title, *(each.get(title, "") for each in cells.values())] for title in titles]
        table = Table("The results row", ["Column", *cards], rows)
        said = [clipped(f"{card}, {note}") for card, run in cards.items() for note in notes(records[run.name].row)]
        views.append(View(address("runs", suite), f"{suite}: each card's newest run.", [table], said, pickers))
    return Question(TITLE, Cell(brief), True, views)


def _row(name: str, run: Run) -> Iterator[tuple[str, Cell]]:
    """A cell leads to the row that gave it, and says so if that is a competitor's."""
    by_value = {row.value: index for index, row in reversed(list(enumerate(run.measurements))) if row.value}
    for cell in run.row:
        index = by_value.get(cell.value) if cell.value else None
        row = None if index is None else run.measurements[index]
        text = f"{cell.text} ({row.variant})" if row and row.role == "competitor" else cell.text
        href = "" if index is None else address("figure", name, index)
        tone = "warn" if cell.findings else ""
        yield clipped(cell.title, 120), Cell(clipped(text, 120) + " ⚠" * bool(tone), href, tone=tone)


def packed(summary: Summary, run: Run, works: Mapping[Work, list[int]], whole: bool) -> bytes:
    """A line of JSON and then the samples as 32-bit floats, deflated. The page unpacks a run when it is opened."""
    samples, rows = array("f"), []
    backend = run.device.get("backend")
    for place, indices in enumerate(works.values()):
        for index in indices:
            row = run.measurements[index]
            variant = _short(row.variant or "", 80)
            if row.backend != backend or "device" in row.detail:
                variant = clipped(joined([variant, row.backend, str(row.detail.get("device") or "")]), 120)
            said = [clipped(each.text) for each in remarks(row)] if row.findings or row.detail else ()
            reason = row.reason and clipped(f"{row.status}: {row.reason}", 2000)
            unit = _short(row.unit or "", 40)
            rows.append((index, place, variant, WHOSE[row.role], row.value, unit, len(row.samples), said, reason))
            samples.fromlist(row.samples)
    about = {
        "works": [(str(work), work) for work in works],
        "rows": rows,
        "facts": [(title, _short(str(text), 400)) for title, text in _facts(summary, run) if text],
        "trouble": summary.trouble and f"This run is {summary.status.lower()}: {summary.trouble}",
    }
    if whole:
        about |= {
            "details": {index: _details(run.measurements[index]) for indices in works.values() for index in indices},
            "row": list(_row(summary.name, run)),
            "timeline": [(title, _extremes(points)) for title, points in _timeline(run) if points],
        }
    return base64.b64encode(zlib.compress(msgspec.json.encode(about) + b"\n" + samples.tobytes(), 1))


def _facts(summary: Summary, run: Run) -> list[tuple[str, object]]:
    price, cost = summary.usd_per_hour, summary.cost_usd
    return [
        ("Card", summary.card),
        ("Commit", summary.commit + ", with edits" * summary.dirty + ", as the baseline" * summary.baseline),
        ("Flags", shlex.join(run.arguments)),
        ("Profile", run.profile),
        ("Label", summary.label),
        ("Started", f"{summary.started}, for {run.seconds:.0f} s"),
        (
            "Cost",
            joined([f"${cost:.3f}" if cost is not None else "", f"${price:.2f} an hour" if price else ""], ", at "),
        ),
        ("Cloud", joined([str(run.rental.get(key) or "") for key in ("cloud", "tier", "stack")], " ")),
        ("Driver", joined([str(run.device.get(key) or "") for key in ("driver", "toolkit")], ", ")),
        ("Host", joined([str(run.host.get(key) or "") for key in ("name", "cpu")], ", ")),
        ("Card's UUID", run.device.get("uuid")),
        ("Bundle", summary.bundle[:16]),
        ("Lost", "; ".join(f"{each.path or counted(each.files, 'more file')}: {each.reason}" for each in run.lost[:9])),
    ]


def _details(row: Measurement) -> list[tuple[str, str]]:
    found = {"better": better(row), "answer": row.answer, **row.detail, "warm_up": None}
    return [(clipped(key, 60), clipped(_written(value), 600)) for key, value in found.items() if value is not None]


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_written(each)}" for key, each in list(value.items())[:40])
    if isinstance(value, list):
        return ", ".join(map(_written, value[:40]))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _timeline(run: Run) -> Iterator[tuple[str, Points]]:
    """The sustained rate if there is one, and the card's state, on one time axis."""
    own = [row for row in run.measurements if row.role == "own" and row.value and len(row.times) > 4]
    longest = max(own, key=lambda row: row.times[-1] - row.times[0], default=None)
    if longest and (len(own) == 1 or longest.times[-1] - longest.times[0] >= SUSTAINED_S):
        yield clipped(f"{longest.pack} {longest.case}, {longest.unit}", 50), _timed_samples(longest)
    for title, key in (("clock, MHz", "clock_mhz"), ("temperature, °C", "celsius"), ("power, W", "watts")):
        yield (
            title,
            [(each.t, value) for each in run.telemetry if not each.gpu and (value := getattr(each, key)) is not None],
        )


def _timed_samples(row: Measurement) -> Points:
    warm_up = row.detail.get("warm_up")
    columns = [warm_up.get(key) for key in ("times", "samples")] if isinstance(warm_up, dict) else []
    early = zip(*columns, strict=False) if all(isinstance(column, list) for column in columns) else []
    points = [(time, value) for time, value in early if number(time) is not None and number(value) is not None]
    return points + list(zip(row.times, row.samples, strict=False))


def _extremes(points: Points) -> Points:
    """Fewer points, keeping every dip and spike."""
    step = -(-2 * len(points) // MAX_POINTS)
    parts = (sorted(points[start : start + step], key=lambda point: point[1]) for start in range(0, len(points), step))
    return [point for part in parts for point in sorted({part[0], part[-1]})]
