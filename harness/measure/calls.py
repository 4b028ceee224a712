"""Samples of one call each: new buffers, a cold L2, and the card's own times. See docs/ops.md."""

import math
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter  # bound now, so that a kernel's module cannot replace it

from gpubench.harness.backends.device import Launch
from gpubench.harness.faults import DeviceError, Failure
from gpubench.harness.measure import cupti, findings
from gpubench.harness.measure.queue import Queue
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.pack import Variant
from gpubench.harness.record.detail import Detail
from gpubench.harness.record.schema import Finding, Measurement

HOLD_SLACK_S = 200e-6
MAX_HOLD_S = 0.05
LONGER_HOLDS = 2  # that are tried in a row, each twice the last, before a call is taken to wait for the card
WARM_CALLS = 7
HELD_SHARE = 0.8  # a card may run a fifth above the clock by which the hold is counted
SUSPECT = 0.9  # a sample under this share of the fastest checked one is checked too
ORDER_HOLD_S = 0.01  # longer than queueing a test of the order takes
GRAPH_S = 300e-6  # of work in one graph, over which the cost of its two events is spread
MAX_GRAPH_CALLS = 32
MAX_KERNELS = 20  # that a row names

_random = random.SystemRandom()


@dataclass(frozen=True)
class Call:
    seconds: float
    waited: bool = False  # the hold ran out before the call returned
    kernels: tuple[str, ...] = ()


class Calls:
    """One variant's samples. In order: `warm_up`, `prepare`, `sample` for each round, and `finish`."""

    def __init__(self, variant: Variant, queue: Queue, pace: Pace) -> None:
        self.variant, self.queue, self.pace = variant, queue, pace
        self.timer = queue.timers[-1]
        self.rounds = 0
        self.detail: Detail = {}
        self.findings: list[Finding] = []
        self._call_s = self._busy_s = self._hold_s = 0.0
        self._longer_holds = LONGER_HOLDS
        self._taken: list[Call] = []
        self._chosen: set[int] = set()
        self._fastest_checked = math.inf
        self._unseen = False

    @property
    def kernels(self) -> tuple[str, ...]:
        return self._taken[-1].kernels if self._taken else ()

    def warm_up(self) -> None:
        """By the host's clock, which gives the time that a caller waits and the time that queueing takes."""
        began, queued, whole = perf_counter(), list[float](), list[float]()
        while len(whole) < 2 or (len(whole) < self.pace.samples and perf_counter() - began < self.pace.calls_s / 3):
            self.variant.reset()
            self.queue.sync()
            started = perf_counter()
            self.variant.launch()
            queued.append(perf_counter() - started)
            self.queue.sync()
            whole.append(perf_counter() - started)
        self._check_own()
        self._call_s, self._busy_s = median(whole), min(map(operator.sub, whole, queued))
        self._hold_s = min(MAX_HOLD_S, 2 * median(queued) + HOLD_SLACK_S)

    def prepare(self, timer: str) -> None:
        """Calls with a warm L2. They also show how long a hold must be, and how many samples there is time for."""
        self.timer, warm, costs = timer, list[float](), list[float]()
        while not warm or (len(warm) < WARM_CALLS and sum(costs) < self.pace.calls_s / 4):
            started, call = perf_counter(), self._time(cold=False)
            costs.append(perf_counter() - started)
            if not self._lengthens_hold(call):
                warm.append(call.seconds)
        self._check_own()
        if timer == "events" and self.variant.ordered:
            self._unseen = not self.variant.ordered(self._hold_s + ORDER_HOLD_S)
        self.rounds = self.pace.calls(min(costs))
        self._chosen = set(_random.sample(range(self.rounds), 1))
        self.detail = {"timer": timer, "warm_us": median(warm) * 1e6, "call_us": self._call_s * 1e6}

    def sample(self, last: bool) -> float:
        while self._lengthens_hold(call := self._time(cold=True)):
            pass
        # Checking costs a run of the reference. No sample that could make the figure better escapes it.
        suspect = len(self._taken) in self._chosen or call.seconds < SUSPECT * self._fastest_checked
        if last or (suspect and self.variant.role == "own"):
            self.variant.check()
            self._fastest_checked = min(self._fastest_checked, call.seconds)
        self._taken.append(call)
        return self._call_s if self._unseen else call.seconds

    def finish(self) -> None:
        seconds = median(call.seconds for call in self._taken)
        if self.queue.cold:
            self.detail["cold_us"] = seconds * 1e6
        self.detail["kernels"] = list(dict.fromkeys(map(cupti.readable, self.kernels)))[:MAX_KERNELS]
        if self.variant.after:
            self.variant.after()
        if 2 * sum(call.waited for call in self._taken) > len(self._taken):
            text = f"it waits for the card, or takes over {MAX_HOLD_S * 1e3:g} ms to queue: the host's gaps are counted"
            self.findings.append(Finding("synchronises", text))
        if self._unseen:
            share = seconds / self._call_s
            text = "it works on a stream that events do not see, so the host's clock is used"
            self.findings.append(Finding("timer", text, share))

    def fits_a_graph(self) -> bool:
        """A call that waits cannot be captured, and work on another stream is left out without an error."""
        if not self.variant.graph or all(self._time(cold=False).waited for _ in range(3)):
            return False
        try:
            self.variant.graph(1)()
            self.queue.sync()
            self.variant.check()
        except Exception:
            self.queue.sync()
            return False
        return True

    def _lengthens_hold(self, call: Call) -> bool:
        """Then the call is made again. A timer slows the host, and so do the checks and resets between samples."""
        if not call.waited:
            self._longer_holds = LONGER_HOLDS
        elif self._longer_holds and self._hold_s < MAX_HOLD_S:
            self._hold_s, self._longer_holds = min(MAX_HOLD_S, 2 * self._hold_s), self._longer_holds - 1
            return True
        return False

    def _check_own(self) -> None:
        """The last call behind a figure in `detail`."""
        if self.variant.role == "own":
            self.variant.check()

    def _time(self, cold: bool) -> Call:
        queue, launch, count = self.queue, self.variant.launch, 1
        if self.timer == "graph" and self.variant.graph:
            count = max(1, min(MAX_GRAPH_CALLS, int(GRAPH_S / max(self._busy_s, 1e-6))))
            launch = self.variant.graph(count)
        else:
            self.variant.reset()
        if cold:
            queue.flush()
        queue.sync()
        started = returned = 0.0

        def call() -> None:
            nonlocal started, returned
            started = perf_counter()
            launch()
            returned = perf_counter()

        hold_s = self._hold_s
        kernels: tuple[str, ...] = ()
        if self.timer == "host":
            call()
            seconds = returned - started
        elif self.timer == "cupti":
            seconds, kernels = _traced(queue, call, hold_s)
        else:
            seconds = queue.events(call, hold_s) / count
        if seconds <= 0:
            raise Failure("it ran nothing on the card, so there is nothing to time")
        return Call(seconds, bool(queue.marker) and returned - started > HELD_SHARE * hold_s, kernels)


