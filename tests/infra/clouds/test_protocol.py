"""What the lifecycle relies on, from both clouds alike."""

import time

import pytest

from gpubench.infra.clouds import http
from gpubench.infra.clouds.base import BadKey, CloudError, NoCredit, NoStock, RateLimited, Unanswered
from tests.standins.renting import client, need, rent, spec
from tests.standins.server import Reply

SPOILT = ["dropped", "500", "503", "html", "html-200"]


@pytest.fixture
def cloud(standin):
    standin.real_pods = False
    return client(standin)


def create(cloud, standin, **changes):
    wanted = spec(standin, **changes)
    return cloud.create(cloud.offers(wanted.need)[0], wanted)


def test_a_pod_is_billed_as_quoted_until_it_is_terminated(cloud, standin):
    offer = cloud.offers(need())[0]
    made = cloud.create(offer, spec(standin))
    [rental], pod = standin.billing(), cloud.get(made.id)
    assert (pod.name, pod.state, pod.addresses[0].host) == (rental.name, "running", "127.0.0.1")
    assert pod.created == pytest.approx(rental.created, abs=0.001)
    assert pod.usd_per_hour == pytest.approx(rental.usd_per_hour) == pytest.approx(offer.usd_per_hour)
    assert [each.id for each in cloud.pods()] == [pod.id]
    cloud.terminate(pod.id)
    cloud.terminate(pod.id)
    assert (cloud.pods(), cloud.get(pod.id), standin.billing()) == ([], None, [])


def test_a_rate_above_the_quote_shows(cloud, standin):
    standin.price_factor = 1.5
    quoted = cloud.offers(need())[0].usd_per_hour
    assert cloud.get(create(cloud, standin).id).usd_per_hour == pytest.approx(quoted * 1.5, rel=0.01)


@pytest.mark.parametrize("fault", ["lost", "late-500", *SPOILT])
def test_a_create_is_never_repeated_nor_called_a_refusal(cloud, standin, fault):
    standin.fail("create", fault)
    with pytest.raises(Unanswered):
        create(cloud, standin)
    assert standin.count("create") == 1
    assert [pod.name for pod in cloud.pods()] == [rental.name for rental in standin.billing()]


@pytest.mark.parametrize("fault", SPOILT)
@pytest.mark.parametrize("operation", ["list", "get"])
def test_could_not_check_never_reads_as_gone(cloud, standin, operation, fault):
    rental = rent(standin)
    standin.fail(operation, fault)
    with pytest.raises(Unanswered):
        cloud.pods() if operation == "list" else cloud.get(rental.id)


def test_a_listing_has_every_page_and_stopped_pods_but_no_other_account(cloud, standin):
    standin.page_size = 2
    ours = [standin.plant(f"pod {index}") for index in range(5)]
    standin.plant("theirs", standin.other_key)
    standin.stop(ours[4])
    pods = cloud.pods()
    assert [pod.name for pod in pods] == [rental.name for rental in ours]
    assert pods[4].state == "stopped"


def test_a_failed_later_page_fails_the_listing(cloud, standin):
    standin.page_size = 1
    for name in "ab":
        standin.plant(name)
    standin.after["list"] = lambda: standin.fail("list", "503")
    with pytest.raises(Unanswered):
        cloud.pods()


def test_pages_that_go_round_are_an_error(cloud, standin):
    both = {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": "a"}, "instances": [], "next_token": "a"}
    standin.on_list = lambda _: Reply(200, both)
    with pytest.raises(Unanswered, match="pages"):
        cloud.pods()
    assert standin.count("list") == 2


def test_a_rate_limit_says_how_long_to_wait(cloud, standin):
    standin.fail("create", "429")
    with pytest.raises(RateLimited) as caught:
        create(cloud, standin)
    assert (caught.value.retry_after_s, standin.count("create")) == (1, 1)


def test_no_credit_and_no_stock_are_told_apart(cloud, standin):
    offer = cloud.offers(need())[0]
    standin.credit = False
    with pytest.raises(NoCredit):
        cloud.create(offer, spec(standin))
    standin.credit, standin.stock = True, {"community": False, "secure": False}
    with pytest.raises(NoStock):
        cloud.create(offer, spec(standin))
    assert not any(offer.available for offer in cloud.offers(need()))
    assert not standin.ledger


def test_a_wrong_key_is_named_by_every_call(cloud, standin):
    offer, rental = cloud.offers(need())[0], rent(standin)
    del standin.accounts[standin.key]
    calls = [cloud.pods, lambda: cloud.get(rental.id), lambda: cloud.terminate(rental.id)]
    for call in [*calls, lambda: cloud.offers(need()), lambda: cloud.create(offer, spec(standin))]:
        with pytest.raises(BadKey, match="_API_KEY"):
            call()


def test_the_account_outlives_its_key(cloud, standin, monkeypatch):
    variable = f"{standin.name.upper()}_API_KEY"
    standin.accounts["rotated"] = standin.accounts[standin.key]
    monkeypatch.setenv(variable, "rotated")
    rotated = client(standin)
    monkeypatch.setenv(variable, standin.other_key)
    assert cloud.account() == rotated.account() != client(standin).account()
    assert cloud.key_id != rotated.key_id
    standin.fail("*", "forbidden")
    assert cloud.account() is None


def test_the_clouds_clock_is_learnt(cloud, standin):
    standin.clock = lambda: time.time() - 3600
    cloud.pods()
    assert cloud.skew_s == pytest.approx(-3600, abs=60)


def test_a_silent_cloud_times_out(cloud, standin, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT_S", 0.1)
    standin.fail("list", "hang")
    with pytest.raises(Unanswered, match="timed out"):
        cloud.pods()


def test_a_host_that_never_boots_has_no_address_but_a_log(cloud, standin):
    standin.never_boot = 1
    pod = cloud.get(create(cloud, standin).id)
    assert not pod.addresses
    assert "unsatisfied condition: cuda>=12.8" in cloud.logs(pod.id)
    standin.fail("logs", "html")
    assert "no usable answer" in cloud.logs(pod.id)


def test_the_clouds_text_comes_back_printable_and_without_secrets(cloud, standin):
    standin.plant("a\x1b[2J\r\nb\u202e")
    assert cloud.pods()[0].name == "a b"
    standin.on_create = lambda *_: standin.error(422, f"bad {standin.key} \x1b]0;x\x07 upload-secret")
    with pytest.raises(CloudError, match=r"bad \*\*\* \*\*\*"):
        create(cloud, standin, upload_url="https://example.test", upload_key="upload-secret")


@pytest.mark.parametrize("upload_key", ["two\nlines", "k" * 5000])
def test_an_upload_key_that_cannot_travel_is_refused_before_renting(cloud, standin, upload_key):
    with pytest.raises(CloudError, match="GPUBENCH_UPLOAD_KEY"):
        create(cloud, standin, upload_url="https://example.test", upload_key=upload_key)
    assert not standin.count("create")


def test_a_key_never_goes_over_plain_http(standin, monkeypatch):
    for variable in ("RUNPOD_API_BASE_URL", "VAST_URL"):
        monkeypatch.setenv(variable, "http://example.test")
    with pytest.raises(CloudError, match="https"):
        client(standin)
