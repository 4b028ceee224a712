"""A pod that holds the only copy of a result, and pods that could bill unseen, with real processes and stand-ins."""

import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import msgspec
import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.remote import download
from gpubench.infra.rental import ending, guard, guard_process, locks, reconcile, rentals, results, state, store
from gpubench.infra.rental.events import Reason
from tests.bench.helpers import make_project
from tests.bench.relay import Relay
from tests.infra.support import IMPATIENT, STAMP, Stack, alter, kill_guard, leave_run, on_pod, task
from tests.standins.fixtures import wait_for


def record(stack, stamp=STAMP):
    return json.loads((stack.results / stamp / "run.json").read_text())


def test_a_download_that_cannot_be_stored_keeps_the_pod_and_names_both_ways_out(runpod, stack, monkeypatch):
    stack.up()
    rental = stack.rental
    kill_guard(stack.lease)
    monkeypatch.setattr(guard, "revive", lambda lease: False)
    leave_run(rental)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(download, "download", full)
        for end in (lambda: rentals.end_after_run(stack.name, print, {STAMP}), stack.destroy):
            with pytest.raises(ending.StillBilling, match=r"No space.*bills \$.*UTC.*pulumi destroy.*fab down"):
                end()
        assert not runpod.ledger[0].ended
    stack.destroy()
    assert record(stack)["status"] == "complete"
    assert not runpod.billing()


@contextlib.contextmanager
def no_large_files():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def large_run(runpod, stack, monkeypatch):
    stack.up()
    rental = stack.rental
    kill_guard(stack.lease)
    monkeypatch.setattr(guard, "revive", lambda lease: False)
    leave_run(rental, then="head -c 9M /dev/urandom >big")
    return [stack.results / STAMP, stack.lease.rescued / STAMP]


def test_a_guard_that_cannot_store_leaves_the_download_to_down(runpod, stack, large_run):
    ending.wish(stack.lease, Reason.NOW, rentals.DOWN_S)
    with no_large_files():
        failure = reconcile.Reconciler(stack.lease, print).attempt(stack.lease.attempts[0], state.Action.DRAIN)
    assert isinstance(failure, results.CannotStore)
    rentals.end_now(stack.name, print, rentals.DOWN_S)
    assert (large_run[0] / "big").stat().st_size == 9 << 20
    assert [results.ran_to_its_end(copy) for copy in large_run] == [True, False]
    assert not runpod.billing()


def test_no_copy_of_a_run_that_could_not_be_stored_passes_for_whole(runpod, stack, large_run):
    with no_large_files():
        rentals.end_now(stack.name, print, 3600)
    for copy in large_run:
        found = json.loads((copy / "run.json").read_text())
        assert (found["status"], [loss["path"] for loss in found["lost"]]) == ("interrupted", ["big"])
    assert not runpod.billing()


def test_a_run_is_rescued_from_a_results_folder_that_cannot_be_looked_into(runpod, stack, large_run):
    stack.results.parent.mkdir(exist_ok=True)
    stack.results.symlink_to("x" * 300)  # as a lack of permission does, which root never meets
    lease = stack.lease
    stack.destroy()
    assert results.folder_of(lease, STAMP) == large_run[1]
    assert (large_run[1] / "big").stat().st_size == 9 << 20
    assert not runpod.billing()


def test_the_end_of_a_run_waits_out_a_broken_link(runpod, stack, monkeypatch):
    stack.up(**IMPATIENT)
    rental, link = stack.rental, runpod.ledger[0].container
    kill_guard(stack.lease)
    leave_run(rental)
    monkeypatch.setattr(state, "DEAD_SILENCE_S", 0)  # the rule of `destroy`, which must not apply
    with Relay(link.port) as relay:
        alter(rental.lease, address=msgspec.structs.replace(rental.attempt.address, port=relay.port))
        link.port, relay.cuts = relay.port, [lambda: True] * 4
        rentals.end_after_run(stack.name, print, {STAMP})
        assert not relay.cuts
    assert record(stack)["status"] == "complete"
    assert not runpod.billing()


