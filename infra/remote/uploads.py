"""Reading back the logs and records that a pod sent to `uploadUrl`. A pod wrote them, so they are not trusted."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.infra.remote.download import STAMP

MAX_FILE_BYTES = 64 << 20
MAX_RUNS = 50  # the newest
TIMEOUT_S = 15.0
TOTAL_S = 120.0


class Upload(NamedTuple):
    stamp: str
    finished: bool
    stored: bool  # False: the copy here was as good
    whole: bool  # it has ended, and made no files besides the log and the record


class _Record(msgspec.Struct):
    status: str = "complete"


def key() -> str | None:
    text = os.environ.get("GPUBENCH_UPLOAD_KEY", "").strip()
    if not (text.isascii() and text.isprintable()):
        raise GpubenchError("GPUBENCH_UPLOAD_KEY does not hold just a key: it has several lines or other stray text.")
    return text or None


def read_back(url: str, stack: str, results: Path) -> list[Upload]:
    """The runs of the stack's latest pod, oldest first. They are stored in `results` where they add to it."""
    label, until = f"{url}/gpubench-{stack}", time.monotonic() + TOTAL_S
    index = _get(f"{label}/index.txt", until) or b""

    def is_whole(stamp: str) -> bool:
        return _get(f"{label}/{stamp}/whole", until) is not None

    found = []
    for stamp in filter(STAMP.fullmatch, index[-100 * MAX_RUNS :].decode(errors="replace").split()[-MAX_RUNS:]):
        folder = results / stamp
        record_path, log_path = folder / "run.json", folder / "log.txt"
        if record_path.exists() and _finished(record_path.read_bytes()):
            found.append(Upload(stamp, finished=True, stored=False, whole=is_whole(stamp)))
            continue
        log, record = (_get(f"{label}/{stamp}/{path.name}", until) for path in (log_path, record_path))
        if log is None or record is None:
            continue
        # Of a long log only the end is uploaded, which must not replace more that was downloaded.
        longer = not log_path.exists() or len(log) > log_path.stat().st_size
        newer = _finished(record) or longer
        for path, data in [(log_path, log)] * longer + [(record_path, record)] * newer:
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, data, durable=True)
        found.append(Upload(stamp, _finished(record), newer, _finished(record) and is_whole(stamp)))
    return found


def _finished(record: bytes) -> bool:
    try:
        return msgspec.json.decode(record, type=_Record).status != "running"
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return False


def _get(url: str, until: float) -> bytes | None:
    import requests

    headers = {"User-Agent": "gpubench"} | ({"Authorization": f"Bearer {key()}"} if key() else {})
    data = bytearray()
    try:
        with requests.get(url, headers=headers, timeout=TIMEOUT_S, stream=True) as reply:
            if reply.status_code == 404:
                return None
            if reply.status_code != 200:
                hint = " Check GPUBENCH_UPLOAD_KEY." if reply.status_code in (401, 403) else ""
                raise GpubenchError(f"{url} answered HTTP {reply.status_code}.{hint}")
            for block in reply.iter_content(1 << 16):
                data += block
                if len(data) > MAX_FILE_BYTES or time.monotonic() > until:
                    raise GpubenchError(f"{url} is past the limit of {MAX_FILE_BYTES >> 20} MiB or {TOTAL_S:.0f} s.")
    except requests.RequestException as error:
        raise GpubenchError(f"Cannot read {url}: the connection failed ({type(error).__name__}).") from None
    return bytes(data)
