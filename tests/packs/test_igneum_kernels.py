"""The kernels: against the references on the CPU, with planted faults, and through NVIDIA's compiler."""

import dataclasses
import importlib
import random

import numpy as np
import pytest
from msgspec import structs

from gpubench.harness.backends import registry
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Context, Mismatch, Settings
from gpubench.packs.hourly import hourly
from gpubench.packs.igneumhash import ceiling, output, stages, vectors
from gpubench.packs.igneumhash.miner import PuzzleMiner
from gpubench.packs.igneumhash.puzzle import FOLDER
from tests.packs.compiling import compile_for, every_architecture

v1 = importlib.import_module("gpubench.packs.igneum-v1.v1")
v15 = importlib.import_module("gpubench.packs.igneum-v15.v15")

SMALL = {
    "v1": v1.V1(1, 1),
    "inline": v1.Inline(1, 1),
    "v15": v15.V15(1, 1, period=v15.PERIOD),
    "hourly": hourly.Hourly(1),
}
BATCH = 256
SHARED_BYTES = {"sm_90": 232448}


@pytest.fixture(scope="module")
def context():
    return Context(registry.choose("opencl").first.device, FOLDER, "quick")


def changed(puzzle, **methods):
    """The same puzzle with other methods."""
    return type("Changed", (type(puzzle),), methods)(*dataclasses.astuple(puzzle))


def run(context, puzzle, **options):
    trial = Trial(stages.case(context, puzzle, BATCH, **options), Bench(context.device))
    return trial.gate(), list(trial.measure(Pace(0.01, 3, exact_samples=True)))


@pytest.mark.parametrize("name", ["v1", "v15", "hourly"])
def test_a_kernel_and_its_ceiling_pass(context, name):
    gate, rows = run(context, SMALL[name], whole=True, ceiling=True)
    assert (gate.status, gate.reason) == ("ok", None)
    assert all(f"across nonce 2^{bit}" in str(gate.detail["checks"]) for bit in (32, 63, 64))
    assert {(row.role, row.status) for row in rows} == {("own", "ok"), ("ceiling", "ok")}


