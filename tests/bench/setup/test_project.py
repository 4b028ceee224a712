import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpubench.bench.results.folder import write_results_md
from gpubench.bench.setup import project, tools
from gpubench.errors import GpubenchError
from gpubench.infra.config import projects, settings
from tests.bench.helpers import commit, finish, git, kill_processes_of, rates, records, start, write, write_pack
from tests.bench.records import run, save

THREE_COMMANDS = "pulumi up -s local --yes --skip-preview && fab collect --pack mine && pulumi destroy --yes"


def activated(folder, commands, env):
    """As in a new terminal: none of the tests' Pulumi settings, and a passphrase meant for another project."""
    env = {name: value for name, value in env.items() if not name.startswith(("PULUMI_", "GPUBENCH_"))}
    env["PULUMI_CONFIG_PASSPHRASE"] = "another project's"
    return finish(start(folder, "bash", "-c", f"source .venv/bin/activate && {commands}", env=env))


def add_rival_packages(folder):
    write(
        folder, {f"{name}/__init__.py": "raise SystemExit('ours')" for name in ("bench", "infra", "harness", "packs")}
    )


def test_the_three_commands_work_in_a_new_folder_beside_packages_named_like_ours(desk, tmp_path, home):
    folder = tmp_path / "new é"
    add_rival_packages(folder)
    write_pack(folder / "mine")
    write(folder, {"stacks/Pulumi.local.yaml": (desk / "stacks" / "Pulumi.local.yaml").read_text() + "# mine\n"})
    finish(start(tmp_path, "gpubench", "init", folder.name))
    activated(folder, THREE_COMMANDS, os.environ)
    assert [rates(run) for run in records(folder)] == [[42]]
    assert list(home.glob(".gpubench/state/.pulumi/history/gpubench/local/*"))
    assert (folder / "stacks" / "Pulumi.local.yaml").read_text().endswith("# mine\n")
    assert not list((folder / "infra").glob("__main__*"))


def test_init_works_beside_the_users_own_environment_and_ignore_file(desk, tmp_path):
    mine = {".venv/pyvenv.cfg": "home = /usr/bin\n", ".gitignore": ".venv\n"}
    folder = tmp_path / "repository"
    write(folder, mine)
    assert "source .gpubench-venv/bin/activate" in finish(start(folder, "gpubench", "init", "."))
    assert "Free." in finish(start(folder, ".gpubench-venv/bin/pulumi", "preview", "-s", "local"))
    assert {name: (folder / name).read_text() for name in mine} == mine
    assert os.listdir(folder / ".venv") == ["pyvenv.cfg"]
    write(folder, {"results/local/20270102T120000Z/run.json": ""})
    commit(folder)
    assert not [name for name in git(folder, "ls-files").split() if name.startswith(("results", ".gpubench-venv"))]


@pytest.mark.parametrize("theirs", [{}, {"results/.gitignore": "*.tmp\n"}])
def test_git_ignores_our_runs_and_nothing_else_in_results(tmp_path, theirs):
    theirs = theirs | {"results/results.md": "mine", "results/h100/notes.txt": "mine", "Pulumi.yaml": "name: shop"}
    write(tmp_path, theirs)
    project.ignore_runs(settings.project_root(tmp_path), ["h100", "local"])
    write(tmp_path, {f"results/{stack}/20270102T120000Z/run.json": "" for stack in ("h100", "local")})
    write_results_md(tmp_path / "results")
    commit(tmp_path)
    assert {name: (tmp_path / name).read_text() for name in git(tmp_path, "ls-files").split()} == theirs


@pytest.mark.parametrize("text", ["# Results\n\n## Table 1\n\n| model | loss |\n", "To do."])
def test_a_projects_table_never_replaces_the_users_own(tmp_path, text):
    project.init(tmp_path)
    results = tmp_path / "results"
    for name in "ab":
        save(results, f"{name}/1", run())
        write_results_md(results)
    assert "b/1" in (results / "results.md").read_text()
    write(results, {"results.md": text})
    write_results_md(results)
    assert (results / "results.md").read_text() == text


def test_a_repository_has_one_hidden_project_and_the_home_folder_is_none(home):
    write(home, {".git/HEAD": "", "a/.git/HEAD": "", "a/b/file": "", "c/file": ""})
    found = [settings.project_root(home / name) for name in ("a", "a/b", "c")]
    assert [projects.results(each) for each in found] == [home / name / "results" for name in "aac"]
    assert all(each.is_relative_to(home / ".gpubench") and settings.load(each, "h100").card for each in found)


