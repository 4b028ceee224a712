"""The device suite's own kernels: right at awkward sizes, refused when damaged, and compiled for every card."""

import json
import random
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.backends import device as device_module
from gpubench.harness.backends.registry import choose
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import MIB, Context, Measurement, Mismatch, Settings, Variant
from gpubench.harness.spec.request import Request, find_pack
from gpubench.packs.common import arrays, sums
from gpubench.packs.gemm import pack as gemm
from gpubench.packs.mandelbrot import pack as mandelbrot
from gpubench.packs.roofline import pack as roofline
from gpubench.packs.scan import pack as scan
from gpubench.packs.stream import pack as stream
from tests.packs.compiling import compile_for, every_architecture

SMALL = {"elements": 100_003, "order": 131, "pixels": 203}


@pytest.fixture(scope="module")
def device():
    return choose().first.device


def context_of(device, name, **sizes):
    settings = Settings({key: str(value) for key, value in sizes.items()})
    return Context(device, find_pack(name).folder, "quick", settings)


def cases_of(device, name, **sizes):
    cases = find_pack(name).module().cases(context_of(device, name, **sizes))
    cases = (case for case in cases if case.detail.get("precision") not in ("f16", "bf16"))  # for matrix cores alone
    return {case.name.partition("=")[0].rsplit(" ", "=" in case.name)[0]: case for case in cases}


def gate(device, case):
    return Trial(case, Bench(device), own_only=True).gate()


def pretend(monkeypatch, device, **facts):
    monkeypatch.setattr(device, "info", msgspec.structs.replace(device.info, **facts))


# One element, less than a vector, either side of a tile, and seeded others.
LENGTHS = [1, 3, 8191, 8192, 65537, *random.Random(6).sample(range(2, 300_000), 3)]


@pytest.mark.parametrize(
    ("name", "key", "sizes"),
    [
        *((name, "elements", LENGTHS) for name in ("stream", "reduce", "scan", "roofline")),
        ("scan", "elements", [300 * 8192 + 5]),  # more tiles than the middle pass has threads
        ("gemm", "order", [1, 128, 131, 390]),
        ("mandelbrot", "pixels", [1, 2, 203, 256]),
    ],
)
def test_every_size_gives_the_right_answer(device, name, key, sizes):
    for size in sizes:
        for case in cases_of(device, name, **{key: size}).values():
            row = gate(device, case)
            assert row.status == "ok", f"{case.name}: {row.reason}"


DAMAGE = {
    # Each of the first four lies between the windows that the host reads.
    "one wrong element": ("stream", "triad", "store(out, first", "if (first != 5000) store(out, first", "checksum"),
    "a lost update": ("stream", "saxpy", "store(out, first", "if (first != 3000) store(out, first", "checksum"),
    "one wrong step": (
        "scan",
        "scan i32",
        "store(out, vector, x);",
        "x.at[1] += vector == 3000, store(out, vector, x);",
        "2 of",
    ),
    "a missed tile": ("scan", "scan i32", "carries[i] = sum;", "carries[i] = sum - (i == 3) * sums[0];", "2 of"),
    "a write past the end": ("scan", "scan i32", "count) array[vector", "count + 1) array[vector", "past the end"),
    "a lost element": (
        "reduce",
        "sum f32",
        "odd < count)",
        "odd < count - 1)",
        "sum of",
    ),
    "the wrong array": ("stream", "dot", "load_once(y,", "load_once(x,", "dot product"),
    "a short inner sum": ("gemm", "f32", "done < order;", "done < order - DEPTH;", "sampled"),
    "TF32 for f32": ("gemm", "f32", "a_part.at[i]", "bits_f32(f32_bits(a_part.at[i]) & ~0x1FFFu)", "sampled"),
    "a missing square": ("gemm", "f64", "((GLOBAL Group *)(c +", "if (row != 70) ((GLOBAL Group *)(c +", "131 of"),
    "skipped steps": ("roofline", "f32", "left = steps / UNROLL;", "left = steps / UNROLL / 2;", "steps"),
    "no multiplication": ("roofline", "i32", "x[i] * factor", "x[i]", "steps"),
    "an early exit": ("mandelbrot", "mandelbrot", "!inside", "!(inside & 1)", "pixels differ"),
    "a lost launch": ("launch", "empty kernel", "1u)", "*count != 9999)", "count of launches"),
    "saxpy on one device": ("cross-backend", "saxpy", "x + scalar * y;", "x + y;", "saxpy"),
}


