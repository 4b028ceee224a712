"""Knowing a credential by a file's name or by its content. Kingfisher's rules do most of it; ours add to them."""

from __future__ import annotations

import fnmatch
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gpubench import __version__
from gpubench.infra import clouds
from gpubench.infra.clouds.keys import fingerprint
from gpubench.infra.rental import store

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

UPLOAD_KEY = "GPUBENCH_UPLOAD_KEY"
SHORTEST_KEY = 12  # anything shorter is a placeholder, and would match innocent files
WINDOW_BYTES = 4 << 20
OVERLAP_BYTES = 16 << 10  # longer than any key

FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".runpod", ".gpubench", ".pulumi", ".kaggle", ".env"}
FILES = (
    *(".env", ".env[._-]*", ".envrc", "*.env", "[._]netrc", ".pypirc", ".npmrc", ".git-credentials", ".pgpass"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
    *("*api_key", "*api_key.txt", "credentials", "credentials.json", "kaggle.json", "*.tfstate", "*.tfstate.backup"),
    *(".dockercfg", ".s3cfg", ".boto", "rclone.conf", ".modal.toml", ".my.cnf", ".htpasswd", ".vault-token"),
    *("secrets.toml", "secrets.json", "secrets.yaml", "secrets.yml", "application_default_credentials.json"),
)
PATHS = ("/.docker/config.json", "huggingface/token", "huggingface/stored_tokens")
TEMPLATES = (".example", ".sample", ".template")
_FILE = re.compile("|".join(map(fnmatch.translate, FILES)))

# A value with a digit: no placeholder, name or call.
_ASSIGNED = rb"[\"'\]:=, \t-]{1,16}(?=[\w-]{0,200}\d)[\w-]{12,}(?![\w(-])"
# Each starts with plain text, which is found quickly. They are held against the content in lower case.
_ACCOUNT_KEYS = [
    re.compile(rb"runpod[._-]?api[_-]?key" + _ASSIGNED),
    re.compile(rb"vast(?:[._]?ai)?[._-]?api[_-]?key" + _ASSIGNED),
    re.compile(UPLOAD_KEY.lower().encode() + _ASSIGNED),
    re.compile(rb"rpa_(?<!\wrpa_)(?=[a-z]*\d)[a-z0-9]{24}"),
]
_OTHERS = {
    "a private key": re.compile(rb"-----begin [a-z ]{0,20}private key(?: block)?-----(?:\s|\\n)+[a-z0-9+/]"),
    "a Hugging Face token": re.compile(rb"hf_(?<![a-z0-9]hf_)(?!x{8})[a-z0-9]{30,40}(?!\w)"),
    "an AWS key": re.compile(rb"secret_access_key[\"'\]:=, \t]{1,16}(?!x{8})[a-z0-9+/]{40}(?![\w+/])"),
    "an AWS key's id": re.compile(rb"akia(?<![\w+/]akia)(?!x{8})[a-z0-9]{16}(?![\w+/])"),
    "a Weights & Biases key": re.compile(rb"wandb\.login\(\s*(?:key\s*=\s*)?[\"'][0-9a-f]{40}"),
}
_WORD_MASK = re.sub(rb"[\w-]", b"w", bytes(range(256)))
_LONG_WORD = re.compile(b"w" * 32 + b"w*")  # spelt out, it is found ten times as fast. No cloud's key is shorter
_TEXT_MASK = re.sub(rb"[\t\n\r -~]", b"w", bytes(range(256)))
_WIDE = [re.compile(b"%b(?:%b)*" % (pair * 8, pair)) for pair in (b"w\0", b"\0w")]  # UTF-16, in each byte order
_LOADING = threading.Lock()


class Found(NamedTuple):
    why: str  # completes "as it ..."
    account: bool = False  # a cloud's key, which nothing lets through


@dataclass(frozen=True)
class AccountKeys:
    values: tuple[bytes, ...] = ()
    fingerprints: frozenset[str] = frozenset()  # of keys that this shell does not have

    @classmethod
    def here(cls) -> AccountKeys:
        found = [os.environ.get(UPLOAD_KEY, "").strip(), *clouds.account_keys()]
        found = [key for key in found if len(key) >= SHORTEST_KEY]
        # The pod may have been rented from another shell, with a key that only its lease knows of.
        leased = {each.key_id for lease in store.everything() for each in lease.attempts if not each.free}
        return cls(tuple(map(os.fsencode, found)), frozenset(leased - set(map(fingerprint, found))))

    def are_in(self, content: bytes) -> bool:
        lower = content.lower()
        if any(key in content for key in self.values) or any(each.search(lower) for each in _ACCOUNT_KEYS):
            return True
        return bool(self.fingerprints) and any(fingerprint(word) in self.fingerprints for word in _long_words(content))


def rules_id(keys: AccountKeys) -> str:
    """Changes with whatever `by_our_rules` and `by_kingfisher` go by."""
    from kingfisher_sdk import __version__ as kingfisher

    known = sorted({*keys.fingerprints, *(fingerprint(os.fsdecode(key)) for key in keys.values)})
    patterns = [each.pattern for each in (*_ACCOUNT_KEYS, *_OTHERS.values(), *_WIDE)]
    return hashlib.sha256(repr((__version__, kingfisher, known, patterns)).encode()).hexdigest()


def by_name(path: str) -> bool:
    """`path` starts with a slash."""
    folders, _, name = path.lower().rpartition("/")
    if "/." in folders and not FOLDERS.isdisjoint(folders.split("/")):
        return True
    return bool(_FILE.match(name) and not name.endswith(TEMPLATES)) or path.endswith(PATHS)


def by_our_rules(content: bytes, keys: AccountKeys) -> Found | None:
    found = None
    for text, where in _texts(content):
        if keys.are_in(text):
            return Found("holds a cloud account's key", account=True)
        lower = text.lower()
        for kind, pattern in _OTHERS.items():
            if not found and (match := pattern.search(lower)):
                found = Found(f"seems to hold {kind}{where(match.start())}")
    return found


def by_kingfisher(content: bytes) -> Found | None:
    """Its rules are loaded for the first text. Other threads run meanwhile, and while it scans."""
    for text, where in _texts(content):
        for each in _scanner().scan(text):
            if each.visible:
                rule = each.rule_id.partition(".")[2] or each.rule_id
                return Found(f"seems to hold a credential ({rule}){where(each.location['start_offset'])}")
    return None


def load_ahead() -> None:
    """Loads Kingfisher's rules on another core, for a search that is likely to follow."""
    threading.Thread(target=_scanner).start()


def _texts(content: bytes) -> Iterator[tuple[bytes, Callable[[int], str]]]:
    """The parts to search, each with a way to say where an offset in it lies."""

    def on_line(start: int, offset: int) -> str:
        line = content.count(b"\n", 0, start + offset) + 1
        return f" on line {line}"

    for start in range(0, len(content), WINDOW_BYTES):
        window = content[start : start + WINDOW_BYTES + OVERLAP_BYTES]
        yield window, functools.partial(on_line, start)
        if wide := _wide_text(window):
            yield wide, lambda _: ", in UTF-16"


def _wide_text(content: bytes) -> bytes:
    """The ASCII that is written as UTF-16. It may be only a part: PowerShell's `>>` appends it to any file."""
    mask = content.translate(_TEXT_MASK) if b"\0" in content else b""
    runs = (content[found.start() : found.end()] for pattern in _WIDE for found in pattern.finditer(mask))
    return b"\n".join(runs).replace(b"\0", b"")


def _scanner() -> Scanner:
    with _LOADING:
        return _loaded()


@functools.cache
def _loaded() -> Scanner:
    """It only matches text: nothing is checked against a provider, so nothing leaves this machine."""
    from kingfisher_sdk import Scanner

    return Scanner(redact=True)


def _long_words(content: bytes) -> Iterator[str]:
    for found in _LONG_WORD.finditer(content.translate(_WORD_MASK)):
        yield content[found.start() : found.end()].decode().strip("-")  # as in ${KEY:-...}
