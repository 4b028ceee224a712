"""Money and time: what an offer will cost, and how long a budget lets a pod live. Pure functions."""

import math

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra.clock import duration
from gpubench.infra.clouds.base import USUAL_BOOT_S as USUAL_BOOT_S
from gpubench.infra.clouds.base import Offer
from gpubench.infra.config.settings import Settings

RESERVE_S = 60.0  # kept back from every budget, for ending the pod
USUAL_TEARDOWN_S = 10.0
RENAMED_LIMIT_S = 24 * 3600.0
WORST_CASE_NOTE = (
    "The worst case is one host's. If it fails to boot, others are tried: budgetUsd caps them all together."
)


class OverBudget(GpubenchError):
    """The budget cannot pay for one run."""


class Quote(msgspec.Struct, frozen=True, kw_only=True):
    offer: Offer
    seconds: float  # from renting to the deadline
    expected_usd: float  # boot, one run and teardown
    worst_usd: float  # the pod lives until its deadline
    needed_usd: float  # the smallest budget that pays for one run
    affordable: bool

    @property
    def usd_per_hour(self) -> float:
        return self.offer.usd_per_hour

    @property
    def boot_s(self) -> float:
        return self.offer.boot_s


def cost(usd_per_hour: float, usd_once: float, seconds: float) -> float:
    return usd_once + usd_per_hour * max(seconds, 0.0) / 3600


def paid_seconds(usd_per_hour: float, usd_once: float, budget_usd: float) -> float:
    """How long the budget lasts, less the reserve."""
    if not usd_per_hour:
        return math.inf
    return max((budget_usd - usd_once) / usd_per_hour * 3600 - RESERVE_S, 0.0)


def run_seconds(settings: Settings, boot_s: float = USUAL_BOOT_S) -> float:
    """The usual time from renting to the end of one run."""
    return (
        min(boot_s, settings.boot_minutes * 60 if settings.binds("bootMinutes") else math.inf)
        + settings.run_minutes * 60
    )


def quote(offer: Offer, settings: Settings, budget_usd: float | None = None) -> Quote:
    """`budget_usd` is what failed hosts have left of the stack's budget."""
    price = offer.usd_per_hour, offer.usd_once
    paid_s = paid_seconds(*price, settings.budget_usd if budget_usd is None else budget_usd)
    seconds, run_s = min(paid_s, settings.max_minutes * 60), run_seconds(settings, offer.boot_s)
    return Quote(
        offer=offer,
        seconds=seconds,
        expected_usd=cost(*price, min(run_s, settings.max_minutes * 60) + USUAL_TEARDOWN_S),
        worst_usd=cost(*price, seconds + RESERVE_S),
        needed_usd=cost(*price, run_s + RESERVE_S),
        affordable=paid_s >= run_s,
    )


def limit_seconds(quoted: Quote, budget_usd: float, can_rename: bool) -> float:
    """How far `extend` may ever move the deadline, from renting.

    A name that cannot change carries this limit, and a stateless `reap --expired` waits for it, so there it stays
    inside the budget and near the deadline.
    """
    if can_rename:
        return quoted.seconds + RENAMED_LIMIT_S
    return min(2 * quoted.seconds, paid_seconds(quoted.usd_per_hour, quoted.offer.usd_once, budget_usd))


def refusal(quoted: Quote, settings: Settings, budget_usd: float) -> OverBudget:
    return OverBudget(
        f"A budget of {usd(budget_usd)} cannot pay for one run of {duration(settings.run_minutes * 60)} on "
        f"{source(quoted.offer)} at {usd(quoted.usd_per_hour)}/h. With boot and teardown that takes "
        f"{usd(math.ceil(quoted.needed_usd * 100) / 100)}: raise budgetUsd."
    )


def describe(quoted: Quote) -> str:
    offer = quoted.offer
    price = f"list price of {offer.listed_on}" if offer.listed_on else f"stock: {offer.stock}"
    text = f"{source(offer)}: {usd(offer.usd_per_hour)}/h ({price}), expected {usd(quoted.expected_usd)}"
    if not quoted.affordable:
        return f"{text}, over budget"
    return f"{text}, worst case {usd(quoted.worst_usd)} (deadline after {duration(quoted.seconds)})"


def source(offer: Offer) -> str:
    return f"{offer.cloud} {offer.tier}"


def usd(amount: float) -> str:
    return f"${amount:.3f}" if 0 < amount < 0.0995 else f"${amount:.2f}"
