"""The upload, the environment and the secrets, on real pods."""

import json
import os
import random
import string
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpubench.bench.bundle import workload
from gpubench.bench.run import collect
from gpubench.bench.run.upload import Upload
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from tests.bench.helpers import commit, finish, start, write
from tests.bench.pod.wheels import wheel
from tests.standins.fixtures import wait_for


class Terminal:
    def __init__(self, desk, rental, monkeypatch):
        self.desk, self.rental, self.folder = desk, rental, desk.parent / "my work"
        stream = Upload.stream

        def counted(upload, *arguments):
            for block in stream(upload, *arguments):
                self.sent += len(block)
                yield block

        monkeypatch.setattr(Upload, "stream", counted)

    def run(self, *command, ref=None, **flags):
        """What the command printed."""
        self.sent, self.said, shown = 0, [], []
        with workload.prepared(Request(command=command, folder=str(self.folder), **flags), self.desk, ref) as work:
            self.result = collect.Collector(self.rental, work, self.said.append, shown.append).collect()
        return [line[2:] for line in "\n".join(shown).splitlines() if line.startswith("| ")]


def test_only_what_changed_is_sent_and_each_version_has_its_own_packages(desk, rent, tmp_path, monkeypatch):
    for version in "12":
        wheel(tmp_path, "gadget", version)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("UV_INDEX_OURS_PASSWORD", "open sesame")
    terminal = Terminal(desk, rent(), monkeypatch)
    assert "sesame" not in (terminal.rental.lease.folder / "sshd_config").read_text()
    pod = Path(terminal.rental.root)
    # A job that the first release ran.
    old = {"order.json": json.dumps({"bundle": "ab", "packages": {}, "seconds": 60}), "rc": "0", "home": ""}
    write(pod / "jobs" / "20270101T000000Z", old)
    data = random.Random(1).randbytes(600_000).hex()
    write(terminal.folder, {"requirements.txt": "gadget==1", "data": data, "old.txt": ""})
    commit(terminal.folder)
    line = 'gadget gadget; echo *.txt; echo x >>"$GPUBENCH_CACHE/runs"; wc -l <"$GPUBENCH_CACHE/runs"'
    daemon = "; setsid env -i sh -c 'echo $$ >pid; exec sleep 600' & until [ -s pid ]; do :; done"

    assert terminal.run(line + daemon) == ["1", "old.txt requirements.txt", "1"]
    assert terminal.sent > 600_000
    assert not psutil.pid_exists(int((pod / "code" / "pid").read_text()))
    assert (pod / "code" / "data").read_text() == data

    write(terminal.folder, {"requirements.txt": "gadget==2"})
    (terminal.folder / "old.txt").unlink()
    assert terminal.run(line) == ["2", "requirements.txt", "2"]
    assert terminal.sent < 10_000

    max((pod / "pieces").iterdir(), key=lambda path: path.stat().st_size).unlink()
    assert terminal.run(line, ref="HEAD") == ["1", "old.txt requirements.txt", "3"]
    assert (terminal.said, 10_000 < terminal.sent < 100_000) == ([], True)

    write(terminal.folder, {"requirements.txt": "absent-from-everywhere"})
    assert (terminal.run(line), terminal.result.rc, terminal.result.run) == ([], 2, None)
    assert "absent-from-everywhere" in terminal.result.problem
    assert terminal.result.problem in (terminal.result.folder / "setup.txt").read_text()


def test_a_full_disk_on_the_pod_is_named_and_the_upload_goes_on_afterwards(desk, rent, monkeypatch):
    terminal = Terminal(desk, rent(), monkeypatch)
    write(terminal.folder, {"data": os.urandom(1_500_000).hex()})
    write(pod := Path(terminal.rental.root), {"env.sh": "ulimit -f 40"})
    with pytest.raises(GpubenchError, match=r"could not run it: .*File too large"):
        terminal.run("wc -c <data")
    (pod / "env.sh").unlink()
    assert terminal.run("wc -c <data") == ["3000000"]


JOB = """\
import os, pathlib, sys, time
for name in ("HF_TOKEN", "DB_PASSWORD", "WANDB_API_KEY"):
    value = os.environ[name]
    for part in (f"{name} ", value[:9], value[9:], f" {value[::-1]}\\n"):
        print(part, end="", flush=True, file=sys.stderr)
        time.sleep(0.05)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
pathlib.Path(os.environ["GPUBENCH_OUT"], "careless.txt").write_text(os.environ["HF_TOKEN"])
raise SystemExit(os.environ["DB_PASSWORD"])
"""


def test_a_planted_token_is_found_nowhere(desk, rent, runpod, intake, tmp_path, home):
    tokens = ["".join(random.Random(seed).choices(string.ascii_letters, k=24)) for seed in range(3)]
    rental = rent("rtx4090", uploadUrl=intake.url)
    write(desk, {"job.py": JOB, "notes.txt": f"remember {tokens[0]}"})
    flags = ["--secret", "HF_TOKEN", "--env", "DB_PASSWORD", "--set", f"WANDB_API_KEY={tokens[2]}"]
    env = os.environ | {"HF_TOKEN": tokens[0], "DB_PASSWORD": tokens[1]}
    client = start(desk, "gpubench", "collect", *flags, "--", "python", "job.py", tmp_path / "go", env=env)
    output = ""
    while tokens[2][::-1] not in output:
        output += (line := client.stdout.readline())
        assert line, output
    arguments = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            arguments += process.cmdline() if process.pid != client.pid else []
    (tmp_path / "go").touch()
    output += client.stdout.read() + finish(client, 1)
    output += finish(start(desk, "gpubench", "report"))
    wait_for(lambda: list(Path(rental.root).glob("jobs/*/uploaded")))

    assert all(f"*** {token[::-1]}" in output for token in tokens)
    assert "notes.txt holds the value of HF_TOKEN" in output
    assert "the job wrote the value of HF_TOKEN into files/careless.txt" in output
    places = {"the terminal": output.encode(), "arguments": os.fsencode(" ".join(arguments)), **intake.files}
    for folder in (desk, home, runpod.ledger[0].container.folder):
        for top, _, names in os.walk(folder):
            for path in (Path(top, name) for name in names):
                with suppress(FileNotFoundError):
                    places[path] = path.read_bytes() if path.is_file() else b""
    found = {Path(place).name for place, data in places.items() if any(token.encode() in data for token in tokens)}
    assert found == {"notes.txt", "careless.txt"}
    assert not list(Path(rental.root).rglob("notes.txt"))
