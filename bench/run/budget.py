"""What `fab run` will rent: a seat for each pod, with its quote and its share of one budget. Nothing is rented here."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpubench.bench.run.collect import Collected
from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.config import names, settings
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import market, quotes
from gpubench.infra.pricing.quotes import Quote, usd
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.rental import rentals, renting, store
from gpubench.infra.rental.rentals import Rental

MAX_PODS = 32
MOST_USD = 10_000  # a quote that is to share a budget is first taken with none in its way

Phase = Literal["waiting", "renting", "measuring", "ending", "done", "failed", "no stock", "not started", "kept"]


@dataclass(eq=False)
class Seat:
    """One pod of a run, from its quote to its end."""

    stack: str
    settings: Settings
    overrides: dict[str, object]
    quote: Quote | None = None  # None without stock, and for a pod that was up already
    rental: Rental | None = None
    used: bool = False  # this command has brought its pod up, or has a run on it
    phase: Phase = "waiting"
    progress: str = ""
    problem: str | None = None
    results: list[Collected] = field(default_factory=list)
    started: float | None = None
    ended: float | None = None
    cost_usd: float = 0.0
    still_billing: str | None = None

    @property
    def usd_per_hour(self) -> float:
        return self.quote.usd_per_hour if self.quote else self.rental.attempt.usd_per_hour if self.rental else 0.0

    @property
    def expected_usd(self) -> float:
        if self.quote:
            return self.quote.expected_usd
        return quotes.cost(self.usd_per_hour, 0.0, self.settings.run_minutes * 60 + quotes.USUAL_TEARDOWN_S)

    @property
    def most_usd(self) -> float:
        """Its whole budget: the offer that is taken in the end may be dearer than the quote."""
        if self.quote:
            return 0.0 if self.settings.free else self.settings.budget_usd
        if self.rental and not self.rental.attempt.ready and not self.settings.free:
            return self.rental.lease.settings.budget_usd  # its host may yet be given up for another
        if self.rental:
            left_s = self.rental.seconds_left() + quotes.RESERVE_S
            return self.rental.cost_usd() + quotes.cost(self.usd_per_hour, 0.0, left_s)
        return 0.0


def stack_names(project: Path, spelling: str, hosts: int) -> list[str]:
    words = [word.strip() for word in spelling.split(",") if word.strip()]
    if not words:
        raise GpubenchError(f"Name the cards: --stacks A,B. Valid: {', '.join(settings.stack_names(project))}.")
    if len(words) * hosts > MAX_PODS:
        raise GpubenchError(f"That is {len(words) * hosts} pods, and the limit is {MAX_PODS} at once.")
    stacks = [settings.find_stack(project, word) for word in words]
    if twice := next((stack for stack in stacks if stacks.count(stack) > 1), None):
        raise GpubenchError(f"--stacks names {twice} twice. For several machines with one card, use --hosts.")
    return stacks


def arrange(project: Path, wanted: dict[str, dict[str, object]], hosts: int, budget_usd: float | None) -> list[Seat]:
    """`wanted` has each stack's overrides. Without `budget_usd`, each pod keeps its stack's own budget."""
    with ThreadPoolExecutor(8) as pool:
        groups = pool.map(lambda stack: _seats_of(project, stack, wanted[stack], hosts, budget_usd), wanted)
        seats = [seat for group in groups for seat in group]
    if budget_usd is not None:
        paying = [(seat, seat.quote) for seat in seats if seat.quote and not seat.settings.free]
        spoken_for = sum(seat.most_usd for seat in seats if seat.rental)
        for (seat, quoted), share in zip(
            paying, shares([each for _, each in paying], budget_usd, spoken_for), strict=True
        ):
            seat.overrides = seat.overrides | {"budgetUsd": share}
            seat.settings = settings.load(project, seat.stack, seat.overrides)
            seat.quote = quotes.quote(quoted.offer, seat.settings)
    return seats


def shares(quoted: list[Quote], budget_usd: float, spoken_for_usd: float = 0.0) -> list[float]:
    """Each pod gets what one run needs, and the rest buys them all the same extra time."""
    needed = spoken_for_usd + sum(each.needed_usd for each in quoted)
    if needed >= budget_usd:
        raise quotes.OverBudget(
            f"--budget {usd(budget_usd)} cannot pay for this: with boot and teardown it takes "
            f"{usd(math.floor(needed * 100 + 1) / 100)}. Nothing was rented."
        )
    spare = (budget_usd - needed) * (1 - 1e-9)  # so that rounding never takes the sum over
    rate = sum(each.usd_per_hour for each in quoted)
    return [each.needed_usd + spare * (each.usd_per_hour / rate if rate else 1 / len(quoted)) for each in quoted]


def check_unused(project: Path, stacks: list[str]) -> None:
    """A run ends its stacks afterwards, so it must never take one that is somebody else's."""
    for stack in stacks:
        in_use = any(lease.current and renting.is_alive(lease) for lease in store.of_stack(stack))
        if in_use or pulumi_cli.is_colleagues(project, stack):
            raise GpubenchError(
                f"{stack} is in use by another command, or from another machine. "
                f"Wait for it, or end it with `fab down --stack {stack}`."
            )


def _seats_of(
    project: Path, stack: str, overrides: dict[str, object], hosts: int, budget_usd: float | None
) -> list[Seat]:
    chosen = settings.load(project, stack, overrides | ({} if budget_usd is None else {"budgetUsd": MOST_USD}))
    if chosen.free and hosts > 1:
        raise GpubenchError(f"--hosts needs a cloud: the stack {stack} is one machine.")
    needed_s = chosen.run_minutes * 60 if chosen.free else quotes.run_seconds(chosen)
    if needed_s > chosen.max_minutes * 60:
        raise GpubenchError(
            f"On {stack} this takes about {clock.duration(needed_s)}, and its pods end after "
            f"{clock.duration(chosen.max_minutes * 60)}. Raise maxMinutes in {settings.stack_file(project, stack)}."
        )
    seats = [Seat(names.replica(stack, number), chosen, overrides) for number in range(1, hosts + 1)]
    for seat in seats:
        seat.rental = _already_up(project, seat.stack, overrides.get("image"))
    if new := [seat for seat in seats if not seat.rental]:
        check_unused(project, [seat.stack for seat in new])
        try:
            quoted = market.quote(project, chosen)
        except NoStock as error:
            for seat in new:
                seat.phase, seat.problem = "no stock", str(error)
        except GpubenchError as error:
            raise GpubenchError(f"{stack}: {error} Nothing was rented.") from None
        else:
            for seat in new:
                seat.quote = quoted
    return seats


def _already_up(project: Path, stack: str, image: object) -> Rental | None:
    rental: Rental | None
    try:
        rental = rentals.find(stack, project)
    except rentals.NotUp:
        rental = _left_booting(stack)
    if not rental or not renting.is_alive(rental.lease):
        return None
    if image not in (None, rental.lease.settings.image) and not rental.attempt.free:
        raise GpubenchError(f"{stack} is up without the pack's image. End it first: pulumi destroy -s {stack}")
    return rental


def _left_booting(stack: str) -> Rental | None:
    """The pod of a command that was killed while it waited for the boot."""
    for lease in store.of_stack(stack):
        if (attempt := lease.current) and not (attempt.foreign or lease.closed or renting.is_under_way(lease)):
            return Rental(lease, attempt)
    return None
