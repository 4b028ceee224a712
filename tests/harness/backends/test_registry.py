import sys
from types import SimpleNamespace

import pytest
from msgspec import structs

from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS, Backend, opencl, registry
from gpubench.harness.run.executor import Job
from gpubench.harness.run.stages import StageRunner
from gpubench.harness.spec.manifest import Column, Stage
from gpubench.harness.spec.request import Request, find_pack


@pytest.fixture
def third(monkeypatch):
    """The one line, on a machine whose card all three back ends see."""
    monkeypatch.setitem(BACKENDS, "toy", Backend("tests.harness.backends.toy_backend", "nothing"))
    info, open_it = opencl.find()[0]

    def seen_by(backend, **facts):
        return lambda: [(structs.replace(info, backend=backend, pci_bus=3, **facts), open_it)]

    monkeypatch.setattr(opencl, "find", seen_by("opencl"))
    monkeypatch.setitem(sys.modules, BACKENDS["cuda"].module, SimpleNamespace(find=seen_by("cuda", l2_bytes=4096)))


def test_a_third_back_end_is_one_module_and_one_line(third, toy):
    stage, events = Stage(name="raw", groups=["one"], on="backends"), []
    job = Job(stage, [find_pack(str(toy))], Request(), "quick", toy, 0)
    StageRunner(job, registry.choose(), lambda *event: events.append(event)).run()
    assert {row.backend for kind, row in events if kind == "row" and row.samples} == {"cuda", "opencl", "toy"}

    Request(backend="toy", pack=str(toy)).plan()
    chosen = registry.choose("toy")
    assert [(lane.info.backend, lane.info.l2_bytes) for lane in chosen.lanes] == [("toy", 4096)]
    assert Column(title="rate", stage="raw", backend="toy").backend == "toy"


def test_without_its_line_it_is_unknown(toy):
    with pytest.raises(GpubenchError, match="Valid: cuda, hip, opencl, vulkan"):
        Request(backend="toy", pack=str(toy)).plan()
    with pytest.raises(ValueError, match="Unknown backend 'toy'"):
        Column(title="rate", stage="raw", backend="toy")
