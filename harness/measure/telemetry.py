"""The card's state over time: NVML on NVIDIA, sysfs on AMD. Neither needs privileges."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpubench.harness.record.schema import Reading

INTERVAL_S = 0.2
DRM = Path("/sys/class/drm")

# NVML's clock event bits. Idle, application clocks and display clocks are no throttling.
_THROTTLE = {0x4: "power", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "hardware thermal", 0x80: "power brake"}


class Sensor:
    """A device of which nothing can be read."""

    def read(self, t: float) -> Reading:
        return Reading(t=t)

    def processes(self) -> list[int] | None:
        return None

    def describe(self) -> dict[str, Any]:
        return {}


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


class Sysfs(Sensor):
    def __init__(self, pci_bus: int | None, drm: Path = DRM) -> None:
        cards = {path.resolve() for path in drm.glob("card*/device")}
        bus = None if pci_bus is None else f"{pci_bus:02x}"
        (self._card,) = [card for card in cards if card.name.split(":")[1:2] == [bus]]

    def _get(self, pattern: str, scale: float) -> float | None:
        for path in sorted(self._card.glob(pattern)):
            with suppress(OSError, ValueError):
                return float(path.read_text()) / scale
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


def sensor(vendor: str, uuid: str | None, pci_bus: int | None) -> Sensor:
    with suppress(Exception):  # whatever the cause, the findings then say "unknown"
        if vendor == "nvidia":
            return Nvml(uuid, pci_bus)
        if vendor == "amd":
            return Sysfs(pci_bus)
    return Sensor()


def neighbours(listed: Sequence[int] | None, ours: Collection[int], expected: int | None) -> int | None:
    """How many of the card's processes are strangers. `expected` of ours use the card, if that is known."""
    if not listed:
        return None  # a list that lacks even our own process hides the others too
    if any(pid in ours for pid in listed):
        return sum(pid not in ours for pid in listed)
    # In a container the driver gives the host's process ids, which can only be counted.
    return None if expected is None else max(0, len(listed) - expected)


class Sampler:
    """Appends a reading every INTERVAL_S until it is stopped."""

    def __init__(
        self, source: Sensor, readings: list[Reading], clock: Callable[[], float], ours: Callable[[], Collection[int]]
    ) -> None:
        self.expected: int | None = 1
        self._source, self._readings, self._clock, self._ours = source, readings, clock, ours
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stop.wait(INTERVAL_S):
            reading = self._source.read(round(self._clock(), 3))
            listed = self._source.processes()
            reading.neighbours = neighbours(listed, self._ours() if listed else (), self.expected)
            self._readings.append(reading)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(timeout=2)