def test_files_are_downloaded_while_the_job_runs_and_outlive_a_restart(runpod, stack):
    stack.up()
    leave_run(stack.rental, finished=False, then="echo early >early.txt")
    alter(stack.lease, downloaded_at=None)  # the guard's next download is then due
    wait_for((stack.results / STAMP / "early.txt").exists)
    runpod.restart(runpod.ledger[0])
    wait_for((runpod.ledger[0].folder / "ready").exists)
    stack.destroy()
    assert (stack.results / STAMP / "early.txt").read_text() == "early\n"
    assert "restarted with an empty disk" in record(stack)["reason"]


def test_two_projects_never_end_or_take_each_others_pod(runpod, stack, project, tmp_path, monkeypatch):
    stack.up()
    leave_run(stack.rental)
    other = Stack(make_project(tmp_path / "other"), stack.name)
    other.state = dict(stack.state)  # they share this machine's state
    monkeypatch.chdir(other.project)
    for act in (other.destroy, other.up, lambda: other.up(diskGb=50)):
        with pytest.raises(GpubenchError, match=f"is up for the project in {project}"):
            act()
    assert "is not up" in task("ssh", "--stack", stack.name, code=2)
    assert str(project) in task("down", "--stack", stack.name, code=2)
    assert rentals.end_now(stack.name, print) == 0
    assert stack.name in task("status")
    assert runpod.billing() == runpod.ledger

    stack.project = project.rename(tmp_path / "renamed")
    with pytest.raises(GpubenchError, match="is up for the project"):
        other.destroy()
    monkeypatch.chdir(stack.project)
    stack.destroy()
    assert not runpod.billing() and not project.exists()
    assert list(stack.project.glob(f"results/*/{STAMP}")) or list(store.home().glob(f"rescued/*/{STAMP}"))


def test_the_end_of_a_run_leaves_another_commands_job_to_finish(runpod, stack):
    stack.up()
    rental = stack.rental
    leave_run(rental, "20270102T110000Z")
    leave_run(rental, finished=False)
    rentals.end_after_run(stack.name, stack.said.append, {"20270102T110000Z"})
    assert "Another command has a run" in stack.output and runpod.billing()
    on_pod(rental, f"echo late >runs/{STAMP}/late.txt; echo 0 >jobs/{STAMP}/rc; kill $(cat jobs/{STAMP}/pid)")
    alter(rental.lease, downloaded_at=None)
    wait_for(lambda: not runpod.billing())
    assert (stack.results / STAMP / "late.txt").exists()


def test_a_guard_needs_nothing_from_its_installation(vast, stack, checkout, tmp_path, monkeypatch):
    """Its copy of our code, and its links to every library, are deleted once it has started."""
    site = tmp_path / "site"
    shutil.copytree(
        checkout / "gpubench", site / "gpubench", ignore=shutil.ignore_patterns("packs", "harness", "bench")
    )
    for library in next(checkout.glob(".venv/lib/*/site-packages"), checkout / "absent").glob("*"):
        if library.suffix != ".pth" and library.name != "gpubench":
            (site / library.name).symlink_to(library)
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nPYTHONPATH='{site}' exec '{sys.executable}' -S \"$@\"\n")
    python.chmod(0o755)
    vast.watchdog = False
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        stack.up()
    lease = stack.lease
    alter(lease, listed_at=None)
    wait_for(lambda: stack.lease.current.listed_at)
    shutil.rmtree(site)
    leave_run(stack.rental)
    alter(lease, deadline=lease.now() + 5)
    wait_for(lambda: not vast.billing())
    assert record(stack)["status"] == "complete"
    assert "Traceback" not in (guard.root() / "log").read_text()


