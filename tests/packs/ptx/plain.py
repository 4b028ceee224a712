"""Arithmetic, loads, stores, branches and barriers. Each takes a warp and an instruction, and may return a jump."""

import operator
import re
from functools import cache

import numpy as np

from tests.packs.ptx.machine import LANES, RANK_SHIFT, Fault, dtype_of

U = np.uint64
SIMPLE = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod,
    "lg2": np.log2, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos, "rcp": np.reciprocal,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
}  # fmt: skip


def simple(warp, it):
    to, *operands = it.operands
    warp.set(to, SIMPLE[it.name](*(warp.get(each, it.words[-1]) for each in operands)))


def mul(warp, it):
    to, a, b, *addend = it.operands
    if it.words[-1] == "f16x2":
        halves = [warp.get(each, "u32").view(np.float16) for each in (a, b)]
        return warp.set(to, (halves[0] * halves[1]).view(np.uint32))
    kind, wide = it.words[-1], it.words[-1][0] + str(2 * int(it.words[-1][1:]))
    a, b = warp.get(a, kind), warp.get(b, kind)
    if "wide" in it.words:
        product, kind = a.astype(dtype_of(wide)) * b, wide
    elif "hi" in it.words:
        product = (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
    else:
        product = a * b
    if "rz" in it.words:
        product = np.where(abs(product) > abs(a.astype(np.longdouble) * b), np.nextafter(product, 0 * a), product)
    result = product + warp.get(addend[0], kind) if addend else product
    if it.name == "madc":
        result = result + warp.get("carry", kind)
    if "cc" in it.words:
        warp.set("carry", result < product)
    return warp.set(to, result)


def dp4a(warp, it):
    assert it.words == ["u32", "u32"]
    a, b, c = (warp.get(each, "u32") for each in it.operands[1:])
    products = a.view(np.uint8).astype(np.uint32) * b.view(np.uint8)
    warp.set(it.operands[0], products.reshape(32, 4).sum(1, np.uint32) + c)


def shift(warp, it):
    a, by = warp.get(it.operands[1], it.words[0]), warp.get(it.operands[2], "u32")
    warp.set(it.operands[0], (np.left_shift if it.name == "shl" else np.right_shift)(a, by.clip(0, 64).astype(a.dtype)))


def _words(warp, operands):
    return [warp.get(each, "u32").astype(U) for each in operands]


def shf(warp, it):
    low, high, by = _words(warp, it.operands[1:])
    both, by = high << U(32) | low, by % U(32) if "wrap" in it.words else by.clip(0, 32)
    warp.set(it.operands[0], (both << by >> U(32) if "l" in it.words else both >> by).astype(np.uint32))


def prmt(warp, it):
    low, high, choice = _words(warp, it.operands[1:])
    choice = choice[:, None] >> np.arange(0, 16, 4, U)
    picked = (high << U(32) | low).view(np.uint8).reshape(32, 8)[LANES[:, None], choice % U(8)]
    warp.set(it.operands[0], np.where(choice & U(8), (picked >> 7) * np.uint8(255), picked).view(np.uint32)[:, 0])


def lop3(warp, it):
    inputs, table = [warp.get(each, "u32") for each in it.operands[1:4]], warp.one(it.operands[4])
    result = np.zeros(32, np.uint32)
    for row in (row for row in range(8) if table >> row & 1):
        result |= np.bitwise_and.reduce([x if row & 4 >> i else ~x for i, x in enumerate(inputs)])
    warp.set(it.operands[0], result)


def bfe(warp, it):
    a, start, length = (warp.get(each, it.words[0]) for each in it.operands[1:])
    spare = 8 * a.itemsize - length
    warp.set(it.operands[0], a << spare - start >> spare)


def bfi(warp, it):
    part, base, start, length = (warp.get(each, it.words[0]) for each in it.operands[1:])
    field = (1 << length) - 1 << start
    warp.set(it.operands[0], base & ~field | part << start & field)


def setp(warp, it):
    to, a, b = it.operands
    a, b = warp.get(a, it.words[-1]), warp.get(b, it.words[-1])
    how = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(it.words[0], it.words[0])
    unordered = (a != a) | (b != b)
    result = getattr(operator, how[:2])(a, b)
    warp.set(to, result | unordered if how.endswith("u") else result & ~unordered)


def selp(warp, it):
    to, a, b, choice = it.operands
    warp.set(to, np.where(warp.bits(choice), warp.bits(a), warp.bits(b)))


def mov(warp, it):
    (to, source), kind = it.operands, it.words[-1]
    if isinstance(source, list):
        parts = [warp.get(each, f"b{int(kind[1:]) // len(source)}") for each in source]
        warp.set(to, np.stack(parts, 1).view(dtype_of(kind))[:, 0])
    elif isinstance(to, list):
        _spread(warp, to, warp.get(source, kind).view(f"u{int(kind[1:]) // 8 // len(to)}").reshape(32, -1))
    else:
        warp.set(to, warp.bits(source) != 0 if kind == "pred" else warp.get(source, kind))


def _spread(warp, registers, columns):
    for register, column in zip(registers, columns.T, strict=True):
        warp.set(register, np.ascontiguousarray(column))


def widen(bits, kind):
    return bits.view(np.float16).astype(np.float32) if kind == "f16" else (bits.astype("u4") << 16).view(np.float32)


def narrow(values, kind):
    bits = values.view(np.uint32)
    return (
        values.astype(np.float16).view("u2") if kind == "f16" else (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("u2")
    )


def cvt(warp, it):
    (to, *sources), (*modes, kind, source_kind) = it.operands, it.words
    if set(modes) - {"rn"}:
        raise NotImplementedError(it.text)
    if source_kind in ("f16", "bf16"):
        warp.set(to, widen(warp.get(sources[0], "u16"), source_kind))
    elif "f16" in kind:
        halves = [narrow(warp.get(each, source_kind), kind.removesuffix("x2")) for each in sources[::-1]]
        warp.set(to, np.stack(halves, 1).view(f"u{2 * len(halves)}")[:, 0])
    else:
        warp.set(to, warp.get(sources[0], source_kind).astype(dtype_of(kind)))


def locate(warp, address, size, shared):
    """The memory, and where the active lanes' bytes lie in it."""
    if shared:
        return warp.block.locate(warp.get(address[0], "u32").astype(np.int64)[warp.mask], size)
    return warp.block.cluster.memory.locate(warp.get(address[0])[warp.mask], size)


@cache
def _access(words):
    vector = next((int(word[1:]) for word in words if re.fullmatch(r"v\d", word)), 1)
    return dtype_of(words[-1]), vector, any(word.startswith("shared") for word in words)


def ld(warp, it):
    (to, address, *_), (dtype, vector, shared) = it.operands, _access(tuple(it.words))
    memory, index = locate(warp, address, dtype.itemsize * vector, shared)
    values = np.zeros((32, vector), dtype)
    values[warp.mask] = memory[index].view(dtype)
    _spread(warp, to if isinstance(to, list) else [to], values.astype(np.int64) if dtype.kind == "i" else values)


def st(warp, it):
    (address, source, *_), (dtype, vector, shared) = it.operands, _access(tuple(it.words))
    memory, index = locate(warp, address, dtype.itemsize * vector, shared)
    values = np.stack([warp.get(each, it.words[-1]) for each in (source if isinstance(source, list) else [source])], 1)
    memory[index] = values[warp.mask].view(np.uint8)
    warp.unfenced |= shared


def atom(warp, it):
    (*to, address, source), (dtype, _, shared) = it.operands, _access(tuple(it.words))
    memory, index = locate(warp, address, dtype.itemsize, shared)
    operation, before = next(SIMPLE[word] for word in it.words if word in SIMPLE), np.zeros(32, dtype)
    for lane, place in zip(LANES[warp.mask], index, strict=True):
        before[lane] = memory[place].view(dtype)[0]
        memory[place] = operation(before, warp.get(source, it.words[-1]))[lane : lane + 1].view(np.uint8)
    for register in to:
        warp.set(register, before)


def shfl(warp, it):
    to, source, b, c, members = it.operands
    warp.converge(members)
    b, c = warp.get(b) % 32, warp.get(c)
    segment = c >> 8 & 31
    bound = LANES & segment | c & 31 & ~segment
    lane = {"up": LANES - b, "down": LANES + b, "bfly": LANES ^ b, "idx": LANES & segment | b & ~segment}[it.words[1]]
    inside = lane >= bound if "up" in it.words else lane <= bound
    for register, value in zip(to.split("|"), (warp.bits(source)[np.where(inside, lane, LANES)], inside), strict=False):
        warp.set(register, value)


def bar(warp, it):
    if "warp" in it.words:
        return warp.converge(it.operands[0])
    warp.converge()
    if "cluster" in it.words:
        return warp.arrive("cluster") if "arrive" in it.words else warp.wait("cluster", warp.block.cluster.warps)
    if len(it.operands) > 1 or "sync" not in it.words:
        raise NotImplementedError(it.text)
    if warp.waiting is not it:
        warp.arrive("block")
        warp.waiting = it
    warp.wait("block", warp.block.warps)
    warp.waiting = None
    return None


def mapa(warp, it):
    to, address, rank = it.operands
    if (warp.get(rank, "u32")[warp.mask] >= len(warp.block.cluster.blocks)).any():
        raise Fault("no block of the cluster has this rank")
    warp.set(to, warp.get(address, "u32") % (1 << RANK_SHIFT) | warp.get(rank, "u32") << RANK_SHIFT)


def fence(warp, it):
    warp.unfenced &= "proxy" not in it.words


OPERATIONS = dict.fromkeys(SIMPLE, simple) | {
    **{each.__name__: each for each in (mul, dp4a, shf, prmt, lop3, bfe, bfi, setp, selp, mov, cvt)},
    **{each.__name__: each for each in (ld, st, atom, shfl, bar, mapa, fence)},
    "mad": mul,
    "madc": mul,
    "pmevent": lambda warp, it: None,
    "shl": shift,
    "shr": shift,
    "cvta": mov,
    "red": atom,
    "barrier": bar,
    "bra": lambda warp, it: it.operands[0],
    "ret": lambda warp, it: -1,
}