def test_the_inline_kernel_gives_the_public_vectors(context):
    gate = Trial(stages.case(context, v1.Inline(1024, 32), 128), Bench(context.device)).gate()
    assert (gate.status, gate.reason) == ("ok", None)
    assert "8 public vectors, each alone" in str(gate.detail["checks"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_full_dataset_gives_the_public_digest_and_vectors(context):
    gate, _ = run(context, v1.V1(1024, 32), whole=True)
    assert (gate.status, gate.reason) == ("ok", None)
    assert "dataset digest" in str(gate.detail["checks"])
    assert "8 public vectors, each alone" in str(gate.detail["checks"])


def test_a_public_vector_outside_the_gates_own_nonces_is_held_too(context):
    right = {999: SMALL["hourly"].reference(vectors.HEADER, [999])[0]}
    gate, _ = run(context, changed(SMALL["hourly"], public=right))
    assert "the public vector at nonce 999, alone and in a batch" in str(gate.detail["checks"])
    with pytest.raises(Mismatch, match="host reference, nonce 999"):
        run(context, changed(SMALL["hourly"], public={999: bytes(32)}))


def test_the_gate_of_v15_takes_both_periods_that_have_vectors(context):
    cases = v15.cases(dataclasses.replace(context, profile="standard", group="gate"))
    assert [case.detail["period"] for case in cases] == [v15.PERIOD, 0]


def test_the_shape_for_amd_cards_gives_the_same_answer(context):
    amd = structs.replace(context.device.info, kind="gpu", vendor="amd")
    _, ours = run(context, SMALL["v1"])
    _, theirs = run(context, changed(SMALL["v1"], shapes=lambda self, info: SMALL["v1"].shapes(amd)[:1]))
    assert theirs[0].status == "ok"
    assert theirs[0].answer == ours[0].answer


@pytest.mark.parametrize(("shared_bytes", "first"), [(232448, "32x8"), (166912, "128x2"), (101376, "128x2")])
def test_one_warp_to_a_block_is_offered_where_twelve_fit(context, shared_bytes, first):
    card = structs.replace(context.device.info, backend="cuda", kind="gpu", vendor="nvidia", shared_bytes=shared_bytes)
    assert SMALL["v1"].shapes(card)[0].name == first


STORE = "report(leads, hashes, limit, (u32)index, r);"
FAULTS = {
    "alone": (STORE, f"r[7] ^= count == 1; {STORE}", "alone"),
    "in a batch": (STORE, f"r[0] ^= count == {BATCH}; {STORE}", "in a full batch"),
    "no carry": ("first + index", "(first >> 32 << 32) + (u32)(first + index)", "nonce 4294967296, in a full batch"),
    "short tail": ("index >= count", "index >= (count > 1 ? count & ~1u : 1)", "last of"),
    "long tail": ("index >= count", "false", "wrote past its end"),
    "one hash unwritten": (STORE, f"if (index != 77) {STORE}", "when repeated"),
    "shares unwritten": ("lead <= limit", "limit == ~0u", "of a timed batch"),
    "wrong lead": ("leads[index] = lead", "leads[index] = hash[0]", "the lead of"),
    "only while timed": (STORE, f"r[3] ^= first > 1 && first < 1 << 30; {STORE}", "of a timed batch"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_yields_no_number(context, fault):
    old, new, reason = FAULTS[fault]
    source = [each if isinstance(each, str) else each.read_text() for each in SMALL["hourly"].search_source()]
    faulty = changed(SMALL["hourly"], search_source=lambda self: [each.replace(old, new) for each in source])
    case = stages.case(context, faulty, BATCH)
    trial = Trial(case, Bench(context.device))
    gate, (row,) = trial.gate(), trial.measure(Pace(0.01, 3, exact_samples=True))
    assert gate.status == ("ok" if fault == "only while timed" else "failed")
    assert (row.status, row.value, row.samples) == ("failed", None, [])
    assert reason in row.reason


def test_the_gate_stage_finds_one_wrong_thread_of_a_block(context):
    source = [each if isinstance(each, str) else each.read_text() for each in SMALL["hourly"].search_source()]
    damaged = [each.replace(STORE, f"r[0] ^= thread_id() == 23; {STORE}") for each in source]
    case = stages.case(context, changed(SMALL["hourly"], search_source=lambda self: damaged), BATCH, whole=True)
    assert "vector at nonce 23, in a block" in Trial(case, Bench(context.device)).gate().reason


@pytest.mark.parametrize("name", ["v1", "v15", "hourly"])
def test_one_wrong_bit_in_the_datasets_last_word_is_found(context, name):
    table = SMALL[name].build_table(context.device)
    last = table.nbytes // 4 - 1
    table.write(table.read(np.uint32, 1, last) ^ np.uint32(1), last)
    with pytest.raises(Mismatch, match="dataset"):
        list(SMALL[name].check_table(table, whole=True))


def test_a_ceiling_that_skips_reads_yields_no_number(context, monkeypatch):
    header, kernel = ceiling.SOURCE
    monkeypatch.setattr(ceiling, "SOURCE", [header, kernel.read_text().replace("u32 read = 0", "u32 read = 1")])
    _, (own, top) = run(context, SMALL["hourly"], ceiling=True)
    assert (top.role, top.status, own.status) == ("ceiling", "failed", "ok")
    assert "ceiling_share" not in own.detail


@pytest.mark.parametrize(("module", "heights"), [(v1, [0, 4096]), (v15, [4095, 4096]), (hourly, [3])])
def test_the_miner_finds_exactly_the_hashes_that_meet_the_target(context, module, heights):
    settings = Settings(dataset_mib="1", cache_mib="1", batch="128")
    miner, draw = module.miner(dataclasses.replace(context, settings=settings)), random.Random(3)
    puzzle = SMALL[module.__name__.rpartition(".")[2]]
    for height in heights:
        header, nonces = draw.randbytes(32), range(2**64 - 150, 2**64)
        wanted = list(zip(nonces, puzzle.at(height).reference(header, nonces), strict=True))
        tenth = sorted(each for _, each in wanted)[9]
        just_under = (int.from_bytes(tenth, "big") - 1).to_bytes(32, "big")
        miner.prepare(height)
        for target, count in ((tenth, 10), (just_under, 9), (bytes(32), 0), (b"\xff" * 32, 150)):
            found = list(miner.search(header, nonces.start, len(nonces), target))
            assert found == [pair for pair in wanted if pair[1] <= target]
            assert len(found) == count


@pytest.mark.parametrize(("damage", "target"), [("r[7] ^= index == 77;", b"\xff" * 32), ("r[0] ^= 1;", bytes(32))])
def test_the_miner_gives_no_wrong_hash_and_no_empty_answer_from_a_wrong_kernel(context, damage, target):
    def search_source(self):
        parts = SMALL["hourly"].search_source()
        return [each if isinstance(each, str) else each.read_text().replace(STORE, damage + STORE) for each in parts]

    miner = PuzzleMiner(context, changed(SMALL["hourly"], search_source=search_source), BATCH, 1)
    miner.prepare(hourly.HOUR)
    with pytest.raises(Mismatch, match="expected"):
        next(miner.search(bytes(32), 0, 100, target))


def test_the_miner_keeps_one_program_however_many_periods_pass(context):
    miner, held = hourly.miner(dataclasses.replace(context, settings=Settings(dataset_mib="1", batch="128"))), []
    for height in (3, hourly.HOUR, 3):
        miner.prepare(height)
        assert list(miner.search(bytes(32), 9, 1, b"\xff" * 32)) == [(9, miner.reference(height, bytes(32), 9))]
        held.append(len(context.device._programs))
    assert held[2] <= held[1] <= held[0]


def test_the_miner_loses_nothing_to_an_easy_target(context):
    miner = hourly.miner(dataclasses.replace(context, settings=Settings(dataset_mib="1", batch="70000")))
    miner.prepare(3)
    nonces, target = range(5, 72_000), b"\x10" + bytes(31)
    wanted = zip(nonces, hourly.Hourly(1, 3).reference(bytes(32), nonces), strict=True)
    found = list(miner.search(bytes(32), nonces.start, len(nonces), target))
    assert len(found) > 4 * output.ROOM
    assert found == [pair for pair in wanted if pair[1] <= target]


@every_architecture
def test_every_kernel_compiles(context, arch):
    card = structs.replace(
        context.device.info, backend="cuda", kind="gpu", vendor="nvidia", shared_bytes=SHARED_BYTES.get(arch, 101376)
    )
    compile_for(arch, output.AUDIT, kernels=["audit"])
    for name, puzzle in SMALL.items():
        for shape in puzzle.shapes(card):
            compile_for(arch, shape.source or puzzle.search_source(), shape.defines, kernels=["search"])
        if name != "inline":
            compile_for(arch, *puzzle.build_source(), kernels=["build"])
            for defines in ceiling.shapes(puzzle.item_bytes, card).values():
                compile_for(arch, ceiling.SOURCE, defines, kernels=["chase"])
