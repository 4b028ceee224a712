"""Running one shell line: its output passed on as it is printed, bounded in time, and leaving no process behind."""

import os
import select
import signal
import subprocess
import sys
import time
import tty
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from fcntl import ioctl
from pathlib import Path
from struct import pack
from termios import TIOCSWINSZ
from typing import NamedTuple

import psutil

import gpubench
from gpubench.harness.command import keeper

TICK_S = 0.1
BATCH_BYTES = 1 << 18
LAST_READS = 64

_LIBRARIES = os.pathsep.join(str(Path(each.__file__ or "").parents[1]) for each in (gpubench, psutil))
# A terminal makes C's stdout write each line at once. These keep a program from drawing on it, or paging.
_PLAIN_TERMINAL = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat"}


class Listener(NamedTuple):
    output: Callable[[bytes], None]
    tick: Callable[[], str | None]  # called often; a reason stops the line
    stdout: Callable[[bytes], None] | None = None  # given, it gets standard output, apart from standard error


class Outcome(NamedTuple):
    code: int  # as a shell reports it: 128 + N after signal N
    seconds: float
    stopped: str | None  # why it was ended

    def __str__(self) -> str:
        if 128 < self.code < 128 + signal.SIGSYS and not self.stopped:
            return f"was killed: {signal.strsignal(self.code - 128)} (status {self.code})"
        return self.stopped or f"exited with status {self.code}"


def run_line(line: str, folder: Path, env: Mapping[str, str], listener: Listener, held: Sequence[int] = ()) -> Outcome:
    """`held` are descriptors to keep open until the line's last process has gone."""
    with ExitStack() as ours:
        with ExitStack() as theirs:

            def opened(ends: tuple[int, int]) -> tuple[int, int]:
                ours.callback(os.close, ends[0])
                theirs.callback(os.close, ends[1])
                return ends

            report, reporter = opened(os.pipe())
            screen, terminal = opened(os.openpty())
            tty.setraw(terminal)
            ioctl(terminal, TIOCSWINSZ, pack("4H", 50, 120, 0, 0))
            readers, stdout = {screen: listener.output}, terminal
            if listener.stdout:
                piped, stdout = opened(os.pipe())
                readers[piped] = listener.stdout
            # Without -e and pipefail, a crash in an earlier line or before a pipe would pass for success.
            shell = ["bash", "-e", "-o", "pipefail", "-c", line]
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, _LIBRARIES, str(reporter), *shell],
                cwd=folder,
                env={**env, **_PLAIN_TERMINAL, keeper.MARK: os.urandom(8).hex()},
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=terminal,
                pass_fds=[reporter, *held],
                start_new_session=True,  # it must outlive a kill of our group, to end the line
            )
        assert process.stdin
        stopped = None
        try:
            while not _pass_on(readers, report) and not (stopped := listener.tick()):
                pass
        finally:
            process.stdin.close()
            while not _pass_on(readers, report):  # what it says as it stops is kept too
                pass
            process.wait()
        said = os.read(report, 100).split()
    code, seconds = (int(said[0]), float(said[1])) if said else (process.returncode, 0.0)
    return Outcome(code if code >= 0 else 128 - code, seconds, stopped)


def _pass_on(readers: dict[int, Callable[[bytes], None]], report: int) -> bool:
    """Waits briefly for output, and says whether the line has ended and all of it has been read."""
    ended = report in select.select([report, *readers], [], [], TICK_S)[0]
    # At the end, all that its buffers can hold and no more: a process that got away may print for ever.
    for _ in range(LAST_READS if ended else 1):
        for source in select.select(list(readers), [], [], 0)[0]:
            if data := _read(source):
                readers[source](data)
            else:
                del readers[source]
    return ended


def _read(source: int) -> bytes:
    """All that is there, since a terminal gives 4 KiB at a time. Empty at the end."""
    data, deadline = bytearray(), time.monotonic() + TICK_S / 5
    try:
        while chunk := os.read(source, BATCH_BYTES):
            data += chunk
            if len(data) >= BATCH_BYTES or time.monotonic() > deadline or not select.select([source], [], [], 0.002)[0]:
                break
    except OSError:  # how a terminal on Linux says that its last writer has gone
        pass
    return bytes(data)
