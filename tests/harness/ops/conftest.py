"""Ops run in this process, through the real timing loop, so that PyTorch is imported once."""

import gc
import sys
import textwrap
from types import SimpleNamespace

import pytest

from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial, ended_by
from gpubench.harness.pack import Context, Measurement, Settings
from gpubench.harness.spec.request import Request

HEADER = "import torch, gpubench\n"


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """The rows of a file of ops, or of that text, by case and variant."""
    torch = pytest.importorskip("torch", reason="`make test` installs PyTorch")
    torch.set_num_threads(1)  # its threads spin while they wait for a core
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    info = SimpleNamespace(kind="cpu", vendor="", l2_bytes=0)
    device = SimpleNamespace(info=info, used=set(), activate=lambda: None, sync=lambda: None)

    def run(source, candidate=None, seed=1):
        if isinstance(source, str):
            (tmp_path / "mine.py").write_text(HEADER + textwrap.dedent(source))
            source = tmp_path / "mine.py"
        (pack,) = Request(pack=str(source), candidate=candidate and str(candidate)).plan().packs.values()
        rows = []
        for case in pack.module().cases(Context(device, pack.folder, settings=Settings(compile="no", seed=str(seed)))):
            try:
                trial = Trial(case, Bench(device))
                trial.gate()
                rows += trial.measure(Pace(0.001, 5, exact_samples=True))
            except Exception as error:
                rows.append(ended_by(error, Measurement(stage="", pack="", case=case.name, status="ok"), print))
        return {(row.case, row.variant): row for row in rows}

    yield run
    gc.unfreeze()
