import json
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpubench.harness.record import schema
from gpubench.harness.run import executor

GATE = 'name = "gate"\nkind = "gate"\non = "backends"'
LATER = 'name = "later"\ngroups = ["other"]\nfiles = ["later-1.txt", "later-2.txt"]'


def statuses(result):
    return [(row["case"], row["status"]) for row in result.rows if row["role"] == "own"]


def test_a_suite_leaves_a_record_a_row_and_a_file_for_each_stage(harness, suite, tmp_path, monkeypatch):
    context = tmp_path / "context.json"
    context.write_text(json.dumps({"rental": {"usd_per_hour": 3.6}, "bundle": {"commit": "abc", "dirty": True}}))
    monkeypatch.setenv("GPUBENCH_CONTEXT", str(context))
    result = harness("--suite", suite(GATE, 'name = "raw"', LATER + '\nkind = "sustain"'), "--label", "a | b")
    assert result.code == 0
    run = schema.load(result.out / "run.json")
    assert (run.status, run.label, run.bundle["commit"]) == ("complete", "a | b", "abc")
    assert run.rental["cost_usd"] == pytest.approx(run.seconds / 1000)
    for row in run.measurements:
        assert (row.status == "ok") == (row.reason is None)
        if row.samples:
            assert row.value == statistics.median(row.samples)
            assert row.detail["compile"] == run.device["toolkit"]
            assert row.detail["per_dollar"] == pytest.approx(row.value * 1000)
    chosen = [row for row in run.measurements if (row.stage, row.case, row.role) == ("raw", "third", "own")]
    assert [row.variant for row in chosen] == [max(chosen[0].detail["trial"], key=chosen[0].detail["trial"].get)]
    assert (result.out / "gate.txt").read_text().endswith("OVERALL: PASS\n")
    assert "vendor [opencl]: SKIPPED: not installed" in (result.out / "raw.txt").read_text()
    assert (result.out / "later-2.txt").read_text().startswith("SKIPPED")
    assert (result.out / "log.txt").read_text().splitlines()[-1].startswith("RESULT card: ")
    assert (result.out / "log.txt").read_text().count("not installed") == 1
    assert "| PASS |" in (result.out / "row.md").read_text()


@pytest.mark.parametrize("fault", ["gate", "timing", "idle"])
def test_one_wrong_bit_or_a_kernel_that_stops_working_yields_no_number(harness, suite, fault):
    result = harness("--suite", suite(GATE, 'name = "raw"', LATER), "--set", f"fault={fault}")
    assert result.code == 1
    assert result.rows
    assert all(row["value"] is None and not row["samples"] for row in result.rows)
    assert ", expected " in result.said
    assert not any("Mitem/s (" in path.read_text() for path in result.out.iterdir())
    assert (result.out / "gate.txt").read_text().endswith("OVERALL: FAIL\n")
    assert (result.out / "later-1.txt").exists()


@pytest.mark.parametrize(("fault", "cause"), [("crash", "crashed"), ("hang", "no sign of life for 8 s")])
def test_a_crash_or_a_hang_ends_its_own_stage_and_loses_nothing(harness, suite, fault, cause):
    result = harness("--suite", suite('name = "raw"\ntimeout = 8', LATER), "--set", f"fault={fault}")
    assert result.code == 1
    assert statuses(result) == [
        *[("first", "ok")] * 2,
        ("second", "failed"),
        ("third", "skipped"),
        *[("other", "ok")] * 2,
    ]
    assert cause in result.record["reason"]
    cells = {cell["title"]: cell["text"] for cell in result.record["row"]}
    assert [cells[title] for title in ("second Mitem/s", "third Mitem/s", "third over first x", "status")] == [
        "failed",
        "not run",
        "failed",
        "failed",
    ]


def test_a_card_on_which_everything_hangs_is_not_waited_for_to_the_end(harness, suite):
    stages = suite(*(f'name = "s{index}"\ntimeout = 0.5' for index in range(4)))
    result = harness("--suite", stages, "--set", "fault=hang", "--only", "second")
    assert (result.code, result.record["stages"][-1]["status"]) == (1, "skipped")
    assert "3 cases in a row hung" in result.said


def test_a_crash_while_deriving_fails_the_run_and_keeps_the_figures(harness, toy):
    result = harness("--pack", toy, "--set", "fault=derive", "--only", "first")
    assert (result.code, statuses(result)) == (1, [*[("first", "ok")] * 2, ("all", "failed")])


@pytest.mark.parametrize("fault", ["noise", "chatter"])
def test_a_pack_that_prints_without_end_is_ended(harness, toy, fault):
    result = harness("--pack", toy, "--set", f"fault={fault}", "--only", "second")
    assert result.code == 1
    assert "printed more than the limit" in result.record["reason"]
    log = (result.out / "log.txt").read_text()
    assert executor.MAX_OUTPUT_BYTES / 2 < len(log) < executor.MAX_OUTPUT_BYTES * 1.1
    assert log.splitlines()[-1].startswith("RESULT")


