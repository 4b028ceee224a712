"""Seeded `fab run`s on the stand-ins, where a third of the hosts are bad.

    python -m tests.infra.rental.bad_hosts [RUNS [FIRST_SEED]]

The command, the lifecycle, the guard, SSH, the start script, the harness and the download are real. Waits for a host
are fast-forwarded, and nine runs in ten call the Pulumi resources directly rather than through the engine.
"""

import contextlib
import io
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from gpubench.bench.cli import Gpubench
from gpubench.bench.tasks import namespace
from gpubench.infra.clouds import runpod as runpod_module
from gpubench.infra.pulumi import cli
from gpubench.infra.rental import rentals, store
from tests.bench.helpers import kill_processes_of, make_project, rates, records, write_pack
from tests.conftest import home_env
from tests.infra.rental.hurry import hurried
from tests.infra.support import Stack
from tests.standins import RunPodStandIn, VastStandIn
from tests.standins.cloud import FLAWS

HARMLESS = ("power cap", "slow pull", "launcher")
BAD = [flaw for flaw in FLAWS if flaw not in HARMLESS]
STACKS = {"rtx4090": 0.74, "l40s": 1.0, "h100:2": 7.0, "b200": 10.0}  # and about what an hour can cost


def rehearse(seed, folder):
    """How the run ended, the flaws of the hosts that it ended early, and what is wrong with that."""
    rng = random.Random(seed)
    stack, hours, with_keys = rng.choice(list(STACKS)), rng.choice([0.15, 0.5, 1, 1]), rng.choice(["r", "v", "rv"])
    budget_usd = round(STACKS[stack] * hours, 2)

    def flaw_of(pod):
        host = random.Random(f"{seed} {pod.request.get('host', {}).get('machine_id', pod.id)}")
        return host.choice(BAD) if host.random() < 1 / 3 else host.choice([*HARMLESS, *[None] * 9])

    project = make_project(folder / "project")
    write_pack(project / "mine", top="minutes = 1")
    with RunPodStandIn() as runpod, VastStandIn() as vast:
        runpod.flaw_of = vast.flaw_of = flaw_of
        env = runpod.env() | vast.env() | home_env(folder) | {"GPUBENCH_POD_PYTHON": sys.executable}
        env |= {name: "" for name in ("RUNPOD_API_KEY", "VAST_API_KEY") if name[0].lower() not in with_keys}
        engine = contextlib.nullcontext() if seed % 10 == 0 else _without_engine()
        with mock.patch.dict(os.environ, env), hurried(runpod, vast), engine:
            try:
                status, output = _fab_run(project, "--stacks", stack, "--budget", str(budget_usd))
                left = [*runpod.billing(), *vast.billing(), *(lease for lease in store.everything() if lease.billing)]
            finally:
                kill_processes_of(folder)
        pods, spent_usd = runpod.ledger + vast.ledger, runpod.spent_usd() + vast.spent_usd()
        measured = [(run.rental["cloud"], run.rental["pod_id"]) for run in records(project) if rates(run) == [42]]
        on_flaws = [{"runpod": runpod, "vast": vast}[cloud].find(pod_id).flaw for cloud, pod_id in measured]
        ending = "a row" if measured else "no stock" if status == 6 else "no budget" if "budget" in output else None
        faults = {
            "it neither measured nor said why": not ending or "None of" in output or bool(status) == bool(measured),
            "it measured on a bad host": any(flaw in BAD for flaw in on_flaws),
            "it gave up a good host": any(pod.flaw in (None, "power cap", "launcher") for pod in pods) > bool(measured),
            f"it spent ${spent_usd:.3f} of ${budget_usd}": spent_usd > budget_usd,
            "it left a pod": bool(left),
            f"the stand-ins object: {runpod.violations + vast.violations}": runpod.violations + vast.violations,
        }
    problems = [f"seed {seed}: {fault}\n{output}" for fault, holds in faults.items() if holds]
    return ending, [pod.flaw for pod in pods if pod.flaw in BAD], spent_usd / budget_usd, problems


def _fab_run(project, *flags):
    output, before = io.StringIO(), Path.cwd()
    os.chdir(project)
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            Gpubench(namespace=namespace).run(["gpubench", "run", "--pack", "mine", "--yes", *flags])
    except SystemExit as exit:
        return exit.code, output.getvalue()
    finally:
        os.chdir(before)
    return 0, output.getvalue()


def _without_engine():
    stacks = []

    def up(project, name, say, overrides, stop):
        stacks.append(stack := Stack(project, name))
        stack.leases.say = stack.pods.say = say
        stack.up(**overrides)
        return rentals.find(name, project)

    return mock.patch.multiple(cli, up=up, clear=lambda *_: stacks and stacks.pop().destroy())


def main(runs=200, first_seed=0):
    endings, flaws, most, problems, started = Counter(), Counter(), 0.0, [], time.monotonic()
    os.environ |= {"PULUMI_CONFIG_PASSPHRASE": "", "PULUMI_SKIP_UPDATE_CHECK": "true"}
    for seed in range(first_seed, first_seed + runs):
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(runpod_module, "LOG_WAIT_S", 0.1):
            ending, met, share, found = rehearse(seed, Path(folder))
        endings[ending] += 1
        flaws.update(met)
        most, problems = max(most, share), problems + found
        print(f"seed {seed}: {ending}, after {met or 'no bad host'}", *found, sep="\n", flush=True)
    print(f"{runs} runs in {time.monotonic() - started:.0f} s ended with {dict(endings)}.")
    print(f"{flaws.total()} bad hosts: {dict(flaws)}. The dearest run spent {most:.0%} of its budget.")
    print(f"{len(problems)} problems.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
