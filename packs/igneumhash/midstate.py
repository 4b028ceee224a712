"""BLAKE3's chaining value after one block, which the library does not give.

Two of a hash's messages begin with a block that no nonce changes, so the kernels start from here.
"""

import struct

_IV = (0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19)
_PERMUTATION = (2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8)
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))
_CHUNK_START = 1
_MASK = 0xFFFFFFFF


def midstate(block: bytes) -> bytes:
    """`block` is the first 64 bytes of a longer message."""
    message = list(struct.unpack("<16I", block))
    v = [*_IV, *_IV[:4], 0, 0, len(block), _CHUNK_START]
    for _ in range(7):
        feed = iter(message)
        for a, b, c, d in _COLUMNS + _DIAGONALS:
            for first, second in ((16, 12), (8, 7)):
                v[a] = (v[a] + v[b] + next(feed)) & _MASK
                v[d] = _ror(v[d] ^ v[a], first)
                v[c] = (v[c] + v[d]) & _MASK
                v[b] = _ror(v[b] ^ v[c], second)
        message = [message[index] for index in _PERMUTATION]
    return struct.pack("<8I", *(v[k] ^ v[k + 8] for k in range(8)))


def _ror(word: int, count: int) -> int:
    return (word >> count | word << (32 - count)) & _MASK
