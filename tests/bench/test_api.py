"""`gpubench.run`, `load` and `compare`."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

import gpubench
from tests.bench.helpers import held_command, starts, write, write_pack
from tests.standins.fixtures import wait_for


def test_importing_it_loads_nothing_else():
    code = "import sys, gpubench; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.startswith(("gpubench", "msgspec"))] == ["gpubench"]
    assert all(getattr(gpubench, name) for name in gpubench.__all__)


def test_run_load_and_compare_in_silence(desk, rent, runpod, monkeypatch, capfd):
    write_pack(desk / "mine", run="echo $RATE widgets/s")
    monkeypatch.chdir(desk)
    rent()
    runpod.stock = {"community": False, "secure": False}
    capfd.readouterr()
    before = dict(os.environ), signal.getsignal(signal.SIGINT)
    with pytest.raises(gpubench.RunError, match="rtx4090: No stock") as caught:
        gpubench.run(["local", "RTX 4090"], pack=desk / "mine", env={"RATE": 50}, label="old")
    assert before == (dict(os.environ), signal.getsignal(signal.SIGINT))
    [old] = caught.value.runs
    assert (old.status, old.stack, old.exit_status) == ("complete", "local", 0)
    assert [(row["case"], row["value"], row["unit"], row["label"]) for row in old.rows] == [
        ("rate", 50, "widgets/s", "old")
    ]

    record = json.loads((old.folder / "run.json").read_text()) | {"label": "new", "started": "2099-01-01T00:00:00Z"}
    record["measurements"][-1] |= {"value": 100.0, "samples": [100.0]}
    write(desk, {"results/a/20990101T000000Z/run.json": json.dumps(record), "results/a/1/run.json": "{"})
    with pytest.warns(UserWarning, match="left out: a/1/run.json"):
        first, second = gpubench.load()
        by_name, mixed = gpubench.compare("old", "new"), gpubench.compare(second, "old")
    assert json.loads(json.dumps(first.to_dict()))["rows"] == old.rows
    assert [[each.ratio for each in verdicts] for verdicts in (by_name, mixed)] == [[2], [0.5]]
    assert gpubench.compare([first], second, fail_if_slower="3%").outcome == "undecided"
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_ends_the_pod_before_it_goes_on(desk, rent, runpod, tmp_path, monkeypatch):
    write_pack(desk / "mine", run=held_command(tmp_path))
    monkeypatch.chdir(desk)
    rent("rtx4090")
    threading.Thread(target=lambda: (wait_for(lambda: starts(tmp_path)), signal.raise_signal(signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        gpubench.run("rtx4090", "mine")
    assert (len(runpod.ledger), runpod.billing()) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Say what to run"),
        ({"command": []}, "empty"),
        ({"command": " "}, "empty"),
        ({"command": "true", "budget": -1}, "more than 0"),
        ({"command": "true", "hosts": 0}, "from 1 to 32"),
        ({"command": "true", "secrets": "NO_SUCH_TOKEN"}, "NO_SUCH_TOKEN"),
    ],
)
def test_bad_input_raises_and_leaves_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gpubench.GpubenchError, match=message):
        gpubench.run("rtx4090", **arguments)
    assert os.listdir(tmp_path) == []
