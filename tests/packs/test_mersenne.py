import json
import math
import random
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.backends import registry
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Context, Failure, Measurement, Mismatch, Settings, Skip
from gpubench.harness.spec.request import Request
from gpubench.packs.mersenne import chain as chains
from gpubench.packs.mersenne import integers, jobs, lengths, pack, shapes, transform, vendor
from gpubench.packs.mersenne.jobs import Job
from gpubench.packs.mersenne.laps import Laps
from gpubench.packs.mersenne.shapes import Shape, Tile
from tests.packs.compiling import compile_for, every_architecture

H100 = SimpleNamespace(name="H100", backend="cuda", shared_bytes=227 << 10)


@pytest.fixture(scope="module")
def device():
    return registry.choose("opencl").first.device


@pytest.fixture(scope="module")
def published(shared_data):
    vectors = json.loads((shared_data / "known-answers.json").read_text())["mersenne"]["vectors"]
    return {(each["test"], each["exponent"], each["iteration"]): each["res64"] for each in vectors}


def plain(test, exponent, iterations):
    modulus = 2**exponent - 1
    value = 3 if test == "prp" else 4
    for _ in range(iterations):
        value = (value * value - (0 if test == "prp" else 2)) % modulus
    return value


def prime_below(limit):
    return next(n for n in range(limit, 1, -1) if all(n % k for k in range(2, math.isqrt(n) + 1)))


def chain_of(device, job, fused=False, shape=None):
    return transform.Transform(device, shape or shapes.choose(job.length, device.info)).chain(job, fused)


def residue(chain, iterations):
    chain.run(iterations, print)
    return chain.residue()


def run(device, **settings):
    (case,) = pack.cases(Context(device, chains.FOLDER, "quick", Settings({k: str(v) for k, v in settings.items()})))
    trial = Trial(case, Bench(device))
    return trial.gate(), list(trial.measure(Pace(0.001, 1, exact_samples=True)))


