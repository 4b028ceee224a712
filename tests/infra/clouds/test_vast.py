import pytest

from gpubench.infra.clouds.base import BadKey, CloudError, NoCredit, RateLimited, Unanswered
from gpubench.infra.clouds.vast import Vast
from tests.standins.renting import need, rent, spec
from tests.standins.server import Reply


@pytest.fixture
def cloud(vast):
    vast.real_pods = False
    vast.hosts = [host for host in vast.hosts if host["gpu_name"] == "RTX 5090" and host["num_gpus"] == 1]
    return Vast()


def ids(offers):
    return [int(offer.id) for offer in offers]


@pytest.mark.parametrize("filters_work", [True, False])
@pytest.mark.parametrize(
    "flaw",
    [
        {"verification": "deverified"},
        {"cuda_max_good": 12.6},
        {"direct_port_count": 0},
        {"gpu_max_power": 500},
        {"gpu_name": "RTX 5090 D"},
        {"gpu_ram": 24564},
        {"gpu_ram": 65536},
        {"num_gpus": 2},
        {"duration": 600},
        {"inet_down_cost": None},
    ],
    ids=str,
)
def test_an_unfit_host_is_passed_over(cloud, vast, flaw, filters_work):
    vast.filters_work = filters_work
    vast.hosts[0].update(flaw)
    assert ids(cloud.offers(need())) == [host["id"] for host in vast.hosts[1:]]


@pytest.mark.parametrize("filters_work", [True, False])
def test_secure_means_a_data_centre_and_whole_means_no_neighbours(cloud, vast, filters_work):
    vast.filters_work = filters_work
    assert ids(cloud.offers(need(tier="secure"))) == [host["id"] for host in vast.hosts[3:]]
    [whole] = cloud.offers(need(whole_machine=True))
    assert whole.machine["gpu_frac"] == 1


def test_the_cheapest_is_by_the_full_price(cloud, vast):
    vast.hosts[0]["inet_down_cost"] = 0.04
    vast.hosts[1]["storage_cost"] = 7.2
    offers = cloud.offers(need())
    assert ids(offers) == [vast.hosts[index]["id"] for index in (2, 3, 4, 1, 0)]
    assert offers[3].usd_per_hour == pytest.approx(0.504 + 0.2)
    assert offers[4].usd_once == pytest.approx(0.321)


def test_a_create_runs_our_script_itself_now_or_never_and_is_no_bid(cloud, vast):
    body = rent(vast).request
    assert (body["runtype"], body["cancel_unavail"], body["price"]) == ("args", True, None)


def test_a_failed_create_names_what_it_left_and_not_its_key(cloud, vast):
    vast.fail("create", "leftover")
    with pytest.raises(Unanswered) as caught:
        rent(vast)
    [rental] = vast.billing()
    assert caught.value.pod_id == rental.id
    assert rental.key not in str(caught.value)
    assert cloud.get(rental.id).state == "stopped"


@pytest.mark.parametrize("operation", ["list", "get", "delete", "rename", "create"])
def test_success_false_in_a_200_is_a_failure(cloud, vast, operation):
    pod_id, offer = rent(vast).id, cloud.offers(need())[0]
    vast.fail(operation, "false")
    call = {
        "list": cloud.pods,
        "get": lambda: cloud.get(pod_id),
        "delete": lambda: cloud.terminate(pod_id),
        "rename": lambda: cloud.rename(pod_id, "new"),
        "create": lambda: cloud.create(offer, spec(vast)),
    }
    with pytest.raises(Unanswered, match="try again later"):
        call[operation]()


@pytest.mark.parametrize(
    ("body", "error"),
    [({}, CloudError), (b"Not Found", Unanswered), ({"msg": "Session expired. Please log in again."}, BadKey)],
)
def test_a_bare_404_does_not_mean_gone(cloud, vast, body, error):
    vast.on_get = vast.on_delete = lambda *_: Reply(404, body)
    for call in (cloud.get, cloud.terminate):
        with pytest.raises(error):
            call("1")


def test_a_listing_shorter_than_its_count_is_incomplete(cloud, vast):
    vast.on_list = lambda _: Reply(200, {"success": True, "instances": [], "total_instances": 1})
    with pytest.raises(Unanswered, match="counted 1 and listed 0"):
        cloud.pods()


def test_an_instance_without_a_start_date_or_label_is_listed(cloud, vast):
    vast.plant(None).boots = False
    [pod] = cloud.pods()
    assert (pod.name, pod.created, pod.status) == ("", None, "loading: Pulling from nvidia/cuda")


def test_only_an_instance_rented_in_ssh_mode_has_the_proxy(cloud, vast):
    rental = rent(vast)
    assert [address.host for address in cloud.get(rental.id).addresses] == ["127.0.0.1"]
    rental.request["runtype"] = "ssh_direc ssh_proxy"
    assert [address.host for address in cloud.get(rental.id).addresses] == ["127.0.0.1", "localhost"]


@pytest.mark.parametrize("filters_work", [True, False])
def test_a_region_is_checked_on_each_row(cloud, vast, filters_work):
    vast.filters_work = filters_work
    assert {offer.machine["location"] for offer in cloud.offers(need(countries=("US", "CA")))} == {"Texas, US"}


def test_a_new_accounts_spending_limit_is_not_blamed_on_its_key(cloud, vast):
    vast.spend_limited = True
    with pytest.raises(NoCredit, match="email is verified"):
        rent(vast)
    vast.on_create = lambda *_: vast.error(403, "spend_rate_limit")
    with pytest.raises(NoCredit):
        rent(vast)


def test_a_loading_instance_shows_its_progress_and_pays_for_its_disk_alone(cloud, vast):
    now = 1_800_000_000
    vast.clock, vast.pull_s = lambda: now, 100
    pod_id = rent(vast).id
    first = cloud.get(pod_id)
    now += 60
    assert first.pull != cloud.get(pod_id).pull
    assert vast.spent_usd() == pytest.approx((first.usd_per_hour - first.waived_usd_per_hour) / 60)
    now += 60
    assert (cloud.get(pod_id).state, cloud.get(pod_id).waived_usd_per_hour) == ("running", 0)


def test_the_log_is_the_daemons_and_the_containers(cloud, vast):
    vast._host_log = lambda _: ["pulled", "gpubench: installing SSH"]
    assert cloud.logs(rent(vast).id) == "pulled\ngpubench: installing SSH"


@pytest.mark.parametrize(
    "change",
    [{"actual_status": "offline"}, {"actual_status": "created", "status_msg": "Error: OCI runtime create failed: x"}],
)
def test_a_host_that_will_never_be_ready_is_dead(cloud, vast, change):
    row = vast._row(rent(vast)) | change
    vast.on_get = lambda *_: Reply(200, {"instances": row})
    assert cloud.get("1").state == "dead"


def test_the_label_carries_a_new_name(cloud, vast):
    cloud.rename(rent(vast).id, "later")
    assert [pod.name for pod in cloud.pods()] == ["later"]


def test_the_daily_search_quota_is_not_worth_retrying(cloud, vast):
    vast.on_offers = lambda _: Reply(429, {"error": "search_quota_exceeded"})
    with pytest.raises(CloudError, match="midnight") as caught:
        cloud.offers(need())
    assert type(caught.value) is CloudError


def test_the_wait_after_a_429_is_the_endpoints_interval(cloud, vast):
    vast.paced, vast.clock = True, lambda: 1_800_000_000
    rent(vast)
    with pytest.raises(RateLimited) as caught:
        rent(vast)
    assert (caught.value.retry_after_s, len(vast.ledger)) == (4.5, 1)
