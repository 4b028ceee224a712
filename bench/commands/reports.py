"""`fab report` and `fab history`."""

from __future__ import annotations

import sys
from collections.abc import Sized
from pathlib import Path
from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import project_folder, task, warn_left_out
from gpubench.errors import GpubenchError, unknown
from gpubench.text import plain, printable

if TYPE_CHECKING:
    from gpubench.bench.results.survey import Summary

TABLES = ("md", "csv", "json")
# The last two are github-action-benchmark's own names for its formats.
EXPORTS = ("bencher", "customBiggerIsBetter", "customSmallerIsBetter")
RUNS_HELP = "Folders, stacks or run.json files, separated by commas (default: all of results/)."


@task(
    help={
        "format": f"html, {', '.join(TABLES + EXPORTS)} (default: by --out's ending, else html).",
        "out": "The file to write (default: results/report.html; the other formats are printed).",
        "runs": RUNS_HELP,
    }
)
def report(c: Context, format: str = "", out: str = "", runs: str = "") -> None:
    """Make one self-contained HTML page of the results, their table, or a file for a benchmark tracker."""
    from gpubench.files import write_whole

    ending = Path(out).suffix[1:].lower()
    format = _chosen(format or (ending if ending in TABLES else "html"), ("html", *TABLES, *EXPORTS))
    project = project_folder()
    target = Path(out).expanduser() if out else project / "results" / "report.html"
    if target.name == "run.json" or target.is_dir():
        raise GpubenchError(f"--out {target} is a record or a folder. Name a file for the report.")
    places = _places(runs, project)
    text, count = (_page if format == "html" else _table if format in TABLES else _export)(format, places, project)
    if out == "-" or (not out and format != "html"):
        _print(text)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, text)
    print(printable(f"Wrote {target} ({count} run{'s' * (count > 1)})."))


@task(
    help={
        "pack": "Only this pack's figures.",
        "case": "Only this case's, or else those of the cases whose names hold this text.",
        "format": "md or json (default: for the terminal).",
        "runs": RUNS_HELP,
    }
)
def history(c: Context, pack: str = "", case: str = "", format: str = "", runs: str = "") -> None:
    """Show each figure by commit for each card, and where it changed."""
    from gpubench.bench.results import commits, history_view
    from gpubench.bench.results.history import trace

    format = format and _chosen(format, ("md", "json"))
    project = project_folder()
    damaged: list[str] = []
    summaries = _summaries(_places(runs, project), damaged)
    _narrow(summaries, pack, case)
    found = trace(summaries, commits.subjects(project, summaries))
    if format:
        _print(history_view.to_markdown(found) if format == "md" else history_view.to_json(found, damaged))
    else:
        history_view.show(found)


def _chosen(format: str, formats: tuple[str, ...]) -> str:
    if found := [each for each in formats if plain(each) == plain(format)]:
        return found[0]
    raise unknown("format", format, formats)


def _places(runs: str, project: Path) -> list[Path]:
    from gpubench.bench.results.folder import locate

    results = project / "results"
    places = []
    for name in [runs] if locate(runs, results) else filter(None, map(str.strip, runs.split(","))):
        if not (place := locate(name, results)):
            raise GpubenchError(f"--runs: there is no {name!r}, here or in {results}.")
        places.append(place)
    return places or [results]


def _need_runs(found: Sized, places: list[Path], damaged: list[str]) -> None:
    warn_left_out(damaged)
    if not found:
        raise GpubenchError(
            f"No readable run in {', '.join(map(str, places))}. `fab run --stacks local` makes one, free."
        )


def _summaries(places: list[Path], damaged: list[str]) -> list[Summary]:
    from gpubench.bench.results.survey import digest, summarise

    found = digest(places, summarise, damaged)
    _need_runs(found, places, damaged)
    return found


def _narrow(runs: list[Summary], pack: str, case: str) -> None:
    if not (pack or case):
        return
    works = {work for run in runs for work in run.works}
    if pack:
        # `fab run` takes a folder or a file for a pack, so the same words are taken here.
        names = {plain(pack), plain(Path(pack).name), plain(Path(pack).stem)}
        if not (named := {work for work in works if plain(work.pack) in names}):
            raise unknown("pack", pack, {work.pack for work in works})
        works = named
    if case:
        named = {work for work in works if plain(work.case) == plain(case)}
        if not (named := named or {work for work in works if plain(case) in plain(work.case)}):
            raise unknown("case", case, {work.case for work in works})
        works = named
    for run in runs:
        run.works = {work: figures for work, figures in run.works.items() if work in works}


def _page(format: str, places: list[Path], project: Path) -> tuple[str, int]:
    from gpubench.bench.results.report import page
    from gpubench.infra.config.cards import load_cards

    damaged: list[str] = []
    kept = page.gather(places, damaged)
    _need_runs(kept, places, damaged)
    return page.to_html(kept, project, list(load_cards(project).values()), damaged), len(kept)


def _table(format: str, places: list[Path], project: Path) -> tuple[str, int]:
    from gpubench.bench.results import table
    from gpubench.bench.results.folder import newest_first, read

    damaged: list[str] = []
    lines = newest_first(table.line_of(result.name, result.run) for result in read(places, damaged))
    _need_runs(lines, places, damaged)
    if format == "csv":
        return table.to_csv(lines), len(lines)
    return (table.to_markdown if format == "md" else table.to_json)(lines, damaged), len(lines)


def _export(format: str, places: list[Path], project: Path) -> tuple[str, int]:
    from gpubench.bench.results import commits, export
    from gpubench.bench.results.latest import latest

    runs = _summaries(places, [])
    left_out: list[str] = []
    found = latest(runs, commits.ranks(runs, commits.subjects(project, runs)), left_out)
    figures = export.chosen(found, left_out)
    warn_left_out(left_out)
    if format == "bencher":
        return export.to_bencher(figures), len(runs)
    return export.to_action_benchmark(figures, "higher" if "Bigger" in format else "lower"), len(runs)


def _print(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="replace"))  # UTF-8 like the files, whatever the locale
