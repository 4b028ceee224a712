"""Downloads from a real SSH server."""

import errno
import fcntl
import json
import mmap
import os
import random
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from unittest.mock import Mock

import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.record import schema
from gpubench.infra.remote import download, index, link, losses, receiver, sender, ssh
from gpubench.infra.remote.download import Stopped, name_losses
from tests.bench.relay import Relay
from tests.infra.remote.server import through

STAMP = "20270102T120000Z"
MIB = 1 << 20
RECORD = (
    b'{"format": 1, "status": "complete", "row": [{"title": "a", "text": "1"}], "measurements": [], "later": [1.50]}'
)


class Pod:
    """One run on a pod, and its copy here."""

    def __init__(self, source, connection, results):
        self.source, self.connection, self.results = source, connection, results
        self.run, self.job = (Path(source.root, kind, STAMP) for kind in ("runs", "jobs"))
        self.copy = results / STAMP
        self.job.mkdir(parents=True)
        self.write({"run.json": RECORD, "log.txt": b"gate: PASS\n"})

    def write(self, files, mode="wb"):
        for name, body in files.items():
            (self.run / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.run / name).open(mode) as file:
                file.write(body)

    def finish(self):
        (self.job / "rc").write_text("0")

    def download(self, **how):
        usual = {"done": set(), "admit": lambda _: None, "keep_going": lambda _: True, "connection": self.connection}
        return download.download(how.pop("source", self.source), self.results, **usual | how)

    def stop_after(self, size):
        with pytest.raises(Stopped):
            self.download(keep_going=lambda progress: tree_bytes(self.results) < size)

    @property
    def record(self):
        return json.loads((self.copy / "run.json").read_bytes())


@pytest.fixture
def pod(source, connection, tmp_path):
    return Pod(source, connection, tmp_path / "results")


@pytest.fixture
def eager(monkeypatch):
    """`keep_going` is asked at every frame."""
    monkeypatch.setattr(link, "TICK_S", 1e-5)


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tree_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def noise(size):
    return random.Random(size).randbytes(size)


def test_a_pod_that_has_run_nothing_needs_no_python(source, tmp_path):
    how = {"done": set(), "admit": None, "keep_going": lambda _: True}
    report = download.download(source._replace(python="/missing"), tmp_path / "results", **how)
    assert (report.runs, report.busy) == ([], False)


def test_a_run_comes_piece_by_piece_and_is_marked_only_when_synced(pod, monkeypatch):
    synced = {}
    monkeypatch.setattr(download.files, "sync", lambda path: synced.update({path: (pod.job / "home").exists()}))
    pod.write({"files/a b é.txt": b"one", "files/empty": b""})
    report = pod.download()
    assert (report.busy, report.runs[0].finished, tree(pod.copy)) == (True, False, tree(pod.run))
    unchanged = (pod.copy / "run.json").stat().st_ino

    pod.write({"log.txt": b"RESULT\n"}, "ab")
    pod.finish()
    report = pod.download()
    assert (report.busy, report.runs) == (False, [download.RunCopy(STAMP, pod.copy, True, True, [])])
    assert tree(pod.copy) == tree(pod.run)
    assert (pod.copy / "run.json").stat().st_ino == unchanged
    assert (pod.copy / "log.txt").stat().st_mtime_ns == (pod.run / "log.txt").stat().st_mtime_ns
    assert {*pod.copy.rglob("*"), pod.copy, pod.results} <= synced.keys()
    assert not any(synced.values())
    assert os.listdir(pod.results) == [STAMP]

    (pod.job / "home").unlink()
    assert pod.download(done={STAMP}).runs == []
    assert (pod.job / "home").exists()


def test_a_pass_costs_what_changed(pod, monkeypatch):
    monkeypatch.setattr(receiver, "QUICK_CHECK_BYTES", MIB)
    pod.write({"big": noise(17 * MIB), **{f"many/{number}": b"x" for number in range(2500)}})
    pod.download()
    assert pod.download().received < 500
    pod.write({"big": b"more", "log.txt": b"more"}, "ab")
    (pod.run / "many/7").unlink()
    assert pod.download().received < 1500
    assert tree(pod.copy) == tree(pod.run)


