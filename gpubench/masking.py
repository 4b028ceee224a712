"""Telling a credential from a setting, and keeping its value out of text. It travels to the pod, like `text`."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

MASK = b"***"
SHORTEST_SECRET = 4  # masking anything shorter would garble the output
SHORTEST_LINE = 8  # of a value with several lines, each of which may be printed apart

# By the name's last word, so that MAX_TOKENS and TOKEN_FILE are none.
_NAME = re.compile(
    r"(?:^|_)(?:PASS|PAT|AUTH|CREDENTIALS?)$"
    r"|(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(?:API|ACCESS|SECRET|PRIVATE|AUTH|LICENSE|ACCOUNT)_?KEY(?:_ID)?)$"
    r"|^(?:WANDB|KAGGLE|OPENAI|ANTHROPIC|HF|NGC)_KEY$"
)
# A language model's special tokens.
_INNOCENT_NAME = re.compile(r"(?:^|_)(?:BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|PER)_TOKEN$")
_INNOCENT_VALUE = re.compile(
    r"(?i:true|false|none|null|auto|enabled|disabled)|[\d.]{1,7}|[\w~./ -]*\.(?:json|txt|pem|key|toml|ya?ml)"
)
_WORDS = re.compile(r"[A-Za-z]+(?:[-_,][A-Za-z]+)*")
_VALUE = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|rpa|gh[pousr]|github_pat|wandb_v1)_\w{20}|(?:sk|glpat|nvapi|xox[a-z])-[\w-]{20}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16})|://[^/\s:@]*:[^/\s@$]{4,}@|PRIVATE KEY-----"
)


def is_credential(name: str, value: str) -> bool:
    """Whether NAME=VALUE is plainly one, by its name or by the form of its value."""
    name = name.strip().upper()
    if _VALUE.search(value):
        return True
    if len(value) < SHORTEST_SECRET or _INNOCENT_VALUE.fullmatch(value) or _INNOCENT_NAME.search(name):
        return False
    if name.endswith(("PASS", "AUTH")) and _WORDS.fullmatch(value):  # PASS=forward, AUTH=basic
        return False
    return bool(_NAME.search(name))


def credentials_in(arguments: Iterable[str]) -> dict[str, str]:
    """Those among a run's `--set=NAME=VALUE` and `--env=NAME=VALUE`."""
    pairs = (re.fullmatch(r"--(?:set|env)=([^=]+)=(.*)", each, re.DOTALL) for each in arguments)
    return {pair[1].strip(): pair[2] for pair in pairs if pair and is_credential(pair[1], pair[2])}


def mask(text: str, values: Iterable[str]) -> str:
    return Mask(values).text(text)


class Mask:
    def __init__(self, values: Iterable[str]) -> None:
        self.values = sorted(
            {form for value in values for form in _spellings(value)}, key=lambda each: (-len(each), each)
        )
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


def _spellings(value: str) -> Iterator[bytes]:
    """As it is, in UTF-16, and as JSON and a URL write it. Each line of a key file too, which may be printed apart."""
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST_LINE]
    password = re.findall(rf"://[^/\s:@]*:([^/\s@]{{{SHORTEST_LINE},}})@", value)  # a client may print its parts
    for text in filter(None, (value.strip(), *lines, *password)):
        escaped = (json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False))
        yield from map(os.fsencode, (text, *escaped, quote(os.fsencode(text), safe="")))
        yield from (text.encode(order, "surrogatepass").strip(b"\0") for order in ("utf-16-le", "utf-16-be"))
