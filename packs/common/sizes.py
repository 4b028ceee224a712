"""How large a case is: by the kind of device, by --set, and by what the card can hold.

A card gets the full size in every profile: a smaller one would measure its cache.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gpubench.harness.pack import Absent, Case, Context, Settings, Unit, Variant

MAX_ELEMENTS = 1 << 30

# The rest is for the driver, a display, and the vendors' libraries with their own copies.
_MEMORY_SHARE = 0.4


@dataclass(frozen=True)
class Size:
    count: int
    wanted: int
    key: str
    given: bool

    def name(self, case: str) -> str:
        """A size that the user chose makes another case, which no table mistakes for the usual one."""
        return f"{case} {self.key}={self.wanted}" if self.given else case

    def detail(self, **more: Any) -> dict[str, Any]:
        detail = {self.key: self.count, **more}
        if self.count != self.wanted:
            detail["note"] = f"shrunk from {self.key}={self.wanted} to {self.count} to fit this card's memory"
        return detail


@dataclass(frozen=True)
class Knob:
    """A --set key that holds a size."""

    key: str
    most: int

    def validate(self, settings: Settings) -> None:
        settings.integer(self.key, 1, 1, self.most)

    def fit(self, context: Context, gpu: int, cpu: int, buffers: int, nbytes: Callable[[int], int]) -> Size:
        """Halves the size until `buffers` buffers of `nbytes(size)` fit."""
        info = context.device.info
        count = wanted = context.settings.integer(self.key, gpu if info.kind == "gpu" else cpu, 1, self.most)
        room = min(info.memory_bytes * _MEMORY_SHARE / buffers, info.max_buffer_bytes * 0.99)
        while count > 1 and nbytes(count) > room:
            count //= 2
        return Size(count, wanted, self.key, self.key in context.settings)


ELEMENTS = Knob("elements", MAX_ELEMENTS)


def memory_case(
    name: str,
    size: Size,
    moved: int,
    variants: Callable[[], Iterable[Variant | Absent]],
    held: int | None = None,
    **detail: Any,
) -> Case:
    """A case in GB/s that must move `moved` bytes for each element, and holds as many unless `held` differs."""
    return Case(
        size.name(name),
        Unit("GB/s", 1e9),
        moved * size.count,
        variants,
        choose=True,
        moved_bytes=moved * size.count,
        working_set_bytes=(held or moved) * size.count,
        detail=size.detail(**detail),
    )
