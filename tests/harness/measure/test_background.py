import os
import threading

import pytest

from gpubench.harness.measure import background


def nothing():
    pass


def test_a_pause_waits_for_what_runs_and_holds_back_the_rest_unless_it_is_asked_for():
    began, go, done = threading.Event(), threading.Event(), []
    background.start(lambda: (began.set(), go.wait(), done.append("running")))
    began.wait()
    threading.Timer(0.05, go.set).start()
    with background.paused(nothing):
        assert done == ["running"]
        background.start(lambda: done.append("held"))
        asked = background.start(lambda: done.append("asked") or threading.current_thread())
        assert asked.result() is asked.result() is threading.current_thread()
        assert done == ["running", "asked"]
    background.finish(nothing)
    assert done == ["running", "asked", "held"]


def test_work_that_hangs_is_waited_for_only_once(monkeypatch):
    background.finish(nothing)
    began, go = threading.Event(), threading.Event()
    hung = background.start(lambda: (began.set(), go.wait()))
    began.wait()
    for patience_s in (0.01, 3600):
        monkeypatch.setattr(background, "PATIENCE_S", patience_s)
        with background.paused(nothing):
            pass
    go.set()
    assert hung.result() == (None, True)


@pytest.mark.parametrize(("cores", "elsewhere"), [(2, False), (8, True)])
def test_a_call_ahead_is_made_once_and_raises_where_it_is_needed(monkeypatch, cores, elsewhere):
    monkeypatch.setattr(background, "cores", lambda: cores)
    monkeypatch.setattr(background, "_ahead", {})
    for call in ((os.getpid,), (os.urandom, 16), (int, "x"), (os.write, 1, b"noise")):
        background.ahead(*call)
    assert (background.result(os.getpid) != os.getpid()) is elsewhere
    assert background.result(os.urandom, 16) == background.result(os.urandom, 16)
    assert background.result(os.urandom, 17) != background.result(os.urandom, 17)
    assert background.result(os.write, 1, b"noise") == 5
    with pytest.raises(ValueError, match="invalid literal"):
        background.result(int, "x")
