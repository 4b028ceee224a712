"""Each fixture points this process and its children at a fresh stand-in, with that stand-in's key."""

import contextlib
import time
from pathlib import Path

import pytest

from tests.standins import Intake, RunPodStandIn, VastStandIn, container

OPENAPI = Path(__file__).resolve().parents[3] / "shared" / "data" / "runpod-rest-v2.openapi.json"


@contextlib.contextmanager
def serving(server, monkeypatch):
    with server:
        for name, value in server.env().items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.violations, server.violations


def _need_real_pods():
    if why := container.missing():
        pytest.skip(why)


@pytest.fixture
def runpod(monkeypatch):
    _need_real_pods()
    with serving(RunPodStandIn(OPENAPI if OPENAPI.exists() else None), monkeypatch) as server:
        yield server


@pytest.fixture
def vast(monkeypatch):
    _need_real_pods()
    with serving(VastStandIn(), monkeypatch) as server:
        yield server


@pytest.fixture(params=["runpod", "vast"])
def standin(request):
    """Each cloud in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def intake(monkeypatch):
    with serving(Intake(), monkeypatch) as server:
        yield server


def wait_for(condition, timeout_s=90):
    """The condition's first true value. The limit is only there to end a test that has failed."""
    give_up = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.05)
    return value
