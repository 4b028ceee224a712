"""The results table, a line for each run, as Markdown, CSV or JSON. Whatever a record says stays text."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text

from gpubench.bench.results.figures import standing, trouble
from gpubench.harness.record import markdown
from gpubench.harness.record.schema import Run
from gpubench.text import printable

MAX_NOTE_CHARS = 600  # a compiler's whole complaint stays in the record


class Entry(NamedTuple):
    text: str
    value: float | None = None
    notes: tuple[str, ...] = ()
    flag: str = ""  # stands beside the figure: the kinds of its findings


@dataclass(frozen=True)
class Line:
    """One run, without its samples."""

    name: str
    suite: str
    started: str
    status: str
    entries: dict[str, Entry]

    def under(self, columns: Iterable[str]) -> list[Entry]:
        return [self.entries.get(title) or Entry("") for title in columns]

    def notes(self) -> list[str]:
        """Each note once, after the columns that it concerns."""
        found = defaultdict(list)
        for title, entry in self.entries.items():
            for note in entry.notes:
                found[note].append(title)
        return [f"{', '.join(concerned)}: {note}" for note, concerned in found.items()]


def one_line(text: str, limit: int = MAX_NOTE_CHARS) -> str:
    text = " ".join(printable(text[: 8 * limit]).split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def literal(text: str, style: str = "") -> Text:
    """For the terminal: no markup and no escape codes."""
    return Text(printable(text), style)


def line_of(name: str, run: Run) -> Line:
    status, name = standing(run), one_line(name)
    entries = {
        "run": Entry(name),
        "status": Entry(status) if status == "complete" else Entry(status, None, (one_line(trouble(run)),), "⚠"),
    }
    seen = Counter([*entries, "label"])
    for cell in run.row:
        if cell.title == "status":
            continue
        title = one_line(cell.title)
        seen[title] += 1
        kinds = ", ".join(dict.fromkeys(one_line(finding.kind, 20) for finding in cell.findings))
        entries[title if seen[title] == 1 else f"{title} ({seen[title]})"] = Entry(
            one_line(cell.text),
            cell.value,
            tuple(one_line(each.text) for each in cell.findings),
            kinds and f"⚠ {kinds}",
        )
    if run.label:
        entries["label"] = Entry(one_line(run.label))
    return Line(name, one_line(run.suite) or "results", run.started, status, entries)


def by_suite(lines: Iterable[Line]) -> dict[str, list[Line]]:
    suites = defaultdict(list)
    for line in lines:
        suites[line.suite].append(line)
    return dict(suites)


def titles(lines: Iterable[Line]) -> list[str]:
    return list(dict.fromkeys(title for line in lines for title in line.entries))


def to_markdown(lines: list[Line], damaged: list[str]) -> str:
    blocks = ["# Results\n"]
    for suite, group in by_suite(lines).items():
        columns = titles(group)
        rows = ([f"{entry.text} {entry.flag}".strip() for entry in line.under(columns)] for line in group)
        notes = [f"{line.name}, {note}" for line in group for note in line.notes()]
        blocks += [f"## {markdown.escape(suite)}\n", markdown.table(columns, rows), _bullets(notes)]
    if damaged:
        blocks += ["## Left out\n", _bullets(damaged)]
    return "\n".join(filter(None, blocks))


def to_csv(lines: list[Line]) -> str:
    columns = titles(lines)
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["suite", *map(_inert, columns), "findings"])
    for line in lines:
        cells = (_inert(entry.text) if entry.value is None else entry.value for entry in line.under(columns))
        writer.writerow([_inert(line.suite), *cells, _inert("; ".join(line.notes()))])
    return out.getvalue()


def to_json(lines: list[Line], damaged: list[str]) -> str:
    runs = [
        {
            "run": line.name,
            "suite": line.suite,
            "status": line.status.lower(),
            "cells": {
                title: {"text": entry.text, "value": entry.value, "findings": entry.notes}
                for title, entry in line.entries.items()
            },
        }
        for line in lines
    ]
    return json.dumps({"format": 1, "runs": runs, "damaged": damaged}) + "\n"


def _bullets(notes: list[str]) -> str:
    return "".join(f"- ⚠ {markdown.escape(note)}\n" for note in notes)


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula; some split cells at semicolons."""
    return re.sub(r'(^|;)(?=\s*"*[=+\-@])', r"\1'", text) if text != "-" else text
