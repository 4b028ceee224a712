"""The matrix cores' instructions, with the layouts of the PTX manual."""

import re
from functools import cache

import numpy as np

from tests.packs.ptx.copies import swizzled
from tests.packs.ptx.machine import LANES, Fault
from tests.packs.ptx.plain import locate, widen

GROUP, MEMBER = LANES[:, None] // 4, LANES[:, None] % 4


def _shape(it):
    return map(int, next(filter(None, (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", word) for word in it.words))).groups())


def _values(warp, registers, kind):
    """A row for each lane."""
    bits = np.stack([warp.bits(each) for each in registers], 1)
    if kind in ("f16", "bf16"):
        return widen(bits.astype(np.uint32).view(np.uint16), kind)
    return bits.view(np.float64) if kind == "f64" else bits.astype(np.uint32).view(np.float32)


@cache
def _in_c(count):
    i = np.arange(count)
    return GROUP + i // 2 % 2 * 8, i // 4 * 8 + 2 * MEMBER + i % 2


@cache
def _in_a(count, each):
    i = np.arange(count)
    return GROUP + i // each % 2 * 8, (i // each // 2 * 4 + MEMBER) * each + i % each


@cache
def _in_b(count, each):
    i = np.arange(count)
    return (i // each * 4 + MEMBER) * each + i % each, GROUP + 0 * i


def _add(warp, to, product, before):
    sums = (product[_in_c(len(to))] + before).astype(before.dtype)
    warp.registers |= zip(to, np.ascontiguousarray(sums.view(f"u{sums.itemsize}").T, np.uint64), strict=True)


def mma(warp, it):
    warp.converge()
    (m, n, k), (to, *inputs), kinds = _shape(it), it.operands, it.words[-3:]
    a_values, b_values, before = (_values(warp, *pair) for pair in zip(inputs, kinds, strict=True))
    a, b, each = np.empty((m, k)), np.empty((k, n)), 1 if kinds[0] == "f64" else 2
    a[_in_a(a_values.shape[1], each)], b[_in_b(b_values.shape[1], each)] = a_values, b_values
    _add(warp, to, a @ b, before)


def _squares(warp, it, address, count):
    """For each lane and square of 8 x 8, where its two entries lie. Lane 8 s + r names row r of square s."""
    warp.converge()
    shared, index = locate(warp, address, 16, True)
    squares = (index[: 8 * count, ::2] // 2).reshape(count, 8, 8)
    squares = squares.transpose(0, 2, 1) if "trans" in it.words else squares
    return shared.view(np.uint16), squares.reshape(count, 32, 2)


def ldmatrix(warp, it):
    to, address = it.operands
    shared, index = _squares(warp, it, address, len(to))
    for register, pairs in zip(to, shared[index], strict=True):
        warp.set(register, np.ascontiguousarray(pairs).view(np.uint32)[:, 0])


def stmatrix(warp, it):
    address, sources = it.operands
    shared, index = _squares(warp, it, address, len(sources))
    shared[index] = np.stack([warp.get(each, "u32") for each in sources])[..., None].view(np.uint16)
    warp.unfenced = True


@cache
def _described(descriptor, first, count, transposed):
    """Indices of 16-bit entries, for `count` rows of A or columns of B, 16 deep."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    width = {1: 128, 2: 64, 3: 32}[descriptor >> 62]
    i, k = np.mgrid[first : first + count, :16]
    if transposed:
        offsets = 2 * i % width + 2 * i // width * leading + k % 8 * width + k // 8 * stride
    else:
        offsets = 2 * k + i % 8 * width + i // 8 * stride
    return swizzled(start + offsets, width) // 2


def wgmma(warp, it):
    warp.converge()
    if "commit_group" in it.words:
        warp.commit("wgmma")
    elif "wait_group" in it.words:
        warp.finish("wgmma", warp.one(it.operands[0]))
    elif "mma_async" in it.words:
        (_, n, _), (to, a, b, keep, *signs, a_transposed, b_transposed) = _shape(it), it.operands
        assert signs == ["1", "1"]
        a = _described(warp.one(a, "u64"), warp.number % 4 * 16, 16, a_transposed == "1")
        b = _described(warp.one(b, "u64"), 0, n, b_transposed == "1")
        shared, both = warp.block.shared.view(np.uint16), np.concatenate([a, b])
        bits = shared[both]
        values, before = widen(bits, it.words[-1]).astype(np.float64), _values(warp, to, "f32")
        _add(warp, to, values[:16] @ values[16:].T, before if warp.one(keep) else np.zeros_like(before))

        def end():
            if not np.array_equal(shared[both], bits):
                raise Fault("an operand of wgmma changed while it was being read")

        warp.open["wgmma"].append(end)


OPERATIONS = {each.__name__: each for each in (mma, ldmatrix, stmatrix, wgmma)}
