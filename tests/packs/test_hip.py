"""Every built-in kernel compiles for the AMD cards that we rent, in the shapes that its pack would choose there."""

import json
import subprocess
import sys
from fnmatch import fnmatch

import pytest

from tests.standins import driver

pytestmark = pytest.mark.hip

CUDA_ONLY = ("scan/lookback.cu", "gemm/*mma*", "gemm/matrix.h", "igneum-v1/warp-v1.cu")


@pytest.mark.parametrize("arch", ["gfx942:sramecc+:xnack-", "gfx1100"])
def test_every_kernel_compiles_and_takes_its_arguments(arch, tmp_path):
    env = driver.environment("hip", tmp_path, arch=arch)
    done = subprocess.run(
        [sys.executable, "-m", "tests.packs.walk", "hip"], env=env, stdout=subprocess.PIPE, check=True
    )
    unused = json.loads(done.stdout)["unused"]
    assert [name for name in unused if not any(fnmatch(name, each) for each in CUDA_ONLY)] == []
