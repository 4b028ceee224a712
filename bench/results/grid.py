"""Columns in the terminal. Rich's own tables take seconds over a thousand lines."""

import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from gpubench.text import one_line

WIDEST = 80  # a longer cell pushes the rest of its own line along
NOTES_AT_LEAST = 36  # columns, or the notes go below their line


class Styled(NamedTuple):
    text: str
    style: str = ""


class GridLine(NamedTuple):
    cells: Sequence[Styled]
    notes: Sequence[Styled] = ()


def show_grid(console: Console, titles: Sequence[str], lines: Sequence[GridLine], right: Collection[int]) -> None:
    """Columns that are empty throughout are left out. `right` are those that hold figures."""
    texts = [[one_line(cell.text) for cell in line.cells] for line in lines]
    heads = list(map(one_line, titles))
    widths = {
        column: min(WIDEST, max(cell_len(each[column]) for each in [heads, *texts]))
        for column in range(len(titles))
        if any(each[column] for each in texts)
    }
    used = sum(widths.values()) + 2 * len(widths)

    def padded(cells: Sequence[str]) -> list[str]:
        spaces = {column: " " * (width - cell_len(cells[column])) for column, width in widths.items()}
        return [f"{space}{cells[at]}  " if at in right else f"{cells[at]}{space}  " for at, space in spaces.items()]

    segments = [Segment("".join(padded(heads)).rstrip(), Style(bold=True))]
    segments.append(Segment(f"\n{'-' * min(console.width, used - 2)}\n"))
    for line, cells in zip(lines, texts, strict=True):
        parts = [Segment(text, _style(line.cells[at].style)) for text, at in zip(padded(cells), widths, strict=True)]
        parts += _notes(line.notes, used, console)
        while len(parts) > 1 and not parts[-1].text.strip():
            parts.pop()
        segments += [*parts[:-1], Segment(parts[-1].text.rstrip(), parts[-1].style), Segment("\n")]
    if lines:
        console.print(Segments(segments), end="", crop=False)


def _notes(notes: Sequence[Styled], used: int, console: Console) -> Iterator[Segment]:
    """In a file or a pipe they stay on their line, for grep."""
    indent = used if console.width - used >= NOTES_AT_LEAST else 4
    between = "\n" + " " * indent if console.is_terminal else "; "
    opening = between if console.is_terminal and indent != used else ""
    for note in notes:
        text = one_line(note.text)
        for part in textwrap.wrap(text, max(20, console.width - indent)) if console.is_terminal else [text]:
            yield from (Segment(opening), Segment(part, _style(note.style)))
            opening = between


def _style(name: str) -> Style | None:
    return Style.parse(name) if name else None
