"""The four layers that stop billing, each with the other three off, and what counts as proof."""

import contextlib
import errno
import os
import shutil
import time

import pytest

from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.config import names
from gpubench.infra.remote import ssh
from gpubench.infra.rental import guard, guard_process, state, store
from gpubench.infra.rental.ending import StillBilling
from gpubench.infra.rental.reconcile import Reconciler
from tests.infra.support import IMPATIENT, STAMP, Stack, alter, bring_deadline, kill_guard, leave_run, task
from tests.standins.fixtures import wait_for


def test_destroy_alone(standin, stack):
    standin.watchdog = False
    foreign = [standin.plant(name) for name in ("training", "gpubench-rtx5090")]
    stack.up()
    kill_guard(stack.lease)
    stack.destroy()
    assert standin.ledger[-1].ended_by == "account"
    assert standin.billing() == foreign
    assert not any(pod.touched for pod in foreign)


def test_the_watchdog_alone(standin, stack):
    """As reported in runpodctl#330, runpodctl#149."""
    stack.up()
    kill_guard(stack.lease)
    standin.clock = lambda: time.time() + 2 * 3600
    standin.restart(standin.ledger[0])  # the deadline is absolute, and by the cloud's clock
    wait_for(lambda: not standin.billing())
    assert standin.ledger[0].ended_by == "pod"


def test_the_guard_alone_even_where_no_container_starts(standin, stack, monkeypatch):
    standin.watchdog, standin.never_boot = False, 1
    monkeypatch.setenv("GPUBENCH_HAND_OVER", "1")  # nobody waits for this boot
    stack.up(maxMinutes=0.03)
    wait_for(lambda: not standin.billing())
    [pod] = standin.ledger
    assert pod.ended >= stack.lease.attempts[0].deadline
    wait_for(lambda: not guard.pid(stack.lease))
    assert stack.lease.attempts[0].ended


def test_reap_alone_with_no_state(standin, stack, home):
    standin.watchdog = False
    stack.up()
    kill_guard(stack.lease)
    shutil.rmtree(home / ".gpubench")
    assert "Still up: rtx5090" in task("down")
    assert "is past its deadline" in task("reap", "--expired", "--yes")
    assert standin.billing()
    standin.clock = lambda: time.time() + 2 * 3600
    assert "EXPIRED" in task("reap", "--expired", "--yes")
    assert not standin.billing()


def test_an_idle_pod_ends_once_the_guard_has_brought_its_run_home(runpod, stack, monkeypatch):
    stack.up(idleMinutes=0.05)
    leave_run(stack.rental)
    kill_guard(stack.lease)
    monkeypatch.setattr(state, "ROUND_S", 0.5)
    monkeypatch.setattr(state, "DOWNLOAD_S", 0.5)
    guard_process.Watch(stack.lease, lambda: True).run()
    assert runpod.ledger[0].ended_by == "pod"
    assert (stack.results / STAMP / "run.json").exists()
    stack.destroy()
    assert "Downloaded" in stack.output
    assert "partial" not in stack.output and "lost" not in stack.output


def test_the_guard_copies_an_unfinished_run_before_the_deadline(runpod, stack):
    stack.up()
    leave_run(stack.rental, finished=False)
    bring_deadline(stack.lease, 29)
    wait_for(lambda: not runpod.billing())
    assert (stack.results / STAMP / "log.txt").exists()
    assert stack.lease.attempts[0].drained


@pytest.mark.parametrize("fault", ["lie", "500", "false", "forbidden"])
def test_a_delete_that_fails_or_lies_is_not_success(vast, stack, fault):
    """As reported in dstack#4030."""
    vast.real_pods = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBENCH_HAND_OVER", "1")
        stack.up(**IMPATIENT)
    vast.fail("delete", fault, None)
    with pytest.raises(StillBilling, match=rf"still billing: {vast.ledger[0].name} on vast \(\$0\.48/h\)"):
        stack.destroy()
    assert set(stack.state) == {"lease", "pod"}
    vast.heal()
    stack.destroy()
    assert not vast.billing()


def test_while_the_cloud_refuses_the_user_is_told_and_the_guard_goes_on(vast, stack):
    vast.watchdog = False
    stack.up()
    vast.fail("delete", "503", None)
    bring_deadline(stack.lease, 0)
    wait_for(lambda: "keeps trying" in " ".join(stack.lease.notes))
    assert "keeps trying" in task("status")
    vast.heal()
    wait_for(lambda: not vast.billing())


def test_could_not_check_is_not_gone(runpod, stack):
    """As reported in libreyolo#505."""
    stack.up(**IMPATIENT)
    runpod.fail("list", "html-200", None)
    with pytest.raises(StillBilling, match="no usable answer when asked to list"):
        stack.destroy()
    assert not runpod.billing()
    assert "pod" in stack.state
    assert "Billing has stopped" not in stack.output


def test_a_stopped_pod_is_billing(vast, stack):
    """As reported in Dreambooth-Ion-Cannon#5."""
    stack.up(**IMPATIENT)
    kill_guard(stack.lease)
    leave_run(stack.rental)
    vast.stop(vast.ledger[0])
    stack.destroy()
    assert not vast.billing()
    assert f"the run {STAMP} is lost" in stack.output


