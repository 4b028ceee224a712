"""CUDA's and HIP's shared logic, through the vendors' real bindings, on a stand-in driver."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.standins import driver

pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")

# These calls are known to work on a card.
CUDA_CALLS = Path(__file__).with_name("cuda_calls.txt").read_text().splitlines()
# For finding and choosing a card, and what only one of the two has.
OWN_CALLS = re.compile(r"(cu|hip)(Init|Device(Get|Total|Primary)|Driver|Runtime|Get|CtxSet|SetDevice|Func)")
CUDAS_NAMES = {
    "hipMalloc": "cuMemAlloc",
    "hipFree": "cuMemFree",
    "hipHostMalloc": "cuMemAllocHost",
    "hipHostFree": "cuMemFreeHost",
    "hipDeviceSynchronize": "cuCtxSynchronize",
    "hipDeviceEnablePeerAccess 1": "cuCtxEnablePeerAccess c01",
    "hipModuleLaunchKernel": "cuLaunchKernel",
    "hip": "cu",
    "WithFlags": "",
}


def exercise(backend, folder):
    env = driver.environment(backend, folder, cards=2, log=folder / "log", version=12080)
    command = [sys.executable, "-m", "tests.harness.backends.exercise", backend]
    info = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    return info, re.sub(r" code=\w+", "", (folder / "log").read_text()).splitlines()


def test_cuda_makes_the_calls_that_work_on_a_card(tmp_path):
    info, calls = exercise("cuda", tmp_path)
    assert calls == CUDA_CALLS
    wanted = {"arch": "sm_90", "driver": "CUDA 12.8", "shared_bytes": 227 << 10, "peak_bytes_per_s": 3352.32e9}
    assert wanted.items() <= info.items()


@pytest.mark.hip
def test_hip_makes_the_same_calls(tmp_path):
    info, calls = exercise("hip", tmp_path)
    shared = "\n".join(each for each in calls if not OWN_CALLS.match(each))
    for name, cudas in CUDAS_NAMES.items():
        shared = shared.replace(name, cudas)
    wanted = [each for each in CUDA_CALLS if not OWN_CALLS.match(each)]
    assert shared.splitlines() == wanted[:6] + wanted  # a child process opened both cards first
    assert calls[calls.index(f"hipMalloc {80 << 30}") + 1] == "hipGetLastError"
    wanted = {"name": "Stand-in Instinct", "arch": "gfx942:sramecc+:xnack-", "driver": "HIP 7.0", "pci_bus": 7}
    wanted |= {"units": 304, "memory_bytes": 80 << 30, "shared_bytes": 64 << 10, "max_threads": 1024, "clock_mhz": 2100}
    assert (wanted | {"l2_bytes": 0, "peak_bytes_per_s": None, "stream": 1, "other": 1}).items() <= info.items()