@pytest.mark.parametrize(("name", "case", "old", "new", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_kernel_fails_its_check(device, monkeypatch, name, case, old, new, reason):
    assemble = device_module.assemble
    monkeypatch.setattr(device_module, "assemble", lambda *source: assemble(*source).replace(old, new))
    row = gate(device, cases_of(device, name, **SMALL)[case])
    assert (row.status, row.detail["mismatch"]) == ("failed", True), row.reason
    assert reason in row.reason


@pytest.mark.parametrize("name", ["stream", "reduce", "scan", "gemm", "roofline", "mandelbrot", "launch"])
def test_a_check_passes_after_any_number_of_launches_but_none(device, name):
    for case in cases_of(device, name, **SMALL).values():
        variant = next(each for each in case.variants() if isinstance(each, Variant))
        answers = set()
        for launches in (1, 2, 3):
            variant.reset()
            for _ in range(launches):
                variant.launch()
            answers.add(variant.check())
        assert len(answers) == 1
        variant.reset()
        with pytest.raises(Mismatch):
            variant.check()


def test_the_noise_is_splitmix64():
    # The first two outputs from a seed of 0.
    words = [int(arrays.noise(np.zeros(1), series, 64).view(np.uint64)[0]) for series in (0, 1)]
    assert words == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_the_scan_is_numpys(device):
    job = scan.Scan(device, 100_003)
    job.three_passes().launch()
    x, out = (each.buffer.read(np.int32, job.count) for each in (job.x, job.out))
    assert np.array_equal(out, np.cumsum(x, dtype=np.int32))


def test_the_mandelbrot_reference_finds_the_sets_area():
    inside = mandelbrot.reference(300, np.arange(300)) == mandelbrot.LIMIT
    assert 4 * inside.mean() == pytest.approx(1.59, abs=0.02)  # 50 steps leave a margin round the true 1.507


@pytest.mark.parametrize(
    ("name", "case", "key", "size"),
    [
        ("stream", "triad", "elements", 1 << 21),
        ("scan", "scan i32", "elements", 1 << 22),
        ("gemm", "f64", "order", 1024),
        ("mandelbrot", "mandelbrot", "pixels", 4000),
    ],
)
def test_a_case_shrinks_to_fit_a_small_card_and_says_so(device, monkeypatch, name, case, key, size):
    pretend(monkeypatch, device, kind="gpu", memory_bytes=8192 * MIB)
    assert "note" not in cases_of(device, name)[case].detail
    pretend(monkeypatch, device, memory_bytes=128 * MIB)
    detail = cases_of(device, name)[case].detail
    assert detail[key] == size
    assert f"to {size} to fit" in detail["note"]


def test_a_device_without_f64_skips_only_those_cases(device, monkeypatch):
    pretend(monkeypatch, device, f64=False)
    cases = cases_of(device, "gemm", **SMALL)
    with pytest.raises(GpubenchError, match="no double precision"):
        gate(device, cases["f64"])
    assert gate(device, cases["f32"]).status == "ok"


@pytest.mark.parametrize("pair", ["elements=0", "elements=2^31", "order=big", "pixels=65537"])
def test_a_bad_size_is_refused_without_a_device(pair):
    with pytest.raises(GpubenchError, match=pair.partition("=")[0]):
        Request(suite="device", set=(pair,)).plan().validate()


@pytest.mark.parametrize(
    ("answers", "status", "value"), [("aaa", "ok", 3), ("aab", "failed", None), ("a", "skipped", None)]
)
def test_devices_must_agree_on_saxpy(answers, status, value):
    rows = [
        Measurement(stage="", pack="", case="saxpy", status="ok", answer=answer, detail={"length": 8})
        for answer in answers
    ]
    (row,) = find_pack("cross-backend").module().derive(None, rows)
    assert (row.status, row.value) == (status, value)


@every_architecture
def test_every_kernel_compiles(device, monkeypatch, arch):
    cubins = []
    monkeypatch.setattr(device, "compile", lambda *source: cubins.append(compile_for(arch, *source)))
    arrays.program(device)
    for dtype in ("float32", "float64"):
        stream.program(device, dtype, stream.SHAPES[-1])
    sums.program(device, "float64", True, sums.SHAPES[-1])
    sums.program(device, "float32", False, sums.SHAPES[-1])
    scan.passes_program(device)
    scan.lookback_program(device, scan.SHAPES[0])
    for name in gemm.FORMATS:
        gemm.program(device, name)
    for name in ("f64", "f32"):
        gemm.portable_program(device, name)
    for name in roofline.DTYPES:
        roofline.program(device, name, roofline.SHAPE)
    mandelbrot.program(device)
    device.compile(find_pack("launch").folder / "launch.cu")
    assert len(set(cubins)) == 18


def test_the_quick_suite_fills_its_tables(tmp_path):
    command = [sys.executable, "-m", "harness", "run", "--suite", "device", "--profile", "quick", "--out", tmp_path]
    sizes = [f"--set={key}={value}" for key, value in SMALL.items()]
    done = subprocess.run([*command, *sizes], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    run = json.loads((tmp_path / "run.json").read_text())
    rows = [row for row in run["measurements"] if row["stage"] != "gate"]
    measured = [row for row in rows if row["status"] == "ok"]
    assert len([row for row in measured if row["pack"] != "rng"]) >= 23
    assert {row["pack"] for row in measured} == set(Request(suite="device").plan().packs)
    assert all(row["reason"] for row in rows if row["status"] != "ok")
    assert {"CuPy", "CUB", "cuBLAS", "PyTorch"} <= {row["variant"] for row in rows}
    assert all(row["detail"]["headline"] is False for row in measured if row["pack"] == "gemm" and row["role"] == "own")
    assert all(row["detail"]["intensity"] > 0 for row in measured if row["pack"] == "roofline")


def test_each_column_names_a_case_of_its_stage():
    suite = Request(suite="device").plan().suite
    packs = {stage.name: stage.packs for stage in suite.stages}
    for column in suite.columns:
        names = [column.pack] if column.pack else packs[column.stage]
        assert set(names) <= set(packs[column.stage])
        cases = [case for name in names for case in find_pack(name).module().names(Settings({}))]
        assert column.case in (None, *cases)
