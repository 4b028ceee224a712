import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpubench.bench.action import github as calls
from gpubench.bench.action import steps
from gpubench.bench.setup import project
from gpubench.infra.rental import rentals
from tests.bench.action.runner import ACTION, Job
from tests.bench.helpers import commit, git, held_command, kill_processes_of, starts, write_pack
from tests.standins.fixtures import wait_for
from tests.standins.github import STRANGER, GitHubStandIn

ANY_DEVICE = """[rtx4090]
title = "Any"
device_pattern = "."
memory_gb = 0.1
runpod = { id = "NVIDIA GeForce RTX 4090", community = 0.34, date = 2026-10-03 }
"""


@pytest.fixture
def github():
    with GitHubStandIn() as server:
        yield server
    assert not server.violations, server.violations


@pytest.fixture
def job(tmp_path, github):
    made = []

    def make(workspace, event, inputs, **options):
        made.append(Job(tmp_path / f"job {len(made)}", workspace, github, event, inputs, **options))
        return made[-1]

    yield make
    for home in tmp_path.glob("job */gpubench-*/home"):
        kill_processes_of(home)


def pull_request(tmp_path, old, new, origin="team/kernels"):
    """As actions/checkout leaves it: the merge alone, into a base that has moved since the event's."""
    upstream = tmp_path / "upstream"
    write_pack(upstream / "mine", run="echo 1 widgets/s")
    stale = commit(upstream)
    write_pack(upstream / "mine", run=old)
    base = commit(upstream)
    git(upstream, "switch", "--create", "change")
    write_pack(upstream / "mine", run=new)
    head = commit(upstream)
    git(upstream, "switch", "--create", "merge", base)
    git(upstream, "merge", "--no-ff", "--message=merge", head)
    git(tmp_path, "clone", "--depth=1", upstream.as_uri(), "checkout")
    found = {"number": 7, "base": {"sha": stale}, "head": {"sha": head, "repo": {"full_name": origin}}}
    return tmp_path / "checkout", {"pull_request": found}


def inputs(monkeypatch, **more):
    """The key reaches the job only as an input."""
    key = os.environ["RUNPOD_API_KEY"]
    monkeypatch.delenv("RUNPOD_API_KEY")
    return {"stacks": "rtx4090", "pack": "mine", "runpod-api-key": key, "fail-if-slower": "3%"} | more


def test_a_slower_pull_request_fails_and_only_its_own_pod_ends(job, tmp_path, github, runpod, rent, monkeypatch):
    rent("rtx4090")  # the same stack, by another job of this runner
    given = inputs(monkeypatch, arguments="--rounds 2")
    checkout, event = pull_request(tmp_path, "echo 100.00 widgets/s", "env; echo 50.00 widgets/s")
    # The stand-in's pods are this machine, which would be the wrong card.
    project.init(checkout)
    (checkout / "cards.toml").write_text(ANY_DEVICE)
    done = job(checkout, event, given).run()

    assert done.statuses == {"begin": 0, "measure": 3, "end": 0, "publish": 0}, done.log
    assert (len(runpod.ledger), runpod.billing(), rentals.live()) == (2, runpod.ledger[:1], ["rtx4090"])
    [comment] = github.comments
    assert comment["body"].partition("\n")[2].strip() == done.summary.strip()
    for text in (
        "## gpubench: ❌ slower",
        "| 100.0 | 50.00 | 0.500 |",
        r"Spent \$0.0",
        event["pull_request"]["head"]["sha"],
    ):
        assert text in done.summary
    [upload] = done.uploads
    files = {path.name: path.read_text(encoding="utf-8") for path in Path(upload["path"]).iterdir()}
    assert "got slower" in files["report.html"]
    assert [each["value"] for each in json.loads(files["customBiggerIsBetter.json"])] == [50]
    printed = [path.read_text(errors="replace") for path in checkout.glob("results/**/*.txt")]
    assert any("PATH=" in text for text in printed)
    for secret in (given["runpod-api-key"], github.token):
        assert not any(secret in text for text in (done.log, *files.values(), *printed))
    assert "No pod of ours" in done.log  # reap's


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cancelled_job_ends_its_pod(job, tmp_path, github, runpod, desk, monkeypatch, number):
    def cancel(process):
        wait_for(lambda: starts(tmp_path) or process.poll() is not None, 240)
        assert len(runpod.billing()) == 1
        os.killpg(process.pid, number) if number == signal.SIGKILL else process.send_signal(number)

    checkout, event = pull_request(tmp_path, held_command(tmp_path), "echo 50 widgets/s")
    done = job(checkout, event, inputs(monkeypatch)).run(cancel)
    assert (bool(done.statuses["measure"]), done.statuses["end"], runpod.billing()) == (True, 0, []), done.log
    assert "it did not finish" in github.comments[0]["body"]
    assert "is billing." in done.summary


