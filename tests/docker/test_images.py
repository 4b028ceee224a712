import pytest

from gpubench.bench.pod.libraries import LIBRARIES
from gpubench.infra.config.cards import CUDA_IMAGE, ROCM_IMAGE


@pytest.mark.parametrize(("name", "image"), [("Dockerfile.cuda", CUDA_IMAGE), ("Dockerfile.rocm", ROCM_IMAGE)])
def test_a_baked_image_is_the_stock_one_with_the_pods_libraries(checkout, name, image):
    words = (checkout / "docker" / name).read_text().split()
    assert words[words.index("FROM") + 1] == image
    assert {*LIBRARIES, "pyopencl"} <= set(words)
