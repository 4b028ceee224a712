"""What a run asks of its pods, before any is rented."""

import re

import pytest

from gpubench.bench.run import launch
from gpubench.bench.run.feed import Feed
from gpubench.bench.run.options import checked
from gpubench.errors import GpubenchError
from gpubench.harness.spec import runs
from gpubench.harness.spec.request import Request
from gpubench.infra.pricing import market
from tests.bench.helpers import commit, write_pack

LIMIT = {"against": "HEAD", "fail_if_slower": "3%"}


@pytest.mark.parametrize(
    ("flags", "stated", "wanted"),
    [
        ({"suite": "device"}, "", True),
        ({"suite": "device", "only": "saxpy"}, "", True),
        ({"pack": "reduce", "backend": "vulkan"}, "", True),
        ({"suite": "device"}, "vulkan: false", False),
        ({"suite": "device", "only": "triad"}, "", False),
        ({"suite": "device", "backend": "cuda"}, "", False),
        ({"suite": "igneum"}, "", False),
    ],
)
def test_a_pod_is_asked_for_vulkan_only_by_a_run_with_rows_for_it(desk, runpod, monkeypatch, flags, stated, wanted):
    with (desk / "stacks" / "Pulumi.rtx3090.yaml").open("a") as file:
        file.write(f"  gpubench:{stated}\n" if stated else "")
    monkeypatch.chdir(desk)
    with launch.prepared(Request(**flags), checked("rtx3090"), Feed(), print) as fleet:
        assert market.need(desk, fleet.cards[0].settings, "secure").vulkan == wanted


@pytest.mark.parametrize(
    ("top", "stated", "flags", "expected"),
    [
        ("", "", {}, (60, 20, None, 1)),
        ("minutes = 90\ndisk_gb = 80\nimage = 'a/b:1'", "", {}, (102, 80, "a/b:1", 1)),
        ("pip = ['torch']", "", {}, (60, 20, "pytorch", 1)),
        ("pip = ['torch']", "image: a/b", {}, (60, 20, "a/b", 1)),
        ("minutes = 2", "maxMinutes: 60", LIMIT, (60, 20, None, 1)),
        ("disk_gb = 80", "diskGb: 100", {}, (60, 100, None, 1)),
        ("disk_gb = 80\nimage = 'a/b:1'", "", {"disk": "30GB", "image": "c/d"}, (60, 30, "c/d", 1)),
        ("", "maxMinutes: 30", {"minutes": "90"}, (102, 20, None, 1)),
        ("", "", {"minutes": 5, "budget": "0.25"}, (17, 20, None, 0.25)),
        ("minutes = 2", "", LIMIT, (92, 20, None, 1)),
    ],
)
def test_a_flag_comes_before_the_pack_and_the_pack_before_the_stack(
    desk, runpod, monkeypatch, top, stated, flags, expected
):
    write_pack(desk / "mine", top=top)
    with (desk / "stacks" / "Pulumi.rtx3090.yaml").open("a") as file:
        file.write(f"  gpubench:{stated}\n" if stated else "")
    commit(desk)
    monkeypatch.chdir(desk)
    with launch.prepared(Request(pack="mine"), checked("rtx3090", **flags), Feed(), print) as fleet:
        [card] = fleet.cards
    chosen = card.settings
    assert (chosen.max_minutes, chosen.disk_gb, chosen.image, round(chosen.budget_usd, 6)) == expected
    assert card.quote.worst_usd <= chosen.budget_usd


@pytest.mark.parametrize(("top", "seconds"), [("", 5400), ("timeout = 30", 30)])
def test_minutes_give_a_packs_command_the_time_too(desk, monkeypatch, top, seconds):
    write_pack(desk / "mine", top=top)
    monkeypatch.chdir(desk)
    with launch.prepared(Request(pack="mine"), checked("local", minutes=90), Feed(), print) as fleet:
        work = fleet.schedule.ours
    assert runs.timeout_s(work.plan.packs["mine"].manifest, "run") == seconds
    assert "--minutes=90.0" in work.bundle.argv


def test_a_refusal_names_the_least_budget_that_pays_for_all_the_pods(desk, runpod, monkeypatch):
    write_pack(desk / "mine", top="minutes = 10")
    monkeypatch.chdir(desk)

    def quoted(**flags):
        with launch.prepared(Request(pack="mine"), checked("h100:8,rtx4090", **flags), Feed(), print) as fleet:
            return [card.quote.affordable for card in fleet.cards]

    with pytest.raises(GpubenchError, match=r"h100\.x8") as refusal:
        quoted()
    least = re.search(r"add --budget (\d+\.\d\d)", str(refusal.value))[1]
    assert quoted(budget=least) == [True, True]
    with pytest.raises(GpubenchError, match="cannot pay"):
        quoted(budget=f"{float(least) - 0.01:.2f}")
