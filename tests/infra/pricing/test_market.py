import pytest

from gpubench.infra import clock
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.config import settings
from gpubench.infra.config.cards import load_cards
from gpubench.infra.pricing import history, market
from tests.standins.renting import client, spec


@pytest.fixture
def ranking(runpod, vast, tmp_path):
    runpod.real_pods = vast.real_pods = False

    def ranked(stack="rtx5090", avoid=(), **values):
        chosen = settings.load(tmp_path, stack, values)
        passed = market.Passed(chosen, chosen.budget_usd)
        if not (found := list(market.ranked(tmp_path, chosen, passed, avoid))):
            raise passed.error()
        if not avoid:
            assert market.choose(market.options(tmp_path, chosen), chosen).expected_usd == found[0].expected_usd
        return [each.offer for each in found]

    return ranked


@pytest.fixture
def hosts(vast):
    return [host for host in vast.hosts if (host["gpu_name"], host["num_gpus"]) == ("RTX 5090", 1)]


def places(offers):
    return list(dict.fromkeys(f"{each.cloud} {each.tier}" for each in offers))


def test_without_an_order_the_cheapest_run_is_first_and_runpod_community_last(ranking, runpod, hosts):
    runpod.gpus["NVIDIA GeForce RTX 5090"] = (32, 0.01, 0.655)
    hosts[0]["inet_down"] = 200  # the lowest rate, but four minutes to pull
    hosts[1]["inet_down_cost"] = 0.02
    offers = ranking()
    named = [int(each.id) if each.cloud == "vast" else each.tier for each in offers]
    assert named == [hosts[2]["id"], "secure", *(hosts[index]["id"] for index in (3, 4, 0, 1)), "community"]


@pytest.mark.parametrize(
    ("values", "order"),
    [
        ({"cloud": "runpod, vast"}, ["runpod secure", "runpod community", "vast community"]),
        (
            {"cloud": "runpod, vast", "tier": "community, secure"},
            ["runpod community", "runpod secure", "vast community"],
        ),
        ({"tier": "secure, community"}, ["vast secure", "runpod secure", "vast community", "runpod community"]),
    ],
)
def test_an_order_that_the_user_wrote_is_kept(ranking, values, order):
    assert places(ranking(**values)) == order


def test_every_card_is_in_stock_within_its_usual_budget(ranking, runpod, vast):
    runpod.spec = None  # for speed
    for card in load_cards().values():
        for cloud in card.sold_on:
            assert market.quote(None, settings.load(vast._folder, card.name, {"cloud": cloud})).affordable


def test_several_gpus_are_priced_and_billed_as_such(ranking, runpod, vast, tmp_path):
    one, eight = ranking("h100"), ranking("h100:8")
    assert places(eight) == ["vast community", "runpod secure"]
    for standin in runpod, vast:
        single, offer = (next(each for each in found if each.cloud == standin.name) for found in (one, eight))
        assert offer.usd_per_hour == pytest.approx(8 * single.usd_per_hour, rel=0.01)
        need = market.need(tmp_path, settings.load(tmp_path, "h100:8"), offer.tier)
        client(standin).create(offer, spec(standin, need=need))
        assert (standin.ledger[0].gpu_count, standin.ledger[0].usd_per_hour) == (8, pytest.approx(offer.usd_per_hour))


def test_a_region_reaches_both_clouds(ranking, runpod):
    offers = ranking(region="us")
    assert {each.machine.get("location") or each.locations for each in offers} == {"Texas, US", ("US-TX-3",)}
    cloud = client(runpod)
    assert cloud.create(offers[-1], spec(runpod)).machine["location"] == "US-TX-3"


@pytest.mark.parametrize(
    ("stack", "values", "message"),
    [
        ("h100:16", {}, r"No stock of h100:16\. The nearest offer is 8 GPUs at \$17\.6\d/h on vast community"),
        ("h100:3", {"cloud": "vast"}, "nearest offer is 4 GPUs"),
        (
            "h100",
            {"region": "oceania"},
            r"h100 in oceania\. .* 1 GPU at \$2\.2\d/h .*\(Norway, NO\) outside that region",
        ),
        ("h100", {"maxUsdPerHour": 2}, r"at \$2\.00/h or less\. The nearest offer is 1 GPU at \$2\.2\d/h"),
    ],
)
def test_what_no_offer_meets_names_the_nearest(ranking, stack, values, message):
    with pytest.raises(NoStock, match=message):
        ranking(stack, **values)


def test_a_bad_host_is_avoided_for_a_week_and_a_nameless_one_sends_its_tier_back(ranking, monkeypatch):
    first, second, *_ = ranking()
    history.note_fault("vast", first.tier, first.machine, "CUDA does not start")
    history.note_fault("vast", second.tier, second.machine, "it took no login", image="me/broken:1")
    with open(history.folder("vast") / "hosts.jsonl", "ab") as file:
        file.write(b'{"half a li')
    assert ranking()[0].id == second.id
    assert ranking(image="me/broken:1")[0].id not in (first.id, second.id)
    assert places(ranking(avoid=[market.host("runpod", "secure", {})]))[-1] == "runpod secure"
    week_later = clock.now() + history.AVOID_S + 1
    monkeypatch.setattr(clock, "now", lambda: week_later)
    assert ranking()[0].id == first.id


def test_quotes_learn_boot_times_but_not_from_another_server(ranking, monkeypatch):
    before = {each.id: each for each in ranking(cloud="vast")}
    quick, slow, other, *_ = before.values()
    for offer, seconds in [(quick, 20)] * 3 + [(slow, 900)] * 2:
        history.note_boot("vast", offer.tier, offer.machine, None, seconds)
    after = {each.id: each.boot_s for each in ranking(cloud="vast")}
    assert (after[quick.id], after[slow.id]) == pytest.approx((20, 900), rel=0.01)
    assert (list(after)[-1], after[other.id] < other.boot_s) == (slow.id, True)
    monkeypatch.delenv("VAST_URL")
    assert not history.History("vast", None).boots
