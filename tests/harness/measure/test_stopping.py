import json
import math
import random
import statistics
from pathlib import Path

import pytest

from gpubench.harness.measure.stopping import Pace, levelled
from gpubench.harness.spec.manifest import Effort


def first_stop(rate, celsius, seconds=600, arch=""):
    noise = random.Random(1)
    times = [step / 2 for step in range(1, 2 * seconds)]
    rates = [rate(t) * noise.gauss(1, 0.0005) for t in times]
    heat = [celsius(t) and round(celsius(t)) for t in times]
    return next((t for n, t in enumerate(times, 1) if t >= 20 and levelled(times[:n], rates[:n], heat[:n], arch)), None)


def test_a_steady_card_stops_at_the_least_time_with_or_without_a_thermometer():
    assert first_stop(lambda t: 300, lambda t: 48) == 20
    assert first_stop(lambda t: 300, lambda t: None) == 20


def test_a_steady_rate_is_not_enough_while_the_card_still_heats():
    assert first_stop(lambda t: 300, lambda t: 85 - 50 * math.exp(-t / 40)) > 120


@pytest.mark.parametrize(("arch", "soonest", "latest"), [("sm_90", 19, 27), ("", 30, 55)])
def test_a_recorded_cold_h100_levels_in_time_and_at_its_long_rate(arch, soonest, latest):
    times, rates, heat, long_rate = json.loads((Path(__file__).parent / "traces/h100-cold.json").read_text()).values()
    stop = next(n for n in range(40, len(times)) if levelled(times[:n], rates[:n], heat[:n], arch))
    assert soonest < times[stop] - times[0] < latest
    assert statistics.median(rates[stop // 3 : stop]) == pytest.approx(long_rate, rel=0.003)


def test_a_falling_rate_never_levels():
    assert first_stop(lambda t: 300 - t / 2, lambda t: 60, seconds=100) is None


@pytest.mark.parametrize("times", [[1.0], [1.0, 1.0, 1.0], [1.0, 2.0, 3.0, 4.0]])
def test_too_few_samples_have_not_levelled(times):
    assert not levelled(times, [5.0] * len(times), [40.0] * len(times))


def test_sampling_is_bounded_by_cost_unless_a_count_is_asked_for():
    assert Pace.of(Effort(), "standard").rounds(launch_s=5) == 6
    assert Pace.of(Effort(), "quick").rounds(launch_s=5) == 3
    assert Pace.of(Effort(), "standard").rounds(launch_s=1e-5) == 11
    assert Pace.of(Effort(samples=20), "full").rounds(launch_s=5) == 20
    assert Pace.of(Effort(), "full", sustain=True).sustain == (600, 600)


def heating(start, rise, lag_s):
    return lambda t: start + rise * (1 - math.exp(-t / lag_s))


@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_120", "gfx1100", ""])
@pytest.mark.parametrize("lag_s", [40, 80, 160])
def test_a_desktop_card_that_heats_for_minutes_is_not_level_in_the_first(arch, lag_s):
    assert first_stop(lambda t: 300, heating(40, 38, lag_s), 60, arch) is None


def test_a_servers_card_is_level_while_it_heats_only_if_it_will_stay_under_its_limit():
    chance, early = random.Random(2), 0
    for _ in range(60):
        start, rise = chance.uniform(45, 70), chance.uniform(5, 45)
        heat = heating(start, rise, chance.uniform(20, 80))
        if first_stop(lambda t: 300, heat, 30, "sm_90") and not first_stop(lambda t: 300, heat, 30):
            early += 1
            assert start + rise < 85
    assert early > 5


@pytest.mark.parametrize("loss", [0.0003, 0.0006, 0.0009])
def test_a_server_card_that_loses_rate_with_each_degree_is_not_level_far_above_its_steady_rate(loss):
    """As at its power limit, where a hotter chip leaks more."""
    heat = heating(35, 25, 40)

    def rate(t):
        return 400 * (1 - loss * heat(t))

    stop = first_stop(rate, heat, 200, "sm_90")
    assert rate(2 * stop / 3) == pytest.approx(rate(600), rel=0.01)
