"""Vendors' libraries as variants. No card is needed: numpy stands in for a CuPy with memory of its own, as on AMD."""

import ctypes
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import pytest

from gpubench.harness.backends.registry import choose
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Absent, Case, Unit, expect
from gpubench.packs.common import competitors
from gpubench.packs.common.competitors import competitor

X = np.arange(1000, dtype=np.float32)


@pytest.fixture
def device():
    device = choose("opencl").first.device
    device.info = msgspec.structs.replace(device.info, kind="gpu", vendor="amd", name="Radeon", pci_bus=7)
    return device


@pytest.fixture
def cupy(monkeypatch):
    module = SimpleNamespace(__version__="14.2.0", asarray=np.array, asnumpy=np.array, used=[])
    module.empty, module.uint8, module.float32 = np.empty, np.uint8, np.float32
    module.cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            is_hip=True, getDeviceCount=lambda: 2, getDeviceProperties=lambda index: {"pciBusID": 6 + index}
        ),
        Device=lambda index: SimpleNamespace(use=partial(module.used.append, index)),
        Stream=SimpleNamespace(null=SimpleNamespace(use=lambda: None, synchronize=lambda: None)),
        using_allocator=nullcontext,
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setitem(sys.modules, "cupy.cuda.cub", SimpleNamespace(get_build_version=lambda: 300401))
    monkeypatch.setattr(competitors, "_COPY_BYTES", 1500)
    return module


def doubling(device, factor=2):
    x, out = device.upload(X), device.alloc(X.nbytes)

    def build(library):
        return partial(np.multiply, library.view(x, "float32"), factor, out=library.view(out, "float32"))

    return competitor(device, "CUB sum", build, lambda: expect("2x", out.read(X.dtype), 2 * X), partial(out.fill, 255))


def measure(device, variant):
    trial = Trial(Case("double", Unit("GB/s", 1e9), X.nbytes, lambda: [variant]), Bench(device))
    trial.gate()
    (row,) = trial.measure(Pace(0.003, 3))
    return row


def test_on_amd_it_runs_on_copies_on_our_card_under_its_own_name(device, cupy):
    row = measure(device, doubling(device))
    assert (row.status, row.variant, row.role) == ("ok", "rocPRIM sum", "competitor")
    assert row.detail["version"] == "rocPRIM 3.4.1 through CuPy 14.2.0"
    assert [finding.kind for finding in row.findings] == ["timer"]
    assert cupy.used == [1]


def test_a_librarys_wrong_answer_gives_no_figure(device, cupy):
    row = measure(device, doubling(device, factor=3))
    assert (row.status, row.value) == ("failed", None)


@pytest.mark.parametrize(
    ("facts", "reason"),
    [({"pci_bus": 9}, "does not see Radeon"), ({"vendor": "nvidia"}, "built for ROCm"), ({"kind": "cpu"}, "GPU only")],
)
def test_it_never_measures_another_device(device, cupy, facts, reason):
    device.info = msgspec.structs.replace(device.info, **facts)
    assert reason in doubling(device).reason
    assert not cupy.used


def test_a_missing_package_keeps_its_row(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert doubling(device) == Absent("rocPRIM sum", "CuPy is not installed")


def test_a_library_that_cannot_launch_keeps_its_row(device, cupy):
    assert "TypeError" in doubling(device, factor=None).reason


def test_the_trial_launch_gets_the_packs_own_inputs(device, cupy):
    x, seen = device.upload(X), []
    cupy.empty = lambda count, dtype: np.full(count, 255, dtype)

    def build(library):
        view = library.view(x, "float32")
        return lambda: seen.append(view.copy())

    competitor(device, "CUB sum", build, lambda: None, lambda: None)
    assert np.array_equal(seen, [X])


@pytest.mark.parametrize(("runtimes", "shared"), [(["/opt/rocm/lib"], True), (["/opt/rocm/lib", "/torch/lib"], False)])
def test_on_hip_it_shares_our_stream_and_memory_unless_it_has_another_runtime(
    device, cupy, monkeypatch, runtimes, shared
):
    loaded = [SimpleNamespace(path=f"{folder}/libamdhip64.so") for folder in runtimes]
    monkeypatch.setattr(psutil.Process, "memory_maps", lambda _: loaded)
    streams, memory, buffer = [], X.copy(), device.upload(X)
    device.info.backend, device.stream, device.ordinal, buffer.pointer = "hip", 77, 1, memory.ctypes.data
    cupy.cuda.ExternalStream = lambda *handle: SimpleNamespace(use=partial(streams.append, handle), synchronize=int)
    cupy.cuda.UnownedMemory = lambda pointer, size, owner, index: (ctypes.c_uint8 * size).from_address(pointer)
    cupy.cuda.MemoryPointer, cupy.ndarray = lambda memory, offset: memory, np.ndarray

    variant = competitor(device, "CuPy", lambda library: partial(library.view(buffer, "float32").fill, 3), str, str)
    assert streams == ([(77, 1)] if shared else [])
    assert np.array_equal(memory, np.full_like(X, 3) if shared else X)
    assert ("timing" not in variant.detail) == shared
