import errno
import fcntl
import hashlib
import io
import json
import os
import pathlib
import random

import msgspec
import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.config import names
from gpubench.infra.remote import ssh, uploads
from gpubench.infra.rental import download, sender, store
from gpubench.infra.rental.download import BadCopy, Receiver
from tests.bench.helpers import write
from tests.bench.relay import Relay
from tests.infra.support import STAMP, kill_guard, leave_run, on_pod
from tests.standins.fixtures import wait_for


def line(type, **fields):
    return json.dumps({"type": type, **fields}).encode() + b"\n"


def file(path, body=b"data", sha256=None):
    checksum = line("sum", sha256=sha256 or hashlib.sha256(body).hexdigest())
    return line("file", path=path, size=len(body), mtime_ns=1) + body + checksum


RUN, END = line("run", stamp=STAMP, finished=True), line("end")


class Endless(io.RawIOBase):
    def __init__(self, start, piece):
        self.pending, self.piece = start, piece

    def readable(self):
        return True

    def readinto(self, buffer):
        self.pending = self.pending or self.piece * (1 + len(buffer) // len(self.piece))
        size = min(len(buffer), len(self.pending))
        buffer[:size], self.pending = self.pending[:size], self.pending[size:]
        return size


@pytest.fixture
def receiver(tmp_path):
    return Receiver(store.create(names.new_tag("s"), "s", tmp_path), tmp_path / "results" / "s")


def written(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_names_that_a_disk_takes_for_one_are_both_kept(receiver):
    receiver.receive(io.BytesIO(RUN + END))
    folder = receiver.results / STAMP
    folder.mkdir(parents=True)
    (folder / "out").symlink_to("Out")  # what a disk that ignores letter case makes of the two
    Receiver(receiver.lease, receiver.results).receive(io.BytesIO(RUN + file("Out", b"1") + file("out", b"2") + END))
    assert (folder / "Out").read_bytes() == b"1"
    assert [path.read_bytes() for path in folder.glob("out~*")] == [b"2"]


@pytest.mark.parametrize(
    "path", ["../x", "a/../../x", "/tmp/x", "", ".", "a//b", "a\0b", "\x1b[2J", "a/" * 40 + "b", "é" * 200]
)
def test_a_pod_cannot_write_outside_its_run(receiver, tmp_path, path):
    with pytest.raises(BadCopy, match="not a plain path"):
        receiver.receive(io.BytesIO(RUN + file(path) + END))
    assert not written(tmp_path)


@pytest.mark.parametrize("stamp", ["..", "../other", "", "-rf", "a/b", "a b"])
def test_a_pod_cannot_name_a_run_outside_the_stack(receiver, stamp):
    with pytest.raises(BadCopy, match="named a run"):
        receiver.receive(io.BytesIO(line("run", stamp=stamp, finished=True) + file("x") + END))


def test_a_pod_cannot_overwrite_another_rentals_run(receiver):
    (receiver.results / STAMP).mkdir(parents=True)
    (receiver.results / STAMP / "run.json").write_text("true")
    with pytest.raises(BadCopy, match="did not come from it"):
        receiver.receive(io.BytesIO(RUN + file("run.json") + END))
    assert written(receiver.results) == {f"{STAMP}/run.json": b"true"}


def test_a_run_that_is_home_stays_as_it_is(receiver):
    receiver.receive(io.BytesIO(RUN + file("run.json", b"true") + END))
    with receiver.lease.editing():
        receiver.lease.runs[STAMP] = True
    receiver = Receiver(receiver.lease, receiver.results)
    receiver.receive(io.BytesIO(RUN + file("run.json", b"forged") + file("extra") + END))
    assert written(receiver.results) == {f"{STAMP}/run.json": b"true"}


@pytest.mark.parametrize("ending", [file("log.txt", b"second")[:-85], file("log.txt", b"second", "0" * 64) + END])
def test_a_cut_or_corrupt_file_leaves_the_earlier_copy(receiver, ending):
    try:
        receiver.receive(io.BytesIO(RUN + file("log.txt", b"first") + ending))
        assert receiver.mismatched == [f"{STAMP}/log.txt"]
    except EOFError:
        assert not ending.endswith(END)
    assert written(receiver.results) == {f"{STAMP}/log.txt": b"first"}


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"", b"\0"),
        (RUN + line("file", path="big", size=1 << 60, mtime_ns=1), b"x"),
        (RUN, file("again", b"x" * 100_000)),
        (RUN, line("left", path="x", why="y")),
        (b"", RUN),
    ],
    ids=["one line", "one file", "files", "events", "runs"],
)
def test_an_endless_stream_is_refused(receiver, start, piece, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 1 << 20)
    with pytest.raises(BadCopy):
        receiver.receive(io.BufferedReader(Endless(start, piece)))


