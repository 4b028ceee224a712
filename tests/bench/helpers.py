"""Packs, repositories and projects for the desk's tests."""

import contextlib
import json
import subprocess
import sys

import psutil

from gpubench.bench.bundle import workload
from gpubench.bench.setup import project
from gpubench.harness.record.schema import load
from gpubench.harness.spec.request import Request


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def write_pack(folder, run="echo 42 widgets/s", top="", build=None):
    """A command pack, which needs no device."""
    command = f"run = {json.dumps(run)}\npass = 'widgets'" + (f"\nbuild = {json.dumps(build)}" if build else "")
    metric = "name = 'rate'\npattern = '([\\d.]+) widgets/s'\nunit = 'widgets/s'"
    write(folder, {"pack.toml": f"name = 'mine'\n{top}\n[command]\n{command}\n[[metric]]\n{metric}\n"})
    return folder


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder):
    git(folder, "init")
    git(folder, "add", "--all")
    git(folder, "commit", "--message=sources")
    return git(folder, "rev-parse", "HEAD").strip()


def make_project(folder):
    project.init(folder)
    (folder / ".venv").symlink_to(sys.prefix)
    return folder


def start(folder, *words, **options):
    """A command of the product, as a terminal would start it, with both its outputs in one."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(map(str, words), cwd=folder, text=True, start_new_session=True, **streams | options)


def finish(process, code=0, typed=None):
    output = process.communicate(typed)[0]
    assert "Traceback" not in output, output
    assert process.returncode != 0 if code is None else process.returncode == code, output
    return output


def fab(folder, *words, code=0, **options):
    return finish(start(folder, "fab", *words, **options), code)


def records(folder, stack="*"):
    return [load(path) for path in sorted(folder.glob(f"results/{stack}/*/run.json"))]


def rates(run):
    return [row.value for row in run.measurements if row.stage != "gate" and row.value is not None]


def mark_proven(desk, pack="mine"):
    """As if it had built on a card before, so that no pod waits for the cheapest."""
    with workload.prepared(Request(pack=str(desk / pack)), desk) as work:
        work.mark_proven()


def held_command(folder):
    """A run line that notes each start in `started`, and ends once `go` exists."""
    return f"echo x >>'{folder}/started'; until [ -e '{folder}/go' ]; do sleep 0.1; done; echo 42 widgets/s"


def starts(folder):
    path = folder / "started"
    return len(path.read_text().split()) if path.exists() else 0


def kill_processes_of(home):
    """Guards and local pods outlive the command that started them. They are ours if they have this test's HOME."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            mine = process.environ().get("HOME") == str(home) or f"{home}/" in " ".join(process.cmdline())
            if mine and process != psutil.Process():
                process.kill()
