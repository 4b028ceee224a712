"""Run both stand-ins until Ctrl-C: paste the printed lines into another terminal, and rent there for nothing."""

import argparse
import contextlib
import signal
import sys
import time

from tests.standins import Intake, RunPodStandIn, VastStandIn
from tests.standins.cloud import FLAWS

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "flaws", nargs="*", metavar="FLAW", help=f"what is wrong with each cloud's first hosts: {list(FLAWS)}"
)
flaws = parser.parse_args().flaws
with RunPodStandIn() as runpod, VastStandIn() as vast, Intake() as intake, contextlib.suppress(KeyboardInterrupt):
    runpod.flaws, vast.flaws = list(flaws), list(flaws)
    # These pods are this machine, so they use this Python rather than install one.
    for name, value in (runpod.env() | vast.env() | intake.env() | {"GPUBENCH_POD_PYTHON": sys.executable}).items():
        print(f"export {name}='{value}'")
    print(f"# uploadUrl: {intake.url}", flush=True)
    shown = {}
    while True:
        for cloud in (runpod, vast):
            for rental in cloud.ledger:
                state = "billing" if rental.ended is None else f"ended by {rental.ended_by}"
                if shown.get(rental.id) != state:
                    print(f"# {cloud.name} {rental.name}: {state}, ${cloud.spent_usd([rental]):.4f}", flush=True)
                shown[rental.id] = state
        time.sleep(0.5)
