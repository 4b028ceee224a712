"""What is on offer for a stack, in the order to try it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds import PAID_CLOUDS
from gpubench.infra.clouds.base import Cloud, CloudError, Need, NoKey, NoStock, Offer, Tier
from gpubench.infra.config import cards, regions
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import history, overview, quotes
from gpubench.infra.pricing.history import host as host
from gpubench.infra.pricing.quotes import Quote

OFFERS_A_SEARCH = 5
USUAL_COUNTS = (1, 2, 4, 8)
_ANY_CARD = cards.Card(name="any", title="any device", device_pattern=".", memory_gb=1)

Opener = Callable[[str], Cloud]


class NotSold(NoStock):
    """The cloud never has this card, so a key for it would not help."""


class Option(NamedTuple):
    """One cloud and tier: its best quote, or why there is none. A list price comes with its `NoKey`."""

    cloud: str
    tier: Tier
    quote: Quote | None
    problem: CloudError | None = None


class Passed:
    """Why each offer was passed over, and so what to say when none is left."""

    def __init__(self, settings: Settings, budget_usd: float) -> None:
        self.settings, self.budget_usd = settings, budget_usd
        self.problems: list[CloudError] = []
        self.too_dear: list[Quote] = []
        self.above_cap: list[Quote] = []
        self.nearest = ""  # an offer that exists, where none meets the stack's count, region and cap

    def failed(self, problem: CloudError) -> None:
        """A bad key or an empty account is the user's to mend: it is not a reason to spend elsewhere."""
        if not isinstance(problem, (NoKey, NoStock, *clock.TRANSIENT)):
            raise problem
        self.problems.append(problem)

    def takes(self, quoted: Quote) -> bool:
        if not quoted.offer.available:
            self.problems.append(NoStock(f"{quotes.source(quoted.offer)} is sold out."))
        elif not within_cap(quoted.usd_per_hour, self.settings):
            self.above_cap.append(quoted)
        elif not quoted.affordable:
            self.too_dear.append(quoted)
        return usable(quoted, self.settings)

    def error(self) -> GpubenchError:
        settings = self.settings
        if self.too_dear:
            cheapest = min(self.too_dear, key=lambda quoted: quoted.needed_usd)
            return quotes.refusal(cheapest, settings, self.budget_usd)
        if self.above_cap or self.nearest:
            nearest = self.nearest or _described(_cheapest(self.above_cap), settings.gpu_count)
            return NoStock(f"No stock of {_wanted(settings)}. The nearest offer is {nearest}.")
        reasons = " ".join(dict.fromkeys(str(problem) for problem in self.problems))
        kinds = {type(problem) for problem in self.problems}
        if kinds & set(clock.TRANSIENT):
            return CloudError(reasons)
        if kinds - {NotSold} == {NoKey}:
            return NoKey(reasons)
        widen = ", or widen `cloud` and `tier`" if settings.binds("cloud") or settings.binds("tier") else ""
        return NoStock(f"No stock of {_wanted(settings)}. {reasons} Try later{widen}.")


def need(project: Path, settings: Settings, tier: Tier) -> Need:
    return Need(
        card=cards.find_card(settings.card, project) if settings.card else _ANY_CARD,
        tier=tier,
        disk_gb=settings.disk_gb,
        whole_machine=settings.whole_machine,
        gpu_count=settings.gpu_count,
        countries=regions.countries(settings.region),
        image=settings.image,
        vulkan=settings.vulkan,
        hours=settings.max_minutes / 60,
    )


def ranked(
    project: Path, settings: Settings, passed: Passed, avoid: Sequence[str] = (), open_cloud: Opener = clouds.open_paid
) -> Iterator[Quote]:
    """The usable quotes, in the order to try them. A cloud is asked only when its turn comes.

    `avoid` has names from `host`. A tier whose hosts cannot be told apart goes further back each time it is named.
    When the quotes run out, `passed.error()` says why.
    """

    def turn(place: tuple[str, Tier]) -> tuple[int, ...]:
        return avoid.count(host(*place, {})), *_turn(settings, *place)

    tried: set[str] = set()
    for _, places in itertools.groupby(sorted(itertools.product(settings.cloud, settings.tier), key=turn), turn):
        found: list[Quote] = []
        for name, tier in places:
            try:
                quoted = _quotes(project, settings, name, tier, open_cloud, passed.budget_usd, avoid)
                found += itertools.islice(filter(passed.takes, quoted), OFFERS_A_SEARCH)
            except CloudError as error:
                passed.failed(error)
        for each in sorted(found, key=lambda quoted: quoted.expected_usd):
            # One host can be in two tiers, and have several offers.
            if (name := _host_of(each.offer)) not in tried:
                tried.add(name)
                yield each
    if not (tried or avoid or passed.too_dear or passed.above_cap or settings.free):
        passed.nearest = _nearest(project, settings, open_cloud)


def options(project: Path, settings: Settings) -> Iterator[Option]:
    """Every cloud and tier of the stack, for people to look at."""
    if settings.free:
        need(project, settings, settings.tier[0])
        if settings.cloud == ("ssh",) and not settings.host:
            raise GpubenchError("The `ssh` cloud needs your box: set the stack's `host` to user@name:port.")
        offer = Offer(cloud=settings.cloud[0], tier=settings.tier[0], id="", usd_per_hour=0.0, stock="your own")
        yield Option(offer.cloud, offer.tier, quotes.quote(offer, settings))
        return
    for name, tier in itertools.product(settings.cloud, settings.tier):
        try:
            found = _quotes(project, settings, name, tier, clouds.open_paid, settings.budget_usd)
            yield Option(name, tier, next((each for each in found if usable(each, settings)), found[0]))
        except NoKey as error:
            listed = overview.offer_without_key(project, name, need(project, settings, tier))
            yield Option(name, tier, quotes.quote(listed, settings) if listed else None, error)
        except CloudError as error:
            yield Option(name, tier, None, error)


