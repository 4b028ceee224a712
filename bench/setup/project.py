"""A project folder: making one outside the checkout, and getting any of them ready for Pulumi."""

import importlib.metadata
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpubench.bench.pod.packages import overlay
from gpubench.bench.setup import tools
from gpubench.errors import GpubenchError
from gpubench.infra.config import settings
from gpubench.infra.config.tools import use_projects_programs
from gpubench.infra.pulumi import cli as pulumi_cli

# The checkout's root, or the installed package: the same files lie under each.
ORIGINALS = Path(__file__).resolve().parents[2]

FABFILE = '''\
"""`fab --list` shows the tasks. Add your own with `namespace.add_task`."""

from gpubench.bench.tasks import namespace

__all__ = ["namespace"]
'''
GITIGNORE = "/.venv/\n/build/\n/results/\n__pycache__/\n.env\n"
PROGRAM = ".gpubench-program"  # not `infra`, which may be the user's own


def init(folder: Path) -> None:
    """Changes no file that is there already."""
    project_file = (ORIGINALS / "Pulumi.yaml").read_text(encoding="utf-8")
    existing = folder / "Pulumi.yaml"
    if existing.exists() and "gpubench" not in existing.read_text(encoding="utf-8-sig", errors="replace"):
        raise GpubenchError(f"{folder} is another Pulumi project. Give gpubench a folder of its own.")
    files = {
        "Pulumi.yaml": project_file.replace("main: infra/", f"main: {PROGRAM}/"),
        f"{PROGRAM}/__main__.py": (ORIGINALS / "infra" / "__main__.py").read_text(encoding="utf-8"),
        "fabfile.py": FABFILE,
        ".gitignore": GITIGNORE,
    }
    if not (folder / "fabfile.py").exists():  # the user's own tasks may need their SSH settings
        files["fabric.yml"] = (ORIGINALS / "fabric.yml").read_text(encoding="utf-8")
    for stack in sorted(ORIGINALS.glob("stacks/Pulumi.*.yaml")):
        files[f"stacks/{stack.name}"] = stack.read_text(encoding="utf-8")
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif name == "fabfile.py" and "gpubench" not in path.read_text(encoding="utf-8-sig", errors="replace"):
            print("Your fabfile.py is kept. For `fab collect`, add to it: from gpubench.bench.tasks import namespace")


def set_up(project: Path) -> None:
    """Quick when there is nothing to do."""
    venv = project / ".venv"
    if venv.resolve() != Path(sys.prefix).resolve():
        _borrow_environment(venv)
    use_projects_programs(project)
    tools.provide(venv)
    present = {each["name"] for each in json.loads(pulumi_cli.run(project, "stack", "ls", "--json"))}
    missing = [stack for stack in settings.stack_names(project) if stack not in present]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stack: pulumi_cli.run(project, "stack", "init", "--no-select", stack), missing))


def _borrow_environment(venv: Path) -> None:
    """Pulumi.yaml names `.venv`. This one installs nothing: it sees the packages of the Python that runs us."""
    mark = venv / "borrowed"
    if venv.exists() and not mark.exists():
        if (venv / "bin" / "pulumi-resource-gpubench").exists():
            return
        raise GpubenchError(f"{venv} is an environment without gpubench. Install it there, or use another folder.")
    venv.mkdir(exist_ok=True)
    mark.touch()
    (venv / ".gitignore").write_text("*\n", encoding="utf-8")
    for stale in venv.glob("bin/python*"):
        stale.unlink()
    overlay(venv)
    for name in ("gpubench", "fabric"):
        for file in importlib.metadata.files(name) or []:
            if file.parent.name == "bin":
                tools.link(venv / "bin" / file.name, Path(str(file.locate())).resolve())
