"""What is on offer for a stack, in its order of preference."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Cloud, CloudError, Need, NoKey, NoStock, Offer, Tier
from gpubench.infra.clouds.list_prices import list_offer
from gpubench.infra.config import cards
from gpubench.infra.config.settings import PAID_CLOUDS, Settings
from gpubench.infra.pricing import quotes
from gpubench.infra.pricing.quotes import Quote

_ANY_CARD = cards.Card(name="any", title="any device", device_pattern=".", memory_gb=1)


class NotSold(NoStock):
    """The cloud never has this card, so a key for it would not help."""


class Option(NamedTuple):
    """One cloud and tier: its best quote, or why there is none. A list price comes with its `NoKey`."""

    cloud: str
    tier: Tier
    quote: Quote | None
    problem: CloudError | None = None


def need(project: Path, settings: Settings, tier: Tier) -> Need:
    return Need(
        card=cards.find_card(settings.card, project) if settings.card else _ANY_CARD,
        tier=tier,
        disk_gb=settings.disk_gb,
        whole_machine=settings.whole_machine,
        image=settings.image,
        hours=settings.max_minutes / 60,
    )


def check_sold(cloud: str, wanted: Need) -> None:
    if cloud in PAID_CLOUDS and not wanted.card.listing(cloud):
        raise NotSold(f"cards.toml has no {cloud} id for the {wanted.card.title}.")


def search(cloud: Cloud, wanted: Need) -> list[Offer]:
    """At least one offer, cheapest first, though it may be sold out."""
    if not (offers := clock.patiently(partial(cloud.offers, wanted))):
        raise NoStock(f"{cloud.name} {wanted.tier} has no {wanted.card.title} that fits.")
    return offers


def options(project: Path, settings: Settings) -> Iterator[Option]:
    """Asks each cloud only when its turn comes."""
    if settings.free:
        need(project, settings, settings.tier[0])
        if settings.cloud == ("ssh",) and not settings.host:
            raise GpubenchError("The `ssh` cloud needs your box: set the stack's `host` to user@name:port.")
        offer = Offer(cloud=settings.cloud[0], tier=settings.tier[0], id="", usd_per_hour=0.0, stock="your own")
        yield Option(offer.cloud, offer.tier, quotes.quote(offer, settings))
        return
    for name in settings.cloud:
        for tier in settings.tier:
            wanted = need(project, settings, tier)
            try:
                check_sold(name, wanted)
                found = [quotes.quote(offer, settings) for offer in search(clouds.open_paid(name), wanted)]
                yield Option(name, tier, next((each for each in found if usable(each)), found[0]))
            except NoKey as error:
                listed = list_offer(name, wanted)
                yield Option(name, tier, quotes.quote(listed, settings) if listed else None, error)
            except CloudError as error:
                yield Option(name, tier, None, error)


def usable(quoted: Quote) -> bool:
    return quoted.offer.available and quoted.affordable


def quote(project: Path, settings: Settings) -> Quote:
    """The live quote that `up` would take, or the error that it would end with."""
    return choose(options(project, settings), settings)


def choose(among: Iterator[Option] | list[Option], settings: Settings) -> Quote:
    passed = Passed(settings, settings.budget_usd)
    for option in among:
        if option.problem:
            passed.failed(option.problem)
        elif option.quote and passed.takes(option.quote):
            return option.quote
    raise passed.error()


class Passed:
    """Why each offer was passed over, and so what to say when none is left."""

    def __init__(self, settings: Settings, budget_usd: float) -> None:
        self.settings, self.budget_usd = settings, budget_usd
        self.problems: list[CloudError] = []
        self.too_dear: list[Quote] = []

    def failed(self, problem: CloudError) -> None:
        """A bad key or an empty account is the user's to mend: it is not a reason to spend elsewhere."""
        if not isinstance(problem, (NoKey, NoStock, *clock.TRANSIENT)):
            raise problem
        self.problems.append(problem)

    def takes(self, quoted: Quote) -> bool:
        if not quoted.offer.available:
            self.problems.append(NoStock(f"{quotes.source(quoted.offer)} is sold out."))
        elif not quoted.affordable:
            self.too_dear.append(quoted)
        return usable(quoted)

    def error(self) -> GpubenchError:
        if self.too_dear:
            cheapest = min(self.too_dear, key=lambda quoted: quoted.needed_usd)
            return quotes.refusal(cheapest, self.settings, self.budget_usd)
        reasons = " ".join(dict.fromkeys(str(problem) for problem in self.problems))
        kinds = {type(problem) for problem in self.problems}
        if kinds & set(clock.TRANSIENT):
            return CloudError(reasons)
        if kinds - {NotSold} == {NoKey}:
            return NoKey(reasons)
        return NoStock(f"No stock of {self.settings.card}. {reasons} Try later, or widen `cloud` and `tier`.")
