"""A kernel that no card has proven fails alone."""

import pytest
from msgspec import structs

from gpubench.harness.backends import opencl
from gpubench.harness.backends.registry import Choice, Lane
from gpubench.harness.faults import DeviceError, Mismatch
from gpubench.harness.record.row import verdict
from gpubench.harness.record.schema import Measurement, Run
from gpubench.harness.run import ledger
from gpubench.harness.run.executor import Job
from gpubench.harness.run.stages import StageRunner
from gpubench.harness.spec.manifest import Stage
from gpubench.harness.spec.request import Request, find_pack

PACK = """
import os
from gpubench.harness.faults import DeviceError
from gpubench.harness.pack import Case, Mismatch, Unit, Variant

def cases(context):
    def variants():
        def launch():
            with open(context.folder / "launches", "a") as file:
                file.write("x")
            if context.settings["fault"] == "crash":
                os.abort()
            if context.settings["fault"] == "context":
                context.device.sync = broken

        def broken():
            raise DeviceError("an illegal address")

        def wrong():
            raise Mismatch("one bit")

        def idle():
            pass

        yield Variant("proven", idle, idle, idle)
        yield Variant("new", launch, wrong, idle, experimental=True)
        yield Variant("vendor", idle, idle, idle, role="competitor")

    return [Case(name, Unit("k/s", 1e3), 1, variants, choose=True) for name in ("a", "b")]
"""
MANIFEST = """
name = "trial"
settings = { fault = "" }
stage = [{ name = "gate", kind = "gate" }, { name = "raw" }]
"""


@pytest.mark.parametrize(("fault", "cause"), [("wrong", "one bit"), ("crash", "crashed"), ("context", "illegal")])
def test_its_fault_costs_no_other_row_and_it_is_not_tried_again(harness, tmp_path, fault, cause):
    (folder := tmp_path / "trial").mkdir()
    (folder / "pack.py").write_text(PACK)
    (folder / "pack.toml").write_text(MANIFEST)
    result = harness("--pack", folder, "--set", f"fault={fault}")
    assert result.code == 0
    assert [(row["variant"], row["status"]) for row in result.rows] == 2 * [
        ("proven", "ok"),
        ("new", "skipped"),
        ("vendor", "ok"),
    ]
    (warning,) = result.record["warnings"]
    assert cause in warning and f"Warning: {warning}" in result.said
    assert (folder / "launches").read_text() == "x"


@pytest.mark.parametrize(("mismatch", "kept"), [(True, ["proven", "vendor"]), (False, ["new", "proven", "vendor", ""])])
def test_its_wrong_answer_withdraws_its_own_earlier_figures_and_the_ratios(mismatch, kept):
    def row(variant, role="own", **more):
        return Measurement(stage="raw", pack="p", case="c", variant=variant, backend="cuda", role=role, **more)

    roles = {"new": "own", "proven": "own", "vendor": "competitor", "": "derived"}
    run = Run(format=1, measurements=[row(*each, status="ok", value=1) for each in roles.items()])
    ledger.leave_out(run, row("new", status="failed", reason="why", detail={"mismatch": mismatch}))
    assert [each.variant for each in run.measurements if each.value] == kept


@pytest.mark.parametrize(("method", "fault"), [("alloc", DeviceError), ("time", Mismatch)])
def test_a_back_end_on_request_fails_alone_beside_the_others(toy, method, fault):
    def broken(*arguments):
        raise fault("the cause")

    info, open_it = opencl.find()[0]
    first, extra = (Lane(each, open_it) for each in (info, structs.replace(info, backend="hip")))
    setattr(extra.device, method, broken)
    job = Job(Stage(name="raw", on="devices"), [find_pack(str(toy))], Request(set=("count=64",)), "quick", toy, 0)
    run, entered = Run(format=1, measurements=[]), {"row": ledger.enter, "left out": ledger.leave_out}
    choice = Choice(first, [first, extra], [first, extra], {})
    StageRunner(job, choice, lambda kind, payload: kind in entered and entered[kind](run, payload)).run()
    statuses = {(row.backend, row.status) for row in run.measurements if (row.stage, row.role) == ("raw", "own")}
    assert statuses == {("opencl", "ok"), ("hip", "skipped")}
    assert verdict(run) == "PASS"
    assert {"the cause" in warning for warning in run.warnings} == {True}