def test_the_last_copy_waits_out_an_outage(runpod, stack, monkeypatch):
    stack.up()
    leave_run(stack.rental)
    kill_guard(stack.lease)
    connect, refusals = ssh.connect, [ssh.Unreachable("No route.")] * 3

    def after_refusals(*arguments):
        if refusals:
            raise refusals.pop()
        return connect(*arguments)

    monkeypatch.setattr(ssh, "connect", after_refusals)
    stack.destroy()
    assert (stack.results / STAMP / "run.json").exists()
    assert not refusals and "Warning" not in stack.output


def test_a_lease_and_its_key_are_on_the_disk_before_they_count(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    lease = store.create(names.new_tag("s"), "s", tmp_path)
    ssh.public_key(lease.folder)
    order = ("lease.json", ".", ssh.CLIENT_KEY, ".", f"{ssh.CLIENT_KEY}.pub", ".")
    assert synced == [(lease.folder / name).stat().st_ino for name in order]


def test_a_pod_that_ended_itself_with_everything_home_raises_no_alarm(runpod, stack):
    stack.up()
    rental = stack.rental
    leave_run(rental)
    rental.download(None, print)
    runpod.end(runpod.ledger[0], "pod")
    stack.destroy()
    assert "Warning" not in stack.output


def test_another_accounts_key_proves_nothing_but_a_rotated_one_does(standin, stack, monkeypatch):
    variable = f"{standin.name.upper()}_API_KEY"
    stack.up()
    kill_guard(stack.lease)
    monkeypatch.setenv(variable, standin.other_key)
    with pytest.raises(StillBilling, match="not the one that rented it"):
        stack.destroy()
    monkeypatch.delenv(variable)
    with pytest.raises(StillBilling, match=variable):
        stack.destroy()
    standin.end(standin.ledger[0])
    standin.accounts["rotated"] = standin.accounts[standin.key]
    monkeypatch.setenv(variable, "rotated\n")
    stack.destroy()
    assert not stack.state


def test_a_late_listing_and_a_lying_delete_together(runpod, stack):
    runpod.list_lag_s = 3
    stack.up(settleSeconds=10)
    runpod.fail("delete", "lie")
    stack.destroy()
    assert not runpod.billing()


def test_destroy_names_other_stacks_that_bill(runpod, stack):
    runpod.page_size = 1
    colleague = runpod.plant(names.pod_name(names.new_tag("h100"), time.time() + 600))
    stack.up()
    stack.destroy()
    assert "still billing: h100" in stack.output
    assert runpod.billing() == [colleague]


@pytest.mark.parametrize("in_state", [("lease", "pod"), ("lease",)])
def test_a_colleague_with_the_state_alone_can_destroy(runpod, stack, project, monkeypatch, tmp_path, in_state):
    stack.up(**IMPATIENT)
    kill_guard(stack.lease)
    monkeypatch.setenv("HOME", str(tmp_path / "colleague"))
    theirs = Stack(project, "rtx5090")
    theirs.state = {name: stack.state[name] for name in in_state}
    assert "pod" not in in_state or theirs.up(**IMPATIENT) == "none"
    theirs.destroy()
    assert len(runpod.ledger) == 1
    assert not runpod.billing()
    assert not store.everything()


def test_a_damaged_lease_neither_blocks_destroy_nor_loses_a_run(runpod, stack):
    stack.up()
    leave_run(stack.rental)
    kill_guard(stack.lease)
    (stack.lease.folder / "lease.json").write_text('{"format": 1, "tag"')
    assert "is damaged" in task("status", code=2)
    assert "rtx5090 may be billing" in task("collect", code=2)
    stack.destroy()
    assert (stack.results / STAMP / "log.txt").read_text() == "gate: PASS\n"
    assert not runpod.billing()


@pytest.mark.parametrize("deleted", [".gpubench", ".gpubench/leases/*/*", f".gpubench/leases/*/{ssh.CLIENT_KEY}"])
def test_the_guard_ends_a_pod_whose_lease_was_deleted(runpod, stack, home, tmp_path, deleted):
    """The guard writes in the folder meanwhile: `rm -r` may leave it standing, and only a rename surely does not."""
    runpod.watchdog = False
    stack.up()
    for path in list(home.glob(deleted)):
        with contextlib.suppress(FileNotFoundError):
            path.rename(tmp_path / f"deleted-{path.name}")
    wait_for(lambda: not runpod.billing())


def test_a_pod_with_a_run_outlasts_the_loss_of_its_key(runpod, stack, tmp_path):
    stack.up()
    kill_guard(stack.lease)
    leave_run(stack.rental, finished=False)
    (stack.lease.folder / ssh.CLIENT_KEY).rename(tmp_path / "key")
    guard_process.Watch(stack.lease, lambda: False).run()
    assert stack.lease.current.ready


def test_a_full_disk_stops_renting_but_not_ending(runpod, stack, project, monkeypatch):
    stack.up()
    kill_guard(stack.lease)
    other = Stack(project, "rtx4090")
    write = store.write_whole

    def full(path, data, **options):
        if b'"attempts":[{' in data:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data, **options)

    monkeypatch.setattr(store, "write_whole", full)
    with pytest.raises(GpubenchError, match="No space left"):
        other.up()
    stack.destroy()
    assert len(runpod.ledger) == 1
    assert not runpod.billing()


