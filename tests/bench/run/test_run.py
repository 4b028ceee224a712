import json
import os
import random
import resource
import shutil
import signal
import subprocess
from functools import partial

import msgspec
import psutil
import pytest

from gpubench.bench.run import budget as fleet_quote
from gpubench.bench.run import pods
from gpubench.bench.run.schedule import Schedule
from gpubench.errors import GpubenchError
from gpubench.infra.clouds.base import Offer
from gpubench.infra.config import names, settings, tools
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import quotes
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.rental import rentals, renting, store
from tests.bench.helpers import (
    commit,
    fab,
    finish,
    held_command,
    kill_processes_of,
    mark_proven,
    rates,
    records,
    start,
    starts,
    write_pack,
)
from tests.infra.support import Stack, pulumi, task
from tests.standins.fixtures import wait_for

RUN = ("run", "--pack", "mine", "--yes", "--stacks")


def test_four_cards_run_at_once_under_one_budget(desk, runpod, vast, tmp_path):
    vast.hosts = [host for host in vast.hosts if host["gpu_name"] == "RTX 3060"]
    write_pack(desk / "mine", run=held_command(tmp_path), top='image = "example/image:1"')
    mark_proven(desk)
    before = {path: path.read_bytes() for path in desk.glob("stacks/*")}
    words = ("fab", "run", "--pack", "mine", "--stacks", "rtx3060, RTX 3090,rtx4090,rtx5090", "--budget", "$0.50")
    running = start(desk, *words, stdin=subprocess.PIPE)
    running.stdin.write("y\n")
    running.stdin.flush()
    wait_for(lambda: starts(tmp_path) == 4 or running.poll() is not None, 240)
    live = [rentals.find(stack).attempt for stack in rentals.live()]
    (tmp_path / "go").touch()
    output = finish(running)

    worst = sum(quotes.cost(each.usd_per_hour, each.usd_once, each.deadline - each.created + 60) for each in live)
    assert len(live) == 4
    assert 0.49 < worst <= 0.5
    assert [rates(run) for run in records(desk)] == [[42]] * 4
    assert (len(runpod.ledger), len(vast.ledger), runpod.billing(), vast.billing()) == (3, 1, [], [])
    assert all("example/image:1" in json.dumps(line.request) for line in runpod.ledger + vast.ledger)
    assert output.count("[y/N]") == 1
    [on_vast] = records(desk, "rtx3060")
    assert on_vast.rental["cost_usd"] > on_vast.rental["usd_besides"] == max(each.usd_once for each in live) > 0
    assert output.splitlines()[-2].startswith("Spent $0.0")
    assert output.splitlines()[-1] == "Nothing is billing."
    assert pulumi_cli.unclean_stacks(desk) == set()
    assert before == {path: path.read_bytes() for path in desk.glob("stacks/*")}


@pytest.mark.parametrize("keep", [pytest.param(False, marks=pytest.mark.slow), True])
def test_one_cards_failed_gate_stops_no_other(desk, runpod, tmp_path, keep):
    write_pack(desk / "mine", run=f"mkdir '{tmp_path}/first' && echo wrong || echo 42 widgets/s")
    output = fab(desk, *RUN, "rtx5090,rtx3090", *["--keep"] * keep, code=1)
    assert [(run.rental["stack"], rates(run)) for run in records(desk)] == [("rtx3090", []), ("rtx5090", [42])]
    assert ["rtx3090" in line.name for line in runpod.billing()] == [True] * keep
    assert ("rtx3090 is kept" in output, "Nothing is billing" in output) == (keep, not keep)
    assert "until it is idle" not in output


def test_a_typo_costs_one_pod_the_cheapest(desk, runpod):
    write_pack(desk / "mine", build="echo typo; exit 1")
    output = fab(desk, *RUN, "rtx5090,rtx3090,rtx4090", code=1)
    assert ["rtx3090" in line.name for line in runpod.ledger] == [True], output
    assert runpod.billing() == []
    assert output.count("Not rented, since the pack fails on rtx3090") == 2


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_ends_every_pod_booting_or_measuring(desk, vast, tmp_path, how):
    write_pack(desk / "mine", run=held_command(tmp_path))
    mark_proven(desk)
    vast.never_boot = 1
    running = start(desk, "fab", *RUN, "rtx3060", "--hosts", "2")
    wait_for(lambda: starts(tmp_path) and len(vast.ledger) == 2)
    for _ in range(3):
        os.killpg(running.pid, how)
    output = finish(running, 130)
    assert vast.billing() == []
    assert "ending every pod" in output
    assert output.splitlines()[-1] == "Nothing is billing."
    assert [run.status for run in records(desk)] == ["interrupted"]
    assert pulumi_cli.unclean_stacks(desk) == set()


