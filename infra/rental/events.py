"""What can happen to a pod. `state.apply` says what follows from each. `at` is by the cloud's clock."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from gpubench.infra.clouds.base import Address, Pod

if TYPE_CHECKING:
    from gpubench.infra.rental.state import Attempt


class Reason(enum.Enum):
    """Why a pod ends."""

    LAST_RUN = "last_run"  # another command's jobs are left to finish first
    DEADLINE = "deadline"
    FINISHED = "finished"  # a broken link is waited out
    DESTROYED = "destroyed"
    NOW = "now"
    STOPPED = "stopped"
    VANISHED = "vanished"
    SILENT = "silent"
    RESET = "reset"
    BAD_HOST = "bad_host"
    NEVER_BOOTED = "never_booted"
    REFUSED = "refused"
    UNANSWERED = "unanswered"
    STRAY = "stray"
    FORGOTTEN = "forgotten"


WORDS = {
    Reason.LAST_RUN: "its last run has finished",
    Reason.DEADLINE: "its deadline has come",
    Reason.FINISHED: "its run is over",
    Reason.DESTROYED: "it was destroyed",
    Reason.NOW: "you ended it",
    Reason.STOPPED: "it has stopped",
    Reason.VANISHED: "its watchdog, the cloud or another user ended it",
    Reason.SILENT: "it has stopped answering",
    Reason.RESET: "it restarted with an empty disk",
    Reason.BAD_HOST: "its host is not usable",
    Reason.NEVER_BOOTED: "nobody saw it become usable in time",
    Reason.REFUSED: "the cloud refused it",
    Reason.UNANSWERED: "the request for it was never answered, and none came",
    Reason.STRAY: "it was found in the account",
    Reason.FORGOTTEN: "you said that it is gone",
}


class Event(Struct, frozen=True):
    pass


class Tick(Event, frozen=True):
    at: float


class End(Event, frozen=True):
    """A wish. Only `Reason.NOW` may set a `patience_s`, after which results go down with the pod."""

    at: float
    reason: Reason
    patience_s: float | None = None
    detail: str = ""


class Answered(Event, frozen=True):
    """The request to rent has returned: with a pod, with only the id of one that it left broken, or with nothing."""

    at: float
    pod_id: str | None
    pod: Pod | None = None


class Refused(Event, frozen=True):
    at: float


class Described(Event, frozen=True):
    pod: Pod


class Listed(Event, frozen=True):
    """A complete listing of the account that rented it. `before` is what was known when that was asked for."""

    at: float
    asked: float
    before: Attempt
    pod: Pod | None
    key_id: str


class Pulling(Event, frozen=True):
    """It may boot until `boot_by`. The cloud has waived `waived_usd` more of its rate, as it had not started."""

    boot_by: float
    waived_usd: float


class Checked(Event, frozen=True):
    admission: dict[str, Any]


class LoggedIn(Event, frozen=True):
    at: float
    address: Address
    host_key: str | None
    root: str
    ready: bool


class Prepared(Event, frozen=True):
    on_ready: str | None


class Moved(Event, frozen=True):
    deadline: float
    budget_usd: float


class Published(Event, frozen=True):
    deadline: float
    name: str


class Used(Event, frozen=True):
    """A job or a login may be starting."""


class Receiving(Event, frozen=True):
    backlog_bytes: int
    backlog_s: float


class Downloaded(Event, frozen=True):
    """`uses` is the pod's count when the download began. `last` says that no other need follow before its end."""

    at: float
    uses: int
    busy: bool
    last: bool


class Unreached(Event, frozen=True):
    at: float
    silent_s: float


class Unstored(Event, frozen=True):
    """The pod answered, but this machine could not write the download."""

    at: float


class Reset(Event, frozen=True):
    """The address that the cloud gives for it answers with another host key."""

    at: float


class Terminated(Event, frozen=True):
    """The cloud accepted the request, which proves nothing."""

    at: float


class Forgotten(Event, frozen=True):
    at: float


class Accounted(Event, frozen=True):
    pass