def test_a_damaged_stream_never_stores_wrong_bytes(tmp_path):
    good, rng = RUN + file("run.json", b"A" * 40) + file("files/x", b"B" * 40) + END, random.Random(1)
    for trial in range(300):
        data, at = bytearray(good), rng.randrange(len(good))
        data[at : at + rng.choice([0, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 5]))
        receiver = Receiver(store.Lease(tag=names.new_tag("s"), stack="s"), tmp_path / str(trial))
        try:
            receiver.receive(io.BytesIO(data))
        except (BadCopy, EOFError):
            continue
    assert set(written(tmp_path).values()) == {b"A" * 40, b"B" * 40}


def test_a_run_comes_home_piece_by_piece_and_is_then_marked(local):
    local.up()
    rental, home = local.rental, local.results / STAMP
    leave_run(rental, finished=False, then="mkdir files && echo one >'files/a b é.txt'")
    with rental.connect() as connection:
        assert [run.finished for run in rental.copy_home(connection)] == [False]
        assert (home / "files" / "a b é.txt").read_text() == "one\n"
        unchanged = (home / "run.json").stat().st_ino
        on_pod(rental, f"echo RESULT >>runs/{STAMP}/log.txt; echo 0 >jobs/{STAMP}/rc")
        assert [run.finished for run in rental.copy_home(connection)] == [True]
        assert rental.copy_home(connection) == []
    assert (home / "log.txt").read_text() == "gate: PASS\nRESULT\n"
    assert (home / "run.json").stat().st_ino == unchanged
    assert rental.is_home(STAMP)
    on_pod(rental, f"test -e jobs/{STAMP}/home")


def test_a_change_that_keeps_size_and_time_is_caught_by_the_checksum(local):
    local.up()
    rental = local.rental
    leave_run(rental, finished=False)
    with rental.connect() as connection:
        rental.copy_home(connection)
        log = f"runs/{STAMP}/log.txt"
        on_pod(rental, f"echo 'gate: FAIL' >new && touch -r {log} new && mv new {log} && echo 1 >jobs/{STAMP}/rc")
        rental.copy_home(connection)
    assert (local.results / STAMP / "log.txt").read_text() == "gate: FAIL\n"


def test_links_pipes_and_what_is_past_the_limit_stay_and_are_named(local, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 1 << 20)
    local.up()
    leave_run(local.rental, then="ln -s ../../jobs link && mkfifo pipe && head -c 2000000 /dev/zero >big && echo >z")
    local.destroy()
    assert set(written(local.results / STAMP)) == {"run.json", "log.txt", "z"}
    assert all(f"{name!r} stayed on the pod" in local.output for name in ("link", "pipe", "big"))


def test_a_full_disk_at_home_sends_results_elsewhere(local, home, monkeypatch):
    local.up()
    leave_run(local.rental)
    make = pathlib.Path.mkdir

    def full(path, *arguments, **options):
        if local.results in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        return make(path, *arguments, **options)

    monkeypatch.setattr(pathlib.Path, "mkdir", full)
    local.destroy()
    assert (home / ".gpubench" / "rescued" / "local" / STAMP / "log.txt").read_text() == "gate: PASS\n"
    assert "No space left on device" in local.output


@pytest.mark.parametrize("room", [True, False])
def test_a_disk_that_is_full_everywhere_uses_the_spare_room_or_names_the_loss(local, home, monkeypatch, room):
    local.up()
    leave_run(local.rental)
    rental, lease, opened = local.rental, local.lease, pathlib.Path.open
    kill_guard(lease)
    assert (lease.folder / "spare").stat().st_size == store.SPARE_BYTES

    def full(path, mode="r", *arguments, **options):
        if mode == "wb" and (not room or (lease.folder / "spare").exists()):
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, mode, *arguments, **options)

    monkeypatch.setattr(pathlib.Path, "open", full)
    with pytest.raises(GpubenchError, match="No space left"):
        rental.connect()
    local.destroy()
    assert (local.results / STAMP / "log.txt").exists() == room
    assert ("could not copy results" in local.output, "already home" in local.output) == (not room, False)


