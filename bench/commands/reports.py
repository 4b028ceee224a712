"""The tasks that rent nothing: report, compare, new and check."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, printable, task
from gpubench.errors import GpubenchError, unknown

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request

FORMATS = ("html", "md", "csv", "json")


def _project() -> Path:
    """Reading results and trying a pack need no Pulumi project."""
    from gpubench.infra.config.settings import project_root

    with suppress(GpubenchError):
        return project_root()
    return Path.cwd()


def _warn(damaged: list[str]) -> None:
    for problem in dict.fromkeys(damaged):
        print(f"warning: left out: {problem}", file=sys.stderr)


@task(
    help={
        "format": "html, md, csv or json (default: by --out's ending, else html).",
        "out": "The file to write (default: results/report.html; the other formats are printed).",
        "runs": "Folders, stacks or run.json files, separated by commas (default: all of results/).",
    }
)
def report(c: Context, format: str = "", out: str = "", runs: str = "") -> None:
    """Make one self-contained HTML page of the results, or their table as Markdown, CSV or JSON."""
    from gpubench.bench.results import table
    from gpubench.bench.results.folder import locate, write_whole
    from gpubench.bench.results.report import survey, to_html
    from gpubench.infra.config.cards import load_cards

    ending = Path(out).suffix[1:].lower()
    format = format.lower() or (ending if ending in FORMATS else "html")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    project = _project()
    results = project / "results"
    places = [] if runs else [results]
    for name in [runs] if locate(runs, results) else filter(None, map(str.strip, runs.split(","))):
        if not (place := locate(name, results)):
            raise GpubenchError(f"--runs: there is no {name!r}, here or in {results}.")
        places.append(place)
    found = survey(places)
    _warn(found.damaged)
    if not found.lines:
        raise GpubenchError(f"No readable run in {runs or results}. `fab run --stacks local` makes one, free.")
    text = {
        "html": lambda: to_html(found, list(load_cards(project).values())),
        "md": lambda: table.to_markdown(found.lines, found.damaged),
        "csv": lambda: table.to_csv(found.lines),
        "json": lambda: table.to_json(found.lines, found.damaged),
    }[format]()
    if out == "-" or (not out and format != "html"):
        sys.stdout.buffer.write(text.encode(errors="replace"))  # UTF-8 like the files, whatever the locale
        return
    target = Path(out).expanduser() if out else results / "report.html"
    if target.name == "run.json" or target.is_dir():
        raise GpubenchError(f"--out {target} is a record or a folder. Name a file for the report.")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, text)
    print(printable(f"Wrote {target} ({len(found.lines)} run{'s' * (len(found.lines) > 1)})."))


@task(
    help={
        "a": "The baseline: a run's folder, a stack, a card, a label, or the start of a bundle's checksum or commit.",
        "b": "What to hold against it, named in the same way.",
        "fail_if_slower": "Such as 3%. Exit 3 if B is slower than that, and 4 if that is undecided.",
    }
)
def compare(c: Context, a: str, b: str, fail_if_slower: str = "") -> ExitCode:
    """Say whether B is faster than A: fab compare A B."""
    from gpubench.bench.commands.compare_view import conclude, sides
    from gpubench.bench.results.compare import compare, parse_percent

    limit = parse_percent(fail_if_slower) if fail_if_slower else None
    damaged: list[str] = []
    left, right = sides(a, b, _project() / "results", damaged)
    _warn(damaged)
    names = [", ".join(result.name for result in side) for side in (left, right)]
    comparison = compare([result.run for result in left], [result.run for result in right])
    return conclude(comparison, names[0], names[1], limit)


@task(
    help={
        "name": "The pack's name, which is also its new folder.",
        "kind": "kernel (the default) or command; or an example: cuda, triton, dnetc, gpuowl, babelstream, mixbench.",
    }
)
def new(c: Context, name: str, kind: str = "kernel") -> None:
    """Write a working pack to start from: fab new NAME."""
    from gpubench.bench.setup.scaffold import write_pack

    print(printable(write_pack(Path(name).expanduser(), kind)))


@task(
    help={
        "log": "Saved output of a command pack's program: try the patterns on it, and run nothing.",
        "out": "Keep the run in this new folder.",
    }
)
def check(c: Context, request: Request, log: str = "", out: str = "") -> ExitCode:
    """Try a pack on this machine, free, and say what could not be checked here."""
    from gpubench.bench.commands.check import check_log, check_run

    if not request.pack and not request.suite:
        raise GpubenchError("Name what to check: --pack DIR, or --suite FILE.")
    if log:
        return check_log(request.plan(), Path(log).expanduser())
    return check_run(request, _project() / "results", Path(out).expanduser() if out else None)
