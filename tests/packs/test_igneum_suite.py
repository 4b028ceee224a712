"""The suite as a user runs it, and the rules behind its row."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.pack import MIB, Context, Measurement, Settings
from gpubench.harness.record import schema
from gpubench.harness.spec.request import PACKS, Request
from gpubench.packs.igneumhash import stages


def harness(checkout, out, *flags):
    command = [sys.executable, "-m", "harness", "run", "--profile=quick", f"--out={out}", *flags]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True), schema.load(out / "run.json")


def test_the_quick_suite_fills_the_row_and_writes_every_file(checkout, tmp_path):
    done, run = harness(checkout, tmp_path, "--backend=opencl")
    assert (done.returncode, run.status) == (0, "complete"), done.stdout
    assert [stage.status for stage in run.stages] == ["ok"] * 8
    cells = {cell.title: cell for cell in run.row}
    large = [f"{size} MiB" for size in stages.SWEEP_MIB]
    assert [title for title, cell in cells.items() if cell.text == "skipped"] == [
        *large,
        "burst over sustained",
        "64 over 1024",
        "nvcc ms",
        "NVRTC ms",
    ]
    assert cells["inline over honest"].value == pytest.approx(cells["inline Mhash/s"].value / cells["Mhash/s"].value)
    assert (tmp_path / "gate.txt").read_text().endswith("OVERALL: PASS\n")
    assert "ready opencl " in (tmp_path / "serve-ready.txt").read_text()
    for name in ("raw", "sweep-1", "sweep-64", "sweep-1024", "inline", "pack2", "nvrtc", "clbuild"):
        assert (tmp_path / f"{name}.txt").read_text()
    timed = {(row.pack, row.case) for row in run.measurements if row.role == "own" and row.unit == "Mhash/s"}
    assert timed <= {(row.pack, row.case) for row in run.measurements if row.stage == "gate" and row.status == "ok"}


FAULTY_PACK = """
import importlib
from gpubench.packs.igneumhash import stages

class Faulty(importlib.import_module("gpubench.packs.igneum-v1.v1").V1):
    def search_source(self):
        store = "report(leads, hashes, limit, index"
        return [each.read_text().replace(store, "hash.w[5] ^= {when}; " + store) for each in super().search_source()]

def cases(context):
    return stages.cases(context, Faulty(1, 1), [], 1 << 21)
"""


@pytest.mark.parametrize(("when", "failing"), [("1", "gate"), ("first > 1 && first < 1 << 30", "raw")])
def test_v1_with_one_wrong_bit_yields_no_number(checkout, tmp_path, when, failing):
    shutil.copy(PACKS / "igneum-v1/pack.toml", tmp_path)
    (tmp_path / "v1.py").write_text(FAULTY_PACK.format(when=when))
    done, run = harness(checkout, tmp_path / "out", f"--pack={tmp_path}")
    assert done.returncode == 1
    assert next(stage.name for stage in run.stages if stage.status == "failed") == failing
    assert "nonce" in run.reason and "expected" in run.reason
    assert not [row for row in run.measurements if row.stage != "gate" and (row.value or row.samples)]
    assert "OVERALL: FAIL" in (tmp_path / "out/gate.txt").read_text()


def on_card(l2_mib, **settings):
    device = SimpleNamespace(info=SimpleNamespace(l2_bytes=int(l2_mib * MIB)))
    return Context(device, PACKS, "standard", Settings(settings), "sweep")


@pytest.mark.parametrize(("l2_mib", "smallest"), [(2.25, 1), (6, 2), (50, 16), (64, 16), (96, 32), (256, 64), (0, 1)])
def test_the_sweep_starts_below_half_of_the_l2(l2_mib, smallest):
    assert stages.sweep_sizes(on_card(l2_mib)) == [1 << bit for bit in range(smallest.bit_length() - 1, 11)]


def test_a_size_that_is_set_replaces_the_sweep():
    assert stages.sweep_sizes(on_card(50, dataset_mib="2048")) == [2048]


def derived(rates):
    rows = [
        Measurement(
            stage="sweep",
            pack="hourly",
            case=f"{size} MiB",
            status="ok" if rate else "skipped",
            value=rate,
            reason=None if rate else "too little memory",
            detail={"dataset_mib": size},
        )
        for size, rate in rates.items()
    ]
    return {row.case: row for row in stages.derive(on_card(50), rows)}


def test_the_true_cliff_is_found_below_64_mib():
    rows = derived({16: 134, 32: 99, 64: 54, 128: 40, 256: 35, 512: 33, 1024: 32})
    assert rows["64 MiB over 1024 MiB"].value == 54 / 32
    assert (rows["cliff"].value, rows["cliff"].detail["between"]) == (134 / 32, "32-64 MiB")


def test_no_cliff_is_claimed_without_the_largest_size():
    rows = derived({16: 134, 64: 54, 1024: None})
    assert [(row.value, row.reason) for row in rows.values()] == [(None, "1024 MiB: too little memory")] * 2


@pytest.mark.parametrize("pair", ["dataset_mib=1000", "dataset_mib=32768", "cache_mib=0", "batch=1", "batch=many"])
def test_a_bad_setting_is_refused_before_any_device_is_needed(pair):
    with pytest.raises(GpubenchError, match=pair):
        Request(set=(pair,)).plan().validate()
