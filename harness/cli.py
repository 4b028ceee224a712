"""`python -m harness`."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpubench.errors import GpubenchError

STARTED = time.monotonic()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m harness", description="Gated GPU measurements on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="measure a suite or a pack")
    run.add_argument("--suite", metavar="NAME", help="a built-in suite or a .toml file (default: igneum)")
    run.add_argument("--pack", metavar="NAME_OR_DIR")
    run.add_argument("--profile", metavar="quick|standard|full", help="default: standard, and quick on a CPU")
    run.add_argument("--only", metavar="CASE", help="one case, pack or stage")
    run.add_argument("--label", metavar="TEXT")
    run.add_argument("--out", metavar="DIR", type=Path, required=True)
    worker = commands.add_parser("worker", help="hash jobs from standard input")
    worker.add_argument("--serve", action="store_true", required=True)
    worker.add_argument("--pack", metavar="NAME", required=True)
    for command in (run, worker):
        command.add_argument("--backend", metavar="cuda|opencl")
        command.add_argument("--device", metavar="N", type=int, help="among the back end's devices, GPUs first")
        command.add_argument("--set", metavar="KEY=VALUE", action="extend", nargs="+", default=[])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0: it ran. 1: a gate, a check or a stage failed. 2: bad input, or no device. 130: interrupted."""
    flags = vars(_parser().parse_args(argv))
    from gpubench.harness.spec.request import Request

    try:
        flags["set"] = tuple(flags["set"])
        request = Request(**{key: flags[key] for key in Request.__struct_fields__ if key in flags})
        plan = request.plan()
        plan.validate()
        if flags["command"] == "worker":
            from gpubench.harness.mining import worker

            return worker.main(request, plan)
        from gpubench.harness.run import supervisor

        return supervisor.main(request, plan, flags["out"], STARTED)
    except (GpubenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
