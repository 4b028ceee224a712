import random
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs

from gpubench.harness.measure import findings, telemetry
from gpubench.harness.measure.recompile import timed_row
from gpubench.harness.record import schema
from gpubench.harness.record.schema import Measurement, Reading
from gpubench.harness.run import ledger
from gpubench.infra.config.cards import load_cards
from tests.standins.fixtures import wait_for

DEVICE = {
    "name": "NVIDIA GeForce RTX 4090",
    "kind": "gpu",
    "memory_bytes": 24 << 30,
    "peak_bytes_per_s": 1008e9,
    "default_limit_watts": 450,
}
CARD = {"name": "RTX 4090", "device_pattern": "RTX 4090$", "memory_gb": 24, "sheet": {"f32_tflops": 82.6}}
QUIET = Reading(
    t=0, clock_mhz=2700, celsius=60, watts=300, limit_watts=450, busy_percent=100, throttle=[], neighbours=0
)


def judge(samples=(100,) * 11, unit="Mhash/s", detail=(), device=(), **later):
    """`later` changes the readings from the row's start on."""
    row = Measurement(stage="raw", pack="p", case="c", status="ok", value=samples[0], unit=unit, samples=list(samples))
    row.detail = {"started": 10, "ended": 20, **dict(detail)}
    readings = [structs.replace(QUIET, t=t, **(later if t >= 10 else {})) for t in range(21)]
    return {finding.kind: finding.text for finding in findings.judge(row, readings, DEVICE | dict(device), CARD)}


@pytest.mark.parametrize(
    ("change", "kind", "number"),
    [
        ({"clock_mhz": 500, "celsius": 88, "throttle": ["thermal"]}, "throttled", "500 MHz against 2700 at 88 C"),
        ({"clock_mhz": 2600, "throttle": ["hardware slowdown"]}, "throttled", "hardware slowdown"),
        ({"device": {"clock_mhz": 3500}}, "throttled", "2700 MHz against 3500"),
        ({"clock_mhz": 1200, "throttle": ["power"]}, "throttled", "(power): 1200 MHz"),
        ({"clock_mhz": 500, "busy_percent": 30}, "throttled", "500 MHz against 2700"),
        ({"clock_mhz": 500, "busy_percent": 0, "throttle": ["thermal"]}, "throttled", "(thermal)"),
        ({"memory_clock_mhz": 810, "device": {"memory_clock_mhz": 10501}}, "throttled", "memory ran at 810 MHz"),
        ({"samples": [100, 100, 50, 20, 10]}, "noisy", "closest 3 of the 5 samples span 80%"),
        ({"samples": [62, 114, 83]}, "noisy", "25%"),
        ({"samples": [165], "unit": "TFLOP/s", "detail": {"precision": "f32"}}, "above-peak", "f32 peak of 82.6"),
        ({"limit_watts": 300}, "power-capped", "300 W"),
        ({"neighbours": 2}, "neighbour", "2 other"),
        ({"device": {"busy_percent_before": 97}}, "neighbour", "97%"),
        ({"samples": range(100, 80, -1)}, "drift", "-15.5%"),
        ({"samples": [100, 80] * 6}, "two-humped", "6 samples near 80"),
        ({"samples": [3868], "unit": "GB/s"}, "above-peak", "3868 GB/s"),
        ({"samples": [3868e3], "unit": "MB/sec"}, "above-peak", "3868 GB/s"),
        ({"samples": [3868e3], "unit": "MBytes/sec"}, "above-peak", "3868 GB/s"),
        ({"samples": [3868], "unit": "GBps"}, "above-peak", "3868 GB/s"),
        ({"samples": [1000], "unit": "gib/s"}, "above-peak", "1074 GB/s"),
        ({"detail": {"bytes_per_s": 1150e9, "l2_ratio": 0.22}}, "above-peak", "0.22x the L2"),
        ({"detail": {"levelled": False, "seconds": 90}}, "unsettled", "90 s"),
        ({"device": {"name": "NVIDIA GeForce RTX 4090 D"}}, "wrong-card", "4090 D"),
        ({"device": {"memory_bytes": 16 << 30}}, "wrong-card", "16 GB"),
        ({"celsius": None, "neighbours": None}, "unknown", "temperature, other processes"),
    ],
)
def test_each_fault_gives_one_finding_with_its_number(change, kind, number):
    found = judge(**change)
    assert list(found) == [kind]
    assert number in found[kind]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"clock_mhz": 2000, "throttle": ["power"]},
        {"clock_mhz": 210, "busy_percent": 0},
        {"samples": [5000], "unit": "Gb/s"},
        {"samples": [5000], "unit": "gbps"},
        {"memory_clock_mhz": 10251, "device": {"memory_clock_mhz": 10501}},
        {"samples": [92], "unit": "TFLOP/s", "detail": {"precision": "f32"}},
    ],
)
def test_a_healthy_card_gets_none(change):
    assert judge(**change) == {}


@pytest.mark.parametrize(("watts", "kinds"), [(748, []), (400, ["throttled"])])
def test_with_no_throttle_reasons_the_watts_tell_the_power_limit(watts, kinds):
    reading = Reading(t=0, clock_mhz=1450, watts=watts, limit_watts=750)
    assert [each.kind for each in findings.throttled([reading], 2100)] == kinds


