import json
import os
from types import SimpleNamespace

import pytest

from gpubench.harness import cli
from gpubench.harness.record import schema
from gpubench.harness.run import glance, supervisor

RATE = "[[metric]]\nname = 'rate'\npattern = '([\\d,.]+) x/s'\nunit = 'x/s'\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mes noyaux é").mkdir()
    return tmp_path / "mes noyaux é"


@pytest.fixture
def pack(folder):
    """Write a command pack as an editor on Windows would."""

    def write(line, top="", rest=RATE, **command):
        keys = "".join(f"{key.rstrip('_')} = {json.dumps(value)}\n" for key, value in {"run": line, **command}.items())
        text = f"\ufeffname = 'mine'\n{top}\n[command]\n{keys}{rest}"
        (folder / "pack.toml").write_bytes(text.replace("\n", "\r\n").encode())
        return folder

    return write


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """The whole harness in this process, with a made-up device. Its runs land in run-0, run-1 and so on."""
    environment = dict(os.environ)

    def go(*flags, kind="cpu"):
        card = {"name": "Card", "kind": "gpu", "vendor": "nvidia", "arch": "sm_90"} if kind == "gpu" else {}
        monkeypatch.setattr(supervisor.Supervisor, "_device", lambda _: glance.the_host() | card)
        out = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        code = cli.main(["run", f"--out={out}", *map(str, flags)])
        if not (out / "run.json").exists():
            return SimpleNamespace(code=code, run=None)
        run = schema.load(out / "run.json")
        return SimpleNamespace(
            code=code,
            run=run,
            out=out,
            rows=[row for row in run.measurements if row.stage != "gate"],
            cells={cell.title: cell.text for cell in run.row},
            log=(out / "log.txt").read_text(errors="replace"),
            files=sorted(str(path.relative_to(out / "files")) for path in out.glob("files/**/*") if path.is_file()),
        )

    yield go
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def on_pod(tmp_path, monkeypatch):
    """Run in place, as a pod's agent asks for, with this version of the sources."""

    def use(version):
        context = {"tree": {"version": version, "marks": str(tmp_path / "marks")}}
        (tmp_path / "context.json").write_text(json.dumps(context))
        monkeypatch.setenv("GPUBENCH_CONTEXT", str(tmp_path / "context.json"))

    use("1")
    return use
