"""Hiding secrets in text that comes in pieces. It travels to the pod, so it needs only the standard library."""

from collections.abc import Iterable

MASK = b"***"


class Mask:
    def __init__(self, values: Iterable[str]) -> None:
        # Each line of a key file is hidden too, as a program may indent or prefix them.
        whole = [value.strip() for value in values]
        lines = [line.strip() for value in whole for line in value.splitlines() if len(line.strip()) >= 8]
        encoded = {each.encode(errors="surrogateescape") for each in whole + lines if each}
        self.values = sorted(encoded, key=len, reverse=True)
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """What is safe to show now. An end that may be the start of a secret is held back until more comes."""
        data = self._held + data
        cut = min((self._opening(data, value) for value in self.values), default=len(data))
        # The cut must not split a whole secret either.
        while split := [at for each in self.values if 0 <= (at := data.find(each, max(0, cut - len(each) + 1))) < cut]:
            cut = min(split)
        self._held = data[cut:]
        return self.hide(data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.hide(held)

    def hide(self, data: bytes) -> bytes:
        for value in self.values:
            data = data.replace(value, MASK)
        return data

    def text(self, text: str) -> str:
        return self.hide(text.encode(errors="replace")).decode(errors="replace") if self.values else text

    @staticmethod
    def _opening(data: bytes, value: bytes) -> int:
        """Where the longest end of `data` starts that `value` begins with and goes on from."""
        at = max(0, len(data) - len(value) + 1) - 1
        while (at := data.find(value[:1], at + 1)) >= 0:
            if value.startswith(data[at:]):
                return at
        return len(data)
