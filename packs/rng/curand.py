"""The vendor's Philox4x32-10 on the same bytes: cuRAND, or rocRAND through the same calls."""

import importlib
import weakref
from dataclasses import dataclass

from gpubench.harness.pack import Absent, Device, Launch, Variant
from gpubench.packs.common.competitors import Library, competitor
from gpubench.packs.rng import reference
from gpubench.packs.rng.fill import Output

PHILOX4_32_10 = 161
LEAST_VALUES = 256


@dataclass(frozen=True)
class Call:
    name: str
    sequence: reference.Sequence  # for its type and distribution; the vendor's order of values is its own
    arguments: tuple[float, ...] = ()


WORDS = Call("generate", reference.U32)
UNIFORM32 = Call("generateUniform", reference.F32)
UNIFORM64 = Call("generateUniformDouble", reference.F64)
NORMAL32 = Call("generateNormal", reference.NORMAL32, (0.0, 1.0))
NORMAL64 = Call("generateNormalDouble", reference.NORMAL64, (0.0, 1.0))


def variant(device: Device, call: Call, ours: Output, seed: int, offset: int) -> Variant | Absent:
    function = f"curandG{call.name[1:]}"
    name = "cuRAND" if call.sequence is ours.sequence else f"cuRAND (nearest: {call.sequence.dtype})"
    # The library makes normals in pairs only.
    output = Output(ours.buffer, call.sequence, ours.nbytes // call.sequence.dtype.itemsize // 2 * 2)
    if output.count < LEAST_VALUES:
        return Absent(name, f"its moments cannot be judged on fewer than {LEAST_VALUES} values")

    def build(library: Library) -> Launch:
        curand = importlib.import_module("cupy_backends.cuda.libs.curand")
        view, generate = library.view(output.buffer, "uint8"), getattr(curand, call.name)
        handle = curand.createGenerator(PHILOX4_32_10)

        def launch() -> None:
            generate(handle, view.data.ptr, output.count, *call.arguments)

        weakref.finalize(launch, curand.destroyGenerator, handle)
        curand.setPseudoRandomGeneratorSeed(handle, seed)
        # Set once, because setting it rebuilds the generator's state. Each launch goes on where the last one ended.
        curand.setGeneratorOffset(handle, offset)
        return launch

    def check() -> None:
        call.sequence.distribution.check(f"the values of {name}", output.sample())
        output.check_guard()

    return competitor(device, name, build, check, output.poison, work=output.nbytes, call=function, offset=offset)