# One length for each odd factor, and so for each rule in butterflies.py.
@pytest.mark.parametrize("length", lengths.LENGTHS[:8])
def test_random_jobs_match_python(device, length):
    rng = random.Random(length)
    limit = lengths.max_exponent(length)
    for bound in (limit, rng.randint(limit // 3, limit), rng.randint(1000, limit // 3), rng.randint(2, 1000)):
        job = Job(rng.choice(["prp", "ll"]), prime_below(bound), rng.randint(20, 45), length)
        chain = chain_of(device, job)
        assert residue(chain, job.iterations) == plain(job.test, job.exponent, job.iterations), job
        assert chain.number.checked_round_off() < 0.35


@pytest.mark.parametrize(
    "shape",
    [
        Shape(Tile((4, 16, 4), 4, 32, 1), Tile((3, 2, 8), 2, 32, 1)),  # a thread takes several units
        Shape(Tile((2, 2, 8), 2, 8, 1), Tile((2, 4, 8), 2, 24, 1), pieces=4),  # as for the longest transforms
    ],
    ids=["four lanes", "two lanes, cut rows"],
)
def test_the_fused_kernel_matches_python(device, shape):
    rng = random.Random(shape.length)
    for test, bound in (("prp", 500), ("ll", 20_000)):
        job = Job(test, prime_below(rng.randint(2, bound)), rng.randint(34, 45), shape.length)
        assert residue(chain_of(device, job, True, shape), job.iterations) == plain(test, job.exponent, job.iterations)
    job = Job("ll", prime_below(lengths.max_exponent(shape.length)), 25, shape.length)
    assert residue(chain_of(device, job, True, shape), 25) == integers.term(job)


@pytest.mark.parametrize(("exponent", "is_prime"), [(3, True), (11, False), (127, True), (1277, False), (2203, True)])
def test_a_whole_lucas_lehmer_test_ends_on_zero_only_for_a_prime(device, exponent, is_prime):
    gate, (row,) = run(device, exponent=exponent, test="ll", iterations=exponent - 2)
    assert (gate.status, row.status) == ("ok", "ok")
    assert (row.answer == "0" * 16) == is_prime


@pytest.mark.parametrize("iterations", [1, 2, 33, 34, 66])
def test_every_count_of_iterations_is_exact(device, iterations):
    job = Job.of("prp", 4423, iterations)
    assert residue(chain_of(device, job), iterations) == plain("prp", 4423, iterations)


def test_published_residues_are_reproduced(device, published):
    small = [key for key in published if key[1] < 50_000 and key[2] <= 1000]
    assert len(small) == 8
    for key in small:
        assert integers.res64(residue(chain_of(device, Job.of(*key)), key[2])) == published[key]


def test_the_packs_own_residues_are_the_published_ones(published):
    assert jobs.PUBLISHED.items() <= published.items()
    assert all(job.published for quick in (False, True) for job in jobs.defaults(quick))


@pytest.mark.slow
@pytest.mark.parametrize("key", [("prp", 2614999, 1000), ("prp", 3021377, 2000), ("ll", 341749, 1000)])
def test_longer_published_residues_are_reproduced(device, published, key):
    assert integers.res64(residue(chain_of(device, Job.of(*key)), key[2])) == published[key]


def test_the_default_case_reports_what_gimps_posts(device):
    gate, (own, library) = run(device)
    assert (gate.status, gate.value) == ("ok", 3)
    assert (own.case, own.unit, own.better, own.answer) == ("M1327099", "us", "lower", "a27d809bea4b39ea")
    assert own.detail["length"] == 72 << 10
    assert own.detail["bits_per_word"] == pytest.approx(18.0, abs=0.001)
    assert 0.001 < own.detail["round_off"] < 0.05
    assert (library.variant, library.status, library.role) == ("cuFFT", "skipped", "competitor")


def test_whole_test_and_gain_come_from_the_fastest_variant():
    row = partial(Measurement, stage="s", pack="mersenne", case="M7", status="ok", better="lower")
    rows = [row(variant=name, value=us, detail={"exponent": 36_000_000}) for name, us in (("a", 80), ("b", 50))]
    whole, gain = pack.derive(None, [*rows, row(variant="cuFFT", value=200, role="competitor")])
    assert (whole.case, whole.value, whole.unit) == ("M7 whole test", pytest.approx(0.5), "h")
    assert (gain.case, gain.value) == ("M7 gain over cuFFT", 4)


def test_the_baselines_kernels_are_right_around_any_real_transform(device):
    def plan(signal, spectrum):
        return (
            lambda: spectrum.write(np.fft.rfft(signal.read(np.float64))),
            lambda: signal.write(np.fft.irfft(spectrum.read(np.complex128), norm="forward")),
        )

    for job in (Job.of("prp", 44657, 30), Job.of("ll", 71, 40), Job("ll", 60013, 30, 15 << 8)):
        assert residue(vendor.chain(device, job, plan), job.iterations) == plain(job.test, job.exponent, job.iterations)


def test_a_long_job_is_checked_by_a_second_run(device, monkeypatch):
    monkeypatch.setattr(integers, "is_quick", lambda job: job.exponent < 10_000)
    _, (row,) = run(device, exponent=40009, iterations=50)
    assert row.answer == f"{plain('prp', 40009, 50) % 2**64:016x}"
    assert row.detail["checked_against"] == "a second run in 2.25K words"

    advance = chains.Chain.advance
    monkeypatch.setattr(chains.Chain, "advance", lambda self, to: advance(self, to - (self.number.length == 2304)))
    _, (row,) = run(device, exponent=40009, iterations=50)
    assert (row.status, row.value) == ("failed", None)
    assert "differs from a second run" in row.reason


def test_a_damaged_kernel_fails_the_gate(device, tmp_path, monkeypatch):
    """Losing one carry leaves every word an integer, so the round-off shows nothing."""
    folder = shutil.copytree(chains.FOLDER, tmp_path / "mersenne")
    source = (folder / "columns.cl").read_text()
    assert "tagged(carries[m], tag)" in source
    damage = "tagged(run == 3 && unit == 1 && m == 2 ? 0 : carries[m], tag)"
    (folder / "columns.cl").write_text(source.replace("tagged(carries[m], tag)", damage))
    monkeypatch.setattr(transform, "FOLDER", folder)
    gate, (row,) = run(device, exponent=4423, iterations=50)
    assert (gate.status, row.status, row.value) == ("failed", "failed", None)
    assert "differs from Python's integers" in gate.reason


def test_round_off_near_a_half_is_a_failure(device):
    with pytest.raises(Failure, match=r"round-off of 0\.[45]\d* is too near 0\.5"):
        residue(chain_of(device, Job("prp", prime_below(45_800), 60, 2048)), 60)


@pytest.fixture
def laps(device, monkeypatch):
    job = Job.of("prp", 21701, 300)
    monkeypatch.setitem(jobs.PUBLISHED, ("prp", 21701, 300), integers.res64(integers.term(job)))
    chain = chain_of(device, job)
    return Laps(chain, job, print), chain, job


@pytest.mark.parametrize("launches", [1, 3, 4])
def test_timed_launches_end_on_the_published_residue(laps, launches):
    laps, _, job = laps
    laps.reset()
    for _ in range(launches):
        laps.launch()
    assert laps.check() == job.published


def test_a_launch_that_did_nothing_fails(laps):
    laps, _, _ = laps
    laps.launch()
    laps.check()
    laps.reset()
    with pytest.raises(Mismatch, match="is published"):
        laps.check()


def test_a_fault_in_an_earlier_lap_fails(laps):
    laps, chain, _ = laps
    laps.launch()
    chain.done += 2  # two iterations are lost
    chain.advance(200)
    laps.launch()
    laps.launch()
    with pytest.raises(Mismatch, match="the same residue every time"):
        laps.check()


def test_host_integers_match_plain_ones():
    rng = random.Random(7)
    for _ in range(300):
        exponent = rng.randint(2, 200)
        modulus = 2**exponent - 1
        for value in (rng.randint(-(1 << 3000), 1 << 3000), modulus * rng.randint(-3, 3) + rng.randint(-1, 1)):
            assert integers.reduced(value, exponent) == value % modulus
        digits = [rng.randint(-(1 << 43), 1 << 43) for _ in range(40)]
        starts = np.cumsum([rng.randint(8, 22) for _ in digits])
        wanted = sum(digit << int(start) for digit, start in zip(digits, starts, strict=True))
        assert integers.sum_of_powers(np.array(digits), starts) == wanted


@pytest.mark.parametrize("kib", [48, 64, 99, 163, 227, 2048])
def test_every_length_has_a_shape_that_fits(kib):
    for length in lengths.LENGTHS:
        shape = shapes.choose(length, SimpleNamespace(name="card", backend="cuda", shared_bytes=kib << 10))
        assert shape.length == length
        assert shape.columns.radices[0] % 2 == 0
        assert shape.pieces == 1 or kib < 227 or length > 52 << 20
        for tile in (shape.columns, shape.rows):
            assert tile.shared_bytes <= kib << 10
            assert tile.threads <= 256


def test_too_little_shared_memory_is_a_skip():
    with pytest.raises(Skip, match="too little shared memory"):
        shapes.choose(64 << 20, SimpleNamespace(name="card", backend="cuda", shared_bytes=16 << 10))


def test_lengths_follow_the_exponent_closely():
    assert [job.length for job in jobs.defaults(quick=False)] == [3 << 20, 5 << 20]
    rng = random.Random(1)
    for exponent in (*(rng.randint(20_000_000, 402143717) for _ in range(200)), lengths.MAX_EXPONENT):
        shortest, *longer = lengths.fitting(exponent)
        assert 15.5 < exponent / shortest < 19
        assert longer  # for the second run


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exponent": "57885163"}, r"exponent=57885163 is not prime: \d+ divides it"),
        ({"exponent": "49"}, "is not prime: 7"),
        ({"exponent": "1"}, "outside 2 to 1000000000"),
        ({"exponent": "1000000007"}, "outside 2 to 1000000000"),
        ({"exponent": "5e7"}, "not a whole number"),
        ({"exponent": "57885161", "length": "2.75M"}, "too short a transform for M57885161, which needs 3M words"),
        ({"exponent": "57885161", "length": "3.1M"}, "not on offer; the nearest are 3M and 3.25M"),
        ({"exponent": "57885161", "length": "999999999M"}, "the nearest are 60M and 64M"),
        ({"exponent": "57885161", "length": "long"}, "length=long is not a whole number"),
        ({"length": "3M"}, "needs --set exponent"),
        ({"test": "pm1"}, "none of prp, ll"),
        ({"iterations": "0"}, "iterations=0 is outside"),
    ],
)
def test_bad_input_is_refused_by_name(settings, message):
    with pytest.raises(GpubenchError, match=message):
        pack.validate(Settings(settings))


