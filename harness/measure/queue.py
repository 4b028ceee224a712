"""What timing single calls needs of a device, and that for our own back ends."""

from typing import Protocol

import numpy as np

from gpubench.harness.backends.device import MIB, Device, Info, Launch

FLUSHES = 4  # times the L2: its replacement is not strictly by age
UNKNOWN_L2_BYTES = 128 * MIB
UNKNOWN_UNITS = 128
THREADS = 256

_SOURCE = """
KERNEL gpubench_flush(GLOBAL u32* out, GLOBAL const u32x4* words, u64 count) {
    u32 seen = 0;
    for (u64 i = global_id(); i < count; i += grid_threads()) {
        u32x4 word = words[i];
        seen |= word.x | word.y | word.z | word.w;
    }
    if (seen) *out = seen;
}
#if SPINS
KERNEL gpubench_hold(u64 cycles) {
#if IS_HIP  // RDNA's cycle counter has 20 bits. A unit of sleep is 64 cycles.
    for (u64 slept = 0; slept < cycles; slept += 16 * 64) __builtin_amdgcn_s_sleep(16);
#else
    u64 start = clock64();
    while ((u64)clock64() - start < cycles) {}
#endif
}
#endif
"""


class Queue(Protocol):
    timers: tuple[str, ...]  # that may work here, the best first: cupti, graph, events or host
    cold: bool  # whether `flush` empties a cache
    marker: str  # the name of the kernel that `hold` launches; empty if it launches none

    def sync(self) -> None:
        """Wait for every stream. Raises DeviceError."""

    def flush(self) -> None:
        """Empty the L2 by reading. Lines left dirty by writing would be charged to the next kernel."""

    def hold(self, seconds: float) -> None:
        """Keep the stream busy, so that a call is queued whole before any of it runs."""

    def events(self, launch: Launch, hold_s: float) -> float:
        """Seconds between two timestamps on the stream, behind a hold."""


def flush_bytes(info: Info) -> int:
    return FLUSHES * (info.l2_bytes or UNKNOWN_L2_BYTES)


def release_persisting_lines(info: Info) -> None:
    """A kernel can pin lines in the L2, where no flush reaches them."""
    if info.backend == "cuda":
        from cuda.bindings import driver

        driver.cuCtxResetPersistingL2Cache()  # its status is an error only on cards that have no such lines


class DeviceQueue:
    def __init__(self, device: Device) -> None:
        self._device, info = device, device.info
        self.timers: tuple[str, ...] = ("cupti", "graph", "events") if info.backend == "cuda" else ("events",)
        self.cold = info.kind == "gpu"
        # OpenCL stamps each command as it runs, so the host's delay is not in its figure.
        self.marker = "gpubench_hold" if self.cold and info.is_cuda_like else ""
        if self.cold:
            used, program = set(device.used), device.compile(_SOURCE, {"SPINS": int(bool(self.marker))})
            words = device.alloc(flush_bytes(info))
            words.fill(0)
            count, blocks = np.uint64(words.nbytes // 16), 8 * (info.units or UNKNOWN_UNITS)
            self._flush = program.kernel("gpubench_flush").bind(blocks, THREADS, words, words, count)
            self._hold = program.kernel(self.marker) if self.marker else None
            device.used = used

    def sync(self) -> None:
        self._device.sync()

    def flush(self) -> None:
        if self.cold:
            release_persisting_lines(self._device.info)
            self._flush()

    def hold(self, seconds: float) -> None:
        if self.cold and self._hold:
            self._hold(1, 1, np.uint64(seconds * self._device.info.clock_mhz * 1e6))

    def events(self, launch: Launch, hold_s: float) -> float:
        return self._device.time(launch, behind=lambda: self.hold(hold_s)).device_s