def _traced(queue: Queue, launch: Launch, hold_s: float) -> tuple[float, tuple[str, ...]]:
    with cupti.trace().recording() as activities:
        queue.hold(hold_s)
        launch()
        queue.sync()
    work = cupti.without(queue.marker, activities)
    if work is None:
        raise Failure("CUPTI's trace is empty. Is a profiler running in this process?")
    seconds = (max(each.end_ns for each in work) - work[0].start_ns) / 1e9 if work else 0
    return seconds, tuple(each.name for each in work)


def best_timer(queue: Queue, fit_a_graph: Callable[[], bool], log: Callable[[str], None]) -> str:
    """One for all of a case's variants, so that their figures compare."""
    if "cupti" in queue.timers:
        try:
            _traced(queue, lambda: None, 0)
        except DeviceError:
            raise
        except Exception as error:  # a missing package, library or permission each raises its own kind
            log(f"timing without CUPTI ({type(error).__name__}: {error})")
        else:
            return "cupti"
    return "graph" if "graph" in queue.timers and fit_a_graph() else queue.timers[-1]


def add_speedups(timed: Sequence[tuple[Measurement, tuple[str, ...]]]) -> None:
    """Of each own row over the best competitor. Each row comes with the kernels that it ran."""
    baselines = [(row, kernels) for row, kernels in timed if row.role == "competitor"]
    best = Measurement.best(row for row, _ in baselines)
    for row, kernels in timed:
        if best and best.value and row.value and row.role == "own":
            row.detail["speedup"] = row.value / best.value if row.better == "higher" else best.value / row.value
            doubts = [each for each in findings.resolved_spread(best) if abs(each.value or 0) > findings.NOISE]
            row.findings += [Finding(each.kind, f"its baseline: {each.text}", each.value) for each in doubts]
            if same := next((other for other, its in baselines if kernels and its == kernels), None):
                row.findings.append(Finding("library", f"it runs the very kernels of {same.variant}"))
