"""Taking secrets out of a request, whose flags are recorded and shown in the pod's list of processes."""

import os
import re

from msgspec import structs

from gpubench.bench.bundle.credentials import UPLOAD_KEY, AccountKeys
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.harness.spec.settings import VARIABLE
from gpubench.infra import clouds
from gpubench.masking import SHORTEST_LINE, SHORTEST_SECRET, is_credential

MAX_FLAG_CHARS = 16_000
MAX_SECRET_BYTES = 64 << 10  # half of what Linux allows a variable

_ASSIGNMENT = re.compile(r"(?<![\w-])([A-Z][A-Z0-9_]*)=[\"']?([^\s\"'$`][^\s\"']*)")
# `--api-key VALUE`, or Hydra's `hf_token=VALUE`. Only a value that mixes letters and digits is plainly no setting.
_OPTION = re.compile(
    r"(?<![\w-])(?:--([\w-]+)[= ]|(\w+)=)[\"']?((?=[^\s\"']*\d)(?=[^\s\"']*[A-Za-z])\w[\w+=!@#%-]{7,})(?![^\s\"';&|])"
)


def without_credentials(request: Request, keys: AccountKeys) -> tuple[Request, dict[str, str]]:
    """A --set or --env that is plainly a credential becomes a --secret. Also returns the values of those."""
    if sum(map(len, request.argv())) > MAX_FLAG_CHARS:
        raise GpubenchError(
            f"The flags are longer than the limit of {MAX_FLAG_CHARS:,} characters. Put data in a file."
        )
    if keys.are_in(os.fsencode("\n".join(request.argv()))):
        raise GpubenchError("A flag holds an account's key, and a pod is a stranger's machine. Take the key out.")
    values: dict[str, str] = {}

    def kept(pair: str) -> bool:
        name, _, value = pair.partition("=")
        if not (VARIABLE.fullmatch(name := name.strip()) and is_credential(name, value)):
            return True
        if values.setdefault(name, value) != value:
            raise GpubenchError(f"{name} is given twice, with different values. Keep one.")
        return False

    pairs, env = tuple(filter(kept, request.set)), tuple(filter(kept, request.env))
    secret = tuple(dict.fromkeys([*request.secret, *values]))
    return structs.replace(request, set=pairs, env=env, secret=secret), values


def secret_values(names: tuple[str, ...], given: dict[str, str], keys: AccountKeys) -> dict[str, str]:
    """From the flags that gave them, else from this shell."""
    values = {name: given.get(name) or os.environ.get(name, "") for name in names}
    for name, value in values.items():
        if name in (*clouds.key_variables(), UPLOAD_KEY) or keys.are_in(os.fsencode(value)):
            raise GpubenchError(
                f"{name} is an account's key, and a pod is a stranger's machine: it cannot go, even as a secret."
            )
        if is_credential("", name):  # as after --secret $HF_TOKEN
            raise GpubenchError("--secret takes a variable's name, and was given a value. Leave out the `$`.")
        if not value.strip():
            raise GpubenchError(f"The secret {name} is not set in this shell. Export it first: export {name}=...")
        if len(value.strip()) < SHORTEST_SECRET:
            raise GpubenchError(f"The secret {name} is too short to mask. If it is a setting, use --env {name}.")
        if len(os.fsencode(value)) > MAX_SECRET_BYTES:
            raise GpubenchError(f"The secret {name} is larger than the limit of {MAX_SECRET_BYTES >> 10} KiB.")
    return values


def refuse_credentials(request: Request, secrets: dict[str, str]) -> None:
    """One in the command itself cannot be moved, since only the user knows how the program could get it otherwise."""
    options = _OPTION.findall(" ".join([*request.command, request.setup or ""]))
    given = (f"{(flag or key).replace('-', '_').upper()}={value}" for flag, key, value in options)
    for word in (*request.argv(), *given):
        name = next((name for name, value in secrets.items() if len(value) >= SHORTEST_LINE and value in word), None)
        name = name or next((name for name, value in _ASSIGNMENT.findall(word) if is_credential(name, value)), None)
        if name or is_credential("", word):
            name = name or "TOKEN"
            raise GpubenchError(
                f"The command or a flag holds a credential, which would be recorded. Export it as {name}, add "
                f"--secret {name}, and let the program read it there, or quote a shell line: -- 'PROGRAM \"${name}\"'"
            )
