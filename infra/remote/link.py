"""The client's end of the frames that `sender` reads and writes. No wait here keeps the caller from giving up."""

from __future__ import annotations

import contextlib
import queue
import shlex
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpubench.errors import GpubenchError
from gpubench.infra.remote import sender, ssh

if TYPE_CHECKING:
    from fabric import Connection
    from paramiko import Channel

TICK_S = 0.2
WINDOW_BYTES = 16 << 20  # OpenSSH's 2 MiB allow only 14 MB/s over 150 ms
MAX_FRAME_BYTES = 8 << 20
START = "gpubench-frames-follow"  # whatever a login script prints comes before this line

T = TypeVar("T")
Size = Annotated[int, Meta(ge=0, le=1 << 44)]
Time = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Text = Annotated[str, Meta(max_length=500)]
_BATCH = Meta(max_length=sender.BATCH)


class BadCopy(GpubenchError):
    """The pod sent something that is not a copy of its runs."""


class Run(Struct, tag="run"):
    stamp: str
    finished: bool
    whole: bool
    token: Text
    anew: bool  # the changes that follow are to an empty listing
    left: Annotated[list[tuple[Text, Text]], Meta(max_length=sender.MAX_NAMED)] = []
    left_count: Size = 0


class Changes(Struct, tag="changes"):
    gone: Annotated[list[str], _BATCH] = []
    files: Annotated[list[tuple[str, Size, Time, bool]], _BATCH] = []


class Listed(Struct, tag="listed"):
    busy: bool


class Small(Struct, tag="small"):
    # Size and time. No size: our copy is the same.
    files: Annotated[list[tuple[Size | None, Time]], Meta(min_length=1, max_length=sender.BATCH)]


class Begin(Struct, tag="begin"):
    size: Size
    keep: Size
    mtime_ns: Time


class End(Struct, tag="end"):
    change: Literal["none", "grew", "rewritten"]  # while it was read


class Skip(Struct, tag="skip"):
    why: Text


class Marked(Struct, tag="marked"):
    pass


Message = Run | Changes | Listed | Small | Begin | End | Skip | Marked
_MESSAGES: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Link:
    def __init__(self, report: Callable[[int, float], None]) -> None:
        """`report` gets the bytes received and the seconds spent waiting since the last of them. It may raise."""
        self.report = report
        self.received = 0
        self._silent_s = self._reported_at = 0.0
        self._heartbeats, self._opened_at = 0, time.monotonic()
        self._unread = memoryview(b"")
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel: Channel

    def tick(self) -> None:
        if time.monotonic() - self._reported_at >= TICK_S:
            self._reported_at = time.monotonic()
            self.report(self.received, self._silent_s)

    def wait_for(self, work: Callable[[], T], on_pod: bool = False) -> T:
        outcome = in_thread(work)
        while True:
            before = time.monotonic()
            if wait([outcome], TICK_S / 2).done:
                return outcome.result()
            self._silent_s += time.monotonic() - before if on_pod else 0
            self.tick()

    @contextlib.contextmanager
    def running(self, script: str, login: ssh.Login, connection: Connection | None) -> Iterator[None]:
        """Start the script, on a connection of its own unless one is given."""
        opened: Future[Channel] = Future()

        def serve() -> None:
            import paramiko

            try:
                with contextlib.ExitStack() as stack:
                    transport = (connection or stack.enter_context(ssh.connect(login))).transport
                    channel = stack.enter_context(transport.open_session(WINDOW_BYTES, 1 << 17, ssh.CONNECT_S))
                    channel.set_combine_stderr(True)  # unread errors would pile up in memory
                    # The login shell may be any shell.
                    ssh.execute(channel, shlex.join(["sh", "-c", f"echo {START}\n{script}"]))
                    channel.settimeout(TICK_S / 2)
                    opened.set_result(channel)
                    while data := self._outbox.get():
                        while data and not over.is_set():
                            with contextlib.suppress(TimeoutError):
                                data = data[channel.send(data) or len(data) :]
            except (paramiko.SSHException, OSError, EOFError):
                if not opened.done():
                    opened.set_exception(ssh.Unreachable("The connection broke."))
            except BaseException as error:
                if not opened.done():
                    opened.set_exception(error)

        over = threading.Event()
        in_thread(serve)
        try:
            self._channel = self.wait_for(opened.result, on_pod=True)
            self._silent_s = 0.0
            self._skip_greeting()
            yield
        finally:
            over.set()
            self._outbox.put(None)

    def send(self, kind: str, **fields: object) -> None:
        body = zlib.compress(msgspec.json.encode({"type": kind, **fields}), 1)
        self._outbox.put(sender.frame(sender.MESSAGE, body))

    def next(self) -> Message | memoryview:
        """A message, or data."""
        while True:
            header = self._read(sender.HEADER.size)
            kind, size, crc = sender.HEADER.unpack(header)
            if kind not in (sender.MESSAGE, sender.DATA, sender.HEARTBEAT) or size > MAX_FRAME_BYTES:
                text = (bytes(header) + self._unread[:2000]).decode(errors="replace").strip()
                raise BadCopy(f"The pod sent {text[-300:]!r} instead of its results.")
            body = self._read(size)
            if zlib.crc32(body) != crc:
                raise BadCopy("What the pod sent failed its checksum.")
            if kind == sender.DATA:
                return body
            if kind == sender.MESSAGE:
                try:
                    return _MESSAGES.decode(zlib.decompressobj().decompress(body, MAX_FRAME_BYTES))
                except (ValueError, RecursionError, zlib.error, msgspec.MsgspecError) as error:
                    raise BadCopy(f"The pod sent a message that cannot be read: {str(error)!r:.200}") from None
            self._heartbeats += 1
            if size or self._heartbeats > 100 + 2 * (time.monotonic() - self._opened_at):
                raise BadCopy("The pod sends heartbeats instead of its results.")

    def _skip_greeting(self) -> None:
        seen, mark = b"", f"{START}\n".encode()
        while mark not in seen:
            if len(seen) > ssh.MAX_REPLY_BYTES:
                raise BadCopy(f"The pod's login prints more than the limit of {ssh.MAX_REPLY_BYTES >> 20} MiB.")
            seen += self._receive()
        self._unread = memoryview(seen.partition(mark)[2])

    def _read(self, size: int) -> memoryview:
        self.tick()
        pieces = []
        while len(self._unread) < size:
            pieces.append(bytes(self._unread))
            size -= len(self._unread)
            self._unread = memoryview(b"")  # frees the last buffer before the next is made
            self._unread = memoryview(self._receive())
        last, self._unread = self._unread[:size], self._unread[size:]
        return memoryview(b"".join([*pieces, last])) if pieces else last

    def _receive(self) -> bytes:
        import paramiko

        while True:
            before = time.monotonic()
            try:
                data: bytes = self._channel.recv(WINDOW_BYTES // 4)
            except TimeoutError:
                self._silent_s += time.monotonic() - before
                self.tick()
                continue
            except (paramiko.SSHException, OSError, EOFError):
                data = b""
            if not data:
                raise ssh.Unreachable("The connection broke.")
            self.received += len(data)
            self._silent_s = 0.0
            self.tick()
            return data


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread never holds up the end of the process."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