def test_a_closed_terminal_ends_the_pod_and_a_second_run_is_refused(desk, runpod, tmp_path):
    write_pack(desk / "mine", run=held_command(tmp_path))
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    running = start(desk, "fab", *RUN, "rtx4090", stdout=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""

    def shows_the_phase():
        nonlocal screen
        try:
            screen += os.read(ours, 1 << 16)
        except BlockingIOError:
            return False
        return b"running" in screen and "━".encode() in screen

    wait_for(shows_the_phase)
    assert "Another `fab run` is using rtx4090" in fab(desk, *RUN, "rtx4090", code=2)
    assert len(runpod.billing()) == 1
    os.close(ours)
    running.send_signal(signal.SIGHUP)
    running.wait()
    assert runpod.billing() == []
    assert pulumi_cli.unclean_stacks(desk) == set()


def test_a_pod_that_cannot_be_shown_gone_is_never_called_ended(desk, rent, runpod):
    write_pack(desk / "mine")
    rent("rtx4090", settleSeconds=1)
    runpod.fail("delete", "lie", None)
    runpod.fail("graphql", "500", None)
    output = fab(desk, *RUN, "rtx4090", code=2)
    assert "up already" in output
    assert [rates(run) for run in records(desk)] == [[42]]
    assert "still billing" in output.splitlines()[-1]
    assert "Nothing" not in output
    assert len(runpod.ledger) == 1


def test_a_run_that_is_queued_on_the_pod_is_finished_before_the_pod_ends(desk, rent, runpod, tmp_path):
    for name in ("mine", "other"):
        (tmp_path / name).mkdir()
        write_pack(desk / name, run=held_command(tmp_path / name))
    rent("rtx4090")
    running = start(desk, "fab", *RUN, "rtx4090")
    wait_for(lambda: starts(tmp_path / "mine"))
    queued = start(desk, "fab", "collect", "--pack", "other")
    next(line for line in queued.stdout if "Started the run" in line)
    (tmp_path / "mine" / "go").touch()
    assert "/h for another command's run" in finish(running).splitlines()[-1]
    (tmp_path / "other" / "go").touch()
    finish(queued)
    wait_for(lambda: not runpod.billing())
    assert [(run.status, rates(run)) for run in records(desk)] == [("complete", [42])] * 2


@pytest.mark.slow
def test_results_that_cannot_be_stored_keep_their_pod_and_both_ways_out_are_named(tmp_path, home, runpod, request):
    request.addfinalizer(lambda: kill_processes_of(home))
    words = "gpubench", "run", "--stacks", "rtx4090", "--yes", "--format", "json", "--", "head -c 9M /dev/urandom >big"
    small_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (4 << 20,) * 2)
    running = start(tmp_path, *words, stderr=subprocess.PIPE, preexec_fn=small_disk)
    document, rest = running.communicate()
    [card] = json.loads(document)["cards"]
    assert (running.returncode, card["billing"], card["runs"], len(runpod.billing())) == (2, True, [], 1)
    assert rest.count("holds the only copy") == rest.count("`gpubench down --stack rtx4090`") == 1
    finish(start(tmp_path, "gpubench", "down"))
    assert [path.stat().st_size for path in tmp_path.glob("results/*/*/files/big")] == [9 << 20]


def test_a_refusal_leaves_a_pod_that_was_up_already(desk, rent, runpod, monkeypatch):
    write_pack(desk / "mine", top="minutes = 35")
    rent("rtx3090", maxMinutes=30)
    monkeypatch.chdir(desk)
    output = task(*RUN, "rtx3090", code=1)
    assert "so it was not started" in output
    assert "it still bills" in output.splitlines()[-1]
    assert runpod.billing() == runpod.ledger != []
    assert not rentals.find("rtx3090").lease.closed


def test_a_boot_that_nobody_waits_for_is_taken_over(desk, runpod, monkeypatch):
    write_pack(desk / "mine")
    lease = store.create(names.new_tag("rtx3090"), "rtx3090", desk)
    renting.configure(lease, desk, settings.load(desk, "rtx3090"))
    renting.rent(lease, print, lambda: False, wait=False)
    with renting._one_at_a_time(lease, lambda: False), pytest.raises(GpubenchError, match="in use by another"):
        assert not pods.already_up(desk, "rtx3090")
        pods.check_unused(desk, "rtx3090")
    monkeypatch.chdir(desk)
    task(*RUN, "rtx3090")
    assert [rates(run) for run in records(desk)] == [[42]]
    assert (len(runpod.ledger), runpod.billing()) == (1, [])


