"""outputs/ holds what the real programs wrote for small benchmarks of ours, without the host's details."""

import json
import statistics
import struct
from pathlib import Path

import pytest

from gpubench.harness.command.reader import Output, read_log, read_rows
from gpubench.harness.spec.manifest import Command, Manifest
from tests.harness.command.reading import results


def real(name):
    text = (Path(__file__).parent / "outputs" / f"{name}.json").read_text()
    return json.loads(text), {row.case: row for row in results(text)}


@pytest.mark.parametrize("name", ["google-1.7.1", "google-1.9.5-repetitions", "google-1.9.5-aggregates"])
def test_google_benchmark(name):
    document, found = real(name)
    case = "BM_copy/bytes:4096"
    by_name = {entry["name"]: entry for entry in document["benchmarks"]}
    theirs = by_name.get(f"{case}_median") or by_name[case]
    assert (found[case].value, found[case].unit, found[case].better) == (theirs["real_time"], "ns", "lower")
    assert len(found[case].samples) == (3 if "repetitions" in name else 1)
    assert found[case].detail["params"] == {"bytes": "4096"}
    assert found[f"{case} bytes_per_second"].value == pytest.approx(theirs["bytes_per_second"] / 1e9)
    manual = found["BM_manual/iterations:10/manual_time"]
    assert (manual.value, manual.unit) == (pytest.approx(2.5), "ms")
    assert {case: (row.status, row.reason) for case, row in found.items() if row.value is None} == {
        "BM_broken": ("failed", "no device")
    } | ({"BM_skipped": ("skipped", "needs sm_90")} if "1.9" in name else {})
    assert len(found) == 8 + ("1.9" in name)


def test_pytest_benchmark():
    document, found = real("pytest-benchmark-5.3.1")
    row, stats = found["test_sum[1000]"], document["benchmarks"][1]["stats"]
    assert (row.value, row.unit, row.detail["params"]) == (pytest.approx(stats["median"] * 1e6), "us", {"n": "1000"})
    assert len(row.samples) == stats["rounds"]


@pytest.mark.parametrize("name", ["hyperfine-1.15.0", "hyperfine-1.20.0"])
def test_hyperfine(name):
    document, found = real(name)
    assert list(found) == ["sleep 0.01", "false t=0.01", "sleep 0.02", "false t=0.02"]
    row = found["sleep 0.02"]
    assert (row.value, row.unit, len(row.samples)) == (pytest.approx(document["results"][2]["median"] * 1e3), "ms", 3)
    assert (found["false t=0.01"].status, found["false t=0.01"].reason) == (
        "failed",
        "the command exited with status 1",
    )


def test_llama_bench_as_a_list_or_as_lines():
    document, found = real("llama-bench-b9222")
    assert list(found)[:3] == ["tiny pp16 n_batch=8", "tiny tg8 n_batch=8", "tiny pp8+tg4 n_batch=8"]
    assert list(found)[-1] == "other pp16 n_batch=8"
    assert [row.samples for row in found.values()] == [entry["samples_ts"] for entry in document]
    assert results("load_backend: loaded\n" + "\n".join(map(json.dumps, document)), asked="-") == list(found.values())


def test_nvbench():
    """It needs a card, so this follows its json_printer.cu."""

    def state(name, skip=None, **values):
        summaries = [
            {"tag": f"nv/{tag}", "data": [{"name": "value", "type": "float64", "value": str(value)}]}
            for tag, value in values.items()
        ]
        axes = [{"name": "T", "type": "string", "value": name}]
        said = {"is_skipped": bool(skip), "skip_reason": skip, "summaries": summaries or None}
        return {"name": f"Device=0 T={name}", "device": 0, "axis_values": axes, **said}

    times = {"cold/time/cpu/mean": 3e-5, "cold/time/gpu/mean": 2e-5, "batch/time/gpu/mean": 1e-5}
    states = [
        state("F32", **times, **{"cold/bw/global/bytes_per_second": 4e8}),
        state("I8", "no such type"),
        state("F64", "Unexpected error: bad_alloc"),
    ]
    found = results(json.dumps({"meta": {}, "devices": [], "benchmarks": [{"name": "copy", "states": states}]}))
    assert [(row.case, row.status, row.value, row.unit) for row in found] == [
        ("copy T=F32", "ok", pytest.approx(20), "us"),
        ("copy T=F32 bandwidth", "ok", pytest.approx(0.4), "GB/s"),
        ("copy T=I8", "skipped", None, "us"),
        ("copy T=F64", "failed", None, "us"),
    ]


