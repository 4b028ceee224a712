"""Which hosts are waited for, which are given up, and what is remembered of them."""

import pytest

from gpubench.infra.clouds.base import NoStock
from gpubench.infra.pricing import history, quotes
from gpubench.infra.rental import patience
from tests.infra.rental.hurry import hurried
from tests.standins.cloud import SLOW_PULL_S


def lives(standin):
    return [(pod.ended or standin.clock()) - pod.created for pod in standin.ledger]


def test_bad_hosts_are_ended_remembered_and_replaced_within_one_budget(vast, stack):
    vast.flaws = ["cuda", "no login", "stuck pull", "slow pull"]
    with hurried(vast):
        stack.up(budgetUsd=0.8)
        record = stack.rental.record()
        _, no_login_s, stuck_s, slow_s = lives(vast)
    assert [pod.flaw for pod in vast.billing()] == ["slow pull"]
    assert no_login_s >= patience.LOGIN_S
    assert no_login_s < patience.STALL_S <= stuck_s and slow_s >= SLOW_PULL_S
    assert "CUDA does not start" in stack.output and "takes no login" in stack.output
    assert len(history.History("vast", None).faults) == 3
    assert list(history.History("vast", "another/image").faults.values()) == [
        "CUDA does not start: cuInit gave CUDA_ERROR_UNKNOWN"
    ]
    assert record["admission"]["found"]["gpus"][0]["name"].endswith(record["admission"]["expected"]["title"])
    # The pulls cost their disk alone. The allowances for traffic keep the estimate on the safe side.
    allowed_usd = sum(each.usd_once for each in stack.lease.attempts)
    assert 0 <= stack.lease.spent_usd() - vast.spent_usd() - allowed_usd < 0.03
    attempt = stack.rental.attempt
    assert vast.ledger[-1].usd(attempt.deadline + quotes.RESERVE_S) + vast.spent_usd(vast.ledger[:-1]) <= 0.8


def test_a_power_cap_is_only_a_finding_and_one_gpu_too_few_is_not(runpod, stack):
    runpod.flaws = ["missing gpu", "power cap"]
    stack.up(gpuCount=2)
    assert [pod.flaw for pod in runpod.billing()] == ["power cap"]
    assert "shows 1 GPU(s), not 2" in stack.output
    assert all("power-capped" in finding for finding in stack.rental.record()["admission"]["findings"])


@pytest.mark.parametrize(
    ("overrides", "limit_s"), [({}, patience.QUIET_S), ({"bootMinutes": 10}, 600), ({"budgetUsd": 0.3}, 660)]
)
def test_a_silent_pull_is_waited_for_until_a_written_limit_or_the_budget(
    runpod, stack, overrides, limit_s, monkeypatch
):
    monkeypatch.setattr("gpubench.infra.clouds.runpod.LOG_WAIT_S", 0.01)
    runpod.flaws, runpod.stock["community"] = ["stuck pull"], False
    runpod.after["create"] = lambda: runpod.stock.update(secure=False)
    with hurried(runpod), pytest.raises(NoStock, match=r"1 host.s. failed and were ended"):
        stack.up(**overrides)
    assert limit_s <= lives(runpod)[0] < limit_s + 150


def test_a_pull_that_shows_only_in_the_log_is_waited_for(runpod, stack):
    runpod.pull_s = patience.QUIET_S + 200
    runpod.on_logs = lambda *asked, logs=runpod.on_logs: (reply := logs(*asked), setattr(reply, "endless", False))[0]
    with hurried(runpod):
        stack.up()
    assert len(runpod.ledger) == 1


@pytest.mark.parametrize(
    ("overrides", "why"), [({"region": "US"}, "EU-RO-1, outside the region"), ({"maxUsdPerHour": 1}, "above maxUsd")]
)
def test_a_pod_that_is_not_what_was_quoted_is_ended(runpod, stack, overrides, why, monkeypatch):
    monkeypatch.setattr("gpubench.infra.clouds.runpod.LOG_WAIT_S", 0.01)
    runpod.real_pods, runpod.keeps_region, runpod.price_factor = False, False, 1.2
    runpod.after["create"] = lambda: runpod.stock.update(secure=False, community=False)
    with pytest.raises(NoStock):
        stack.up(**overrides)
    assert (why in stack.output, len(runpod.ledger), runpod.billing()) == (True, 1, [])
