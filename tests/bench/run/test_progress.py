"""What `fab run` concludes from its seats."""

import time
from types import SimpleNamespace

from gpubench.bench.run import progress
from gpubench.bench.run.budget import Seat
from gpubench.infra.config import names
from gpubench.infra.config.settings import Settings


def seat(stack, *uuids):
    results = [SimpleNamespace(run=SimpleNamespace(device={"uuid": uuid})) for uuid in uuids]
    return Seat(stack, Settings(card="h100", cloud=("runpod",)), {}, phase="done", results=results)


def test_the_same_gpu_twice_is_noticed():
    seats = [seat("h100", "A", "A"), seat("h100.host2", "B"), seat("h100.host3", "A"), seat("x", None), seat("y", None)]
    [warning] = progress.repeated_gpus(seats)
    assert "h100 and h100.host3 got the same GPU (A)" in warning


def test_nothing_is_billing_only_if_the_account_shows_nothing(runpod, vast):
    def ending():
        return [line for line, _ in progress.last_lines([seat("h100")])][1:]

    assert ending() == ["Nothing is billing."]
    vast.plant(names.pod_name(names.new_tag("a100"), time.time() - 600))  # as a killed CI job leaves one
    assert "not this run's to end: a100" in ending()[0]
    vast.fail("list", "forbidden", None)
    assert ending() == ["Nothing from this run is billing."]
