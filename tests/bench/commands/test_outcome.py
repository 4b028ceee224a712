"""What `fab run` concludes from its cards."""

import time
from types import SimpleNamespace

from gpubench.bench.commands import outcome, run
from gpubench.bench.run.card import CardRun
from gpubench.infra.config import names
from gpubench.infra.config.settings import Settings


def card(stack, *uuids):
    results = [SimpleNamespace(run=SimpleNamespace(device={"uuid": uuid})) for uuid in uuids]
    return CardRun(stack, Settings(card="h100", cloud=("runpod",)), phase="done", results=results)


def test_the_same_gpu_twice_is_noticed():
    cards = [card("h100", "A", "A"), card("h100.host2", "B"), card("h100.host3", "A"), card("x", None), card("y", None)]
    [warning] = outcome.repeated_gpus(cards)
    assert "h100 and h100.host3 got the same GPU (A)" in warning


def test_nothing_is_billing_only_if_the_account_shows_nothing(runpod, vast, tmp_path):
    def ending():
        return [line for line, _ in run.last_lines(SimpleNamespace(project=tmp_path, cards=[card("h100")]))][1:]

    assert ending() == ["Nothing is billing."]
    vast.plant(names.pod_name(names.new_tag("a100"), time.time() - 600))  # as a killed CI job leaves one
    assert "not this run's to end: a100" in ending()[0]
    vast.fail("list", "forbidden", None)
    assert ending() == ["Nothing from this run is billing."]
