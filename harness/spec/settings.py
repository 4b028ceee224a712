"""The values of `--set`, read with errors that name the key."""

import re
from collections.abc import Iterable, Sequence

from gpubench.errors import GpubenchError

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Settings(dict[str, str]):
    @classmethod
    def parse(cls, pairs: Iterable[str], flag: str = "--set") -> "Settings":
        settings = cls()
        for pair in pairs:
            key, equals, value = pair.partition("=")
            key = key.strip()
            if not equals or not VARIABLE.fullmatch(key) or "\0" in value:
                raise GpubenchError(f"{flag} {pair!r} is not KEY=VALUE with a key of letters, digits and underscores.")
            if settings.setdefault(key, value) != value:
                raise GpubenchError(f"{flag} gives {key} twice: {settings[key]!r} and {value!r}. Keep one.")
        return settings

    def integer(self, key: str, default: int, low: int, high: int) -> int:
        """Decimal, or a power written as 2^20."""
        if key not in self:
            return default
        match = re.fullmatch(r"([0-9]{1,30})|2(?:\^|\*\*)([0-9]{1,2})", self[key].strip().replace("_", ""))
        if not match:
            raise self.refuse(key, "is not a whole number; write digits only, or a power such as 2^20")
        value = int(match[1]) if match[1] else 1 << int(match[2])
        if not low <= value <= high:
            raise self.refuse(key, f"is outside {low} to {high}")
        return value

    def power_of_two(self, key: str, default: int, low: int, high: int) -> int:
        value = self.integer(key, default, low, high)
        if value & (value - 1):
            raise self.refuse(key, "is not a power of two")
        return value

    def choice(self, key: str, default: str, valid: Sequence[str]) -> str:
        value = self.get(key, default).strip().lower()
        if value not in valid:
            raise self.refuse(key, f"is none of {', '.join(valid)}")
        return value

    def hex(self, key: str, nbytes: int) -> bytes:
        text = self[key].strip().lower().removeprefix("0x")
        if not re.fullmatch(f"[0-9a-f]{{{2 * nbytes}}}", text):
            raise self.refuse(key, f"is not {2 * nbytes} hex digits")
        return bytes.fromhex(text)

    def refuse(self, key: str, why: str) -> GpubenchError:
        return GpubenchError(f"--set {key}={self.get(key, '')[:80]} {why}.")
