import pytest

from gpubench.bench.pod.libraries import LIBRARIES
from gpubench.infra.clouds.boot import ROCM

STOCK_CUDA = "nvidia/cuda:12.8.1-devel-ubuntu22.04"


@pytest.mark.parametrize(("name", "image"), [("Dockerfile.cuda", STOCK_CUDA), ("Dockerfile.rocm", ROCM.plain)])
def test_a_baked_image_is_the_stock_one_with_the_pods_libraries(checkout, name, image):
    words = (checkout / "docker" / name).read_text().split()
    assert words[words.index("FROM") + 1] == image
    assert {*LIBRARIES, "pyopencl"} <= set(words)
