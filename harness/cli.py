"""`python -m harness`."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS

STARTED = time.monotonic()


class _Once(argparse.Action):
    """argparse would keep the last value in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, flags: argparse.Namespace, value: Any, name: Any = None
    ) -> None:
        if getattr(flags, self.dest) is not None:
            parser.error(f"{name} is given twice, and takes one value")
        setattr(flags, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m harness", description="Gated GPU measurements on this machine.")
    commands = parser.add_subparsers(dest="action", required=True)
    run = commands.add_parser("run", help="measure a suite, a pack, or the command after `--`")
    worker = commands.add_parser("worker", help="hash jobs from standard input")
    for command in (run, worker):
        command.register("action", None, _Once)
    run.add_argument("--suite", metavar="NAME", help="a built-in suite or a .toml file (default: igneum)")
    run.add_argument("--pack", metavar="NAME_OR_DIR")
    run.add_argument("--profile", metavar="quick|standard|full", help="default: standard, and quick on a CPU")
    run.add_argument("--only", metavar="CASE", help="one case, pack or stage")
    run.add_argument("--label", metavar="TEXT")
    run.add_argument("--env", metavar="NAME[=VALUE]", action="append", help="a variable for set-up, build and run")
    run.add_argument("--secret", metavar="NAME", action="append", help="a variable of this shell whose value is masked")
    run.add_argument("--fetch", metavar="GLOB", action="append", help="keep only these of the files that it makes")
    run.add_argument("--include", metavar="GLOB", action="append", help="recorded only: it is for an upload")
    run.add_argument("--candidate", metavar="FILE_OR_DIR", help="for KernelBench problems")
    run.add_argument("--setup", metavar="LINE", help="run before the command")
    run.add_argument("--minutes", metavar="N", type=float, help="how long a pack's command may take")
    run.add_argument("--folder", metavar="DIR", help="where the command starts (default: here)")
    run.add_argument("--root", metavar="DIR", help="what the command sees (default: the folder's repository)")
    run.add_argument("--out", metavar="DIR", type=Path, required=True)
    worker.add_argument("--serve", action="store_true", required=True)
    worker.add_argument("--pack", metavar="NAME", required=True)
    for command in (run, worker):
        command.add_argument("--backend", metavar="|".join(BACKENDS))
        command.add_argument("--device", metavar="N", type=int, help="among the back end's devices, GPUs first")
        command.add_argument("--set", metavar="KEY=VALUE", action="extend", nargs="+", default=[])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0: it ran. 1: a gate, a check or a stage failed. 2: bad input, or no device. 130: interrupted."""
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    flags: dict[str, Any] = vars(_parser().parse_args(words[:end])) | {"command": words[end + 1 :]}
    from gpubench.harness.spec.request import Request

    try:
        if words[end:] == ["--"]:
            raise GpubenchError("The command after `--` is empty.")
        flags = {key: tuple(value) if isinstance(value, list) else value for key, value in flags.items()}
        request = Request(**{key: flags[key] for key in Request.__struct_fields__ if flags.get(key) is not None})
        plan = request.plan()
        plan.validate()
        if flags["action"] == "worker":
            from gpubench.harness.mining import worker

            return worker.main(request, plan)
        from gpubench.harness.run import supervisor

        return supervisor.main(request, plan, flags["out"], STARTED)
    except (GpubenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
