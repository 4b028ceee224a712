import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from gpubench.infra.clouds.base import Offer
from gpubench.infra.config import names
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import quotes


def offer(rate, once=0.0):
    return Offer(cloud="vast", tier="community", id="1", usd_per_hour=rate, usd_once=once)


def test_the_deadline_is_the_earlier_of_the_minutes_and_the_budget():
    assert quotes.quote(offer(0.69), Settings()).seconds == 3600
    assert quotes.quote(offer(3.0, once=0.1), Settings()).seconds == pytest.approx(0.9 / 3 * 3600 - 60)
    assert quotes.quote(offer(0.0), Settings(max_minutes=0.5)).seconds == 30


def test_the_expected_and_worst_costs():
    quoted = quotes.quote(offer(3.6, once=0.01), Settings(budget_usd=10, run_minutes=5))
    assert quoted.expected_usd == pytest.approx(0.01 + (180 + 300 + 10) / 1000)
    assert quoted.worst_usd == pytest.approx(0.01 + (3600 + 60) / 1000)


@examples(derandomize=True, database=None, deadline=None)
@given(st.floats(0.01, 100), st.floats(0, 1), st.floats(0.01, 100), st.floats(0.1, 5000))
def test_no_quote_or_limit_passes_the_budget(rate, once, budget, minutes):
    chosen = Settings(budget_usd=budget, max_minutes=minutes)
    quoted = quotes.quote(offer(rate, once), chosen)
    assert quotes.quote(quoted.offer, chosen, quoted.needed_usd * 1.000001).affordable
    assert not quotes.quote(quoted.offer, chosen, quoted.needed_usd * 0.999).affordable
    if quoted.affordable:
        limit_s = quotes.limit_seconds(quoted, budget, can_rename=False)
        assert quoted.expected_usd <= quoted.worst_usd <= budget * 1.000001
        assert quoted.seconds <= limit_s
        assert quotes.cost(rate, once, limit_s + quotes.RESERVE_S) <= budget * 1.000001


@pytest.mark.parametrize("stack", ["rtx5090", "a-0a1b2c3d-1800000000", "h100.host2"])
def test_a_name_carries_its_tag_stack_and_limit(stack):
    tag = names.new_tag(stack)
    assert names.parse(names.pod_name(tag, 1800000000.9)) == (tag, stack, 1800000000)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "gpubench",
        "gpubench-rtx5090",
        "gpubench-a-0a1b2c3d",
        "x-gpubench-a-0a1b2c3d-1800000000",
        "gpubench-a-0a1b2c3d-1800000000\n",
    ],
)
def test_a_name_that_only_resembles_ours(name):
    assert names.parse(name) is None
