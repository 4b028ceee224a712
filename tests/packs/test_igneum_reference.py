"""The host references, against the public vectors and their own definitions."""

import importlib
import json
import random
from itertools import groupby

import numpy as np
import pytest
from blake3 import blake3

from gpubench.packs.hourly import hourly, hourly_reference
from gpubench.packs.igneumhash import reference, search, vectors

v15 = importlib.import_module("gpubench.packs.igneum-v15.v15")
HASH_FILES = ["v1-nonce-boundary", "v15-nonce-boundary", "v15-transitions"]


def published(shared_data, name):
    return json.loads((shared_data / "igneumhash" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", HASH_FILES)
def test_the_reference_gives_the_public_hashes(shared_data, name):
    file = published(shared_data, name)
    params = reference.Params(*(file["params"][key] for key in ("version", "dataset_mib", "cache_mib")))
    assert len(file["vectors"]) >= 13
    for (height, header), group in groupby(file["vectors"], lambda row: (row["height"], row["header"])):
        rows = list(group)
        epoch, period = height // reference.EPOCH_BLOCKS, height // reference.PERIOD_BLOCKS
        got = reference.hashes(params, epoch, period, bytes.fromhex(header), [int(row["nonce"]) for row in rows])
        assert [each.hex() for each in got] == [row["hash"] for row in rows]


def test_the_reference_gives_the_public_epoch_keys_and_caches(shared_data):
    rows = published(shared_data, "v1-dataset")["vectors"]
    assert [vectors.V1.epoch_key(row["epoch"]).hex() for row in rows] == [row["E"] for row in rows]
    for row in rows[:2]:
        assert blake3(reference.cache(vectors.V1, row["epoch"])[:-1].tobytes()).hexdigest() == row["cache_digest"]


def test_the_gates_figures_are_the_public_ones(shared_data):
    figures = {}
    for file in (published(shared_data, name) for name in HASH_FILES):
        for row in file["vectors"]:
            if row["height"] < reference.EPOCH_BLOCKS:
                period = row["height"] // reference.PERIOD_BLOCKS
                figures[file["params"]["version"], period, row["header"], int(row["nonce"])] = row["hash"]
    for (params, period), hashes in vectors.HASHES.items():
        assert hashes == {nonce: figures[params.version, period, vectors.HEADER.hex(), nonce] for nonce in hashes}
    assert tuple(vectors.HASHES[vectors.V1, 0]) == tuple(vectors.HASHES[vectors.V15, 0]) == vectors.NONCES
    first = published(shared_data, "v1-dataset")["vectors"][0]
    assert vectors.CACHE_DIGESTS[vectors.V1] == first["cache_digest"]
    assert vectors.DATASET_DIGESTS[vectors.V1] == first["dataset_digest"]


def test_the_pinned_period_of_v15_is_held_to_its_public_vector():
    lines = list(search.check_reference(v15.V15(4096, 64, period=v15.PERIOD)))
    assert lines == ["the host reference gives 1 of 1 public vectors"]


def fewest_distinct_addresses(period, draws):
    state = np.random.default_rng(1).integers(0, 2**32, (32, draws), np.uint32)
    for name, to, a, b, imm in reference.program(period):
        state[to] = reference.operate(name, state[a], state[b], imm)
    return min(len(np.unique(each)) for each in state[::8] & np.uint32(vectors.V15.items - 1))


def test_the_pinned_period_of_v15_spreads_its_reads():
    draws, items = 1 << 18, vectors.V15.items
    uniform = -items * np.expm1(-draws / items)
    assert fewest_distinct_addresses(v15.PERIOD, draws) == pytest.approx(uniform, rel=0.001)
    assert fewest_distinct_addresses(0, draws) < 0.9 * uniform
    assert fewest_distinct_addresses(5, draws) == 1


def hourly_by_the_book(hour, dataset_mib, header, nonce):
    """docs/suites/igneum.md, in plain integers."""

    def f(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    def diffuse():
        for j in range(16):
            r[j % 8] = f((r[j % 8] + r[(j + 7) % 8] + 0x9E3779B1) % 2**32)

    def word(data, at):
        return int.from_bytes(data[at : at + 4], "little")

    keys = blake3(b"gpubench/hourly/keys" + hour.to_bytes(8, "little")).digest(8)
    stream = blake3(b"gpubench/hourly/program" + hour.to_bytes(8, "little")).digest(512)
    r = [word(header, 4 * k) ^ (nonce >> 32 * k) % 2**32 for k in range(8)]
    diffuse()
    for step in range(128):
        index = r[step % 8] % (dataset_mib << 18)
        r[(step + 1) % 8] = (r[(step + 1) % 8] + f((f(index ^ word(keys, 0)) + word(keys, 4)) % 2**32)) % 2**32
        for j in range(4 * (step % 16), 4 * (step % 16) + 4):
            q = stream[8 * j : 8 * j + 8]
            d, s, c = q[1] % 8, r[(q[1] + 1 + q[2] % 7) % 8], word(q, 4) | 1
            x = (s << q[3] % 32 | s >> 32 - q[3] % 32) % 2**32
            r[d] = [r[d] + x + c, r[d] - x - c, r[d] ^ x ^ c, r[d] * c + x][q[0] % 4] % 2**32
    diffuse()
    return b"".join(each.to_bytes(4, "little") for each in r)


def test_the_hourly_reference_follows_the_written_definition():
    draw = random.Random(7)
    for _ in range(10):
        hour, size, header, nonce = (
            draw.getrandbits(31),
            1 << draw.randrange(15),
            draw.randbytes(32),
            draw.getrandbits(64),
        )
        assert hourly_reference.trace(hour, size, header, [nonce])[0] == [hourly_by_the_book(hour, size, header, nonce)]


def test_the_docs_give_the_pinned_hours_hash(checkout):
    assert hourly_by_the_book(hourly.HOUR, 1024, bytes(32), 0).hex() in (checkout / "docs/suites/igneum.md").read_text()


def sigmas(values, bins):
    """How far a chi-squared test lies from its mean."""
    counts = np.bincount(values.ravel(), minlength=bins)
    chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(chi_squared - (bins - 1)) / (2 * (bins - 1)) ** 0.5


@pytest.mark.parametrize("hour", [hourly.HOUR, 0, 1, 2**31 - 1])
def test_hourlys_addresses_are_uniform(hour):
    _, loads = hourly_reference.trace(hour, 1024, vectors.HEADER, range(8192))
    assert loads.shape == (8192, 128)
    for shift in (0, 8, 16):
        assert sigmas(loads >> shift & 0xFFF, 4096) < 5
    assert max(sigmas(each >> 22, 64) for each in loads.T) < 6  # no single load is narrow
    assert sigmas((loads[1:] ^ loads[:-1]) >> 16, 4096) < 5  # nor do a warp's threads read near each other
    assert sigmas((loads[:, 1:] ^ loads[:, :-1]) >> 16, 4096) < 5
    words = 1 << 28
    assert len(np.unique(loads)) == pytest.approx(-words * np.expm1(-loads.size / words), abs=250)


def test_each_of_hourlys_loads_waits_for_the_one_before(monkeypatch):
    real = hourly_reference.dataset
    _, plain = hourly_reference.trace(hourly.HOUR, 1024, vectors.HEADER, range(127))
    steps = iter(range(128))
    # Nonce n gets another word at its load n.
    spoil = lambda hour, indices: real(hour, indices) + (np.arange(127) == next(steps)) * np.uint32(0x12345679)  # noqa: E731
    monkeypatch.setattr(hourly_reference, "dataset", spoil)
    _, changed = hourly_reference.trace(hourly.HOUR, 1024, vectors.HEADER, range(127))
    assert (plain != changed).argmax(axis=1).tolist() == list(range(1, 128))
