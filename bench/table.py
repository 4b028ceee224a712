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

from gpubench.bench.figures import benchmarks, card_name, digits, headline, remarks, settings, standing, trouble
from gpubench.bench.task import printable
from gpubench.harness.record import Run

MAX_NOTE_CHARS = 600  # a compiler's whole complaint stays in the record

# Underscores inside a word are literal in Markdown; `://`, `www.` and `@` would become links.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|#(?=\s*$)", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Entry(NamedTuple):
    text: str
    value: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Line:
    """One run, without its samples."""

    name: str
    suite: str
    started: str
    status: str
    entries: dict[str, Entry]

    def notes(self) -> dict[str, list[str]]:
        """Each note, with the columns that it concerns."""
        found = defaultdict(list)
        for title, entry in self.entries.items():
            for note in entry.notes:
                found[note].append(title)
        return found


def one_line(text: str, limit: int = MAX_NOTE_CHARS) -> str:
    text = " ".join(printable(text[: 8 * limit]).split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def literal(text: str, style: str = "") -> Text:
    """For the terminal: no markup and no escape codes."""
    return Text(printable(text), style)


def line_of(name: str, run: Run) -> Line:
    status = standing(run)
    pairs = [("Run", Entry(name)), ("Status", Entry(status, notes=() if status == "complete" else (trouble(run),)))]
    extras = {"Profile": run.profile, "Label": run.label, "Settings": " ".join(settings(run))}
    pairs += [*_row(run), *((title, Entry(text)) for title, text in extras.items() if text)]
    entries, seen = {}, Counter[str]()
    for title, entry in pairs:
        title = one_line(title)
        seen[title] += 1
        entries[title if seen[title] == 1 else f"{title} ({seen[title]})"] = Entry(
            one_line(entry.text), entry.value, tuple(map(one_line, entry.notes))
        )
    return Line(name, one_line(run.suite) or "results", run.started, status, entries)


def _row(run: Run) -> Iterable[tuple[str, Entry]]:
    """The suite's own row, or each benchmark's figure where the record has none."""
    for cell in run.row:
        yield cell.title, Entry(cell.text, cell.value, tuple(f"{each.kind}: {each.text}" for each in cell.findings))
    if run.row:
        return
    yield "Card", Entry(card_name(run))
    yield "Date", Entry(run.started[:10])
    for benchmark, rows in benchmarks(run).items():
        if row := headline(rows):
            title = f"{benchmark} ({row.unit})" if row.unit else str(benchmark)
            if row.value is None:
                yield title, Entry(row.status, notes=(row.reason or "no reason was recorded",))
            else:
                yield title, Entry(digits(row.value), row.value, tuple(remarks(row)))


def by_suite(lines: Iterable[Line]) -> dict[str, list[Line]]:
    suites = defaultdict(list)
    for line in lines:
        suites[line.suite].append(line)
    return dict(suites)


def titles(lines: Iterable[Line]) -> list[str]:
    return list(dict.fromkeys(title for line in lines for title in line.entries))


def to_markdown(lines: list[Line], damaged: list[str]) -> str:
    out = ["# Results", ""]
    for suite, group in by_suite(lines).items():
        columns = titles(group)
        out += [f"## {_escaped(suite)}", "", _piped(map(_escaped, columns)), _piped("---" for _ in columns)]
        for line in group:
            entries = (line.entries.get(title, Entry("")) for title in columns)
            out.append(_piped(_escaped(entry.text + _flag(entry)) for entry in entries))
        notes = [
            f"- ⚠ {_escaped(line.name)}, {_escaped(', '.join(concerned))}: {_escaped(note)}"
            for line in group
            for note, concerned in line.notes().items()
        ]
        out += ["", *notes, ""] if notes else [""]
    if damaged:
        out += ["## Left out", "", *(f"- ⚠ {_escaped(problem)}" for problem in damaged), ""]
    return "\n".join(out)


def to_csv(lines: list[Line]) -> str:
    columns = titles(lines)
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["Suite", *map(_inert, columns), "Findings"])
    for line in lines:
        entries = (line.entries.get(title, Entry("")) for title in columns)
        notes = "; ".join(f"{', '.join(concerned)}: {note}" for note, concerned in line.notes().items())
        cells = (_inert(entry.text) if entry.value is None else entry.value for entry in entries)
        writer.writerow([_inert(line.suite), *cells, _inert(notes)])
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


def _flag(entry: Entry) -> str:
    """Beside a figure, the kinds of its findings; their text follows the table."""
    if entry.value is None or not entry.notes:
        return " ⚠" if entry.notes else ""
    return " ⚠ " + ", ".join(dict.fromkeys(note.partition(":")[0] for note in entry.notes))


def _piped(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text, 4 * MAX_NOTE_CHARS)).translate(_ENTITIES)


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula; some split cells at semicolons."""
    return re.sub(r'(^|;)(?=\s*"*[=+\-@])', r"\1'", text) if text != "-" else text
