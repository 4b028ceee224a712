"""One SSH command that sends what the pod lacks, starts its agent and streams the events: few round trips."""

from __future__ import annotations

import os
import shlex
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import msgspec

from gpubench.bench.pod.agent import MARK
from gpubench.errors import GpubenchError
from gpubench.infra.config.settings import MAX_MINUTES
from gpubench.infra.remote import ssh
from gpubench.infra.rental.rentals import Rental

if TYPE_CHECKING:
    from fabric import Connection

    from gpubench.bench.run.upload import Upload

SILENCE_S = 20.0  # the agent speaks every two seconds
SLOWEST_BYTES_PER_S = 50_000
IN_FLIGHT_BYTES = 2 << 20  # OpenSSH's window
MAX_EVENT_BYTES = 1 << 18
TOO_OLD = 99

PYTHONS = ["python3", "python", *(f"python3.{minor}" for minor in range(14, 9, -1)), "/opt/conda/bin/python"]

# Any Python can read this much. The input starts with the size of the agent's zip file, or 0 if it was sent.
BOOT = f"""\
import os, sys
if sys.version_info < (3, 10):
    sys.exit({TOO_OLD})
root, agent = os.getcwd(), os.path.abspath(sys.argv[1])
zipped = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
if zipped and not os.path.isdir(agent):
    import io, shutil, zipfile
    draft = "%s.%d" % (agent, os.getpid())
    try:
        zipfile.ZipFile(io.BytesIO(zipped)).extractall(draft)
        os.rename(draft, agent)
    except OSError as error:
        shutil.rmtree(draft, True)
        os.path.isdir(agent) or sys.exit(str(error))
if not os.path.isdir(agent):
    print('{MARK}{{"kind": "no agent"}}')
    sys.exit()
os.chdir(agent)
import pathlib
from gpubench.bench.pod.agent import main
main(pathlib.Path(root))
"""

# Standard input is always read to its end: the client listens only once it has sent everything.
SCRIPT = """\
trap 'cat >/dev/null' EXIT
cd {root} 2>/dev/null || {{ echo "Its folder is gone."; exit 1; }}
[ ! -f env.sh ] || . ./env.sh
{exports}
for python in {pythons}; do
  command -v "$python" >/dev/null || continue
  "$python" -S -c {boot} agents/{agent}
  case $? in {too_old}|126|127) ;; *) exit;; esac
done
echo "It has no Python 3.10 or later on its PATH. Name one in GPUBENCH_POD_PYTHON."
"""

Last = Literal["no agent", "upload", "late", "wiped", "error", "ended"]


class Event(msgspec.Struct):
    kind: Literal[Last, "missing", "started", "attached", "setup", "log", "beat"]
    stamp: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{8}T[0-9]{6}Z\Z")] | None = None
    text: str = ""
    skipped: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)] = 0  # bytes of the log before `text`
    offsets: dict[Literal["setup", "log"], int] = {}
    pieces: list[str] = []
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    rc: int = 0


class _Watch:
    """Cuts a connection that takes no more of the upload, or says nothing after it."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self.connection, self.seconds = connection, seconds
        self.timer: threading.Timer | None = None

    def over(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self.cancel()
            self.timer = threading.Timer(self.seconds, self.connection.transport.close)
            self.timer.daemon = True
            self.timer.start()
            yield block

    def cancel(self) -> None:
        if self.timer:
            self.timer.cancel()


def converse(
    rental: Rental, connection: Connection, upload: Upload, data: Iterable[bytes], on_event: Callable[[Event], None]
) -> Event:
    """Passes on the events of progress, and returns the last one. Raises `ssh.Unreachable` if the link breaks."""
    watch = _Watch(connection, SILENCE_S + min(upload.due_bytes, IN_FLIGHT_BYTES) / SLOWEST_BYTES_PER_S)
    noise: deque[str] = deque(maxlen=5)
    script = _script(rental, upload.agent_id)
    try:
        with ssh.started(connection, script, watch.over(data), MAX_MINUTES * 60) as (
            output,
            channel,
        ):
            channel.settimeout(SILENCE_S)
            while (line := output.readline(MAX_EVENT_BYTES)).endswith(b"\n"):
                if not line.startswith(MARK.encode()):
                    noise.append(line[:300].decode(errors="replace").strip())
                    continue
                watch.cancel()
                event = _decode(line)
                if event.kind in get_args(Last):
                    return event
                on_event(event)
            if len(line) >= MAX_EVENT_BYTES:
                raise GpubenchError(f"The pod sent a line longer than the limit of {MAX_EVENT_BYTES >> 10} KiB.")
            if not noise or not connection.transport.is_active():
                raise EOFError
    finally:
        watch.cancel()
    return Event("error", text="\n".join(noise))


def _decode(line: bytes) -> Event:
    try:
        return msgspec.json.decode(line[len(MARK) :], type=Event)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise GpubenchError(f"The pod sent {line[:200]!r} instead of its progress.") from None


def _script(rental: Rental, agent_id: str) -> str:
    chosen = os.environ.get("GPUBENCH_POD_PYTHON") or (sys.executable if rental.cloud == "local" else None)
    arch = os.environ.get("CUDA_ARCH")
    return SCRIPT.format(
        root=shlex.quote(rental.root),
        exports=f"export CUDA_ARCH={shlex.quote(arch)}" if arch else "",
        pythons=shlex.join([chosen, *PYTHONS] if chosen else PYTHONS),
        boot=shlex.quote(BOOT),
        agent=agent_id,
        too_old=TOO_OLD,
    )
