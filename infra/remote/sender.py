"""The pod's end of a download. Its text is sent with each pass, so it needs only Python's standard library.

Both ends write frames: a kind, a length, a CRC-32, then compressed JSON, file data, or nothing (a heartbeat).

    client  hello    the limits, the runs that it has, and the token of each listing that it holds
    pod     run      for each other run, then `changes` to that listing; at last `listed`
    client  want     files, each with checksums of the bytes that it holds
    pod     small    whole small files, with their data; or `begin`, data and `end` for one; or `skip`
    client  mark     the runs that are now on its disk; the pod answers `marked`
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import marshal
import os
import queue
import re
import signal
import stat
import struct
import sys
import threading
import time
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

HEADER = struct.Struct("!cII")
MESSAGE, DATA, HEARTBEAT = b"M", b"D", b"."
BLOCK = 4 << 20  # what one checksum covers
CHUNK = 256 << 10  # of data in a frame
BATCH = 1000  # files in a message
FIRST = ("run.json", "log.txt")
MAX_DEPTH = 32
MAX_PATH_BYTES = 4096
MAX_NAMED = 100
STOP_PATIENCE_S = 12  # the job itself gives the harness 10

_ODD = re.compile(r"[\x00-\x1f\x7f\udc80-\udcff]")
_writing = threading.Lock()


def frame(kind: bytes, body: bytes) -> bytes:
    return HEADER.pack(kind, len(body), zlib.crc32(body)) + body


def checksum(block: bytes) -> str:
    return hashlib.sha256(block).hexdigest()[:16]


def send(kind: bytes, body: bytes = b"") -> None:
    with _writing:
        sys.stdout.buffer.write(frame(kind, body))
        sys.stdout.buffer.flush()


def say(kind: str, **fields: object) -> None:
    send(MESSAGE, zlib.compress(json.dumps({"type": kind, **fields}).encode(), 1))


def names_in(folder: str) -> list[str]:
    return sorted(os.listdir(folder), reverse=True) if os.path.isdir(folder) else []


def touch(path: str) -> None:
    with suppress(OSError):  # the disk may be full
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "ab").close()


def alive(stamp: str) -> bool:
    """By the lock that the job's processes hold. After a restart, its pid may be another process's."""
    with suppress(FileNotFoundError, NotADirectoryError), open(f"jobs/{stamp}/order.json", "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def finished(stamp: str, stopped: bool = False) -> bool:
    """Whether nothing writes to the run any more. A job with no pid is about to start, unless all were stopped."""
    if os.path.exists(f"jobs/{stamp}/rc"):
        return True
    return (stopped or os.path.exists(f"jobs/{stamp}/pid")) and not alive(stamp)


def stop_jobs() -> None:
    """The latest first, or a queued job would start on the card that the running one frees."""
    for number, patience_s in ((signal.SIGTERM, STOP_PATIENCE_S), (signal.SIGKILL, 2)):
        told, until = set(), time.monotonic() + patience_s
        while time.monotonic() < until:
            running = [stamp for stamp in names_in("jobs") if not finished(stamp, stopped=True)]
            if not running:
                return
            for stamp in running:
                with suppress(OSError, ValueError), open(f"jobs/{stamp}/pid") as file:
                    # A second SIGTERM would interrupt the writing of the record.
                    if stamp not in told and (pid := int(file.read())) > 1:
                        told.add(stamp)
                        again = number == signal.SIGTERM and os.path.exists(f"jobs/{stamp}/replaced")
                        touch(f"jobs/{stamp}/replaced")
                        if not again:
                            os.killpg(pid, number)
            time.sleep(0.02)


def escaped(name: str) -> str:
    """A name that the client takes: control characters, and bytes that are not UTF-8, become %XX."""
    return _ODD.sub(lambda odd: f"%{ord(odd[0]) & 0xFF:02X}", os.fsencode(name).decode(errors="surrogateescape"))


class Listing:
    """The files of one run that may be downloaded, and those that may not."""

    def __init__(self, stamp: str, max_bytes: int, max_files: int) -> None:
        self.stamp, self.top = stamp, f"runs/{stamp}/"
        self.files: dict[str, tuple[int, int, bool]] = {}  # size, version, and whether it differs from another by case
        self.sources: dict[str, str] = {}  # of the paths that were escaped
        self.left: list[tuple[str, str]] = []
        self.left_count = 0
        self.folded: set[str] = set()
        self.visits_left = 10 * max_files  # links can multiply a tree without end
        self.walk(self.top, "", [os.path.realpath(self.top)])
        self.room = max_bytes - sum(entry[0] for entry in self.files.values())
        if self.room < 0 or len(self.files) > max_files:
            self.trim(max_bytes, max_files)

    def leave(self, path: str, why: str) -> None:
        self.left_count += 1
        if len(self.left) < MAX_NAMED:
            self.left.append((path[:500], why))

    def walk(self, folder: str, prefix: str, parents: list[str]) -> None:
        try:
            with os.scandir(folder) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self.leave(prefix, f"it cannot be read: {error.strerror}")
            return
        too_deep = len(parents) > MAX_DEPTH or len(prefix.encode()) > MAX_PATH_BYTES - 256
        for entry in entries:
            name = entry.name
            path = prefix + name
            if name.isascii() and name.isprintable() and prefix.isascii():
                folded = path.lower()
            else:
                name = escaped(name)
                while name != entry.name and os.path.lexists(folder + name):
                    name += "~"
                path = prefix + name
                folded = unicodedata.normalize("NFD", path).casefold()
            self.visits_left -= 1
            if self.visits_left < 0:
                self.leave(path, "it and the rest of its folder are far past the limit of files a run")
                return
            try:
                status = entry.stat()
            except OSError:
                if entry.is_symlink():
                    self.leave(path, "it is a link that leads nowhere")
                elif os.path.lexists(entry.path):
                    self.leave(path, "it cannot be read")
                continue
            twin = folded in self.folded
            self.folded.add(folded)
            if too_deep or (len(name) > 63 and len(name.encode()) > 255):
                self.leave(path, "its name is too long, or its folders too deep")
            elif stat.S_ISREG(status.st_mode):
                self.files[path] = (status.st_size, (status.st_ctime_ns ^ status.st_ino) % (1 << 63), twin)
                if entry.path != self.top + path:
                    self.sources[path] = entry.path
            elif not stat.S_ISDIR(status.st_mode):
                self.leave(path, "it is a pipe, a socket or a device")
            else:
                real = os.path.realpath(entry.path) if entry.is_symlink() else f"{parents[-1]}/{entry.name}"
                if any(f"{parent}/".startswith(real.rstrip("/") + "/") for parent in parents):
                    self.leave(path, "it is a link to a folder that holds it")
                else:
                    self.walk(entry.path + "/", path + "/", [*parents, real])

    def trim(self, max_bytes: int, max_files: int) -> None:
        """Keep the record, the log, and as many files as fit."""
        everything, self.files, self.room = self.files, {}, max_bytes
        for path, entry in sorted(everything.items(), key=lambda item: (item[0] not in FIRST, item[1][0])):
            if len(self.files) >= max_files:
                self.leave(path, f"it is past the limit of {max_files:,} files a run")
            elif entry[0] > self.room:
                self.leave(path, f"it is past the limit of {max_bytes / (1 << 30):.3g} GiB a run")
            else:
                self.files[path] = entry
                self.room -= entry[0]

    def since(self, token: str) -> tuple[dict[str, Any] | None, str]:
        """The listing that the client holds, if it is still here, and the token of this one."""
        folder, before = f"listings/{self.stamp}", None
        with suppress(OSError, ValueError, EOFError, TypeError), open(f"{folder}/{token}", "rb") as file:
            before = marshal.loads(file.read())
        if before == self.files:
            return before, token
        fresh = os.urandom(8).hex()
        with suppress(OSError):  # with a full disk, each pass lists everything
            os.makedirs(folder, exist_ok=True)
            for name in set(os.listdir(folder)) - {token}:
                os.unlink(f"{folder}/{name}")
            with open(f"{folder}/{fresh}", "wb") as out:
                out.write(marshal.dumps(self.files))
        return before, fresh


def list_run(stamp: str, hello: dict[str, Any]) -> Listing:
    done = finished(stamp, hello["stop_jobs"])  # asked first: only then is every file final
    whole = os.path.exists(f"jobs/{stamp}/rc")
    listing = Listing(stamp, hello["max_bytes"], hello["max_files"])
    before, token = listing.since(hello["tokens"].get(stamp, ""))
    left = {"left": listing.left, "left_count": listing.left_count}
    say("run", stamp=stamp, finished=done, whole=done and whole, token=token, anew=before is None, **left)
    before = before or {}
    gone = [path for path in before if path not in listing.files]
    changed = [(path, *entry) for path, entry in listing.files.items() if before.get(path) != entry]
    for key, items in (("gone", gone), ("files", changed)):
        for start in range(0, len(items), BATCH):
            say("changes", **{key: items[start : start + BATCH]})
    return listing


def matching(descriptor: int, size: int, held: int, sums: list[str | None]) -> int:
    """How many of the client's bytes are this file's start. A block without a sum is as good as the next with one."""
    keep = 0
    for index, theirs in enumerate(sums):
        end = min((index + 1) * BLOCK, held)
        if theirs is not None:
            if end > size or checksum(os.pread(descriptor, end - index * BLOCK, index * BLOCK)) != theirs:
                break
            keep = end
    return keep


def send_file(descriptor: int, status: os.stat_result, held: int, sums: list[str | None]) -> None:
    offset = matching(descriptor, status.st_size, held, sums)
    say("begin", size=status.st_size, keep=offset, mtime_ns=status.st_mtime_ns)
    with suppress(OSError):
        while chunk := os.pread(descriptor, min(CHUNK, status.st_size - offset), offset):
            send(DATA, chunk)
            offset += len(chunk)
    after = os.fstat(descriptor)
    if offset == status.st_size == after.st_size and after.st_mtime_ns == status.st_mtime_ns:
        say("end", change="none")
    else:
        say("end", change="grew" if offset == status.st_size < after.st_size else "rewritten")


def send_files(listing: Listing, wanted: list[Any]) -> None:
    small: list[tuple[int | None, int]] = []
    data = bytearray()

    def flush() -> None:
        if small:
            say("small", files=small)
            send(DATA, bytes(data))
            del small[:], data[:]

    for path, held, sums in wanted:
        try:
            # Never waiting on a pipe.
            descriptor = os.open(listing.sources.get(path) or listing.top + path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            flush()
            say("skip", why=f"it cannot be read: {error.strerror}")
            continue
        status = os.fstat(descriptor)
        size, growth = status.st_size, max(0, status.st_size - listing.files[path][0])
        if not stat.S_ISREG(status.st_mode) or growth > listing.room:
            flush()
            say("skip", why="it changed after its job had ended")
        else:
            listing.room -= growth
            body = None
            if size <= CHUNK and held in (0, size):
                try:
                    body = os.read(descriptor, size + 1)
                except OSError:
                    body = None
            if body is None or len(body) != size:
                flush()
                send_file(descriptor, status, held, sums)
            elif held and [checksum(body)] == sums:
                small.append((None, status.st_mtime_ns))
            else:
                small.append((size, status.st_mtime_ns))
                data += body
                if len(data) >= CHUNK:
                    flush()
        os.close(descriptor)
    flush()


def requests() -> Iterator[dict[str, Any]]:
    """Read by a thread, so that the client never waits to write while we wait to write."""
    arrived: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        with open(0, "rb") as stream:
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                arrived.put(stream.read(HEADER.unpack(header)[1]))
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    while True:
        yield json.loads(zlib.decompress(arrived.get()))


def beat() -> None:
    with suppress(OSError):
        while True:
            time.sleep(1)
            send(HEARTBEAT)
    os._exit(0)


def main() -> None:
    threading.Thread(target=beat, daemon=True).start()
    incoming = requests()
    hello = next(incoming)
    if hello["stop_jobs"]:
        stop_jobs()
    done = set(hello["done"])
    for stamp in done.intersection(names_in("runs")):
        touch(f"jobs/{stamp}/home")
    # Before the runs are listed, or one that ended in between would be missed. A job that is installing has no run yet.
    busy = not all(finished(stamp, hello["stop_jobs"]) for stamp in names_in("jobs"))
    stamps = filter(re.compile(hello["stamp"], re.ASCII).fullmatch, names_in("runs"))
    runs = {stamp: list_run(stamp, hello) for stamp in stamps if stamp not in done and os.path.isdir(f"runs/{stamp}")}
    say("listed", busy=busy)
    for request in incoming:
        if request["type"] == "want":
            send_files(runs[request["stamp"]], request["files"])
        else:
            for stamp in request["stamps"]:
                touch(f"jobs/{stamp}/home")
            say("marked")


if __name__ == "__main__":
    main()
