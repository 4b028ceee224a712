"""The card's state over time: NVML on NVIDIA, sysfs on AMD. Neither needs privileges."""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpubench.harness.record.schema import Reading

INTERVAL_S = 0.2
OTHERS_EVERY = 5  # readings of the run's card, to one of each other card
DRM = Path("/sys/class/drm")
DRI = Path("/dev/dri")

# NVML's clock event bits. Idle, application clocks and display clocks are no throttling.
_THROTTLE = {0x4: "power", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "hardware thermal", 0x80: "power brake"}


_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # by GT/s


class PcieLink(NamedTuple):
    generation: int
    lanes: int
    max_generation: int
    max_lanes: int

    def __str__(self) -> str:
        return f"PCIe {self.generation} x{self.lanes}"


class Sensor:
    """A device of which nothing can be read."""

    def read(self, t: float) -> Reading:
        return Reading(t=t)

    def processes(self) -> list[int] | None:
        return None

    def describe(self) -> dict[str, Any]:
        return {}

    def link(self) -> PcieLink | None:
        return None

    def counters(self) -> dict[str, int]:
        """Those of the card's error counters that can be read."""
        return {}

    def others(self) -> "list[tuple[dict[str, Any], Sensor]]":
        """The other cards that a program here sees, each with what `findings` needs to know of it."""
        return []


class Nvml(Sensor):
    def __init__(self, uuid: str | None, pci_bus: int | None) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        # NVML numbers cards differently from CUDA, so the index would be another card's.
        (self._handle,) = [
            each
            for each in handles
            if (pynvml.nvmlDeviceGetUUID(each) == uuid if uuid else pynvml.nvmlDeviceGetPciInfo(each).bus == pci_bus)
        ]
        self._uuids: list[str] = [pynvml.nvmlDeviceGetUUID(each) for each in handles]

    def _get(self, name: str, *arguments: int) -> Any:
        with suppress(self._nvml.NVMLError, AttributeError):  # the driver, or the package, may lack the call
            return getattr(self._nvml, f"nvmlDeviceGet{name}")(self._handle, *arguments)
        return None

    def _watts(self, name: str) -> float | None:
        milliwatts = self._get(name)
        return None if milliwatts is None else float(milliwatts) / 1e3

    def read(self, t: float) -> Reading:
        bits, load = self._get("CurrentClocksEventReasons"), self._get("UtilizationRates")
        if bits is None:
            bits = self._get("CurrentClocksThrottleReasons")  # its name before the 535 drivers
        return Reading(
            t=t,
            clock_mhz=self._get("ClockInfo", self._nvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._get("ClockInfo", self._nvml.NVML_CLOCK_MEM),
            celsius=self._get("Temperature", self._nvml.NVML_TEMPERATURE_GPU),
            watts=self._watts("PowerUsage"),
            limit_watts=self._watts("EnforcedPowerLimit"),
            busy_percent=load and load.gpu,
            throttle=None if bits is None else [name for bit, name in _THROTTLE.items() if bits & bit],
        )

    def processes(self) -> list[int] | None:
        running = self._get("ComputeRunningProcesses")
        return None if running is None else [process.pid for process in running]

    def describe(self) -> dict[str, Any]:
        return {
            "driver": self._nvml.nvmlSystemGetDriverVersion(),
            "memory_clock_mhz": self._get("MaxClockInfo", self._nvml.NVML_CLOCK_MEM),
            "limit_watts": self._watts("EnforcedPowerLimit"),
            "default_limit_watts": self._watts("PowerManagementDefaultLimit"),
        }

    def link(self) -> PcieLink | None:
        values = [
            self._get("CurrPcieLinkGeneration"),
            self._get("CurrPcieLinkWidth"),
            self._get("GpuMaxPcieLinkGeneration") or self._get("MaxPcieLinkGeneration"),  # the latter is the slot's too
            self._get("MaxPcieLinkWidth"),
        ]
        return PcieLink(*values) if all(values) else None

    def counters(self) -> dict[str, int]:
        rows = self._get("RemappedRows")
        counts = {
            "corrected memory errors": self._get("TotalEccErrors", 0, 0),
            "uncorrected memory errors": self._get("TotalEccErrors", 1, 0),
            "remapped memory rows": rows and rows[0] + rows[1],
            "PCIe replays": self._get("PcieReplayCounter"),
        }
        return {name: count for name, count in counts.items() if count is not None}

    def others(self) -> list[tuple[dict[str, Any], Sensor]]:
        visible = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",")]
        found: list[tuple[dict[str, Any], Sensor]] = []
        for index, uuid in enumerate(self._uuids):
            if uuid != self._get("UUID") and any(
                each and (each == str(index) or uuid.startswith(each)) for each in visible
            ):
                other = Nvml(uuid, None)
                memory, clock = other._get("MemoryInfo"), other._get("MaxClockInfo", self._nvml.NVML_CLOCK_SM)
                facts = {"name": other._get("Name"), "memory_bytes": memory and memory.total, "clock_mhz": clock}
                found.append(({"index": index, "uuid": uuid, **facts}, other))
        return found


