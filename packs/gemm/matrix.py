"""Our kernels for NVIDIA's matrix cores: which shapes suit a card and a size, and their launches."""

import ctypes
import importlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.pack import Buffer, Device, Launch, Program
from gpubench.packs.common.arrays import blocks_for
from gpubench.packs.common.shapes import defines

FOLDER = Path(__file__).parent
LINE = 128  # bytes: the depth of a slice, and the width of a bulk copy
BYTES = {"f64": 8, "f16": 2, "bf16": 2}


class Matrices(NamedTuple):
    format: str
    order: int
    pitch: int  # a multiple of 128
    c: Buffer
    a: Buffer
    b: Buffer


class Sync(NamedTuple):
    """A shape of mma.cu."""

    rows: int
    columns: int
    stages: int
    step: int  # the depth of one instruction
    band: int = 8

    def __str__(self) -> str:
        return f"mma.sync {self.rows}x{self.columns}, k{self.step}"

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (128 if self.step == 16 else 64)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * LINE

    def program(self, device: Device, name: str) -> Program:
        more = defines(self, FORMAT=name, BYTES=BYTES[name], THREADS=self.threads)
        return device.compile([FOLDER / "matrix.h", FOLDER / "mma.cu"], more)

    def launch(self, device: Device, job: Matrices) -> Launch:
        blocks = (job.pitch // self.rows) * (job.pitch // self.columns)
        arguments = (job.c, job.a, job.b, np.uint32(job.order), np.uint32(job.pitch))
        kernel = self.program(device, job.format).kernel("gemm")
        kernel.prefer_shared(100)
        return kernel.bind(blocks, self.threads, *arguments, shared_bytes=self.shared_bytes)


class Hopper(NamedTuple):
    """A shape of wgmma.cu."""

    columns: int
    stages: int
    cluster: int
    slabs: int = 2
    band: int = 8

    def __str__(self) -> str:
        return f"wgmma 128x{self.columns}" + (f", {self.cluster} to a cluster" if self.cluster > 1 else "")

    @property
    def threads(self) -> int:
        return 9 * 32

    @property
    def shared_bytes(self) -> int:
        return (self.stages * (128 + self.columns) + 8 * 16 * self.slabs + 1) * LINE

    def program(self, device: Device, name: str) -> Program:
        sums = self.columns // 2
        more = defines(
            self,
            FORMAT=name,
            BYTES=BYTES[name],
            SUMS=", ".join(f'"+f"(sums[{i}])' for i in range(sums)),
            OPERANDS=f'"{{{", ".join(f"%{i}" for i in range(sums))}}}, %{sums}, %{sums + 1}"',
            KEEP=f'"%{sums + 2}"',
        )
        return device.compile([FOLDER / "matrix.h", FOLDER / "wgmma.cu"], more, arch="sm_90a")

    def launch(self, device: Device, job: Matrices) -> Launch:
        """The maps hold bare addresses, so the caller keeps the matrices alive."""
        tiles = blocks_for(job.order, 128 * self.cluster) * blocks_for(job.order, self.columns)
        # As few clusters as take the same number of turns: the rest would only draw power.
        clusters = blocks_for(tiles, blocks_for(tiles, device.info.units // self.cluster))
        maps = (tensor_map(each, job.pitch, rows) for each, rows in ((job.c, 16), (job.a, 128), (job.b, 64)))
        kernel = self.program(device, job.format).kernel("gemm")
        return kernel.bind(
            clusters * self.cluster, self.threads, *maps, np.uint32(job.order), shared_bytes=self.shared_bytes
        )


Shape = Sync | Hopper


def shapes(device: Device, name: str, order: int, pitch: int) -> list[Shape]:
    """The rivals of the trial on this card. CUDA_ARCH may ask for an older card's instructions."""
    if device.info.backend != "cuda" or name not in BYTES:
        return []
    generation = min(int(re.sub(r"\D", "", each)) for each in (device.info.arch, getattr(device, "arch")))  # noqa: B009
    if name == "f64":
        found: list[Shape] = [Sync(128, 128, 3, 4), *[Sync(128, 128, 3, 8), Sync(128, 64, 4, 8)] * (generation == 90)]
    else:
        found = [Sync(128, 128, 3, 16), *[Sync(128, 256, 3, 16)] * (pitch % 256 == 0)]
        if generation == 90 and device.info.arch == "sm_90":
            # Narrow tiles can gain only where wide ones would leave many multiprocessors idle in their last turn.
            few = blocks_for(order, 128) * blocks_for(order, 256) < 3 * device.info.units
            found += [Hopper(256, 4, 2), *[Hopper(128, 6, 1)] * few]
    return [each for each in found if generation >= 80 and each.shared_bytes <= device.info.shared_bytes]


def tensor_map(matrix: Buffer, pitch: int, rows: int) -> NDArray[np.uint8]:
    """For bulk copies of `rows` swizzled lines of a 16-bit matrix."""
    cuda, driver = map(importlib.import_module, ("gpubench.harness.backends.cuda", "cuda.bindings.driver"))
    encoded = cuda.call(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        getattr(matrix, "pointer"),  # noqa: B009
        [driver.cuuint64_t(pitch)] * 2,
        [driver.cuuint64_t(2 * pitch)],
        [driver.cuuint32_t(LINE // 2), driver.cuuint32_t(rows)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), np.uint8)
