"""A project folder: making one outside the checkout, and getting any of them ready for Pulumi."""

import importlib.metadata
import json
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from gpubench import __version__
from gpubench.bench.pod.overlay import overlay
from gpubench.bench.setup import tools
from gpubench.bench.setup.movable import make_movable
from gpubench.errors import GpubenchError
from gpubench.infra.config import projects, settings
from gpubench.infra.config.tools import use_projects_programs
from gpubench.infra.pulumi import process as pulumi
from gpubench.text import Say

FABFILE = '''\
"""`fab --list` shows the tasks. Add your own with `namespace.add_task`."""

from gpubench.bench.tasks import namespace

__all__ = ["namespace"]
'''
GITIGNORE = "/.venv/\n/build/\n/results/\n__pycache__/\n.env\n"
SPARE_VENV = ".gpubench-venv"  # where `.venv` is the user's own

_OURS = "# Written by gpubench, for its own files only.\n/.gitignore\n"
_RUN = "*20[0-9][0-9][0-9][0-9][0-9][0-9]T[0-9][0-9][0-9][0-9][0-9][0-9]Z*"  # finished, or still downloading


def init(folder: Path, say: Say = print) -> None:
    """Changes no file that is there already."""
    if (folder / "Pulumi.yaml").exists() and not projects.is_project(folder):
        raise GpubenchError(f"{folder} is another Pulumi project. Give gpubench a folder of its own.")
    files = {"fabfile.py": FABFILE, ".gitignore": GITIGNORE}
    if not (folder / "fabfile.py").exists():  # the user's own tasks may need their SSH settings
        files["fabric.yml"] = (projects.ORIGINALS / "fabric.yml").read_text(encoding="utf-8")
    if (folder / ".gitignore").exists() and not (folder / "results").exists():
        files["results/.gitignore"] = "*\n"
    files |= projects.files(SPARE_VENV if _lacks_gpubench(folder / projects.VENV) else projects.VENV)
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif name == "fabfile.py" and "gpubench" not in path.read_text(encoding="utf-8-sig", errors="replace"):
            say("Your fabfile.py is kept. For Fabric's `fab`, add to it: from gpubench.bench.tasks import namespace")


def set_up(project: Path, say: Say) -> Path:
    """Quick when there is nothing to do. Returns the project's environment."""
    venv = provide(project, say)
    use_projects_programs(project)
    present = {each["name"] for each in json.loads(pulumi.run(project, "stack", "ls", "--json"))}
    missing = [stack for stack in settings.stack_names(project) if stack not in present]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stack: pulumi.run(project, "stack", "init", "--no-select", stack), missing))
    if missing:
        tools.compile_rules_ahead()
    return venv


def provide(project: Path, say: Say, sshd: bool = True, opencl: bool = True) -> Path:
    """The project's environment, with the programs in it. Hidden projects share one copy of those."""
    venv, shared = projects.environment(project), Path.home() / ".gpubench"
    with FileLock(shared / "setup.lock"):
        if hidden := projects.is_hidden(project):
            projects.make_hidden(projects.user_folder(project))
        if venv.resolve() != Path(sys.prefix).resolve():
            _borrow_environment(venv)
        tools.provide(venv, (shared if hidden else venv) / "tools", say, sshd, opencl)
        make_movable(project, venv)
    return venv


def ignore_runs(project: Path, stacks: Iterable[str]) -> None:
    """Has git ignore what we put in `results`, and nothing that the user keeps there. Changes no file of theirs."""
    results = projects.results(project)
    ours = ["report.html", *([] if projects.is_hidden(project) else [".results.lock", "results.md"])]
    derived = "".join(f"/{name}\n" for name in ours if not (results / name).exists())
    if not _claim(results / ".gitignore", f"{_OURS}/*/{_RUN}\n{derived}"):
        for stack in stacks:
            _claim(results / stack / ".gitignore", f"{_OURS}/{_RUN}\n")


def _claim(path: Path, text: str) -> bool:
    """Writes the file if there is none. Returns whether it covers our files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path.read_bytes().startswith((_OURS.encode(), b"*\n"))


def _lacks_gpubench(venv: Path) -> bool:
    return venv.exists() and not any((venv / name).exists() for name in ("borrowed", "bin/pulumi-resource-gpubench"))


def _borrow_environment(venv: Path) -> None:
    """Pulumi.yaml names an environment. This one installs nothing: it sees the packages of the Python that runs us."""
    mark, lender = venv / "borrowed", f"{sys.executable} {sys.version} {__version__}"
    if _lacks_gpubench(venv):
        raise GpubenchError(
            f"{venv} is an environment without gpubench. Install it there, or change {venv.name} to {SPARE_VENV} "
            "in Pulumi.yaml."
        )
    if venv.exists() and (not mark.exists() or mark.read_text(encoding="utf-8") == lender):
        return
    venv.mkdir(exist_ok=True)
    mark.write_text("")
    (venv / ".gitignore").write_text("*\n", encoding="utf-8")
    for stale in venv.glob("bin/python*"):
        stale.unlink()
    overlay(venv)
    for name in ("gpubench", "fabric"):
        for file in importlib.metadata.files(name) or []:
            if file.parent.name == "bin":
                tools.link(venv / "bin" / file.name, Path(str(file.locate())).resolve())
    mark.write_text(lender, encoding="utf-8")
