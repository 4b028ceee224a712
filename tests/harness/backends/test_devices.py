"""Cards and drivers that this machine lacks, made up from the description of its OpenCL device."""

import importlib
import io
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from msgspec import structs

from gpubench.harness.backends import opencl, registry
from gpubench.harness.backends.device import MIB
from gpubench.harness.faults import CompileError, DeviceError, OutOfMemory
from gpubench.harness.mining import serve
from gpubench.harness.pack import Context, Settings
from gpubench.harness.run import supervisor
from gpubench.harness.run.executor import Job
from gpubench.harness.run.stages import StageRunner
from gpubench.harness.spec.manifest import Stage
from gpubench.harness.spec.request import Request, find_pack

CARD = {"name": "MI300X", "device_pattern": "MI300X", "l2_mib": 256, "sheet": {"memory_gbps": 5300}}


@pytest.fixture
def lane():
    return registry.choose("opencl").first


@pytest.fixture
def machine(lane, monkeypatch):
    def has(**listed):
        for backend in registry.BACKENDS:
            common = {"backend": backend, "kind": "gpu", "vendor": "nvidia", "l2_bytes": 0}
            found = [(structs.replace(lane.info, **common | each), None) for each in listed.get(backend, ())]
            monkeypatch.setitem(sys.modules, f"gpubench.harness.backends.{backend}", SimpleNamespace(find=found.copy))

    return has


def test_a_second_lane_is_the_same_card_or_none(machine):
    machine(cuda=[{"pci_bus": 1, "uuid": "a"}, {"pci_bus": 2, "uuid": "b"}], opencl=[{"pci_bus": 2}, {"pci_bus": 1}])
    assert [(each.info.pci_bus, each.info.uuid) for each in registry.choose(None, 1).lanes] == [(2, "b")] * 2
    machine(cuda=[{"pci_bus": 0, "uuid": "a"}, {"pci_bus": 0, "uuid": "b"}], opencl=[{"pci_bus": 0}] * 2)
    assert [each.info.uuid for each in registry.choose(None, 1).lanes] == ["b"]
    assert registry.choose("opencl").first.info.uuid is None


@pytest.mark.parametrize(("name", "wanted"), [("AMD Instinct MI300X", (256 * MIB, 5.3e12)), ("Other", (0, None))])
def test_the_rented_cards_data_sheet_fills_what_opencl_does_not_tell(machine, name, wanted):
    machine(opencl=[{"name": name, "vendor": "amd"}])
    info = registry.choose(card=CARD).first.info
    assert (info.l2_bytes, info.peak_bytes_per_s) == wanted


@pytest.mark.parametrize(
    ("arch", "card", "wanted"),
    [("sm_120", "sm_120", "sm_120"), ("8.6", "sm_89", "sm_86"), ("SM_86", "sm_120", "compute_86")],
)
def test_a_card_gets_machine_code_wherever_it_can_run_it(arch, card, wanted):
    pytest.importorskip("cuda.bindings.driver", reason="cuda-bindings is not installed")
    assert importlib.import_module("gpubench.harness.backends.cuda").target(arch, card) == wanted


class NoContext(opencl.OpenclDevice):
    def __init__(self, handle, info):
        raise DeviceError("clCreateContext failed")


class NoCompiler(opencl.OpenclDevice):
    def _compile(self, text, flags):
        raise CompileError("its compiler's library is missing")


class RefusesOurs(opencl.OpenclDevice):
    def _compile(self, text, flags):
        return super()._compile(text.replace("square", "?"), flags)


@pytest.mark.parametrize(("kind", "status"), [(NoContext, "skipped"), (NoCompiler, "skipped"), (RefusesOurs, "failed")])
def test_a_second_driver_that_can_run_nothing_is_skipped_but_one_that_refuses_our_kernel_fails(lane, toy, kind, status):
    second = registry.Lane(structs.replace(lane.info, backend="cuda"), lambda info: kind(lane.device._handle, info))
    stage, events = Stage(name="gate", kind="gate", groups=["one"], on="backends"), []
    job = Job(stage, [find_pack(str(toy))], Request(), "quick", toy, 0)
    StageRunner(job, registry.Choice(lane, [lane, second], [], {}), lambda *event: events.append(event)).run()
    assert [row.status for kind, row in events if kind == "row"] == ["ok", status]


def test_two_cases_of_one_name_keep_a_row_each(lane, toy):
    events = []
    job = Job(Stage(name="raw", groups=["one", "one"]), [find_pack(str(toy))], Request(), "quick", toy, 0)
    StageRunner(job, registry.Choice(lane, [lane], [], {}), lambda *event: events.append(event)).run()
    assert {row.case for kind, row in events if kind == "row" and row.samples} == {"one", "one #2"}


@pytest.mark.parametrize(("board", "name"), [("AMD Radeon Graphics", "gfx942"), ("AMD Instinct MI325X",) * 2])
def test_an_amd_card_that_its_driver_cannot_name_goes_by_its_architecture(board, name):
    handle = MagicMock(extensions="cl_amd_device_attribute_query", board_name_amd=board)
    handle.name = "gfx942"
    assert opencl._describe(handle).name == name


def test_only_finds_a_case_that_a_size_has_renamed(lane, toy):
    request, events = Request(only="Sum f32", set=("elements=1001",)), []
    job = Job(Stage(name="raw"), [find_pack("reduce")], request, "quick", toy, 0)
    StageRunner(job, registry.Choice(lane, [lane], [], {}), lambda *event: events.append(event)).run()
    assert {row.case for kind, row in events if kind == "row"} == {"sum f32 elements=1001"}


def test_a_card_that_is_gone_after_a_crash_is_not_replaced_by_another_device(suite, tmp_path, monkeypatch):
    class Fickle(supervisor.Executor):
        names = iter(["RTX 4090", "CPU"])

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.device["name"] = next(self.names)

    monkeypatch.setattr(supervisor, "Executor", Fickle)
    path = suite('name = "raw"', 'name = "later"\ngroups = ["other"]')
    request = Request(suite=str(path), set=("fault=crash",))
    conductor = supervisor.Supervisor(request, request.plan(), tmp_path, 0, io.BytesIO())
    assert conductor.conduct() == 1
    assert "RTX 4090 on opencl is lost" in conductor.run.reason
    assert {row.case for row in conductor.run.measurements if row.status == "ok"} <= {"first"}
    assert (tmp_path / "later.txt").read_text().startswith("toy all [opencl]: NOT RUN")


def test_a_worker_on_too_small_a_card_is_skipped(lane, monkeypatch):
    if lane.info.kind == "gpu" and lane.info.max_buffer_bytes >= 16384 * MIB:
        pytest.skip("this card holds the largest dataset, and only PoCL can be made smaller")
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "4")  # GiB, for the worker's own process
    pack = find_pack("hourly")
    with pytest.raises(OutOfMemory, match="cannot give 16384 MiB"):
        list(serve.measure(pack, Context(lane.device, pack.folder, settings=Settings(dataset_mib="16384")), None))
