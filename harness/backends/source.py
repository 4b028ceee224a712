"""Kernel text: the prelude, the defines, then the pack's files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

Source = Path | str | Sequence[Path | str]
Defines = Mapping[str, int | str]

PRELUDE = Path(__file__).with_name("prelude.h")


def assemble(source: Source, defines: Defines | None = None, prelude: Path = PRELUDE) -> str:
    """A Path is a file and a str is text. Compiler messages name each file's own lines."""
    parts = [source] if isinstance(source, Path | str) else source
    macros = "".join(
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n"
        for name, value in (defines or {}).items()
    )
    return "\n".join(_text(part) for part in (prelude, macros, *parts))


def _text(part: Path | str) -> str:
    if isinstance(part, str):
        return f'#line 1 "generated"\n{part}'
    return f"#line 1 {json.dumps(part.name, ensure_ascii=False)}\n{part.read_text(encoding='utf-8-sig')}"
