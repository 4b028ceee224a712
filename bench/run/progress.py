"""What `fab run` shows: the quote, the live table, and the last lines."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table

from gpubench.bench.results.table import literal, one_line
from gpubench.bench.run.budget import Seat
from gpubench.bench.run.collect import shown_path
from gpubench.infra import clock
from gpubench.infra.config.settings import PAID_CLOUDS
from gpubench.infra.pricing import quotes
from gpubench.infra.pricing.quotes import usd
from gpubench.infra.rental import reap, store
from gpubench.text import printable

PLAIN_EVERY_S = 30.0
_STYLES = {"done": "green", "failed": "red", "no stock": "red", "kept": "yellow", "waiting": "dim"}


class Screen(Console):
    """Output whose reader may have gone: the pods must be ended all the same."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def say(self, text: str, style: str = "") -> None:
        self.put(literal(printable(text), style), soft_wrap=True)

    def put(self, what: RenderableType, soft_wrap: bool = False) -> None:
        with suppress(OSError, UnicodeError):
            self.print(what, soft_wrap=soft_wrap)


class Board:
    """A live table on a terminal. Elsewhere, a line when a phase changes, and now and then one of progress."""

    def __init__(self, screen: Screen, seats: list[Seat]) -> None:
        self.screen, self.seats = screen, seats
        self.live = Live(console=screen, auto_refresh=False, transient=True) if screen.is_interactive else None
        self.told: dict[str, tuple[str, float]] = {}

    def refresh(self) -> None:
        if self.live:
            with suppress(OSError):
                self.live.start()
                self.live.update(status_table(self.seats), refresh=True)
            return
        for seat in self.seats:
            phase, when = self.told.get(seat.stack, ("waiting", float("inf")))
            if seat.phase != phase or (seat.progress and time.monotonic() - when > PLAIN_EVERY_S):
                self.told[seat.stack] = seat.phase, time.monotonic()
                figures = f"{_elapsed(seat)}, {usd(spent_usd(seat))}"
                self.screen.say(f"{seat.stack}: {seat.phase} ({figures}) {one_line(seat.progress, 160)}".rstrip())

    def close(self) -> None:
        if self.live:
            with suppress(OSError):
                self.live.stop()


def quote_table(seats: list[Seat]) -> Table:
    table = _table("Stack", "From", "Price", "Expected", "At most", "Deadline", right=range(2, 6))
    for seat in seats:
        if seat.quote:
            source = "this machine or yours" if seat.settings.free else quotes.source(seat.quote.offer)
            seconds = seat.quote.seconds
        elif seat.rental:
            source, seconds = "up already; ended afterwards", seat.rental.seconds_left()
        else:
            table.add_row(literal(seat.stack), literal("no stock", "red"))
            continue
        money = f"{usd(seat.usd_per_hour)}/h", usd(seat.expected_usd), usd(seat.most_usd)
        table.add_row(literal(seat.stack), source, *money, clock.duration(seconds))
    if len(seats) > 1:
        totals = usd(sum(seat.expected_usd for seat in seats)), usd(sum(seat.most_usd for seat in seats))
        table.add_row("Total", "", "", *totals, style="bold")
    return table


def status_table(seats: list[Seat]) -> Table:
    table = _table("Stack", "Phase", "Elapsed", "Spent", "", right=range(2, 4))
    table.expand, table.columns[-1].ratio = True, 1
    for seat in seats:
        phase = literal(seat.phase, _STYLES.get(seat.phase, ""))
        progress = literal(one_line(seat.progress, 200), "dim")
        table.add_row(literal(seat.stack), phase, _elapsed(seat), usd(spent_usd(seat)), progress)
    return table


def spent_usd(seat: Seat) -> float:
    if seat.phase == "renting" or seat.still_billing:
        return sum(lease.spent_usd() for lease in store.of_stack(seat.stack) if lease.billing)
    rental = seat.rental
    return rental.lease.spent_usd() if rental else seat.cost_usd


def outcome(seat: Seat) -> Iterator[tuple[str, str]]:
    """Lines about one pod's results, each with its style."""
    last = seat.results[-1] if seat.results else None
    if last and last.run and not seat.problem and len(seat.results) == 1:
        cells = [f"{cell.title}: {cell.text}{' (!)' if cell.findings else ''}" for cell in last.run.row]
        yield f"{seat.stack}: RESULT {one_line(' | '.join(cells), 2000)}", ""
        for text in dict.fromkeys(finding.text for cell in last.run.row for finding in cell.findings):
            yield f"  (!) {one_line(text, 400)}", "yellow"
    if seat.problem:
        yield f"{seat.stack}: {seat.problem[:4000]}", "red"
    if last:
        yield f"  in {shown_path(last.folder if len(seat.results) == 1 else last.folder.parent)}", "dim"


def repeated_gpus(seats: list[Seat]) -> list[str]:
    stacks = defaultdict(list)
    for seat in seats:
        for uuid in {str(each.run.device.get("uuid") or "") for each in seat.results if each.run} - {""}:
            stacks[uuid].append(seat.stack)
    return [
        f"Warning: {' and '.join(names)} got the same GPU ({uuid[:80]}), so they count as one host."
        for uuid, names in stacks.items()
        if len(names) > 1
    ]


def last_lines(seats: list[Seat]) -> Iterator[tuple[str, str]]:
    yield f"Spent {usd(sum(map(spent_usd, seats)))}.", "bold"
    open_seats = [seat for seat in seats if seat.still_billing or seat.rental]
    for seat in open_seats:
        if seat.still_billing:
            yield f"{seat.stack}: {seat.still_billing}", "bold red"
        elif seat.rental:
            rate, until = usd(seat.rental.attempt.usd_per_hour), clock.moment(seat.rental.attempt.deadline)
            ways = f"`fab ssh --stack {seat.stack}` logs in; `fab down --stack {seat.stack}` ends it"
            idle = f", or until it is idle for {clock.duration(seat.rental.idle_s)}" if seat.rental.idle_s else ""
            why = "is kept, and" if seat.phase == "kept" else "was up already and is left as it was: it still"
            yield f"{seat.stack} {why} bills {rate}/h until {until}{idle}. {ways}.", "bold yellow"
    # A pod of a job that was killed has no lease here, so the accounts are asked, unless one has just failed us.
    asking = not all(seat.settings.free for seat in seats) and not any(seat.still_billing for seat in seats)
    up = reap.stacks_up(store.everything(), PAID_CLOUDS if asking else ())
    others = sorted(set(up.stacks) - {seat.stack for seat in open_seats})
    if others:
        yield f"Also up, and not this run's to end: {', '.join(others)}. See `fab status`.", "bold yellow"
    if not open_seats:
        none_at_all = asking and up.complete and not others
        yield "Nothing is billing." if none_at_all else "Nothing from this run is billing.", "bold"


def _elapsed(seat: Seat) -> str:
    seconds = 0 if seat.started is None else int((seat.ended or time.monotonic()) - seat.started)
    return f"{seconds // 60}:{seconds % 60:02}"


def _table(*titles: str, right: range) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(titles):
        table.add_column(title, justify="right" if index in right else "left", no_wrap=True)
    return table
