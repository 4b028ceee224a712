"""The pod's end of the copy home. Its text is sent with each copy, so it needs only Python's standard library.

In: {"have": {path: [size, mtime_ns]}} and the desk's limits, since one file that it refused would end the copy.
Out: one JSON line per event. A `file` with a `size` is followed by that many bytes, and every `file` then by a line
with its SHA-256.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any


def say(**event: object) -> None:
    sys.stdout.buffer.write(json.dumps(event).encode() + b"\n")


def listed(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def finished(stamp: str) -> bool:
    """Whether nothing writes to the run any more: its job ended, or died with a restart of the pod."""
    if os.path.exists(os.path.join("jobs", stamp, "rc")):
        return True
    # By the lock that the job's processes hold from before its pid is written. After a restart, pids are reused.
    if not os.path.exists(os.path.join("jobs", stamp, "pid")):
        return False
    try:
        with open(os.path.join("jobs", stamp, "order.json"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def plain(path: str) -> str:
    """A name that the desk takes: control characters, and bytes that are not UTF-8, become %XX."""
    text = os.fsencode(path).decode(errors="surrogateescape")
    return re.sub(r"[\x00-\x1f\x7f\udc80-\udcff]", lambda odd: f"%{ord(odd[0]) & 0xFF:02X}", text)


def files(stamp: str) -> Iterator[str]:
    """The record and the log first: a copy may be cut short."""
    top = os.path.join("runs", stamp)
    for folder, folders, names in os.walk(top):
        folders.sort()
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        for name in sorted(names + links, key=lambda name: (name != "run.json", name != "log.txt", name)):
            yield os.path.relpath(os.path.join(folder, name), top)


def send_run(stamp: str, request: dict[str, Any]) -> None:
    done = finished(stamp)  # asked first: only then is every file final
    say(type="run", stamp=stamp, finished=done, whole=os.path.exists(os.path.join("jobs", stamp, "rc")))
    room = request["max_bytes"]
    for count, source in enumerate(files(stamp)):
        path = plain(source)
        if count >= request["max_files"]:
            say(type="left", path=path, why=f"it and the rest are past the limit of {request['max_files']} files")
            break
        try:
            # Not through a link, and never waiting on a pipe.
            descriptor = os.open(os.path.join("runs", stamp, source), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            continue
        except OSError:
            say(type="left", path=path, why="it is a link, or unreadable")
            continue
        with open(descriptor, "rb") as file:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                say(type="left", path=path, why="it is not a plain file")
            elif status.st_size > room:
                say(type="left", path=path, why=f"it is past the limit of {request['max_bytes'] >> 20} MiB a run")
            elif path.count("/") >= request["max_depth"] or max(map(len, path.encode().split(b"/"))) > 255:
                say(type="left", path=path, why="its name is too long, or its folders too deep")
            else:
                room -= status.st_size
                known = request["have"].get(f"{stamp}/{path}") == [status.st_size, status.st_mtime_ns]
                if done or not known:
                    send_file(path, file, status, with_body=not known)


def send_file(path: str, file: Any, status: os.stat_result, with_body: bool) -> None:
    say(type="file", path=path, size=status.st_size if with_body else None, mtime_ns=status.st_mtime_ns)
    digest, left = hashlib.sha256(), status.st_size
    while left:
        block = file.read(min(left, 1 << 20))
        digest.update(block)  # a file that shrank is padded, and so fails its checksum
        block = block or bytes(min(left, 1 << 20))
        left -= len(block)
        if with_body:
            sys.stdout.buffer.write(block)
    say(type="sum", sha256=digest.hexdigest())


def main() -> None:
    request = json.load(sys.stdin)
    for stamp in sorted(filter(re.compile(request["stamp"], re.ASCII).fullmatch, listed("runs")), reverse=True):
        if os.path.isdir(os.path.join("runs", stamp)) and not os.path.exists(os.path.join("jobs", stamp, "home")):
            send_run(stamp, request)
    # A job that is still installing its packages has no run yet.
    say(type="end", busy=not all(finished(stamp) for stamp in listed("jobs")))


if __name__ == "__main__":
    main()
