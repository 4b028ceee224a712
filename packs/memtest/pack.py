"""A pattern test of the card's memory. Most consumer cards have no ECC, so nothing else would tell of a bad cell."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpubench.harness.pack import MIB, Buffer, Case, Context, Device, Mismatch, OutOfMemory, Settings, Unit, Variant
from gpubench.harness.record.schema import Finding
from gpubench.packs.common.arrays import NOISE, THREADS, blocks_for

SOURCE = [NOISE, Path(__file__).with_name("memtest.cu")]
MOST_SHARE = 0.985  # an OpenCL driver would go on into the host's memory
LEAST_SHARE = 0.85
ON_CPU_BYTES = 64 * MIB
_ALL = 0xFFFFFFFF
# What is kept of the noise, and what is then flipped: noise, its inverse, all zeros, all ones.
PATTERNS = ((_ALL, 0), (_ALL, _ALL), (0, 0), (0, _ALL))


def names(settings: Settings) -> list[str]:
    return ["patterns"]


def cases(context: Context) -> Iterator[Case]:
    # Each sample is one more pass of the test.
    yield Case("patterns", Unit("GB/s", 1e9), 1, lambda: [Memory(context.device).variant()], settles=False)


class Memory:
    def __init__(self, device: Device) -> None:
        self.device, program = device, device.compile(SOURCE)
        self._write, self._read = program.kernel("write_pattern"), program.kernel("read_pattern")
        self.faults, self.rounds = device.upload(np.zeros(2, np.uint32)), 0
        self.pieces: list[tuple[int, Buffer]] = []  # each with its offset
        self.nbytes, info = 0, device.info
        most = MOST_SHARE * info.memory_bytes if info.kind == "gpu" else ON_CPU_BYTES
        spare = device.alloc(32 * MIB)  # freed again: the driver needs a little to launch with
        for size in (1024 * MIB, 32 * MIB):
            with suppress(OutOfMemory):
                while self.nbytes + size <= most:
                    self.pieces.append((self.nbytes, device.alloc(size)))
                    self.nbytes += size
        self.pieces, self.nbytes = self.pieces or [(0, spare)], self.nbytes or spare.nbytes

    def sweep(self, keep: int, flip: int, reading: bool) -> None:
        for offset, piece in self.pieces:
            count, first = piece.nbytes // 16, (self.rounds << 40) + offset // 16
            shape = (blocks_for(count, 4 * THREADS), THREADS)
            arguments = (piece, np.uint32(count), np.uint64(first), np.uint32(keep), np.uint32(flip))
            if reading:
                self._read(*shape, *arguments, np.uint32(offset // MIB), self.faults)
            else:
                self._write(*shape, *arguments)

    def launch(self) -> None:
        """All of it is written before any is read, so no cache can answer in its place."""
        self.rounds += 1
        for keep, flip in PATTERNS:
            self.sweep(keep, flip, reading=False)
            self.sweep(keep, flip, reading=True)

    def check(self) -> None:
        """The count is never reset, so it covers every launch."""
        wrong, mib = self.faults.read(np.uint32)
        if wrong:
            raise Mismatch(f"{wrong} word(s) were read back wrong, the last in MiB {mib} of {self.nbytes // MIB}")

    def gate(self) -> Iterator[str]:
        offset, piece = self.pieces[-1]
        last = piece.nbytes // 4 - 1
        self.sweep(_ALL, 0, reading=False)
        piece.write(piece.read(np.uint32, 1, last) ^ np.uint32(1 << 17), last)
        self.sweep(_ALL, 0, reading=True)
        wrong, mib = self.faults.read(np.uint32)
        if (wrong, mib) != (1, (offset + piece.nbytes) // MIB - 1):
            raise Mismatch(f"one flipped bit in the last word showed as {wrong} wrong word(s)")
        self.faults.fill(0)
        yield "one flipped bit in the last word is found"

    def variant(self) -> Variant:
        moved, share = 2 * len(PATTERNS) * self.nbytes, self.nbytes / self.device.info.memory_bytes
        variant = Variant("", self.launch, self.check, lambda: None, self.gate, work=moved, moved_bytes=moved)
        variant.detail = {"tested_gib": self.nbytes / (1 << 30), "note": f"{share:.1%} of the memory"}
        if self.device.info.kind == "gpu" and share < LEAST_SHARE:
            variant.findings = [Finding("neighbour", f"a neighbour: only {share:.0%} of the memory was free", share)]
        return variant
