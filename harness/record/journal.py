"""`log.txt` and the terminal: the harness's own lines, and the lines of the user's program as they are printed."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import IO

from gpubench.harness.record import log
from gpubench.masking import Mask

MAX_OUTPUT_BYTES = 1 << 30  # of the program's lines; past it they would fill the pod's disk
MAX_LINE_BYTES = 1 << 14
REDRAW_S = 2.0  # how often a line that is unfinished, or is redrawn in place, is shown

_MARK = log.OUTPUT_MARK.encode()


class Journal:
    def __init__(self, file: IO[bytes], mask: Mask, clock: Callable[[], float]) -> None:
        self.mask, self._file, self._clock = mask, file, clock
        self._noted = copy(mask)
        self._room = MAX_OUTPUT_BYTES
        self._partial, self._shown, self._since = b"", b"", 0.0

    def note(self, data: bytes) -> None:
        """Any piece of what a kernel pack printed, for the file alone. An empty one is the last."""
        if shown := self._noted.feed(data) if data else self._noted.flush():
            self._write(self._own(shown.decode(errors="replace").removesuffix("\n")))

    def say(self, text: str) -> None:
        self._show(self._own(text))

    def log(self, text: str) -> None:
        self.say(log.stamped(self._clock(), text))

    def output(self, data: bytes) -> None:
        """Any piece of what the program printed, with its secrets masked."""
        lines, newline, rest = (self._partial + data).rpartition(b"\n")
        if newline or not self._partial:
            self._since = time.monotonic()
        if newline:
            self._lines(b"\n".join(map(_last_state, lines.split(b"\n"))) if b"\r" in lines else lines)
        self._partial = rest[max(0, rest.rstrip(b"\r").rfind(b"\r")) :]
        if len(self._partial) > MAX_LINE_BYTES:
            self.end_line()

    def tick(self) -> None:
        if self._partial and time.monotonic() - self._since > REDRAW_S:
            self._since = time.monotonic()
            if b"\r" not in self._partial:
                self.end_line()
            elif (state := _last_state(self._partial)) != self._shown:
                self._shown = state
                self._lines(state)

    def end_line(self) -> None:
        if state := _last_state(self._partial):
            self._lines(state)
        self._partial = b""

    def _lines(self, lines: bytes) -> None:
        if self._room > 0:
            self._show(_MARK + lines.replace(b"\n", b"\n" + _MARK) + b"\n")
            self._room -= len(lines) + 1
            if self._room <= 0:
                self.log(
                    f"The output has passed {MAX_OUTPUT_BYTES >> 20} MiB. The job goes on, and the rest is dropped."
                )

    def _own(self, text: str) -> bytes:
        """No line of ours may look like the program's."""
        return self.mask.hide(f"\n{text}\n".encode(errors="replace")).replace(b"\n" + _MARK, b"\n " + _MARK)[1:]

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk shows when the record is saved
            self._file.write(data)

    def _show(self, data: bytes) -> None:
        self._write(data)
        with suppress(OSError):  # a closed terminal must not cost the run
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]