def test_init_leaves_another_pulumi_project_alone(tmp_path):
    write(tmp_path, {"Pulumi.yaml": "name: shop"})
    with pytest.raises(GpubenchError, match="another Pulumi project"):
        project.init(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["Pulumi.yaml"]


def test_help_loads_no_heavy_library_and_needs_no_project(tmp_path):
    code = "import sys, gpubench.bench.cli; print(*sys.modules)"
    loaded = set(finish(start(tmp_path, sys.executable, "-c", code)).split())
    assert not loaded & {"fabric", "paramiko", "pulumi", "numpy", "rich", "requests", "msgspec"}
    assert "--fail-if-slower" in finish(start(tmp_path, "gpubench", "compare", "--help"))


@pytest.mark.parametrize(
    ("path", "line", "allowed"),
    [
        ("packs/with-hyphen/pack.py", "from gpubench.infra import ssh", False),
        ("harness/a.py", "def f():\n    import pulumi", False),
        ("infra/a.py", "from ..harness import record", False),
        ("bench/a.py", "from gpubench.harness.backends import cuda", False),
        ("bench/pod/a.py", "import msgspec", False),
        ("bench/a.py", "from gpubench.harness.record.schema import Run", True),
    ],
)
def test_the_check_of_who_imports_whom(checkout, tmp_path, path, line, allowed):
    write(tmp_path, {path: line})
    finish(start(tmp_path, sys.executable, checkout / ".ci" / "imports.py"), 0 if allowed else 1)


@pytest.fixture
def clone(checkout, tmp_path, home, registry_env):
    """The last commit, and an environment that has nothing of this checkout's."""
    git(tmp_path, "clone", str(checkout), "clone")
    path = [each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent]
    yield tmp_path / "clone", registry_env | {"PATH": os.pathsep.join(path)}
    kill_processes_of(home)


@pytest.mark.slow
def test_make_demo_in_a_fresh_clone(clone):
    folder, env = clone
    assert "vectors: PASS" in finish(start(folder, "make", "demo", f"PYTHON={sys.executable}", env=env))
    assert [run.status for run in records(folder)] == ["complete"]
    assert git(folder, "status", "--porcelain") == ""


@pytest.mark.slow
def test_from_a_wheel(clone, tmp_path):
    folder, env = clone
    uv, installed = Path(sys.executable).with_name("uv"), tmp_path / "installed"
    subprocess.run([uv, "build", "--quiet"], cwd=folder, env=env, check=True)  # by way of the sdist
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", installed], check=True)
    wheel = next(folder.glob("dist/*.whl"))
    subprocess.run([uv, "pip", "install", "--quiet", "--python", installed, f"{wheel}[cpu]"], env=env, check=True)
    folder.rename(tmp_path / "out of reach")

    mine = tmp_path / "project"
    add_rival_packages(mine)
    finish(start(tmp_path, installed / "bin" / "gpubench", "init", mine, env=env))
    finish(start(mine, installed / "bin" / "gpubench", "run", "--stacks", "local", "--yes", env=env))
    activated(mine, f"fab new mine && {THREE_COMMANDS} && gpubench report", env)
    assert [(run.suite, run.status) for run in records(mine)] == [("igneum", "complete"), ("mine", "complete")]
    assert (mine / "results" / "report.html").exists()


def test_stack_is_taken_for_stacks(checkout):
    command = [sys.executable, "-m", "fabric", "cost", "--stack", "RTX 4090", "--stacks", "h100"]
    lines = subprocess.check_output(command, cwd=checkout, text=True).splitlines()
    assert {line.split()[0] for line in lines if " runpod " in line} == {"rtx4090", "h100"}


@pytest.mark.parametrize(
    ("words", "folder"), [("destroy", "."), ("up -s a", "."), ("up -C ..", "a b"), ("stack export --file x", "a b")]
)
def test_pulumi_ends_a_pod_from_any_folder_of_the_project(tmp_path, words, folder):
    write(tmp_path, {"Pulumi.yaml": "", "a b/file": "", "cli": "#!/bin/sh\npwd -P\n"})
    (tmp_path / "cli").chmod(0o755)
    tools._write_wrapper(tmp_path / "pulumi", tmp_path / "cli")
    where = subprocess.check_output([tmp_path / "pulumi", *words.split()], cwd=tmp_path / "a b", text=True)
    assert Path(where.strip()) == (tmp_path / folder).resolve()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 41), (signal.SIGTERM, -signal.SIGTERM)])
def test_destroy_gets_its_input_and_each_signal_once_and_its_status_is_kept(tmp_path, send, number, status):
    counting = f"""#!{sys.executable} -S
import signal, sys, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
print(input(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.2)
sys.exit(40 + len(got))
"""
    write(tmp_path, {"cli": counting})
    (tmp_path / "cli").chmod(0o755)
    tools._write_wrapper(tmp_path / "pulumi", tmp_path / "cli")
    command = start(tmp_path, tmp_path / "pulumi", "destroy", stdin=subprocess.PIPE)
    print("yes", file=command.stdin, flush=True)
    assert command.stdout.readline() == "yes\n"
    send(command.pid, number)
    finish(command, status)