def test_the_last_copy_survives_a_connection_that_is_cut(local):
    local.up()
    leave_run(local.rental, then="head -c 300000 /dev/urandom >z")
    lease = local.lease
    with Relay(lease.current.address.port) as relay:
        relay.cuts = [lambda: relay.received > 100_000]
        with lease.editing():
            lease.current.address = msgspec.structs.replace(lease.current.address, port=relay.port)
        local.destroy()
        assert not relay.cuts
    assert (local.results / STAMP / "z").stat().st_size == 300000
    assert "Warning" not in local.output


def test_the_last_copy_follows_a_pod_that_restarted_on_another_port(vast, stack):
    stack.up()
    leave_run(stack.rental, finished=False)
    [pod] = vast.ledger
    pod.container.port = None
    (pod.folder / "ready").unlink()
    vast.restart(pod)
    wait_for((pod.folder / "ready").exists)
    stack.destroy()
    assert '"running"' in (stack.results / STAMP / "run.json").read_text()
    assert "Brought home, unfinished" in stack.output


def test_a_command_is_bounded_in_size_and_in_time(local):
    local.up()
    with local.rental.connect() as connection, pytest.raises(GpubenchError, match="more than the limit of 1 MiB"):
        ssh.run(connection, "yes")
    with local.rental.connect() as connection, pytest.raises(ssh.Unreachable, match="took more than"):
        ssh.run(connection, "while echo .; do sleep 0.1; done", seconds=1)


def test_no_name_on_the_pod_holds_back_a_result(local):
    """A script saved with CRLF writes to `out.txt\\r`."""
    local.up()
    leave_run(local.rental, "20270102T110000Z")
    odd = r"""echo a >"$(printf 'out.txt\r')" && echo b >out.txt && echo c >"$(printf 'x\377')" """
    leave_run(local.rental, then=f"{odd} && mkdir -p {'d/' * 40} && echo >{'d/' * 40}deep")
    on_pod(local.rental, "mkdir 'runs/my notes' && echo >'runs/my notes/x'")
    local.destroy()
    home = written(local.results / STAMP)
    assert (home["out.txt%0D"], home["out.txt"], home["x%FF"]) == (b"a\n", b"b\n", b"c\n")
    assert "deep' stayed on the pod" in local.output
    assert {path.name for path in local.results.iterdir()} == {"20270102T110000Z", STAMP}


def test_the_size_limit_is_each_runs_own(local, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 1 << 20)
    local.up()
    for stamp in ("20270102T110000Z", STAMP):
        leave_run(local.rental, stamp, then="head -c 700000 /dev/zero >big")
    local.destroy()
    assert [path.stat().st_size for path in local.results.glob("*/big")] == [700_000] * 2


@pytest.mark.parametrize(("alive", "pid"), [(False, os.getpid()), (True, 1 << 30)], ids=["pid reused", "runner killed"])
def test_a_run_has_ended_when_its_lock_is_free_whatever_its_pid(tmp_path, monkeypatch, alive, pid):
    """A restarted container counts its pids from 1 again, which a stand-in's does not."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "jobs" / STAMP, {"pid": str(pid), "order.json": "{}"})
    with (tmp_path / "jobs" / STAMP / "order.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alive else fcntl.LOCK_UN)
        assert sender.finished(STAMP) == (not alive)


def test_reading_a_runs_upload_does_not_shut_out_the_run_itself(runpod, intake, stack):
    stack.up(uploadUrl=intake.url)
    leave_run(stack.rental, then="echo >raw.txt")
    wait_for(lambda: "/gpubench-rtx5090/index.txt" in intake.files)
    uploads.read_back(intake.url, stack.name, stack.results)  # as `fab logs` does while the pod does not answer
    stack.destroy()
    assert set(written(stack.results / STAMP)) == {"run.json", "log.txt", "raw.txt"}
