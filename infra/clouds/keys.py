"""API keys: from the environment, else from the files that each vendor's own tools write."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpubench.infra.clouds.base import BadKey, NoKey

MAX_FILE_CHARS = 1 << 16
KEY = re.compile(r"[\w.+/=~-]{1,1024}", re.ASCII)
# In text that cannot be parsed, any long word with a digit in it is taken for a key.
LIKELY_KEY = re.compile(r"(?=[\w-]*\d)[\w-]{20,1024}", re.ASCII)


class Keys(NamedTuple):
    """Where one vendor keeps its keys."""

    title: str
    variable: str
    files: Callable[[], list[Path]] = list  # in the order that the vendor's tools read them
    parse: Callable[[str], list[str]] = lambda text: [text]  # a file's keys, the one in use first

    def find(self) -> tuple[str, str]:
        """The key in use, and where it came from."""
        if key := _cleaned(os.environ.get(self.variable, ""), self.variable):
            return key, self.variable
        for path in self.files():
            try:
                with path.open(encoding="utf-8-sig") as file:
                    found = self.parse(file.read(MAX_FILE_CHARS))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise BadKey(f"Cannot read the {self.title} key in {path}: {error.strerror}.") from None
            except ValueError:  # its text could quote the key
                raise BadKey(
                    f"Cannot read the {self.title} key in {path}: the file is malformed or not UTF-8."
                ) from None
            if found and (key := _cleaned(found[0], str(path))):
                return key, str(path)
        saving = "".join(f", or save the key in {path}" for path in self.files()[:1])
        raise NoKey(f"No {self.title} API key. Set {self.variable}{saving}.")

    def everywhere(self) -> list[str]:
        """Also the keys that are overridden, commented out or in a damaged file: they may still be valid."""
        texts = [os.environ.get(self.variable, "")]
        for path in self.files():
            with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
                text = file.read(MAX_FILE_CHARS).decode("utf-8-sig", "ignore").replace("\0", "")  # UTF-16 too
                texts += LIKELY_KEY.findall(text)
                texts += self.parse(text)
        whole = [key for key in map(_bare, texts) if KEY.fullmatch(key)]
        return list(dict.fromkeys(whole + LIKELY_KEY.findall(texts[0])))


def fingerprint(key: str) -> str:
    """Safe to store."""
    return hashlib.sha256(f"gpubench {key}".encode()).hexdigest()[:16]


def _bare(text: str) -> str:
    return text.lstrip("\ufeff").strip().strip("\"'")


def _cleaned(text: str, source: str) -> str:
    """HTTP libraries print the whole of a header that they refuse, so no such key may get that far."""
    if (key := _bare(text)) and not KEY.fullmatch(key):
        raise BadKey(f"{source} does not hold just an API key: it has spaces, several lines or other stray text.")
    return key
