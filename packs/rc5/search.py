"""One range of keys searched on the device, and the proof that it was."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpubench.harness.pack import Device, Kernel, Mismatch, expect
from gpubench.packs.rc5 import cipher

GROUP = 256  # keys that one thread takes
MAX_COUNT = 1 << 48
# A range of up to 2^44 keys has 2^11 to 2^12 near misses; past that the whole first word must match.
NEAR_MISS_BITS = 12
MAX_HITS = 2 * MAX_COUNT >> 32
# Long enough to hide a launch's idle end. The queue is drained after a few, to report progress.
LAUNCH_KEYS = {"gpu": 1 << 32, "cpu": 1 << 22}
QUEUED_LAUNCHES = 8

# RSA Laboratories' pseudo-contest RC5-32/12/9-test: its key, its first block XOR its IV, and that block encrypted.
RSA_KEY = 0xC90C0353C0D4E1FE85
RSA_PLAINTEXT, RSA_CIPHERTEXT = bytes.fromhex("53a63c3ff37af12f"), bytes.fromhex("5a282d562a85b72f")


@dataclass(frozen=True)
class Job:
    plaintext: bytes
    ciphertext: bytes
    start: int
    count: int
    planted: int | None = None  # a key that the search must find

    @classmethod
    def plant(cls, key: int, start: int, count: int) -> "Job":
        return cls(RSA_PLAINTEXT, cipher.encrypt(key, RSA_PLAINTEXT), start, count, key)

    @property
    def match_bits(self) -> int:
        """A near miss is a key whose ciphertext has this many low bits right."""
        return min(32, max(0, (self.count - 1).bit_length() - NEAR_MISS_BITS))


class Search:
    """The kernel reports near misses as well as the key, so that one that skips work cannot pass by luck."""

    def __init__(self, device: Device, log: Callable[[str], None]) -> None:
        self._device, self._log = device, log
        self._count, self._hits = device.alloc(4), device.alloc(16 * MAX_HITS)

    def poison(self) -> None:
        self._count.fill(0xFF)
        self._hits.fill(0xFF)

    def launch(self, kernel: Kernel, threads: int, job: Job) -> None:
        begin, step = job.start % GROUP, LAUNCH_KEYS[self._device.info.kind] // GROUP
        groups = -(-(begin + job.count) // GROUP)
        texts = (*cipher.words(job.plaintext), cipher.words(job.ciphertext)[0])
        fixed = (*texts, np.uint32((1 << job.match_bits) - 1), np.uint32(1), self._count, self._hits)
        self._count.fill(0)
        for launches, done in enumerate(range(0, groups, step)):
            if launches and launches % QUEUED_LAUNCHES == 0:
                self._device.sync()
                self._log(f"rc5: searched {done / groups:.1%} of {job.count} keys")
            end = min(begin + job.count, (done + step) * GROUP)
            numbers = map(np.uint64, (job.start // GROUP, done, begin, end))
            kernel(-(-min(step, groups - done) // threads), threads, *numbers, *fixed)

    def keys(self, job: Job) -> list[int]:
        """The keys that the last launch found, after the host has recomputed everything that it reported."""
        count, chance = int(self._count.read(np.uint32)[0]), 2.0**-job.match_bits
        mean = job.count * chance
        if abs(count - mean) > 6.5 * math.sqrt(mean * (1 - chance)):
            raise Mismatch(f"{count} near misses in {job.count} keys; a whole search gives about {mean:.0f}")
        numbers, first_words = self._hits.read(np.uint64, 2 * count).reshape(-1, 2).T
        offsets = numbers - np.uint64(job.start % GROUP)
        if offsets.max() >= job.count or np.unique(offsets).size < count:
            raise Mismatch("the search reported a key twice, or one outside its range")
        blocks, wanted = cipher.encrypt_range(job.start, offsets, job.plaintext), cipher.words(job.ciphertext)
        expect("the first ciphertext word of each near miss", first_words, blocks[:, 0])
        if ((first_words ^ wanted[0]) % 2**job.match_bits).any():
            raise Mismatch("the search reported a key that is no near miss")
        found = sorted(job.start + int(offset) for offset in offsets[(blocks == wanted).all(axis=1)])
        if job.planted is not None and job.planted not in found:
            raise Mismatch(f"the planted key {job.planted:018x} was not found")
        return found

    def gate(self, kernel: Kernel, threads: int) -> Iterator[str]:
        for title, job in GATE:
            self.poison()
            self.launch(kernel, threads, job)
            self.keys(job)
            yield f"found {job.planted:018x}, {title}"


def _gate() -> Iterator[tuple[str, Job]]:
    """In a range of 2^12 keys or fewer every key is a near miss, so each one's word is compared with the host's."""
    yield "the key of RSA's test contest", Job(RSA_PLAINTEXT, RSA_CIPHERTEXT, RSA_KEY - 1500, 3001, RSA_KEY)
    count = 3 * 256 * GROUP + 77  # several blocks of any core, and ragged at both ends
    yield "the first of its range", Job.plant(RSA_KEY, RSA_KEY, count)
    yield "the last of its range", Job.plant(RSA_KEY, RSA_KEY - count + 1, count)
    for nbytes in range(1, cipher.KEY_BYTES):
        key = RSA_KEY >> 8 * nbytes << 8 * nbytes
        yield f"after a carry through {nbytes} of its bytes", Job.plant(key, key - 21, 43)
    yield "the first of all keys", Job.plant(0, 0, 300)
    yield "the last of all keys", Job.plant(cipher.KEYS - 1, cipher.KEYS - 300, 300)


GATE = tuple(_gate())
