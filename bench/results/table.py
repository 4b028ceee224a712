"""The results table as Markdown, CSV or JSON: a line for each run, and a tall table where a run has many cases.

Whatever a record says stays text.
"""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text

from gpubench.bench.results import tall
from gpubench.bench.results.figures import commit, is_named_variant, joined, per_dollar, standing, trouble
from gpubench.harness.record import markdown
from gpubench.harness.record.row import figure, notes
from gpubench.harness.record.schema import Measurement, Run
from gpubench.text import one_line, printable

MAX_NOTE_CHARS = 600  # a compiler's whole complaint stays in the record
MANY_CASES = 7
CARDS_ACROSS = 6  # in one Markdown table

_CONDITIONS = ("run", "status", "commit", "date", "profile", "label", "vectors", "cost USD")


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
    cases: dict[str, Entry]  # the cells for which `column` stands, in a run with many
    column: tall.Column | None
    remarks: list[str]  # on how to read its figures

    def under(self, columns: Iterable[str]) -> list[Entry]:
        return [self.entries.get(title) or Entry("") for title in columns]

    def notes(self) -> list[str]:
        """Each note once, after the columns that it concerns."""
        found = defaultdict(list)
        for title, entry in self.entries.items():
            for note in entry.notes:
                found[note].append(title)
        return [f"{', '.join(concerned)}: {note}" for note, concerned in found.items()]


def clipped(text: str, limit: int = MAX_NOTE_CHARS) -> str:
    text = one_line(text[: 8 * limit])
    return text if len(text) <= limit else text[: limit - 1] + "…"


def literal(text: str, style: str = "") -> Text:
    """For the terminal: no markup and no escape codes."""
    return Text(printable(text), style)


def line_of(name: str, run: Run) -> Line:
    status, name = standing(run), clipped(name)
    entries = {
        "run": Entry(name),
        "status": Entry(status) if status == "complete" else Entry(status, None, (clipped(trouble(run)),), "⚠"),
    }
    seen = Counter([*entries, "label", "commit"])
    rows = _rows_by_title(run)
    unnamed = [rows[cell.title] for cell in run.row if cell.title in rows]
    # A suite's own titles may happen to read like these, and its row is kept as its author made it.
    if len(unnamed) < 0.8 * sum(cell.value is not None and cell.title != "cost USD" for cell in run.row):
        rows, unnamed = {}, []
    is_tall = len(unnamed) >= MANY_CASES or any(len(each) > 1 and any(map(is_named_variant, each)) for each in unnamed)
    cases: dict[str, Entry] = {}
    for cell in run.row:
        if cell.title == "status":
            continue
        title = clipped(cell.title)
        seen[title] += 1
        title += f" ({seen[title]})" if seen[title] > 1 else ""
        kinds = ", ".join(dict.fromkeys(clipped(finding.kind, 20) for finding in cell.findings))
        said = tuple(clipped(each.text) for each in cell.findings)
        moved = is_tall and cell.title in rows
        (cases if moved else entries)[title] = Entry(clipped(cell.text), cell.value, said, kinds and f"⚠ {kinds}")
        row = next((each for each in rows.get(cell.title, ()) if each.value == cell.value), None)
        if not moved and row and (bought := per_dollar(row, run)):
            bought_title = clipped(f"{cell.title.removesuffix(row.unit or '')} {bought.unit}")
            entries[bought_title] = Entry(figure(bought.value), bought.value)
    for title, text in (("label", run.label), ("commit", commit(run))):
        if text:
            entries[title] = Entry(clipped(text))
    column = tall.column_of(name.partition("/")[0], run) if is_tall else None
    remarks = list(map(clipped, notes(run.row)))
    return Line(name, clipped(run.suite) or "results", run.started, status, entries, cases, column, remarks)


def _rows_by_title(run: Run) -> dict[str, list[Measurement]]:
    """By the titles that a case's cell has where the suite names no columns."""
    found = defaultdict(list)
    for row in run.measurements:
        if row.stage != "gate":
            for title in {" ".join(filter(None, (pack, row.case, row.unit))) for pack in ("", row.pack)}:
                found[title].append(row)
    return dict(found)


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
        said = _bullets([f"{line.name}, {note}" for line in group for note in line.notes()])
        said += "".join(f"- {markdown.escape(f'{line.name}, {each}')}\n" for line in group for each in line.remarks)
        blocks += [f"## {markdown.escape(suite)}\n", markdown.table(columns, rows), said]
        blocks += _tall_markdown(group)
    if damaged:
        blocks += ["## Left out\n", _bullets(damaged)]
    return "\n".join(filter(None, blocks))


