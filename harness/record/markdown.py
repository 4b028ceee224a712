"""Markdown tables in which every name stays text."""

import re
from collections.abc import Iterable, Sequence


def escape(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return (
        re.sub(r"([\\`*_\[\]|~$])", r"\\\1", printable).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    )


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(escape, titles)), ["---"] * len(titles), *(list(map(escape, row)) for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
