"""Asynchronous copies and their barriers. A copy's target is poisoned when it starts, and written when it must be."""

from dataclasses import dataclass

import numpy as np

from tests.packs.ptx.machine import POISON, RANK_SHIFT, Fault, Wait
from tests.packs.ptx.plain import locate

OFFSET = (1 << RANK_SHIFT) - 1


def encode(data_type, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    """cuTensorMapEncodeTiled's documented limits, for 16-bit matrices. The layout of the 128 bytes is our own."""
    sizes, strides, box, steps = ([int(each) for each in part] for part in (sizes, strides, box, steps))
    assert (rank, len(sizes), len(strides), len(box), steps, interleave, fill) == (2, 2, 1, 2, [1, 1], 0, 0)
    assert data_type.name.endswith("16") and address % 16 == strides[0] % 16 == 0 and strides[0] >= 2 * sizes[0]
    assert 2 * box[0] == 16 << swizzle and box[1] <= 256
    return np.array([address, *sizes, *strides, *box, *[0] * 10], np.int64)


def swizzled(addresses, width):
    """The hardware permutes the chunks of a row of `width` bytes by the number of its line of 128."""
    return addresses ^ (addresses >> 7) % (width // 16) << 4


@dataclass
class Barrier:
    expected: int
    arrived: int = 0
    due_bytes: int = 0
    phase: int = 0

    def count(self, arrivals, nbytes):
        self.arrived, self.due_bytes = self.arrived + arrivals, self.due_bytes + nbytes
        if self.arrived > self.expected:
            raise Fault("a barrier has more arrivals than it expects")
        if self.arrived == self.expected and not self.due_bytes:
            self.arrived, self.phase = 0, self.phase + 1


def barrier_at(cluster, address):
    try:
        return cluster.block_at(address).barriers[address & OFFSET]
    except KeyError:
        raise Fault("no barrier was made at this address") from None


def mbarrier(warp, it):
    cluster, action = warp.block.cluster, it.words[0]
    address, *rest = it.operands[action not in ("init", "inval") :]
    for address in warp.get(address[0], "u32")[warp.mask].tolist():  # noqa: B020
        if "shared::cluster" not in it.words:
            warp.block.locate(np.array([address]), 8)
        if action == "init":
            warp.block.barriers[address & OFFSET] = Barrier(warp.one(rest[0]))
        elif action == "arrive":
            barrier_at(cluster, address).count(1, warp.one(rest[0]) if "expect_tx" in it.words else 0)
        elif action == "try_wait":
            if barrier_at(cluster, address).phase % 2 == warp.one(rest[0], "u32"):
                raise Wait
            warp.set(it.operands[0], warp.mask)
            break
        else:
            del warp.block.barriers[address & OFFSET]


def cp(warp, it):
    kind = "bulk" if "bulk" in it.words else "copies"
    if "commit_group" in it.words:
        warp.commit(kind)
    elif "wait_group" in it.words:
        warp.finish(kind, warp.one(it.operands[0]))
    elif kind == "copies":
        to, source, size, *given = it.operands
        shared, index = locate(warp, to, int(size, 0), True)
        memory, source = locate(warp, source, int(size, 0), False)
        data = memory[source]
        for count in given:
            data *= np.arange(data.shape[1]) < warp.get(count)[warp.mask, None]
        shared[index] = POISON
        warp.open[kind].append(lambda: shared.__setitem__(index, data))
    elif warp.mask.sum() != 1:
        raise Fault("several lanes start one bulk copy")
    else:
        (_store if "bulk_group" in it.words else _fetch)(warp, *it.operands)


def _box(warp, tensor, start):
    """For each entry of the box: its index in shared memory and in the matrix, and whether it is inside that."""
    memory, index = locate(warp, tensor, 64, False)
    address, columns, rows, stride, width, height = memory[index][0].view(np.int64)[:6]
    if start % (16 * width):
        raise Fault("a swizzled box does not start at a whole pattern")
    y, x = np.mgrid[:height, :width]
    near = swizzled((start & OFFSET) + 2 * (y * width + x), 2 * width) // 2
    warp.block.locate(np.array([start + 2 * (width * height - 1)]), 2)
    x, y = x + warp.one(tensor[1], "s32"), y + warp.one(tensor[2], "s32")
    inside = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
    return near, (address + y * stride + 2 * x)[inside] // 2, inside


def _fetch(warp, to, tensor, barrier, blocks=None):
    cluster, barrier = warp.block.cluster, warp.one(barrier[0], "u32") & OFFSET
    near, far, inside = _box(warp, tensor, warp.one(to[0], "u32"))
    data = np.zeros(near.shape, np.uint16)
    data[inside] = cluster.memory.bytes.view(np.uint16)[far]
    chosen = warp.one(blocks, "u16") if blocks else 1 << warp.block.rank
    for block in (each for each in cluster.blocks if chosen >> each.rank & 1):
        block.shared.view(np.uint16)[near] = 0xFFFF

        def land(block=block):
            block.shared.view(np.uint16)[near] = data
            barrier_at(cluster, block.rank << RANK_SHIFT | barrier).count(0, -data.nbytes)

        cluster.in_flight.append(land)


def _store(warp, tensor, source):
    if warp.unfenced:
        raise Fault("a bulk copy may not see writes that no fence.proxy.async followed")
    near, far, inside = _box(warp, tensor, warp.one(source[0], "u32"))
    memory, shared = warp.block.cluster.memory.bytes.view(np.uint16), warp.block.shared.view(np.uint16)
    warp.open["bulk"].append(lambda: memory.__setitem__(far, shared[near][inside]))


OPERATIONS = {"mbarrier": mbarrier, "cp": cp}
