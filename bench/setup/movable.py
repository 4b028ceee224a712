"""Lets a project's environment work after its folder is renamed: a pod may be billing, and `destroy` must start."""

import os
import re
from pathlib import Path

from gpubench.files import write_whole

_SCRIPTS = ("fab", "gpubench", "pulumi-resource-gpubench")
# Installers write the interpreter's path on the first line, or in a shell prologue where that would be too long.
_FIXED_START = re.compile(r"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*\n")
_MOVABLE_START = """#!/bin/sh\n'''exec' "$(dirname -- "$(readlink -f -- "$0")")/python" "$0" "$@"\n' '''\n"""
_ACTIVATE = '[ -d "$VIRTUAL_ENV" ] || export VIRTUAL_ENV="$(cd -- "$(dirname -- "${BASH_SOURCE:-$0}")/.." && pwd)"\n'
_SETS_PATH = '_OLD_VIRTUAL_PATH="$PATH"\n'
# `sitedir` is the folder of the .pth file, as `site` knows it while it reads the line.
_CHECKOUT = "import os, sys; sys.path.append(os.path.realpath(sys._getframe(1).f_locals['sitedir'] + {!a}))\n"


def make_movable(project: Path, venv: Path) -> None:
    if venv.is_symlink():
        return
    for script in (venv / "bin" / name for name in _SCRIPTS):
        if script.is_file() and not script.is_symlink():
            text = script.read_text(encoding="utf-8")
            _update(script, _FIXED_START.sub(lambda _: _MOVABLE_START, text, count=1), 0o755)
    if (activate := venv / "bin" / "activate").exists() and _ACTIVATE not in (text := activate.read_text("utf-8")):
        _update(activate, text.replace(_SETS_PATH, _ACTIVATE + _SETS_PATH), 0o644)
    for editable in venv.glob("lib/*/site-packages/*gpubench*.pth"):
        if editable.read_text(encoding="utf-8").strip() == str(project):
            _update(editable, _CHECKOUT.format(os.sep + os.path.relpath(project, editable.parent)), 0o644)


def _update(path: Path, text: str, mode: int) -> None:
    if text != path.read_text(encoding="utf-8"):
        write_whole(path, text, mode=mode)
