import os

import psutil
import pytest

from gpubench.harness.command import job, stage

METRIC = "[[metric]]\nname = 'rate'\npattern = '([\\d,.]+) x/s'\nunit = 'x/s'\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run-0" / "files"


@pytest.fixture
def run(pack, measure):
    def go(line, top="", kind="gpu", settings=(), metrics=METRIC, **command):
        flags = [f"--set={each}" for each in settings]
        return measure("--pack", pack(line, top, metrics, **command), *flags, kind=kind).rows

    return go


def gone(pid_file):
    try:
        psutil.Process(int(pid_file.read_text())).wait(5)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired as error:
        return psutil.Process(error.pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_builds_once_in_a_copy_and_repeats_the_run(run, folder, out):
    (row,) = run(
        "echo . >> count; echo $(wc -l < count) x/s; echo fine; cp built $GPUBENCH_OUT",
        top="repeat = 3",
        build="echo compiling; echo $CUDA_ARCH >> built",
        pass_="fine",
    )
    assert (row.status, row.value, row.samples, row.detail["checked"]) == ("ok", 2, [1, 2, 3], True)
    assert row.detail["started"] <= row.times[0] < row.times[2] <= row.detail["ended"]
    assert "echo sm_90" in row.detail["compile"]
    assert (out / "built").read_text() == "sm_90\n"
    assert (out / "mine-build.txt").read_text() == "compiling\n"
    assert os.listdir(folder) == ["pack.toml"]


def test_make_rebuilds_every_product_that_came_with_the_sources(run, folder):
    rules = "main: kernel.h\n\tcp kernel.h main\nkernel.h: source\n\tcp source kernel.h\n"
    for name, text in {"Makefile": rules, "source": "50 x/s", "kernel.h": "100 x/s"}.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (1, 1))
    assert [row.value for row in run("cat main", build="make")] == [50]


def test_a_time_is_better_lower_and_a_printed_case_takes_no_other_metrics_row(run):
    metrics = "[[metric]]\nname = 'time'\npattern = '(?P<case>\\w+) in (?P<value>\\d+) ms'\nunit = 'ms'\n" + METRIC
    rows = run("echo rate in 2 ms, 850 x/s", metrics=metrics)
    assert [(row.case, row.value, row.better) for row in rows] == [("time rate", 2, "lower"), ("rate", 850, "higher")]


@pytest.mark.parametrize(
    ("line", "vectors"), [("echo fine", "PASS"), ("echo fine; exit 1", "FAIL"), ("echo wrong", "FAIL")]
)
def test_a_command_in_a_gate_decides_whether_anything_is_timed(harness, tmp_path, line, vectors):
    suite = "name = 's'\n"
    for name, kind, run in (("gate", "gate", line), ("raw", "measure", "echo fine 5 x/s")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "pack.toml").write_text(
            f"name = '{name}'\n[command]\nrun = '{run}'\npass = 'fine'\n{METRIC}"
        )
        suite += f"[[stage]]\nname = '{name}'\nkind = '{kind}'\npacks = ['{name}']\n"
    (tmp_path / "s.toml").write_text(suite)
    result = harness("--suite", tmp_path / "s.toml")
    assert f"vectors: {vectors}" in result.said
    assert (result.code, [row["value"] for row in result.rows]) == ((0, [5]) if vectors == "PASS" else (1, [None]))


def test_settings_are_variables_and_never_code_and_keys_stay_out(run, out, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "a-test-key")
    text = "$(echo no); `echo no` 'x'"
    (row,) = run(
        'echo "$Note|${RUNPOD_API_KEY:-}" > "$GPUBENCH_OUT/seen"; echo $N x/s', settings=["N=7", f"Note={text}"]
    )
    assert (row.value, row.detail["checked"]) == (7, False)
    assert (out / "seen").read_text() == f"{text}|\n"


