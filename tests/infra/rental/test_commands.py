import io
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from gpubench.errors import GpubenchError
from gpubench.infra import clouds
from gpubench.infra.config import names
from gpubench.infra.remote import uploads
from gpubench.infra.rental import deadlines, guard, store
from gpubench.infra.rental.reconcile import Reconciler
from tests.bench.helpers import fab, make_project, write, write_pack
from tests.infra.support import STAMP, Stack, kill_guard, leave_run, task
from tests.standins.catalogue import Catalogue
from tests.standins.fixtures import serving


def rows(output, first):
    return [line.split() for line in output.splitlines() if line.split()[:1] == [first]]


def ours(stack, in_s):
    return names.pod_name(names.new_tag(stack), time.time() + in_s)


def test_cost_without_a_key_marks_its_prices_as_dated(project):
    output = task("cost")
    assert rows(output, "rtx5090")[0] == [
        "rtx5090",
        "runpod",
        "community",
        "$0.69",
        "list",
        "price,",
        "2026-11-25",
        "$0.11",
        "$0.70",
        "60",
        "min",
    ]
    assert all(rows(output, card) for card in ("rtx3060", "h100", "mi300x", "rx7900xtx"))
    assert not rows(output, "local")


def test_cost_is_live_on_both_clouds_and_tiers_and_follows_the_workload(project, runpod, vast):
    runpod.stock["community"] = False
    output = task("cost", "--stacks", "RTX 4090", "--profile", "full")
    assert [(*row[1:4], row[-1] == "yes") for row in rows(output, "rtx4090")] == [
        ("runpod", "community", "$0.34", False),
        ("runpod", "secure", "$0.74", False),
        ("vast", "community", "$0.33", True),
        ("vast", "secure", "$0.37", False),
    ]
    assert "a run of 15 min" in output
    assert not runpod.ledger + vast.ledger
    vast.accounts.clear()
    assert "refused the key" in task("cost", "--stacks", "rtx4090", code=2)


def test_status_shows_what_bills_and_never_guesses(runpod, stack):
    """As reported in cloud-gpus#31."""
    assert "Nothing is billing, here or on runpod" in task("status")
    stack.up()
    runpod.plant(ours("h100", -600), usd_per_hour=3, age_s=3600)
    runpod.plant("[bold]training")
    kill_guard(stack.lease)
    output = task("status")
    assert rows(output, "rtx5090")[0][1:4] == ["runpod", "ready", f"${runpod.ledger[0].usd_per_hour:.2f}"]
    assert "$3.00" in rows(output, "h100")[0] and "EXPIRED" in rows(output, "h100")[0]
    assert "training" not in output
    assert guard.pid(stack.lease)
    runpod.fail("list", "forbidden", None)
    output = task("status", code=2)
    assert "unconfirmed" in output and "Could not check" in output


def test_reap_asks_first_and_spares_what_is_live_or_not_ours(project, runpod, vast, monkeypatch):
    expired = [cloud.plant(ours("a100", -5)) for cloud in (runpod, vast)]
    live, foreign = vast.plant(ours("h100", 600)), runpod.plant("gpubench-notes")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    assert "1 before the deadline" in task("reap", code=2)
    assert not any(pod.touched for pod in expired)
    task("reap", "--expired")
    assert (runpod.billing(), vast.billing()) == ([foreign], [live])
    runpod.fail("list", "forbidden", None)
    assert "Not checked" in task("reap", "--yes", code=2)
    assert not vast.billing()
    assert not foreign.touched


def test_reap_without_any_key_is_an_error(project):
    assert "Could not check any account" in task("reap", "--expired", "--yes", code=2)


def test_reap_brings_results_home_from_a_pod_of_this_machine(runpod, stack):
    stack.up()
    leave_run(stack.rental)
    task("reap", "--yes")
    assert not runpod.billing() and not stack.lease.billing
    assert (stack.results / STAMP / "run.json").exists()


def test_extend_reaches_the_watchdog_the_guard_and_another_machines_reap(standin, stack, monkeypatch, tmp_path):
    stack.up(maxMinutes=10)
    [pod], before = standin.ledger, stack.rental.attempt.deadline
    assert "now ends at" in task("extend", "--minutes", "5.5")
    assert stack.rental.attempt.deadline == before + 330
    assert int((pod.folder / "deadline").read_text().split()[0]) == int(before + 330)
    monkeypatch.setenv("HOME", str(tmp_path / "colleague"))
    standin.clock = lambda: before + 300
    task("reap", "--expired", "--yes")
    assert standin.billing()


