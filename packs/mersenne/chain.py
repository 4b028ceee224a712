"""A number on the device that is squared again and again modulo 2^p - 1, whichever transform does it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpubench.harness.pack import Device, Failure, Launch, Program
from gpubench.packs.mersenne import integers, lengths, tables
from gpubench.packs.mersenne.jobs import TESTS

Log = Callable[[str], None]

FOLDER = Path(__file__).parent
ROUND_OFF_LIMIT = 0.4375
_BATCH = 32  # iterations in a graph; even, so that it leaves the carries' tag as it found it
_FIRST_STRIDE_WORDS = 1 << 26  # a few seconds of a CPU's time
_LOG_SECONDS = 10
_PIECE_WORDS = 1 << 16  # converted at once on the host


class Number:
    """The words, carries and weights of carry.h.

    The number's words make a table, whose row `rows[i]` is stored i-th. Storage goes by run and then by stored
    row, or `by_row`.
    """

    def __init__(
        self, device: Device, exponent: int, length: int, rows: tables.Integers, run: int, by_row: bool = False
    ) -> None:
        self.exponent, self.length, self.runs = exponent, length, length // (len(rows) * run)
        self._run, self._by_row, self._stored_at = run, by_row, np.argsort(rows)
        self._bits = lengths.working_bits(exponent, length)
        self.layout = np.array([length, *divmod(self._bits, length), self.runs], np.uint32)
        self.words, self.carries = device.alloc(4 * length), device.alloc(8 * length // run)
        self.weights, self.inverses = map(device.upload, tables.weights(self._bits, length, rows))
        self.below = device.upload(self._stored_at[rows - 1].astype(np.uint32))
        self.round_off = device.upload(np.zeros(1, np.uint32))

    def describe(self) -> dict[str, Any]:
        bits, worst = self._bits / self.length, self.checked_round_off()
        note = f"{lengths.name(self.length)} words of {bits:.2f} bits, round-off {worst:.3f}"
        if self._bits != self.exponent:
            note += f", worked modulo 2^{self._bits} - 1"
        return {"length": self.length, "bits_per_word": bits, "round_off": worst, "note": note}

    def checked_round_off(self) -> float:
        high = self.round_off.read(np.uint32).astype(np.uint64) << np.uint64(32)
        worst = float(high.view(np.float64)[0])
        if not worst < ROUND_OFF_LIMIT:
            raise Failure(
                f"a round-off of {worst:.3g} is too near 0.5 to trust M{self.exponent} in {lengths.name(self.length)} "
                "words; set a longer transform, and if that fails too, suspect the card"
            )
        return worst

    def value(self) -> int:
        """The stored number, which is congruent to the term but not reduced."""
        height, width = len(self._stored_at), self.runs * self._run
        words, carries = (
            stored.reshape(height, self.runs, -1)
            if self._by_row
            else stored.reshape(self.runs, height, -1).swapaxes(0, 1)
            for stored in (self.words.read(np.int32), self.carries.read(np.int64))
        )

        def start(row: int) -> int:
            return -(-row * width * self._bits // self.length)

        def rows(first: int, end: int) -> int:
            if (end - first) * width > _PIECE_WORDS and end - first > 1:
                middle = (first + end) // 2
                return rows(first, middle) + (rows(middle, end) << start(middle) - start(first))
            stored = self._stored_at[first:end]
            starts = -(-np.arange(first * width, end * width + 1) * self._bits // self.length) - start(first)
            carried = integers.sum_of_powers(carries[stored].ravel() >> 1, starts[self._run :: self._run])
            return carried + integers.sum_of_powers(words[stored].ravel().astype(np.int64), starts[:-1])

        return rows(0, height)


@dataclass(frozen=True)
class Passes:
    """A transform's launches. An iteration is `carry` then `square`."""

    program: Program  # one that includes carry.h
    from_words: Callable[[int], Launch]  # given what to add to the words
    square: Sequence[Launch]
    to_words: Launch
    carry: Callable[[int, int], Launch] | None = None  # given the addend and the tag: both halves in one kernel


class Chain:
    """One test's sequence. `start`, `advance` and `finish` only queue their launches."""

    def __init__(self, device: Device, number: Number, passes: Passes, test: str) -> None:
        self.device, self.number, self.passes = device, number, passes
        seed, self._addend = TESTS[test]
        self._first = _in_turn([passes.from_words(seed), *passes.square])
        if passes.carry:
            self._steps = [_in_turn([passes.carry(self._addend, tag), *passes.square]) for tag in (1, 0)]
        else:
            self._steps = [_in_turn([passes.to_words, passes.from_words(self._addend), *passes.square])] * 2
        self._batch = device.graph(_in_turn(self._steps * (_BATCH // 2)))
        self.done = 0  # iterations since the start

    def forget(self) -> None:
        """Poisons the result."""
        self.number.words.fill(1)
        self.number.carries.fill(1)
        self.done = 0

    def start(self) -> None:
        """The first iteration."""
        self.number.words.fill(0)
        self.number.carries.fill(0)
        self._first()
        self.done = 1

    def advance(self, to: int) -> None:
        while self.done < to:
            if self.done % 2 and to - self.done >= _BATCH:
                self._batch()
                self.done += _BATCH
            else:
                self._steps[1 - self.done % 2]()
                self.done += 1

    def finish(self) -> None:
        """Stores the words. The chain cannot advance after this."""
        self.passes.to_words()

    def complete(self, iterations: int, log: Log) -> None:
        """Advances and finishes, looking at the round-off every second or so."""
        stride, told = max(1, _FIRST_STRIDE_WORDS // self.number.length), time.monotonic()
        while self.done + stride < iterations:
            started = time.monotonic()
            self.advance(self.done + stride)
            worst = self.number.checked_round_off()
            now = time.monotonic()
            stride *= 4 if now - started < 0.5 else 1
            if now - told > _LOG_SECONDS:
                log(f"M{self.number.exponent}: iteration {self.done} of {iterations}, round-off {worst:.3f}")
                told = now
        self.advance(iterations)
        self.finish()

    def run(self, iterations: int, log: Log) -> None:
        self.start()
        self.complete(iterations, log)

    def residue(self) -> int:
        """The term at which the chain finished."""
        self.number.checked_round_off()
        return integers.reduced(self.number.value() + self._addend, self.number.exponent)


def _in_turn(launches: Sequence[Launch]) -> Launch:
    def launch() -> None:
        for each in launches:
            each()

    return launch
