"""Copies to and from the card. Each waits for its own end, as a plain cudaMemcpy does."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpubench.harness.backends import registry
from gpubench.harness.measure import telemetry
from gpubench.harness.measure.telemetry import PcieLink
from gpubench.harness.pack import MIB, Case, Context, Device, Launch, Settings, Unit, Variant, expect
from gpubench.harness.record.schema import Finding
from gpubench.packs.common.arrays import POISON, Array

GB_S = Unit("GB/s", 1e9)
ON_HOST = {"timer": "host", "on_host": True}  # a link belongs to the machine, so it ranks no card


def names(settings: Settings) -> list[str]:
    return [f"{way} {end}" for end in ("the card", *(f"GPU {index}" for index in range(16))) for way in ("to", "from")]


def cases(context: Context) -> Iterator[Case]:
    device, info = context.device, context.device.info
    size = (256 if info.kind == "gpu" else 16) * MIB
    for name, inward in (("to the card", True), ("from the card", False)):
        yield Case(name, GB_S, size, partial(_with_host, device, size, inward), detail=dict(ON_HOST))
    # Only CUDA and HIP copy between cards without the host's memory.
    lanes = registry.choose(info.backend).everything if info.is_cuda_like else []
    for index, lane in enumerate(lanes):
        is_other = (lane.info.uuid or lane.info.pci_bus) != (info.uuid or info.pci_bus)
        for name, inward in (("to", False), ("from", True)) if is_other else ():
            variants = partial(with_peer, device, lane, 2 * size, inward)
            yield Case(f"{name} GPU {index}", GB_S, 2 * size, variants, detail=dict(ON_HOST))


def _with_host(device: Device, size: int, inward: bool) -> list[Variant]:
    wanted = np.random.default_rng(1).integers(0, 1 << 63, size // 8, np.uint64)
    pinned, buffer = device.pinned(size).view(np.uint64), device.upload(wanted)
    pinned[:] = wanted
    sensor = telemetry.sensor(device.info.vendor, device.info.uuid, device.info.pci_bus)
    links: list[PcieLink | None] = []

    def check() -> None:
        expect("the words that were copied", buffer.read(np.uint64) if inward else pinned, wanted)
        if link := max(filter(None, links), default=None):
            variant.detail["link"] = variant.detail["note"] = str(link)
            variant.findings = slow_link(link)

    launch = partial(buffer.write if inward else buffer.read_into, pinned)
    reset = partial(buffer.fill if inward else pinned.fill, POISON)
    # An idle link drops to its first generation, so it is read right after each sample.
    variant = Variant("pinned", launch, check, reset, keep=lambda: links.append(sensor.link()))
    return [variant]


def slow_link(link: PcieLink) -> list[Finding]:
    if link.generation >= link.max_generation and link.lanes >= link.max_lanes:
        return []
    text = f"the link runs as {link} under load, where the card can do PCIe {link.max_generation} x{link.max_lanes}"
    return [Finding("slow-link", text, link.lanes)]


def with_peer(device: Device, lane: registry.Lane, size: int, inward: bool) -> list[Variant]:
    sender, receiver = (lane.device, device) if inward else (device, lane.device)
    direct = receiver.reach(sender) & sender.reach(receiver)
    sender.activate()
    source = Array(sender, "int32", size // 4, 32).fill()
    wanted = source.checksum()
    receiver.activate()
    target = Array(receiver, "int32", size // 4, 32)
    device.activate()

    def on_receiver(step: Launch) -> None:
        receiver.activate()
        try:
            step()
            receiver.sync()
        finally:
            device.activate()

    def check() -> None:
        target.expect_mix("the copy", 1, 0)
        expect("the copy's checksum", [target.checksum()], [wanted])

    name, copy = "direct" if direct else "through the host", partial(target.buffer.copy_from, source.buffer)
    return [Variant(name, partial(on_receiver, copy), partial(on_receiver, check), partial(on_receiver, target.poison))]