@pytest.mark.parametrize("error_s", [3600, -3600])
def test_a_desk_clock_that_is_an_hour_off(runpod, stack, monkeypatch, error_s):
    runpod.clock = lambda: time.time() - error_s
    stack.up(maxMinutes=30)
    [pod] = runpod.ledger
    assert float(pod.request["env"]["GPUBENCH_DEADLINE"]) == pytest.approx(pod.created + 1800, abs=10)
    assert 1700 < stack.rental.seconds_left() <= 1800
    task("reap", "--expired", "--yes")
    assert runpod.billing()
    stack.destroy()
    assert "It cost at most $0.00" in stack.output


@pytest.mark.parametrize(("cloud_moves", "ends"), [(True, True), (False, False)], ids=["slept", "clock set"])
def test_the_guard_tells_a_laptop_that_slept_from_a_clock_that_was_set(runpod, stack, monkeypatch, cloud_moves, ends):
    runpod.watchdog = False
    stack.up()
    leave_run(stack.rental, finished=False)
    kill_guard(stack.lease)
    reconciler, real = Reconciler(stack.lease, print), time.time
    reconciler.attempt(stack.lease.current, state.Action.LIST)
    runpod.clock = lambda: real() + 7200 * cloud_moves
    monkeypatch.setattr(time, "time", lambda: real() + 7200)
    monkeypatch.setattr(clock, "now", time.time)
    monkeypatch.setattr(guard, "ensure", lambda lease: False)
    for _ in range(3):
        reconciler.step()
    assert (not runpod.billing()) == ends
    assert not ends or (stack.results / STAMP / "log.txt").exists()


def test_a_pod_that_restarts_on_a_wiped_disk_is_refused_and_its_loss_named(runpod, stack):
    stack.up()
    rental = stack.rental
    kill_guard(stack.lease)
    leave_run(rental, finished=False)
    rental.download(None, print)
    runpod.restart(runpod.ledger[0])
    wait_for((runpod.ledger[0].folder / "ready").exists)

    def refused():
        with pytest.raises((ssh.WrongHostKey, ssh.Unreachable)) as failure:
            rental.connect()
        return failure.type is ssh.WrongHostKey

    wait_for(refused)
    stack.destroy()
    assert f"the run {STAMP} is partial" in stack.output
    assert not runpod.billing()


def test_uploads_come_home_from_a_pod_that_is_gone(runpod, intake, stack):
    stack.up(uploadUrl=intake.url, **IMPATIENT)
    kill_guard(stack.lease)
    leave_run(stack.rental)
    wait_for(lambda: "/gpubench-rtx5090/index.txt" in intake.files)
    runpod.end(runpod.ledger[0])
    wait_for(lambda: "Nothing is billing" in task("status"))
    assert task("logs", "--stack", "rtx5090").endswith("gate: PASS\n")
    stack.destroy()
    assert (stack.results / STAMP / "run.json").exists()


def test_a_limit_lowered_into_the_past_leaves_time_for_a_last_copy(runpod, stack):
    stack.up()
    leave_run(stack.rental)
    stack.up(maxMinutes=0.001)
    assert int((runpod.ledger[0].folder / "deadline").read_text().split()[0]) > time.time() + 20
    wait_for((stack.results / STAMP / "run.json").exists)


def test_a_tag_whose_pods_are_not_known_here_needs_a_listing_of_its_own(runpod, stack, monkeypatch, tmp_path):
    """The state names a host that failed to boot, and only the renter's lease names the next."""
    runpod.real_pods = False
    monkeypatch.setenv("GPUBENCH_HAND_OVER", "1")
    stack.up(**IMPATIENT)
    kill_guard(stack.lease)
    runpod.plant(names.pod_name(stack.lease.tag, time.time() + 600))
    monkeypatch.setenv("HOME", str(tmp_path / "colleague"))
    stack.pods.delete(stack.state.pop("pod"))
    runpod.fail("list", "503", None)
    with pytest.raises(StillBilling, match="Could not check"):
        stack.destroy()
    runpod.heal()
    stack.destroy()
    assert not runpod.billing()


def test_a_guard_whose_key_was_revoked_gets_the_new_one(runpod, stack, monkeypatch):
    runpod.watchdog = False
    stack.up()
    runpod.accounts["rotated"] = runpod.accounts.pop(runpod.key)
    alter(stack.lease, listed_at=1)  # its next listing is then due
    wait_for(lambda: len(stack.lease.notes))
    monkeypatch.setenv("RUNPOD_API_KEY", "rotated")
    assert "could not end the pod with its key" in task("status")
    bring_deadline(stack.lease, 0)
    wait_for(lambda: not runpod.billing())
