"""Running one shell line: bounded in time and output, and leaving no process behind."""

import contextlib
import os
import secrets
import selectors
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from gpubench.harness.command.metrics import visible

MAX_OUTPUT_BYTES = 16 << 20  # of the build, and of all of a pack's runs together
PROGRESS_S = 10.0

# The command stays in the harness's process group, so that whatever ends the harness ends it too. Its own processes
# are known by this variable instead, which even a daemon inherits.
_MARK = "GPUBENCH_COMMAND"


class Outcome(NamedTuple):
    code: int
    text: str
    stopped: str | None  # why it was killed


def run_line(
    line: str, folder: Path, env: Mapping[str, str], timeout_s: float, transcript: Path, log: Callable[[str], None]
) -> Outcome:
    """Standard output and error are read together, and appended to `transcript` as they come."""
    mark = secrets.token_hex(8)
    output = bytearray()
    stopped = None
    started = spoke = time.monotonic()
    earlier = set(psutil.process_iter())
    with (
        transcript.open("ab", buffering=0) as file,
        selectors.DefaultSelector() as selector,
        # Without -e and pipefail, a crash in an earlier line or before a pipe would pass for success.
        subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", line],
            cwd=folder,
            env={**env, _MARK: mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as shell,
    ):
        assert shell.stdout
        selector.register(shell.stdout, selectors.EVENT_READ)
        room = MAX_OUTPUT_BYTES - file.tell()
        try:
            while not stopped:
                # Polled before the read, so that nothing that the shell wrote is missed. A child that it left
                # behind may hold the pipe open for ever.
                ended = shell.poll() is not None
                chunk = os.read(shell.stdout.fileno(), 1 << 16) if selector.select(0 if ended else 0.05) else None
                if chunk:
                    file.write(chunk[: room - len(output)])
                    output += chunk
                elif ended:
                    break
                elif chunk is not None:
                    selector.unregister(shell.stdout)
                now = time.monotonic()
                if len(output) > room:
                    stopped = (
                        f"printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB; use a file in $GPUBENCH_OUT"
                    )
                elif now - started > timeout_s:
                    stopped = f"did not end within {timeout_s:g} s; raise `minutes` or `timeout`"
                elif now - spoke > PROGRESS_S:
                    spoke = now
                    log(f"{now - started:.0f} s: {visible(output[-1000:]).rstrip().rpartition(os.linesep)[2][:160]}")
        finally:
            _end_all(shell, mark, earlier)
    return Outcome(shell.returncode, visible(output), stopped)


def _end_all(shell: "subprocess.Popen[bytes]", mark: str, earlier: set[psutil.Process]) -> None:
    doomed = []
    if shell.poll() is None:
        with contextlib.suppress(psutil.Error):
            doomed = psutil.Process(shell.pid).children(recursive=True)
        shell.kill()
    # Again until none is left, since one may fork meanwhile; bounded, since a driver can hold a killed process.
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and (
        doomed := doomed + [each for each in psutil.process_iter() if each not in earlier and _carries(each, mark)]
    ):
        while doomed:
            with contextlib.suppress(psutil.Error):
                doomed.pop().kill()
        time.sleep(0.01)


def _carries(process: psutil.Process, mark: str) -> bool:
    try:
        return bool(process.environ().get(_MARK) == mark)
    except (psutil.Error, OSError):
        return False