def test_whatever_the_job_does_to_its_files_the_copy_ends_up_the_same(pod, eager):
    rng, names = random.Random(3), ["a", "b", "a/x", "a/y/z", "b/c", "d/e"]
    for _ in range(30):
        for name in rng.sample(names, 2):
            path = pod.run / name
            for parent in [each for each in path.parents if each.is_file()]:
                parent.unlink()
            shutil.rmtree(path, ignore_errors=True)
            if rng.random() < 0.25:
                path.unlink(missing_ok=True)
            else:
                pod.write({name: rng.randbytes(rng.choice([0, 9, 9, 300_000]))}, rng.choice(["wb", "ab"]))
        if rng.random() < 0.2:
            shutil.rmtree(Path(pod.source.root, "listings"), ignore_errors=True)  # as if its disk had been full
        limit = rng.choice([100, 1000, 200_000, 1 << 30])
        try:
            pod.download(keep_going=lambda progress, limit=limit: progress.received < limit)
        except Stopped:
            continue
        assert tree(pod.copy) == tree(pod.run)
    pod.finish()
    assert pod.download().runs[0].left == []
    assert tree(pod.copy) == tree(pod.run)


def test_a_change_that_no_time_shows_is_caught_at_the_end(pod, monkeypatch):
    monkeypatch.setattr(receiver, "QUICK_CHECK_BYTES", MIB)
    pod.write({"mapped": noise(17 * MIB), "damaged": b"right", "deleted": b"here"})
    with (pod.run / "mapped").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[5 * MIB] = 1
        pod.download()
        memory[5 * MIB] = 2
    (pod.copy / "damaged").write_bytes(b"wrong")
    (pod.copy / "deleted").unlink()
    (index.Index.beside(pod.copy) / "index").write_bytes(b"a power cut" * 99)
    pod.finish()
    assert pod.download().runs[0].finished
    assert tree(pod.copy) == tree(pod.run)


def test_a_transfer_that_is_cut_ten_times_resumes(pod):
    pod.write({"a-big": noise(24 * MIB), "z/summary.csv": b"1,2,3\n"})
    pod.finish()
    part = index.Index.beside(pod.copy)
    with Relay(pod.source.login.address.port) as relay:
        relay.cuts = [lambda: relay.received > 2 * MIB] * 10
        while relay.cuts:
            with pytest.raises(ssh.Unreachable):
                pod.download(source=through(pod.source, relay), connection=None)
    assert tree(pod.copy).keys() == {"run.json", "log.txt", "z/summary.csv"}
    assert not (pod.job / "home").exists()
    held = tree_bytes(part)
    assert held > MIB  # how much each cut loses in flight depends on the machine's load
    assert pod.download().received < 24 * MIB - held + MIB / 4
    assert tree(pod.copy) == tree(pod.run)


@pytest.mark.parametrize("connected", [False, True])
def test_the_caller_can_give_up_on_a_silent_pod(pod, connected):
    with Relay(pod.source.login.address.port) as relay:
        source = through(pod.source, relay)
        connection, relay.silent = ssh.connect(source.login) if connected else None, True
        with pytest.raises(Stopped):
            pod.download(source=source, connection=connection, keep_going=lambda progress: progress.silent_s < 0.3)


