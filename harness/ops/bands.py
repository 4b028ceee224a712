"""Guard bands around an op's arguments, and around what a candidate allocates."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from gpubench.harness.check import bands
from gpubench.harness.faults import Mismatch
from gpubench.harness.ops import tensors

_aten = torch.ops.aten
_EMPTY = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_FILLED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.full_like, _aten.clone}


class Banded:
    """Memory between two bands."""

    def __init__(self, nbytes: int, device: torch.device, start: int, marks: bands.Bands) -> None:
        memory = torch.empty(nbytes + bands.SPARE_BYTES, dtype=torch.uint8, device=device)
        self._marks, self._sides = marks, (memory[:start], memory[start + nbytes :])
        for side in self._sides:
            side.fill_(marks.byte)
        self.bytes = memory[start : start + nbytes]
        # A storage of its own, so that a tensor in it has the offset that it had before.
        self.storage: UntypedStorage = memory.untyped_storage()[start : start + nbytes]

    def check(self) -> None:
        if bool((torch.cat(self._sides) != self._marks.byte).any()):
            self._marks.check(*(side.cpu().numpy() for side in self._sides))


class Guarded:
    """A copy of a call's arguments, each at a new address and between bands."""

    def __init__(self, originals: dict[int | str, Any], writes: Collection[int | str]) -> None:
        self._start, self._copies = bands.next_start(), list[tuple[str, Banded, Tensor | None]]()
        self._places: dict[int, tuple[str, bool]] = {}
        for key, value in originals.items():
            for name, each in tensors.tensors(value, f"argument {key}").items():
                if tensors.is_plain(each) and (key in writes or each.untyped_storage().data_ptr() not in self._places):
                    self._places[each.untyped_storage().data_ptr()] = name, key in writes
        self.arguments: dict[int | str, Any] = tensors.moved(originals, self._copy)

    def _copy(self, old: Tensor) -> UntypedStorage:
        source, (name, written) = tensors.whole(old.untyped_storage()), self._places[old.untyped_storage().data_ptr()]
        marks = bands.Bands(name, bands.SENTINEL if written else bands.POISON)
        copy = Banded(source.numel(), old.device, self._start, marks)
        copy.bytes.copy_(source)
        self._copies.append((name, copy, None if written else source))
        return copy.storage

    def clear(self) -> None:
        for _, copy, _ in self._copies:
            copy.bytes.zero_()

    def refill(self, originals: dict[int | str, Any]) -> None:
        """Values of the same form, at the same addresses."""
        sources: list[Tensor] = []

        def note(each: Tensor) -> UntypedStorage:
            sources.append(tensors.whole(each.untyped_storage()))
            return each.untyped_storage()

        tensors.moved(originals, note)
        for index, ((name, copy, old), source) in enumerate(zip(self._copies, sources, strict=True)):
            copy.bytes.copy_(source)
            self._copies[index] = name, copy, None if old is None else source

    def check(self) -> None:
        for name, copy, source in self._copies:
            copy.check()
            if source is not None and not tensors.identical(copy.bytes, source):
                raise Mismatch(f"it wrote to {name}, which the op does not declare in `writes`")


class _Allocations(TorchDispatchMode):
    """It sees the allocations of C++ extensions too."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Banded] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, for seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made, kind = func(*args, **(kwargs or {})), getattr(func, "overloadpacket", None)
        if not (kind in _EMPTY or kind in _FILLED) or not tensors.is_plain(made) or not made.numel() or made.is_meta:
            return made
        marks = bands.Bands(f"a tensor of shape {tuple(made.shape)} that it allocated", bands.SENTINEL)
        memory = Banded(made.untyped_storage().nbytes(), made.device, bands.BAND_BYTES, marks)
        if kind in _EMPTY:
            memory.bytes.fill_(bands.POISON)
        else:
            memory.bytes.copy_(tensors.whole(made.untyped_storage()))
        self.made.append(memory)
        return made.set_(memory.storage, made.storage_offset(), made.shape, made.stride())


@contextmanager
def guarded_allocations() -> Iterator[list[Banded]]:
    """What is allocated meanwhile lies between bands, and starts as NaN if it was asked for empty."""
    # torch.compile gives up for good on a function that it first meets under such a mode.
    compiling = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if compiling else nullcontext(), _Allocations() as mode:
        yield mode.made