def test_compile_times_that_disagree_are_noisy():
    run = schema.Run(format=1, measurements=[])
    for samples in ([480, 1400, 2900], [229, 274, 268]):
        ledger.enter(run, timed_row("nvcc", samples, {}))
    assert [[each.kind for each in row.findings] for row in run.measurements] == [["noisy"], []]


def replay(name):
    """A real H100's rows and readings, through the ledger."""
    run = schema.load(Path(__file__).with_name("traces") / name)
    rows, run.measurements = run.measurements, []
    for row in rows:
        ledger.enter(run, row)
    return run.measurements


def test_a_recorded_quiet_card_at_its_power_limit_gets_no_finding():
    own, ceiling = replay("h100-raw.json")
    assert own.findings == ceiling.findings == []
    assert own.detail["watts"] == pytest.approx(699, abs=1)
    assert "watts" not in ceiling.detail


@pytest.mark.parametrize("suite", ["igneum", "device", "classic"])
def test_every_recorded_row_is_clean_as_it_ran_and_flagged_had_the_card_been_throttled(checkout, suite):
    runs = map(schema.load, sorted(checkout.glob("tests/records/local/*/run.json")))
    run = next(run for run in runs if run.suite == suite)
    rows = [row for row in run.measurements if "started" in row.detail and "device" not in row.detail]
    card = load_cards(checkout)["h100"].for_record()
    hot = [structs.replace(each, clock_mhz=500, throttle=["thermal"]) for each in run.telemetry]
    assert len(rows) > 10
    for row in rows:
        assert findings.judge(row, run.telemetry, run.device, card) == row.findings
        assert "throttled" in [each.kind for each in findings.judge(row, hot, run.device, card)]


def test_a_recorded_neighbour_is_flagged_though_it_left_early():
    assert [[each.text for each in row.findings] for row in replay("h100-neighbour.json")] == [
        ["a neighbour: 1 other process(es) on the card"],
        ["a neighbour: the card was 98% busy before the run began"],
    ]


def test_a_recorded_power_controller_is_named_as_the_cause_and_is_no_throttling():
    found = {(row.case, row.variant): [each.text for each in row.findings] for row in replay("h100-gemm.json")}
    assert [found[case, "cuBLAS"] for case in ("f64", "f16", "bf16")] == [[], [], []]
    (humps,) = found["bf16", "PyTorch"]
    assert humps.endswith("the power limit moved the clock between 1515 and 1890 MHz")
    assert "throttled (thermal): 1950 MHz against 1980 at 72 C" in found["f32", "cuBLAS"]


def test_an_old_nvml_package_is_read_under_its_own_names_and_the_rest_is_unknown(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}",
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0x21 * handle,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert telemetry.sensor("nvidia", "GPU-1", None).read(1) == Reading(t=1, throttle=["thermal"])


def test_small_noise_and_a_stray_sample_give_no_finding():
    rng = random.Random(7)
    for _ in range(500):
        samples = [rng.gauss(100, 0.3) for _ in range(rng.randint(1, 60))]
        samples[rng.randrange(len(samples))] *= 0.7
        assert findings.spread(samples) == []


@pytest.mark.parametrize(
    ("listed", "expected", "strangers"),
    [
        ([5], 1, 0),
        ([5, 6], 1, 0),
        ([5, 9], 1, 1),
        ([900], 1, 0),
        ([900, 901], 1, 1),
        ([900], None, None),
        ([], 1, None),
    ],
)
def test_neighbours_are_counted_inside_and_outside_a_container(listed, expected, strangers):
    assert telemetry.neighbours(listed, {5, 6}, expected) == strangers


def test_a_neighbour_is_counted_except_while_our_own_child_may_be_on_the_card(monkeypatch):
    monkeypatch.setattr(telemetry, "INTERVAL_S", 0)
    ours, ready, readings = iter([{5}, {5, 6}, {5}]), threading.Event(), []
    sensor = telemetry.Sensor()
    sensor.processes = lambda: ready.wait() and [900, 901]
    sampler = telemetry.Sampler(sensor, readings, lambda: 0, lambda: next(ours, {5}))
    sampler.with_children = True
    ready.set()
    wait_for(lambda: len(readings) >= 4)
    sampler.stop()
    assert [each.neighbours for each in readings[:4]] == [1, None, None, 1]


def test_an_amd_card_is_read_from_sysfs_by_its_bus(tmp_path):
    for index, bus in enumerate(["03", "c1"]):
        hwmon = tmp_path / f"0000:{bus}:00.0/hwmon/hwmon{index}"
        hwmon.mkdir(parents=True)
        for name, value in {"temp1_input": 61000 + index * 1000, "power1_input": 290e6, "freq1_input": "busy"}.items():
            (hwmon / name).write_text(f"{value}\n")
        (tmp_path / f"card{index}").mkdir()
        (tmp_path / f"card{index}/device").symlink_to(hwmon.parents[1])
    assert telemetry.Sysfs(0xC1, tmp_path).read(1) == Reading(t=1, celsius=62, watts=290)
