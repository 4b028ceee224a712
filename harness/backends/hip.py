"""Finding AMD cards through HIP. This process loads HIP only for a lane in use, once a child has survived it."""

import importlib
import os
from collections.abc import Callable
from functools import cache, partial

from msgspec import structs

from gpubench.harness.backends import apart
from gpubench.harness.backends.device import Device, Info

FIND_S = 30
_RUNTIME = "gpubench.harness.backends.hip_runtime"


def find() -> list[tuple[Info, Callable[[Info], Device]]]:
    if not (os.path.exists("/dev/kfd") or os.environ.get("ROCM_PATH")):
        return []
    return [(structs.replace(info), partial(_open, ordinal)) for ordinal, info in enumerate(_cards())]


@cache
def _cards() -> list[Info]:
    return list(apart.call(_RUNTIME, "cards", timeout_s=FIND_S))


def _open(ordinal: int, info: Info) -> Device:
    device: Device = importlib.import_module(_RUNTIME).HipDevice(ordinal, info)
    return device