def test_extend_stays_within_the_name_the_budget_and_what_the_pod_took(runpod, vast, stack, project):
    stack.up(cloud="runpod", maxMinutes=10)
    assert "cannot live past" in task("extend", "--minutes", 11, "--budget", 50, code=2)
    other = Stack(project, "rtx4090")
    other.up(cloud="vast", budgetUsd=0.2)
    before = other.rental.attempt.deadline
    assert "Name a stack" in task("extend", code=2)
    assert "--budget is '0,50'" in task("extend", "--stack", "rtx4090", "--budget", "0,50", code=2)
    assert "add --budget 0.29" in task("extend", "--stack", "rtx4090", code=2)
    vast.fail("rename", "forbidden", None)  # the guard may ask first
    task("extend", "--stack", "rtx4090", "--budget", "$0.29", code=2)
    assert other.rental.attempt.deadline == before
    vast.heal()
    task("extend", "--stack", "rtx4090", "--budget", "$0.29")
    assert names.parse(vast.ledger[0].name).limit == int(before + 900)


def deadlines_told(pod):
    return {names.parse(pod.name).limit, int((pod.folder / "deadline").read_text().split()[0])}


def test_a_slow_word_of_one_deadline_does_not_replace_the_next(vast, stack):
    stack.up(maxMinutes=10)
    kill_guard(stack.lease)
    lease, before = stack.lease, stack.rental.attempt
    with ThreadPoolExecutor() as pool:

        def extend_meanwhile():
            del vast.before["rename"]
            wait([pool.submit(deadlines.move, stack.lease, before, before.deadline + 120, before.budget_usd)], 1)

        vast.before["rename"] = extend_meanwhile
        deadlines.extend(lease, before, 60)
    assert deadlines_told(vast.ledger[0]) == {int(before.deadline + 120)}
    deadlines.publish(lease, before, clouds.open_for(lease, "vast"))
    assert deadlines_told(vast.ledger[0]) == {int(before.deadline + 120)}


def test_a_rename_that_fails_yet_succeeds_is_undone(vast, stack):
    stack.up(maxMinutes=10)
    kill_guard(stack.lease)
    lease, before = stack.lease, stack.rental.attempt
    vast.fail("rename", "late-500")
    vast.fail("rename", "forbidden")
    with pytest.raises(GpubenchError):
        deadlines.extend(lease, before, 60)
    assert deadlines_told(vast.ledger[0]) == {int(before.deadline + 60)}
    Reconciler(lease, print).step()
    assert deadlines_told(vast.ledger[0]) == {int(before.deadline)}


def test_logs_and_ssh(local, capfd):
    assert "not up" in task("ssh", "--stack", "local", code=2)
    local.up()
    assert "Nothing has run" in task("logs")
    leave_run(local.rental, then=r"printf '\033[2Jplain\n' >>log.txt")
    assert task("logs").endswith("gate: PASS\nplain\n")
    assert task("logs", "--follow").endswith("plain\n")
    task("ssh", "--command", "echo 'a  b'; exit 7", code=7)
    assert "a  b\n" in capfd.readouterr().out
    local.destroy()
    assert task("logs", "--stack", "local").endswith("plain\n")


def test_an_upload_cannot_replace_a_finished_run_or_leave_the_results(intake, tmp_path):
    results, label = tmp_path / "results", "/gpubench-s"
    (results / "old").mkdir(parents=True)
    (results / "old" / "run.json").write_text('{"status": "complete"}')
    intake.files = {f"{label}/{run}/{name}": b"{}" for run in ("old", "new", "..") for name in ("log.txt", "run.json")}
    intake.files[f"{label}/index.txt"] = b"old\r\n..\n../x\nmissing\nnew\n"
    assert uploads.read_back(intake.url, "s", results) == [("old", True, False, False), ("new", True, True, False)]
    assert (results / "old" / "run.json").read_text() == '{"status": "complete"}'
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 3


