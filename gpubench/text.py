"""Text from users, pods and clouds. It travels to the pod, so it needs only the standard library."""

import re
from collections.abc import Callable

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")

Say = Callable[[str], None]


def printable(text: str) -> str:
    """Without the codes that would steer a terminal. Tabs and newlines stay."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def one_line(text: str) -> str:
    """Printable, with each run of white space as one space."""
    return " ".join(printable(text.replace("\r", " ")).split())


def plain(name: str) -> str:
    """A name without its letter case and separators: `RTX 4090` is `rtx4090`."""
    return re.sub(r"[\s_-]", "", name).casefold()