def test_a_guard_that_hangs_is_told_by_its_heartbeat_and_replaced(runpod, stack, monkeypatch):
    monkeypatch.setattr(guard, "WAKING_S", 0.3)
    stack.up()
    hung = guard.pid(stack.lease)
    os.kill(hung, signal.SIGSTOP)
    wait_for(lambda: os.utime(stack.lease.folder / guard.ASSIGNMENT, (1, 1)) or not guard.is_at_work(stack.lease))
    assert "was started again" in task("status")
    assert guard.pid(stack.lease) not in (None, hung)


def test_a_lock_that_is_held_never_passes_for_proof(runpod, stack, monkeypatch):
    runpod.real_pods = False
    monkeypatch.setenv("GPUBENCH_HAND_OVER", "1")
    monkeypatch.setattr(guard, "ensure", lambda lease: False)
    monkeypatch.setattr(store, "LOCK_S", 0.2)
    stack.up()
    with locks.held(stack.lease.folder / "lease.lock"):
        output = task("down", code=2)
    assert "Another process holds" in output and "shown to be gone" not in output
    assert not runpod.billing()


def test_a_guard_does_not_call_lost_what_destroy_has_just_downloaded(local):
    local.up()
    leave_run(local.rental)
    stale = local.lease
    kill_guard(stale)
    local.destroy()
    ending.end(stale, Reason.FINISHED, local.said.append)
    assert stale.runs == {STAMP: True} and not stale.lost
    assert record(local)["status"] == "complete"


def test_traffic_is_metered_and_ends_the_pod_within_its_budget(vast, stack):
    vast.watchdog = False
    stack.up(budgetUsd=0.5)
    rental = stack.rental
    vast.move(vast.ledger[0], gb_down=2)
    task("status")
    before = rental.cost_usd()
    assert rental.attempt.traffic_usd > 0
    vast.move(vast.ledger[0], gb_down=1000)
    task("status")
    wait_for(lambda: not vast.billing())
    assert rental.cost_usd() > 10 * before


def test_looking_writes_no_lease(runpod, stack, monkeypatch, tmp_path):
    stack.up()
    kill_guard(stack.lease)
    path = stack.lease.folder / "lease.json"
    before, pod = path.read_bytes(), stack.state["pod"]
    for home in (os.environ["HOME"], str(tmp_path / "colleague")):
        monkeypatch.setenv("HOME", home)
        assert stack.pods.diff(pod, pod) == "none" and stack.pods.read(pod) == pod
    assert path.read_bytes() == before and not store.root().exists()


def test_a_suspended_command_does_not_stop_the_guards_downloads(runpod, stack, monkeypatch):
    stack.up()
    rental = stack.rental
    kill_guard(stack.lease)
    monkeypatch.setattr(state, "ROUND_S", 0.3)
    monkeypatch.setattr(state, "DOWNLOAD_S", 0.3)
    with rental.in_use():
        leave_run(rental)
        guard_process.Watch(stack.lease, lambda: not rental.is_downloaded(STAMP)).run()
    assert record(stack)["status"] == "complete"


def test_a_command_suspended_in_mid_download_is_resumed(runpod, stack, monkeypatch):
    stack.up()
    rental = stack.rental
    kill_guard(stack.lease)
    leave_run(rental)
    monkeypatch.setattr(reconcile, "SUSPENDED_TRIES", 2)
    script = (
        "import os, pathlib, signal, sys\nfrom gpubench.infra.rental import locks\n"
        "with locks.held(pathlib.Path(sys.argv[1])) as lock: locks.sign(lock); os.kill(os.getpid(), signal.SIGSTOP)"
    )
    with subprocess.Popen([sys.executable, "-c", script, rental.lease.folder / results.LOCK]) as suspended:
        os.waitid(os.P_PID, suspended.pid, os.WSTOPPED)
        stack.destroy()
    assert record(stack)["status"] == "complete"
