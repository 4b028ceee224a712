"""What a run keeps when it is stopped, killed, or runs out of disk."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from gpubench.harness.record import schema

METRIC = "[[metric]]\nname = 'rate'\npattern = '([\\d.]+) x/s'\nunit = 'x/s'\n"
COUNT = "echo . >> n; n=$(wc -l < n)"


def write_pack(folder, line, repeat):
    (folder / "mine").mkdir()
    text = f"name = 'mine'\nrepeat = {repeat}\n[command]\nrun = {json.dumps(line)}\n{METRIC}"
    (folder / "mine/pack.toml").write_text(text)
    return [sys.executable, "-m", "harness", "run", f"--pack={folder / 'mine'}"]


def samples(path):
    return [row["samples"] for row in json.loads(path.read_text())["measurements"] if row["status"] == "ok"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")])
def test_finished_repeats_outlive_a_stop_or_a_kill(tmp_path, checkout, number, status):
    hang = f"trap 'echo saved > checkpoint; exit' TERM; touch {tmp_path}/hanging; sleep 600 & wait"
    command = write_pack(tmp_path, f"{COUNT}; echo 10$n x/s; [ $n -lt 4 ] || {{ {hang}; }}", 100)
    record = tmp_path / "out/run.json"
    quiet = {"stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen([*command, f"--out={tmp_path / 'out'}"], cwd=checkout, **quiet) as process:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and not (
            (tmp_path / "hanging").exists() and (number == signal.SIGTERM or samples(record) == [[101, 102, 103]])
        ):
            time.sleep(0.02)
        os.killpg(process.pid, number)
    assert samples(record) == [[101, 102, 103]]
    run = schema.load(record)
    assert (run.status, run.measurements[0].findings[0].text) == (status, "partial: from only 3 of 100 repeats")
    assert (tmp_path / "out/files/checkpoint").exists() == (number == signal.SIGTERM)


@pytest.mark.parametrize(
    ("line", "repeat", "status", "kept"),
    [
        ("echo 5 x/s; cat /dev/zero > $GPUBENCH_OUT/big || true", 1, "complete", [5]),
        (f"{COUNT}; echo 5 x/s; [ $n -lt 3 ] || cat /dev/zero > $GPUBENCH_OUT/big", 5, "failed", [5, 5]),
    ],
)
def test_a_figure_outlives_a_disk_that_its_job_fills(tmp_path, checkout, line, repeat, status, kept):
    disk = tmp_path / "disk"
    disk.mkdir()
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=4m none {disk}"
    if subprocess.run(["env", *inside, mount], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    script = f'{mount}; "$0" "$@" --out={disk}/out; cp {disk}/out/run.json {disk}/out/log.txt {tmp_path}'
    subprocess.run([*inside, script, *write_pack(tmp_path, line, repeat)], cwd=checkout, capture_output=True)
    assert samples(tmp_path / "run.json") == [kept]
    run = schema.load(tmp_path / "run.json")
    assert (run.status, "The disk is full" in (run.reason or "")) == (status, status == "failed")
    assert "RESULT" in (tmp_path / "log.txt").read_text().splitlines()[-1]


def test_the_cost_does_not_depend_on_the_pods_clock(harness, tmp_path, monkeypatch):
    rental = {"usd_per_hour": 3.6, "created": time.time() - 86400, "first_run": True}  # its clock is a day ahead
    (tmp_path / "context.json").write_text(json.dumps({"rental": rental, "pod_age_s": 100}))
    monkeypatch.setenv("GPUBENCH_CONTEXT", str(tmp_path / "context.json"))
    record = harness(write_pack(tmp_path, "echo 5 x/s", 1)[-1]).record
    assert record["rental"]["cost_usd"] == pytest.approx((100 + record["seconds"]) / 1000)
