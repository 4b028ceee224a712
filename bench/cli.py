"""The `gpubench` command: the same tasks as `fab`, with no fabfile."""

import sys

from invoke.program import Program

from gpubench import __version__
from gpubench.bench.tasks import namespace


class Gpubench(Program):
    def print_help(self) -> None:
        print("Usage: gpubench TASK [FLAGS]\n       gpubench TASK --help\n")
        self.list_tasks()


def main() -> None:
    argv = list(sys.argv)
    # Invoke would take `--help` for the value of a task's positional argument.
    if len(argv) == 3 and argv[2] in ("--help", "-h"):
        argv[1:] = ["--help", argv[1]]
    Gpubench(name="gpubench", binary="gpubench", version=__version__, namespace=namespace).run(argv)
