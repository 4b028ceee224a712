"""API keys: from the environment, else from the files that each vendor's own tools write."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import tomli

from gpubench.infra.clouds.base import BadKey, NoKey

MAX_FILE_CHARS = 1 << 16


def runpod_key() -> tuple[str, str]:
    """The key, and where it came from."""
    return _find("RunPod", "RUNPOD_API_KEY", [Path.home() / ".runpod" / "config.toml"], _from_runpod_config)


def vast_key() -> tuple[str, str]:
    """The key, and where it came from."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return _find("Vast.ai", "VAST_API_KEY", [config / "vastai" / "vast_api_key", Path.home() / ".vast_api_key"], str)


def fingerprint(key: str) -> str:
    """Safe to store."""
    return hashlib.sha256(f"gpubench {key}".encode()).hexdigest()[:16]


def _from_runpod_config(text: str) -> str:
    """The Python SDK writes `api_key` under [default]; runpodctl writes `apikey` at the top."""
    config = {name.casefold(): value for name, value in tomli.loads(text).items()}
    profile = config.get("default")
    return str((profile.get("api_key") if isinstance(profile, dict) else None) or config.get("apikey") or "")


def _find(title: str, variable: str, files: list[Path], parse: Callable[[str], str]) -> tuple[str, str]:
    if key := _cleaned(os.environ.get(variable, ""), variable):
        return key, variable
    for path in files:
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = parse(file.read(MAX_FILE_CHARS))
        except FileNotFoundError:
            continue
        except OSError as error:
            raise BadKey(f"Cannot read the {title} key in {path}: {error.strerror}.") from None
        except ValueError:  # its text could quote the key
            raise BadKey(f"Cannot read the {title} key in {path}: the file is malformed or not UTF-8.") from None
        if key := _cleaned(text, str(path)):
            return key, str(path)
    raise NoKey(f"No {title} API key. Set {variable}, or save the key in {files[0]}.")


def _cleaned(text: str, source: str) -> str:
    """HTTP libraries print the whole of a header that they refuse, so no such key may get that far."""
    key = text.lstrip("\ufeff").strip().strip("\"'")
    if key and not re.fullmatch(r"[\w.+/=~-]{1,1024}", key, re.ASCII):
        raise BadKey(f"{source} does not hold just an API key: it has spaces, several lines or other stray text.")
    return key
