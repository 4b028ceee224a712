"""The timing loop against a device whose clock we set, so that the right figure is known."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest

from gpubench.harness.backends.device import Timing
from gpubench.harness.measure import background
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Case, Mismatch, Unit, Variant, expect
from gpubench.harness.record import schema
from gpubench.harness.spec.manifest import Effort
from tests.harness.measure import replay

STANDARD, FULL = Pace.of(Effort(seconds=1.1), "standard"), Pace.of(Effort(), "full")


class Simulated:
    def __init__(self, timer_share=1.0):
        self.now, self.order, self.timer_share = 0.0, [], timer_share
        self.info, self.used = SimpleNamespace(l2_bytes=100, arch=""), set()
        self.activate = self.sync = lambda: None

    def time(self, launch, count=1):
        started = self.now
        for _ in range(count):
            launch()
        return Timing((self.now - started) * self.timer_share, self.now - started)

    def variant(self, name, seconds, **more):
        def launch():
            self.order.append(name)
            self.now += seconds(self.now) if callable(seconds) else seconds

        def reset():
            self.now += 5

        return Variant(name, launch, lambda: "answer", reset, **more)

    def measure(self, variants, pace=Pace(1.1, 11), celsius=lambda: 50, **more):  # noqa: B008
        trial = Trial(
            Case("case", Unit("k/s", 1e3), 1000, lambda: variants, **more), Bench(self, lambda: self.now, celsius)
        )
        trial.gate()
        return list(trial.measure(pace))


def test_the_figure_is_work_over_launch_time_with_resets_left_out():
    device = Simulated()
    variants = [device.variant("a", 0.1), device.variant("top", 0.08, role="ceiling")]
    own, ceiling = device.measure(variants, moved_bytes=50, working_set_bytes=250)
    assert (own.value, ceiling.value, own.answer) == (pytest.approx(10), pytest.approx(12.5), "answer")
    assert own.detail["ceiling_share"] == pytest.approx(0.8)
    assert (own.detail["bytes_per_s"], own.detail["l2_ratio"]) == (pytest.approx(500), 2.5)
    assert device.order[-22:] == ["a", "top"] * 11


def test_a_slow_start_is_warmed_up_by_time():
    device = Simulated()
    (row,) = device.measure([device.variant("a", lambda now: 0.0013 if now < 5.3 else 0.001)])
    assert min(row.samples) == pytest.approx(1000)


@pytest.mark.parametrize("share", [0.0, 0.5, 2.0])
def test_a_timer_that_disagrees_with_the_wall_clock_is_not_believed(share):
    device = Simulated(timer_share=share)
    (row,) = device.measure([device.variant("a", 0.1)])
    assert row.value == pytest.approx(10)
    assert [finding.kind for finding in row.findings] == ["timer"]


def test_a_trial_keeps_only_the_fastest():
    device = Simulated()
    (row,) = device.measure(
        [device.variant("a", 0.1), device.variant("b", 0.05), device.variant("c", 0.2)], choose=True
    )
    assert (row.variant, row.value, len(row.samples)) == ("b", pytest.approx(20), 11)


@pytest.mark.parametrize(("slope", "seconds", "level"), [(0, 20, True), (1, 60, False)])
def test_a_sustained_run_stops_when_level_or_at_its_bound(slope, seconds, level):
    device = Simulated()
    (row,) = device.measure([device.variant("a", 0.1)], Pace(0.3, 11, sustain=(20, 60)), lambda: slope * device.now)
    assert row.detail["seconds"] == pytest.approx(seconds, abs=1.1)
    assert row.detail["levelled"] is level
    assert len(row.detail["warm_up"]["samples"]) + len(row.samples) == round(row.detail["seconds"] / 0.5)


def test_a_sustained_run_of_fixed_length_sets_its_warm_up_apart_too():
    device = Simulated()
    (row,) = device.measure([device.variant("a", 0.1)], Pace(0.3, 11, sustain=(30, 30)))
    assert len(row.detail["warm_up"]["samples"]) == pytest.approx(len(row.samples) / 2, abs=1)
    assert "levelled" not in row.detail


@pytest.mark.parametrize(
    ("names", "better", "value"),
    [
        (["ms", "s", "\u00b5s", "US", "usec", "Seconds", "ns/op", "ms per step", "cycles/byte", "min"], "lower", 2),
        (["GB/s", "it/s", "MS/s", "cycles/sec", "TFLOPS", "x", ""], "higher", 0.5),
    ],
)
def test_a_unit_tells_which_way_is_better(names, better, value):
    assert {(Unit(name).better, Unit(name).value(work=1, seconds=2)) for name in names} == {(better, value)}


def test_a_job_runs_once():
    device = Simulated()
    (row,) = device.measure([device.variant("a", 100)], once=True)
    assert (device.order, row.value) == (["a"], pytest.approx(0.01))


@pytest.mark.parametrize(("got", "wanted"), [([np.nan], [np.nan]), ([], []), ([1, 1], [1]), ([1.0], [1.01])])
def test_expect_cannot_pass_by_accident(got, wanted):
    with pytest.raises(Mismatch):
        expect("x", got, wanted, rtol=1e-3)


@pytest.mark.parametrize(
    ("wobble", "pace", "settles", "count"),
    [(0.004, STANDARD, True, 6), (0.02, STANDARD, True, 11), (0, STANDARD, False, 11), (0, FULL, True, 21)],
)
def test_sampling_stops_once_every_variant_has_settled_and_the_last_sample_is_checked(wobble, pace, settles, count):
    device, turns = Simulated(), itertools.cycle([1, 1 + wobble])
    variants = [device.variant("a", 0.1), device.variant("b", lambda now: 0.1 * next(turns))]
    variants[0].check = lambda: str(device.order.count("a"))
    rows = device.measure(variants, pace, settles=settles)
    assert [len(row.samples) for row in rows] == [count, count]
    assert rows[0].answer == str(device.order.count("a"))


def test_a_trial_drops_a_slow_rival_after_one_round_but_not_for_one_slow_sample():
    device, hiccup = Simulated(), iter([0.1, 0.1, 0.2])
    variants = [device.variant("best", lambda now: next(hiccup, 0.1)), device.variant("near", 0.102)]
    (row,) = device.measure([*variants, device.variant("slow", 0.11)], STANDARD, choose=True)
    assert (row.variant, len(row.detail["trial"])) == ("best", 3)
    # The gate, the warm-up and the trial.
    assert (device.order.count("slow"), device.order.count("near")) == (1 + 1 + 1, 1 + 1 + 3)


def test_a_rival_that_loses_is_still_checked_after_launches_back_to_back():
    device = Simulated()
    racy = device.variant("racy", 0.002)
    racy.check = lambda: expect("launches", device.order.count("racy"), 1)
    rows = device.measure([device.variant("a", 0.001), racy], STANDARD, choose=True)
    assert [(row.variant, row.detail.get("mismatch")) for row in rows] == [("a", None), ("racy", True)]


def test_nothing_starts_in_the_background_while_a_case_is_timed():
    device = Simulated()
    variant = device.variant("a", 0.1)
    variant.keep = lambda: (background.start(lambda: device.order.append("compiled")), time.sleep(0.002))
    device.measure([variant])
    background.finish(lambda: None)
    assert device.order[-12:] == ["a"] + ["compiled"] * 11


@pytest.mark.parametrize(("record", "share"), [("20270102T193953Z", 0.72), ("20270102T194319Z", 0.68)])
def test_an_h100s_recorded_samples_give_the_same_figures_sooner(record, share):
    run = schema.load(replay.RECORDS / "local" / record / "run.json")
    stages = replay.replay(run).values()
    moves = [abs(move) for _, moved in stages for move in moved.values()]
    assert len(moves) > 20 and max(moves) < 0.01
    assert run.seconds + sum(seconds["loop"] for seconds, _ in stages) < share * run.seconds


@pytest.mark.parametrize("pace", [STANDARD, Pace(0.3, 11, sustain=(2, 2))])
def test_the_runner_up_is_timed_if_an_experimental_winner_fails_its_last_check(pace):
    device, checks = Simulated(), itertools.count()
    new = device.variant("new", 0.2, experimental=True)
    new.check = lambda: expect("checks", next(checks), 0)
    variants = [
        device.variant("slow", 0.4),
        new,
        device.variant("proven", 0.3),
        device.variant("top", 0.1, role="ceiling"),
    ]
    rows = {row.variant: row for row in device.measure(variants, pace, choose=True)}
    assert {name: row.value for name, row in rows.items()} == pytest.approx({"new": None, "proven": 1 / 0.3, "top": 10})
    assert rows["proven"].detail["ceiling_share"] == pytest.approx(1 / 3)
