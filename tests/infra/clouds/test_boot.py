import pytest

from gpubench.infra.clouds import boot
from tests.standins.renting import need, rent


@pytest.mark.parametrize(
    ("image", "floor"),
    [
        (None, "12.8"),
        ("pytorch", "12.8"),
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", "12.8"),
        ("nvidia/cuda:13.0.2-devel-ubuntu24.04", "13.0"),
        ("runpod/pytorch:1.0.2-cu1290-torch280-ubuntu2404", "12.9"),
        ("runpod/pytorch:1.0.2-cu1300-torch290-ubuntu2404", "13.0"),
        ("runpod/base:1.0.2-cuda1300-ubuntu2404", "13.0"),
        ("me/x:cu130", "13.0"),
        ("me/x:CUDA13-py312", "13.0"),
        ("me/x:cuda12.10", "12.10"),
        ("vastai/pytorch:2.9.1-cu128-cuda-12.9-mini-py312", "12.9"),
        ("me/icu140:cuda-22.04", "12.8"),
    ],
)
def test_the_driver_floor_follows_the_images_tag(image, floor):
    assert boot.min_cuda(need(image=image)) == floor


def test_each_cloud_gets_the_image_that_it_keeps(standin):
    standin.real_pods = False
    plain, torch, own = (rent(standin, need=need(image=each)).request["image"] for each in (None, "pytorch", "me/x:1"))
    assert plain.startswith(standin.name)
    assert (torch.startswith(standin.name), "/pytorch:" in torch, own) == (True, True, "me/x:1")


def test_nvidias_vulkan_driver_is_asked_for_only_on_request(standin):
    standin.real_pods = False
    plain, asked = (str(rent(standin, need=need(vulkan=each)).request["env"]) for each in (False, True))
    assert ("NVIDIA_DRIVER_CAPABILITIES" in plain, "compute,utility,graphics" in asked) == (False, True)
