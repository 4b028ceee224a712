"""What versions 1 and 15 have in common on a device: the job's constants and the dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from blake3 import blake3

from gpubench.harness.backends.source import Defines, Source
from gpubench.harness.measure import background
from gpubench.harness.pack import MIB, Buffer, Device, Mismatch, expect
from gpubench.packs.igneumhash import reference, vectors
from gpubench.packs.igneumhash.midstate import midstate
from gpubench.packs.igneumhash.puzzle import FOLDER, Puzzle, Shape
from gpubench.packs.igneumhash.reference import LANES, Params, Words, tag

HEADERS = [FOLDER / name for name in ("lanes.h", "output.h", "blake3.h", "item.h", "ends.h")]
BUILD_THREADS = 64
DIGEST_PIECE_BYTES = 16 * MIB
SAMPLED_ITEMS = 256
MAX_KEPT_CACHE_MIB = 64  # a sweep holds one for each of its sizes


@dataclass(frozen=True)
class Igneum(Puzzle):
    version: ClassVar[int]

    dataset_mib: int
    cache_mib: int
    epoch: int = 0
    period: int = 0

    @property
    def params(self) -> Params:
        return Params(self.version, self.dataset_mib, self.cache_mib)

    @property
    def item_bytes(self) -> int:
        return self.params.item_bytes

    @property
    def reads(self) -> int:
        return self.params.reads

    @property
    def public(self) -> dict[int, bytes]:
        published = {} if self.epoch else vectors.HASHES.get((self.params, self.period), {})
        return {nonce: bytes.fromhex(each) for nonce, each in published.items()}

    def detail(self) -> dict[str, int]:
        return {"dataset_mib": self.dataset_mib, "cache_mib": self.cache_mib}

    def at(self, height: int) -> "Igneum":
        return replace(self, epoch=height // reference.EPOCH_BLOCKS)

    def shares_table(self, other: Puzzle) -> bool:
        return isinstance(other, Igneum) and replace(other, period=self.period) == self

    def reference(self, header: bytes, nonces: Sequence[int]) -> list[bytes]:
        return reference.hashes(self.params, self.epoch, self.period, header, nonces)

    def job(self, header: bytes) -> Words:
        params = self.params
        final = params.prefix("final")
        fields = [
            midstate(params.prefix("seed")),
            midstate(final[:64]),
            bytes(3) + final[64:],
            header,
            params.epoch_key(self.epoch),
            reference.period_key(self.period),
            bytes(3) + tag("lanes"),
            tag("init", "F"),
            bytes(1) + tag("mix", "A" if self.version == 1 else "F"),
            tag("item"),
            np.array([params.items - 1, params.rows - 1, params.item_bytes], "<u4").tobytes(),
        ]
        return np.frombuffer(b"".join(fields), "<u4")

    def shape(self, threads: int, nonces: int, resident: int, **defines: int) -> Shape:
        """`nonces` for each 8 threads; `resident` blocks should fit a multiprocessor, which caps the registers."""
        common = {"ITEM_BYTES": self.item_bytes, "THREADS": threads, "NONCES": nonces, "RESIDENT": resident}
        return Shape(f"{threads}x{nonces}", threads, threads // LANES * nonces, common | defines)

    def build_source(self) -> tuple[Source, Defines]:
        defines = {"ITEM_BYTES": self.item_bytes, "THREADS": BUILD_THREADS, "COMPACT": 1}
        return [*HEADERS, FOLDER / "build.cl"], defines

    def start_on_host(self) -> None:
        if self.cache_mib <= MAX_KEPT_CACHE_MIB:
            background.ahead(reference.build_cache, self.params, self.epoch)

    def upload_cache(self, device: Device) -> Buffer:
        return device.upload(reference.cache(self.params, self.epoch))

    def build_table(self, device: Device) -> Buffer:
        program, dataset = device.compile(*self.build_source()), device.alloc(self.table_bytes)
        cache, blocks = self.upload_cache(device), self.params.items * LANES // BUILD_THREADS
        program.kernel("build")(blocks, BUILD_THREADS, cache, dataset, self.job(bytes(32)))
        device.sync()
        return dataset

    def check_cache(self) -> Iterator[str]:
        if not self.epoch and self.params in vectors.CACHE_DIGESTS:
            digest = blake3(reference.cache(self.params, 0)[:-1].view(np.uint8).ravel().data).hexdigest()
            yield _same_digest("cache", digest, vectors.CACHE_DIGESTS[self.params])

    def check_table(self, table: Buffer, *, whole: bool) -> Iterator[str]:
        params, width = self.params, self.item_bytes // 4
        yield from self.check_cache()
        indices = np.linspace(0, params.items - 1, SAMPLED_ITEMS).astype(np.uint32)
        for index, wanted in zip(indices.tolist(), reference.items(params, self.epoch, indices), strict=True):
            expect(f"dataset item {index}", table.read(np.uint32, width, index * width), wanted)
        yield f"dataset: {SAMPLED_ITEMS} items from first to last match the host reference"
        if whole and not self.epoch and params in vectors.DATASET_DIGESTS:
            yield _same_digest("dataset", _digest(table), vectors.DATASET_DIGESTS[params])


def _digest(buffer: Buffer) -> str:
    hasher = blake3(max_threads=background.cores())
    for start in range(0, buffer.nbytes, DIGEST_PIECE_BYTES):
        hasher.update(buffer.read(np.uint8, min(DIGEST_PIECE_BYTES, buffer.nbytes - start), start).data)
    return str(hasher.hexdigest())


def _same_digest(what: str, got: str, wanted: str) -> str:
    if got != wanted:
        raise Mismatch(f"the {what} digest is {got}; the public one is {wanted}")
    return f"{what} digest {got} is the public one"
