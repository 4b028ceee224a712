"""Where `pulumi destroy` never reached our provider, a pod may still bill. This ends it, or says so."""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.infra.config import projects, tools
from gpubench.infra.pulumi import process
from gpubench.infra.rental import store
from gpubench.infra.rental.events import Reason
from gpubench.text import printable

# Exit statuses that replace the CLI's. Any other leaves it, so that a fault here changes nothing.
SUCCEED, FAIL = 10, 11
FULL_BYTES = 1 << 20
_VERBS = ("destroy", "down", "dn")
_PARTIAL = ("--preview-only", "--help", "-h", "--target", "-t", "--exclude", "-x")


def main(words: list[str]) -> int:
    """`words` are the CLI's exit status or `full`, the tags that had a pod before, its folder and its arguments."""
    verdict = 0
    try:
        if words:
            verdict = _judge(words[0], words[1].split(), Path(words[2]), words[3:])
    except GpubenchError as error:
        _warn(f"error: {error}")
        verdict = FAIL
    if stacks := sorted(store.billing_stacks(_warn)):
        _warn(
            f"Warning: not destroyed, and still billing: {', '.join(stacks)}. See `fab status`; `fab down` ends yours."
        )
    return verdict


def _judge(outcome: str, tags: list[str], folder: Path, arguments: list[str]) -> int:
    if disk_is_full := outcome == "full":
        _warn(f"The disk of {store.home()} is too full for Pulumi.")
    flags = _flags(arguments)
    here = (folder / flags.cwd).resolve()
    project = projects.find(here)
    # The wrapper goes by a word anywhere in the line, as in `help destroy`, and serves other Pulumi programs too.
    nearest = next((each for each in (here, *here.parents) if _has_project_file(each)), None)
    if flags.verb not in _VERBS or nearest != project:
        return 0
    billing = [lease for lease in store.of_project(project) if lease.tag in tags and lease.billing]
    if not billing or any(word.startswith(_PARTIAL) for word in arguments):
        return 0
    tools.use_projects_programs(project)
    if outcome not in ("0", "full"):
        return 0
    stack = (flags.stack or process.run(project, "stack", "--show-name")).strip().rpartition("/")[2]
    if not (meant := [lease for lease in billing if lease.stack == stack]):
        ended_nothing = all((store.root() / tag).exists() for tag in tags)
        if flags.stack or disk_is_full or not ended_nothing:
            return 0
        raise GpubenchError(f"The selected stack, {stack}, had no pod. Name one: pulumi destroy -s {billing[0].stack}")
    if disk_is_full and not (flags.yes or _agrees(f"End the pod of {stack} without Pulumi?")):
        return 0
    _warn(f"{'The pod' if disk_is_full else 'The state had lost the pod, so it'} is ended directly.")
    _end(project, stack, meant)
    return SUCCEED


def _end(project: Path, stack: str, leases: list[store.Lease]) -> None:
    from gpubench.infra.pricing.quotes import usd
    from gpubench.infra.pulumi import cli
    from gpubench.infra.rental import rentals

    for lease in leases:
        rentals.close(lease, Reason.DESTROYED, _warn)
        rentals.report(lease, _warn)
        lease.free_spare_room()
        _warn(f"Billing has stopped: the pod of {stack} is shown to be gone. It cost at most {usd(lease.spent_usd())}.")
        tools.rewrite_table(lease.results.parent)
    if shutil.disk_usage(store.home()).free < FULL_BYTES:
        raise GpubenchError("Pulumi's state still names it. Once there is room, `fab down` clears that.")
    cli.clear(project, stack, _warn)
    for lease in store.of_stack(stack, project):
        rentals.release(lease, _warn)


def _has_project_file(folder: Path) -> bool:
    return any((folder / f"Pulumi.{suffix}").exists() for suffix in ("yaml", "yml", "json"))


def _flags(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-s", "--stack")
    parser.add_argument("-C", "--cwd", default=".")
    parser.add_argument("-y", "--yes", action="store_true")
    parser.add_argument("-f", action="store_true")  # so that `-fy` is understood
    parser.add_argument("-v", "--verbose", "--color", "--tracing", "--profiling")  # their values are not the verb
    flags, rest = parser.parse_known_args([word.removesuffix("=true") for word in arguments])
    flags.verb = next((word for word in rest if not word.startswith("-")), None)
    return flags


def _agrees(question: str) -> bool:
    with contextlib.suppress(EOFError):
        return sys.stdin.isatty() and input(f"{question} [y/N] ").strip().casefold() in ("y", "yes")
    return False


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not stop the end
        print(printable(text), file=sys.stderr)
