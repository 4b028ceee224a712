"""Finding AMD cards through HIP. This process loads HIP only for a lane in use, once a child has survived it."""

import importlib
import os
from collections.abc import Callable
from functools import cache, partial

from msgspec import structs

from gpubench.harness.backends import apart
from gpubench.harness.backends.device import Device, Info
from gpubench.harness.faults import Skip

FIND_S = 30
_RUNTIME = "gpubench.harness.backends.hip_runtime"


def find() -> list[tuple[Info, Callable[[Info], Device]]]:
    if not (os.path.exists("/dev/kfd") or os.environ.get("ROCM_PATH")):
        raise Skip("there is no AMD driver")
    return [(structs.replace(info), partial(_open, ordinal)) for ordinal, info in enumerate(_cards())]


@cache
def _cards() -> list[Info]:
    try:
        return list(apart.call(_RUNTIME, "cards", timeout_s=FIND_S))
    except apart.Crashed as error:
        raise Skip(f"HIP {error}") from error


def _open(ordinal: int, info: Info) -> Device:
    device: Device = importlib.import_module(_RUNTIME).HipDevice(ordinal, info)
    return device