class Sysfs(Sensor):
    def __init__(self, pci_bus: int | None, drm: Path = DRM, dri: Path = DRI) -> None:
        self._drm, self._dri = drm, dri
        cards = {path.resolve() for path in drm.glob("card*/device")}
        bus = None if pci_bus is None else f"{pci_bus:02x}"
        (self._card,) = [card for card in cards if card.name.split(":")[1:2] == [bus]]

    def _get(self, pattern: str, scale: float, label: str = "") -> float | None:
        for path in sorted(self._card.glob(pattern)):
            with suppress(OSError, ValueError, IndexError):
                return float(path.read_text().removeprefix(label).split()[0]) / scale
        return None

    def read(self, t: float) -> Reading:
        return Reading(
            t=t,
            clock_mhz=self._get("hwmon/*/freq1_input", 1e6),
            memory_clock_mhz=self._get("hwmon/*/freq2_input", 1e6),
            celsius=self._get("hwmon/*/temp[12]_input", 1e3),
            watts=self._get("hwmon/*/power1_average", 1e6) or self._get("hwmon/*/power1_input", 1e6),
            limit_watts=self._get("hwmon/*/power1_cap", 1e6),
            busy_percent=self._get("gpu_busy_percent", 1),
        )

    def describe(self) -> dict[str, Any]:
        return {
            "limit_watts": self._get("hwmon/*/power1_cap", 1e6),
            "default_limit_watts": self._get("hwmon/*/power1_cap_default", 1e6),
        }

    def link(self) -> PcieLink | None:
        speed, top = (_GENERATIONS.get(self._get(f"{which}_link_speed", 1) or 0) for which in ("current", "max"))
        lanes, most = (self._get(f"{which}_link_width", 1) for which in ("current", "max"))
        return PcieLink(speed, int(lanes), top, int(most)) if speed and top and lanes and most else None

    def counters(self) -> dict[str, int]:
        counts = {
            "uncorrected memory errors": self._get("ras/umc_err_count", 1, "ue:"),
            "PCIe replays": self._get("pcie_replay_count", 1),
        }
        return {name: int(count) for name, count in counts.items() if count is not None}

    def others(self) -> list[tuple[dict[str, Any], Sensor]]:
        """Sysfs lists all of the host's cards. A container's are those whose device file it has."""
        cards = [(self._drm / node.name / "device").resolve() for node in sorted(self._dri.glob("renderD*"))]
        return [
            ({"index": index}, Sysfs(int(card.name.split(":")[1], 16), self._drm))
            for index, card in enumerate(each for each in cards if (each / "gpu_busy_percent").exists())
            if card != self._card
        ]


def sensor(vendor: str, uuid: str | None, pci_bus: int | None) -> Sensor:
    with suppress(Exception):  # whatever the cause, the findings then say "unknown"
        if vendor == "nvidia":
            return Nvml(uuid, pci_bus)
        if vendor == "amd":
            return Sysfs(pci_bus)
    return Sensor()


def other_cards(source: Sensor) -> list[tuple[dict[str, Any], Sensor]]:
    """Each with its state before the run."""
    with suppress(Exception):  # as for `sensor`
        return [
            ({**facts, **other.describe(), "busy_percent_before": other.read(0).busy_percent}, other)
            for facts, other in source.others()
        ]
    return []


def neighbours(listed: Sequence[int] | None, ours: Collection[int], expected: int | None) -> int | None:
    """How many of the card's processes are strangers. `expected` of ours use the card, if that is known."""
    if not listed:
        return None  # a list that lacks even our own process hides the others too
    if any(pid in ours for pid in listed):
        return sum(pid not in ours for pid in listed)
    # In a container the driver gives the host's process ids, which can only be counted.
    return None if expected is None else max(0, len(listed) - expected)


class Sampler:
    """Appends a reading every INTERVAL_S until it is stopped. A reading's `gpu` is 0, or counts the `others` from 1."""

    def __init__(
        self,
        source: Sensor,
        readings: list[Reading],
        clock: Callable[[], float],
        ours: Callable[[], Collection[int]],
        others: Sequence[Sensor] = (),
    ) -> None:
        self.expected: int | None = 1
        self.with_children = False  # whether a child of the one process that is expected may be on the card too
        self._sources, self._readings, self._clock, self._ours = [source, *others], readings, clock, ours
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        ours: Collection[int] = ()
        for tick in itertools.count():
            if self._stop.wait(INTERVAL_S):
                return
            for gpu, source in enumerate(self._sources[: 1 if tick % OTHERS_EVERY else None]):
                reading, listed = source.read(round(self._clock(), 3)), source.processes()
                earlier, ours = ours, self._ours() if listed else ()
                # A child that has just ended may still be in the driver's list.
                expected = None if self.with_children and len({*earlier, *ours}) > 1 else self.expected
                reading.gpu, reading.neighbours = gpu, neighbours(listed, ours, expected)
                self._readings.append(reading)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(timeout=2)
