"""Gzip on several cores, as pigz does it. The bytes do not depend on how many there are."""

import struct
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

BLOCK_BYTES = 1 << 19
THREADS = 4
HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # with no name, time or system
LAST_BLOCK = b"\x03\0"  # an empty one


def write_gzip(file: BinaryIO, parts: Iterable[bytes]) -> None:
    file.write(HEADER)
    crc = size = 0
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for block in _blocks(parts):
            pending.append(pool.submit(_deflated, block))
            crc, size = zlib.crc32(block, crc), size + len(block)
            if len(pending) > 2 * THREADS:
                file.write(pending.popleft().result())
        file.writelines(each.result() for each in pending)
    file.write(LAST_BLOCK + struct.pack("<II", crc, size % (1 << 32)))


def _blocks(parts: Iterable[bytes]) -> Iterator[bytearray]:
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= BLOCK_BYTES:
            yield block
            block = bytearray()
    yield block


def _deflated(block: bytearray) -> bytes:
    """It ends on a whole byte, so the next one can follow it."""
    packer = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    return packer.compress(block) + packer.flush(zlib.Z_SYNC_FLUSH)
