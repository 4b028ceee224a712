"""The baseline: a library's real transform, with weighting, squaring and carries in kernels of their own."""

import importlib
import math
from collections.abc import Callable

import numpy as np

from gpubench.harness.pack import Buffer, Device, Launch, Skip
from gpubench.packs.common.competitors import Library
from gpubench.packs.mersenne.chain import FOLDER, Chain, Number, Passes
from gpubench.packs.mersenne.jobs import Job

SOURCE = (FOLDER / "common.h", FOLDER / "carry.h", FOLDER / "vendor.cl")
DEFINES = {"LANES": 2}
_RUN = 2 * DEFINES["LANES"]

# Given the signal's and the spectrum's buffers: the forward launch and the unscaled inverse.
Planner = Callable[[Buffer, Buffer], tuple[Launch, Launch]]


def cufft(library: Library, signal: Buffer, spectrum: Buffer) -> tuple[Launch, Launch]:
    if not library.shares_queue:
        raise Skip("the library's transform cannot share an OpenCL queue with the carry kernels")
    module = importlib.import_module("cupy.cuda.cufft")
    reals, points = library.view(signal, "float64"), library.view(spectrum, "complex128")
    forward, inverse = (module.Plan1d(reals.size, kind, 1) for kind in (module.CUFFT_D2Z, module.CUFFT_Z2D))
    launches = (
        lambda: forward.fft(reals, points, module.CUFFT_FORWARD),
        lambda: inverse.fft(points, reals, module.CUFFT_INVERSE),
    )
    for launch in launches:  # a first call may load code, which a graph cannot record
        launch()
    return launches


def chain(device: Device, job: Job, plan: Planner) -> Chain:
    program = device.compile(SOURCE, DEFINES)
    height, count = 1 << job.length.bit_length() // 2, job.length // 2 + 1
    number = Number(device, job.exponent, job.length, np.arange(height), _RUN, by_row=True)
    signal, spectrum = device.alloc(8 * job.length), device.alloc(16 * count)
    forward, inverse = plan(signal, spectrum)
    threads = math.gcd(job.length // _RUN, 256)
    first = (job.length // _RUN // threads, threads, signal, number.layout)

    def from_words(addend: int) -> Launch:
        return program.kernel("from_words").bind(*first, number.weights, number.carries, number.words, np.int32(addend))

    to_words = program.kernel("to_words").bind(*first, number.inverses, number.carries, number.round_off, number.words)
    square = program.kernel("square_points").bind(-(-count // threads), threads, spectrum, np.uint32(count))
    return Chain(device, number, Passes(program, from_words, (forward, square, inverse), to_words), job.test)