def test_links_are_followed_and_what_cannot_come_is_named_in_the_record(pod, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", MIB)
    (tmp_path / "weights").write_bytes(b"outside")
    pod.write({"big": bytes(2 * MIB), "d/x": b"x", "d/" * 40 + "deep": b"", "z": b"z"})
    for name, target in {"file": tmp_path / "weights", "folder": "y", "loop": "..", "dangling": "nowhere"}.items():
        (pod.run / name).symlink_to(target)
    pod.write({"y/x": b"y", "row.md": b"| a |\n\n"})
    os.mkfifo(pod.run / "pipe")
    pod.finish()
    [copy] = pod.download().runs
    assert copy.finished
    files = tree(pod.copy)
    assert files.keys() == {"run.json", "log.txt", "d/x", "z", "file", "folder/x", "y/x", "row.md"}
    assert (files["file"], files["folder/x"]) == (b"outside", b"y")
    lost = {each["path"]: each["reason"] for each in pod.record["lost"]}
    assert lost.keys() == {"big", "loop", "dangling", "pipe", "d/" * 32 + "d"}
    assert "past the limit" in lost["big"]
    assert len(copy.left) == 5
    run = schema.load(pod.copy / "run.json")
    assert (run.status, [cell.text for cell in run.row]) == ("interrupted", ["1", "interrupted"])
    assert files["row.md"].endswith(b"- Not complete: 5 of its files could not be downloaded\n")


def test_past_the_limit_of_files_the_record_and_the_smallest_come(pod, monkeypatch):
    monkeypatch.setattr(download, "MAX_FILES", 50)
    pod.write({**{f"a/{number}": b"large" for number in range(250)}, "z/summary.csv": b"1"})
    pod.finish()
    pod.download()
    assert len(tree(pod.copy)) == 50
    assert {"run.json", "log.txt", "z/summary.csv"} < tree(pod.copy).keys()
    assert sum(each["files"] for each in pod.record["lost"]) == 203
    assert len(pod.record["lost"]) == sender.MAX_NAMED + 1


def test_the_size_limit_is_each_runs_own_and_no_name_holds_back_a_result(pod, monkeypatch):
    """A script saved with CRLF writes to `out.txt\\r`."""
    monkeypatch.setattr(download, "MAX_BYTES", MIB)
    pod.write({"big": bytes(700_000), "../other/big": bytes(700_000), "../my notes/x": b""})
    pod.write({"out.txt\r": b"a", "out.txt": b"b", "x\udcff/y": b"c", "n\n": b"d", "n%0A": b"e"})
    pod.download(stop_jobs=True)
    files = tree(pod.copy)
    assert [files[name] for name in ("out.txt%0D", "out.txt", "x%FF/y", "n%0A~", "n%0A")] == [*map(str.encode, "abcde")]
    assert {path.parent.name for path in pod.results.glob("*/big")} == {*os.listdir(pod.results)} == {STAMP, "other"}


def test_names_that_a_disk_takes_for_one_are_both_kept(pod):
    index.Index.beside(pod.copy).mkdir(parents=True)
    (index.Index.beside(pod.copy) / "INDEX").touch()  # as a disk that ignores letter case shows the index
    pod.write({"Out": b"1", "out": b"2"})
    pod.finish()
    pod.download()
    assert (pod.copy / "Out").read_bytes() == b"1"
    assert [path.read_bytes() for path in pod.copy.glob("out~*")] == [b"2"]


def test_on_a_small_disk_the_small_files_come_and_the_pod_keeps_the_run(pod, monkeypatch):
    pod.write({"a-big": bytes(6 * MIB), "z": b"small"})
    pod.finish()
    usage = namedtuple("usage", "total free")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="a-big") as caught:
        patch.setattr(shutil, "disk_usage", lambda _: usage(40 * MIB, 7 * MIB - tree_bytes(pod.results)))
        pod.download()
    assert caught.value.errno == errno.ENOSPC
    assert tree(pod.copy).keys() == {"run.json", "log.txt", "z"}
    assert not (pod.job / "home").exists()
    assert pod.download().runs[0].finished
    assert tree(pod.copy) == tree(pod.run)


