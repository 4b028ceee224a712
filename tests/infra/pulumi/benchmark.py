"""Times preview, up and destroy through the Pulumi CLI against the instant stand-ins, and the copy home.

python -m tests.infra.pulumi.benchmark [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from gpubench.infra.rental import guard, rentals
from tests.bench.helpers import kill_processes_of, make_project
from tests.infra.support import pulumi
from tests.standins import RunPodStandIn, VastStandIn

COMMANDS = {
    "preview": ("preview", "--stack", "rtx5090"),
    "up": ("up", "--yes", "--stack", "rtx5090"),
    "destroy": ("destroy", "--yes"),
}


def time_commands(project, standin, rounds):
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, words in COMMANDS.items():
            started = time.perf_counter()
            pulumi(project, *words)
            seconds[name].append(time.perf_counter() - started)
            if name == "up":
                guard_mib = psutil.Process(guard.pid(rentals.find("rtx5090").lease)).memory_info().rss >> 20
    assert len(standin.ledger) == rounds and not standin.billing()
    seconds["up + destroy"] = list(map(sum, zip(seconds["up"], seconds["destroy"], strict=True)))
    for name, values in seconds.items():
        print(f"{standin.name:8}{name:14}median {statistics.median(values):5.2f} s, best {min(values):5.2f} s")
    print(f"{standin.name:8}the waiting guard holds {guard_mib} MiB", flush=True)


def main(rounds=5):
    with tempfile.TemporaryDirectory() as folder, RunPodStandIn() as runpod, VastStandIn() as vast:
        home = Path(folder).resolve()
        os.environ.update(
            HOME=str(home),
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            PULUMI_BACKEND_URL=f"file://{home}/.gpubench/state?create_dir=true",
            PULUMI_CONFIG_PASSPHRASE="",
            PULUMI_SKIP_UPDATE_CHECK="true",
            PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
            **runpod.env(),
            **vast.env(),
        )
        project = make_project(home / "project")
        os.chdir(project)
        try:
            pulumi(project, "stack", "init", "rtx5090")
            for standin in (runpod, vast):
                pulumi(project, "config", "set", "cloud", standin.name)
                time_commands(project, standin, rounds)
        finally:
            kill_processes_of(home)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
