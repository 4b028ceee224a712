"""Which Pulumi project a folder belongs to. One that belongs to none gets a hidden project under ~/.gpubench."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from gpubench.files import write_whole

# The checkout's root, or the installed package: the same files lie under each.
ORIGINALS = Path(__file__).resolve().parents[2]
PROGRAM = ".gpubench-program"  # not `infra`, which may be the user's own
VENV = ".venv"


def find(start: Path | None = None) -> Path:
    """The nearest project from here upwards, or else the place of this folder's hidden one, which may not exist."""
    here = (start or Path.cwd()).resolve()
    return next(filter(is_project, (here, *here.parents)), None) or _hidden_for(holder(here))


def is_project(folder: Path) -> bool:
    """Another program's Pulumi project is not one."""
    return "gpubench" in _project_file(folder)


def holder(folder: Path) -> Path:
    """The git repository that holds the folder, else the folder. A repository of the whole home folder is no use."""
    home = Path.home().resolve()
    below_home = (each for each in (folder, *folder.parents) if not home.is_relative_to(each))
    return next((each for each in below_home if os.path.exists(each / ".git")), folder)


def is_hidden(project: Path) -> bool:
    return project.parent == _hidden_root()


def user_folder(project: Path) -> Path:
    """The folder that the user works in: the project itself, or the one that a hidden project serves."""
    return results(project).parent


def results(project: Path) -> Path:
    link = project / "results"
    return link.readlink() if is_hidden(project) and link.is_symlink() else link


def results_here() -> Path:
    """This folder's results. Reading them makes no hidden project."""
    project = find()
    return (holder(Path.cwd().resolve()) if is_hidden(project) else project) / "results"


def is_guest(results_dir: Path) -> bool:
    """Whether this results folder is in no project, so that any file in it but the runs may be the user's own."""
    folder = results_dir.parent
    return is_hidden(folder) or (not is_project(folder) and _hidden_for(folder.resolve()).exists())


def environment(project: Path) -> Path:
    """The virtual environment that Pulumi.yaml names."""
    named = re.search(r"^\s+virtualenv:\s*([\w./-]+)", _project_file(project), re.MULTILINE)
    return project / (named[1] if named else VENV)


def files(venv: str = VENV, name: str = "gpubench") -> dict[str, str]:
    """What Pulumi needs in a project outside the checkout. Pulumi.yaml comes last, since it marks a whole one."""
    found = {f"stacks/{path.name}": path for path in sorted(ORIGINALS.glob("stacks/Pulumi.*.yaml"))}
    found[f"{PROGRAM}/__main__.py"] = ORIGINALS / "infra" / "__main__.py"
    texts = {place: path.read_text(encoding="utf-8") for place, path in found.items()}
    project_file = _project_file(ORIGINALS).replace("name: gpubench", f"name: {name}", 1)
    project_file = project_file.replace("main: infra/", f"main: {PROGRAM}/")
    return texts | {"Pulumi.yaml": project_file.replace(f": {VENV}", f": {venv}")}


def make_hidden(folder: Path) -> Path:
    """Writes the folder's hidden project, or brings it up to this release. The folder itself is not touched."""
    project = _hidden_for(folder)
    project.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (project / "results").symlink_to(folder / "results")
    # A Pulumi name of its own, so that two folders can each have a stack of one name up.
    for name, text in files(name=f"gpubench-{project.name[-8:]}").items():
        path = project / name
        if not path.exists() or path.read_text(encoding="utf-8", errors="replace") != text:
            path.parent.mkdir(exist_ok=True)
            write_whole(path, text)
    return project


def _hidden_root() -> Path:
    return (Path.home() / ".gpubench" / "projects").resolve()


def _hidden_for(folder: Path) -> Path:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", folder.name)[:40]
    return _hidden_root() / f"{name}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def _project_file(folder: Path) -> str:
    try:
        return (folder / "Pulumi.yaml").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
