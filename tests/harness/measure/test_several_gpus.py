import sys
from types import SimpleNamespace

import pytest

from gpubench.harness.measure import telemetry
from gpubench.harness.record.schema import Measurement, Reading, Run
from gpubench.harness.run import ledger
from tests.standins.fixtures import wait_for


@pytest.fixture
def sensor(monkeypatch):
    """Of the first of three cards. The last is hot."""
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580",
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda card: f"GPU-{card}{card}",
        nvmlDeviceGetCurrentClocksEventReasons=lambda card: 0x20 * (card == 2),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    return telemetry.sensor("nvidia", "GPU-00", None)


@pytest.mark.parametrize(("visible", "indices"), [(None, [1, 2]), ("0,2", [2]), ("GPU-00, GPU-1", [1]), ("0,", [])])
def test_the_other_cards_are_those_that_a_command_sees(sensor, monkeypatch, visible, indices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if not visible:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [facts["index"] for facts, _ in telemetry.other_cards(sensor)] == indices


def test_each_card_is_sampled(sensor):
    readings = []
    sampler = telemetry.Sampler(sensor, readings, lambda: 0, set, [each for _, each in telemetry.other_cards(sensor)])
    wait_for(lambda: len(readings) >= 3)
    sampler.stop()
    assert [(each.gpu, each.throttle) for each in readings[:3]] == [(0, []), (1, []), (2, ["thermal"])]


@pytest.mark.parametrize(
    ("detail", "texts", "watts"),
    [
        ({"sustained": True}, ["GPU 5: throttled (thermal): 600 MHz against 1980 at 90 C"], 700),
        ({"launches": 9, "seconds": 9}, [], 400),
    ],
    ids=["a command", "a kernel"],
)
def test_a_command_gets_the_findings_and_the_power_of_all_cards(detail, texts, watts):
    usual = {"celsius": 50, "limit_watts": 700, "throttle": [], "neighbours": 0, "clock_mhz": 1980, "busy_percent": 99}
    hot, idle = {"clock_mhz": 600, "celsius": 90, "throttle": ["thermal"]}, {"clock_mhz": 345, "busy_percent": 0}
    states = [{"watts": 400}, {**idle, "watts": 70}, {**hot, "watts": 300}]
    facts = {"kind": "gpu", "clock_mhz": 1980, "default_limit_watts": 700}
    run = Run(format=1, measurements=[], device={**facts, "others": [{**facts, "index": index} for index in (4, 5)]})
    run.telemetry = [Reading(t=t, gpu=gpu, **usual | state) for t in range(10) for gpu, state in enumerate(states)]
    row = Measurement(stage="s", pack="p", case="c", status="ok", value=1, detail={"started": 0, "ended": 9, **detail})
    ledger.enter(run, row)
    assert ([each.text for each in row.findings], row.detail["watts"]) == (texts, watts)
