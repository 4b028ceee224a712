"""How long a host may take to boot, and whose fault it is when it does not."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

from gpubench.infra import clock
from gpubench.infra.clouds.base import Pod
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import quotes
from gpubench.infra.rental.state import LISTING_GAP_S, Attempt

QUIET_S = 20 * 60.0  # for a host of which the cloud says nothing; an uncached pull is usually under 5 minutes
STALL_S = 10 * 60.0  # between two signs of progress: one layer can be gigabytes
LOGIN_S = 90.0  # with the pauses between looks, a host that takes no login is given up within two minutes
LOG_EVERY_S = 240.0


class Blame(enum.Enum):
    NOBODY = enum.auto()  # it is avoided for this rental only
    BOOT = enum.auto()  # the host or the image
    HOST = enum.auto()


class Fault(NamedTuple):
    why: str
    blame: Blame


def first_s(settings: Settings) -> float:
    return settings.boot_minutes * 60 if _is_fixed(settings) else QUIET_S


def extended(attempt: Attempt, settings: Settings, advanced_at: float | None) -> float:
    """The attempt's `boot_by`, after a sign of progress."""
    boot_by = attempt.boot_by or attempt.deadline
    return boot_by if _is_fixed(settings) or advanced_at is None else max(boot_by, advanced_at + STALL_S)


def overdue(attempt: Attempt, settings: Settings, now: float) -> Fault | None:
    late = f"it was not usable after {clock.duration(now - attempt.created)}"
    paid_s = quotes.paid_seconds(attempt.usd_per_hour, attempt.once_usd, attempt.budget_usd)
    if now >= attempt.deadline:
        return Fault(f"{late}, which is its deadline", Blame.NOBODY)
    if now >= (attempt.boot_by or math.inf):
        return Fault(f"{late} (bootMinutes)", Blame.NOBODY) if _is_fixed(settings) else Fault(late, Blame.BOOT)
    if not (_is_fixed(settings) or attempt.root) and now - attempt.created > paid_s - settings.run_minutes * 60:
        return Fault(f"{late}, and the rest of the budget cannot pay for the run", Blame.NOBODY)
    return None


class Watch:
    """What successive looks at a booting pod add up to."""

    def __init__(self) -> None:
        self.running_s = 0.0
        self._last: tuple[Pod, float] | None = None
        self._log: str | None = None
        self._log_at: float | None = None

    def see(self, pod: Pod, now: float, read_log: Callable[[], str]) -> tuple[bool, float]:
        """Whether it has advanced since the last look, and the USD that the cloud has waived meanwhile."""
        before, then = self._last or (pod, now)
        self._last = pod, now
        # After a long gap, it may be we who were offline.
        seconds = now - then if now - then < LISTING_GAP_S else 0.0
        if before.state == pod.state == "running":
            self.running_s += seconds
        advanced = (pod.state, pod.pull) != (before.state, before.pull) or self._log_grew(pod, now, read_log)
        return advanced, min(before.waived_usd_per_hour, pod.waived_usd_per_hour) * seconds / 3600

    def _log_grew(self, pod: Pod, now: float, read_log: Callable[[], str]) -> bool:
        """Where the cloud says nothing of a pull, the host's log may."""
        self._log_at = self._log_at or now
        if pod.state != "starting" or pod.pull or now - self._log_at < LOG_EVERY_S:
            return False
        before, self._log, self._log_at = self._log, read_log(), now
        return before not in (None, self._log)


def _is_fixed(settings: Settings) -> bool:
    return settings.free or settings.binds("bootMinutes")
