"""The one kind of error that users see without a traceback."""

import difflib
from collections.abc import Iterable


class GpubenchError(Exception):
    """Its text names the cause and the next step."""


class Interrupted(GpubenchError):
    """The user, or another command, no longer wants the pod."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> GpubenchError:
    """An error for a misspelt name, with the nearest valid spelling."""
    names = {each.casefold(): each for each in sorted(valid)}
    near = difflib.get_close_matches(name.casefold(), names, n=1)
    hint = f"Did you mean {names[near[0]]!r}? " if near else ""
    return GpubenchError(f"Unknown {kind} {name!r}. {hint}Valid: {', '.join(names.values()) or 'none'}.")
