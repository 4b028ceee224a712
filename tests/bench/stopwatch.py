"""Timing a command as a terminal would run it."""

import resource
import shlex
import statistics
import subprocess
import time

from tests.bench.helpers import finish, start


def row(what, figure, note=""):
    print(f"{what:<66}{figure:>10}  {note}", flush=True)


def timed(folder, line, what=None, repeat=1, typed=None, show=True):
    """The median wall time. CPU time counts only the processes that the command waited for."""
    walls, before = [], resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in range(repeat):
        began = time.perf_counter()
        finish(start(folder, *shlex.split(line), stdin=subprocess.PIPE), typed=typed)
        walls.append(time.perf_counter() - began)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / repeat
    if show:
        row(what or line, f"{statistics.median(walls):.2f} s", f"{cpu_s:.2f} s of CPU")
    return statistics.median(walls)
