"""Whether a pod that has booted is healthy, and is what was rented. `probe` gathers the facts and `judge` is pure."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from gpubench.infra.remote import probe, ssh
from gpubench.infra.remote.download import Source
from gpubench.text import one_line

if TYPE_CHECKING:
    from fabric import Connection

GIB = 1 << 30
SMALL_MEMORY = 0.85  # ECC and the driver take up to an eighth
SMALL_DISK = 0.9  # a file system takes its share
FULL_DISK_BYTES = GIB
POWER_CAP = 0.98
BUSY_PERCENT = 10
CONTEXT_BYTES = 128 << 20  # less than any process that computes on a card holds
TAKEN_MEMORY = 0.1  # a desktop holds less
MAX_REPLY_BYTES = 64 << 10

Text = Annotated[str, Meta(max_length=500)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
_PROBE = Path(probe.__file__).read_text(encoding="utf-8")


class Expected(Struct, kw_only=True):
    """What was advertised."""

    title: str
    device_pattern: str
    memory_gb: float
    vendor: Literal["nvidia", "amd"] = "nvidia"
    gpu_count: int = 1
    disk_gb: float | None = None
    rented: bool = True  # the user's own machine is never rejected


class Gpu(Struct, kw_only=True, omit_defaults=True):
    """None means that it could not be read."""

    name: Text | None = None
    uuid: Text | None = None
    memory_bytes: Count | None = None
    kernel: Text | None = None  # "ok", or what went wrong. None: none was run
    used_bytes: Count | None = None  # before we touched it, as is the load
    busy_percent: Count | None = None
    limit_watts: float | None = None
    default_limit_watts: float | None = None
    uncorrected_errors: Count | None = None  # since the driver was loaded. Always None on a card without ECC
    remap_pending: bool = False
    remap_failed: bool = False


class Found(Struct, kw_only=True, omit_defaults=True):
    gpus: Annotated[list[Gpu], Meta(max_length=64)] = []
    error: Text | None = None  # why no GPU could be reached
    driver: Text | None = None
    disk_bytes: Count | None = None
    disk_free_bytes: Count | None = None
    seconds: float | None = None


class Admission(Struct, kw_only=True):
    expected: Expected
    found: Found
    rejection: str | None  # why the host should be replaced
    findings: list[str]


def check(source: Source, expected: Expected, connection: Connection | None = None) -> Admission:
    """Raises Unreachable or WrongHostKey for the link, which is no verdict on the host."""
    python = shlex.quote(source.python or "python3")
    script = (
        f"# gpubench-admission\ncd {shlex.quote(source.root)}; [ -f env.sh ] && . ./env.sh\n"
        "export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64\n"
        f"{python} -I -S - {expected.vendor} || echo status $?"
    )
    with contextlib.ExitStack() as stack:
        connection = connection or stack.enter_context(ssh.connect(source.login))
        output, _ = stack.enter_context(ssh.started(connection, script, _PROBE.encode(), probe.PATIENCE_S + 15))
        said = line = b""
        # Not to the end: a process that is stuck in a driver never ends.
        while len(said) < MAX_REPLY_BYTES and not line.startswith(b"{") and (line := output.readline(MAX_REPLY_BYTES)):
            said += line
        if not said.endswith(b"\n") and len(said) < MAX_REPLY_BYTES:
            raise EOFError
    try:
        found = msgspec.json.decode(line, type=Found)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        found = Found(error=f"the check ended with {one_line(said[-200:].decode(errors='replace'))!r}")
    return judge(found, expected)


def judge(found: Found, expected: Expected) -> Admission:
    notes = [(rejects, one_line(text)) for rejects, text in _notes(found, expected)]
    faults = [text for rejects, text in notes if rejects and expected.rented]
    rejection = "; ".join(faults[:3]) or None
    return Admission(
        expected=expected, found=found, rejection=rejection, findings=[text for _, text in notes if text not in faults]
    )


def _notes(found: Found, expected: Expected) -> Iterator[tuple[bool, str]]:
    """Each with whether it rejects the host."""
    count = len(found.gpus)
    if found.error:
        yield True, f"{'CUDA' if expected.vendor == 'nvidia' else 'ROCm'} does not start: {found.error}"
    elif count != expected.gpu_count:
        # A sandbox may hide the sysfs by which AMD's cards are found.
        hidden = expected.vendor == "amd" and not count
        yield count < expected.gpu_count and not hidden, f"it shows {count} GPU(s), not {expected.gpu_count}"
    for index, gpu in enumerate(found.gpus):
        for rejects, text in _gpu_notes(gpu, expected):
            yield rejects, f"{f'GPU {index}' if count > 1 else 'the GPU'} {text}"
    if found.disk_bytes is None or found.disk_free_bytes is None:
        yield from [] if found.error else [(False, "the size of the disk could not be read")]
    elif expected.disk_gb and found.disk_bytes < SMALL_DISK * expected.disk_gb * 1e9:
        yield True, f"the disk has {found.disk_bytes / 1e9:.0f} GB, not {expected.disk_gb:g}"
    elif found.disk_free_bytes < max(FULL_DISK_BYTES, (expected.disk_gb or 0) * 1e9 / 2):
        yield found.disk_free_bytes < FULL_DISK_BYTES, f"the disk has only {found.disk_free_bytes / 1e9:.1f} GB free"


def _gpu_notes(gpu: Gpu, expected: Expected) -> Iterator[tuple[bool, str]]:
    if gpu.kernel is None:
        yield False, "was not tried with a kernel"
    elif gpu.kernel != "ok":
        yield True, f"does not compute: {gpu.kernel}"
    if gpu.name and not re.search(expected.device_pattern, gpu.name, re.IGNORECASE):
        # AMD's sysfs gives the board's name, which its maker chooses.
        yield expected.vendor == "nvidia", f"is {gpu.name}, not {expected.title}"
    if gpu.memory_bytes and gpu.memory_bytes < SMALL_MEMORY * expected.memory_gb * GIB:
        yield True, f"has {gpu.memory_bytes / GIB:.0f} GB of memory, not {expected.memory_gb:g}"
    if gpu.uncorrected_errors:
        yield True, f"has had {gpu.uncorrected_errors} uncorrected memory error(s) since its driver was loaded"
    if gpu.remap_failed or gpu.remap_pending:
        yield True, f"has bad memory that {'could not be' if gpu.remap_failed else 'waits for a reset to be'} replaced"

    # A driver that has just been loaded shows load while it clears the memory, with none of it in use.
    used, busy = gpu.used_bytes or 0, (gpu.busy_percent or 0) > BUSY_PERCENT
    taken = used > max(GIB, TAKEN_MEMORY * (gpu.memory_bytes or 0))
    if busy or used > GIB:
        load = f"{gpu.busy_percent}% busy, with " if busy else ""
        yield taken or (busy and used > CONTEXT_BYTES), f"has a neighbour: {load}{used / GIB:.1f} GB in use"

    if gpu.limit_watts and gpu.default_limit_watts and gpu.limit_watts < POWER_CAP * gpu.default_limit_watts:
        yield False, f"is power-capped at {gpu.limit_watts:.0f} W, below its default of {gpu.default_limit_watts:.0f} W"
    values = {
        "name": gpu.name,
        "memory": gpu.memory_bytes,
        "memory in use": gpu.used_bytes,
        "load": gpu.busy_percent,
        "power limit": gpu.limit_watts,
        "memory errors": 0 if "GeForce" in (gpu.name or "") else gpu.uncorrected_errors,  # which has no ECC
    }
    if unread := [name for name, value in values.items() if value is None]:
        yield False, f"does not tell its {', '.join(unread)}"
