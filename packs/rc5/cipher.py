"""RC5-32/12/9 on the host, for many keys at once.

A key is the cipher's nine key bytes read as one big-endian number. A block is its eight bytes.
"""

import numpy as np
from numpy.typing import NDArray

KEY_BYTES, BLOCK_BYTES = 9, 8
KEYS = 1 << 8 * KEY_BYTES
TABLE_WORDS = 26

Words = NDArray[np.uint32]


def words(block: bytes) -> Words:
    return np.frombuffer(block, "<u4")


def encrypt(key: int, plaintext: bytes) -> bytes:
    return encrypt_range(key, np.zeros(1, np.uint64), plaintext).astype("<u4").tobytes()


def encrypt_range(start: int, offsets: NDArray[np.uint64], plaintext: bytes) -> Words:
    """A row of two ciphertext words for each key `start + offset`."""
    low = offsets + np.uint64(start & 0xFF)
    prefix = (low >> 8) + np.uint64(start >> 8)
    key = [(prefix >> 32).astype(np.uint32).byteswap(), prefix.astype(np.uint32).byteswap()]
    key.append((low & 0xFF).astype(np.uint32))
    a = b = np.zeros_like(key[0])
    table = [a + np.uint32((0xB7E15163 + i * 0x9E3779B9) % 2**32) for i in range(TABLE_WORDS)]
    for step in range(3 * TABLE_WORDS):
        a = table[step % TABLE_WORDS] = _rotate(table[step % TABLE_WORDS] + a + b, np.uint32(3))
        b = key[step % 3] = _rotate(key[step % 3] + a + b, a + b)
    a, b = table[0] + words(plaintext)[0], table[1] + words(plaintext)[1]
    for i in range(2, TABLE_WORDS, 2):
        a = _rotate(a ^ b, b) + table[i]
        b = _rotate(b ^ a, a) + table[i + 1]
    return np.stack([a, b], axis=1)


def _rotate(x: Words, bits: Words | np.uint32) -> Words:
    return np.asarray(x << (bits & 31) | x >> (32 - (bits & 31) & 31), np.uint32)
