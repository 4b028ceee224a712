"""What the gate, the stages and the worker need to know of a hash function."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpubench.harness.backends.device import Info
from gpubench.harness.backends.source import Defines, Source
from gpubench.harness.pack import MIB, Buffer, Device, Kernel, Program
from gpubench.packs.igneumhash.reference import Words

FOLDER = Path(__file__).parent
MAX_HEIGHT = (1 << 31) - 1


class Shape(NamedTuple):
    """One build of a `search` kernel."""

    name: str
    threads: int
    tile: int  # the nonces of one block
    defines: Defines
    shared_percent: int | None = None  # CUDA: how much of the L1 to ask for as shared memory
    source: Source | None = None  # where it is not the puzzle's usual kernel

    def kernel(self, program: Program) -> Kernel:
        kernel = program.kernel("search")
        if self.shared_percent:
            kernel.prefer_shared(self.shared_percent)
        return kernel


class Puzzle(ABC):
    """A hash function at one size and height. Subclasses are frozen, so that host results can be cached by them."""

    dataset_mib: int

    @property
    def table_bytes(self) -> int:
        """The size of what the kernel reads."""
        return self.dataset_mib * MIB

    @property
    @abstractmethod
    def item_bytes(self) -> int: ...

    @property
    @abstractmethod
    def reads(self) -> int:
        """Items read for one hash."""

    @property
    def public(self) -> dict[int, bytes]:
        """Published hashes of the gate's header, by nonce."""
        return {}

    @abstractmethod
    def detail(self) -> dict[str, int]:
        """Its parameters, for the record."""

    @abstractmethod
    def at(self, height: int) -> "Puzzle": ...

    @abstractmethod
    def shares_table(self, other: "Puzzle") -> bool: ...

    @abstractmethod
    def reference(self, header: bytes, nonces: Sequence[int]) -> list[bytes]:
        """Hashes from the host alone."""

    @abstractmethod
    def job(self, header: bytes) -> Words:
        """The kernel's `Job` argument."""

    @abstractmethod
    def shapes(self, info: Info) -> list[Shape]:
        """Those worth a trial on this kind of device. The worker uses the first."""

    @abstractmethod
    def search_source(self) -> Source: ...

    @abstractmethod
    def build_source(self) -> tuple[Source, Defines]: ...

    @abstractmethod
    def build_table(self, device: Device) -> Buffer: ...

    @abstractmethod
    def check_table(self, table: Buffer, *, whole: bool) -> Iterator[str]:
        """A line for each check that passed. `whole` allows reading all of it."""

    def start_on_host(self) -> None:  # noqa: B027
        """Start, on a spare core, what `build_table` will need of the host."""

    def needs_rests(self, info: Info) -> bool:
        """Whether batches back to back could take the card to its power limit."""
        return True

    def moved_bytes(self, hashes: float, info: Info) -> float | None:
        """What the L2 cannot have served."""
        return hashes * self.reads * self.item_bytes * max(0.0, 1 - info.l2_bytes / self.table_bytes) or None

    def compile(self, device: Device, shape: Shape) -> Program:
        return device.compile(shape.source or self.search_source(), shape.defines)
