"""What a run will rent: each pod's settings, its quote and its share of one budget. Nothing is rented here."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from gpubench.bench.run import pods
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.options import MAX_PODS, Options
from gpubench.bench.run.schedule import Schedule
from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS
from gpubench.infra import clock
from gpubench.infra.clouds.base import NoStock
from gpubench.infra.config import names, settings
from gpubench.infra.config.cards import Card, find_card
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import market, quotes
from gpubench.infra.pricing.quotes import Quote, usd
from gpubench.infra.rental.rentals import Rental

MOST_USD = 10_000  # a quote that is to share a budget is first taken with none in its way
SPARE_MINUTES = 2.0  # of a pod's life beyond its boot and its job: for the upload and the last download


def stack_names(project: Path, options: Options) -> list[str]:
    if not options.stacks:
        raise GpubenchError(f"Name the cards: --stacks A,B. Valid: {', '.join(settings.stack_names(project))}.")
    if (count := len(options.stacks) * options.hosts) > MAX_PODS:
        raise GpubenchError(f"That is {count} pods, and the limit is {MAX_PODS} at once.")
    stacks = [settings.find_stack(project, word) for word in options.stacks]
    if twice := next((stack for stack in stacks if stacks.count(stack) > 1), None):
        raise GpubenchError(f"--stacks names {twice} twice. For several machines with one card, use --hosts.")
    return stacks


def arrange(project: Path, stacks: list[str], schedule: Schedule, options: Options) -> list[CardRun]:
    """Without a budget in `options`, each pod keeps its stack's own."""
    try:
        cards = _cards(project, stacks, schedule, options)
    except quotes.OverBudget as error:
        if options.budget_usd is not None:
            raise
        # --budget is for all the pods together, and may be quoted another offer.
        cards = _cards(project, stacks, schedule, replace(options, budget_usd=MOST_USD))
        raise GpubenchError(f"{error} {_budget_to_add(cards)} Nothing was rented.") from None
    if options.budget_usd is not None:
        paying = [(card, card.quote) for card in cards if card.quote and not card.settings.free]
        spoken_for = sum(card.most_usd for card in cards if card.rental)
        parts = shares([quoted for _, quoted in paying], options.budget_usd, spoken_for)
        for (card, quoted), share in zip(paying, parts, strict=True):
            card.overrides = card.overrides | {"budgetUsd": share}
            card.settings = settings.load(project, card.stack, card.overrides)
            card.quote = quotes.quote(quoted.offer, card.settings)
    return cards


def _cards(project: Path, stacks: list[str], schedule: Schedule, options: Options) -> list[CardRun]:
    with ThreadPoolExecutor(8) as pool:
        groups = pool.map(lambda stack: _cards_of(project, stack, schedule, options), stacks)
        return [card for group in groups for card in group]


def _budget_to_add(cards: list[CardRun]) -> str:
    quoted = [card.quote for card in cards if card.quote and not card.settings.free]
    spoken_for = sum(card.most_usd for card in cards if card.rental)
    least = _cent_above(spoken_for + sum(each.needed_usd for each in quoted))
    whole = _cent_above(spoken_for + sum(each.worst_usd for each in quoted))
    more = f" --budget {whole:.2f} also pays for the time up to the deadline." if whole > least else ""
    return f"For this run alone, add --budget {least:.2f}.{more}"


def _cent_above(amount: float) -> float:
    return math.floor(amount * 100 + 1) / 100


def shares(quoted: list[Quote], budget_usd: float, spoken_for_usd: float = 0.0) -> list[float]:
    """Each pod gets what one run needs, and the rest buys them all the same extra time."""
    needed = spoken_for_usd + sum(each.needed_usd for each in quoted)
    if needed >= budget_usd:
        raise quotes.OverBudget(
            f"--budget {usd(budget_usd)} cannot pay for this: with boot and teardown it takes "
            f"{usd(_cent_above(needed))}. Nothing was rented."
        )
    spare = (budget_usd - needed) * (1 - 1e-9)  # so that rounding never takes the sum over
    rate = sum(each.usd_per_hour for each in quoted)
    return [each.needed_usd + spare * (each.usd_per_hour / rate if rate else 1 / len(quoted)) for each in quoted]


