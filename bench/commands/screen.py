"""The terminal while pods work: their lines as they come, and a progress bar for each card."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.table import Table

from gpubench.bench.commands.task import worded
from gpubench.bench.results.table import clipped, literal
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.feed import Detail, Feed, Message
from gpubench.harness.spec.request import Request
from gpubench.infra.pricing.quotes import usd

REFRESH_S = 0.25
PLAIN_EVERY_S = 30.0
BAR_WIDTH = 20
STYLES = {"done": "green", "failed": "red", "no stock": "red", "kept": "yellow", "waiting": "dim"}


class Screen(Console):
    """Output whose reader may have gone: the pods must be ended all the same."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def say(self, text: str, style: str = "") -> None:
        self.put(literal(worded(text), style), soft_wrap=True)

    def put(self, what: RenderableType, soft_wrap: bool = False) -> None:
        with suppress(OSError, UnicodeError):
            self.print(what, soft_wrap=soft_wrap)


def detail_for(request: Request, verbose: bool, repeated: bool = False) -> Detail:
    """A suite, or a pack that runs many times over, is followed by its bar alone."""
    return "log" if verbose else "output" if request.command or (request.pack and not repeated) else "none"


def elapsed(card: CardRun) -> str:
    return "{}:{:02}".format(*divmod(int(card.seconds), 60))


class Board:
    """Live bars on a terminal. Elsewhere, a line when a phase changes, and one of progress after a long silence."""

    def __init__(self, screen: Screen, cards: list[CardRun], feed: Feed, spent_usd: Callable[[CardRun], float]) -> None:
        self.screen, self.cards, self.feed, self.spent_usd = screen, cards, feed, spent_usd
        self.live = Live(console=screen, auto_refresh=False, transient=True) if screen.is_interactive else None
        self.phases = {card.stack: card.phase for card in cards}
        self.heard = dict.fromkeys(self.phases, time.monotonic())
        self.width = max(map(len, self.phases))

    @contextmanager
    def shown(self) -> Iterator[None]:
        """From a thread of its own, which alone waits for a slow terminal."""
        over = threading.Event()
        thread = threading.Thread(target=self._follow, args=[over], daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            self.feed.close()
            thread.join()

    def _follow(self, over: threading.Event) -> None:
        drawn, last = 0.0, False
        while not last:
            last = over.is_set()
            messages = self.feed.take(REFRESH_S)
            with suppress(OSError):
                if not self.live:
                    self._tell_progress()
                elif time.monotonic() - drawn >= REFRESH_S:
                    drawn = time.monotonic()
                    self.live.start()
                    self.live.update(self._bars(), refresh=True)
            for message in messages:
                self._print(message)
        if self.live:
            with suppress(OSError):
                self.live.stop()

    def _print(self, message: Message) -> None:
        stack, text = message.stack, message.text
        self.heard[stack] = time.monotonic()
        if message.ours:
            self.screen.say(f"{stack}: {text}" if stack else text)
            return
        if len(self.cards) > 1:
            prefix = f"{stack:<{self.width}} | "
            text = prefix + text.replace("\n", f"\n{prefix}")
        self.screen.put(Segments([Segment(f"{text}\n")]), soft_wrap=True)  # as it is: no markup, and no measuring

    def _tell_progress(self) -> None:
        for card in self.cards:
            silent = card.phase == "running" and time.monotonic() - self.heard[card.stack] > PLAIN_EVERY_S
            if silent or (card.phase != self.phases[card.stack] and card.phase in ("renting", "running", "ending")):
                self.heard[card.stack] = time.monotonic()
                share = f"{card.done:.0%} " if card.done and silent else ""
                figures = f"{elapsed(card)}, {usd(self.spent_usd(card))}"
                self.screen.say(f"{card.stack}: {card.phase} ({figures}) {(share + _caption(card)) * silent}".rstrip())
            self.phases[card.stack] = card.phase

    def _bars(self) -> Table:
        table = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, None, None, None, None, 1):
            table.add_column(no_wrap=True, ratio=ratio)
        for card in self.cards:
            # It pulses where nothing says how far along the work is.
            working = card.phase in ("renting", "running", "ending")
            done = 1.0 if card.phase == "done" else card.done or 0.0
            bar = ProgressBar(total=1.0, completed=done, width=BAR_WIDTH, pulse=working and not done)
            phase, caption = literal(card.phase, STYLES.get(card.phase, "")), literal(_caption(card), "dim")
            table.add_row(literal(card.stack), phase, bar, elapsed(card), usd(self.spent_usd(card)), caption)
        return table


def _caption(card: CardRun) -> str:
    return clipped(f"round {card.round}: " * (card.round > 0 and card.phase == "running") + card.activity, 160)