def test_the_uploaded_end_of_a_log_does_not_replace_more_of_it(intake, tmp_path):
    write(tmp_path, {"run/log.txt": "start, middle", "run/run.json": '{"status": "running"}'})
    uploaded = {"index.txt": b"run", "run/log.txt": b"end", "run/run.json": b"{}"}
    intake.files = {f"/gpubench-s/{name}": data for name, data in uploaded.items()}
    assert uploads.read_back(intake.url, "s", tmp_path) == [("run", True, True, False)]
    assert (tmp_path / "run" / "log.txt").read_text() == "start, middle"


def test_down_goes_on_past_a_stack_that_fails_and_forget_is_the_way_out(runpod, stack, local, monkeypatch):
    stack.up()
    local.up()
    leave_run(local.rental, then='echo \'{"format": 1, "measurements": []}\' >run.json')
    kill_guard(stack.lease)
    monkeypatch.setenv("RUNPOD_API_KEY", runpod.other_key)
    output = task("down", code=2)
    assert "rtx5090: Error: NOT shown to be gone" in output and "Nothing that" not in output
    assert [lease.stack for lease in store.everything()] == ["rtx5090"]
    assert (local.results.parent / "results.md").exists()
    task("down", "--stack", "rtx5090", "--forget", "--yes")
    assert not store.everything()


def test_down_claims_nothing_about_an_account_that_it_could_not_list(project, runpod):
    runpod.plant(ours("rtx4090", 600))
    runpod.fail("list", "503", None)
    output = task("down", code=2)
    assert "Could not check" in output and "RunPod" in output and "Nothing" not in output


def test_two_checkouts_on_one_account(runpod, stack, tmp_path, monkeypatch, home):
    stack.up()
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    monkeypatch.chdir(make_project(tmp_path / "second"))
    second = Stack(tmp_path / "second", "rtx5090")
    second.up()
    leave_run(second.rental)
    second.destroy()
    assert runpod.billing() == runpod.ledger[:1]
    assert not runpod.ledger[0].touched
    assert "still billing: rtx5090" in second.output
    assert (second.results / STAMP).exists() and not stack.results.exists()


@pytest.mark.parametrize("watchdog", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_selfcheck_tells_which_assumptions_hold(standin, project, intake, monkeypatch, watchdog):
    monkeypatch.setattr("gpubench.infra.rental.selfcheck.WATCHDOG_S", 90 if watchdog else 3)
    standin.watchdog = watchdog
    standin.prepare = lambda container: container.tool("nvcc", "true")
    standin.after["get"] = lambda: standin.move(standin.ledger[-1], gb_down=0.05)
    with (project / "stacks" / "Pulumi.rtx3090.yaml").open("a") as file:
        file.write(f"  gpubench:uploadUrl: {intake.url}\n")
    with serving(Catalogue(), monkeypatch):
        output = task("selfcheck", "--cloud", standin.name, "--yes", code=0 if watchdog else 1)
    checks = 16 + (standin.name == "vast")
    assert (len(rows(output, "ok")), [row[2] for row in rows(output, "FAILED")]) == (
        (checks, []) if watchdog else (checks - 1, ["watchdog"])
    )
    assert len(standin.ledger) == 2
    assert not standin.billing() and not store.everything()


def test_cost_gives_the_whole_price_of_a_run_that_is_longer_than_a_pods_life(project):
    write_pack(project / "mine", top="minutes = 120")
    first = rows(task("cost", "--stacks", "rtx3090", "--pack", "mine"), "rtx3090")[0]
    assert first[-3:] == ["$0.46", "over", "maxMinutes"]


def test_dry_is_refused_rather_than_ignored(project, runpod):
    runpod.plant(ours("h100", 3000))
    assert "--dry" in task("reap", "--dry", "--yes", code=2)
    assert runpod.billing()


def test_fab_works_whatever_the_users_ssh_settings_hold(project, home):
    write(home, {".ssh/config": "Match final all\n ServerAliveInterval 5\n"})
    assert "Nothing is billing" in fab(project, "status")


def test_destroy_names_our_pods_on_the_other_cloud_too(runpod, vast, stack):
    vast.plant(ours("h100", 3000))
    stack.up(cloud="runpod")
    stack.destroy()
    assert "still billing: h100" in stack.output