def _tall_markdown(group: list[Line]) -> Iterator[str]:
    """Of each card and setting, the newest run."""
    newest: dict[object, tuple[Line, tall.Column]] = {}
    for line in group:
        if line.column:
            newest.setdefault(line.column[:3], (line, line.column))
    shown = list(newest.values())
    names = [clipped(each) for each in tall.titles([column for _, column in shown])]
    for start in range(0, len(shown), CARDS_ACROSS):
        part, cards = shown[start : start + CARDS_ACROSS], names[start : start + CARDS_ACROSS]
        found = list(tall.lines([column for _, column in part]))
        table = {"case": [each.key.case for each in found], "variant": [each.key.variant for each in found]}
        table["unit"] = [each.unit for each in found]
        for index, card in enumerate(cards):
            points, whose = [each.points[index] for each in found], card if len(cards) > 1 else ""
            status = part[index][0].status
            table[card if status == "complete" else f"{card} ({status})"] = list(map(tall.text, points))
            table[f"{whose} speed-up"] = [tall.speedup_text(each.speedup) if each else "" for each in points]
            table[f"{whose} rate"] = [tall.rate_text(each.rate) if each else "" for each in points]
            table[f"{whose} per dollar"] = [tall.rate_text(each.per_dollar) if each else "" for each in points]
            table[f"{whose} bound by"] = [each.bound if each else "" for each in points]
        table = {title.strip(): list(map(clipped, cells)) for title, cells in table.items() if any(cells)}
        sources = (joined([line.name, line.under(["commit"])[0].text], " at ") for line, _ in part)
        yield markdown.escape(f"Cases of {', '.join(sources)}:") + "\n"
        yield markdown.table(list(table), zip(*table.values(), strict=True))
        if methods := tall.methods([column for _, column in part], cards):
            yield markdown.escape(clipped(methods)) + "\n"
        yield _bullets([clipped(each) for each in tall.notes(found, cards)])


def to_csv(lines: list[Line]) -> str:
    """A run with many cases has a line of its own only for the columns that its suite names."""
    rows = [
        {"suite": line.suite, **{title: _datum(entry) for title, entry in line.entries.items()}}
        | {"findings": "; ".join(line.notes())}
        for line in lines
        if not line.column
        or any(entry.value is not None for title, entry in line.entries.items() if title != "cost USD")
    ]
    rows += (row for suite, group in by_suite(lines).items() for row in _tall_csv(suite, group))
    # The figures first: a column that only a later line fills would else come after every run's conditions.
    seen = dict.fromkeys(["suite", *(title for row in rows for title in row if title != "findings")])
    columns = [*sorted(seen, key=lambda title: title.endswith(tuple(f" {each}" for each in _CONDITIONS))), "findings"]
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    for row in rows:
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in map(row.get, columns))
    return out.getvalue()


def _datum(entry: Entry) -> str | float:
    return entry.text if entry.value is None else entry.value


def _tall_csv(suite: str, group: list[Line]) -> Iterator[dict[str, str | float]]:
    """Every card's newest run side by side, then the runs before those, and so on."""
    by_card: dict[tuple[str, str], list[tuple[Line, tall.Column]]] = defaultdict(list)
    for line in group:
        if line.column:
            by_card[line.column.card, line.column.stack].append((line, line.column))
    names = [clipped(each) for each in tall.titles([runs[0][1]._replace(setting="") for runs in by_card.values()])]
    for age in range(max(map(len, by_card.values()), default=0)):
        runs = {name: each[age] for name, each in zip(names, by_card.values(), strict=True) if age < len(each)}
        conditions = {
            f"{name} {title}": _datum(line.entries[title])
            for name, (line, _) in runs.items()
            for title in _CONDITIONS
            if title in line.entries
        }
        for found in tall.lines([column for _, column in runs.values()]):
            row: dict[str, str | float] = {"suite": suite, "case": clipped(found.key.case)}
            row |= {"variant": clipped(found.key.variant), "unit": clipped(found.unit)}
            points = {name: point for name, point in zip(runs, found.points, strict=True) if point}
            row |= {name: point.status if point.value is None else point.value for name, point in points.items()}
            for name, point in points.items():
                row |= {f"{name} speed-up": point.speedup} if point.speedup else {}
                row |= {f"{name} bound by": clipped(point.bound)} if point.bound else {}
                for title, rate in (("rate", point.rate), ("per dollar", point.per_dollar)):
                    row |= {f"{name} {title}": rate.value, f"{title} unit": clipped(rate.unit)} if rate else {}
            said = (clipped(f"{name}: {note}") for name, point in points.items() for note in point.notes)
            yield row | conditions | {"findings": "; ".join(said)}


def to_json(lines: list[Line], damaged: list[str]) -> str:
    runs = [
        {
            "run": line.name,
            "suite": line.suite,
            "status": line.status.lower(),
            "cells": {
                title: {"text": entry.text, "value": entry.value, "findings": entry.notes}
                for title, entry in (line.entries | line.cases).items()
            },
        }
        for line in lines
    ]
    return json.dumps({"format": 1, "runs": runs, "damaged": damaged}) + "\n"


def _bullets(warnings: list[str]) -> str:
    return "".join(f"- ⚠ {markdown.escape(each)}\n" for each in warnings)


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula; some split cells at semicolons."""
    return re.sub(r'(^|;)(?=\s*"*[=+\-@])', r"\1'", text) if text != "-" else text
