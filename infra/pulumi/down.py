"""`fab down`: every pod ends first, all at once, and Pulumi's state is cleared afterwards."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.infra.config import settings
from gpubench.infra.pricing import quotes
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.rental import reap, rentals, store
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

MAX_AT_ONCE = 64


def everything_down(only: str | None, say: Say) -> bool:
    """Returns whether nothing is left: no pod, no state and no lock."""
    known = store.everything(say)
    mine = [lease for lease in known if (lease.stack == only if only else not _is_foreign(lease))]
    ended = _each(say, [(lease.stack, partial(_end, lease)) for lease in mine])
    billing = {lease.stack for lease, done in zip(mine, ended, strict=True) if not done}
    here = [lease for lease in mine if lease.backend == store.backend()]
    project = _project(here)
    stacks = {only} if only else {lease.stack for lease in here}
    if not only:
        stacks |= pulumi_cli.unclean_stacks(project)
        if theirs := {stack for stack in stacks if pulumi_cli.is_colleagues(project, stack)}:
            say(f"Left alone, since they are a colleague's: {', '.join(sorted(theirs))}. Name one with --stack.")
        stacks -= theirs
    cleared = _each(say, [(stack, partial(_clear, project, stack)) for stack in sorted(stacks - billing)])
    damaged: list[str] = []
    known = store.everything(damaged.append)
    if billing or damaged or not all(cleared):
        return False
    # A pod whose lease and state were lost shows only in its account.
    up = reap.stacks_up(known, settings.PAID_CLOUDS)
    for problem in reap.failures(up.survey):
        say(f"Could not check for pods that have no lease here. {problem}")
    # A named stack's own lease has been proved, whatever another cloud says now.
    down = up.complete or bool(only and mine)
    if only and down and only not in up.stacks and (up.stacks or not up.complete):
        say(f"{only} is down.")
    if up.stacks:
        say(f"Still up: {', '.join(up.stacks)}. See `fab status`; `fab reap` ends any.")
    elif up.complete:
        caveat = "" if up.survey.checked else ", by its leases. No account was listed: there is no key"
        say(f"Nothing that this machine rented is billing{caveat}.")
    return down


def _is_foreign(lease: Lease) -> bool:
    return any(attempt.foreign for attempt in lease.billing)


def _end(lease: Lease, say: Say) -> None:
    had_pod = bool(lease.billing)
    cost_usd = rentals.close(lease, say)
    rentals.report(lease, say)
    if had_pod:
        say(f"Its pod is shown to be gone. It cost at most {quotes.usd(cost_usd)}.")


def _clear(project: Path, stack: str, say: Say) -> None:
    pulumi_cli.clear(project, stack, say)
    for lease in store.of_stack(stack):  # one that Pulumi's state had lost
        rentals.release(lease, say)


def _project(known: list[Lease]) -> Path:
    try:
        return settings.project_root()
    except GpubenchError:
        return settings.project_root(Path(known[0].project) if known else None)


def _each(say: Say, jobs: list[tuple[str, Callable[[Say], None]]]) -> list[bool]:
    """One stack's failure is said, and stops no other."""

    def attempt(stack: str, job: Callable[[Say], None]) -> bool:
        try:
            job(lambda text: say(f"{stack}: {text}"))
        except (GpubenchError, OSError) as error:
            say(f"{stack}: Error: {error}")
            return False
        return True

    with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
        return list(pool.map(lambda job: attempt(*job), jobs))
