"""Reading a file that a user typed, and replacing one of ours. It travels to the pod, like `text`."""

import os
import re
import threading
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpubench.errors import GpubenchError


def write_whole(path: Path, data: bytes | str, *, mode: int = 0o666, durable: bool = False) -> None:
    """A reader sees the old file or the new, never a part. A `durable` one also survives a power cut."""
    draft = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.tmp")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data.encode(errors="replace") if isinstance(data, str) else data)
        if durable:
            sync(draft)
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    if durable:
        with suppress(OSError):  # not every file system can sync a folder
            sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_typed(path: Path, max_bytes: int) -> str:
    """A settings file as editors save it: with or without a BOM, and with any line ending."""
    try:
        if path.stat().st_size > max_bytes:
            limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
            raise GpubenchError(f"{path} is larger than the limit of {limit}.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GpubenchError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise GpubenchError(f"Cannot read {path}: {error.strerror}.") from None


def read_toml(path: Path, max_bytes: int) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(read_typed(path, max_bytes))
    except tomli.TOMLDecodeError as error:
        hint = _hint(error.msg, error.doc.split("\n")[error.lineno - 1])
        raise GpubenchError(f"{path}: {error}{hint}") from None
    except (ValueError, RecursionError) as error:
        raise GpubenchError(f"{path}: {error}") from None


def _hint(complaint: str, line: str) -> str:
    """For the two slips that the parser's own words do not explain."""
    if "\\" in complaint:
        return ". Put a pattern in 'single quotes', where a backslash is itself."
    if pasted := re.search("[\u00a0\u2018\u2019\u201c\u201d]", line):
        return f". The line has a {unicodedata.name(pasted[0]).lower()}, as text from a web page does: retype it."
    return ""
