"""The Vulkan back end on lavapipe. With slangpy installed, a missing driver is a failure and no skip."""

import importlib.util
import json
import random
import re
import shutil
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from gpubench.harness.backends import registry
from gpubench.harness.backends.vulkan_device import Remote, VulkanDevice
from gpubench.harness.cli import main
from gpubench.harness.faults import CompileError, DeviceError, Failure, OutOfMemory, Skip
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Context, Settings
from gpubench.harness.simple import kernel_case
from gpubench.harness.spec.request import find_pack
from gpubench.packs.common import sums
from gpubench.packs.common.arrays import noise
from gpubench.packs.gemm import pack as gemm
from gpubench.packs.stream import pack as stream

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("slangpy") and find_library("vulkan")),
    reason="needs the extra `vulkan`, and Vulkan's loader (libvulkan1)",
)

EXAMPLE = Path(__file__).parents[3] / "examples" / "kernel"
EVERY_NAME = """
CONSTANT u32 TABLE[3] = {7, 8, 9};
typedef struct { u32 low; f32 scale; u64 high; } Both;

DEVICE void keep(LOCAL u32 row[64], u32 value) { row[thread_id()] = value; }

KERNEL_OF(64, 1) every(GLOBAL u64 *RESTRICT out, GLOBAL u32 *counts, GLOBAL const u32 *const in, Both both) {
    SHARED u32 row[64];
    const u32 x = in[global_id()], n = thread_id();
    keep(row, x);
    sync_block();
    u32 sum = 0;
#pragma unroll 1
    for (u32 i = 0; i < 3; i++) sum += TABLE[i];
#pragma unroll (4 / 2)  // a comment
    for (u32 i = 0; i < 2; i++) sum += row[(n + 1 + i) % 64];
    GLOBAL u64 *mine = out;
    mine += 14 * global_id();
    mine[0] = sum;
    mine[1] = rol32(x, n);
    mine[2] = ror32(x, n);
    mine[3] = mulhi32(x, both.low);
    mine[4] = f32_bits(fabs(fmin(-1.5f, bits_f32(0x40000000u))) * both.scale);
    mine[5] = f64_bits(bits_f64(both.high) * 2);
    mine[6] = 1UL << (n % 63);
    mine[7] = make_u32x4(1, 2, 3, x).w + make_u32x2(x, 5).y;
    mine[8] = block_id();
    mine[9] = block_threads();
    mine[10] = grid_blocks();
    mine[11] = grid_threads();
    mine[12] = f64_bits(0.1 * x) ^ f64_bits(1e-3 / 3.);
    mine[13] = (unsigned long)x * x + (size_t)(long)(unsigned char)x + (unsigned)-1;
    atomic_add32(counts, 1u);
    atomic_max32(counts + 1, x);
}
"""


@pytest.fixture(scope="module")
def device():
    lane = registry.choose("vulkan").first
    yield lane.device
    lane.close()


@contextmanager
def server_has(device, name, value):
    usual = device.remote.ask("__getattribute__", name)
    device.remote.ask("__setattr__", name, value)
    yield
    device.remote.ask("__setattr__", name, usual)


def test_the_drivers_process_does_not_load_pytorch(device):
    libraries = Path(f"/proc/{device.remote._process.pid}/maps").read_text()
    assert "libslang" in libraries
    assert "libtorch" not in libraries


def test_the_prelude_means_what_it_does_on_opencl_also_across_dispatches(device):
    words = np.random.default_rng(1).integers(0, 1 << 32, 5 * 64, np.uint32)
    both = np.array((0xFEDCBA98, 3.0, 0x4008000000000000), "u4, f4, u8")
    answers = []
    for each in (device, registry.choose("opencl").first.device):
        out, counts = each.alloc(words.size * 14 * 8), each.upload(np.zeros(2, np.uint32))
        with server_has(device, "max_blocks", 2):
            each.compile(EVERY_NAME).kernel("every")(5, 64, out, counts, each.upload(words), both)
        assert counts.read(np.uint32).tolist() == [words.size, words.max()]
        answers.append(out.read(np.uint64).reshape(-1, 14).tolist())
    assert answers[0] == answers[1]


