"""`fab report`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import project_folder, task, warn_left_out
from gpubench.errors import GpubenchError, unknown
from gpubench.text import printable

if TYPE_CHECKING:
    pass

FORMATS = ("html", "md", "csv", "json")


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
    from gpubench.bench.results.folder import locate
    from gpubench.bench.results.report import survey, to_html
    from gpubench.files import write_whole
    from gpubench.infra.config.cards import load_cards

    ending = Path(out).suffix[1:].lower()
    format = format.lower() or (ending if ending in FORMATS else "html")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    project = project_folder()
    results = project / "results"
    places = [] if runs else [results]
    for name in [runs] if locate(runs, results) else filter(None, map(str.strip, runs.split(","))):
        if not (place := locate(name, results)):
            raise GpubenchError(f"--runs: there is no {name!r}, here or in {results}.")
        places.append(place)
    found = survey(places)
    warn_left_out(found.damaged)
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