@pytest.mark.slow
def test_a_run_killed_during_the_boot_is_finished_by_typing_it_again(desk, runpod):
    write_pack(desk / "mine")
    with settings.stack_file(desk, "rtx3090").open("a") as file:
        file.write("  gpubench:bootMinutes: 0.3\n")
    runpod.never_boot = 1
    running = start(desk, "fab", *RUN, "rtx3090")
    next(line for line in running.stdout if "Booting" in line)
    running.kill()
    running.communicate()
    assert "up already" in fab(desk, *RUN, "rtx3090")
    assert [rates(run) for run in records(desk)] == [[42]]
    assert (len(runpod.ledger), runpod.billing(), pulumi_cli.unclean_stacks(desk)) == (2, [], set())


def test_what_a_run_chose_for_its_pod_is_no_change_to_the_stack(desk, runpod, monkeypatch):
    monkeypatch.chdir(desk)
    stack = Stack(desk, "rtx3090")
    stack.up(idleMinutes=0, image="example/image:1", budgetUsd=0.1, vulkan=True, diskGb=77)
    stack.state["pod"]["stackSettings"] = json.loads(msgspec.json.encode(settings.load(desk, "rtx3090")))
    assert [stack.up(), stack.up(runMinutes=1), stack.up(runMinutes=1)] == ["none", "update", "none"]
    assert (len(runpod.ledger), stack.rental.idle_s) == (1, None)


@pytest.mark.slow
def test_a_plain_up_leaves_a_kept_pod_until_its_stack_changes(desk, runpod):
    write_pack(desk / "mine", run="echo wrong", top='image = "example/image:1"')
    fab(desk, *RUN, "rtx3090", "--keep", "--budget", "0.1", code=1)
    deadline = rentals.find("rtx3090").attempt.deadline
    for _ in range(2):
        pulumi(desk, "up", "--yes", "--skip-preview", "-s", "rtx3090")
        assert (len(runpod.ledger), rentals.find("rtx3090").attempt.deadline) == (1, deadline)
    pulumi(desk, "config", "set", "idleMinutes", "5", "-s", "rtx3090")
    pulumi(desk, "up", "--yes", "--skip-preview", "-s", "rtx3090")
    assert runpod.billing() == runpod.ledger[1:] != []
    assert rentals.find("rtx3090").lease.settings == settings.load(desk, "rtx3090")


def test_a_colleagues_pod_in_shared_state_is_left_alone(desk, runpod, tmp_path, monkeypatch):
    write_pack(desk / "mine")
    runpod.real_pods = False
    (tmp_path / "shared").mkdir()
    monkeypatch.setenv("PULUMI_BACKEND_URL", (tmp_path / "shared").as_uri())
    theirs = {"HOME": str(tmp_path / "their home"), tools.HAND_OVER_ENV: "1"}
    monkeypatch.setenv("GPUBENCH_SETTINGS", '{"settleSeconds": 1}')
    try:
        pulumi_cli.run(desk, "stack", "init", "rtx4090", env=theirs)
        pulumi_cli.run(desk, "up", "--yes", "--skip-preview", env=theirs)
        pulumi_cli.run(desk, "preview", "--stack", "rtx4090")
        assert "Left alone, since they are a colleague's: rtx4090" in fab(desk, "down")
        runpod.end(runpod.ledger[0])
        pulumi_cli.run(desk, "up", "--yes", "--skip-preview", env=theirs)
        assert "from another machine" in fab(desk, *RUN, "rtx4090", code=2)
        assert runpod.billing() == runpod.ledger[1:] != []
        assert not runpod.ledger[1].touched
    finally:
        kill_processes_of(theirs["HOME"])


@pytest.mark.slow
def test_the_pods_end_at_their_deadline_with_the_desk_and_its_home_gone(desk, runpod, vast, tmp_path, home):
    write_pack(desk / "mine", run=held_command(tmp_path), top="minutes = 0.1\ntimeout = 600")
    mark_proven(desk)
    stacks = ["rtx3060", "rtx3090", "rtx4090", "rtx5090"]
    for stack in stacks:
        with (desk / "stacks" / f"Pulumi.{stack}.yaml").open("a") as file:
            file.write("  gpubench:bootMinutes: 0.8\n  gpubench:maxMinutes: 1\n")
    running = start(desk, "fab", *RUN, ",".join(stacks))
    wait_for(lambda: starts(tmp_path) == 4)
    for process in [psutil.Process(running.pid), *psutil.Process(running.pid).children(recursive=True)]:
        process.kill()
    running.wait()
    kill_processes_of(home)
    shutil.rmtree(home)
    wait_for(lambda: not runpod.billing() and not vast.billing(), 120)
    assert [line.ended_by for line in runpod.ledger + vast.ledger] == ["pod"] * 4
    assert all(line.ended - line.created < 60 + quotes.RESERVE_S for line in runpod.ledger + vast.ledger)


