"""`fab report`: one self-contained page from any number of runs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from gpubench import __version__
from gpubench.bench.results import charts, sheet
from gpubench.bench.results.figures import Benchmark, benchmarks, card_name, joined, machine, settings
from gpubench.bench.results.folder import Result, newest_first, read
from gpubench.bench.results.table import Line, by_suite, line_of, one_line, titles
from gpubench.infra.config.cards import Card

# The table has every run. The charts stay readable, and the page small, by drawing on the newest only.
MAX_CHARTED_RUNS = 48

TEMPLATES = Path(__file__).with_name("templates")


class Identity(NamedTuple):
    """Runs that are alike in all of this share a colour, and the newer one's figures stand."""

    device: str
    stack: str
    label: str
    work: str


class _Summary(NamedTuple):
    started: str
    path: Path
    identity: Identity
    benchmarks: frozenset[Benchmark]


@dataclass
class Survey:
    lines: list[Line]
    damaged: list[str]
    summaries: list[_Summary]


@dataclass
class _Panel:
    name: str
    facts: str
    gauges: list[sheet.Gauge]
    caveats: set[str]


def survey(places: Iterable[Path]) -> Survey:
    """Reads every run once, and keeps none of their samples."""
    found = Survey([], [], [])
    shared: dict[frozenset[Benchmark], frozenset[Benchmark]] = {}
    for result in read(places, found.damaged):
        run = result.run
        work = joined(["quick" if run.profile == "quick" else None, *settings(run)], " ")
        keys = frozenset(benchmarks(run))
        identity = Identity(card_name(run), result.stack, run.label, work)
        found.summaries.append(_Summary(run.started, result.path, identity, shared.setdefault(keys, keys)))
        found.lines.append(line_of(result.name, run))
    found.lines = newest_first(found.lines)
    return found


def to_html(found: Survey, known_cards: list[Card]) -> str:
    identities: dict[Identity, int] = {}
    measured: list[charts.Measured] = []
    timelines = []
    newest: dict[int, Result] = {}
    chosen = _newest(found.summaries)
    for summary in chosen[:MAX_CHARTED_RUNS]:
        for result in read([summary.path], found.damaged):
            card = identities.setdefault(summary.identity, len(identities))
            newest.setdefault(card, result)
            timelines.append(charts.timeline(card, result))
            measured += [
                charts.Measured(card, result, key, rows)
                for key, rows in benchmarks(result.run).items()
                if key in summary.benchmarks
            ]
    names = _names(list(identities))
    panels = [
        _panel(names[card], result, [each for each in measured if each.card == card], known_cards)
        for card, result in newest.items()
    ]
    plain = [each for each in measured if not charts.is_sweep(each) and not charts.is_roofline(each)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.get_template("report.html").render(
        suites=[(suite, titles(lines), lines) for suite, lines in by_suite(found.lines).items()],
        run_count=len(found.lines),
        incomplete=sum(line.status != "complete" for line in found.lines),
        damaged=found.damaged,
        uncharted=max(0, len(chosen) - MAX_CHARTED_RUNS),
        names=names,
        panels=panels,
        bars=charts.bars(plain),
        economy=charts.economy(plain),
        sweeps=charts.sweeps(filter(charts.is_sweep, measured)),
        rooflines=charts.rooflines(filter(charts.is_roofline, measured)),
        timelines=[chart for chart in timelines if chart.marks],
        made=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        version=__version__,
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


def _panel(name: str, newest: Result, measured: list[charts.Measured], known_cards: list[Card]) -> _Panel:
    """One machine: the latest that has figures to hold against a data sheet. A stack rents many."""
    rated = [each for each in measured if any("sheet" in row.detail for row in each.rows)]
    source = rated[0].result if rated else newest
    run = source.run
    rated = [each for each in rated if machine(each.result.run) == machine(run)]
    gauges = sheet.gauges(run, (row for each in rated for row in each.rows), sheet.card_of(run, known_cards))
    facts = joined([sheet.facts(run), one_line(source.name)])
    return _Panel(name, facts, gauges, {each.caveat for each in rated} - {""})


def _newest(summaries: list[_Summary]) -> list[_Summary]:
    """Newest first: the runs that hold a card's latest word on some benchmark, each with just those benchmarks."""
    seen: dict[Identity, set[Benchmark]] = {}
    chosen = []
    for summary in sorted(summaries, key=lambda each: (each.started, each.path), reverse=True):
        known = seen.setdefault(summary.identity, set())
        if fresh := summary.benchmarks - known:
            known |= fresh
            chosen.append(summary._replace(benchmarks=fresh))
    return chosen


def _names(identities: list[Identity]) -> list[str]:
    """The stack is named only where it alone tells two cards apart."""
    alike = Counter(each._replace(stack="") for each in identities)
    return [
        one_line(
            joined(
                [
                    each.device.removeprefix("NVIDIA ").removeprefix("GeForce "),
                    each.stack if alike[each._replace(stack="")] > 1 else None,
                    each.label,
                    each.work,
                ]
            ),
            120,
        )
        for each in identities
    ]
