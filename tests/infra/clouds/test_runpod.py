import pytest
import requests

from gpubench.infra.clouds.base import NoStock, Unanswered
from gpubench.infra.clouds.runpod import RunPod
from tests.standins.renting import need, rent
from tests.standins.server import Reply


@pytest.fixture
def cloud(runpod):
    runpod.real_pods = False
    return RunPod()


def test_the_price_is_the_tiers_with_the_disk(cloud):
    [offer] = cloud.offers(need(tier="secure", disk_gb=72))
    assert (offer.usd_per_hour, offer.stock) == (pytest.approx(0.99 + 0.01), "high")


def test_a_tier_or_card_that_is_not_offered_has_no_price(cloud):
    assert cloud.offers(need("mi300x")) == cloud.offers(need("rtx3060")) == []


def test_a_whole_machine_is_not_promised(cloud):
    with pytest.raises(NoStock, match="wholeMachine"):
        cloud.offers(need(whole_machine=True))


@pytest.mark.parametrize(
    ("wanted", "floor"),
    [
        (need(), "12.8"),
        (need(image="nvidia/cuda:13.0.1-devel-ubuntu24.04"), "13.0"),
        (need(image="nvidia/cuda:12.10.0-devel"), "12.10"),
        (need(image="pytorch/pytorch:2.4.0-cuda12.4-cudnn9-devel"), "12.8"),
        (need("mi300x", tier="secure"), None),
    ],
)
def test_the_driver_must_be_new_enough_for_the_image(cloud, runpod, wanted, floor):
    body = rent(runpod, need=wanted).request
    assert body["gpu"].get("minCudaVersion") == floor
    assert "mounts" not in body


def test_a_pod_without_a_public_port_says_so_and_is_given_up(cloud, runpod):
    runpod.direct_ports = False
    rental = rent(runpod)
    pod = cloud.get(rental.id)
    assert (pod.addresses, pod.state) == ((), "running")
    assert "no public SSH port" in pod.status
    rental.created -= 121
    assert (cloud.get(rental.id).state, cloud.pods()[0].state) == ("dead", "running")


def test_a_terminated_row_is_gone(cloud, runpod):
    row = runpod._row(runpod.plant("old")) | {"status": "TERMINATED"}
    runpod.on_list = lambda _: Reply(200, {"pods": [row]})
    assert cloud.pods() == []


def test_the_sdk_is_the_second_route_and_is_not_believed(cloud, runpod):
    rental = rent(runpod)
    runpod.fail("delete", "503")
    with pytest.raises(Unanswered):
        cloud.terminate(rental.id)
    assert rental.ended_by == "graphql"


def test_a_delete_that_lies_twice_gets_the_second_route(cloud, runpod):
    rental = rent(runpod)
    runpod.fail("delete", "lie", times=None)
    cloud.terminate(rental.id)
    assert not runpod.count("graphql")
    cloud.terminate(rental.id)
    assert rental.ended_by == "graphql"


def test_a_netrc_does_not_replace_the_key(cloud, home):
    (home / ".netrc").write_text("default login someone password else\n")
    assert cloud.pods() == []


def test_the_standin_holds_requests_to_the_openapi_file(runpod, shared_data):
    body = {"name": "n", "image": "i", "gpu": {"id": "g"}, "terminateAfter": 5}
    assert requests.post(f"{runpod.url}/v2/pods", json=body, timeout=60).status_code == 422
    assert "terminateAfter" in runpod.violations.pop()
    runpod.on_list = lambda _: Reply(200, {"pods": [{"id": "a", "name": "b"}]})
    RunPod().pods()
    assert "required" in runpod.violations[0]
    runpod.violations.clear()
