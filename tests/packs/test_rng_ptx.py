"""The fills' CUDA-only arithmetic, as PTX on the pretend card."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")

from gpubench.harness.spec.request import PACKS
from gpubench.packs.rng import fill, pack, reference
from tests.packs.ptx import plain
from tests.packs.ptx.card import Card

FOLDER = PACKS / "rng"
FILLS = {each.name: each for each in pack.FILLS}
LOG2_ERROR = 2.0**-22  # NVIDIA's bound for lg2.approx between 0.5 and 2


@pytest.mark.parametrize(
    ("name", "layout"),
    [("f16", "tile"), ("u64 below 1000", "chunk"), ("normal f32, odd start", "chunk"), ("exponential f32", "tile")],
)
def test_the_gate_passes(name, layout):
    card, chosen = Card("sm_90"), FILLS[name]
    assert len(list(fill.Kernels(card, FOLDER).gate(chosen.sequence, pack.GENERATOR, chosen.start, layout))) == 2


def mapped(expression, words):
    card = Card("sm_90")
    kernel = f"KERNEL map(u32 *words) {{ u32 word = words[global_id()]; words[global_id()] = {expression}; }}"
    buffer = card.upload(words.astype(np.uint32))
    card.compile([FOLDER / "draws.cl", kernel]).kernel("map")(words.size // 1024, 1024, buffer)
    return buffer.read(np.uint32)


def test_every_half_is_exact():
    halves = np.random.default_rng(1).permutation(1 << 16).astype(np.uint16)
    assert (mapped("two_halves(word)", halves.view(np.uint32)).view(np.float16) == halves % 2048 / 2048).all()


@pytest.mark.parametrize("error", [-LOG2_ERROR, LOG2_ERROR])
def test_the_worst_logarithm_leaves_half_of_the_tolerance(monkeypatch, error):
    monkeypatch.setitem(plain.SIMPLE, "lg2", lambda u: (np.log2(u.astype(float)) + error).astype(np.float32))
    gaps = np.concatenate([np.geomspace(1, 2**32 - 1, 4096), np.linspace(1, 2**29, 4096)])
    words = (2**32 - gaps).astype(np.uint32)
    unit = words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    exponential = -np.log(unit.astype(float))
    for function, wanted, sequence in [
        ("minus_log32", exponential, reference.EXPONENTIAL32),
        ("radius32", np.sqrt(2 * exponential), reference.NORMAL32),
    ]:
        got = mapped(f"f32_bits({function}(above_zero(word)))", words).view(np.float32)
        assert (got >= 0).all()
        assert (abs(got - wanted) <= (sequence.atol + sequence.rtol * wanted) / 2).all()