PLAIN = """\ufeffstarting {"not": "json"
{"case": "norm", "variant": "fused", "params": {"n": 4}, "value": 0.50, "unit": "ms", "baseline": "eager"}\r
{"case": "norm", "variant": "fused", "params": {"n": 4}, "value": "500", "unit": "us"}
{"case": "norm", "variant": "eager", "params": {"n": 4}, "samples": [1.5, 1.4, 1.6], "unit": "ms"}
{"case": "norm", "variant": "fused", "params": {"n": 4}, "value": 9, "unit": "GB/s"}
{"step": 3}

\t
{"case": "gelu", "error": "wrong answer"}
{"case": "loss", "value": NaN}
"""


def test_the_plain_format():
    fused, eager, rate, broken, nan = results(PLAIN, PLAIN, asked="-")
    assert (fused.case, fused.samples, fused.detail["speedup"]) == ("norm n=4", [0.5] * 4, 3)
    assert (eager.role, eager.detail["resolution"]) == ("competitor", 0.1)
    assert (rate.case, rate.value, rate.better) == ("norm n=4 GB/s", 9, "higher")
    assert [(row.status, row.value) for row in (broken, nan)] == [("failed", None)] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no results of Google Benchmark"),
        ('{"case": "a", "value": 1}\n{"case": "b", "value": nan}', "not valid JSON"),
        ('{"context": {}, "benchmarks": [\n{"name": "a", "real_time": 1},\n{"name"', "not valid JSON"),
        ('{"context": {}, "benchmarks": [{"name": "a"}]}', "'real_time' is missing"),
        ('{"case": "a", "value": 1, "units": "s"}', "Did you mean 'unit'"),
        ('{"case": "a", "value": 1}\n{"value": 1, "unit": "s"}', "no `case`"),
        ('{"case": "a", "value": "1,234"}', "where a number should stand"),
        ('{"case": "a", "value": 1' + "0" * 400 + "}", "too large"),
        ('{"a": ' * 100_000, "no results"),
    ],
    ids=range(9),
)
def test_a_file_that_was_asked_for_and_cannot_be_read_says_why(text, cause):
    (row,) = results(text)
    assert row.status == "failed"
    assert cause in row.reason


def test_a_bare_commands_other_files_are_passed_over():
    ours = b'{"case": "a", "value": 1, "unit": "ms"}'
    others = [("config.json", b'{"lr": 1}'), ("tests.json", b'[{"case": "a", "input": 1}]'), ("cut.json", b'{"case"')]
    others += [("n.json", b'{"case": "a", "samples": 100}'), ("p.json", b'{"case": "a", "value": 1, "params": [1]}')]

    def cases(text, *files):
        manifest = Manifest(name="p", command=Command(run="true"))
        return [row.case for row in read_rows(manifest, [Output(text, files=[*others, *files])])]

    assert cases("") == []
    assert cases("", ("x.json", ours)) == cases(ours.decode()) == ["a"]
    assert cases("", ("x.json", ours), ("y.json", ours)) == ["x.json a", "y.json a"]


def test_very_many_samples_are_thinned_round_their_median():
    samples = [1 + index * 7919 % 5001 for index in range(5001)]
    (row,) = results(json.dumps({"case": "a", "samples": samples, "unit": "us"}))
    assert (row.value, len(row.samples)) == (statistics.median(samples), 1001)


@pytest.mark.parametrize(
    ("seconds", "times"),
    [([1e-5, 1e-5, 4e-5], [10, 10, 40]), ([1e-5, 1e-5, 1e-5], [20]), ([], [20])],
    ids=["its own", "another run's", "empty"],
)
def test_nvbenchs_samples(tmp_path, seconds, times):
    data = {
        "nv/cold/time/gpu/mean": {"value": "2e-5"},
        "nv/cold/bw/item_rate": {"value": "100"},
        "nv/json/bin:nv/cold/sample_times": {"filename": "old/out.json-bin/0.bin", "size": "3"},
    }
    summaries = [{"tag": tag, "data": [{"name": k, "value": v} for k, v in each.items()]} for tag, each in data.items()]
    document = {"benchmarks": [{"name": "copy", "states": [{"name": "Device=0", "summaries": summaries}]}]}
    (tmp_path / "out.json").write_text(json.dumps(document))
    (tmp_path / "out.json-bin").mkdir()
    (tmp_path / "out.json-bin" / "0.bin").write_bytes(struct.pack(f"<{len(seconds)}f", *seconds))
    time, rate = read_log(Manifest(name="p", command=Command(run="true", results="out.json")), tmp_path / "out.json")
    assert time.samples == pytest.approx(times)
    assert rate.samples == pytest.approx([2000 / each for each in times])
    assert time.detail["timer"] == "nvbench cold" + " median" * (len(times) > 1)
