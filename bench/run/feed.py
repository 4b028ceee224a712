"""What the pods' threads have to say, on its way to a terminal. Writing never waits for the reader."""

import re
import threading
from collections import Counter
from typing import Literal, NamedTuple

from gpubench.bench.run.card import CardRun
from gpubench.harness.record import log

MAX_WAITING_CHARS = 8 << 20

_MARK = re.escape(log.OUTPUT_MARK)
_OUTPUT = re.compile(f"^{_MARK}(.*)", re.MULTILINE)
_HARNESS = re.compile(f"^(?!{_MARK}).+", re.MULTILINE)

# What is passed on of a pod's log: nothing, the lines of the user's program, or all.
Detail = Literal["none", "output", "log"]


class Message(NamedTuple):
    stack: str
    text: str
    ours: bool  # or else lines from the pod


class Feed:
    def __init__(self, detail: Detail = "none") -> None:
        self.detail = detail
        self._changed = threading.Condition()
        self._waiting: list[Message] = []
        self._chars = 0
        self._closed = False
        self._skipped: Counter[str] = Counter()

    def say(self, card: CardRun | None, text: str) -> None:
        with self._changed:
            self._waiting.append(Message(card.stack if card else "", text, ours=True))
            self._changed.notify()

    def show(self, card: CardRun, lines: str) -> None:
        """Takes whole lines of a pod's log, and keeps the card's progress up to date."""
        if lines.startswith(("Started the run ", "Re-attached to the run ")) and not card.round:
            self.say(card, lines)
            return
        for line in map(log.parse, _HARNESS.findall(lines)):
            if line.kind == "progress":
                card.done, card.activity = line.done, line.text
            elif card.done is None:
                card.activity = line.text
        if self.detail == "log":
            self._pass_on(card.stack, lines)
        elif self.detail == "output" and (output := _OUTPUT.findall(lines)):
            self._pass_on(card.stack, "\n".join(output))

    def take(self, timeout_s: float) -> list[Message]:
        """All that is waiting, as soon as there is any."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, timeout_s)
            taken = self._waiting + [
                Message(stack, f"{count:,} lines came faster than they were read. They are in log.txt.", ours=True)
                for stack, count in self._skipped.items()
            ]
            self._waiting, self._chars, self._skipped = [], 0, Counter()
        return taken

    def close(self) -> None:
        """No more will come, so the reader need not wait."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _pass_on(self, stack: str, text: str) -> None:
        with self._changed:
            if self._chars > MAX_WAITING_CHARS:
                self._skipped[stack] += text.count("\n") + 1
                return
            self._chars += len(text) + 100  # and the message itself
            self._waiting.append(Message(stack, text, ours=False))
            self._changed.notify()
