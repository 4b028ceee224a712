"""Where a command pack runs: the pod's own tree of the sources or, anywhere else, a scratch copy."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from msgspec import Struct

from gpubench.harness.faults import Failure
from gpubench.harness.spec.request import Pack


class Tree(Struct):
    """The pod's agent keeps the sources up to date in place, so what set-up and build made is still there."""

    version: str  # changes whenever a source does
    marks: str  # a folder that lasts as long as the tree


class Scratch:
    """A folder that goes with the last process that holds it, even if the harness is killed."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="gpubench-command-")).resolve()
        self._remover = subprocess.Popen(
            ["sh", "-c", 'read _; chmod -R u+w "$0"; rm -rf "$0"', self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def hold(self) -> int:
        assert self._remover.stdin
        return self._remover.stdin.fileno()

    def close(self) -> None:
        self._remover.communicate()


class Workspace:
    def __init__(self, pack: Pack, slug: str, tree: Tree | None, run_folder: Path) -> None:
        self.scratch = None if tree else Scratch()
        self.version = tree.version if tree else ""
        self.variables: dict[str, str] = {}
        self.root, self.marks = pack.root, Path(tree.marks if tree else "")
        if self.scratch:
            self.root, self.marks = self.scratch.path / "tree" / (pack.root.name or "root"), self.scratch.path / "marks"
        self.folder = self.root / pack.folder.relative_to(pack.root)
        self._pack, self._slug, self._run_folder = pack, slug, run_folder

    def open(self) -> None:
        self.marks.mkdir(parents=True, exist_ok=True)
        if not self.scratch:
            return
        _copy(self._pack.root, self.root, (self._run_folder, self.scratch.path))
        programs = [os.path.dirname(sys.executable)]  # `python` must be the one that has the pack's packages
        if self._pack.manifest.command and self._pack.manifest.command.setup:
            programs.insert(0, str(_overlay(self.scratch.path / "venv")))
        self.variables["PATH"] = os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)])
        if "GPUBENCH_CACHE" not in os.environ:
            (self.scratch.path / "cache").mkdir()
            self.variables["GPUBENCH_CACHE"] = str(self.scratch.path / "cache")

    def mark(self, kind: str) -> Path:
        return self.marks / f"{self._slug}.{kind}.json"

    def close(self) -> None:
        if self.scratch:
            self.scratch.close()


def _copy(source: Path, target: Path, ours: tuple[Path, ...]) -> None:
    """Files keep their times, for `make`, but not a read-only mode."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [
            path.name
            for path in paths
            if path.name in (".git", ".venv", "__pycache__") or path in ours or not (path.is_file() or path.is_dir())
        ]

    try:
        shutil.copytree(source, target, ignore=ignored)
        for path in (target, *target.rglob("*")):
            path.chmod(path.stat().st_mode | 0o200)
    except OSError as error:
        raise Failure(f"could not copy {source} to build it: {str(error)[:400]}") from error


def _overlay(folder: Path) -> Path:
    """A virtual environment that sees our packages, so that `pip install` in a set-up line leaves them alone."""
    import venv

    venv.create(folder, symlinks=True)
    ours = sysconfig.get_path("purelib")
    (next(folder.glob("lib/*/site-packages")) / "outer.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
    pip = folder / "bin/pip"
    pip.write_text(f'#!/bin/sh\nexec {shlex.quote(str(folder / "bin/python"))} -m pip "$@"\n')
    pip.chmod(0o755)
    shutil.copy(pip, folder / "bin/pip3")
    return folder / "bin"
