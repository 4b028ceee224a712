"""Reading one setting's value as people type it. A reader raises `ValueError` with what it expected."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from gpubench.errors import unknown
from gpubench.text import plain

_HOST = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?:\[(?P<v6>[0-9a-fA-F:]+)\]|(?P<name>\w[\w.-]*))(?::(?P<port>\d+))?")


class Host(NamedTuple):
    user: str | None
    name: str
    port: int | None


def parse_host(text: str) -> Host:
    found = _HOST.fullmatch(text)
    if not found or (found["port"] and not 0 < int(found["port"]) < 65536):
        raise ValueError("expected user@name:port, where the user and the port are optional")
    return Host(found["user"], found["v6"] or found["name"], int(found["port"]) if found["port"] else None)


def spelt(name: str) -> str:
    """Also without dots, as in Vast.ai."""
    return plain(name).replace(".", "")


def several(value: object) -> list[str]:
    # Pulumi hands a list over as JSON text.
    items = value if isinstance(value, list | tuple) else re.split(r"[\[\]\"',;]", one_value(value) or "")
    return list(filter(None, map(one_value, items)))


def one_value(value: object) -> str | None:
    if value is not None and not isinstance(value, str | float | int):
        raise ValueError("expected one plain value, and no secret")
    text = "" if value is None else str(value).strip()
    return None if text in ("", "~", "null") else text


def amount_in(unit: str, most: float, zero: bool = False) -> Callable[[object], float]:
    def read(value: object) -> float:
        text = re.sub(rf"^(?:{unit})\s*|\s*(?:{unit})$", "", one_value(value) or "", flags=re.IGNORECASE)
        if re.fullmatch(r"[\d.]*,[\d.,]*", text):
            raise ValueError("a comma could mean decimals or thousands; write it like 0.50 or 1000")
        if re.fullmatch(r"\+?0\d+", text):
            raise ValueError("YAML reads a leading zero as octal; leave it out")
        if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
            raise ValueError("expected a number")
        amount = float(text)
        if not (0 < amount <= most or (zero and amount == 0)):
            raise ValueError(f"expected {'0 or more' if zero else 'more than 0'}, and at most {most:g}")
        return amount

    return read


def whole(unit: str, least: int, most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        amount = amount_in(unit, most)(value)
        if amount < least or amount % 1:
            raise ValueError(f"expected a whole number, {least} or more")
        return int(amount)

    return read


def flag(value: object) -> bool:
    text = (one_value(value) or "").casefold()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return text in ("true", "yes", "on", "1")


def choices(kind: str, valid: tuple[str, ...]) -> Callable[[object], tuple[str, ...]]:
    def read(value: object) -> tuple[str, ...]:
        chosen = []
        for item in several(value):
            name = re.sub("(ai|io|cloud)$", "", spelt(item))
            if name not in valid:
                raise unknown(kind, item, valid)
            chosen.append(name)
        if not chosen:
            raise ValueError(f"expected one or more of {', '.join(valid)}")
        return tuple(dict.fromkeys(chosen))

    return read


def image(value: object) -> str | None:
    if (text := one_value(value)) and not re.fullmatch(r"[A-Za-z0-9][\w./:@-]{0,254}", text, re.ASCII):
        raise ValueError("expected an image's name, such as nvidia/cuda:12.8.1-devel-ubuntu22.04")
    return text


def host(value: object) -> str | None:
    if text := one_value(value):
        parse_host(text)
    return text


def address(value: object) -> str | None:
    if not (text := one_value(value)):
        return None
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or not re.fullmatch(r"[!-~]{1,200}", text):
        raise ValueError("expected an http:// or https:// address of at most 200 characters, without spaces")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("leave out any login or query: settings are not secret. Put a key in GPUBENCH_UPLOAD_KEY")
    return text.rstrip("/")