def test_a_grid_past_the_devices_limit_runs_each_block_once_and_launches_stay_in_order(device):
    blocks = min(device._adapter.max_blocks, 1 << 20) + 5
    counts = device.upload(np.zeros(blocks, np.uint32))
    kernel = device.compile("KERNEL step(GLOBAL u32 *n) { n[block_id()] = 3 * n[block_id()] + 1; }").kernel("step")
    kernel(blocks, 1, counts)
    timing = device.time(kernel.bind(1, 1, counts), 150)  # several command buffers
    assert counts.read(np.uint32).tolist() == [(3**151 - 1) // 2 % (1 << 32)] + [1] * (blocks - 1)
    assert 0 < timing.device_s <= timing.wall_s


def test_buffers_do_what_numpy_does_at_any_size(device, monkeypatch):
    monkeypatch.setattr("gpubench.harness.backends.vulkan_device.WINDOW_BYTES", 1001)
    rng, model = random.Random(2), np.zeros(9000, np.uint8)
    whole = device.upload(model)
    for _ in range(60):
        start, size = 1024 * rng.randrange(5), rng.choice([1, 15, 16, rng.randrange(1, 4000)])
        part, data = whole.part(start, size), np.frombuffer(rng.randbytes(size), np.uint8)
        if (way := rng.randrange(3)) == 0:
            part.fill(data[0].item())
        elif way == 1:
            part.write(data)
        else:
            part.copy_from(device.upload(data))  # whose last reference is gone before the copy has run
        model[start : start + size] = data if way else data[0]
        offset = rng.randrange(model.size)
        assert whole.read(np.uint8, start=offset).tobytes() == model[offset:].tobytes()


def test_wrong_launches_are_refused_before_the_driver_sees_them(device):
    program = device.compile("KERNEL one(GLOBAL u32 *out, u64 n) { *out = n; }")
    out, kernel = device.alloc(4), program.kernel("one")
    for launch, words in [
        (lambda: program.kernel("other"), "cannot load the kernel 'other'"),
        (lambda: kernel(1, 1, out, np.uint32(1)), r"\[8, 8\] bytes, not \[8, 4\]"),
        (lambda: kernel(1, 1, out), r"not \[8\]"),
        (lambda: kernel(1, 4096, out, np.uint64(1)), "cannot launch 1 blocks of 4096"),
        (lambda: kernel(1, 1, out, np.uint64(1), shared_bytes=4), "dynamic shared memory"),
    ]:
        with pytest.raises(Failure, match=words):
            launch()
    with pytest.raises(OutOfMemory):
        device.alloc(1 << 50)
    with pytest.raises(CompileError, match=r"refused the kernel:\ngenerated:2:\d+: undefined identifier 'nope'\.?$"):
        device.compile("KERNEL two(const GLOBAL u32 *x) {\n nope(x); }").kernel("two")
    with pytest.raises(CompileError, match=r"exp .* only in f32"):
        device.compile("KERNEL three(GLOBAL f64 *x) { *x = exp(*x); }").kernel("three")


def test_a_simple_pack_has_a_cold_cache_and_guard_bands_as_on_a_card(device, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "info", structs.replace(device.info, kind="gpu", units=0, l2_bytes=4096))
    (tmp_path / "twice.cu").write_text(
        "KERNEL twice(GLOBAL f32 *out, GLOBAL f32 *x, u32 n) { u64 i = global_id(); if (i < n) out[i] = 2 * x[i]; }"
    )
    x, rows = np.random.default_rng(1).random(250, np.float32), []
    for count in (250, 251):
        case = kernel_case(Context(device, tmp_path), "twice.cu", "twice", inputs=[x, np.uint32(count)], expected=2 * x)
        trial = Trial(case, Bench(device))
        trial.gate()
        rows += trial.measure(Pace(0.001, 3, exact_samples=True))
    assert rows[0].detail["cold_us"] > 0
    assert "4 bytes past the end of the output" in rows[1].reason


@pytest.mark.parametrize(("length", "rows"), [(3, 1), (100_003, 131)])
def test_the_three_kernels_are_right_at_awkward_sizes(device, length, rows):
    pack = find_pack("cross-backend")
    context = Context(device, pack.folder, "quick", Settings(length=str(length), rows=str(rows)))
    gates = [Trial(case, Bench(device)).gate() for case in pack.module().cases(context)]
    assert [(gate.status, gate.reason) for gate in gates] == [("ok", None)] * 3


def test_scan_is_right_and_gemm_makes_its_f16_inputs(device):
    pack = find_pack("scan")
    [case] = pack.module().cases(Context(device, pack.folder, "quick", Settings(elements="100003")))
    assert Trial(case, Bench(device)).gate().status == "ok"
    product = gemm.Product(device, "f16", 5)
    made = product.a.read(np.float16).reshape(product.pitch, -1)[:5, :5]
    assert made.ravel().tolist() == (noise(np.arange(25), 0, 11) / 1024).tolist()


def test_a_pack_that_is_not_on_vulkan_keeps_a_skipped_row(tmp_path):
    (tmp_path / "two.toml").write_text(f'name = "two"\n[[stage]]\nname = "two"\npacks = ["rng", "{EXAMPLE}"]\n')
    assert main(["run", f"--suite={tmp_path}/two.toml", f"--out={tmp_path}/out", "--backend=vulkan"]) == 0
    rows = json.loads((tmp_path / "out" / "run.json").read_text())["measurements"]
    assert [(row["status"], row["reason"]) for row in rows if row["pack"] == "rng"] == [
        ("skipped", "rng does not run on vulkan")
    ]


def test_saxpy_and_the_sum_move_16_bytes_an_access(device, tmp_path):
    memory, count = device.alloc(16), np.uint64(0)
    dump = {"dump_intermediates": True, "dump_intermediates_prefix": f"{tmp_path}/"}
    with server_has(device, "options", device.remote.ask("__getattribute__", "options") | dump):
        triad = stream.program(device, "float32", stream.SHAPES[1]).kernel("triad")
        triad.bind(1, 256, memory, memory, memory, np.float32(0), count)
        tiles = sums.program(device, "float32", False, sums.SHAPES[1]).kernel("sum_tiles")
        tiles.bind(1, 512, memory, memory, memory, count)
    wide = [re.findall(r"(OpLoad|OpStore) .*Aligned 16", path.read_text()) for path in tmp_path.glob("*.spv-asm")]
    assert sorted(wide) == [["OpLoad", "OpLoad"], ["OpLoad", "OpLoad", "OpStore"]]


def test_a_driver_that_cannot_open_is_a_skip_and_one_that_dies_later_a_fault(device, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in a Python built for an old C library, such as uv's
    broken = VulkanDevice(device._adapter._replace(uuid=bytes(16)), device.info)
    with pytest.raises(Skip, match="does not work"):
        broken.alloc(4)
    dying = VulkanDevice(device._adapter, device.info)
    dying.remote = Remote()
    dying.remote._process.kill()
    with pytest.raises(DeviceError, match=r"crashed \(Killed\)"):
        dying.sync()


def test_a_suite_gives_vulkan_its_rows_as_the_cpus_and_slangs_refusal_a_skipped_one(tmp_path):
    pack = tmp_path / "refused"
    pack.mkdir()
    for name in ("pack.py", "pack.toml", "kernel.cu"):
        (pack / name).write_text((EXAMPLE / name).read_text().replace('"kernel"', '"refused"'))
    (pack / "kernel.cu").write_text("typedef union { u32 a; f32 b; } Either;\n" + (pack / "kernel.cu").read_text())
    packs = json.dumps([str(EXAMPLE), "refused", "cross-backend"])
    (tmp_path / "all.toml").write_text(f'name = "all"\n[[stage]]\nname = "all"\non = "devices"\npacks = {packs}\n')
    assert main(["run", "--suite", str(tmp_path / "all.toml"), "--out", str(tmp_path / "out"), "--profile=quick"]) == 0

    run = json.loads((tmp_path / "out" / "run.json").read_text())
    assert run["device"]["backend"] != "vulkan"
    rows = [row for row in run["measurements"] if (row["stage"], row["backend"]) == ("all", "vulkan")]
    assert [(row["pack"], row["case"], row["status"]) for row in rows] == [
        *[("kernel", "saxpy", "ok")] * 2,
        ("refused", "saxpy", "skipped"),
        *(("cross-backend", case, "ok") for case in ("saxpy", "reduce", "gemm")),
    ]
    assert re.search(r"Slang [\d.]+ refused the kernel:\nkernel.cu:1:", rows[2]["reason"])
    if run["device"]["kind"] == "cpu":
        assert {row["detail"]["device"] for row in rows} == {"CPU (llvmpipe)"}
    agreement = next(row for row in run["measurements"] if row["case"] == "saxpy bit for bit")
    assert agreement["value"] >= 2


def test_a_crash_as_its_cases_are_listed_costs_only_its_own_row(harness, toy, tmp_path):
    crashing = shutil.copytree(toy, tmp_path / "crashing")
    (crashing / "pack.toml").write_text('name = "crashing"')
    crash = 'def cases(context):\n    context.device.info.backend == "vulkan" and os.abort()'
    (crashing / "pack.py").write_text((toy / "pack.py").read_text().replace("def cases(context):", crash))
    stage = f'name = "all"\non = "devices"\ngroups = ["one"]\npacks = ["crashing", "{toy}"]'
    (tmp_path / "all.toml").write_text(f'name = "all"\n[[stage]]\n{stage}')
    result = harness("--suite", tmp_path / "all.toml", "--profile=quick")
    measured = {(row["pack"], row["backend"]) for row in result.rows if row["value"]}
    assert result.code == 0 and measured >= {("crashing", "opencl"), ("toy", "opencl")}
    assert "crashing on vulkan is experimental, and was left out after this fault: it crashed" in result.said
