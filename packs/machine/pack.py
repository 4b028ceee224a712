"""The machine round the card. A container lists all of its host's cores, whatever share of them it may use."""

import fcntl
import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from gpubench.harness.measure import host, telemetry
from gpubench.harness.pack import MIB, Case, Context, Measurement, Mismatch, Settings, Skip, Unit, Variant
from gpubench.harness.record.detail import any_key
from gpubench.harness.record.schema import Finding

FEW_CORES = 0.75  # of those that the container is told it has
BLOCK = 8 * MIB
FAULTS = ("uncorrected memory errors", "remapped memory rows")


def names(settings: Settings) -> list[str]:
    return ["cores", "disk write", "disk read", "new errors"]


def cases(context: Context) -> Iterator[Case]:
    # Each runs for a time, and then sets its variant's work to what it got done.
    seconds, detail = 0.2 if context.quick else 2.0, {"timer": "host", "on_host": True}
    if context.group == "cpu":
        before = {"counters": _counters(context), **detail}
        yield Case("cores", Unit("cores"), 1, partial(_cores, seconds), once=True, detail=before)
    else:
        disk = Disk(seconds)
        yield Case("disk write", Unit("MB/s", 1e6), 1, disk.writing, once=True, detail=detail)
        yield Case("disk read", Unit("MB/s", 1e6), 1, disk.reading, once=True, detail=detail)


def _cores(seconds: float) -> list[Variant]:
    stated, block = host.cores_allowed(), bytes(BLOCK)

    def spin(until: float) -> int:
        hashed = 0
        while time.monotonic() < until:
            hashlib.sha256(block)  # which lets go of the interpreter's lock
            hashed += BLOCK
        return hashed

    def launch() -> None:
        threads, used = math.ceil(stated), time.process_time()
        with ThreadPoolExecutor(threads) as pool:
            hashed = sum(pool.map(spin, [time.monotonic() + seconds] * threads))
        variant.work = time.process_time() - used
        variant.detail = {"stated": stated, "sha256_bytes_per_s": hashed / seconds, "note": f"{stated:g} stated"}
        if (cores := variant.work / seconds) < FEW_CORES * stated:
            variant.findings = [Finding("few-cores", f"only {cores:.1f} of its {stated:g} cores could be had", cores)]

    variant = Variant("", launch, lambda: None, lambda: None)
    return [variant]


class Disk:
    """A file with no name in the working folder: a temporary folder may be in memory."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.blocks = seconds, 0
        self.noise = np.random.default_rng(1).integers(0, 1 << 63, BLOCK // 8, np.uint64)
        self.file = tempfile.TemporaryFile(dir=".", buffering=0)  # noqa: SIM115
        if uncached := getattr(fcntl, "F_NOCACHE", None):  # a Mac
            fcntl.fcntl(self.file, uncached, 1)

    def block(self, index: int) -> bytes:
        return bytes((self.noise + np.uint64(index)).data)

    def write(self) -> float:
        most, until = min(256, shutil.disk_usage(".").free // 4 // BLOCK), time.monotonic() + self.seconds
        if not most:
            raise Skip("the disk is full")
        while self.blocks < most and (not self.blocks or time.monotonic() < until):
            for index in range(self.blocks, min(most, self.blocks + 8)):
                self.file.write(self.block(index))
                self.blocks += 1
            os.fsync(self.file.fileno())
        return self.blocks * BLOCK

    def writing(self) -> list[Variant]:
        variant = Variant("", lambda: setattr(variant, "work", self.write()), self.check, lambda: None)
        return [variant]

    def reading(self) -> list[Variant]:
        if not self.blocks:
            self.write()

        def launch() -> None:
            into, until, variant.work = bytearray(BLOCK), time.monotonic() + self.seconds, 0
            self.file.seek(0)
            while (not variant.work or time.monotonic() < until) and (count := self.file.readinto(into)):
                variant.work += count

        variant = Variant("", launch, self.check, self.forget)
        return [variant]

    def forget(self) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def check(self) -> None:
        for index in {0, self.blocks // 2, self.blocks - 1}:
            if os.pread(self.file.fileno(), BLOCK, index * BLOCK) != self.block(index):
                raise Mismatch(f"the disk gave back other bytes than were written, near MiB {index * BLOCK // MIB}")


def _counters(context: Context) -> dict[str, int]:
    info = context.device.info
    return telemetry.sensor(info.vendor, info.uuid, info.pci_bus).counters()


def derive(context: Context, rows: Sequence[Measurement]) -> Iterator[Measurement]:
    if context.group == "disk":
        before: dict[str, int] = next(
            (any_key(row.detail).get("counters", {}) for row in rows if row.case == "cores"), {}
        )
        yield new_errors(before, _counters(context))


def new_errors(before: dict[str, int], after: dict[str, int]) -> Measurement:
    row = Measurement(stage="", pack="", case="new errors", status="ok", unit="errors", better="lower")
    row.detail["on_host"] = True
    new = {name: after[name] - count for name, count in before.items() if name in after}
    any_key(row.detail).update(before=before, after=after)
    if not new:
        row.status, row.reason = "skipped", "no error counter was read both before and after"
    elif faults := [f"{new[name]} {name}" for name in FAULTS if new.get(name)]:
        row.status, row.reason = "failed", f"the card counted {' and '.join(faults)} during the run"
        row.findings = [Finding("errors", row.reason)]
    else:
        row.value = sum(new.values())
        row.findings = [
            Finding("errors", f"{count} {name} during the run", count) for name, count in new.items() if count
        ]
        row.findings += [
            Finding("errors", f"{count} {name} before the run", count)
            for name in FAULTS[:1]
            if (count := before.get(name))
        ]
    return row
