"""Compiling for all stages before the first is timed."""

import io

from gpubench.harness.backends import registry
from gpubench.harness.run import stages, supervisor
from gpubench.harness.run.executor import Job
from gpubench.harness.spec.request import Request


def test_the_stages_then_compile_nothing_more(tmp_path):
    request, choice = Request(suite="device", set=("elements=1000", "pixels=64")), registry.choose("opencl")
    plan, device = request.plan(), choice.first.device
    jobs = [
        Job(stage, [plan.packs[name] for name in stage.packs], request, "quick", tmp_path, 0)
        for stage in plan.suite.stages
        if stage.name in ("memory", "roofline", "kernels")
    ]
    stages.prepare(jobs, choice, lambda *event: None)
    prepared, events = set(device._programs), []
    for job in jobs:
        stages.StageRunner(job, choice, lambda *event: events.append(event)).run()
    assert len([row for kind, row in events if kind == "row" and row.samples]) > 20
    assert set(device._programs) == prepared


def test_only_a_gate_begins_while_later_stages_still_compile(tmp_path, monkeypatch):
    request, waits = Request(suite="igneum"), []
    plan = request.plan()
    gate, timed = (Job(stage, [], request, "quick", tmp_path, 0) for stage in plan.suite.stages[:2])
    monkeypatch.setattr(stages.background, "finish", waits.append)
    stages.prepare([gate, timed], registry.choose("opencl"), lambda *event: None)
    assert not waits
    stages.prepare([timed], registry.choose("opencl"), lambda *event: None)
    assert len(waits) == 1


def test_a_crash_while_preparing_costs_no_row(tmp_path, monkeypatch):
    crashes = []

    class Crashing(supervisor.Executor):
        def prepare(self, *arguments):
            crashes.append(self._process.kill())
            super().prepare(*arguments)

    monkeypatch.setattr(supervisor, "Executor", Crashing)
    request = Request(pack="reduce", backend="opencl", set=("elements=1000",))
    conductor = supervisor.Supervisor(request, request.plan(), tmp_path, 0, io.BytesIO())
    assert (conductor.conduct(), len(crashes)) == (0, 1)
