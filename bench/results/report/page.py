"""Reading the runs, asking each question of them, and writing the page."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from gpubench import __version__
from gpubench.bench.results import commits
from gpubench.bench.results.folder import Result, read
from gpubench.bench.results.history import trace
from gpubench.bench.results.latest import latest
from gpubench.bench.results.report import baseline, cards, catalogue, changes, doubts, runs
from gpubench.bench.results.report.blocks import Table
from gpubench.bench.results.survey import Summary, digest, summarise, works
from gpubench.infra.config.cards import Card

# Every run keeps its samples. These, and those that give a latest figure, also keep their details and telemetry.
NEWEST_KEPT_WHOLE = 50
TEMPLATES = Path(__file__).with_name("templates")


class Kept(NamedTuple):
    summary: Summary
    remarks: list[doubts.Remark]
    packed: bytes


def gather(places: Iterable[Path], damaged: list[str]) -> list[Kept]:
    """Newest first. A run's name is its address, so each has its own."""
    found = sorted(digest(places, _keep, damaged), key=lambda each: (each.summary.started, each.summary.name))
    seen: Counter[str] = Counter()
    for summary, _, _ in found:
        seen[summary.name] += 1
        summary.name += f" ({seen[summary.name]})" if seen[summary.name] > 1 else ""
    return found[::-1]


def _keep(result: Result) -> Kept:
    places = works(result.run)
    summary = summarise(result, places)
    return Kept(summary, doubts.remarks_of(result.run, places), runs.packed(summary, result.run, places, whole=False))


def to_html(kept: list[Kept], project: Path, known_cards: list[Card], damaged: list[str]) -> str:
    summaries = [each.summary for each in kept]
    subjects = commits.subjects(project, summaries)
    history = trace(summaries, subjects)
    found = latest(summaries, commits.ranks(summaries, subjects), damaged)
    records = {each.summary.name: each.run for each in found}
    newest = {(run.card, run.suite): run for run in reversed(summaries) if not run.baseline}
    more = {run.path: run.name for run in [*summaries[:NEWEST_KEPT_WHOLE], *newest.values()] if run.name not in records}
    records |= {more[path]: run for path, run in read(more, damaged)}

    slow_hosts: list[doubts.Doubt] = []
    figures = catalogue.question(found, known_cards, slow_hosts)
    doubted = doubts.gather([each[:2] for each in kept], found, history, slow_hosts, damaged)
    questions = [
        cards.question(found),
        baseline.question(found),
        changes.question(history, {run.name: place for place, run in enumerate(summaries)}),
        doubts.question(doubted, len(kept)),
        figures,
        runs.question(summaries, records),
    ]

    def packed() -> Iterator[Markup]:
        for summary, _, data in kept:
            if run := records.get(summary.name):
                data = runs.packed(summary, run, works(run), whole=True)
            yield Markup(data.decode())

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["json"] = _json
    environment.tests["table"] = lambda block: isinstance(block, Table)
    return environment.get_template("report.html").render(
        questions=questions,
        # Every view shows the doubts, so the page opens on figures where it has any.
        first=next(each for each in questions if each.applies and each.title != doubts.TITLE),
        doubts=doubted,
        cards=sorted({run.card for run in summaries}),
        runs=[(run.name, run.revision, run.started[:10], subjects.get(run.commit, "")) for run in summaries],
        packed=packed(),
        made=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        version=__version__,
        own=lambda name: Markup((TEMPLATES / name).read_text(encoding="utf-8")),
        plotly=Markup(_shipped("plotly", "package_data/plotly.min.js")),
        datatables=_shipped("itables", "html/dt_bundle.js"),
    )


def _json(value: object) -> Markup:
    """For a script element, which any `<` in a user's text could end."""
    return Markup(msgspec.json.encode(value).decode().replace("<", "\\u003c"))


def _shipped(package: str, name: str) -> str:
    """Without importing the package, which is slow."""
    return Path(str(distribution(package).locate_file(f"{package}/{name}"))).read_text(encoding="utf-8")