@pytest.mark.parametrize(
    ("line", "keys", "cause"),
    [
        ("echo 5 x/s", {"pass_": "PASS"}, "lacks the `pass` line 'PASS'"),
        ("echo 5 x/s; exit 3", {}, "`run` exited with status 3"),
        ("(echo 5 x/s; exit 3) | cat", {}, "`run` exited with status 3"),
        ("false\necho 5 x/s", {}, "`run` exited with status 1"),
        ("echo 5 x/s; kill -KILL $$", {}, "`run` was killed"),
        ("echo 5 x/s", {"build": "echo 'main.cu(3): error'; exit 1"}, "main.cu(3): error"),
        ("echo 5 x/s; kill 0; sleep 60", {}, "`run` was killed: Terminated"),
        ("./mian", {}, "./mian"),
        ("mian", {"kind": "cpu"}, "mian: command not found"),
        ("echo 5 y/s", {}, "pack.toml, metric 'rate': its pattern"),
        ("echo 1,234 x/s", {}, "could be 1234 or 1.234"),
        ("[ -e once ] || echo 5 x/s; touch once", {"top": "repeat = 2"}, "matches nothing"),
        ("echo 5 x/s; [ -e once ] || echo PASS; touch once", {"top": "repeat = 2", "pass_": "PASS"}, "`pass`"),
    ],
)
def test_a_failure_gives_its_cause_and_no_number(run, line, keys, cause):
    (row,) = run(line, **keys)
    assert (row.status, row.value, row.samples) == ("failed", None, [])
    assert cause in row.reason
    assert row.detail.get("mismatch", False) == ("pass_" in keys)


def test_one_bad_metric_spares_the_other(run):
    found = run("echo 5 x/s", metrics=METRIC.replace("x/s", "y/s").replace("rate", "other") + METRIC)
    assert [(row.case, row.value) for row in found] == [("other", None), ("rate", 5)]


def test_a_timeout_ends_the_whole_tree_and_keeps_what_was_written(run, out):
    detached = "(set -m; sleep 60 & echo $! > $GPUBENCH_OUT/orphan)"
    bare = "env -i sleep 60 & echo $! > $GPUBENCH_OUT/bare"
    (row,) = run(f"echo 5 x/s; {detached}; {bare}; sleep 60", top="timeout = 1.5")
    assert row.value is None
    assert "within 1.5 s" in row.reason
    assert gone(out / "orphan")
    assert gone(out / "bare")
    assert (out / "mine-run.txt").read_text() == "5 x/s\n"


def test_a_child_or_a_daemon_neither_holds_the_run_nor_outlives_it(run, out):
    daemon = "(setsid env -i sh -c 'echo $$ > $0; exec sleep 600' $GPUBENCH_OUT/daemon &)"
    started = "until [ -s $GPUBENCH_OUT/daemon ]; do sleep 0.01; done"
    (row,) = run(f"sleep 600 & echo $! > $GPUBENCH_OUT/pid; {daemon}; {started}; echo 5 x/s")
    assert gone(out / "daemon")
    assert row.value == 5
    assert gone(out / "pid")


def test_endless_output_is_cut_off(run, out, monkeypatch):
    for module in (job, stage):
        monkeypatch.setattr(module, "MAX_OUTPUT_BYTES", 1 << 20)
    (row,) = run("yes 5 x/s")
    assert row.value is None
    assert "limit of 1 MiB" in row.reason
    assert (out / "mine-run.txt").stat().st_size < 8 << 20


@pytest.mark.parametrize(
    ("line", "keys", "lack"),
    [
        ("echo 5 x/s", {"build": "PATH=/nowhere; nvcc() { :; }; nvcc main.cu"}, "it builds"),
        ("echo no OpenCL here; exit 77", {}, "no OpenCL here"),
        ("echo no CUDA-capable device is detected; exit 1", {}, "needs a GPU"),
        ("python -c 'import absent_here'", {"top": "pip = ['absent-here']"}, "needs absent_here"),
    ],
)
def test_what_this_machine_lacks_is_a_skip(run, line, keys, lack):
    (row,) = run(line, kind="cpu", **keys)
    assert row.status == "skipped"
    assert lack in row.reason


def test_on_a_card_the_same_complaint_is_a_failure(run):
    assert run("echo no CUDA-capable device is detected; exit 1")[0].status == "failed"
