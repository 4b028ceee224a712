"""The tables of `fab cost`, `fab status` and `fab reap`."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpubench.bench.commands.task import printable
from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import NoKey, NoStock
from gpubench.infra.config import cards, settings
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import market
from gpubench.infra.pricing.quotes import WORST_CASE_NOTE, quote, run_seconds, usd
from gpubench.infra.rental import ending, guard, listings, reap, rentals, store
from gpubench.infra.rental.store import Attempt, Lease, Say


def show_costs(project: Path, names: list[str], run_minutes: float) -> bool:
    """Returns whether every cloud with a key gave its prices."""
    chosen = {name: replace(each, run_minutes=run_minutes) for name, each in _priced_stacks(project, names).items()}

    def everywhere(each: Settings) -> list[market.Option]:
        return list(market.options(project, replace(each, cloud=settings.PAID_CLOUDS, tier=settings.TIERS)))

    with ThreadPoolExecutor(4) as pool:
        options = dict(zip(chosen, pool.map(everywhere, chosen.values()), strict=True))
    rows = [row for name, each in chosen.items() for row in _cost_rows(name, each, options[name])]
    _print(("stack", "cloud", "tier", "an hour", "stock", "expected", "worst case", "deadline", "up takes"), rows)
    problems = [option.problem for found in options.values() for option in found if option.problem]
    notes = [f"Expected is boot, a run of {clock.duration(run_minutes * 60)} and teardown.", WORST_CASE_NOTE]
    notes += [
        f"List prices, which may have changed, where there is no key. {p}" for p in problems if isinstance(p, NoKey)
    ]
    failures = [f"Error: {problem}" for problem in problems if not isinstance(problem, NoKey | NoStock)]
    print(printable("\n".join(dict.fromkeys(notes + failures))))
    return not failures


def show_status(warn: Say) -> bool:
    """Returns whether everything could be checked."""
    damaged: list[str] = []
    known = store.everything(damaged.append)
    survey = reap.survey(known)
    for lease in known:
        for name in {attempt.cloud for attempt in lease.billing if attempt.free}:
            listings.observe(lease, clouds.open_for(lease, name))
        if rentals.revive_guard(lease):
            lease.note("The guard was not running, or its key was revoked, and was started again.")
    listed = {found.attempt for found in survey.found}
    rows = [_lease_row(lease, each, each in listed or each.free) for lease in known for each in lease.billing]
    rows += [(found.name.stack, *_pod_row(found), "elsewhere") for found in survey.found if not found.attempt]
    _print(("stack", *_POD_COLUMNS, "guard"), rows)
    for lease in known:
        for note in lease.notes + ([] if lease.billing else ending.unfinished(lease)):
            print(printable(f"{lease.stack}, {note}"))
    unchecked = {each.cloud for lease in known for each in lease.billing if not each.free} - set(survey.checked)
    failures = damaged + [str(problem) for problem in (survey.problems if unchecked else reap.failures(survey))]
    for failure in failures:
        warn(f"Could not check everything. {failure}")
    if not rows and not failures:
        where = f", here or on {' or '.join(survey.checked)}." if survey.checked else " from this machine."
        print(f"Nothing is billing{where}" + ("" if survey.checked else " No account was listed: there is no key."))
    return not failures


def show_pods(pods: list[reap.Found]) -> None:
    _print(("pod", *_POD_COLUMNS), ((found.pod.name, *_pod_row(found)) for found in pods))


_POD_COLUMNS = ("cloud", "state", "an hour", "age", "so far", "ends")


def _pod_row(found: reap.Found) -> tuple[str, ...]:
    return (
        found.cloud.name,
        found.pod.state,
        "unknown" if found.usd_per_hour is None else usd(found.usd_per_hour),
        "unknown" if found.age_s is None else clock.duration(found.age_s),
        "unknown" if found.cost_usd is None else usd(found.cost_usd),
        _ends(found.deadline, found.now),
    )


def _lease_row(lease: Lease, attempt: Attempt, listed: bool) -> tuple[str, ...]:
    now = lease.now()
    state = "ending" if attempt.doomed else "ready" if attempt.ready else "booting"
    return (
        lease.stack,
        attempt.cloud,
        state if listed else "unconfirmed",
        usd(attempt.usd_per_hour),
        clock.duration(now - attempt.created),
        usd(lease.spent_usd()),
        _ends(attempt.deadline, now),
        "running" if guard.pid(lease) else "elsewhere" if attempt.foreign else "NOT RUNNING",
    )


def _ends(deadline: float, now: float) -> str:
    if now >= deadline:
        return f"EXPIRED {clock.duration(now - deadline)} ago"
    return f"{clock.moment(deadline)}, in {clock.duration(deadline - now)}"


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


def _print(columns: Iterable[str], rows: Iterable[tuple[str, ...]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        console = Console(highlight=False)
        # A pipe has no width, and a script wants each row on one line.
        (console if console.is_terminal else Console(width=400)).print(table)
