"""What the loop concludes from a download that is slow, cut off or held up."""

import json
import socket

import pytest
from msgspec.structs import replace

from gpubench.infra import clock
from gpubench.infra.clouds.runpod import RunPod
from gpubench.infra.remote import download
from gpubench.infra.rental import ending, guard, listings, locks, results, state
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.reconcile import Reconciler
from tests.infra.support import STAMP, alter, leave_run, on_pod


@pytest.fixture
def rental(runpod, stack, monkeypatch):
    monkeypatch.setattr(guard, "ensure", lambda lease: False)
    stack.up()
    return stack.rental


def test_only_a_link_that_stays_slow_stops_a_job_early(rental, monkeypatch):
    now = clock.monotonic()
    monkeypatch.setattr(clock, "monotonic", lambda: now)

    def phase_after(*stretches):
        """Of a download of 4 GB and 200,000 files. Each stretch is seconds, bytes a second and files a second."""

        def fetch(lease, pod, keep_going, *_):
            nonlocal now
            received, files_left = 0, 200_000
            for seconds, size, files in stretches:
                for _ in range(seconds):
                    now, received, files_left = now + 1, received + size, files_left - files
                    keep_going(download.Progress(received, 4 * 10**9 - received, files_left, 0))
            raise download.Stopped

        monkeypatch.setattr(results, "fetch", fetch)
        Reconciler(rental.lease, print).attempt(rental.attempt, state.Action.DOWNLOAD)
        return rental.attempt.phase

    assert phase_after((40, 100_000, 5000), (10, 10**8, 0)) is state.Phase.READY  # the small files come first
    assert phase_after((10, 100_000, 0), (30, 10**8, 0)) is state.Phase.READY  # a slow start
    assert phase_after((40, 100_000, 0)) is state.Phase.DRAINING


def test_a_run_whose_job_died_says_so_and_one_that_never_started_holds_up_no_other(rental, stack):
    failed = "20270102T110000Z"
    on_pod(rental, f"mkdir -p runs/{failed} jobs/{failed}; echo 2 | tee runs/{failed}/setup.txt >jobs/{failed}/rc")
    rental.download(None, print)
    leave_run(rental, finished=False)
    on_pod(rental, f"kill -9 $(cat jobs/{STAMP}/pid)")
    (rental.lease.folder / "lease.json").write_text("{")
    stack.destroy()
    record = json.loads((stack.results / STAMP / "run.json").read_text())
    assert (record["status"], record["reason"]) == ("interrupted", results.JOB_DIED)


def test_a_pod_is_reached_at_whichever_of_its_addresses_works(rental, monkeypatch):
    works, get = rental.attempt.address, RunPod.get
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        blocked = replace(works, port=closed.getsockname()[1])
        monkeypatch.setattr(RunPod, "get", lambda *words: replace(get(*words), addresses=(blocked, works)))
        for address in (blocked, None):
            alter(rental.lease, address=address)
            assert listings.relocate(rental.lease, rental.attempt)
            assert rental.attempt.address == works


def test_a_download_that_a_suspended_process_holds_up_is_named(rental, stack, monkeypatch):
    monkeypatch.setattr(ending, "QUIET_S", 0)
    monkeypatch.setattr(ending, "PROGRESS_S", 0)
    ending.wish(rental.lease, Reason.DESTROYED)
    reconciler, meter = Reconciler(rental.lease, print), ending.Meter(rental.lease, stack.said.append)
    with locks.held(rental.lease.folder / results.LOCK):
        reconciler.attempt(rental.attempt, state.Action.DRAIN)
    meter.show(reconciler)
    assert "suspended" not in stack.output  # it may be the guard, at work
    meter.show(reconciler)
    assert "suspended" in stack.output