@pytest.mark.parametrize(
    ("now", "code"),
    [
        ("echo 90 widgets/s; echo 90.1 widgets/s", 3),
        pytest.param("echo 99 widgets/s; echo 99.1 widgets/s", 0, marks=pytest.mark.slow),
        pytest.param("echo 97 widgets/s", 4, marks=pytest.mark.slow),
        pytest.param("echo wrong", 5, marks=pytest.mark.slow),
    ],
)
def test_against_a_commit_both_versions_take_turns_on_one_pod(desk, rent, now, code):
    write_pack(desk / "mine", run="echo 100 widgets/s; echo 100.1 widgets/s")
    commit(desk)
    write_pack(desk / "mine", run=now)
    rent()
    words = "fab", *RUN, "local", "--against", "HEAD", "--fail-if-slower", "3%", "--format", "md"
    document, rest = (running := start(desk, *words, stderr=subprocess.PIPE)).communicate()
    assert running.returncode == code, rest
    assert "3 to 20 rounds" in rest
    assert document.startswith("### local\n\n**")
    assert document.endswith("Nothing from this run is billing.\n")
    runs = records(desk)
    assert "".join("B" if run.bundle["dirty"] else "A" for run in runs) == ("AB" if code == 5 else "ABBAAB")
    assert len({run.rental["pod_id"] for run in runs}) == 1
    assert rentals.live() == []


def test_no_stock_has_its_own_exit_status(desk, runpod):
    write_pack(desk / "mine")
    runpod.stock = {"community": False, "secure": False}
    assert "No stock of rtx4090" in fab(desk, *RUN, "rtx4090", code=6)
    assert runpod.ledger == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stacks rtx4090", "add --yes"),
        ("--yes --stacks rtx4090,rtx5090 --budget 0.05", "--budget $0.050 cannot pay"),
        ("--yes --stacks rtx4090 --budget 0,50", "comma"),
        ("--yes --stacks rtx4090,rtx509", "Did you mean 'rtx5090'"),
        ("--yes --stacks rtx4090,rtx3060", "No Vast.ai API key"),
        ("--yes --stacks rtx4090,rtx5090 --hosts 17", "the limit is 32"),
        ("--yes --stacks rtx4090 --fail-if-slower 3%", "--against GITREF"),
        ("--yes --stacks rtx4090 --against HEAD", "git repository"),
        ("--yes --stacks rtx3090 --pack long", "Raise maxMinutes"),
        ("--yes --stacks rtx4090 --pack long --minutes 30", "more than --minutes"),
        ("--yes --stacks rtx4090 --minutes 600", "add --budget"),
        ("--yes --stacks rtx4090 --minutes soon", "--minutes is 'soon'"),
        ("--yes --stacks rtx4090 --pack stream --fetch *.json", "runs none"),
        ("--yes --stacks rtx4090 --device 1", "names no card"),
        ("--yes --stacks rtx4090 --pack stream --backend HIP", "is for AMD cards"),
        ("--yes --stacks rtx4090,mi300x --pack stream --backend cuda", "mi300x is AMD's"),
        ("--yes --stacks rtx4090 --disk 2", "--disk is '2'"),
        ("--yes --stacks rtx4090 --image a;b", "image's name"),
        ("--yes --stacks rtx4090 --format csv", "Unknown format"),
    ],
)
def test_bad_input_rents_nothing(desk, runpod, monkeypatch, flags, message):
    monkeypatch.chdir(desk)
    with settings.stack_file(desk, "rtx3090").open("a") as file:
        file.write("  gpubench:maxMinutes: 50\n")
    write_pack(desk / "mine")
    write_pack(desk / "long", top="minutes = 90")
    pack = [] if "--pack" in flags else ["--pack", "mine"]
    assert message in task("run", *pack, *flags.split(), code=2)
    assert runpod.count("create") == 0


def test_shares_of_a_budget_pay_for_every_run_and_never_add_up_to_more():
    rng = random.Random(5)
    for _ in range(300):
        prices = [(rng.uniform(0.03, 4), rng.choice([0, 0.02])) for _ in range(rng.randint(1, 32))]
        offers = [Offer(cloud="vast", tier="secure", id="", usd_per_hour=rate, usd_once=once) for rate, once in prices]
        quoted = [quotes.quote(offer, Settings(budget_usd=1000)) for offer in offers]
        budget = sum(each.needed_usd for each in quoted) * rng.choice([1.0001, 1.5, 5])
        shares = fleet_quote.shares(quoted, budget)
        again = [quotes.quote(offer, Settings(budget_usd=share)) for offer, share in zip(offers, shares, strict=True)]
        assert all(each.affordable for each in again)
        assert sum(shares) <= budget
        assert [each.seconds for each in again] == pytest.approx([again[0].seconds] * len(again))


def test_a_steady_drift_favours_neither_version():
    order = [side for number in (1, 2, 3, 4) for side in Schedule("B", "A").in_round(number)]
    assert sum(index if side == "A" else -index for index, side in enumerate(order)) == 0
    assert order.count("A") == order.count("B") == 4
