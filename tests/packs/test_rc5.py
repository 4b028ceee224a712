import json
import random
import struct

import numpy as np
import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.backends import registry
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Context, Measurement, Mismatch, Settings
from gpubench.harness.spec.request import PACKS, Request
from gpubench.packs.rc5 import cipher, pack, search
from tests.packs.compiling import compile_for, every_architecture

FOLDER = PACKS / "rc5"
RSA = {"plaintext": "53a63c3ff37af12f", "ciphertext": "5a282d562a85b72f"}


@pytest.fixture(scope="module")
def device():
    return registry.choose("opencl").first.device


@pytest.fixture(scope="module")
def published(shared_data):
    return json.loads((shared_data / "known-answers.json").read_text())["rc5_32_12_9"]


def plain_encrypt(key, block):
    """Rivest's description, in Python's own numbers."""

    def rotate(x, bits):
        return (x % 2**32 * (2**32 + 1) << bits % 32 >> 32) % 2**32

    words = list(struct.unpack("<3I", key.to_bytes(9, "big") + bytes(3)))
    table = [0xB7E15163 + i * 0x9E3779B9 for i in range(26)]
    a = b = 0
    for k in range(78):
        a = table[k % 26] = rotate(table[k % 26] + a + b, 3)
        b = words[k % 3] = rotate(words[k % 3] + a + b, a + b)
    a, b = (word + entry for word, entry in zip(struct.unpack("<2I", block), table, strict=False))
    for i in range(2, 26):
        a, b = b, rotate(a ^ b, b) + table[i]
    return struct.pack("<2I", a % 2**32, b % 2**32)


def run(device, folder=FOLDER, **settings):
    (case,) = pack.cases(Context(device, folder, "quick", Settings(settings)))
    trial = Trial(case, Bench(device))
    return trial.gate(), list(trial.measure(Pace(0.001, 1, exact_samples=True)))


def found(device, core, job, log=print):
    finder = search.Search(device, log)
    finder.poison()
    finder.launch(pack.program(Context(device, FOLDER), core).kernel("search"), core.threads, job)
    return finder.keys(job)


@pytest.mark.parametrize("encrypt", [cipher.encrypt, plain_encrypt])
def test_the_host_gives_the_whole_published_message(published, encrypt):
    contest = published["rsa_pseudo_contest"]
    message = contest["plaintext_ascii"].encode() + bytes.fromhex(contest["padding"])
    chain = bytes.fromhex(contest["iv"])
    for at in range(0, len(message), 8):
        block = bytes(x ^ y for x, y in zip(message[at : at + 8], chain[-8:], strict=True))
        chain += encrypt(int(contest["key"], 16), block)
    assert chain[8:].hex() == contest["ciphertext"]


def test_the_device_finds_every_known_key(device, published):
    for vector in published["generated"]:
        key = int(vector["key"], 16)
        start = min(max(key - 300, 0), cipher.KEYS - 600)
        job = search.Job(bytes.fromhex(vector["input"]), bytes.fromhex(vector["output"]), start, 600)
        assert found(device, pack.DEFAULT, job) == [key]


def test_the_host_equals_plain_python_on_random_keys():
    chance = random.Random(1)
    for _ in range(20):
        start, block = chance.getrandbits(71), chance.randbytes(8)
        offsets = [chance.getrandbits(chance.randrange(1, 49)) for _ in range(10)]
        rows = cipher.encrypt_range(start, np.array(offsets, np.uint64), block)
        assert [row.tobytes() for row in rows] == [plain_encrypt(start + offset, block) for offset in offsets]


@pytest.mark.parametrize("core", pack.QUICK_CORES, ids=lambda core: core.name)
def test_a_random_key_is_found_in_its_range_and_in_no_other(device, core):
    chance = random.Random(core.name)
    for _ in range(12):
        count, carry = chance.randrange(1, 1 << chance.randrange(1, 16)), 8 * chance.randrange(9)
        start = (chance.getrandbits(71) + 2**64 >> carry << carry) - chance.randrange(count)
        key, block = start + chance.randrange(count), chance.randbytes(8)
        texts = (block, plain_encrypt(key, block))
        assert found(device, core, search.Job(*texts, start, count)) == [key]
        assert found(device, core, search.Job(*texts, key + 1, count)) == []
        assert found(device, core, search.Job(*texts, key - count, count)) == []


def test_a_long_search_joins_its_launches_and_reports_progress(device, monkeypatch):
    monkeypatch.setitem(search.LAUNCH_KEYS, device.info.kind, 1 << 14)
    lines, start, count = [], 2**40 - 77, 200_000
    key = start + count - 1
    assert found(device, pack.DEFAULT, search.Job.plant(key, start, count), lines.append) == [key]
    assert len(lines) == 1 and "65.5%" in lines[0]


def test_the_benchmark_names_its_default_and_fastest_cores(device, monkeypatch):
    monkeypatch.setitem(pack.COUNT, "cpu", 1 << 16)
    gate, rows = run(device)
    assert gate.status == "ok"
    own = {row.variant: row for row in rows if row.role == "own"}
    assert list(own) == [core.name for core in pack.QUICK_CORES]
    assert {row.answer for row in own.values()} == {"c90c0353c0d4e1fe85"}
    for row in rows:
        row.backend = "opencl"
    default, fastest, gain = pack.derive(Context(device, FOLDER), rows)
    assert (default.variant, default.value) == (pack.DEFAULT.name, own[pack.DEFAULT.name].value)
    assert fastest.value == own[fastest.variant].value == max(row.value for row in own.values())
    assert gain.status == "skipped" and "only CUDA" in gain.reason


