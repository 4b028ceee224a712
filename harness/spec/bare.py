"""The adapter that makes a pack of a command given after `--`."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.harness.spec.manifest import Command, Manifest

LEAST_MINUTES = 0.5  # nothing says how long it takes, so it starts on any pod that has this much left


def manifest_for(words: Sequence[str], folder: Path, root: Path | None, setup: str | None) -> Manifest:
    if not words[0].strip():
        raise GpubenchError("The command after `--` is empty.")
    if not folder.is_dir():
        raise GpubenchError(f"{folder} is not a folder.")
    root = root or root_of(folder)
    # Named by its root, so that one project's runs line up in a report whatever the command's flags.
    return Manifest(
        name=root.name[:100] or "command",
        description=shlex.join(words),
        root=os.path.relpath(root, folder),
        command=Command(run=_line(words, folder), setup=setup),
        minutes=LEAST_MINUTES,
    )


def _line(words: Sequence[str], folder: Path) -> str:
    """A lone word such as `make && ./bench` can only be meant as a shell line."""
    if len(words) == 1 and re.search(r"[\s;&|]", words[0]) and not os.path.exists(folder / words[0]):
        return words[0]
    return shlex.join(words)


def root_of(folder: Path) -> Path:
    """The repository that holds the folder, else the folder. Dotfiles kept in git do not make the home folder one."""
    home = Path.home().resolve()
    if home.is_relative_to(folder):
        raise GpubenchError(
            f"A command's folder is uploaded, and {folder} holds all of your home folder. Run it from the project's."
        )
    above = (each for each in (folder, *folder.parents) if not home.is_relative_to(each))
    return next((each for each in above if (each / ".git").exists()), folder)
