"""Memory, warps and blocks. Warps take turns in a seeded random order, and copies land as late as they may."""

from collections import Counter, defaultdict
from functools import cache

import numpy as np

LANES = np.arange(32)
ALL = np.ones(32, bool)
POISON = 0xFF
RANK_SHIFT = 24  # an address in shared memory carries its block's rank in the cluster
RESERVED = 1024  # the start of shared memory is the driver's


class Fault(Exception):
    """What would hang a card, stop its context or give it an undefined result."""


class Wait(Exception):
    """The instruction is tried again later."""


def bytes_at(addresses, size):
    if (addresses % size).any():
        raise Fault(f"an access of {size} bytes is not aligned")
    return addresses[:, None] + np.arange(size)


class Memory:
    def __init__(self, nbytes):
        self.bytes = np.zeros(nbytes, np.uint8)
        self.starts, self.ends = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def allocate(self, nbytes):
        start = (self.ends[-1] // 1024 + 2) * 1024
        self.starts, self.ends = np.append(self.starts, start), np.append(self.ends, start + nbytes)
        self.bytes[start : start + nbytes] = POISON
        return int(start)

    def locate(self, addresses, size):
        if (addresses + size > self.ends[np.searchsorted(self.starts, addresses, "right") - 1]).any():
            raise Fault("an access lies outside every buffer")
        return self.bytes, bytes_at(addresses, size)


class Block:
    def __init__(self, cluster, number, rank, shared_bytes):
        self.cluster, self.number, self.rank = cluster, number, rank
        self.shared = np.full(RESERVED + shared_bytes, POISON, np.uint8)
        self.warps, self.barriers = [], {}

    def locate(self, addresses, size):
        offsets = addresses - (self.rank << RANK_SHIFT)
        if offsets.size and (offsets.min() < RESERVED or offsets.max() + size > self.shared.size):
            raise Fault("an access lies outside the block's shared memory")
        index = bytes_at(offsets, size)
        together = min(32, 128 // size)
        for first in range(0, len(offsets), together):
            units = set((offsets[first : first + together] // max(size, 4)).tolist())
            self.cluster.counts["bank conflicts"] += len(units) - len({unit % together for unit in units})
        return self.shared, index


class Warp:
    def __init__(self, block, number, alive, names):
        self.block, self.number, self.alive, self.mask = block, number, alive, alive
        self.registers = dict(names)
        self.paths = {0: alive}  # the lanes at each instruction
        self.arrivals, self.waiting = Counter(), None
        self.open, self.groups = defaultdict(list), defaultdict(list)  # of unfinished work, by its kind
        self.unfenced = False  # it wrote shared memory, which a bulk copy may not see yet

    def bits(self, operand):
        if (value := self.registers.get(operand)) is not None:
            return value
        if operand[0] == "!":
            return self.bits(operand[1:]) ^ np.uint64(1)
        base, plus, offset = operand.partition("+")
        return self.bits(base) + literal(offset) if plus else literal(operand)

    def get(self, operand, kind="s64"):
        return typed(self.bits(operand), kind)

    def one(self, operand, kind="s64"):
        """A value that the active lanes share."""
        values = set(self.get(operand, kind)[self.mask].tolist())
        if len(values) != 1:
            raise Fault(f"{operand} differs between lanes")
        return values.pop()

    def set(self, operand, values):
        bits = values.view(f"u{values.itemsize}").astype(np.uint64)
        self.registers[operand] = bits if self.mask is ALL else np.where(self.mask, bits, self.bits(operand))

    def commit(self, kind):
        self.groups[kind].append(self.open.pop(kind, []))

    def finish(self, kind, left):
        while len(self.groups[kind]) > left:
            for work in self.groups[kind].pop(0):
                work()

    def arrive(self, barrier):
        self.arrivals[barrier] += 1

    def wait(self, barrier, warps):
        if any(each.paths and each.arrivals[barrier] < self.arrivals[barrier] for each in warps):
            raise Wait

    def step(self, steps):
        """The earliest instruction that can go on, so that parted lanes meet again. False if all must wait."""
        for at in sorted(self.paths):
            lanes, (instruction, execute) = self.paths[at], steps[at]
            self.mask = lanes if instruction.guard is None else lanes & (self.bits(instruction.guard) != 0)
            try:
                target = execute(self, instruction) if self.mask is ALL or self.mask.any() else None
            except Wait:
                continue
            except Fault as fault:
                raise Fault(f"{fault}, at `{instruction.text}`") from None
            self.block.cluster.counts[instruction.name] += 1
            del self.paths[at]
            if target is not None:
                lanes = lanes & ~self.mask
                if target < 0:
                    self.alive = self.alive & ~self.mask
                else:
                    self._go(target, self.mask)
            self._go(at + 1, lanes)
            return True
        return False

    def _go(self, at, lanes):
        if lanes is ALL:
            self.paths[at] = lanes
        elif lanes.any():
            lanes = lanes | self.paths.get(at, lanes)
            self.paths[at] = ALL if lanes.all() else lanes

    def converge(self, members=None):
        wanted = self.alive if members is None else self.alive & (self.bits(members) >> LANES.astype("u8") & 1 > 0)
        if self.mask is not ALL and (wanted & ~self.mask).any():
            raise Wait


class Cluster:
    def __init__(self, memory, counts):
        self.memory, self.counts = memory, counts
        self.blocks, self.in_flight = [], []

    @property
    def warps(self):
        return [warp for block in self.blocks for warp in block.warps]

    def block_at(self, address):
        block = self.blocks[address >> RANK_SHIFT]
        if not any(warp.paths for warp in block.warps):
            raise Fault("a block that has ended is signalled")
        return block

    def run(self, steps, random):
        while warps := [warp for warp in self.warps if warp.paths]:
            random.shuffle(warps)
            # The first that can move runs until it must wait, as far ahead of the others as it can get.
            for warp in warps:
                if warp.step(steps):
                    while warp.step(steps):
                        pass
                    break
            else:
                if not self.in_flight:
                    raise Fault(f"a deadlock, at {sorted({steps[at][0].text for each in warps for at in each.paths})}")
                self.in_flight.pop(random.randrange(len(self.in_flight)))()


@cache
def dtype_of(kind):
    return np.dtype(bool if kind == "pred" else {"s": "i", "f": "f"}.get(kind[0], "u") + str(int(kind[1:]) // 8))


def typed(bits, kind):
    dtype = dtype_of(kind)
    return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)


@cache
def literal(text):
    """A register that was never written holds poison."""
    if not (text[0].isdigit() or text[0] == "-"):
        return np.full(32, 2**64 - 1, np.uint64)
    return np.full(32, (int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)) % 2**64, np.uint64)
