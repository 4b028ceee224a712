"""How many rounds a comparison takes. The pod is invented: it answers at once, and each run costs it a minute."""

import random
from types import SimpleNamespace

import pytest

from gpubench.bench.run import fleet
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.collect import Collected
from gpubench.bench.run.feed import Feed
from gpubench.bench.run.schedule import Schedule
from gpubench.harness.spec.request import Request
from gpubench.infra.config.settings import Settings
from tests.bench.records import row, run


@pytest.mark.parametrize(
    ("speed", "noise", "rounds", "minutes", "expected"),
    [
        (1.0, 0.0005, None, 60, (3, "ok")),
        (0.5, 0.0005, None, 60, (3, "slower")),
        (0.97, 0.05, None, 60, (20, "undecided")),
        (0.97, 0.05, None, 12, (5, "undecided")),
        (0.5, 0.0005, 6, 60, (6, "slower")),
    ],
)
def test_rounds_go_on_until_decided_and_within_the_deadline(monkeypatch, speed, noise, rounds, minutes, expected):
    rng, card, asked = random.Random(1), CardRun("h100", Settings()), []

    def collector(rental, version, *_, minutes, **__):
        asked.append(minutes)
        record = run(row(100 * version.speed * rng.gauss(1, noise)), bundle={"baseline": version is old})
        result = Collected(None, 0, record, "")
        return SimpleNamespace(collect=lambda: result, started=True, order=SimpleNamespace(resume="stamp"))

    monkeypatch.setattr(fleet, "Collector", collector)
    plan = SimpleNamespace(minutes=lambda profile, rounds: 30 + rounds)  # a long build
    old, new = (SimpleNamespace(speed=each, plan=plan, request=Request()) for each in (1.0, speed))
    schedule = Schedule(new, old, rounds, 0.03)
    rental = SimpleNamespace(seconds_left=lambda: 60 * (minutes - len(card.results)))
    fleet.Fleet(None, [card], schedule, False, Feed())._run_rounds(card, rental)
    verdict = schedule.verdict(card.results)
    assert (verdict.rounds, verdict.outcome) == expected
    assert asked == [31, 31] + [1] * (len(card.results) - 2)
