"""The tasks about what is rented: status, logs, ssh, extend, down, reap and selfcheck."""

from __future__ import annotations

import sys
from contextlib import nullcontext, redirect_stdout
from typing import TYPE_CHECKING

from invoke.context import Context

from gpubench.bench.commands.task import ExitCode, chosen_stack, confirm, say, task
from gpubench.errors import GpubenchError
from gpubench.text import printable

if TYPE_CHECKING:
    pass

STACK_HELP = "The stack (default: the only one that is up)."
YES_HELP = "Do not ask."


@task
def status(c: Context) -> int:
    """Show what is billing, at what rate, and until when."""
    from gpubench.bench.commands import money_tables

    return ExitCode.OK if money_tables.show_status(_warn) else ExitCode.ERROR


@task(help={"stack": STACK_HELP, "follow": "Go on printing until the run ends."})
def logs(c: Context, stack: str = "", follow: bool = False) -> None:
    """Print a stack's latest log: from its pod, or else from its uploads or from results/."""
    from gpubench.infra.config import settings
    from gpubench.infra.rental import logs

    for line in logs.lines(settings.project_root(), chosen_stack(stack), _warn, follow):
        print(printable(line), flush=follow)


@task(help={"stack": STACK_HELP, "command": "Run this instead of a shell."})
def ssh(c: Context, stack: str = "", command: str = "") -> int:
    """Log in to a stack's pod."""
    import subprocess

    from gpubench.infra.rental import rentals

    rental = rentals.find(chosen_stack(stack))
    rental.connect().close()  # for our own explanation of a pod that has gone or moved
    # A pod that is draining may be entered too, to save by hand what cannot be stored here.
    with rental.in_use() if rental.attempt.ready else nullcontext():
        return subprocess.call(rental.ssh_command(command or None, in_code=True))


@task(
    help={
        "stack": STACK_HELP,
        "minutes": "How much later the pod ends (default: 15).",
        "budget": "A new budget in USD for this rental, if the present one cannot pay for that.",
    }
)
def extend(c: Context, stack: str = "", minutes: str = "15", budget: str = "") -> None:
    """Move a pod's deadline, for the watchdog, the guard and reap alike."""
    from gpubench.infra import clock
    from gpubench.infra.config import settings
    from gpubench.infra.pricing import quotes
    from gpubench.infra.rental import deadlines, rentals

    seconds = 60 * settings.number("maxMinutes", minutes, flag="--minutes")
    budget_usd = settings.number("budgetUsd", budget, flag="--budget") if budget else None
    rental = rentals.find(chosen_stack(stack))
    rental.connect().close()
    deadlines.extend(rental.lease, rental.attempt, seconds, budget_usd)
    left_s = rental.seconds_left()
    worst = rental.cost_usd() + quotes.cost(rental.attempt.usd_per_hour, 0, left_s + quotes.RESERVE_S)
    say(
        f"{rental.stack} now ends at {clock.moment(rental.attempt.deadline)}, in {clock.duration(left_s)}, "
        f"having cost at most {quotes.usd(worst)}."
    )
    if rental.idle_s:
        say(f"It still ends sooner if it is idle for {clock.duration(rental.idle_s)} with every result safe.")


@task(
    help={
        "stack": "Only this stack (default: every stack that this machine brought up).",
        "forget": "With --stack: take your word that its pod is gone, when the key that rented it is lost.",
        "yes": "Do not ask before --forget.",
    }
)
def down(c: Context, stack: str = "", forget: bool = False, yes: bool = False) -> int:
    """Download results, end every pod now, prove it, and clear Pulumi's state and any dead process's lock."""
    from gpubench.bench.results.folder import write_results_md
    from gpubench.infra.pulumi import down as teardown
    from gpubench.infra.rental import rentals, store

    name = chosen_stack(stack) if stack else None
    if forget:
        if not name:
            raise GpubenchError("--forget needs --stack.")
        confirm(f"Nothing will check that the pod of {name} has stopped billing. Is it gone from the console?", yes)
        for lease in store.of_stack(name):
            rentals.forget(lease)
    folders = {lease.results.parent for lease in store.everything() if lease.billing}
    clean = teardown.everything_down(name, say)
    for folder in (folder for folder in folders if folder.is_dir()):
        write_results_md(folder)
    return ExitCode.OK if clean else ExitCode.ERROR


@task(help={"expired": "Only pods that are past their deadline. Spares a colleague's live run.", "yes": YES_HELP})
def reap(c: Context, expired: bool = False, yes: bool = False) -> int:
    """List our pods in every account that there is a key for, and end them. Needs no state."""
    from gpubench.bench.commands import money_tables
    from gpubench.infra.rental import reap as reaping
    from gpubench.infra.rental import store

    survey = reaping.survey(store.everything(_warn))
    if not survey.checked:
        raise GpubenchError(" ".join(["Could not check any account.", *map(str, survey.problems)]))
    money_tables.show_pods(survey.found)
    for problem in survey.problems:
        _warn(f"Not checked: {problem}")
    accounts = " or ".join(survey.checked)
    if targets := [found for found in survey.found if found.expired or not expired]:
        live = sum(not found.expired for found in targets)
        confirm(f"End {len(targets)} of these{f', {live} before the deadline' if live else ''}?", yes)
        reaping.reap(targets, say)
        say(f"Ended, and no longer listed: {', '.join(found.pod.name for found in targets)}.")
    else:
        say(f"No pod of ours on {accounts}{' is past its deadline' if survey.found else ''}.")
    return ExitCode.ERROR if reaping.failures(survey) else ExitCode.OK


@task(
    help={
        "cloud": "runpod or vast.",
        "stack": "The stack whose card and settings to use (default: rtx3090).",
        "yes": YES_HELP,
    }
)
def selfcheck(c: Context, cloud: str = "", stack: str = "rtx3090", yes: bool = False) -> int:
    """Try what gpubench assumes about a cloud on your own account, for a few cents."""
    from gpubench.infra.config import settings
    from gpubench.infra.pricing import market, quotes
    from gpubench.infra.rental import selfcheck

    project = settings.project_root()
    chosen = settings.load(project, stack, {"cloud": cloud or settings.PAID_CLOUDS, "maxMinutes": 15, "runMinutes": 2})
    if len(chosen.cloud) != 1 or chosen.free:
        raise GpubenchError("Name one cloud: --cloud runpod or --cloud vast.")
    quoted = market.quote(project, chosen)
    confirm(f"Rent two pods, the first for a few seconds? {quotes.describe(quoted)}.", yes)
    held = True
    for verdict in selfcheck.check(project, chosen, _warn):
        say(f"{'ok    ' if verdict.held else 'FAILED'} {verdict.assumption}: {verdict.evidence}")
        held &= verdict.held
    say("Both pods are shown to be gone.")
    return ExitCode.OK if held else ExitCode.FAILED


def _warn(text: str) -> None:
    with redirect_stdout(sys.stderr):
        say(text)
