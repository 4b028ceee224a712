"""`fab down`: every pod ends first, all at once, and Pulumi's state is cleared afterwards."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.infra.config import projects, settings
from gpubench.infra.pricing import quotes
from gpubench.infra.pulumi import cli as pulumi_cli
from gpubench.infra.rental import reap, rentals, store
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

MAX_AT_ONCE = 64


def everything_down(only: str | None, say: Say) -> bool:
    """Returns whether nothing is left: no pod, no state and no lock."""
    known = store.everything(say)
    project = projects.find()
    mine = _named(known, only, project) if only else [lease for lease in known if not _is_foreign(lease)]
    ended = _each(say, [(lease.stack, partial(_end, lease)) for lease in mine])
    billing = {lease.stack for lease, done in zip(mine, ended, strict=True) if not done}
    stacks = {(_project_of(lease, project), lease.stack) for lease in mine if lease.backend == store.backend()}
    if _can_run_pulumi(project):
        unclean = {only} if only else pulumi_cli.unclean_stacks(project)
        if not only and (theirs := {stack for stack in unclean - billing if pulumi_cli.is_colleagues(project, stack)}):
            say(f"Left alone, since they are a colleague's: {', '.join(sorted(theirs))}. Name one with --stack.")
            stacks, unclean = stacks - {(project, stack) for stack in theirs}, unclean - theirs
        stacks |= {(project, stack) for stack in unclean - {stack for _, stack in stacks}}
    jobs = [(stack, partial(_clear, place, stack, mine)) for place, stack in sorted(stacks) if stack not in billing]
    cleared = _each(say, jobs)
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


def _named(known: list[Lease], stack: str, project: Path) -> list[Lease]:
    """The project's own, or else those that no project can end, since theirs is gone."""
    alike = [lease for lease in known if lease.stack == stack]
    if own := [lease for lease in alike if lease.belongs_to(project)]:
        return own
    for lease in alike if store.backend() == "" else []:
        if lease.billing and (theirs := projects.user_folder(Path(lease.project))).exists():
            raise GpubenchError(f"{stack} is up for the project in {theirs}. End it there, or all with `fab down`.")
    return [lease for lease in alike if lease.backend == store.backend()]


def _is_foreign(lease: Lease) -> bool:
    return any(attempt.foreign for attempt in lease.billing)


def _end(lease: Lease, say: Say) -> None:
    had_pod = bool(lease.billing)
    cost_usd = rentals.close(lease, Reason.NOW, say, rentals.DOWN_S)
    rentals.report(lease, say)
    if had_pod:
        say(f"Its pod is shown to be gone. It cost at most {quotes.usd(cost_usd)}.")


def _clear(project: Path, stack: str, ended: list[Lease], say: Say) -> None:
    if _can_run_pulumi(project) and not pulumi_cli.holder(project, stack):
        pulumi_cli.clear(project, stack, say)
    for lease in ended:  # one that Pulumi's state had lost
        if lease.stack == stack and lease.backend == store.backend() and lease.folder.exists():
            rentals.release(lease, say)


def _project_of(lease: Lease, here: Path) -> Path:
    return here if lease.belongs_to(here) or not _can_run_pulumi(Path(lease.project)) else Path(lease.project)


def _can_run_pulumi(project: Path) -> bool:
    return projects.is_project(project) and projects.environment(project).exists()


def _each(say: Say, jobs: Sequence[tuple[str, Callable[[Say], None]]]) -> list[bool]:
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
