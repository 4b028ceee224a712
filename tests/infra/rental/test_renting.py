"""`up`, against the stand-ins."""

import json
import threading
import time

import pytest

from gpubench.errors import GpubenchError, Interrupted
from gpubench.infra.clouds.base import BadKey, NoCredit, NoKey, NoStock
from gpubench.infra.config import names
from gpubench.infra.pricing import quotes
from gpubench.infra.rental import renting, store
from tests.infra.support import IMPATIENT, STAMP, Stack, leave_run, on_pod
from tests.standins.fixtures import wait_for

SHORT_BOOT = {"bootMinutes": 0.02}


def watchdogs_deadline(pod):
    moved = pod.folder / "deadline"
    return float(moved.read_text().split()[0] if moved.exists() else pod.request["env"]["GPUBENCH_DEADLINE"])


def test_one_pod_from_up_to_a_closed_ledger(standin, stack):
    assert [stack.up(tier="community, secure"), stack.up()] == ["create", "none"]
    [pod], record = standin.ledger, stack.rental.record()
    assert (record["cloud"], record["pod_id"], record["card"]["name"]) == (standin.name, pod.id, "rtx5090")
    assert record["usd_per_hour"] == pytest.approx(pod.usd_per_hour)
    assert watchdogs_deadline(pod) == pytest.approx(record["created"] + 3600, abs=1)
    leave_run(stack.rental)
    stack.destroy()
    assert not standin.billing()
    assert (stack.results / STAMP / "run.json").exists()
    assert "Billing has stopped" in stack.output


@pytest.mark.parametrize(
    ("spoil", "overrides", "error", "message"),
    [
        (lambda cloud, env: env.delenv(f"{cloud.name.upper()}_API_KEY"), {}, NoKey, "_API_KEY"),
        (lambda cloud, env: cloud.accounts.clear(), {}, BadKey, "refused the key"),
        (lambda cloud, env: setattr(cloud, "credit", False), {}, NoCredit, "needs credit"),
        (lambda cloud, env: cloud.stock.update(community=False, secure=False), {}, NoStock, "No stock of rtx5090"),
        (lambda cloud, env: None, {"budgetUsd": 0.02}, quotes.OverBudget, "raise budgetUsd"),
        (lambda cloud, env: None, {"card": "rtx5009"}, GpubenchError, "Did you mean 'rtx5090'"),
    ],
    ids=["no key", "wrong key", "no credit", "no stock", "budget", "card"],
)
def test_a_refusal_names_its_cause_and_rents_nothing(standin, stack, monkeypatch, spoil, overrides, error, message):
    spoil(standin, monkeypatch)
    with pytest.raises(error, match=message):
        stack.up(**overrides)
    stack.destroy()
    assert not standin.ledger
    assert not store.everything()


def test_the_best_offer_that_can_still_be_had_is_taken(runpod, vast, stack):
    vast.before["create"] = lambda: vast.stock.update(community=False, secure=False)
    stack.up()
    assert ([each.request["cloud"] for each in runpod.ledger], vast.ledger) == (["SECURE"], [])


@pytest.mark.parametrize("fault", ["lost", "late-500"])
def test_a_create_that_fails_yet_succeeds_is_adopted(runpod, stack, fault):
    """As reported in dstack#3453."""
    runpod.fail("create", fault)
    runpod.list_lag_s = 1
    stack.up()
    assert [pod.id for pod in runpod.ledger] == [stack.rental.attempt.pod_id]


def test_the_name_is_on_disk_before_the_request(runpod, stack):
    """As reported in dstack#3453."""
    recorded = []
    runpod.before["create"] = lambda: recorded.append(stack.lease.current.name)
    stack.up()
    assert recorded == [runpod.ledger[0].name]


def test_a_create_that_never_arrived_is_repeated_after_the_settling_time(runpod, stack):
    runpod.fail("create", "dropped")
    stack.up(**IMPATIENT)
    first, second = stack.lease.attempts
    assert len(runpod.ledger) == 1
    assert second.created >= first.ended >= first.settled


def test_what_a_failed_create_left_is_destroyed(vast, stack):
    """As reported in dstack#4036."""
    vast.fail("create", "leftover")
    stack.up()
    left, good = vast.ledger
    assert left.ended <= good.created
    assert vast.billing() == [good]


def test_hosts_that_never_boot_are_ended_with_their_log(runpod, stack, monkeypatch):
    """As reported in OneTrainer#981, comfyui-mcp#2016, docling-testing#66."""
    monkeypatch.setattr("gpubench.infra.clouds.runpod.LOG_WAIT_S", 0.5)
    runpod.never_boot = 99
    with pytest.raises(renting.NoUsableHost, match="still waiting for"):
        stack.up(**SHORT_BOOT)
    assert "unsatisfied condition: cuda>=12.8" in stack.output
    assert [pod.request["gpu"]["minCudaVersion"] for pod in runpod.ledger] == ["12.8"] * 3
    assert not runpod.billing()


def test_another_machine_is_tried_within_the_same_budget(vast, stack):
    """As reported in dstack#2809."""
    vast.never_boot = 1
    vast.after["get"] = lambda: vast.ledger[0].ended or vast.stop(vast.ledger[0])
    stack.up(budgetUsd=0.2)
    failed, good = vast.ledger
    assert failed.request["host"]["machine_id"] != good.request["host"]["machine_id"]
    attempt = stack.rental.attempt
    worst = quotes.cost(good.usd_per_hour, attempt.usd_once, attempt.deadline - attempt.created + quotes.RESERVE_S)
    assert worst + stack.lease.attempts[0].cost_usd(0) == pytest.approx(0.2)


