"""A search kernel's launches, and reading their output without bringing all of it to the host. See output.h."""

from collections.abc import Iterator

import numpy as np

from gpubench.harness.pack import Buffer, Device, Kernel, Program
from gpubench.packs.igneumhash.puzzle import FOLDER, Shape
from gpubench.packs.igneumhash.reference import Words

AUDIT = FOLDER / "audit.cl"
AUDIT_THREADS = 64
ROOM = 1024  # for the indices of shares
PIECE = 1 << 16  # hashes brought to the host at once, when there are more shares than that
HASH_BYTES = 32
LEAD_BYTES = 4
EVERY_HASH = 0xFFFFFFFF  # the limit that makes every hash a share


def compile_audit(device: Device) -> Program:
    return device.compile(AUDIT)


class Output:
    """Room for one batch."""

    def __init__(self, device: Device, batch: int) -> None:
        self.batch = batch
        self._leads, self._hashes = device.alloc(batch * LEAD_BYTES), device.alloc(batch * HASH_BYTES)
        self._found = device.alloc(4 * (2 + ROOM))
        self._program, self._blocks = compile_audit(device), 16 * device.info.units

    def search(self, kernel: Kernel, shape: Shape, table: Buffer, job: Words, nonces: range, limit: int) -> None:
        """Queue the hashing of `nonces`, which wrap at 2^64."""
        first, count = np.uint64(nonces.start % 2**64), np.uint32(len(nonces))
        blocks = -(-len(nonces) // shape.tile)
        kernel(blocks, shape.threads, table, job, first, count, self._leads, self._hashes, np.uint32(limit))

    def poison(self, byte: int) -> None:
        self._leads.fill(byte)
        self._hashes.fill(byte)

    def leads(self, index: int, count: int = 1) -> bytes:
        return self._leads.read(np.uint32, count, index).astype(">u4").tobytes()

    def hashes(self, index: int, count: int = 1) -> bytes:
        return self._hashes.read(np.uint8, count * HASH_BYTES, index * HASH_BYTES).tobytes()

    def checksum(self) -> int:
        return self._audit(self.batch, 0)[0]

    def shares(self, count: int, limit: int) -> Iterator[tuple[int, bytes]]:
        """Index and hash, in order, among the first `count`."""
        _, total, *indices = self._audit(count, limit)
        if total <= ROOM:
            yield from ((index, self.hashes(index)) for index in sorted(indices[:total]))
            return
        for start in range(0, count, PIECE):
            size = min(PIECE, count - start)
            piece = self.hashes(start, size)
            for index in np.flatnonzero(self._leads.read(np.uint32, size, start) <= limit).tolist():
                yield start + index, piece[index * HASH_BYTES : (index + 1) * HASH_BYTES]

    def _audit(self, count: int, limit: int) -> list[int]:
        self._found.fill(0)
        arguments = (self._leads, self._found, np.uint32(count), np.uint32(limit), np.uint32(ROOM))
        self._program.kernel("audit")(self._blocks, AUDIT_THREADS, *arguments)
        return list(self._found.read(np.uint32).tolist())