@pytest.mark.slow
def test_the_action_installs_itself_and_passes_a_push(job, tmp_path, github, runpod, desk, monkeypatch, registry_env):
    checkout, _ = pull_request(tmp_path, "echo 100.00 widgets/s", "true; echo 100.00 widgets/s")
    # A runner's image has Pulumi, and these tests may fetch only packages.
    monkeypatch.setenv("PATH", f"{Path(sys.prefix, 'tools', 'bin')}:{os.environ['PATH']}")
    push = {"before": git(tmp_path / "upstream", "rev-parse", "merge~").strip()}
    done = job(checkout, push, inputs(monkeypatch, **{"fail-if-slower": ""}), name="push", install=registry_env).run()
    assert done.statuses == {"begin": 0, "install": 0, "measure": 0, "end": 0, "publish": 0}, done.log
    assert ("✅ passed" in done.summary, github.comments, runpod.billing()) == (True, [], [])


@pytest.mark.parametrize(
    ("name", "origin", "status"),
    [
        ("pull_request", {"full_name": "stranger/kernels"}, 0),
        ("pull_request", None, 0),  # a fork that was deleted
        ("pull_request_target", {"full_name": "team/kernels"}, 1),
        ("workflow_run", None, 1),
        ("issue_comment", None, 1),
    ],
)
def test_no_step_with_a_key_runs_for_a_fork(job, tmp_path, name, origin, status):
    done = job(tmp_path, {"pull_request": {"head": {"repo": origin}}}, {"stacks": "h100"}, name=name).run()
    assert (done.statuses, done.uploads) == ({"begin": status}, [])
    assert "fork" in done.log


def test_bad_input_is_named_in_the_summary_and_a_refused_comment_is_a_warning(job, tmp_path, github):
    github.read_only = True
    checkout, event = pull_request(tmp_path, "true", "false")
    done = job(checkout, event, {"stacks": "$(touch made); <b>", "pack": "mine"}).run()
    assert done.statuses == {"begin": 0, "measure": 2, "end": 0, "publish": 0}, done.log
    assert all(text in done.summary for text in ("❌ an error", "&lt;b&gt;", "No pod of this job is billing."))
    assert "::warning::No comment was made: 403" in done.log
    assert not (checkout / "made").exists()


def test_the_pull_request_that_adds_a_pack_only_measures_it(tmp_path, monkeypatch):
    checkout, event = pull_request(tmp_path, "true", "false")
    write_pack(checkout / "new")
    (tmp_path / "event.json").write_text(json.dumps(event))
    monkeypatch.chdir(checkout)
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    monkeypatch.setenv("INPUT_FAIL_IF_SLOWER", "3%")
    base = git(tmp_path / "upstream", "rev-parse", "merge~").strip()
    for pack, flags in (("./mine/", [f"--against={base}", "--fail-if-slower=3%"]), ("new", [])):
        monkeypatch.setenv("INPUT_PACK", pack)
        assert steps._comparison(tmp_path) == flags
    assert (tmp_path / "note").read_text() == "Nothing was compared: new is new."


def test_one_comment_is_kept_up_to_date(github, monkeypatch):
    monkeypatch.setenv("GITHUB_API_URL", github.url)
    monkeypatch.setenv("GITHUB_REPOSITORY", github.repository)
    for _ in range(130):
        github.add("<!-- gpubench one -->", STRANGER)
    for key, text in (("one", "first"), ("two", "another card"), ("one", "verdict\n" + "| @a |\n" * 20_000 + "cost")):
        calls.comment(github.token, github.number, key, text)
    *others, one, two = (each["body"] for each in github.comments)
    assert (others, two) == (["<!-- gpubench one -->"] * 130, "<!-- gpubench two -->\nanother card")
    assert (one.splitlines()[1], one.splitlines()[-1], "@a" in one) == ("verdict", "cost", False)


def test_actionlint_passes_the_manuals_workflow_and_the_actions_steps(tmp_path, checkout):
    if not (shutil.which("actionlint") and shutil.which("shellcheck")):
        pytest.skip("needs actionlint and shellcheck on PATH")
    git(tmp_path, "init")
    workflows = tmp_path / ".github" / "workflows"
    workflows.mkdir(parents=True)
    shutil.copy(checkout / "action.yml", tmp_path)
    example = (checkout / "docs" / "action.md").read_text(encoding="utf-8").split("```")[1].removeprefix("yaml")
    (workflows / "manual.yml").write_text(example.replace("OWNER/gpubench@REF", "./"))
    # actionlint reads only the inputs and outputs of an action, so its steps are checked as those of a workflow.
    called = {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}
    outputs = {name: each["value"] for name, each in ACTION["outputs"].items()}
    jobs = {"gpu": {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}}
    (workflows / "steps.yml").write_text(yaml.safe_dump({"on": {"workflow_call": called}, "jobs": jobs}))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
