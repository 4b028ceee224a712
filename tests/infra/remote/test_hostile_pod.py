"""A pod is a stranger's machine. These play its side of a download from a script of frames."""

import itertools
import json
import random
import zlib
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gpubench.infra.remote import download, link, sender, ssh
from gpubench.infra.remote.download import BadCopy, Source

STAMP = "20270102T120000Z"


def say(type, **fields):
    return sender.frame(sender.MESSAGE, zlib.compress(json.dumps({"type": type, **fields}).encode()))


def data(body):
    return sender.frame(sender.DATA, body)


def run(stamp=STAMP, finished=True):
    return say("run", stamp=stamp, finished=finished, whole=True, token="", anew=True)


def listing(sizes, version=1, **how):
    changes = say("changes", files=[(path, size, version, False) for path, size in sizes.items()])
    return run(**how) + changes + say("listed", busy=False)


def small(*bodies):
    return say("small", files=[(len(body), 1) for body in bodies]) + data(b"".join(bodies))


def begin(size, keep=0):
    return say("begin", size=size, keep=keep, mtime_ns=1)


def play(results, start, again=b"", done=(), admit=lambda stamp: None):
    """The pod sends `start`, then `again` for ever."""
    pieces = itertools.chain([f"Welcome!\n{link.START}\n".encode() + start], itertools.repeat(again))
    channel = SimpleNamespace(recv=lambda size: next(pieces), send=len)
    channel.set_combine_stderr = channel.settimeout = lambda _: None
    channel.remote_chanid, channel.transport = 0, Mock()
    connection = SimpleNamespace(transport=SimpleNamespace(open_session=lambda *_: nullcontext(channel)))
    how = {"done": set(done), "admit": admit, "keep_going": lambda _: True, "connection": connection}
    return download.download(Source(None, "pod"), results, **how)


def written(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.parent.name.startswith(".download-"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    "path",
    ["../x", "a/../../x", "a/..", "/x", "", ".", "a//b", "a/", "a\0b", "a\n", "\x1b[2J", "a/" * 40 + "b", "é" * 200],
)
def test_a_pod_cannot_write_outside_its_run(tmp_path, path):
    with pytest.raises(BadCopy, match="not a plain path"):
        play(tmp_path / "results", listing({path: 4}) + small(b"data"))
    assert not written(tmp_path)


def test_a_pod_cannot_delete_what_it_did_not_send(tmp_path):
    (tmp_path / STAMP).mkdir()
    for path in (tmp_path / "other", tmp_path / STAMP / "notes"):
        path.write_bytes(b"mine")
    play(tmp_path, run() + say("changes", gone=["../other", "notes"]) + say("listed", busy=False))
    assert written(tmp_path) == {"other": b"mine", f"{STAMP}/notes": b"mine"}


@pytest.mark.parametrize("stamp", ["..", "../other", "", "-rf", "a/b", "a b", f".download-{STAMP}"])
def test_a_pod_cannot_name_a_run_outside_the_stack(tmp_path, stamp):
    with pytest.raises(BadCopy, match="named a run"):
        play(tmp_path / "results", listing({"x": 4}, stamp=stamp) + small(b"data"))
    assert not list(tmp_path.iterdir())


def test_nothing_is_written_to_a_run_that_is_not_admitted(tmp_path):
    def refuse(stamp):
        raise BadCopy("It is another rental's.")

    with pytest.raises(BadCopy, match="another rental's"):
        play(tmp_path, listing({"run.json": 4}) + small(b"data"), admit=refuse)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stamp", [STAMP, STAMP.lower()])
def test_a_run_that_is_done_stays_as_it_is(tmp_path, stamp):
    assert play(tmp_path, listing({"run.json": 4}) + small(b"true")).runs[0].finished
    with pytest.raises(BadCopy, match="may not send"):
        play(tmp_path, listing({"run.json": 6}, stamp=stamp) + small(b"forged"), done=[STAMP])
    assert written(tmp_path) == {f"{STAMP}/run.json": b"true"}


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (begin(6) + data(b"sec"), ssh.Unreachable),
        (begin(6) + data(b"sec") + say("end", change="none"), BadCopy),
        (begin(6) + data(b"seconds"), BadCopy),
        (begin(6, keep=6) + say("end", change="none"), BadCopy),
        (small(b"second").replace(b"second", b"secant"), BadCopy),
        (small(b"second", b"third"), BadCopy),
    ],
)
def test_a_cut_or_corrupt_file_leaves_the_earlier_copy(tmp_path, ending, error):
    play(tmp_path, listing({"log.txt": 5}, finished=False) + small(b"first"))
    with pytest.raises(error):
        play(tmp_path, listing({"log.txt": 6}, version=2) + ending)
    assert written(tmp_path) == {f"{STAMP}/log.txt": b"first"}


def test_a_file_that_cannot_be_stored_is_named_and_holds_back_no_other(tmp_path):
    [copy] = play(tmp_path, listing({"a": 1, "a/b": 1, "z": 1}) + small(b"1", b"2", b"3") + small(b"2")).runs
    assert copy.finished
    assert [line.rpartition(":")[0] for line in copy.left] == ["'a/b': this disk cannot store it"]
    assert written(copy.folder).keys() == {"a", "z", "run.json"}


@pytest.mark.parametrize(
    ("start", "again"),
    [
        (b"", b"\0"),
        (b"", sender.frame(sender.HEARTBEAT, b"")),
        (b"", run()),
        (b"", sender.frame(sender.MESSAGE, zlib.compress(b" " * (20 << 20)))),
        (run(), say("changes")),
        (run(), say("changes", files=[("again", 1, 1, False)] * 50)),
        (listing({"big": 2 << 20}), data(b"x")),
        (listing({"grows": 1}) + begin(1 << 40), data(b"x" * 1000)),
        (listing({"x": 1}) + begin(1), data(b"x")),
        (listing({"x": 1}) + begin(1), data(b"")),
    ],
    ids=["noise", "heartbeats", "runs", "bomb", "changes", "files", "listed size", "sent size", "data", "no data"],
)
def test_an_endless_stream_is_refused(tmp_path, start, again, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(download, "MAX_FILES", 100)
    with pytest.raises(BadCopy):
        play(tmp_path, start, again)


def test_a_damaged_stream_never_stores_wrong_bytes(tmp_path):
    large = begin(40) + data(b"B" * 40) + say("end", change="none")
    good, rng = listing({"run.json": 40, "files/x": 40}, finished=False) + small(b"A" * 40) + large, random.Random(1)
    for trial in range(200):
        stream, at = bytearray(good), rng.randrange(len(good))
        stream[at : at + rng.choice([0, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 5]))
        with suppress(BadCopy, ssh.Unreachable):
            play(tmp_path / str(trial), bytes(stream))
    stored = {(path.split("/", 2)[2], body) for path, body in written(tmp_path).items()}
    assert stored == {("run.json", b"A" * 40), ("files/x", b"B" * 40)}