def choose(among: Iterable[Option], settings: Settings) -> Quote:
    """The option that `ranked` would give first."""
    passed = Passed(settings, settings.budget_usd)

    def place(option: Option) -> tuple[float, ...]:
        live = option.quote and not option.problem
        return *_turn(settings, option.cloud, option.tier), option.quote.expected_usd if option.quote and live else 0

    for option in sorted(among, key=place):
        if option.problem:
            passed.failed(option.problem)
        elif option.quote and passed.takes(option.quote):
            return option.quote
    raise passed.error()


def quote(project: Path, settings: Settings) -> Quote:
    """The live quote that `up` would take, or the error that it would end with."""
    if settings.free:
        return choose(options(project, settings), settings)
    passed = Passed(settings, settings.budget_usd)
    for quoted in ranked(project, settings, passed):
        return quoted
    raise passed.error()


def usable(quoted: Quote, settings: Settings) -> bool:
    return quoted.offer.available and quoted.affordable and within_cap(quoted.usd_per_hour, settings)


def within_cap(usd_per_hour: float, settings: Settings) -> bool:
    """To the cent, as prices are shown: the disk adds a fraction of one."""
    return settings.max_usd_per_hour is None or round(usd_per_hour, 2) <= settings.max_usd_per_hour


def _check_sold(cloud: str, wanted: Need) -> None:
    if cloud in PAID_CLOUDS and not wanted.card.on(cloud):
        raise NotSold(f"{cloud} does not rent out the {wanted.card.title}, or cards.toml lacks its id.")


def _search(cloud: Cloud, wanted: Need) -> list[Offer]:
    """At least one offer, cheapest first, though it may be sold out."""
    if not (offers := clock.patiently(partial(cloud.offers, wanted))):
        raise NoStock(f"{cloud.name} {wanted.tier} has no {wanted.card.title} that fits.")
    return offers


def _turn(settings: Settings, cloud: str, tier: Tier) -> tuple[int, ...]:
    """Places with the same turn compete on cost. Only an order that the user wrote counts."""
    last = cloud in PAID_CLOUDS and tier in clouds.vendor(cloud).last_resort
    by_cloud = settings.cloud.index(cloud) if settings.binds("cloud") else 0
    return by_cloud, settings.tier.index(tier) if settings.binds("tier") else 0, last


def _quotes(
    project: Path,
    settings: Settings,
    cloud: str,
    tier: Tier,
    open_cloud: Opener,
    budget_usd: float,
    avoid: Sequence[str] = (),
) -> list[Quote]:
    """At least one, by expected cost."""
    wanted = need(project, settings, tier)
    _check_sold(cloud, wanted)
    offers, past = _search(open_cloud(cloud), wanted), history.History(cloud, settings.image)
    shunned = {*avoid, *past.faults}
    if not (left := [each for each in offers if "machine_id" not in each.machine or _host_of(each) not in shunned]):
        fault = next((past.faults[name] for name in map(_host_of, offers) if name in past.faults), None)
        why = f"failed within 7 days, one because {fault}" if fault else "have failed, or are ours already"
        raise NoStock(f"The hosts that {cloud} {tier} offers {why}.")
    found = [quotes.quote(replace(each, boot_s=past.boot_s(each)), settings, budget_usd) for each in left]
    return sorted(found, key=lambda quoted: quoted.expected_usd)


def _nearest(project: Path, settings: Settings, open_cloud: Opener) -> str:
    """The cheapest offer with the least given up: first the region, then the number of GPUs."""
    count = settings.gpu_count
    others = sorted(set(USUAL_COUNTS) - {count}, key=lambda each: (abs(each - count), -each)) if count > 1 else []
    anywhere = [settings.region, ()] if settings.region else [()]
    for gpus, region in list(itertools.product([count, *others], anywhere))[1:]:
        relaxed, found = replace(settings, gpu_count=gpus, region=region), []
        for name, tier in itertools.product(settings.cloud, settings.tier):
            with contextlib.suppress(CloudError):
                found += _quotes(project, relaxed, name, tier, open_cloud, settings.budget_usd)
        if stocked := [each for each in found if each.offer.available]:
            outside = " outside that region" if region != settings.region else ""
            return _described(_cheapest(stocked), gpus) + outside
    return ""


def _host_of(offer: Offer) -> str:
    return host(offer.cloud, offer.tier, offer.machine)


def _cheapest(among: list[Quote]) -> Offer:
    return min(among, key=lambda quoted: quoted.usd_per_hour).offer


def _described(offer: Offer, gpus: int) -> str:
    where = f" ({offer.machine['location']})" if "location" in offer.machine else ""
    return f"{gpus} GPU{'s' * (gpus > 1)} at {quotes.usd(offer.usd_per_hour)}/h on {quotes.source(offer)}{where}"


def _wanted(settings: Settings) -> str:
    count = f":{settings.gpu_count}" if settings.gpu_count > 1 else ""
    region = f" in {', '.join(settings.region)}" if settings.region else ""
    cap = f" at {quotes.usd(settings.max_usd_per_hour)}/h or less" if settings.max_usd_per_hour else ""
    return f"{settings.card}{count}{region}{cap}"