def test_losses_are_named_with_no_link(pod, eager, monkeypatch):
    pod.write({"checkpoint": b"earlier", "rotated": b"all that there is"})
    pod.download()
    (pod.run / "rotated").unlink()
    pod.write({"big": noise(9 * MIB), "checkpoint": noise(10 * MIB), "unseen": bytes(11 * MIB)})
    pod.stop_after(2 * MIB)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(losses, "write_whole", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        name_losses(pod.copy, "the deadline came")
    lines = name_losses(pod.copy, "the deadline came")
    files = tree(pod.copy)
    assert files.keys() == {"run.json", "log.txt", "big.partial", "checkpoint.partial", "rotated"}
    assert noise(9 * MIB).startswith(files["big.partial"])
    assert files["checkpoint.partial"] == b"earlier"
    assert [(each["path"], each["size_bytes"] >> 20, each["kept"]) for each in pod.record["lost"]] == [
        ("big", 9, "big.partial"),
        ("checkpoint", 10, "checkpoint.partial"),
        ("unseen", 11, None),
    ]
    run = schema.load(pod.copy / "run.json")
    assert (run.status, run.reason) == ("interrupted", "the deadline came")
    assert b'"later":[1.50]' in files["run.json"]
    assert "  Lost 'unseen': the deadline came" in lines
    assert os.listdir(pod.results) == [STAMP]

    name_losses(pod.copy, "the deadline came")
    assert tree(pod.copy) == files


@pytest.mark.parametrize("record", [None, b"", b"[1]", b'{"status": 3}', b"{}"])
def test_a_run_without_a_readable_record_gets_one(tmp_path, record):
    if record is not None:
        (tmp_path / "run.json").write_bytes(record)
    assert "the host vanished" in name_losses(tmp_path, "the host vanished")[0]
    assert schema.load(tmp_path / "run.json").status == "interrupted"


JOB = """
import fcntl, os, pathlib, signal, sys, time
job, run, on_term = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
def record(*_):
    run.mkdir(exist_ok=True), (run / "last").touch(), (job / "rc").touch(), sys.exit()
signal.signal(signal.SIGTERM, record if on_term == "record" else signal.SIG_IGN)
job.mkdir(exist_ok=True)
fcntl.flock(lock := open(job / "order.json", "w"), fcntl.LOCK_EX)
(job / "pid").write_text(str(os.getpid()))
print(flush=True)
time.sleep(600)
"""


def test_jobs_are_asked_to_stop_and_then_killed(pod, monkeypatch):
    monkeypatch.setattr(download, "_SENDER", download._SENDER.replace("STOP_PATIENCE_S = 12", "STOP_PATIENCE_S = 1.5"))
    jobs = []
    try:
        for stamp, on_term in ((STAMP, "ignore"), ("queued", "record")):
            command = [sys.executable, "-Sc", JOB, pod.job.with_name(stamp), pod.run.with_name(stamp), on_term]
            jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
            jobs[-1].stdout.readline()
        assert [run.finished for run in pod.download().runs] == [False]
        report = pod.download(stop_jobs=True)
        assert [job.wait(30) for job in jobs] == [-9, 0]
    finally:
        for job in jobs:
            job.kill()
            job.communicate()
    assert [(run.stamp, run.finished, run.whole) for run in report.runs] == [
        ("queued", True, True),
        (STAMP, True, False),
    ]
    assert (pod.results / "queued" / "last").exists()
    assert not report.busy


@pytest.mark.parametrize(("alive", "pid"), [(False, os.getpid()), (True, 1 << 30)], ids=["pid reused", "runner killed"])
def test_a_run_has_ended_when_its_lock_is_free_whatever_its_pid(pod, alive, pid):
    """A restarted container counts its pids from 1 again."""
    (pod.job / "pid").write_text(str(pid))
    with (pod.job / "order.json").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alive else fcntl.LOCK_UN)
        assert pod.download().runs[0].finished == (not alive)


def test_a_command_is_bounded_in_size_and_in_time(source):
    with ssh.connect(source.login) as connection, pytest.raises(GpubenchError, match="more than the limit of 1 MiB"):
        ssh.run(connection, "yes")
    with ssh.connect(source.login) as connection, pytest.raises(ssh.Unreachable, match="took more than"):
        ssh.run(connection, "while echo .; do sleep 0.1; done", seconds=0.3)