def test_a_community_pod_without_a_port_gives_way_to_a_secure_one(runpod, stack, monkeypatch):
    """As reported in runpodctl#31."""
    runpod.direct_ports = False
    runpod.after["create"] = lambda: setattr(runpod.ledger[0], "created", time.time() - 600)
    stack.up(tier="community, secure")
    assert [(pod.request["cloud"], pod.ended is None) for pod in runpod.ledger] == [
        ("COMMUNITY", False),
        ("SECURE", True),
    ]
    assert "public SSH port" in stack.output


def test_the_path_is_set_and_the_share_recorded(vast, stack):
    """As reported in OneTrainer#807, lambda_vm#754."""
    stack.up(wholeMachine=True)
    assert stack.rental.record()["machine"]["gpu_frac"] == 1
    assert "env.sh" in stack.rental.ssh_command("nvcc")[-1]
    assert "-t" not in stack.rental.ssh_command("nvcc")
    assert "export PATH=" in on_pod(stack.rental, "cat env.sh")


def test_cloudflares_page_is_not_a_bad_key(runpod, stack, monkeypatch):
    """As reported in raft#14."""
    monkeypatch.setattr("gpubench.infra.clock.pause_after", lambda *_: 0)
    runpod.fail("*", "html", None)
    with pytest.raises(GpubenchError, match="not the API's") as refused:
        stack.up(cloud="runpod")
    assert not isinstance(refused.value, BadKey | NoStock)


def test_a_start_script_that_fails_is_named_at_once(runpod, stack):
    runpod.prepare = lambda container: len(runpod.ledger) == 1 and container.tool("python3", "exit 1")
    stack.up()
    assert "installing Python failed three times" in stack.output
    assert runpod.billing() == runpod.ledger[1:]


def test_a_rate_above_the_quote_moves_every_deadline_in(standin, stack):
    standin.price_factor = 4
    stack.up()
    [pod], attempt = standin.ledger, stack.rental.attempt
    assert attempt.usd_once + pod.usd_per_hour * (attempt.deadline + 60 - attempt.created) / 3600 == pytest.approx(1)
    assert watchdogs_deadline(pod) == int(attempt.deadline)
    assert f"bills ${pod.usd_per_hour:.2f}/h, above its quote" in stack.output
    assert standin.name == "runpod" or names.parse(pod.name).limit == int(attempt.deadline)


def test_a_rate_that_the_budget_cannot_pay_is_not_kept(runpod, stack, monkeypatch):
    monkeypatch.setattr("gpubench.infra.clouds.runpod.LOG_WAIT_S", 0)
    runpod.real_pods, runpod.price_factor = False, 50
    with pytest.raises(GpubenchError, match="cannot pay for one run"):
        stack.up()
    assert runpod.ledger
    assert not runpod.billing()


def test_changed_limits_reach_the_live_pod_and_a_changed_card_replaces_it(runpod, stack):
    stack.up()
    assert stack.up(maxMinutes=10) == "update"
    assert watchdogs_deadline(runpod.ledger[0]) == pytest.approx(stack.rental.attempt.created + 600, abs=1)
    assert stack.up(card="rtx4090") == "replace"
    first, second = runpod.ledger
    assert first.ended <= second.created
    assert second.request["gpu"]["id"].endswith("4090")


@pytest.mark.parametrize("mishap", ["end", "stop"])
def test_up_replaces_a_pod_that_vanished_or_stopped(runpod, stack, mishap):
    stack.up()
    getattr(runpod, mishap)(runpod.ledger[0])
    assert stack.up() == "replace"
    assert runpod.billing() == runpod.ledger[1:]


def test_up_finds_its_pod_again_when_pulumis_state_was_lost(runpod, stack):
    stack.up()
    stack.state.clear()
    stack.up(maxMinutes=10)
    assert stack.rental.seconds_left() <= 600
    stack.destroy()
    assert len(runpod.ledger) == 1
    assert not runpod.billing()


def test_an_interrupted_up_ends_the_pod_that_it_was_waiting_for(runpod, stack):
    runpod.never_boot = 1
    runpod.after["list"] = stack.stop.set
    with pytest.raises(Interrupted):
        stack.up()
    assert len(runpod.ledger) == 1
    assert not runpod.billing()


def test_replicas_take_different_machines(vast, project):
    for host in vast.hosts:
        host["machine_id"] = host["id"] // 2  # two offers a machine
    replicas = [Stack(project, names.replica("rtx5090", number)) for number in (1, 2)]
    threads = [threading.Thread(target=each.up) for each in replicas]
    for thread in threads:
        thread.start()
    wait_for(lambda: not any(thread.is_alive() for thread in threads))
    assert len({each.rental.record()["machine"]["machine_id"] for each in replicas}) == 2


def test_vasts_rate_limits_are_waited_out(vast, stack):
    vast.paced = True
    vast.fail("create", "429")
    stack.up(settleSeconds=5)  # a listing may be refused until the pod is gone, and its absence then has to settle
    stack.destroy()
    assert len(vast.ledger) == 1
    assert not vast.billing()


def test_the_state_holds_only_plain_values_and_a_format(runpod, stack):
    stack.up()
    assert json.loads(json.dumps(stack.state)) == stack.state
    stack.state["pod"]["format"] = 2
    with pytest.raises(GpubenchError, match="format 2"):
        stack.destroy()
