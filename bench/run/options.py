"""What a run is asked for besides its workload, checked before anything else is done."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpubench.bench.results.compare import parse_percent
from gpubench.errors import GpubenchError
from gpubench.infra.config import settings

MAX_PODS = 32
MAX_FIXED_ROUNDS = 50


@dataclass(frozen=True)
class Options:
    stacks: tuple[str, ...]
    hosts: int = 1
    budget_usd: float | None = None
    minutes: float | None = None
    disk_gb: int | None = None
    image: str | None = None
    keep: bool = False
    against: str | None = None
    rounds: int | None = None
    slower_limit: float | None = None


def checked(
    stacks: str | Sequence[str],
    *,
    hosts: int | str = 1,
    budget: float | str | None = None,
    minutes: float | str | None = None,
    disk: int | str | None = None,
    image: str | None = None,
    keep: bool = False,
    against: str | None = None,
    rounds: int | str | None = None,
    fail_if_slower: str | None = None,
) -> Options:
    """Each value may be text, as a flag gives it."""
    if not against and (rounds is not None or fail_if_slower is not None):
        raise GpubenchError("Name the commit to compare with: --against GITREF.")
    if image is not None:
        settings.parse([("image", image)], {"cloud": "local"})
    names = (stacks if isinstance(stacks, str) else ",".join(stacks)).split(",")
    return Options(
        stacks=tuple(filter(None, map(str.strip, names))),
        hosts=_count("--hosts", hosts, MAX_PODS),
        budget_usd=None if budget is None else settings.number("budgetUsd", budget, flag="--budget"),
        minutes=None if minutes is None else settings.number("runMinutes", minutes, flag="--minutes"),
        disk_gb=None if disk is None else int(settings.number("diskGb", disk, flag="--disk")),
        image=image and image.strip(),
        keep=keep,
        against=against,
        rounds=None if rounds is None else _count("--rounds", rounds, MAX_FIXED_ROUNDS),
        slower_limit=None if fail_if_slower is None else parse_percent(fail_if_slower),
    )


def _count(flag: str, value: int | str, most: int) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdecimal() and len(text) < 9 and 1 <= int(text) <= most):
        raise GpubenchError(f"{flag} takes a whole number from 1 to {most}, not {value!r}.")
    return int(text)
