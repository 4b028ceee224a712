"""Sections of `make timings`: a user's command, ops and KernelBench problem, from the shell, Python and the Action."""

import shlex
import sys
import time
from pathlib import Path

from tests.bench.action.runner import Job
from tests.bench.helpers import commit, kill_processes_of, make_project, write, write_pack
from tests.bench.stopwatch import row, timed
from tests.standins.github import GitHubStandIn

OPS = """\
import torch, gpubench

def halves(x): return (x / 2).exp() ** 2

@gpubench.op(reference=torch.exp, candidates=[halves], size=[1000, 1_000_000])
def exp(size): return torch.randn(size)
"""
PROBLEM = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x): return torch.relu(x)

def get_inputs(): return [torch.randn(100_000)]
def get_init_inputs(): return []
"""
CALLS = {
    "gpubench.run": "gpubench.run('local', pack='rate')",
    "gpubench.load": "[run.rows for run in gpubench.load('results')]",
    "gpubench.load and compare": "gpubench.compare(*gpubench.load('results')[-2:]).summary",
}


def own_work(desk):
    bare = desk.with_name("bare")
    write(bare, {"main.py": "print('done')"})
    for when in ("the first time", "again"):
        line = "gpubench run --stacks local -- python main.py"
        timed(bare, line, f"{line}, {when}")
    # A command uploads its whole folder, so it gets a project without the other sections' large packs.
    small = make_project(desk.with_name("small"))
    for line in ("gpubench setup", "pulumi up -s local --yes", "fab collect -- true"):
        timed(small, line, show=False)
    timed(small, "fab collect -- true", "fab collect -- true, on a pod that has the files")
    timed(small, "pulumi destroy --yes", show=False)
    write_pack(bare / "rate")
    timed(bare, "gpubench run --stacks local --pack rate --format json")
    for name, call in CALLS.items():
        timed(bare, shlex.join(["python", "-c", f"import gpubench; {call}"]), f"{name}, with Python's start", repeat=3)
    commit(bare)
    line = "gpubench run --stacks local --pack rate --against HEAD --fail-if-slower 3%"
    timed(bare, line, "gpubench run --against HEAD --fail-if-slower 3%")

    # The project's own environment has no PyTorch.
    check = f"{shlex.quote(str(Path(sys.executable).with_name('gpubench')))} check --set compile=no --pack"
    write(bare, {"ops.py": OPS, "1_relu.py": PROBLEM, "mine.py": PROBLEM.replace("class Model", "class ModelNew")})
    timed(bare, f"{check} ops.py", "gpubench check, a file of ops")
    timed(bare, f"{check} 1_relu.py --candidate mine.py", "gpubench check, a KernelBench problem")


def in_ci(desk):
    checkout, folder = desk.with_name("checkout"), desk.with_name("job")
    write_pack(checkout / "mine")
    commit(checkout)
    with GitHubStandIn() as github:
        began = time.perf_counter()
        try:
            job = Job(folder, checkout, github, {}, {"stacks": "local", "pack": "mine"}, name="push").run()
            row("the GitHub Action's steps, without its install", f"{time.perf_counter() - began:.2f} s")
        finally:
            for home in folder.glob("gpubench-*/home"):
                kill_processes_of(home)
    assert not any(job.statuses.values()), job.log
