"""Single calls on a simulated card, whose trace we write, so that the right figure is known."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from gpubench.harness.measure import calls, cupti, findings
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Case, Measurement, Mismatch, Unit, Variant

EVENTS_US = 3  # that two events add to whatever lies between them


class Card:
    """A Queue, a Device and the cupti module at once. Its clocks count microseconds."""

    timers, cold, marker = ("cupti", "graph", "events"), True, "hold"
    ActivityKind = SimpleNamespace(CONCURRENT_KERNEL=10, MEMCPY=1, MEMSET=2)

    def __init__(self):
        self.info, self.used = SimpleNamespace(l2_bytes=0), set()
        self.host, self.streams, self.flushed, self.records, self.enabled = 0, {0: 0}, False, [], set()
        self.activity_enable, self.activity_disable = self.enabled.add, self.enabled.discard

    def run(self, name, us, stream=0):
        self.host += 10  # Python's time to launch it
        start = max(self.host, self.streams.get(stream, 0))
        self.streams[stream] = start + us
        if self.enabled:
            self.records.append(SimpleNamespace(kind=10, name=name, start=start * 1000, end=(start + us) * 1000))

    def activate(self): ...

    def sync(self):
        self.host = max(self.host, *self.streams.values())

    def flush(self):
        self.run("flush", 70)
        self.flushed = True

    def hold(self, seconds):
        self.run("hold", seconds * 1e6)

    def events(self, launch, hold_s):
        self.hold(hold_s)
        start = self.streams[0]
        launch()
        self.sync()
        return (self.streams[0] - start + EVENTS_US) / 1e6

    def activity_register_callbacks(self, requested, completed):
        self.deliver = completed

    def activity_flush_all(self, flag):
        self.deliver(self.records[::-1])
        self.records = []

    def variant(self, name, launch, check=lambda: None, **more):
        def reset():
            self.run("new inputs", 40)
            self.flushed = False

        def graph(count):
            reset()
            return lambda: [launch() for _ in range(count)]

        return Variant(name, launch, check, reset, **{"graph": graph, **more})

    def measure(self, *variants):
        trial = Trial(Case("case", Unit("us", 1e-6), 1, lambda: variants, queue=lambda: self), Bench(self))
        trial.gate()
        return list(trial.measure(Pace(0.3, 11)))


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=card))
    monkeypatch.setattr(calls, "perf_counter", lambda: card.host / 1e6)
    cupti.trace.cache_clear()
    yield card
    cupti.trace.cache_clear()


def kinds(row):
    return [each.kind for each in row.findings]


def test_the_figure_is_the_cold_span_of_every_stream_without_the_hosts_gaps(card):
    def two():
        card.run("_Z5saxpyPf", 3 if card.flushed else 2)
        card.run("second", 1)

    def waits():
        card.run("first", 3)
        card.sync()
        card.run("second", 1)

    own, same, aside, waiting, idle, eager = card.measure(
        card.variant("own", lambda: card.run("fused", 2)),
        card.variant("same", two),
        card.variant("aside", lambda: card.run("hidden", 500, stream=1)),
        card.variant("waits", waits),
        card.variant("idle", lambda: None),
        card.variant("eager", two, role="competitor"),
    )
    assert [row.value for row in (own, aside, waiting, eager)] == pytest.approx([2, 500, 14, 4])
    assert [eager.detail[key] for key in ("warm_us", "call_us")] == pytest.approx([3, 21])
    assert (eager.detail["timer"], eager.detail["kernels"]) == ("cupti", ["saxpy(float*)", "second"])
    assert (own.detail["speedup"], len(own.samples)) == (pytest.approx(2), 31)
    assert [kinds(row) for row in (own, same, waiting)] == [[], ["library"], ["synchronises"]]
    assert "ran nothing on the card" in idle.reason
    assert not card.enabled


@pytest.mark.parametrize("delay_us", [150, 400, 700])
def test_a_host_that_is_slower_between_cold_samples_adds_no_gap(card, delay_us):
    def launch():
        card.run("first", 3)
        card.host += delay_us if card.flushed else 0
        card.run("second", 1)

    (row,) = card.measure(card.variant("eager", launch))
    assert row.samples == pytest.approx([4] * len(row.samples))
    assert kinds(row) == []


def test_a_call_that_skips_its_work_is_the_one_that_gets_checked(card):
    made = []

    def launch():
        made.append(len(made) == 30)
        card.run("kernel", 1 if made[-1] else 5)

    def check():
        if made[-1]:
            raise Mismatch("wrong")

    (row,) = card.measure(card.variant("a", launch, check))
    assert (row.status, row.reason) == ("failed", "wrong")


def test_a_speedup_carries_the_noise_of_its_baseline(card):
    lengths = itertools.cycle([10, 30, 20, 40, 25])
    own, _ = card.measure(
        card.variant("own", lambda: card.run("fused", 2)),
        card.variant("eager", lambda: card.run("plain", next(lengths)), role="competitor"),
    )
    assert [each.text[:24] for each in own.findings] == ["its baseline: two-humped"]


def test_without_cupti_a_case_shares_the_next_timer_that_sees_all_of_its_work(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupti", None)
    (row,) = card.measure(card.variant("a", lambda: card.run("kernel", 20)))
    assert (row.detail["timer"], row.value) == ("graph", pytest.approx(20, abs=0.25))
    plain, aside = card.measure(
        card.variant("a", lambda: card.run("kernel", 20)),
        card.variant("aside", lambda: card.run("hidden", 500, stream=1), graph=None, ordered=lambda hold_s: False),
    )
    assert (plain.detail["timer"], plain.value) == ("events", pytest.approx(20 + EVENTS_US))
    assert (aside.value, kinds(aside)) == (pytest.approx(510), ["timer"])


def test_a_cold_call_may_leave_its_writes_in_the_l2_and_jitter_by_a_few_ticks():
    def judged(us, rate, samples=()):
        row = Measurement(stage="", pack="", case="", status="ok", value=us, unit="us", samples=list(samples))
        row.detail = {"cold_us": us, "bytes_per_s": rate}
        return [each.kind for each in findings.judge(row, [], {"peak_bytes_per_s": 3e12, "l2_bytes": 50e6}, None)]

    assert (judged(16, 3.5e12), judged(1000, 3.5e12)) == ([], ["above-peak"])
    assert (judged(1.4, 0, [1.376, 1.44] * 8), judged(14, 0, [13.76, 14.4] * 8)) == ([], ["two-humped"])
