"""Tags and pod names. A pod's name alone says that it is ours, whose it is, and when anyone may end it."""

import re
import secrets
from typing import NamedTuple

from gpubench.errors import GpubenchError

_STACK = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
_TAG = rf"gpubench-(?P<stack>{_STACK})-[0-9a-f]{{8}}"
_NAME = re.compile(rf"(?P<tag>{_TAG})-(?P<limit>[0-9]{{10}})")
_GPUS = re.compile(r"\.x([1-9][0-9]{0,3})$")
_REPLICA = re.compile(r"\.host[0-9]+$")


class PodName(NamedTuple):
    tag: str
    stack: str
    limit: int  # epoch seconds, by the cloud's clock


def checked_stack(stack: str) -> str:
    if not re.fullmatch(_STACK, stack):
        raise GpubenchError(f"{stack!r} is not a stack's name: use letters, digits, '-', '_' and '.'.")
    return stack


def checked_tag(tag: str) -> str:
    if not re.fullmatch(_TAG, tag):
        raise GpubenchError(f"{tag!r} is not a lease's tag. Pulumi's state is damaged; `fab reap` works without it.")
    return tag


def new_tag(stack: str) -> str:
    return f"gpubench-{checked_stack(stack)}-{secrets.token_hex(4)}"


def stack_of(tag: str) -> str:
    return tag.removeprefix("gpubench-").rpartition("-")[0]


def pod_name(tag: str, limit: float) -> str:
    return f"{tag}-{int(limit):010}"


def parse(name: str) -> PodName | None:
    """None for a pod that is not ours, however much its name resembles one."""
    found = _NAME.fullmatch(name)
    return PodName(found["tag"], found["stack"], int(found["limit"])) if found else None


def replica(stack: str, number: int) -> str:
    """The stack that rents `stack`'s card on its `number`th host, counting from 1."""
    return stack if number == 1 else f"{stack}.host{number}"


def original(stack: str) -> str:
    return _REPLICA.sub("", stack)


def with_gpus(stack: str, count: int) -> str:
    """The stack that users call `stack:count`. Pulumi allows no colon in a name."""
    return f"{stack}.x{count}"


def without_gpus(stack: str) -> tuple[str, int | None]:
    found = _GPUS.search(stack)
    return (stack[: found.start()], int(found[1])) if found else (stack, None)
