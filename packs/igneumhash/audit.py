"""Reading a batch of hashes without bringing all of it to the host."""

import numpy as np

from gpubench.harness.pack import Device, Program
from gpubench.packs.igneumhash.puzzle import FOLDER, HASH_BYTES

SOURCE = FOLDER / "audit.cl"
THREADS = 64
ROOM = 1024


def compile_audit(device: Device) -> Program:
    return device.compile(SOURCE)


class Output:
    """Room for the hashes of one batch."""

    def __init__(self, device: Device, capacity: int) -> None:
        self.buffer = device.alloc(capacity * HASH_BYTES)
        self._found = device.alloc(4 * (2 + ROOM))
        self._program, self._blocks = compile_audit(device), 16 * device.info.units

    def read(self, index: int, count: int = 1) -> bytes:
        return self.buffer.read(np.uint8, count * HASH_BYTES, index * HASH_BYTES).tobytes()

    def checksum(self, count: int) -> int:
        self._audit(count, 0)
        return int(self._found.read(np.uint32, 1)[0])

    def candidates(self, count: int, target: bytes) -> list[int] | None:
        """In order, the indices whose first four bytes are at most the target's. None if there are too many."""
        self._audit(count, int.from_bytes(target[:4], "big") + 1)
        _, total, *indices = self._found.read(np.uint32).tolist()
        return sorted(indices[:total]) if total <= ROOM else None

    def _audit(self, count: int, bound: int) -> None:
        self._found.fill(0)
        arguments = (self.buffer, self._found, np.uint32(count), np.uint64(bound), np.uint32(ROOM))
        self._program.kernel("audit")(self._blocks, THREADS, *arguments)