def test_a_driver_that_refuses_the_old_target_costs_only_that_row(device, monkeypatch):
    program = pack.program
    monkeypatch.setitem(pack.COUNT, "cpu", 1 << 16)
    monkeypatch.setattr(pack, "QUICK_CORES", [pack.DEFAULT])
    monkeypatch.setattr(pack, "_oldest_target", lambda context: "sm_50")
    monkeypatch.setattr(pack, "program", lambda *how: device.compile("refused") if how[2:] else program(*how))
    _, rows = run(device)
    assert [(row.variant, row.status) for row in rows] == [(pack.DEFAULT.name, "ok"), (pack.OLDEST, "skipped")]


def test_the_gain_compares_one_core_with_itself(device):
    rows = [
        Measurement(stage="", pack="", case=pack.BENCHMARK, backend="opencl", status="ok", variant=name, value=value)
        for name, value in [(pack.DEFAULT.name, 3.0), ("another core", 9.0), (pack.OLDEST, 2.0)]
    ]
    assert list(pack.derive(Context(device, FOLDER), rows))[-1].value == 1.5


@pytest.mark.parametrize(
    ("settings", "answer"),
    [
        ({**RSA, "start": "0xC90C0353C0D4E1F000 ", "count": "2^12"}, "c90c0353c0d4e1fe85"),
        ({**RSA, "start": "c90c0353c0d4e1fe85", "count": "1"}, "c90c0353c0d4e1fe85"),
        ({**RSA, "start": "c90c0353c0d4e1fe86", "count": "5000"}, None),
        ({"start": "ffffffffffffffff00"}, "ffffffffffffffffff"),
    ],
)
def test_a_users_search_answers_with_its_key(device, settings, answer):
    _, (row,) = run(device, **settings)
    assert (row.case, row.status, row.answer, row.detail["launches"]) == ("search", "ok", answer, 1)
    assert ("no key" in row.detail.get("note", "")) == (answer is None)


def test_half_a_match_is_not_the_key(device):
    job = search.Job(search.RSA_PLAINTEXT, search.RSA_CIPHERTEXT[:4] + bytes(4), search.RSA_KEY - 5, 10)
    assert found(device, pack.DEFAULT, job) == []


@pytest.mark.parametrize(
    ("good", "bad", "reason"),
    [
        ("0x9e3779b9u", "0x9e3779b8u", "first ciphertext word"),
        ("(prefix + group)", "(prefix >> 32 << 32 | (u32)(prefix + group))", "first ciphertext word"),
        ("number >= end", "number + 1 >= end", "near misses"),
        # This one passes the gate and finds the planted key.
        ("group << 8 >= end", "group << 8 >= end || (group >= 1024 && group < 1536)", "near misses"),
    ],
    ids=["constant", "no carry", "a key short", "skips work"],
)
def test_a_damaged_kernel_gets_no_figure(device, tmp_path, monkeypatch, good, bad, reason):
    monkeypatch.setattr(pack, "DEFAULT", pack.Core(1, 64))
    text = (FOLDER / "search.cl").read_text()
    assert good in text
    (tmp_path / "search.cl").write_text(text.replace(good, bad))
    _, (row,) = run(device, tmp_path, count="2^19")
    assert (row.status, row.value, row.detail["mismatch"]) == ("failed", None, True)
    assert reason in row.reason


def test_the_check_needs_a_launch_and_the_planted_key(device):
    job = search.Job(search.RSA_PLAINTEXT, bytes(8), 0, 100, planted=7)
    with pytest.raises(Mismatch, match="planted key 000000000000000007"):
        found(device, pack.DEFAULT, job)
    finder = search.Search(device, print)
    finder.poison()
    with pytest.raises(Mismatch):
        finder.keys(job)


@pytest.mark.parametrize(
    ("pairs", "reason"),
    [
        ("start=c90c", "start=c90c is not 18 hex digits"),
        ("plaintext=53a63c3ff37af1 ciphertext=5a282d562a85b72f", "plaintext=53a63c3ff37af1 is not 16 hex"),
        ("plaintext=53a63c3ff37af12f ciphertext=5a282d562a85b72g", "ciphertext=5a282d562a85b72g is not 16 hex"),
        ("ciphertext=5a282d562a85b72f", "needs both"),
        ("start=ffffffffffffffff00 count=257", r"past 2\^72: only 256 keys"),
        ("count=2^73", r"past 2\^72"),
        ("count=2^49", r"limit of 2\^48"),
        ("count=0", "count=0"),
        ("count=1e9", "not a whole number"),
    ],
)
def test_bad_input_is_refused_without_a_device(pairs, reason):
    with pytest.raises(GpubenchError, match=reason):
        Request(pack="rc5", set=tuple(pairs.split())).plan().validate()


@every_architecture
def test_every_core_compiles(arch):
    for pipes, pinned in {(core.pipes, True) for core in pack.CORES} | {(pack.DEFAULT.pipes, False)}:
        defines = {"PIPES": pipes, "THREADS": 256, "PINNED": pinned, "MAX_HITS": search.MAX_HITS}
        compile_for(arch, FOLDER / "search.cl", defines, kernels=["search"])
