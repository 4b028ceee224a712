"""Version 1's kernel for Hopper, which is CUDA only: its PTX runs on the pretend card."""

import importlib

import numpy as np
import pytest

pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")

from gpubench.harness.backends import registry
from gpubench.harness.pack import MIB
from gpubench.packs.igneumhash import reference, vectors
from gpubench.packs.igneumhash.igneum import HEADERS
from gpubench.packs.igneumhash.output import EVERY_HASH, Output
from tests.packs.ptx.card import Card

v1 = importlib.import_module("gpubench.packs.igneum-v1.v1")


def hashes(card, puzzle, table, first, count):
    """With the leads of the 32 nonces after them."""
    shape = puzzle.warp_shape(CALL_CHAIN=0)  # the interpreter has no calls
    output, nonces = Output(card, count + 32), range(first, first + count)
    output.search(
        shape.kernel(puzzle.compile(card, shape)), shape, table, puzzle.job(vectors.HEADER), nonces, EVERY_HASH
    )
    return [output.hashes(index) for index in range(count)], output.leads(count, 32)


def test_every_thread_gives_the_references_hash():
    puzzle, card, nonces = v1.V1(1, 1), Card("sm_90"), range(2**32 - 20, 2**32 + 17)
    table = card.upload(puzzle.build_table(registry.choose("opencl").first.device).read(np.uint32))
    got, after = hashes(card, puzzle, table, nonces.start, len(nonces))
    assert got == puzzle.reference(vectors.HEADER, nonces)
    assert set(after) == {0xFF}
    assert card.counts["bank conflicts"] == 0


def items_read(card, puzzle, monkeypatch):
    """A dataset that holds only what the public vectors read."""
    table, items = card.alloc(puzzle.table_bytes), reference.items

    def stored(params, epoch, indices):
        found = items(params, epoch, indices)
        for index, item in zip(indices.tolist(), found, strict=True):
            table.write(item, index * item.size)
        return found

    monkeypatch.setattr(reference, "items", stored)
    puzzle.reference(vectors.HEADER, vectors.NONCES)
    return table


@pytest.mark.slow
def test_it_gives_the_public_vectors(monkeypatch):
    puzzle, card = v1.V1(1024, 32), Card("sm_90", nbytes=1040 * MIB)
    table = items_read(card, puzzle, monkeypatch)
    for nonce, wanted in puzzle.public.items():
        place = nonce % 29
        assert hashes(card, puzzle, table, nonce - place, place + 1)[0][-1] == wanted


def test_the_remainder_by_seven_is_right_for_every_sum_of_bytes():
    # The first 2041 words have each sum that the weights 1, 4, 2 and 1 can give.
    sums = np.arange(2041)
    fours = np.minimum(sums // 4, 255)
    twos = np.minimum((sums - 4 * fours) // 2, 255)
    ones = np.minimum(sums - 4 * fours - 2 * twos, 255)
    words = ones | fours << 8 | twos << 16 | sums - 4 * fours - 2 * twos - ones << 24
    words = np.append(words, np.random.default_rng(7).integers(2**32, size=1031)).astype(np.uint32)
    kernel = """KERNEL far(const u32 *words, u32 *out) {
        for (u32 lane = 0; lane < 8; lane++) out[8 * global_id() + lane] = add_remainder(lane + 1, words[global_id()]);
    }"""
    card = Card("sm_90")
    out, source = card.alloc(32 * words.size), [*HEADERS, v1.HERE / "round-v1.h", kernel]
    card.compile(source, {"ITEM_BYTES": 128, "COMPACT": 1}).kernel("far")(words.size // 32, 32, card.upload(words), out)
    assert (out.read(np.uint32).reshape(-1, 8) % 8 == (words[:, None] % 7 + np.arange(1, 9)) % 8).all()
