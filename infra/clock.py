"""Time, as the lifecycle sees it. It asks nowhere else, so that the soak can run it on a virtual clock."""

import time
from collections.abc import Callable
from typing import TypeVar

from gpubench.infra.clouds.base import RateLimited, Unanswered

T = TypeVar("T")

now = time.time
monotonic = time.monotonic
sleep = time.sleep

TRANSIENT = (RateLimited, Unanswered)


def patiently(request: Callable[[], T], attempts: int = 6) -> T:
    """Repeat a request that is safe to repeat, through a cloud's passing faults."""
    import tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TRANSIENT),
        stop=tenacity.stop_after_attempt(attempts),
        wait=lambda state: pause_after(state.outcome.exception() if state.outcome else None, state.attempt_number),
        sleep=sleep,
        reraise=True,
    )(request)


def pause_after(error: BaseException | None, tries: int) -> float:
    """Seconds to wait before the next try. Short even at its longest: a pod may be billing meanwhile."""
    if isinstance(error, RateLimited):
        return min(max(error.retry_after_s, 0.25), 30.0)
    return min(0.125 * 2.0 ** min(tries, 6), 5.0)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours > 1 else f"{round(seconds / 60)} min"


def moment(epoch_s: float) -> str:
    return time.strftime("%H:%M:%S UTC", time.gmtime(epoch_s))
