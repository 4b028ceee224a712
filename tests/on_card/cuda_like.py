"""The logic that CUDA and HIP share, with its answers checked, and what a launch costs.

python -m tests.on_card.cuda_like [cuda|hip]
"""

import sys

import numpy as np

from gpubench.harness.backends.registry import choose
from gpubench.harness.pack import Failure, OutOfMemory, expect

SOURCE = """
typedef struct __attribute__((aligned(64))) { u64 words[16]; } Block;
KERNEL by_value(GLOBAL u64 *out, u16 small, Block block) { out[thread_id()] = small + block.words[thread_id()]; }
KERNEL tick(GLOBAL u32 *count) { atomic_add32(count, 1u); }
KERNEL wave_sums(GLOBAL u32 *out, u32 last) {
    extern __shared__ u32 room[];
    u32 value = thread_id();
    for (u32 step = wave_threads() / 2; step; step /= 2) value += wave_down(value, step);
    if (thread_id() % wave_threads() == 0) room[last - thread_id() / wave_threads()] = value;
    sync_block();
    if (thread_id() == 0)
        for (u32 wave = 0; wave < block_threads() / wave_threads(); wave++) *out += room[last - wave];
}
"""
LAUNCHES = 10_000


def copies(device, kernel):
    words = np.arange(1 << 20, dtype=np.uint32)
    twin, pinned = device.alloc(words.nbytes), device.pinned(words.nbytes).view(np.uint32)
    twin.copy_from(source := device.upload(words))
    twin.part(1024, 1024).fill(0)
    twin.read_into(pinned)
    expect("the copy", pinned, np.where(words // 256 == 1, 0, source.read(np.uint32)))


def arguments_by_value(device, kernel):
    out, words = device.alloc(128), np.arange(16, dtype=np.uint64) << np.uint64(40)
    kernel("by_value")(1, 16, out, np.uint16(7), words)
    expect("the sums", out.read(np.uint64), words + np.uint64(7))


def waves_and_all_shared_memory(device, kernel):
    out, room = device.upload(np.zeros(1, np.uint32)), device.info.shared_bytes
    kernel("wave_sums")(1, 256, out, np.uint32(room // 4 - 1), shared_bytes=room)
    expect("the sum", out.read(np.uint32), [255 * 128])


def refusals(device, kernel):
    held = device.alloc(1 << 30)
    for error, wrong in (
        (Failure, lambda: kernel("tick").bind(1, 1, np.uint32(0))),
        (OutOfMemory, lambda: device.alloc(device.info.memory_bytes)),
    ):
        try:
            wrong()
        except error:
            continue
        raise AssertionError(f"no {error.__name__}")
    kernel("tick")(1, 1, held)
    device.sync()


def launches(device, kernel):
    count = device.upload(np.zeros(1, np.uint32))
    tick = kernel("tick").bind(1, 1, count)
    graph = device.graph(lambda: [tick() for _ in range(LAUNCHES)])
    queued = min(device.time(tick, LAUNCHES).device_s for _ in range(5))
    replayed = min(device.time(graph).device_s for _ in range(5))
    expect("the launches that ran", count.read(np.uint32), [10 * LAUNCHES])
    return f"{queued / LAUNCHES * 1e6:.2f} us from Python, {replayed / LAUNCHES * 1e6:.2f} us in a graph"


if __name__ == "__main__":
    device = choose(sys.argv[1] if sys.argv[1:] else "cuda").first.device
    print(device.info.name, device.info.toolkit)
    failed = False
    for step in (copies, arguments_by_value, waves_and_all_shared_memory, refusals, launches):
        try:
            outcome = step(device, device.compile(SOURCE).kernel) or "ok"
        except Exception as error:
            failed, outcome = True, f"FAILED: {error!r}"
        print(f"{step.__name__:30} {outcome}", flush=True)
    sys.exit(failed)
