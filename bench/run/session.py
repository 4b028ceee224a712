"""One SSH command that uploads the bundle, starts the pod's agent and streams its events: few round trips."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from gpubench.bench.bundle.archive import Bundle
from gpubench.bench.pod.agent import MARK
from gpubench.bench.pod.jobs import Order
from gpubench.errors import GpubenchError
from gpubench.infra.config.settings import MAX_MINUTES
from gpubench.infra.remote import ssh
from gpubench.infra.rental.rentals import Rental

if TYPE_CHECKING:
    from fabric import Connection

SILENCE_S = 20.0  # the agent speaks every two seconds
SLOWEST_BYTES_PER_S = 50_000
MAX_EVENT_BYTES = 1 << 18

PYTHONS = ["python3", "python", *(f"python3.{minor}" for minor in range(14, 9, -1)), "/opt/conda/bin/python"]

# Standard input is always read to its end: the desk listens only once it has sent everything.
SCRIPT = """\
fail() {{ cat >/dev/null; printf '%s\\n' "$1" | tail -n 3; exit 1; }}
cd {root} || fail "Its folder is gone."
[ ! -f env.sh ] || . ./env.sh
{exports}
if [ ! -d bundles/{sha256} ]; then
  {attached} || {{ echo '{mark}{{"kind": "upload"}}'; exit; }}
  draft=bundles/draft.$$
  why=$(mkdir -p $draft 2>&1 && tar -xzf - -C $draft 2>&1) || {{ rm -rf $draft; fail "$why"; }}
  [ -d bundles/{sha256} ] || mv $draft bundles/{sha256}
  rm -rf $draft
fi
cat >/dev/null
cd bundles/{sha256}
for python in {pythons}; do
  "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null &&
    exec "$python" -m gpubench.bench.pod.agent {root} {order}
done
fail "It has no Python 3.10 or later on its PATH. Name one in GPUBENCH_POD_PYTHON."
"""


class Event(msgspec.Struct):
    kind: Literal["upload", "started", "attached", "late", "wiped", "error", "lines", "stage", "beat", "ended"]
    stamp: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{8}T[0-9]{6}Z\Z")] | None = None
    text: str = ""
    offsets: dict[Literal["setup", "log"], int] = {}
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    rc: int = 0


def converse(
    rental: Rental,
    connection: Connection,
    bundle: Bundle,
    order: Order,
    upload: bool,
    on_event: Callable[[Event], None],
) -> Event:
    """Passes on the events of progress, and returns the last one. Raises `ssh.Unreachable` if the link breaks."""
    data = bundle.path.read_bytes() if upload else b""
    first_word = threading.Timer(SILENCE_S + len(data) / SLOWEST_BYTES_PER_S, connection.transport.close)
    first_word.daemon = True
    first_word.start()
    noise: deque[str] = deque(maxlen=5)
    try:
        with ssh.started(connection, _script(rental, order, upload), data, MAX_MINUTES * 60) as (output, channel):
            channel.settimeout(SILENCE_S)
            while (line := output.readline(MAX_EVENT_BYTES)).endswith(b"\n"):
                if not line.startswith(MARK.encode()):
                    noise.append(line[:300].decode(errors="replace").strip())
                    continue
                first_word.cancel()
                event = _decode(line)
                if event.kind in ("upload", "late", "wiped", "error", "ended"):
                    return event
                on_event(event)
            if len(line) >= MAX_EVENT_BYTES:
                raise GpubenchError(f"The pod sent a line longer than the limit of {MAX_EVENT_BYTES >> 10} KiB.")
            if not noise or not connection.transport.is_active():
                raise EOFError
    finally:
        first_word.cancel()
    return Event("error", text="\n".join(noise))


def _decode(line: bytes) -> Event:
    try:
        return msgspec.json.decode(line[len(MARK) :], type=Event)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise GpubenchError(f"The pod sent {line[:200]!r} instead of its progress.") from None


def _script(rental: Rental, order: Order, upload: bool) -> str:
    chosen = os.environ.get("GPUBENCH_POD_PYTHON") or (sys.executable if rental.cloud == "local" else None)
    arch = os.environ.get("CUDA_ARCH")
    return SCRIPT.format(
        root=shlex.quote(rental.root),
        exports=f"export CUDA_ARCH={shlex.quote(arch)}" if arch else "",
        sha256=order.bundle,
        attached="true" if upload else "false",
        mark=MARK,
        pythons=shlex.join([chosen, *PYTHONS] if chosen else PYTHONS),
        order=shlex.quote(json.dumps(dataclasses.asdict(order))),
    )
