"""Ways to lose a result or to be billed unseen, as a user meets them: only commands, stand-ins and files."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.bench.helpers import fab, finish, held_command, kill_processes_of, make_project, start, starts, write_pack
from tests.bench.relay import Relay
from tests.infra.support import pulumi, set_up_stack, task
from tests.standins.fixtures import wait_for

UP = ("up", "--yes", "--skip-preview", "--stack")
DESTROY = ("destroy", "--yes", "--skip-preview")
RUN = ("run", "--yes", "--pack", "mine", "--stacks", "rtx5090")
COLLECT = ("collect", "--pack", "mine")
FIGURE = "echo 42 widgets/s"
RELEASED = "e322168"
slow = pytest.mark.slow


def runs(project):
    return [json.loads(path.read_text()) for path in sorted(project.glob("results/*/*/run.json"))]


def outputs(project, name):
    return list(project.glob(f"results/*/*/files/**/{name}"))


def up(project, stack="rtx5090", **settings):
    set_up_stack(project, stack, **settings)
    pulumi(project, *UP, stack)


def kill_guards(home):
    for path in [*home.glob(".gpubench/guards/*.pid"), *home.glob(".gpubench/leases/*/guard.pid")]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(path.read_text()), 9)


def detach(project, tmp_path, run):
    """Leaves a job that nobody follows. It ends once `go` exists."""
    write_pack(project / "mine", run=f"{run}; {held_command(tmp_path)}", top="minutes = 5")
    command = start(project, "fab", *COLLECT)
    wait_for(lambda: starts(tmp_path))
    os.killpg(command.pid, 9)
    command.wait()


@pytest.fixture
def relayed(runpod):
    """The pods are reached through relays, which the list holds."""
    with contextlib.ExitStack() as stack:
        relays = []

        def interpose():
            if not relays and runpod.ledger and (pod := runpod.ledger[0].container) and pod.port:
                relays.append(stack.enter_context(Relay(pod.port)))
                pod.port = relays[0].port

        runpod.before["get"] = runpod.before["list"] = runpod.after["create"] = interpose
        yield relays


@pytest.fixture
def small_disk():
    """Mounts a file system of that size on a folder."""
    with contextlib.ExitStack() as stack:

        def mount(folder, megabytes):
            folder.mkdir(exist_ok=True)
            command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
            if subprocess.run(command, capture_output=True).returncode:
                pytest.skip("mounting a small disk needs root")
            stack.callback(subprocess.run, ["umount", "-l", folder])

        yield mount


@slow
def test_a_large_file_a_link_and_many_files_all_arrive(project, runpod, tmp_path):
    (tmp_path / "weights").write_text("linked")
    script = f"truncate -s 2G big; ln -s '{tmp_path}/weights' link; mkdir z; echo 6byte >z/summary.csv"
    write_pack(project / "mine", run=f'cd "$GPUBENCH_OUT"; {script}; seq 10100 | xargs touch; {FIGURE}')
    fab(project, *RUN)
    [big] = outputs(project, "big")
    assert (big.stat().st_size, len(list(big.parent.glob("[0-9]*")))) == (2 << 30, 10100)
    assert [outputs(project, name)[0].read_text() for name in ("link", "summary.csv")] == ["linked", "6byte\n"]
    big.unlink()


@slow
def test_destroy_takes_as_long_as_a_slow_link_needs(project, runpod, relayed, tmp_path):
    up(project)
    detach(project, tmp_path, 'head -c 30000000 /dev/urandom >"$GPUBENCH_OUT/big"; echo small >"$GPUBENCH_OUT/z"')
    [relay], sent = relayed, [0]

    def throttle():  # 150 s for the file. It is asked at every chunk, and cuts nothing
        time.sleep(max(relay.received - sent[0], 0) / 200_000)
        sent[0] = relay.received

    relay.cuts = [throttle]
    (tmp_path / "go").touch()
    assert "Downloading: " in pulumi(project, *DESTROY)
    assert [path.stat().st_size for name in ("big", "z") for path in outputs(project, name)] == [30_000_000, 6]


@slow
def test_a_run_that_does_not_fit_this_disk_keeps_its_pod(project, home, runpod, small_disk):
    small_disk(project / "results", 40)
    (home / ".gpubench").mkdir(exist_ok=True)
    (home / ".gpubench" / "rescued").symlink_to(project / "results")
    write_pack(project / "mine", run=f'head -c 60000000 /dev/urandom >"$GPUBENCH_OUT/big"; {FIGURE}')
    output = fab(project, *RUN, code=2)
    assert "still bills" in output and "fab down" in output and runpod.billing()
    subprocess.run(["mount", "-o", "remount,size=200m", project / "results"], check=True)
    pulumi(project, *DESTROY, "--stack", "rtx5090")
    assert [path.stat().st_size for path in outputs(project, "big")] == [60_000_000]


@slow
def test_a_run_waits_out_a_link_that_is_down_for_minutes(project, runpod, relayed, tmp_path):
    write_pack(project / "mine", run=held_command(tmp_path), top="minutes = 5")
    command = start(project, "fab", *RUN)
    wait_for(lambda: starts(tmp_path))
    relayed[0].cuts = [lambda: True] * 100_000
    time.sleep(150)
    relayed[0].cuts = []
    time.sleep(20)
    (tmp_path / "go").touch()
    finish(command)
    assert [run["status"] for run in runs(project)] == ["complete"]


@slow
def test_a_host_that_is_listed_as_offline_once_keeps_its_job(project, vast, tmp_path):
    up(project)
    detach(project, tmp_path, "true")
    vast.ledger[0].stopped = True
    fab(project, "status")
    vast.ledger[0].stopped = False
    time.sleep(20)
    assert vast.billing()
    (tmp_path / "go").touch()
    wait_for(lambda: [run["status"] for run in runs(project)] == ["complete"])


@slow
def test_a_restart_in_mid_run_leaves_what_came_before_it(project, runpod, tmp_path):
    write_pack(project / "mine", run=f'echo early >"$GPUBENCH_OUT/early"; {held_command(tmp_path)}')
    command = start(project, "fab", *RUN)
    wait_for(lambda: starts(tmp_path))
    time.sleep(25)
    runpod.restart(runpod.ledger[0])
    finish(command, None)
    [run] = runs(project)
    assert outputs(project, "early") and run["status"] == "interrupted" and "restarted" in run["reason"]
    assert not runpod.billing()


@slow
def test_a_damaged_lease_loses_no_run(project, home, runpod, tmp_path):
    up(project)
    kill_guards(home)
    detach(project, tmp_path, 'echo kept >"$GPUBENCH_OUT/kept"')
    kill_guards(home)
    (tmp_path / "go").touch()
    wait_for(lambda: list(runpod.ledger[0].folder.glob("jobs/*/rc")))
    next(home.glob(".gpubench/leases/*/lease.json")).write_text("{")
    pulumi(project, *DESTROY)
    assert outputs(project, "kept") and not runpod.billing()


@slow
def test_another_project_with_the_same_stack_leaves_a_job_alone(project, runpod, tmp_path):
    up(project)
    detach(project, tmp_path, "true")
    other = make_project(tmp_path / "other")
    write_pack(other / "mine")
    assert str(project) in pulumi(other, *DESTROY, "--stack", "rtx5090", code=None)
    assert str(project) in fab(other, *RUN, code=2)
    with (other / "stacks" / "Pulumi.rtx5090.yaml").open("a") as file:
        file.write("  gpubench:diskGb: 50\n")
    pulumi(other, *UP, "rtx5090", code=None)
    assert runpod.billing() == runpod.ledger and len(runpod.ledger) == 1
    fab(other, "down")
    assert not runpod.billing() and runs(project) and not runs(other)


@slow
def test_a_renamed_project_still_destroys_its_pod(home, runpod, tmp_path, monkeypatch):
    def shell(folder, line):
        env = os.environ | {"PATH": os.defpath}
        return finish(start(folder, "bash", "-c", f"source .venv/bin/activate && {line}", env=env))

    before, after = tmp_path / "before", tmp_path / "after"
    finish(start(tmp_path, "gpubench", "init", before))
    try:
        shell(before, "pulumi up --yes --skip-preview -s rtx5090")
        before.rename(after)
        assert "rtx5090" in shell(after, "fab status")
        assert "Billing has stopped" in shell(after, "pulumi destroy --yes --skip-preview -s rtx5090")
    finally:
        kill_processes_of(home)


def test_destroy_ends_a_pod_that_the_state_has_lost_and_never_means_an_empty_stack(project, home, runpod):
    up(project)
    runpod.stock = {"community": False, "secure": False}
    set_up_stack(project, "rtx4090")
    pulumi(project, *UP, "rtx4090", code=None)
    assert pulumi(project, "stack", "--show-name").strip() == "rtx5090"

    shutil.rmtree(home / ".gpubench" / "state")
    pulumi(project, "stack", "init", "rtx5090")
    assert "Billing has stopped" in pulumi(project, *DESTROY, "-s", "rtx5090")
    assert not runpod.billing()


@slow
def test_a_bare_destroy_after_a_sold_out_up_ends_the_pod(project, runpod):
    up(project)
    runpod.stock = {"community": False, "secure": False}
    set_up_stack(project, "rtx4090")
    pulumi(project, *UP, "rtx4090", code=None)
    pulumi(project, *DESTROY)
    assert not runpod.billing()


@slow
def test_destroy_on_a_full_disk_ends_the_pod(project, home, runpod, small_disk):
    small_disk(home / ".gpubench", 16)
    up(project)
    subprocess.run(["dd", "if=/dev/urandom", f"of={home}/.gpubench/filler", "bs=4k"], capture_output=True)
    assert "Billing has stopped" in pulumi(project, *DESTROY)
    assert not runpod.billing()


@slow
def test_a_pod_of_the_last_release_is_collected_from_and_destroyed(project, home, checkout, standin, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    archive = subprocess.run(["git", "archive", RELEASED], cwd=checkout, capture_output=True)
    if archive.returncode:
        pytest.skip("this clone lacks the released commit")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=old, check=True)
    released = {"env": os.environ | {"PYTHONPATH": str(old)}}
    set_up_stack(project, "rtx5090")
    finish(start(project, "pulumi", *UP, "rtx5090", **released))
    write_pack(project / "mine", run=f'echo old >"$GPUBENCH_OUT/old"; {held_command(tmp_path)}')
    command = start(project, sys.executable, "-m", "fabric", *COLLECT, **released)
    wait_for(lambda: starts(tmp_path))
    os.killpg(command.pid, 9)
    assert '"format":1' in next(home.glob(".gpubench/leases/*/lease.json")).read_text()

    (tmp_path / "go").touch()
    assert "unchanged" in pulumi(project, *UP, "rtx5090")
    write_pack(project / "mine", run="echo 7 widgets/s")
    fab(project, *COLLECT)
    assert "Billing has stopped" in pulumi(project, *DESTROY)
    assert [run["status"] for run in runs(project)] == ["complete"] * 2 and outputs(project, "old")
    assert len(standin.ledger) == 1 and not standin.billing()


def test_a_run_is_on_the_disk_before_it_is_called_downloaded(project, local, monkeypatch):
    local.up()
    kill_guards(Path.home())
    write_pack(project / "mine", run=f'echo kept >"$GPUBENCH_OUT/kept"; {FIGURE}')
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    task(*COLLECT)
    [kept], [record] = outputs(project, "kept"), project.glob("results/*/*/run.json")
    assert {path.stat().st_ino for path in (kept, record, record.parent)} <= synced
