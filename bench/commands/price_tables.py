"""The table of `fab cost`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpubench.bench.commands.terminal import print_table
from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.clouds.base import NoKey, NoStock
from gpubench.infra.config import cards, settings
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import market
from gpubench.infra.pricing.quotes import WORST_CASE_NOTE, quote, run_seconds, usd
from gpubench.text import printable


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
    """A card without a stack of its own is priced under the default settings."""
    known = cards.load_cards(project)
    chosen = {}
    for name in names or settings.stack_names(project):
        try:
            name = settings.find_stack(project, name)
        except GpubenchError:
            name = cards.find_card(name, project).name
        stacked = settings.stack_file(project, name).exists()
        chosen[name] = settings.load(project, name) if stacked else Settings(card=name, cloud=settings.PAID_CLOUDS)
    if not names:
        stacked_cards = {cards.find_card(each.card, project).name for each in chosen.values() if each.card}
        chosen |= {name: Settings(card=name, cloud=settings.PAID_CLOUDS) for name in known if name not in stacked_cards}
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
            if (needed_s := run_seconds(chosen)) > chosen.max_minutes * 60:
                whole = quote(quoted.offer, replace(chosen, max_minutes=needed_s / 60)).expected_usd
                rows.append((name, cloud, tier, usd(quoted.usd_per_hour), stock, usd(whole), "over maxMinutes"))
                continue
            worst = (
                (usd(quoted.worst_usd), clock.duration(quoted.seconds)) if quoted.affordable else ("over budget", "")
            )
            figures = (usd(quoted.usd_per_hour), stock, usd(quoted.expected_usd), *worst)
            rows.append((name, cloud, tier, *figures, "yes" if quoted is taken else ""))
        elif not isinstance(problem, NoKey | market.NotSold):
            rows.append((name, cloud, tier, "", "none" if isinstance(problem, NoStock) else "error"))
    return rows or [
        (name, "", "", "", "no list price" if any(isinstance(o.problem, NoKey) for o in options) else "not rented out")
    ]
