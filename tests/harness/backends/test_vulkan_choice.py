"""Which Vulkan device is taken, on machines made up from what the probe finds. None of this needs a driver."""

import sys
import uuid
from types import SimpleNamespace

import pytest
from msgspec import structs

from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS, apart, registry, vulkan
from gpubench.harness.backends.vulkan_probe import Adapter


def listed(number, name="NVIDIA H100", **facts):
    usual = Adapter(name, True, 0x10DE, "580", uuid.UUID(int=number).bytes, number, *[1024] * 5, True)
    return usual._replace(**facts)


LAVAPIPE = listed(0, "llvmpipe (LLVM 23.1.1, 256 bits)", gpu=False, vendor=0x10005)


def card(number, **facts):
    known = {"backend": "cuda", "units": 132, "l2_bytes": 50, "uuid": f"GPU-{uuid.UUID(int=number)}"}
    return structs.replace(vulkan.describe(listed(number), ""), **known | facts)


@pytest.fixture
def machine(monkeypatch):
    """Returns a list that grows whenever Vulkan's driver is asked."""

    def has(others, *adapters):
        asked = []
        for name in set(BACKENDS) - {"vulkan"}:
            found = [(info, None) for info in others if info.backend == name]
            monkeypatch.setitem(sys.modules, BACKENDS[name].module, SimpleNamespace(find=found.copy))
        monkeypatch.setattr(apart, "call", lambda *call, timeout_s: asked.append(call) or adapters)
        monkeypatch.setattr(vulkan.importlib.metadata, "version", lambda name: "1")
        return asked

    return has


def test_only_a_stage_on_all_devices_seeks_it(machine):
    asked = machine([card(1)], listed(1))
    choice = registry.choose()
    assert ([*choice.on("backends"), *choice.on("first")], asked) == ([choice.first] * 2, [])
    assert "vulkan" not in choice.lacking("backends") | choice.lacking("first")
    assert registry.choose("cuda").lacking("devices")["vulkan"] == "--backend cuda was given"
    assert not asked

    _, second = choice.on("devices")
    assert (second.info.backend, second.info.units, second.info.l2_bytes) == ("vulkan", 132, 50)
    assert (choice.lanes, choice.on("backends")) == ([choice.first, second], [choice.first])
    assert "vulkan" not in choice.lacking("devices")


def test_it_is_the_same_card_among_several_and_never_one_that_cuda_hides(machine):
    # All at one bus number, as in different PCI domains. One is a neighbour's.
    devices = [listed(number, pci_bus=0) for number in (3, 2, 1)]
    machine([card(1, pci_bus=0), card(2, pci_bus=0)], LAVAPIPE, *devices, listed(4, "Intel UHD", vendor=0x8086))
    choice = registry.choose(None, 1)
    assert [lane.info.uuid[-1] for lane in choice.on("devices")] == ["1", "2", "1", "2"]
    assert [(lane.info.backend, lane.info.uuid[-1]) for lane in choice.lanes] == [("cuda", "2"), ("vulkan", "2")]
    assert [registry.choose("vulkan", index).first.info.uuid[-1] for index in (0, 1)] == ["1", "2"]


def test_an_amd_card_is_known_by_its_bus(machine):
    machine([card(7, backend="opencl", vendor="amd", uuid=None)], *(listed(n, vendor=0x1002) for n in (6, 7)))
    assert [lane.info.pci_bus for lane in registry.choose("vulkan").everything] == [7]


@pytest.mark.parametrize("seen", [LAVAPIPE, listed(2)], ids=["lavapipe", "another card"])
def test_nothing_stands_in_for_a_card_that_vulkan_does_not_see(machine, seen):
    machine([card(1)], seen)
    choice = registry.choose()
    assert choice.on("devices") == [choice.first]
    assert "no driver sees NVIDIA H100, only" in choice.lacking("devices")["vulkan"]
    with pytest.raises(GpubenchError, match="no driver sees NVIDIA H100"):
        registry.choose("vulkan")


def test_without_a_card_lavapipe_is_the_cpu_and_still_no_default(machine):
    machine([], LAVAPIPE)
    with pytest.raises(GpubenchError, match="No device to measure"):
        registry.choose()
    info = registry.choose("vulkan", card={"name": "H100", "device_pattern": ".", "l2_mib": 50}).first.info
    assert (info.name, info.kind, info.l2_bytes, info.pci_bus) == ("CPU (llvmpipe)", "cpu", 0, None)


def test_a_driver_that_crashes_costs_one_skipped_row(machine, monkeypatch, tmp_path):
    call = apart.call
    machine([card(1)])
    (tmp_path / "crashing.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(apart, "call", lambda _, *rest, **more: call("crashing", *rest, **more))
    assert registry.choose().lacking("devices")["vulkan"] == "no vulkan device (its driver crashed (Aborted))"


def test_the_real_probe_says_that_there_is_no_driver(monkeypatch, tmp_path):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    with pytest.raises(GpubenchError, match="found no driver"):
        vulkan.find()
