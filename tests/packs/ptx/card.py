"""A pretend NVIDIA card, which interprets NVRTC's PTX with numpy, at some 100,000 instructions of a warp a second.

It gives answers, and raises `Fault` for a deadlock or a bad access. It says nothing of speed, except by `counts`.

    card = Card("sm_90")
    card.compile(source).kernel("name")(blocks, threads, *arguments)
"""

import random
from collections import Counter

import numpy as np

from gpubench.harness.backends import nvrtc
from gpubench.harness.backends.device import MIB, Buffer, Device, Info, Kernel
from tests.packs.ptx import copies, cores, plain
from tests.packs.ptx.machine import ALL, LANES, RANK_SHIFT, RESERVED, Block, Cluster, Fault, Memory, Warp
from tests.packs.ptx.parse import parse

OPERATIONS = plain.OPERATIONS | copies.OPERATIONS | cores.OPERATIONS
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}


class CardBuffer(Buffer):
    def __init__(self, memory, nbytes):
        self.pointer, self.nbytes = memory.allocate(nbytes), nbytes
        self.bytes = memory.bytes[self.pointer :][:nbytes]

    def fill(self, byte):
        self.bytes[:] = byte

    def _read(self, out, offset):
        out.reshape(-1).view(np.uint8)[:] = self.bytes[offset:][: out.nbytes]

    def _write(self, array, offset):
        self.bytes[offset:][: array.nbytes] = array.reshape(-1).view(np.uint8)


class CardKernel(Kernel):
    def __init__(self, card, function):
        self.card, self.function = card, function
        self.steps = [(each, OPERATIONS[each.name]) for each in function.instructions]

    def _variables(self, *spaces):
        return [(name, each) for name, each in self.function.variables.items() if each.space in spaces]

    def _bind(self, blocks, threads, arguments, shared_bytes):
        card, size, names, shared, end = self.card, self.function.cluster, {}, {}, RESERVED
        values = [np.array(np.uint64(each.pointer) if isinstance(each, Buffer) else each) for each in arguments]
        for (name, variable), value in zip(self._variables("param"), values, strict=True):
            assert variable.nbytes == value.nbytes, name
            names[name] = card.upload(value).pointer
        for name, variable in self._variables("const", "global"):
            names[name] = card.upload(np.frombuffer(variable.data.ljust(variable.nbytes, b"\0"), np.uint8)).pointer
        for name, variable in sorted(self._variables("shared"), key=lambda pair: not pair[1].nbytes):
            shared[name] = -(-end // variable.align) * variable.align
            end = shared[name] + variable.nbytes
        shared_bytes += end - RESERVED
        if blocks % size or shared_bytes > card.info.shared_bytes:
            raise Fault(f"cannot launch {blocks} blocks with {shared_bytes} bytes of shared memory")
        local = {
            name: card.memory.allocate(threads * size * each.nbytes) + np.arange(threads * size + 32) * each.nbytes
            for name, each in self._variables("local")
        }

        def warp(block, number):
            ids = 32 * number + LANES
            known = names | {name: block.rank << RANK_SHIFT | offset for name, offset in shared.items()}
            known |= {name: starts[block.rank * threads + ids] for name, starts in local.items()}
            known |= {
                "%tid.x": ids,
                "%ntid.x": threads,
                "%laneid": LANES,
                "%ctaid.x": block.number,
                "%nctaid.x": blocks,
            }
            registers = {name: np.full(32, value, np.uint64) for name, value in known.items()}
            return Warp(block, number, ALL if ids[-1] < threads else ids < threads, registers)

        def launch():
            for first in range(0, blocks, size):
                cluster = Cluster(card.memory, card.counts)
                cluster.blocks = [Block(cluster, first + rank, rank, shared_bytes) for rank in range(size)]
                for block in cluster.blocks:
                    block.warps = [warp(block, number) for number in range(-(-threads // 32))]
                with np.errstate(all="ignore"):
                    cluster.run(self.steps, card.random)

        return launch


class Card(Device):
    def __init__(self, arch, units=2, seed=0, nbytes=64 * MIB):
        sizes = {"memory_bytes": nbytes, "max_buffer_bytes": nbytes, "shared_bytes": SHARED_KIB[arch] * 1024}
        words = {
            "name": "pretend",
            "backend": "cuda",
            "kind": "gpu",
            "vendor": "nvidia",
            "driver": "",
            "toolkit": "NVRTC",
        }
        super().__init__(
            Info(arch=arch, units=units, max_threads=1024, l2_bytes=0, f64=True, clock_mhz=1, **sizes, **words)
        )
        self.arch, self.memory, self.random, self.counts = arch, Memory(nbytes), random.Random(seed), Counter()

    def _flags(self, arch):
        return [f"-arch={(arch or self.arch).replace('sm_', 'compute_')}"]

    def _compile(self, text, flags):
        return nvrtc.compile_text(text, flags)

    def _load(self, binary):
        return parse(binary.rstrip(b"\0").decode())

    def _kernel(self, module, name):
        return CardKernel(self, module[name])

    def _alloc(self, nbytes):
        return CardBuffer(self.memory, nbytes)

    def sync(self):
        """Launches end before they return."""

    def _start_clock(self):
        raise NotImplementedError("the pretend card has no clock")

    _stop_clock = _start_clock
