"""The matrix-core kernels, as NVRTC's PTX on the pretend card."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

driver = pytest.importorskip("cuda.bindings.driver", reason="cuda-bindings is not installed")

from cuda.bindings import nvrtc as compiler  # noqa: E402

from gpubench.harness.backends import device as device_module  # noqa: E402
from gpubench.harness.backends import nvrtc  # noqa: E402
from gpubench.harness.measure.timing import Bench, Trial  # noqa: E402
from gpubench.harness.pack import Context, Settings  # noqa: E402
from gpubench.packs.gemm import matrix  # noqa: E402
from gpubench.packs.gemm import pack as gemm  # noqa: E402
from gpubench.packs.gemm.matrix import Hopper, Sync  # noqa: E402
from tests.packs.ptx import copies, plain  # noqa: E402
from tests.packs.ptx.card import Card  # noqa: E402
from tests.packs.ptx.machine import Fault  # noqa: E402

WIDE = Hopper(256, 4, 2)


@pytest.fixture(autouse=True)
def tensor_maps(monkeypatch):
    def encode(*arguments):
        encoded = copies.encode(*arguments)
        return driver.CUresult.CUDA_SUCCESS, SimpleNamespace(getPtr=lambda: encoded.ctypes.data)

    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)


def offered(card, name, order):
    return matrix.shapes(card, name, order, -(-order // 128) * 128)


def wrong_entries(card, shape, name, order):
    """Small whole numbers have exact sums, so every entry is held to its bits."""
    pitch, rng = -(-order // 128) * 128, np.random.default_rng(order)
    a, b = (np.pad(rng.integers(-3, 4, (order, order)), (0, pitch - order)).astype(float) for _ in "ab")
    a, b, wanted = (each if name == "f64" else plain.narrow(each.astype("f4"), name) for each in (a, b, a @ b))
    c = card.alloc(wanted.nbytes)
    shape.launch(card, matrix.Matrices(name, order, pitch, c, card.upload(a), card.upload(b)))()
    return (c.read(wanted.dtype).reshape(pitch, pitch) != wanted)[:order, :order].sum()


@pytest.mark.parametrize(
    ("arch", "name", "order"),
    [("sm_80", "f64", 50), ("sm_90", "f64", 70), ("sm_89", "f16", 1), ("sm_90", "bf16", 200), ("sm_120", "f16", 65)],
)
def test_every_offered_shape_is_right_and_free_of_bank_conflicts(arch, name, order):
    card = Card(arch, units=4)
    shapes = offered(card, name, order)
    assert {str(shape): wrong_entries(card, shape, name, order) for shape in shapes} == dict.fromkeys(
        map(str, shapes), 0
    )
    assert card.counts["mma"] and not card.counts["bank conflicts"]


@pytest.mark.parametrize(("shape", "units"), [(WIDE._replace(band=1), 2), (Hopper(128, 3, 1, band=2), 4)], ids=str)
def test_a_block_that_stays_reuses_its_stages_for_tile_after_tile(shape, units):
    assert wrong_entries(Card("sm_90", units), shape, "f16", 330) == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_seeded_sizes_and_schedules(seed):
    pick = random.Random(seed)
    card, name = (
        Card(pick.choice(["sm_80", "sm_90", "sm_90"]), pick.randint(2, 9), seed),
        pick.choice(list(matrix.BYTES)),
    )
    order = pick.randint(1, 300 if name == "f64" else 700)
    for shape in offered(card, name, order):
        assert wrong_entries(card, shape._replace(band=pick.randint(1, 4)), name, order) == 0, (shape, order)


DAMAGE = {
    "a stage freed while it is read": (
        WIDE,
        "release(empty + 8 * before, lane);\n",
        "release(empty + 8 * ring.stage, lane);\n",
    ),
    "the other block not awaited": (WIDE, '"n"(WARPS * CLUSTER)', '"n"(WARPS)'),
    "a slab reused too soon": (WIDE, '"n"(SLABS - 1)', '"n"(SLABS)'),
    "no fence before the copy": (WIDE, 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory");', ""),
    "too few bytes expected": (WIDE, '"n"(STAGE_BYTES)', '"n"(STAGE_BYTES - BOX_BYTES)'),
    "a slice read too soon": (Sync(128, 128, 3, 16), '"n"(STAGES - 2)', '"n"(STAGES - 1)'),
    "no barrier between slices": (Sync(128, 128, 3, 16), ': "memory");\n    sync_block();', ': "memory");'),
}


def goes_wrong(shape):
    try:
        return wrong_entries(Card("sm_90"), shape._replace(stages=2), "bf16", 200 if shape is WIDE else 128) > 0
    except Fault:
        return True


def test_two_stages_are_enough():
    assert not any(map(goes_wrong, {shape for shape, *_ in DAMAGE.values()}))


@pytest.mark.parametrize(("shape", "old", "new"), DAMAGE.values(), ids=DAMAGE)
def test_the_pretend_card_shows_a_race(monkeypatch, shape, old, new):
    assemble = device_module.assemble
    monkeypatch.setattr(device_module, "assemble", lambda *source: assemble(*source).replace(old, new))
    assert goes_wrong(shape)


def test_the_packs_own_check_passes_them_and_spares_the_others_when_one_is_refused(monkeypatch):
    card = Card("sm_90")
    monkeypatch.setattr(gemm, "FORMATS", {"f16": gemm.FORMATS["f16"], "f32": gemm.FORMATS["f32"]})
    monkeypatch.setattr(Sync, "launch", lambda *_: card.compile("#error refused").wait())
    case = next(gemm.cases(Context(card, gemm.FOLDER, "quick", Settings({"order": "40"}))))
    row = Trial(case, Bench(card), own_only=True).gate()
    assert (row.status, row.variant) == ("failed", "mma.sync 128x128, k16")
    assert [each.partition(":")[0] for each in row.detail["checks"]] == [str(WIDE), "wgmma 128x128"]


@pytest.mark.parametrize(
    ("arch", "target", "kinds"),
    [
        ("sm_75", "sm_75", []),
        ("sm_86", "sm_86", [Sync]),
        ("sm_90", "sm_90", [Sync, Sync, Hopper]),
        ("sm_90", "compute_80", [Sync, Sync]),
        ("sm_100", "compute_90", [Sync, Sync]),
    ],
)
def test_a_card_is_offered_only_what_it_can_run(arch, target, kinds):
    card = Card(arch, units=132)
    card.arch = target
    assert list(map(type, offered(card, "bf16", 4096))) == kinds


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_the_assembler_neither_spills_nor_waits_after_each_wgmma(monkeypatch, arch):
    """It reports both only in its log, and the answers stay right."""
    card, logs, destroy = Card(arch, units=132), [], compiler.nvrtcDestroyProgram

    def keep_log(program):
        logs.append(bytearray(compiler.nvrtcGetProgramLogSize(program)[1]))
        compiler.nvrtcGetProgramLog(program, logs[-1])
        return destroy(program)

    def compile_it(source, defines, arch=arch):
        nvrtc.compile_cubin(source, defines, arch, ["--ptxas-options=-v"])

    monkeypatch.setattr(compiler, "nvrtcDestroyProgram", keep_log)
    monkeypatch.setattr(card, "compile", compile_it)
    for name in ("f64", "bf16"):
        for shape in offered(card, name, 1024):
            shape.program(card, name)
            assert b" 0 bytes spill stores" in logs[-1] and b"serialized" not in logs[-1], logs[-1].decode()
