"""`gpubench run -- COMMAND` in a repository that knows nothing of gpubench."""

import http.server
import json
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from tests.bench import sample_repository
from tests.bench.helpers import commit, finish, git, kill_processes_of, records, start, write

TOKEN = "hf_" + "Qx7Lm2" * 6
WEIGHTS_MIB = 256


def test_a_command_fails_is_mended_on_its_kept_pod_and_leaves_only_its_runs(tmp_path, home, runpod, request):
    request.addfinalizer(lambda: kill_processes_of(home))
    folder = tmp_path / "my repo"
    script = "import sys; print(sys.argv[1:]); open('made.txt', 'w').write('x'); sys.exit({})"
    write(folder, {"sub/job.py": script.format(7), ".gitignore": ".venv\n", ".venv/pyvenv.cfg": "", "results/a": ""})
    commit(folder)
    write(folder, {"new.txt": ""})

    def gpubench(*words, code=0):
        return finish(start(folder / "sub", "gpubench", *words), code)

    words = ["a  b", 'it\'s "$HOME"', "--help", ""]
    output = gpubench("run", "--stacks", "rtx4090", "--yes", "--keep", "--", "python", "job.py", *words, code=1)
    assert f"Upload   {folder}: 4 files (1 untracked)" in output
    assert "Run      python job.py 'a  b'" in output
    assert output.splitlines().count(repr(words)) == output.count("status 7") == 1
    assert "`gpubench down --stack rtx4090` ends it" in output
    assert gpubench("ssh", "--", "cat", "job.py") == script.format(7)

    write(folder, {"sub/job.py": script.format(0)})
    assert "exit status 0" in gpubench("collect", "--", "python", "job.py", "again")
    assert "['again']" in gpubench("logs")
    assert "First: gpubench down" in gpubench("init", "..", code=2)
    gpubench("down")
    assert (len(runpod.ledger), runpod.billing()) == (1, [])
    assert [(run.status, run.exit_status) for run in records(folder)] == [("failed", 7), ("complete", 0)]
    assert len(list(folder.glob("results/rtx4090/*/**/made.txt"))) == 2
    assert git(folder, "status", "--porcelain").splitlines() == [" M sub/job.py", "?? new.txt"]
    assert sorted(os.listdir(folder / "results")) == [".gitignore", "a", "rtx4090"]
    assert os.listdir(folder / ".venv") == ["pyvenv.cfg"]


@pytest.fixture
def weights_url():
    class Gated(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
            self.send_response(200 if allowed else 401)
            self.end_headers()
            self.wfile.writelines([bytes(1 << 20)] * WEIGHTS_MIB * allowed)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/weights.bin"
        server.shutdown()


@pytest.mark.slow
def test_from_a_wheel_each_job_is_one_line(checkout, tmp_path, home, runpod, vast, weights_url, registry_env, request):
    request.addfinalizer(lambda: kill_processes_of(home))
    request.addfinalizer(partial(os.environ.update, dict(os.environ)))
    os.environ.clear()
    os.environ.update(registry_env)  # the stand-ins' pods install packages too
    uv, installed = Path(sys.executable).with_name("uv"), tmp_path / "installed"
    subprocess.run([uv, "build", "-q", "--wheel", "-o", tmp_path / "dist"], cwd=checkout, env=registry_env, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", installed], check=True)
    wheel = next(tmp_path.glob("dist/*.whl"))
    subprocess.run([uv, "pip", "install", "-q", "--python", installed, wheel], env=registry_env, check=True)
    # As in a new terminal, but for the stand-ins' addresses. Pulumi and sshd are the user's to have, or conda's.
    path = [each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent]
    env = {name: value for name, value in registry_env.items() if not name.startswith("PULUMI_")}
    env |= {"PATH": os.pathsep.join(path), "HF_TOKEN": TOKEN, "GPUBENCH_POD_PYTHON": str(installed / "bin" / "python")}
    folder = sample_repository.make(tmp_path / "windows")

    def run(stacks, *words, without):
        line = [installed / "bin" / "gpubench", "run", "--stacks", stacks, "--yes", "--format", "json", *words]
        one_cloud = {name: value for name, value in env.items() if name != without}
        done = subprocess.run(line, cwd=folder, env=one_cloud, capture_output=True, text=True)
        print(done.stderr)
        assert (done.returncode, TOKEN in done.stdout + done.stderr) == (0, False)
        runs = [each for card in json.loads(done.stdout)["cards"] for each in card["runs"]]
        assert [(each["stack"], each["exit_status"]) for each in runs] == [(each, 0) for each in stacks.split(",")]
        return done.stderr, runs

    for stacks, without in [("local,rtx4090", "RUNPOD_API_KEY"), ("rtx3090", "VAST_API_KEY")]:
        output, _ = run(f"{stacks},rtx5090", "--", "pytest", "-q", without=without)
        passed = {line.split()[0] for line in output.splitlines() if "| 2 passed" in line}
        assert passed == {*stacks.split(","), "rtx5090"}

        _, runs = run(stacks, "--", "cmake -B build && cmake --build build && build/sum", without=without)
        assert all(any(row["case"].startswith("sum") and row["value"] > 0 for row in each["rows"]) for each in runs)

        # The set-up fills the cache, and the command has no address to fill it from.
        flags = "--secret", "HF_TOKEN", "--minutes", "90", "--disk", "60", "--setup", f"python train.py {weights_url}"
        _, runs = run(stacks, *flags, "--", "python", "train.py", without=without)
        for each in runs:
            checkpoint = Path(each["folder"], "files", "checkpoint.txt")
            assert checkpoint.read_text() == f"{WEIGHTS_MIB << 20} bytes seen"
            rental = json.loads(Path(each["folder"], "run.json").read_text())["rental"]
            assert 90 < (rental["deadline"] - rental["created"]) / 60 < 105

    assert (len(runpod.ledger), len(vast.ledger), runpod.billing(), vast.billing()) == (4, 4, [], [])
    assert git(folder, "status", "--porcelain") == ""
    assert subprocess.run(["grep", "-rqF", TOKEN, folder, home]).returncode == 1
