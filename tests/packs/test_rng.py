import json
import math
import random
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from gpubench.errors import GpubenchError
from gpubench.harness.backends import registry
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import MIB, Context, Mismatch, Settings, Skip
from gpubench.harness.spec.request import PACKS, Request
from gpubench.packs.rng import curand, fill, pack, reference
from tests.packs.compiling import compile_for, every_architecture

FOLDER = PACKS / "rng"
FILLS = {each.name: each for each in pack.FILLS}
LOW = 0xFFFFFFFF


@pytest.fixture(scope="module")
def device():
    return registry.choose("opencl").first.device


def philox(counter, key):
    x, y, z, w = (counter >> shift & LOW for shift in (0, 32, 64, 96))
    for turn in range(10):
        key0, key1 = (key + turn * 0x9E3779B9) & LOW, ((key >> 32) + turn * 0xBB67AE85) & LOW
        (high0, low0), (high1, low1) = divmod(x * 0xD2511F53, 1 << 32), divmod(z * 0xCD9E8D57, 1 << 32)
        x, y, z, w = high1 ^ y ^ key0, low1, high0 ^ w ^ key1, low0
    return x | y << 32 | z << 64 | w << 96


def single(x):
    return struct.unpack("f", struct.pack("f", x))[0]


def plain_value(sequence, generator, index):
    """The definitions of docs/suites/rng.md, in Python's own numbers."""

    def draw(bits, at=index, later=0):
        block, bit = divmod(at * bits, 128)
        return philox(block | (generator.stream + later) % 2**64 << 64, generator.key) >> bit & (1 << bits) - 1

    def exponential(bits, at):
        return -math.log(
            single((single(draw(32, at)) + 0.5) / 2**32) if bits == 32 else (draw(64, at) >> 11 | 1) / 2**53
        )

    bits, function = 8 * sequence.dtype.itemsize, sequence.function
    if function in ("bits", "bools"):
        return draw(bits if function == "bits" else 1)
    if function.startswith("uniform"):
        return {16: draw(16) % 2**11 / 2**11, 32: (draw(32) >> 8) / 2**24, 64: (draw(64) >> 11) / 2**53}[bits]
    if function.startswith("below"):
        products = (draw(32, later=later) * generator.range for later in range(100))
        return next(each >> 32 for each in products if each % 2**32 >= 2**32 % generator.range)
    if function.startswith("exponential"):
        return exponential(bits, index)
    word = draw(bits, index | 1)
    turns = word / 2**32
    if bits == 64:
        offset = word % 2**52 / 2**52 - 0.5
        turns = (offset, 1 - offset, 2 + offset, 3 - offset)[word >> 62] / 4
    return math.sqrt(2 * exponential(bits, index & ~1)) * (math.sin if index & 1 else math.cos)(math.tau * turns)


def case_named(device, name, folder=FOLDER, **settings):
    context = Context(device, folder, "quick", Settings(settings))
    return next(case for each, case in zip(pack.FILLS, pack.cases(context), strict=True) if each.name == name)


def test_the_known_answers_are_the_published_ones(shared_data):
    published = json.loads((shared_data / "known-answers.json").read_text())["philox4x32_10"]["vectors"]
    vectors = [[tuple(int(w, 16) for w in each[part]) for part in ("counter", "key", "output")] for each in published]
    assert vectors == [list(each) for each in reference.KNOWN_ANSWERS]


@pytest.mark.parametrize("vector", reference.KNOWN_ANSWERS)
def test_both_host_versions_give_the_known_answers(vector):
    counter, key, output = (sum(word << 32 * i for i, word in enumerate(words)) for words in vector)
    assert philox(counter, key) == output
    block = reference.Generator(key, counter >> 64).blocks(np.array([counter % 2**64], np.uint64))
    assert tuple(block.ravel()) == vector[2]


@pytest.mark.parametrize("name", FILLS)
def test_every_case_is_measured_beside_memset_at_an_odd_size(device, name):
    trial = Trial(case_named(device, name, elements="140001"), Bench(device))
    gate = trial.gate()
    assert (gate.status, gate.value) == ("ok", 6), gate.reason
    rows = {row.variant.split()[0]: row for row in trial.measure(Pace(0.001, 1, exact_samples=True))}
    assert [rows[each].status for each in ("tile", "chunk", "memset")] == ["ok"] * 3
    assert rows["tile"].answer == rows["chunk"].answer
    assert rows["tile"].detail["working_set_bytes"] == FILLS[name].nbytes(140001)
    assert "ceiling_share" in rows["tile"].detail
    exact = name.startswith(("f32", "f64", "normal", "complex")) or name == "u32"
    assert ("nearest" in rows["cuRAND"].variant) != exact


@pytest.mark.parametrize("name", FILLS)
def test_random_fills_equal_plain_python(device, name):
    chance, sequence = random.Random(name), FILLS[name].sequence
    per_tile = fill.TILE_BYTES // sequence.dtype.itemsize
    for count in (1, per_tile, chance.randrange(2, 40), chance.randrange(per_tile, 3 * per_tile)):
        bound = chance.choice([1, 1 << 31, (1 << 31) + 1, LOW, chance.randrange(1, 1 << 32)])
        generator = reference.Generator(chance.getrandbits(64), chance.getrandbits(64), bound)
        start = FILLS[name].start + 16 * chance.getrandbits(chance.choice([3, 50]))
        output = fill.Output.allocate(device, sequence, count)
        output.poison()
        fill.Kernels(device, FOLDER).bind(output, generator, start, chance.choice(list(fill.LAYOUTS)))()
        got = fill.Expected(output, generator, start).compare()
        for index in {0, count - 1, *chance.choices(range(count), k=40)}:
            wanted = plain_value(sequence, generator, start + index)
            assert abs(got[index].item() - wanted) <= sequence.atol + sequence.rtol * abs(wanted)