@pytest.mark.parametrize("length", ["3.25M", "3328k", " 3328 K", "3407872"])
def test_a_length_is_read_as_people_write_it(length):
    settings = Settings(exponent="57885161", test="LL", length=length)
    assert jobs.requested(settings, quick=True) == [replace(Job.of("ll", 57885161, 2000), length=13 << 18)]


def test_the_classic_suite_checks_its_settings_before_it_runs():
    with pytest.raises(GpubenchError, match="exponent=91 is not prime"):
        Request(suite="classic", set=("exponent=91",)).plan().validate()


@every_architecture
def test_it_compiles(arch):
    columns, rows = transform.sources(replace(shapes.choose(3 << 20, H100), pieces=2))
    compile_for(arch, *columns, kernels=["carry_columns", "to_words", "from_words", "note_lap"])
    compile_for(arch, *rows, kernels=["square_rows", "cut_rows", "join_rows"])
    compile_for(arch, vendor.SOURCE, vendor.DEFINES, kernels=["to_words", "from_words", "square_points", "note_lap"])


def test_a_geforce_is_not_planned_more_blocks_than_its_shared_memory_holds():
    shape = shapes.choose(4 << 20, SimpleNamespace(name="card", backend="cuda", shared_bytes=99 << 10))
    assert [(tile.resident, tile.threads) for tile in (shape.columns, shape.rows)] == [(1, 256)] * 2
