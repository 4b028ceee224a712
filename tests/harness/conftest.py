import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def toy():
    return Path(__file__).with_name("toy")


@pytest.fixture
def harness(tmp_path):
    """Run `python -m harness run` for real, and read what it left."""

    def run(*flags, out=tmp_path / "out"):
        command = [sys.executable, "-m", "harness", "run", "--out", str(out), *map(str, flags)]
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
        assert "Traceback" not in done.stdout + done.stderr
        record = json.loads((out / "run.json").read_text()) if (out / "run.json").exists() else None
        rows = [row for row in record["measurements"] if row["stage"] != "gate"] if record else []
        return SimpleNamespace(code=done.returncode, said=done.stdout + done.stderr, out=out, record=record, rows=rows)

    return run


@pytest.fixture
def suite(tmp_path, toy):
    """A suite over the toy pack: each argument is the body of one stage."""

    def write(*stages):
        path = tmp_path / "suite.toml"
        path.write_text('name = "toys"\n' + "".join(f'[[stage]]\npacks = ["{toy}"]\n{stage}\n' for stage in stages))
        return path

    return write
