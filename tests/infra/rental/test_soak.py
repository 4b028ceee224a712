import pytest

from gpubench.infra.config import names
from gpubench.infra.pricing import quotes
from gpubench.infra.rental import ending, results, state
from tests.infra.rental import soak


def violations(seeds, **options):
    return (f"seed {seed}: {each}" for seed in seeds for each in soak.Schedule(seed, **options).run().violations)


def test_a_few_schedules():
    assert not list(violations(range(40)))


def test_a_seed_gives_one_history():
    first, second = ([(line.created, line.ended) for line in soak.Schedule(5).run().clouds.ledger] for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "symptom"),
    [
        (state, "_tick", lambda pod, _: pod, "past its deadline"),
        (state, "_has_settled", lambda *_: True, "was lost"),
        (state, "STOP_S", 0, "was lost"),
        (results, "pending", lambda _: [], "was not named"),
        (state, "_priced", lambda pod, _: pod, "of a budget"),
        (quotes, "RESERVE_S", -30, "of a budget"),
        (ending, "end", lambda *_, **__: None, "reported success"),
        (soak.reap.Found, "expired", True, "foreign pod"),
    ],
)
def test_the_soak_notices_a_broken_lifecycle(monkeypatch, owner, name, sabotage, symptom):
    monkeypatch.setattr(owner, name, sabotage)
    assert any(symptom in each for each in violations(range(100), layer="reap" if name == "expired" else "guard"))


def test_the_foreign_names_are_foreign():
    assert not any(map(names.parse, soak.FOREIGN_NAMES))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_thousand_schedules():
    assert not list(violations(range(1000)))
