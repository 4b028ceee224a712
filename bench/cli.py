"""The `gpubench` command: the same tasks as `fab`, with no fabfile."""

from invoke.program import Program

from gpubench import __version__
from gpubench.bench.commands import parser
from gpubench.bench.tasks import namespace


class Gpubench(Program):
    parse_tasks = parser.parse_tasks

    def print_help(self) -> None:
        print(
            "Usage: gpubench TASK [FLAGS]\n       gpubench run --stacks CARDS -- COMMAND\n       gpubench TASK --help\n"
        )
        self.list_tasks()


def main() -> None:
    Gpubench(name="gpubench", binary="gpubench", version=__version__, namespace=namespace).run()
