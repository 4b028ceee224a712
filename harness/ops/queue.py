"""PyTorch's current stream, on NVIDIA's cards, AMD's or the CPU, as the timing loop sees it."""

from functools import cached_property

import torch

from gpubench.harness.backends.device import Device, Launch
from gpubench.harness.faults import DeviceError, Skip
from gpubench.harness.measure.queue import flush_bytes, release_persisting_lines
from gpubench.harness.ops.host import has_pytorch_support
from gpubench.text import one_line


class HostQueue:
    timers: tuple[str, ...] = ("host",)
    cold, marker, device = False, "", torch.device("cpu")
    fault = ""  # why the process is of no more use, where the driver does not say so itself

    def sync(self) -> None: ...

    def flush(self) -> None: ...

    def hold(self, seconds: float) -> None: ...

    def events(self, launch: Launch, hold_s: float) -> float:
        raise NotImplementedError


class CardQueue(HostQueue):
    cold, marker = True, "spin_kernel"  # PyTorch's name for the kernel of torch.cuda._sleep

    def __init__(self, card: Device) -> None:
        self._info = card.info
        if not torch.cuda.is_available() or bool(torch.version.hip) != (card.info.vendor == "amd"):
            raise Skip(f"PyTorch {torch.__version__} cannot use {card.info.name}. Install a build for this driver")
        buses = [
            getattr(torch.cuda.get_device_properties(each), "pci_bus_id", -1)
            for each in range(torch.cuda.device_count())
        ]
        index = buses.index(card.info.pci_bus) if card.info.pci_bus in buses else getattr(card, "ordinal", 0)
        self.device = torch.device("cuda", index)
        self.timers = ("events",) if torch.version.hip else ("cupti", "graph", "events")
        torch.cuda.set_device(self.device)

    @cached_property
    def _words(self) -> torch.Tensor:
        return torch.zeros(flush_bytes(self._info) // 4, dtype=torch.float32, device=self.device)

    def sync(self) -> None:
        if self.fault:
            raise DeviceError(self.fault)
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            raise DeviceError(one_line(str(error).partition("\n")[0])) from error

    def flush(self) -> None:
        release_persisting_lines(self._info)
        self._words.sum()

    def hold(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * self._info.clock_mhz * 1e6))

    def events(self, launch: Launch, hold_s: float) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.hold(hold_s)
        start.record()
        launch()
        end.record()
        self.sync()
        return float(start.elapsed_time(end)) / 1e3


def queue_for(device: Device) -> HostQueue:
    return CardQueue(device) if has_pytorch_support(device.info) else HostQueue()