def test_a_shifted_fill_rejects_draws_too(device):
    assert list(fill.Kernels(device, FOLDER).gate(reference.BELOW32, pack.GENERATOR, 3, "chunk"))


@pytest.mark.parametrize(
    ("name", "file", "good", "bad", "reason"),
    [
        ("u32", "draws.cl", "round < 10", "round < 9", "Philox4x32-10 of the counter"),
        ("u32", "fill.cl", "start = first + tile,", "start = first + (tile & 0x3fff),", "the sampled values"),
        ("u8", "fill.cl", "bytes >= 16", "bytes >= 1", "after the end"),
        ("u32 below 1000", "draws.cl", "< g.reject_below", "< 0", "the sampled values"),
        (
            "normal f32, odd start",
            "fill.cl",
            "lane == TEAM - 1 ? next :",
            "lane == TEAM - 1 ? 0 :",
            "the sampled values",
        ),
        ("u32", "fill.cl", "(u32)start <= 0u - THREADS * STEPS", "true", "the sampled values"),
        ("u32 below 1000", "draws.cl", "scaled(w.w, g)", "mulhi32(w.w, g.range)", "the sampled values"),
        ("exponential f64", "draws.cl", "0.666666666666667", "0.666666666667", "the sampled values"),
    ],
    ids=[
        "a round short",
        "repeats far out",
        "overrun",
        "biased",
        "seam of teams",
        "no carry",
        "a rejection missed",
        "imprecise",
    ],
)
def test_a_damaged_kernel_gets_no_figure(device, tmp_path, name, file, good, bad, reason):
    folder = shutil.copytree(FOLDER, tmp_path / "rng")
    text = (folder / file).read_text()
    assert good in text
    (folder / file).write_text(text.replace(good, bad))
    trial = Trial(case_named(device, name, folder), Bench(device), own_only=True)
    assert trial.gate().detail["mismatch"]
    for row in trial.measure(Pace(0.001, 1)):
        if row.variant == "chunk" or "TEAM" not in good:  # a tile has one team
            assert (row.status, row.value) == ("failed", None)
            assert reason in row.reason


def test_no_check_passes_on_what_an_earlier_launch_left(device):
    variants = [each for each in case_named(device, "u8").variants() if each.role != "competitor"]
    assert len(variants) == 3
    for variant in variants:
        variant.launch()
        variant.reset()
        with pytest.raises(Mismatch):
            variant.check()


@pytest.mark.parametrize("name", ["u64", "bool", "f16", "u32 below 1000", "normal f64", "exponential f32"])
def test_the_moments_refuse_a_skewed_sample(name):
    sequence = FILLS[name].sequence
    distribution = sequence.distribution
    values = sequence.values(reference.Generator(7), np.arange(1 << 16, dtype=np.uint64)).astype(float)
    distribution.check(name, values)
    for skewed, reason in [
        (np.sort(values)[: -(1 << 12)], "mean"),
        (distribution.mean + 0.9 * (values - distribution.mean), "variance"),
        (np.append(values, np.nan), "outside"),
    ]:
        with pytest.raises(Mismatch, match=reason):
            distribution.check(name, skewed)


@pytest.mark.parametrize("call", [curand.WORDS, curand.UNIFORM64, curand.NORMAL32], ids=lambda call: call.name)
def test_the_vendors_output_is_judged_too(device, monkeypatch, call):
    monkeypatch.setattr(curand, "competitor", lambda device, name, build, check, reset, **detail: check)
    output = fill.Output.allocate(device, call.sequence, 1 << 18)
    check = curand.variant(device, call, output, seed=1, offset=0)
    values = call.sequence.values(reference.Generator(1), np.arange(output.count, dtype=np.uint64))
    output.poison()
    output.buffer.write(values[: output.count * 9 // 10])
    with pytest.raises(Mismatch):
        check()
    output.buffer.write(values)
    check()


def small_card(device, **changes):
    return Context(
        SimpleNamespace(info=structs.replace(device.info, kind="gpu", **changes), compile=lambda *_: None), FOLDER
    )


def test_cases_shrink_to_fit_and_say_so(device):
    cases = {
        case.name: case for case in pack.cases(small_card(device, memory_bytes=4096 * MIB, max_buffer_bytes=2**31))
    }
    assert cases["f32"].detail == {"elements": 1 << 28}
    assert cases["complex f64"].work == 1024 * MIB
    assert "shrunk" in cases["complex f64"].detail["note"]


def test_doubles_are_skipped_where_there_are_none(device):
    case = next(case for case in pack.cases(small_card(device, f64=False)) if case.name == "normal f64")
    with pytest.raises(Skip, match="double precision"):
        list(case.variants())


@pytest.mark.parametrize("value", ["0", "1,024", "2^40", "many"])
def test_a_bad_size_is_refused_without_a_device(value):
    with pytest.raises(GpubenchError, match="--set elements"):
        Request(pack="rng", set=(f"elements={value}",)).plan().validate()


@every_architecture
def test_every_kernel_compiles(arch):
    kernels = fill.Kernels(SimpleNamespace(compile=lambda source, defines: (source, defines)), FOLDER)
    programs = {str(each): each for each in (kernels.program(f.sequence, f.start, "chunk") for f in pack.FILLS)}
    assert len(programs) == 13
    for source, defines in programs.values():
        compile_for(arch, source, defines, kernels=["fill"])
