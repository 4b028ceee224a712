"""Finding devices and choosing one: a GPU before a CPU, then by the order of BACKENDS."""

import importlib
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec import structs

from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS
from gpubench.harness.backends.device import MIB, Device, Info
from gpubench.harness.faults import Skip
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

    def close(self) -> None:
        if self.opened:
            vars(self).pop("device").close()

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
    unsought: list[str] = field(default_factory=list)  # back ends on request, until a stage asks

    def on(self, scope: str) -> list[Lane]:
        """The lanes of a stage's `on`."""
        if scope == "first":
            return [self.first]
        if scope == "backends":
            return [lane for lane in self.lanes if not self.is_extra(lane.info.backend)]
        if self.unsought:
            found, absent = _discover(self.unsought, self.everything)
            self.everything += found
            self.lanes += [lane for lane in found if _same_card(self.first.info, lane.info)]
            self.absent |= absent
            self.unsought = []
        return self.everything

    def lacking(self, scope: str) -> dict[str, str]:
        """The back ends for which such a stage keeps a skipped row, each with the reason."""
        present = {lane.info.backend for lane in self.on(scope)}
        due = [name for name in BACKENDS if scope == "devices" or (scope == "backends" and not self.is_extra(name))]
        return {name: self.absent[name] for name in due if name not in present and name in self.absent}

    def is_extra(self, backend: str) -> bool:
        """Whether it is one on request that --backend did not name."""
        return backend != self.first.info.backend and BACKENDS[backend].on_request


def choose(backend: str | None = None, index: int | None = None, card: Mapping[str, Any] | None = None) -> Choice:
    """`index` counts the devices of one back end, GPUs first. `card` is the one that was rented."""
    unsought = [name for name, each in BACKENDS.items() if each.on_request and name != backend]
    order = [name for name in BACKENDS if name not in unsought]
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
    return Choice(first, lanes, allowed, absent, [] if backend else unsought)


def _add_data_sheet(info: Info, card: Mapping[str, Any]) -> None:
    """OpenCL tells neither a card's last cache nor its memory's peak, without which no rate is held to physics."""
    if info.kind == "gpu" and not wrong_card(structs.asdict(info), card):
        info.l2_bytes = info.l2_bytes or int((card.get("l2_mib") or 0) * MIB)
        info.peak_bytes_per_s = info.peak_bytes_per_s or (card.get("sheet", {}).get("memory_gbps") or 0) * 1e9 or None


def _discover(backends: Sequence[str], known: Sequence[Lane] = ()) -> tuple[list[Lane], dict[str, str]]:
    found: list[Lane] = []
    absent: dict[str, str] = {}
    for name in backends:
        try:
            lanes = [Lane(*device) for device in importlib.import_module(BACKENDS[name].module).find()]
            found += _among_cards(lanes, [*known, *found]) if BACKENDS[name].on_request else lanes
        except Exception as error:  # a missing package, library or driver each raises its own kind
            why = textwrap.shorten(str(error), 200 if isinstance(error, Skip) else 70, placeholder="...")
            absent[name] = f"no {name} device ({why})"
            continue
        if not lanes:
            absent[name] = f"no {name} device"
    # Cards in different PCI domains can share a bus number, which then names none of them.
    buses: Counter[tuple[str, int | None]] = Counter((lane.info.backend, lane.info.pci_bus) for lane in found)
    for lane in found:
        if any(buses[name, lane.info.pci_bus] > 1 for name in BACKENDS):
            lane.info.pci_bus = None
    for earlier, later in itertools.combinations((lane.info for lane in (*known, *found)), 2):
        if _same_card(earlier, later):
            for fact in ("l2_bytes", "peak_bytes_per_s", "uuid"):
                setattr(later, fact, getattr(earlier, fact) or getattr(later, fact))
            for fact in ("arch", "units", "clock_mhz"):
                setattr(later, fact, getattr(later, fact) or getattr(earlier, fact))
    return sorted(found, key=lambda lane: lane.info.kind != "gpu"), absent


def _among_cards(lanes: list[Lane], earlier: Sequence[Lane]) -> list[Lane]:
    """Those that are the machine's cards, numbered as the best back end has them. Without a card, all.

    Vulkan also lists a driver that runs on the CPU, and cards that CUDA_VISIBLE_DEVICES keeps for other people.
    """
    cards = [lane.info for lane in earlier if lane.info.kind == "gpu"]
    best = {card.vendor: card.backend for card in reversed(cards)}
    cards = [card for card in cards if card.backend == best[card.vendor]]
    kept: list[Lane] = []
    for card in cards:
        alike = [lane for lane in lanes if (lane.info.kind, lane.info.vendor) == ("gpu", card.vendor)]
        placed = card.uuid or card.pci_bus is not None
        kept += [lane for lane in alike if lane not in kept and (_same_card(card, lane.info) or not placed)]
    if cards and lanes and not kept:
        raise Skip(f"no driver sees {cards[0].name}, only {', '.join(dict.fromkeys(each.info.name for each in lanes))}")
    return kept or lanes


def _same_card(one: Info, other: Info) -> bool:
    if one.backend == other.backend or one.vendor != other.vendor:
        return False
    return one.uuid == other.uuid if one.uuid and other.uuid else one.pci_bus == other.pci_bus is not None
