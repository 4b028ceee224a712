"""What bounds a figure: on an H100's recorded telemetry, on planted readings, and where a user reads it."""

import io
import re
from pathlib import Path

import pytest
from msgspec import structs
from rich.console import Console

from gpubench.bench.results import table, terminal
from gpubench.bench.results.folder import Result
from gpubench.bench.results.report import page
from gpubench.harness.record import row as results_row
from gpubench.harness.record import schema
from gpubench.harness.record.schema import Measurement, Reading, Run
from gpubench.harness.run import folder, ledger
from gpubench.harness.spec.request import Request

RECORDS = Path(__file__).parents[3] / "tests" / "records" / "local"
DEVICE = {"name": "H200", "kind": "gpu", "clock_mhz": 1980, "peak_bytes_per_s": 4.8e12, "default_limit_watts": 700}
FREE = Reading(t=0, clock_mhz=1980, celsius=60, watts=500, limit_watts=700, busy_percent=100, throttle=[], neighbours=0)
HELD = {"clock_mhz": 1700, "watts": 699, "throttle": ["power"]}
STREAMS = {"bytes_per_s": 3e12, "l2_ratio": 17.0}


def replayed(name):
    """A record's rows, entered again beside its telemetry."""
    record = schema.load(RECORDS / name / "run.json")
    run = structs.replace(record, measurements=[])
    for row in record.measurements:
        row.findings = []
        row.detail["burst"] = row.detail.get("note", "").startswith("burst")
        ledger.enter(run, row)
    return run


def details(run):
    return {(row.stage, row.pack, row.case, row.variant, row.backend): row.detail for row in run.measurements}


def test_an_h100s_row_is_bound_by_memory_though_it_sits_at_the_power_limit():
    rows = details(replayed("20270102T193953Z"))
    raw, burst = (rows[stage, "igneum-v1", "1024 MiB", "128x2", "cuda"] for stage in ("raw", "sweep"))
    assert (raw["bound"], raw["clock_mhz"], burst["bound"]) == ("memory", 1725, "memory")
    assert burst["note"].endswith(
        "1.02x the sustained rate, in which the power limit held the clock at 1725 MHz against 1965"
    )
    assert rows["pack2", "hourly", "1024 MiB", "128x1", "cuda"]["bound"] == "memory"
    # Every burst past the L2 names the power limit in its readings, for one step of the clock.
    assert {detail.get("bound") for detail in rows.values()} == {"memory", None}


def test_an_h100s_device_suite_has_all_three_bounds():
    bounds = {key[2:4]: detail.get("bound") for key, detail in details(replayed("20270102T194319Z")).items()}
    assert bounds["copy", "1024 threads x 1"] == bounds["normal f32", "tile"] == bounds["f32", "2 per byte"] == "memory"
    assert bounds["normal f64", "tile"] == bounds["exponential f64", "tile"] == "arithmetic"
    assert bounds["bf16", "portable"] == "power"
    assert bounds["f64", "cuRAND"] is None  # at half of the ceiling, for a reason that nothing here shows
    assert bounds["empty kernel", "queue"] is bounds["f32", "portable"] is None


def planted(run, stage, value, detail, unit="Mhash/s", **readings):
    start = 20.0 * len(run.measurements)
    run.telemetry += [structs.replace(FREE, t=start + t, **readings) for t in range(11)]
    row = Measurement(stage=stage, pack="igneum-v1", case="1024 MiB", status="ok", value=value, unit=unit)
    row.detail = {"started": start, "ended": start + 10, "seconds": 10, "launches": 9, **detail}
    ledger.enter(run, row)
    return row


