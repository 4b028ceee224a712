"""The tables of `fab cards` and `fab cost`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpubench.bench.commands.terminal import print_table
from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import NoKey, NoStock, Tier
from gpubench.infra.config import cards, settings
from gpubench.infra.config.cards import Card
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import market, overview
from gpubench.infra.pricing.quotes import WORST_CASE_NOTE, quote, run_seconds, usd
from gpubench.text import printable


def show_cards(project: Path) -> None:
    overviews = overview.overviews(project)
    rows = [_card_row(card, overviews) for card in cards.load_cards(project).values() if card.sold_on]
    print_table(("card", "model", "memory", "an hour", "from", "stock"), rows)
    notes = ["Prices are for one GPU, without the disk. `fab cost --stacks CARD` quotes a run on each cloud."]
    for name, each in overviews.items():
        keys, age = clouds.vendor(name).keys, clock.duration(clock.now() - each.time)
        source = {
            "account": f"asked {age} ago",
            "public": f"public prices, fetched {age} ago",
            None: "list prices only",
        }
        advice = each.problem or ("" if each.source == "account" else f"For live ones, set {keys.variable}.")
        notes.append(f"{keys.title}: {source[each.source]}. {advice}".strip())
    print(printable("\n".join(notes)))


class _Cell(NamedTuple):
    """In the order of merit: stock before none, and a tier that is tried last after the others."""

    rank: tuple[int, bool]
    usd_per_hour: float
    place: str
    stock: str


def _card_row(card: Card, overviews: dict[str, overview.Overview]) -> tuple[str, ...]:
    found = (_cell(card, cloud, tier, overviews[cloud]) for cloud in card.sold_on for tier in settings.TIERS)
    about = card.name, card.title, f"{card.memory_gb:g} GB"
    if not (cells := sorted(filter(None, found))):
        return *about, "", ", ".join(card.sold_on), "no offer seen"
    return *about, usd(cells[0].usd_per_hour), cells[0].place, cells[0].stock


def _cell(card: Card, cloud: str, tier: Tier, known: overview.Overview) -> _Cell | None:
    last, sold = tier in clouds.vendor(cloud).last_resort, card.sold_on[cloud]
    if price := known.price(card.name, tier):
        return _Cell((int(price.stock == "none"), last), price.usd_per_hour, f"{cloud} {tier}", price.stock)
    listed = getattr(sold, tier)
    return _Cell((2, last), listed, f"{cloud} {tier}", f"list price, {sold.date}") if listed else None


def show_costs(project: Path, names: list[str], run_minutes: float) -> bool:
    """Returns whether every cloud with a key gave its prices."""
    chosen = {name: replace(each, run_minutes=run_minutes) for name, each in _priced_stacks(project, names).items()}

    def everywhere(each: Settings) -> list[market.Option]:
        return list(market.options(project, replace(each, cloud=settings.PAID_CLOUDS, tier=settings.TIERS)))

    with ThreadPoolExecutor(4) as pool:
        options = dict(zip(chosen, pool.map(everywhere, chosen.values()), strict=True))
    rows = [row for name, each in chosen.items() for row in _cost_rows(name, each, options[name])]
    print_table(("stack", "cloud", "tier", "an hour", "stock", "expected", "worst case", "deadline", "up takes"), rows)
    problems = [option.problem for found in options.values() for option in found if option.problem]
    notes = [f"Expected is boot, a run of {clock.duration(run_minutes * 60)} and teardown.", WORST_CASE_NOTE]
    notes += [
        f"List prices, which may have changed, where there is no key. {p}" for p in problems if isinstance(p, NoKey)
    ]
    failures = [f"Error: {problem}" for problem in problems if not isinstance(problem, NoKey | NoStock)]
    print(printable("\n".join(dict.fromkeys(notes + failures))))
    return not failures


def _priced_stacks(project: Path, names: list[str]) -> dict[str, Settings]:
    stacks = [settings.find_stack(project, name) for name in names] or settings.stack_names(project)
    chosen = {stack: settings.load(project, stack) for stack in stacks}
    if not names:
        stacked = {cards.find_card(each.card, project).name for each in chosen.values() if each.card}
        chosen |= {name: settings.load(project, name) for name in cards.own_cards(project) if name not in stacked}
    if names and not any(each.card for each in chosen.values()):
        raise GpubenchError(f"{', '.join(chosen)} is free: it rents nothing.")
    return {name: each for name, each in chosen.items() if each.card}


def _cost_rows(name: str, chosen: Settings, options: list[market.Option]) -> list[tuple[str, ...]]:
    by_place = {(option.cloud, option.tier): option for option in options}
    taken = None
    with suppress(GpubenchError, KeyError):
        taken = market.choose([by_place[cloud, tier] for cloud in chosen.cloud for tier in chosen.tier], chosen)
    rows: list[tuple[str, ...]] = []
    for cloud, tier, quoted, problem in options:
        if quoted:
            stock = f"list price, {quoted.offer.listed_on}" if quoted.offer.listed_on else quoted.offer.stock
            if (needed_s := run_seconds(chosen, quoted.boot_s)) > chosen.max_minutes * 60:
                whole = quote(quoted.offer, replace(chosen, max_minutes=needed_s / 60)).expected_usd
                rows.append((name, cloud, tier, usd(quoted.usd_per_hour), stock, usd(whole), "over maxMinutes"))
                continue
            worst = usd(quoted.worst_usd), clock.duration(quoted.seconds)
            if not market.within_cap(quoted.usd_per_hour, chosen):
                worst = "over maxUsdPerHour", ""
            elif not quoted.affordable:
                worst = "over budget", ""
            figures = (usd(quoted.usd_per_hour), stock, usd(quoted.expected_usd), *worst)
            rows.append((name, cloud, tier, *figures, "yes" if quoted is taken else ""))
        elif not isinstance(problem, NoKey | market.NotSold):
            rows.append((name, cloud, tier, "", "none" if isinstance(problem, NoStock) else "error"))
    return rows or [
        (name, "", "", "", "no list price" if any(isinstance(o.problem, NoKey) for o in options) else "not rented out")
    ]
