"""Ops through the real supervisor, and what the client can tell without running them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpubench.bench.setup.scaffold import write_pack
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request

OPS = """\
import os, torch, gpubench
from helper import right

def crashes(x): os._exit(3)

@gpubench.op(reference=torch.exp, candidates=[crashes, right, torch.sin], size=[99])
def exp(size): return torch.randn(size)

@gpubench.op(reference=torch.exp, candidates=right)
def later(): return torch.randn(99)
"""
PROBLEM = "class Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ...\n"


@pytest.fixture
def with_torch(monkeypatch):
    pytest.importorskip("torch", reason="`make test` installs PyTorch")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_a_candidate_that_crashes_or_is_wrong_costs_only_its_own_row(harness, tmp_path, with_torch):
    (tmp_path / "repository/.git").mkdir(parents=True)
    (tmp_path / "repository/helper.py").write_text("def right(x): return (x / 2).exp() ** 2")
    (path := tmp_path / "repository/speed/mine.py").parent.mkdir()
    path.write_text(OPS, encoding="utf-8-sig", newline="\r\n")
    done = harness("--pack", path, "--set", "compile=no")
    assert [(row["case"], row["variant"], row["status"]) for row in done.rows] == [
        ("exp size=99", "crashes", "failed"),
        ("exp size=99", "right", "ok"),
        ("exp size=99", "sin", "failed"),
        ("exp size=99", "eager", "ok"),
        ("later", "right", "ok"),
        ("later", "eager", "ok"),
    ]
    assert (done.code, done.rows[0]["reason"]) == (1, "it crashed (exit status 3)")


@pytest.mark.slow
def test_so_does_one_that_hangs(harness, with_torch):
    done = harness("--pack", Path(__file__).with_name("corpus") / "lost.py", "--set", "timeout=40", "compile=no")
    assert [(row["variant"], row["reason"][:7]) for row in done.rows if row["reason"]] == [
        ("hangs", "it hung"),
        ("crashes", "it cras"),
    ]
    assert len(done.rows) == 8


@pytest.mark.slow
def test_a_build_may_be_silent_for_longer_than_the_timeout(harness, tmp_path, with_torch):
    shutil.copy(shutil.which("sleep"), tmp_path / "ninja")
    (tmp_path / "mine.py").write_text(
        "import subprocess, torch, gpubench\nsubprocess.run(['./ninja', '50'])\n"
        "gpubench.op(reference=torch.exp)(lambda: torch.rand(99))"
    )
    assert harness("--pack", tmp_path / "mine.py", "--set", "timeout=40", "compile=no").code == 0


@pytest.mark.slow
def test_torch_compile_is_a_baseline(harness, tmp_path, with_torch):
    (tmp_path / "mine.py").write_text(
        "import torch, gpubench\ngpubench.op(reference=torch.exp, candidates=torch.exp)(lambda: torch.rand(99))"
    )
    own, *baselines = harness("--pack", tmp_path / "mine.py").rows
    assert [row["variant"] for row in baselines] == ["eager", "torch.compile"]
    assert own["detail"]["speedup"] == pytest.approx(min(row["value"] for row in baselines) / own["value"])


def test_the_client_plans_the_template_without_pytorch(tmp_path):
    write_pack(tmp_path / "mine", "triton")
    script = (
        "import sys; sys.modules['torch'] = None; from gpubench.harness.spec.request import Request;"
        f"plan = Request(pack={str(tmp_path / 'mine')!r}, set=('compile=no',), only='x').plan(); plan.validate();"
        "print(plan.suite.name, plan.packs['mine'].manifest.image, plan.minutes('standard'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["mine", "pytorch", "3.2"]


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({"a.py": "print(1)"}, {}, "no function under @gpubench.op"),
        ({"a.py": "def ("}, {}, "is not valid Python"),
        ({}, {}, "Cannot read"),
        ({"a.py": OPS}, {"candidate": "a.py"}, "names its own candidates"),
        ({"a.py": OPS}, {"set": ("compile=maybe",)}, "compile=maybe"),
        ({"a.py": PROBLEM, "b.py": PROBLEM}, {"candidate": "b.py"}, "defines no ModelNew"),
        ({"a.py": PROBLEM}, {"only": "b"}, "Unknown --only"),
        ({"p/1_a.py": PROBLEM, "c/2.py": ""}, {"pack": "p", "candidate": "c"}, "such as 1_a.py"),
        ({"p/1_a.py": PROBLEM, "c/1.py": "", "c/01_b.py": ""}, {"pack": "p", "candidate": "c"}, "Keep one"),
        ({"p/1_a.py": PROBLEM, "p/2_a.py": PROBLEM}, {"pack": "p", "candidate": "c.py"}, "must be a folder"),
        ({}, {"pack": "stream", "candidate": "c.py"}, "--candidate needs --pack, with a KernelBench"),
    ],
)
def test_bad_input_is_refused_before_renting(tmp_path, monkeypatch, files, flags, words):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    with pytest.raises(GpubenchError, match=words):
        Request(**{"pack": "a.py", **flags}).plan().validate()