@pytest.mark.parametrize(
    ("detail", "readings", "bound"),
    [
        (STREAMS | {"ceiling_share": 0.685}, HELD, "power"),
        (STREAMS | {"ceiling_share": 0.685}, HELD | {"throttle": None}, "power"),
        (STREAMS | {"ceiling_share": 0.685}, {}, "arithmetic"),
        (STREAMS | {"ceiling_share": 0.685}, HELD | {"clock_mhz": 1965}, "arithmetic"),
        (STREAMS | {"ceiling_share": 0.93}, HELD, "memory"),
        (STREAMS | {"ceiling_share": 0.93}, {"clock_mhz": None}, "memory"),
        (STREAMS | {"bytes_per_s": 4.3e12}, {}, "memory"),
        ({}, HELD, "power"),
        ({"precision": "f32"}, {"unit": "TFLOP/s"}, "arithmetic"),
        # No evidence, or evidence that something else spoils.
        ({"precision": "f16"}, {"unit": "TFLOP/s"}, None),
        (STREAMS, {}, None),
        (STREAMS | {"ceiling_share": 0.685}, {"clock_mhz": None}, None),
        (STREAMS | {"ceiling_share": 0.685}, {"neighbours": 1}, None),
        (STREAMS | {"ceiling_share": 0.685}, {"clock_mhz": 900, "throttle": ["thermal"]}, None),
        (STREAMS | {"ceiling_share": 0.99, "l2_ratio": 0.01}, {}, None),
        (STREAMS | {"bytes_per_s": 9e12}, {}, None),
        ({}, HELD | {"busy_percent": 0}, None),
        ({"on_host": True}, HELD, None),
    ],
)
def test_a_bound_is_named_only_on_evidence(detail, readings, bound):
    card = {"name": "H200", "sheet": {"f32_tflops": 67, "f16_tflops": 990}}
    run = Run(format=1, measurements=[], device=DEVICE | {"memory_bytes": 1}, rental={"card": card})
    assert planted(run, "raw", 60, detail, **readings).detail.get("bound") == bound


def test_a_burst_above_the_sustained_rate_is_explained_wherever_they_stand_together(tmp_path):
    run = Run(format=1, suite="igneum", started="2027-01-04T10:00:00Z", measurements=[], device=DEVICE)
    raw = planted(run, "raw", 366, STREAMS | {"ceiling_share": 0.685, "warm_up": {}}, **HELD)
    burst = planted(run, "sweep", 412, STREAMS | {"burst": True}, clock_mhz=1965, busy_percent=50, throttle=["power"])
    run.row = results_row.cells(run, Request(suite="igneum").plan().suite.columns)
    why = "1.13x the sustained rate, in which the power limit held the clock at 1700 MHz against 1965"
    bound = "bound by the power limit, at 1700 MHz"

    assert all(f"| {cell} |" in folder.result_line(run) for cell in ("bound by: power", "burst over sustained: 1.126"))
    assert bound in folder.describe(raw)
    assert why in folder.describe(burst) and "bound by arithmetic" in folder.describe(burst)
    (tmp_path / "h200").mkdir()
    folder.Folder(tmp_path / "h200", []).save(structs.replace(run, measurements=[]))
    assert f"1024 MiB: burst rate, between rests: {why}" in (tmp_path / "h200" / "row.md").read_text()
    assert why in table.to_markdown([table.line_of("h200", run)], [])

    for count, wanted in ((1, bound), (2, "bound by the power limit")):
        console = Console(file=io.StringIO(), width=400)
        terminal.show_runs([Result(tmp_path / str(n) / "run" / "run.json", run) for n in range(count)], console)
        assert wanted in console.file.getvalue() and why in console.file.getvalue()

    (tmp_path / "h200" / "run.json").write_bytes(schema.encode(run))
    html = page.to_html(page.gather([tmp_path / "h200"], []), tmp_path, [], [])
    assert bound in html and f"H200, 1024 MiB: burst rate, between rests: {why}" in html


def test_a_table_of_many_cases_has_a_column_of_bounds():
    run = replayed("20270102T194319Z")
    run.row = results_row.cells(run, [])
    line = table.line_of("h100", run)
    assert re.search(r"normal f64 *\| tile .*\| arithmetic *\|", table.to_markdown([line], []))
    assert "bound by" in table.to_csv([line]) and ",arithmetic," in table.to_csv([line])
