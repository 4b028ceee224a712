"""Finding devices and choosing one: a GPU before a CPU, then by the order of BACKENDS."""

import importlib
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import structs

from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS
from gpubench.harness.backends.device import MIB, Device, Info
from gpubench.harness.measure.findings import wrong_card


@dataclass
class Lane:
    """One device as one back end sees it. Its context is made at first use."""

    info: Info
    _open: Callable[[Info], Device]

    @cached_property
    def device(self) -> Device:
        return self._open(self.info)

    @property
    def opened(self) -> bool:
        return "device" in vars(self)

    @cached_property
    def defect(self) -> str | None:
        """Why even a kernel of one line cannot be compiled here."""
        try:
            self.device.compile("KERNEL probe(GLOBAL u32 *out) { *out = 1; }").kernel("probe")
        except GpubenchError as error:
            return textwrap.shorten(str(error), 300, placeholder="...")
        return None


@dataclass
class Choice:
    first: Lane
    lanes: list[Lane]  # the chosen card on each back end, `first` leading
    everything: list[Lane]
    absent: dict[str, str]  # why a back end has no lane on that card


def choose(backend: str | None = None, index: int | None = None, card: Mapping[str, Any] | None = None) -> Choice:
    """`index` counts the devices of one back end, GPUs first. `card` is the one that was rented."""
    order = list(BACKENDS)
    # A back end's view of a card is completed from earlier ones only, so later ones need not be loaded.
    found, absent = _discover(order[: order.index(backend) + 1] if backend else order)
    for lane in found if card else ():
        _add_data_sheet(lane.info, card or {})
    allowed = [lane for lane in found if backend in (None, lane.info.backend)]
    if not allowed:
        reasons = " There is ".join(
            f"{why}: it needs {BACKENDS[name].needs}." for name, why in absent.items() if backend in (None, name)
        )
        raise GpubenchError(f"No device to measure. There is {reasons}")
    numbered = [lane for lane in allowed if lane.info.backend == allowed[0].info.backend]
    if not 0 <= (index or 0) < len(numbered):
        names = ", ".join(f"{number}: {lane.info.name}" for number, lane in enumerate(numbered))
        raise GpubenchError(f"There is no {numbered[0].info.backend} device {index}. Choose from {names}.")
    first = numbered[index or 0]
    lanes = [first, *(lane for lane in allowed if _same_card(first.info, lane.info))]
    for name in BACKENDS:
        if backend not in (None, name):
            absent[name] = f"--backend {backend} was given"
        elif all(lane.info.backend != name for lane in lanes):
            absent.setdefault(name, f"no {name} driver sees {first.info.name}")
    return Choice(first, lanes, allowed, absent)


def _add_data_sheet(info: Info, card: Mapping[str, Any]) -> None:
    """OpenCL tells neither a card's last cache nor its memory's peak, without which no rate is held to physics."""
    if info.kind == "gpu" and not wrong_card(structs.asdict(info), card):
        info.l2_bytes = info.l2_bytes or int((card.get("l2_mib") or 0) * MIB)
        info.peak_bytes_per_s = info.peak_bytes_per_s or (card.get("sheet", {}).get("memory_gbps") or 0) * 1e9 or None


def _discover(backends: Sequence[str]) -> tuple[list[Lane], dict[str, str]]:
    found: list[Lane] = []
    absent: dict[str, str] = {}
    for name in backends:
        try:
            devices = importlib.import_module(BACKENDS[name].module).find()
        except Exception as error:  # a missing package, library or driver each raises its own kind
            absent[name] = f"no {name} device ({textwrap.shorten(str(error), 70, placeholder='...')})"
            continue
        found += [Lane(*device) for device in devices]
        if not devices:
            absent[name] = f"no {name} device"
    # Cards in different PCI domains can share a bus number, which then names none of them.
    buses: Counter[tuple[str, int | None]] = Counter((lane.info.backend, lane.info.pci_bus) for lane in found)
    for lane in found:
        if any(buses[name, lane.info.pci_bus] > 1 for name in BACKENDS):
            lane.info.pci_bus = None
    for earlier, later in itertools.combinations((lane.info for lane in found), 2):
        for field in ("l2_bytes", "peak_bytes_per_s", "uuid") if _same_card(earlier, later) else ():
            setattr(later, field, getattr(earlier, field) or getattr(later, field))
    return sorted(found, key=lambda lane: lane.info.kind != "gpu"), absent


def _same_card(one: Info, other: Info) -> bool:
    same_place = one.pci_bus is not None and (one.vendor, one.pci_bus) == (other.vendor, other.pci_bus)
    return same_place and one.backend != other.backend
