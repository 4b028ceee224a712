"""Block shapes. The best one differs by card, so a case offers a few and the harness's trial picks one."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from gpubench.harness.pack import Device

C_TYPES = {"float32": "f32", "float64": "f64", "int32": "i32"}


class Shape(Protocol):
    @property
    def threads(self) -> int: ...

    def _asdict(self) -> dict[str, Any]: ...


S = TypeVar("S", bound=Shape)


def defines(shape: Shape, **more: int | str) -> dict[str, int | str]:
    return {name.upper(): value for name, value in shape._asdict().items()} | more


def offered(device: Device, shapes: Sequence[S]) -> list[S]:
    """The first shape must run anywhere. A CPU gets no other: its compiler is slow, and the shape matters little."""
    others = shapes[1:] if device.info.kind == "gpu" else ()
    return [shapes[0], *(each for each in others if each.threads <= device.info.max_threads)]
