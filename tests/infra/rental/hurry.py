"""Fast-forwarding the stand-ins' clock through a wait for a host that is pulling or silent."""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

from gpubench.infra import clock
from gpubench.infra.rental import booting, store

STEP_S = 10.0


@contextlib.contextmanager
def hurried(*standins):
    """The lifecycle's limits and the ledger's bills stay as they are: only the waiting is skipped."""
    skipped_s = 0.0

    def sleep(seconds):
        nonlocal skipped_s
        pods = [pod for standin in standins for pod in standin.billing()]
        if not any(not pod.boots or pod.flaw in ("no login", "no address") for pod in pods):
            time.sleep(seconds)
            return
        skipped_s += STEP_S
        for lease in store.everything():
            lease.set(skew_s=skipped_s)

    for standin in standins:
        standin.clock = lambda: time.time() + skipped_s
    fast = SimpleNamespace(**vars(clock) | {"sleep": sleep, "monotonic": lambda: time.monotonic() + skipped_s})
    with mock.patch.object(booting, "clock", fast):
        yield