def test_a_later_wrong_answer_takes_back_an_earlier_stage_in_the_log_too(harness, suite):
    result = harness("--suite", suite(LATER, 'name = "raw"'), "--set", "fault=timing")
    assert [stage["status"] for stage in result.record["stages"]] == ["failed", "failed"]
    assert "later: figures above are WITHDRAWN" in result.said


def test_a_record_that_cannot_be_written_ends_the_run_as_failed_and_says_so(harness, toy, tmp_path):
    (tmp_path / "out/raw.txt").mkdir(parents=True)
    (tmp_path / "out/log.txt").symlink_to("/dev/full" if Path("/dev/full").exists() else "/dev/null")
    result = harness("--pack", toy, "--only", "first")
    assert result.code == 1
    assert "Cannot write to" in result.said
    assert result.said.splitlines()[-1].partition(" | findings: ")[0].endswith("status: failed")


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("compile", "failed", "refused the kernel"),
        ("memory", "skipped", "too little memory"),
        ("bug", "failed", "oops"),
    ],
)
def test_a_case_that_cannot_run_keeps_its_row_and_the_others_go_on(harness, toy, fault, status, cause):
    result = harness("--pack", toy, "--set", f"FAULT={fault}")
    assert result.code == (status == "failed")
    assert set(statuses(result)) == {("first", "ok"), ("second", status), ("third", "ok")}
    assert cause in next(row["reason"] for row in result.rows if row["case"] == "second")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "cuont=3"], "Did you mean 'count'?"),
        (["--set", "count=1,000"], "not a whole number"),
        (["--profile", "qick"], "Did you mean 'quick'?"),
        (["--device", "99"], "There is no"),
        (["--only", "fourth"], "names no case"),
    ],
)
def test_bad_input_is_named(harness, toy, flags, message):
    result = harness("--pack", toy, *flags)
    assert result.code == 2
    assert message in result.said


def test_only_ignores_letter_case_and_an_earlier_run_is_never_overwritten(harness, toy):
    first = harness("--pack", toy, "--only", "SECOND")
    assert set(statuses(first)) == {("second", "ok")}
    second = harness("--pack", toy)
    assert (second.code, second.record) == (2, first.record)


def test_a_rented_card_that_is_missing_is_not_replaced_by_the_cpu(harness, toy, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "context.json").write_text(json.dumps({"rental": {"card": {"name": "RTX 4090"}}}))
    monkeypatch.setenv("GPUBENCH_CONTEXT", str(tmp_path / "context.json"))
    result = harness("--pack", toy)
    assert result.code == 2
    assert "no GPU" in result.said
    assert result.record["host"]["cpu"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")])
def test_a_killed_run_keeps_its_rows_says_that_it_is_partial_and_leaves_no_process(toy, tmp_path, number, status):
    command = [sys.executable, "-m", "harness", "run", "--pack", toy, "--set", "fault=hang", "--out", tmp_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True) as process:
        assert any("toy second" in line for line in process.stdout)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.stdout.read()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    run = schema.load(tmp_path / "run.json")
    assert run.status == status
    assert run.row[-1].title == "status"
    assert [row.status for row in run.measurements if (row.stage, row.case, row.role) == ("raw", "first", "own")] == [
        "ok",
        "ok",
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_command_leaves_no_copy_of_its_folder_and_no_process(tmp_path, checkout, monkeypatch, number):
    for name in ("mine", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    manifest = 'name = "mine"\n[command]\nrun = "echo begun; sleep 600"\n[[metric]]\nname = "rate"\npattern = "(1)"\n'
    (tmp_path / "mine/pack.toml").write_text(manifest)
    command = [sys.executable, "-m", "harness", "run", "--pack", tmp_path / "mine", "--out", tmp_path / "out"]
    with subprocess.Popen(command, cwd=checkout, stdout=subprocess.PIPE, text=True) as process:
        assert any("| begun" in line for line in process.stdout)
        children = psutil.Process(process.pid).children()
        assert list(tmp_path.glob("tmp/**/pack.toml"))
        process.send_signal(number)
    psutil.wait_procs(children, timeout=20)
    assert list((tmp_path / "tmp").iterdir()) == []
    left = [each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(str(tmp_path))]
    assert psutil.wait_procs(left, timeout=5)[1] == []


@pytest.mark.parametrize(("fault", "code"), [("ceiling", 0), ("late", 1)])
def test_a_sustained_figure_is_recorded_once_and_outlives_a_crash_of_its_ceiling(harness, suite, fault, code):
    stage = suite('name = "raw"\nkind = "sustain"\nquick.seconds = 0.2')
    result = harness("--suite", stage, "--set", f"fault={fault}", "--only", "second")
    (own,) = (row for row in result.rows if row["variant"] == "t32")
    assert (result.code, own["status"], "ceiling_share" in own["detail"]) == (code, "ok", not code)
