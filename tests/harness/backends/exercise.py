"""Uses all of a back end once. It runs in a process of its own, on the stand-in driver: `exercise.py cuda`."""

import gc
import importlib
import json
import sys

import numpy as np
import pytest
from msgspec import structs

from gpubench.harness.faults import CompileError, DeviceError, Failure, OutOfMemory

SOURCE = """
typedef struct __attribute__((aligned(64))) { u64 words[16]; } Map;
KERNEL mix(GLOBAL u32 *out, u16 small, f64 real, Map map) { out[global_id()] = small + real + map.words[thread_id()]; }
KERNEL idle() {}
"""


def buffers(device, other):
    words = np.arange(1024, dtype=np.uint32)
    buffer, twin = device.upload(words), device.alloc(words.nbytes)
    twin.copy_from(buffer)
    part = twin.part(1024, 8)
    del twin
    part.write(np.array([7], np.uint32), 1)
    assert part.read(np.uint32).tolist() == [256, 7]
    buffer.part(2048, 2048).fill(0)
    pinned = device.pinned(words.nbytes).view(np.uint32)
    buffer.read_into(pinned)
    assert pinned.tolist() == [*range(512), *[0] * 512]
    with pytest.raises(OutOfMemory):
        device.alloc(device.info.memory_bytes)
    assert device.reach(other) and device.reach(other)


def kernels(device):
    out, program = device.alloc(4096), device.compile(SOURCE)
    arguments = (out, np.uint16(0x1234), np.float64(1), np.arange(128, dtype=np.uint8))
    mix = program.kernel("mix")
    mix.prefer_shared(50)
    launch = mix.bind(3, 16, *arguments, shared_bytes=60 << 10)
    with pytest.raises(Failure, match=r"mix takes arguments of \[8, 2, 8, 128\] bytes, not \[8, 4\]"):
        mix.bind(1, 1, out, np.uint32(0))
    del out, arguments
    gc.collect()
    timing = device.time(launch, 2, behind=program.kernel("idle").bind(1, 1))
    assert 0 < timing.device_s <= timing.wall_s
    device.graph(launch)()
    with pytest.raises(DeviceError, match=r"launching idle \(1 blocks of 2048\) gave"):
        program.kernel("idle")(1, 2048)
    with pytest.raises(Failure, match="cannot load the kernel 'absent'"):
        program.kernel("absent")
    with pytest.raises(CompileError, match=r"(?s)refused the kernel.*generated.2\b"):
        device.compile("\nKERNEL wrong() { nonsense; }").wait()
    with pytest.raises(Failure, match=r"the driver \(.+\) refused the code"):
        device.adopt(b"not code\0", "by hand").kernel("mix")
    device.release(program)


if __name__ == "__main__":
    found = importlib.import_module(f"gpubench.harness.backends.{sys.argv[1]}").find()
    device, other = (open_device(info) for info, open_device in found)
    print(json.dumps(structs.asdict(device.info) | {"stream": int(device.stream), "other": other.ordinal}))
    buffers(device, other)
    kernels(device)
