"""HIP beside OpenCL on an AMD card. PoCL plays the card's OpenCL driver, and the stand-in its HIP runtime."""

import os

import pytest
from msgspec import structs

from gpubench.harness.backends import hip, hiprtc, opencl, registry
from gpubench.harness.faults import CompileError
from gpubench.harness.run.executor import Job
from gpubench.harness.run.stages import StageRunner
from gpubench.harness.spec.manifest import Stage
from gpubench.harness.spec.request import Request, find_pack
from tests.standins import driver

pytest.importorskip("rocm.bindings", reason="rocm-bindings-hip is not installed")


@pytest.fixture
def pod(monkeypatch, tmp_path):
    """Only child processes see the stand-in."""
    info, open_it = opencl.find()[0]
    card = structs.replace(info, kind="gpu", vendor="amd", pci_bus=7, l2_bytes=256 << 20, peak_bytes_per_s=5.3e12)
    monkeypatch.setattr(opencl, "find", lambda: [(card, open_it)])
    monkeypatch.setattr(hip, "_cards", hip._cards.__wrapped__)

    def boot(**settings):
        for name, value in driver.environment("hip", tmp_path, **settings).items() - os.environ.items():
            monkeypatch.setenv(name, value)
        return registry.choose()

    return boot


def test_opencl_is_the_default_and_hip_a_further_lane_of_the_same_card(pod):
    choice = pod()
    assert [lane.info.backend for lane in choice.on("backends")] == ["opencl"]
    first, second = (lane.info for lane in choice.on("devices")[:2])
    assert (first.backend, second.backend, second.l2_bytes, second.peak_bytes_per_s) == (
        "opencl",
        "hip",
        256 << 20,
        5.3e12,
    )
    assert [lane.info for lane in choice.lanes] == [first, second]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("hipInit=crash", "HIP crashed (Aborted)"),
        ("hipStreamCreateWithFlags=crash", "HIP crashed (Aborted)"),
        ("hipInit=hang", "HIP hung for 1 s"),
        ("hipInit=100", "hipInit gave hipErrorNoDevice"),
    ],
)
def test_a_broken_runtime_costs_only_its_own_row(pod, toy, monkeypatch, fault, reason):
    monkeypatch.setattr(hip, "FIND_S", 1 if "hang" in fault else 200)
    events, stage = [], Stage(name="raw", groups=["one"], on="devices")
    job = Job(stage, [find_pack(str(toy))], Request(), "quick", toy, 0)
    StageRunner(job, pod(fault=fault), lambda *event: events.append(event)).run()
    rows = {row.backend: row for kind, row in events if kind == "row" and row.role == "own"}
    assert (rows["opencl"].status, rows["hip"].status) == ("ok", "skipped")
    assert reason in rows["hip"].reason


@pytest.mark.hip
def test_a_crash_of_the_compiler_is_a_compile_error(pod):

    pod()
    with pytest.raises(CompileError, match=r"hiprtc \(--offload-arch=gfx950\) failed: crashed"):
        hiprtc.compile_text('extern "C" __global__ void idle() {}', ["--offload-arch=gfx950"])  # newer than it is
