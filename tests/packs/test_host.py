"""The host suite: it passes a sound machine, and catches each fault that is planted here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpubench.harness.backends.registry import choose
from gpubench.harness.measure import host
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.telemetry import PcieLink
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Case, Context, Measurement, Mismatch, Unit
from gpubench.harness.record import row
from gpubench.harness.record.schema import Finding, Run
from gpubench.harness.spec.manifest import Column
from gpubench.packs.burn import pack as burn
from gpubench.packs.machine import pack as machine
from gpubench.packs.memtest import pack as memtest
from gpubench.packs.transfers import pack as transfers
from tests.packs.compiling import compile_for
from tests.packs.planted import pack as planted


@pytest.fixture(scope="module")
def lane():
    return choose().first


def measure(device, case):
    trial = Trial(case, Bench(device))
    trial.gate()
    (measured,) = trial.measure(Pace(0.003, 3))
    return measured


def test_the_suite_gives_a_verdict(checkout, tmp_path):
    command = [sys.executable, "-m", "harness", "run", "--suite=host", "--profile=quick", f"--out={tmp_path}"]
    subprocess.run(command, cwd=checkout, check=True, capture_output=True)
    record = json.loads((tmp_path / "run.json").read_text())
    cells = {cell["title"]: cell for cell in record["row"]}
    assert cells["verdict"]["text"] in ("healthy", "doubtful")  # a loaded machine has few cores to give
    assert 0 < cells["cores"]["value"] <= 1.1 * host.cores_allowed()
    assert all(cells[title]["value"] > 0 for title in cells if title.endswith(("B/s", "GiB")))
    assert not [each for measured in record["measurements"] for each in measured["findings"] if each["kind"] == "timer"]


def test_one_wrong_word_in_one_launch_leaves_no_figure(lane):
    memory, product = (measure(lane.device, case) for case in planted.cases(Context(lane.device, Path())))
    assert (memory.status, product.status) == ("failed", "failed")
    assert memory.reason.startswith("1 word(s) were read back wrong")
    assert product.reason.startswith("1 checksum(s) in")


def test_a_copy_that_does_not_arrive_leaves_no_figure(lane, monkeypatch):
    between = Case("to GPU 1", Unit("GB/s", 1e9), 1, lambda: transfers.with_peer(lane.device, lane, 1 << 20, False))
    cases = [list(transfers.cases(Context(lane.device, Path())))[1], between]
    assert [measure(lane.device, case).status for case in cases] == ["ok", "ok"]
    for method in ("read_into", "copy_from"):
        monkeypatch.setattr(type(lane.device.alloc(4)), method, lambda *_: None)
    assert [measure(lane.device, case).status for case in cases] == ["failed", "failed"]


def test_a_disk_that_gives_back_other_bytes_is_caught(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    disk = machine.Disk(0)
    with disk.file:
        disk.write()
        disk.check()
        disk.file.seek(5)
        disk.file.write(b"wrong")
        with pytest.raises(Mismatch):
            disk.check()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "50000 100000\n"}, 0.5),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "25000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.25),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_containers_quota_is_read_from_either_kind_of_cgroup(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host.cores_allowed(tmp_path) == (cores or host.cores_allowed(tmp_path / "none"))


def verdict(*rows, **fields):
    run = Run(format=1, measurements=list(rows), **fields)
    return row.cells(run, [Column(title="verdict", stage="gate", detail="verdict")])[4].text


def test_the_verdict_follows_the_counters_the_link_and_the_findings():
    def counted(**new):
        before = {"uncorrected memory errors": 0, "PCIe replays": 7}
        return machine.new_errors(before, {name: count + new.get(name.split()[0], 0) for name, count in before.items()})

    def with_findings(found):
        return Measurement(stage="s", pack="p", case="c", status="ok", value=1, findings=found)

    assert verdict(counted(), with_findings([Finding("noisy", "noisy")])) == "healthy"
    assert verdict(counted(PCIe=2)) == "doubtful"
    assert verdict(counted(uncorrected=1)) == "FAULTY"
    assert verdict(with_findings(transfers.slow_link(PcieLink(4, 16, 4, 16)))) == "healthy"
    assert verdict(with_findings(transfers.slow_link(PcieLink(4, 1, 4, 16)))) == "doubtful"
    assert verdict(counted(), status="interrupted") == verdict(counted(), arguments=["--only=cpu"]) == "unfinished"
    assert machine.new_errors({}, {}).status == "skipped"


def test_the_kernels_compile_for_a_card():
    compile_for("sm_90", memtest.SOURCE, kernels=["write_pattern", "read_pattern"])
    compile_for("sm_90", burn.SOURCE, kernels=["compare"])