def overrides_for(project: Path, stack: str, schedule: Schedule, options: Options) -> dict[str, object]:
    """How this run's pods differ from the stack. A flag comes before the pack, and the pack before the stack."""
    own = settings.load(project, stack)
    least, most = (schedule.minutes(own.card is not None, n) for n in (schedule.least_rounds, schedule.most_rounds))
    besides = SPARE_MINUTES + (0 if own.free else own.boot_minutes)
    wanted: dict[str, object] = {"runMinutes": min(least, settings.MAX_MINUTES)}
    if options.minutes:
        if options.minutes + SPARE_MINUTES < least:
            raise GpubenchError(f"On {stack} this takes about {clock.duration(least * 60)}: more than --minutes.")
        least = min(max(least, options.minutes), settings.MAX_MINUTES)
        wanted = {"runMinutes": least, "maxMinutes": min(least + besides, settings.MAX_MINUTES)}
    elif most + besides > own.max_minutes and not settings.states(project, stack, "maxMinutes"):
        wanted["maxMinutes"] = min(most + besides, settings.MAX_MINUTES)
    if options.disk_gb or (schedule.disk_gb or 0) > own.disk_gb:
        wanted["diskGb"] = options.disk_gb or schedule.disk_gb
    if image := options.image or schedule.ours.image:
        wanted["image"] = image
    elif schedule.ours.needs_torch and not (own.image or own.free):
        wanted["image"] = settings.PYTORCH_IMAGE  # its host has it cached, and it saves a download of gigabytes
    if any(each.bundle.needs.vulkan for each in schedule.versions) and not (
        own.free or settings.states(project, stack, "vulkan")
    ):
        wanted["vulkan"] = True
    return wanted | ({"idleMinutes": 0} if options.keep else {})


def _cards_of(project: Path, stack: str, schedule: Schedule, options: Options) -> list[CardRun]:
    overrides = overrides_for(project, stack, schedule, options)
    chosen = settings.load(project, stack, overrides | ({} if options.budget_usd is None else {"budgetUsd": MOST_USD}))
    if chosen.free and options.hosts > 1:
        raise GpubenchError(f"--hosts needs a cloud: the stack {stack} is one machine.")
    if not chosen.free and (device := schedule.ours.request.device) and not 0 <= device < chosen.gpu_count:
        raise GpubenchError(f"--device {device} names no card: {stack} has {chosen.gpu_count}, counted from 0.")
    if not chosen.free and chosen.card and (backend := schedule.ours.request.backend):
        _check_backend(stack, find_card(chosen.card, project), backend)
    cards = [CardRun(names.replica(stack, number), chosen, overrides) for number in range(1, options.hosts + 1)]
    for card in cards:
        card.rental = pods.already_up(project, card.stack)
        if card.rental:
            _check_fits(card.rental, chosen, overrides, options.minutes)
        else:
            pods.check_unused(project, card.stack)
    if new := [card for card in cards if not card.rental]:
        _check_deadline(project, stack, chosen)
        try:
            quoted = market.quote(project, chosen)
        except NoStock as error:
            for card in new:
                card.phase, card.problem = "no stock", str(error)
        except quotes.OverBudget as error:
            raise quotes.OverBudget(f"{stack}: {error}") from None
        except GpubenchError as error:
            raise GpubenchError(f"{stack}: {error} Nothing was rented.") from None
        else:
            for card in new:
                card.quote = quoted
    return cards


def _check_backend(stack: str, card: Card, backend: str) -> None:
    if (vendor := BACKENDS[backend].vendor) not in (None, card.vendor):
        raise GpubenchError(
            f"--backend {backend} is for {str(vendor).upper()} cards, and {stack} is {card.vendor.upper()}'s. "
            "Nothing was rented."
        )


def _check_deadline(project: Path, stack: str, chosen: Settings) -> None:
    needed_s = chosen.run_minutes * 60 if chosen.free else quotes.run_seconds(chosen)
    if needed_s > chosen.max_minutes * 60:
        raise GpubenchError(
            f"On {stack} this takes about {clock.duration(needed_s)}, and its pods end after "
            f"{clock.duration(chosen.max_minutes * 60)}. Raise maxMinutes in {settings.stack_file(project, stack)}, "
            f"or give --minutes {math.ceil(chosen.run_minutes)}."
        )


def _check_fits(rental: Rental, chosen: Settings, overrides: dict[str, object], minutes: float | None) -> None:
    """A pod that is up keeps the image, disk and deadline that it was rented with."""
    stack, has = rental.stack, rental.lease.settings
    if minutes and (short_s := minutes * 60 - rental.seconds_left()) > 0:
        more = math.ceil(short_s / 60 + SPARE_MINUTES)
        raise GpubenchError(f"{stack} is up, and ends too soon. First: fab extend --stack {stack} --minutes {more}")
    lacks = {
        f"the image {chosen.image}": overrides.get("image") not in (None, settings.PYTORCH_IMAGE, has.image),
        f"a disk of {chosen.disk_gb} GB": "diskGb" in overrides and chosen.disk_gb > has.disk_gb,
    }
    if not chosen.free and (missing := " or ".join(what for what in lacks if lacks[what])):
        raise GpubenchError(f"{stack} is up without {missing}. End it first: pulumi destroy -s {stack}")
