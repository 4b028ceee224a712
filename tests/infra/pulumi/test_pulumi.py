"""Through the real Pulumi CLI and our plugin."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import pytest

from gpubench.errors import Interrupted
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.config import names
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.rental import guard, rentals, store
from tests.bench.helpers import finish, start
from tests.bench.relay import Relay
from tests.infra.support import (
    STAMP,
    alter,
    kill_guard,
    leave_run,
    on_pod,
    pulumi,
    resources_in_state,
    set_up_stack,
    task,
)
from tests.standins.fixtures import wait_for

UP = ("up", "--yes", "--skip-preview", "--stack")
DESTROY = ("destroy", "--yes", "--skip-preview")
FAILS = None  # with 255 in older CLIs, and with a status for each cause in newer ones
slow = pytest.mark.slow


def test_a_bare_destroy_means_the_stack_that_was_brought_up(project):
    set_up_stack(project, "local")
    pulumi(project, "stack", "init", "h100")
    pulumi(project, *UP, "local")
    leave_run(rentals.find("local"))
    set_up_stack(project, "a100", budgetUSDD=2)
    pulumi(project, *UP, "a100", code=FAILS)
    assert "Downloaded" in pulumi(project, *DESTROY)
    assert (project / "results" / "local" / STAMP / "run.json").exists()
    assert STAMP in (project / "results" / "results.md").read_text()
    assert not store.everything()


def test_a_preview_without_a_key_shows_dated_list_prices(project):
    set_up_stack(project, "rtx5090")
    output = pulumi(project, "preview", "--stack", "rtx5090")
    assert "runpod community: $0.69/h (list price of 2026-11-25), expected $0.11, worst case $0.70" in output
    assert "RUNPOD_API_KEY" in output
    assert not store.everything()


@pytest.mark.parametrize(
    ("values", "message"),
    [({"budgetUsd": 0.01}, "cannot pay for one run"), ({"budgetUds": 5}, "Did you mean 'budgetUsd'")],
)
def test_a_bad_stack_is_refused_before_anything_exists(project, runpod, values, message):
    set_up_stack(project, "rtx5090", **values)
    assert message in pulumi(project, "up", "--yes", "--stack", "rtx5090", code=FAILS)
    assert not runpod.ledger


@pytest.mark.parametrize("cloud", ["vast", pytest.param("runpod", marks=slow)])
def test_the_readmes_commands_and_a_planted_key(project, home, request, cloud):
    standin = request.getfixturevalue(cloud)
    key, seen = standin.key, []

    def look_at_processes():
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seen.append(" ".join(process.cmdline()))

    standin.before = dict.fromkeys(["create", "get", "delete"], look_at_processes)
    set_up_stack(project, "rtx5090", budgetUsd=2)
    seen.append(pulumi(project, "preview", "--stack", "rtx5090"))
    assert f"`up` will take {cloud} " in seen[-1]
    assert not standin.ledger
    seen.append(pulumi(project, *UP, "rtx5090", "--logtostderr", "-v=9"))
    [pod], rental = standin.ledger, rentals.find("rtx5090")
    leave_run(rental, then="env >env.txt")
    seen += [task("status"), task("cost"), task("logs"), task("extend", "--minutes", 1), str(pod.request)]
    for process in {*pod.container.processes(), psutil.Process(guard.pid(rental.lease))}:
        with contextlib.suppress(psutil.Error, OSError):
            seen.append(f"{process.cmdline()} {process.environ()}")

    def files():
        found = [path for top in (home, project, pod.container.home) for path in top.rglob("*") if path.is_file()]
        return [path.read_text(errors="replace") for path in found if ".venv" not in path.parts and path.exists()]

    seen += files()
    seen.append(pulumi(project, *DESTROY))
    assert "Billing has stopped" in seen[-1]
    assert not standin.billing()
    assert any(rental.lease.tag in text for text in files())
    assert not [text for text in seen + files() if key in text]


@slow
def test_up_replaces_a_pod_that_vanished_and_refresh_drops_it(project, runpod):
    set_up_stack(project, "rtx5090")
    pulumi(project, *UP, "rtx5090")
    assert "3 unchanged" in pulumi(project, *UP, "rtx5090")
    runpod.end(runpod.ledger[0])
    assert "1 replaced" in pulumi(project, "up", "--yes", "--stack", "rtx5090")
    assert runpod.billing() == runpod.ledger[1:] != []
    runpod.end(runpod.ledger[1])
    pulumi(project, "refresh", "--yes", "--skip-preview")
    assert resources_in_state(project, "rtx5090") == ["gpubench:index:Lease"]


def test_could_not_check_keeps_the_state(project, runpod):
    set_up_stack(project, "rtx5090", settleSeconds=1)
    pulumi(project, *UP, "rtx5090")
    runpod.fail("list", "503", None)
    assert "NOT shown to be gone" in pulumi(project, *DESTROY, code=FAILS)
    assert resources_in_state(project, "rtx5090") == ["gpubench:index:Lease", "gpubench:index:Pod"]


def test_a_destroy_of_the_wrong_stack_and_a_lost_run_are_both_told(project, runpod, monkeypatch):
    runpod.real_pods = False
    pulumi(project, "stack", "init", "h100")
    set_up_stack(project, "rtx5090", settleSeconds=1)
    with monkeypatch.context() as patch:
        patch.setenv("GPUBENCH_HAND_OVER", "1")  # which leaves h100 selected
        pulumi(project, *UP, "rtx5090")
    assert "still billing: rtx5090" in pulumi(project, *DESTROY, code=1).splitlines()[-1]
    [lease] = store.everything()
    kill_guard(lease)
    (lease.folder / "lease.json").write_text("")
    (lease.folder / "id_ed25519").unlink()
    assert "rtx5090: Warning: this machine cannot log in to the pod" in task("down")
    assert not runpod.billing()


@slow
@pytest.mark.parametrize("outage_s", [25, 135])
def test_destroy_during_an_outage_of_ssh_and_the_api_loses_no_run(project, runpod, outage_s):
    set_up_stack(project, "rtx5090")
    pulumi(project, *UP, "rtx5090")
    rental, link = rentals.find("rtx5090"), runpod.ledger[0].container
    leave_run(rental)
    with Relay(link.port) as relay:
        alter(rental.lease, address=msgspec.structs.replace(rental.attempt.address, port=relay.port))
        link.port, relay.cuts = relay.port, [lambda: True] * 10_000
        runpod.fail("*", "dropped", None)
        command = start(project, "pulumi", *DESTROY)
        time.sleep(outage_s)
        runpod.heal()
        relay.cuts = []
        assert "Billing has stopped" in finish(command)
    assert (project / "results" / "rtx5090" / STAMP / "run.json").exists()


def hold(standin, when, operation):
    """Stop the first such request, before or after its effect, until it is released."""
    reached, release = threading.Event(), threading.Event()
    getattr(standin, when)[operation] = lambda: (reached.set(), release.wait(90))
    return reached, release


def end_command(command, how):
    """Returns our plugin's processes. Pulumi's own language hosts outlive a killed CLI."""
    family = [
        each for each in psutil.Process(command.pid).children(recursive=True) if "guard" not in str(each.cmdline())
    ]
    plugins = [each for each in family if "pulumi-resource-gpubench" in str(each.cmdline())]
    assert plugins
    if how == "kill everything":
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
    os.killpg(command.pid, {"ctrl-c": signal.SIGINT, "hang-up": signal.SIGHUP}.get(how, signal.SIGKILL))
    if how != "ctrl-c":
        command.wait()
    return plugins


def running(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)
    return True


@pytest.mark.parametrize("how", ["ctrl-c", "hang-up", pytest.param("kill", marks=slow), "kill everything"])
def test_a_signal_during_create(project, runpod, how):
    runpod.real_pods = False
    set_up_stack(project, "rtx5090")
    reached, release = hold(runpod, "after", "create")
    command = start(project, "pulumi", *UP, "rtx5090")
    wait_for(reached.is_set)
    plugins = end_command(command, how)
    release.set()
    wait_for(lambda: command.poll() is not None and not running(plugins))
    # Only a plugin that is itself killed leaves its pod for `destroy`.
    assert len(runpod.billing()) == (how == "kill everything")
    assert "Nothing that this machine rented is billing" in task("down")
    assert len(runpod.ledger) == 1
    assert not runpod.billing()
    assert not store.everything()
    assert "pending" not in pulumi(project, "stack", "export", "--stack", "rtx5090")


@slow
@pytest.mark.parametrize("then", ["up", "destroy"])
def test_after_a_kill_pulumis_own_commands_adopt_or_sweep_the_pod(project, runpod, then):
    set_up_stack(project, "rtx5090")
    reached, release = hold(runpod, "after", "create")
    command = start(project, "pulumi", *UP, "rtx5090")
    wait_for(reached.is_set)
    end_command(command, "kill everything")
    release.set()
    kill_guard(store.everything()[0])
    pulumi(project, "cancel", "--yes", "--stack", "rtx5090")
    pulumi(project, then, "--yes", "--skip-preview", "--stack", "rtx5090")
    assert len(runpod.ledger) == 1
    assert len(runpod.billing()) == (then == "up")


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("ctrl-c", marks=slow),
        pytest.param("hang-up", marks=slow),
        "kill",
        pytest.param("kill everything", marks=slow),
    ],
)
def test_a_signal_during_delete(project, runpod, how):
    runpod.watchdog = False
    set_up_stack(project, "rtx5090")
    pulumi(project, *UP, "rtx5090")
    leave_run(rentals.find("rtx5090"))
    runpod.fail("delete", "429")
    reached, release = hold(runpod, "before", "delete")
    command = start(project, "pulumi", *DESTROY)
    wait_for(reached.is_set)
    plugins = end_command(command, how)
    release.set()
    wait_for(lambda: not runpod.billing())  # by the plugin, or else by the guard
    wait_for(lambda: command.poll() is not None and not running(plugins))
    assert (project / "results" / "rtx5090" / STAMP / "run.json").exists()
    task("down")
    assert not resources_in_state(project, "rtx5090")


def test_two_terminals_on_one_stack(project, runpod):
    runpod.never_boot = 1
    set_up_stack(project, "rtx5090")
    first = start(project, "pulumi", *UP, "rtx5090")
    wait_for(lambda: runpod.count("list"))
    assert "locked" in pulumi(project, *UP, "rtx5090", code=FAILS)
    assert "booting" in task("status")
    assert "unsatisfied condition" in task("logs")
    os.kill(first.pid, signal.SIGSTOP)  # a live process's lock is not ours to clear
    assert "locked" in task("down", code=2)
    assert not runpod.billing()
    os.kill(first.pid, signal.SIGCONT)
    finish(first, code=FAILS)
    assert len(runpod.ledger) == 1


def test_half_a_lock_from_a_full_disk_does_not_block_a_stack_for_good(project, home):
    set_up_stack(project, "local")
    locks = home / ".gpubench/state/.pulumi/locks/organization/gpubench/local"
    locks.mkdir(parents=True, exist_ok=True)
    (locks / "372df899.json.18f6fe4d4402f120.tmp").touch()
    assert "JSON" in pulumi(project, *UP, "local", code=FAILS)
    task("down")
    assert not list(locks.glob("*"))


def test_driving_a_replica_changes_no_file_and_no_selection(project, vast):
    def files():
        return {path.name: path.read_bytes() for path in (project / "stacks").iterdir()}

    pulumi(project, "stack", "init", "local")
    before, stack = files(), names.replica("rtx4090", 2)
    rental = pulumi_cli.up(project, stack, print, {"budgetUsd": 0.2, "image": "my/image:1"})
    assert rental.seconds_left() < 0.2 / vast.ledger[0].usd_per_hour * 3600
    assert (vast.ledger[0].request["image"], on_pod(rental, "echo hi")) == ("my/image:1", "hi\n")
    assert files() == before
    assert pulumi_cli.destroy(project, stack, print) > 0
    assert not vast.billing()
    assert files() == before
    assert pulumi(project, "stack", "--show-name").strip() == "local"


@slow
def test_driving_tells_no_stock_and_an_interruption_from_other_failures(project, runpod):
    runpod.stock = {"community": False, "secure": False}
    with pytest.raises(NoStock):
        pulumi_cli.up(project, "rtx4090", print)
    runpod.stock["secure"], stop = True, threading.Event()
    runpod.after["create"] = stop.set
    with pytest.raises(Interrupted):
        pulumi_cli.up(project, "rtx4090", print, stop=stop)
    pulumi_cli.destroy(project, "rtx4090", print)
    assert len(runpod.ledger) == 1
    assert not runpod.billing()


def test_on_ready_runs_on_the_pod_and_teardown_needs_no_plugin_for_it(project, tmp_path, checkout, monkeypatch):
    pytest.importorskip("pulumi_command")
    program = tmp_path / "bin" / "pulumi-resource-command"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\nexec '{sys.executable}' '{Path(__file__).with_name('command_plugin.py')}' \"$@\"\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    set_up_stack(project, "local", onReady='echo "it\'s $GPUBENCH_POD" >greeting')
    pulumi(project, *UP, "local")
    rental = rentals.find("local")
    assert on_pod(rental, "cat greeting") == f"it's {rental.lease.tag}\n"
    program.unlink()
    pulumi(project, *DESTROY)
    assert not store.everything()
