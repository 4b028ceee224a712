"""Guard bands: known bytes on both sides of a buffer, which moves between them from call to call."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubench.harness.faults import Mismatch

POISON = 0xFF  # NaN in every floating type, so a read past an input spoils the answer
# Around what is written: a small negative number, since arithmetic on a NaN can leave its bytes as they were.
SENTINEL = 0xBC
BAND_BYTES = 16 << 10
STEP_BYTES = 1024  # keeps the alignment that any allocator gives
PLACES = 32
SPARE_BYTES = 2 * BAND_BYTES + PLACES * STEP_BYTES

_turns = itertools.count()


def next_start() -> int:
    """Where one call's buffers start, each in its own size plus SPARE_BYTES."""
    return BAND_BYTES + next(_turns) * 7 % PLACES * STEP_BYTES


@dataclass(frozen=True)
class Bands:
    what: str
    byte: int

    def check(self, before: NDArray[Any], after: NDArray[Any]) -> None:
        if (spoilt := np.flatnonzero(after != self.byte)).size:
            raise Mismatch(f"it wrote up to {spoilt[-1] + 1} bytes past the end of {self.what}")
        if (spoilt := np.flatnonzero(before != self.byte)).size:
            raise Mismatch(f"it wrote up to {before.size - spoilt[0]} bytes before the start of {self.what}")
