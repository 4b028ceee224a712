"""The tables of `fab status` and `fab reap`."""

from gpubench.bench.commands.terminal import print_table
from gpubench.infra import clock, clouds
from gpubench.infra.config import projects
from gpubench.infra.pricing.quotes import usd
from gpubench.infra.rental import ending, guard, listings, reap, results, store
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say, printable


def show_status(warn: Say) -> bool:
    """Returns whether everything could be checked."""
    damaged: list[str] = []
    known = store.everything(damaged.append)
    survey = reap.survey(known)
    for lease in known:
        for name in {attempt.cloud for attempt in lease.billing if attempt.free}:
            listings.observe(lease, clouds.open_for(lease, name))
        if lease.belongs_to(projects.find()):
            lease.claim(projects.find())
        ending.catch_up(lease)
        if guard.revive(lease):
            lease.note("The guard had stopped, or its key was revoked, and was started again.")
    listed = {found.attempt.key for found in survey.found if found.attempt}
    rows = [_lease_row(lease, each, each.key in listed or each.free) for lease in known for each in lease.billing]
    rows += [(found.name.stack, *_pod_row(found), "elsewhere") for found in survey.found if not found.attempt]
    print_table(("stack", *_POD_COLUMNS, "guard"), rows)
    for lease in known:
        for note in lease.notes + results.losses(lease):
            print(printable(f"{lease.stack}, {note}"))
    unchecked = {each.cloud for lease in known for each in lease.billing if not each.free} - set(survey.checked)
    failures = damaged + [str(problem) for problem in (survey.problems if unchecked else reap.failures(survey))]
    for failure in failures:
        warn(f"Could not check everything. {failure}")
    if not rows and not failures:
        where = f", here or on {' or '.join(survey.checked)}." if survey.checked else " from this machine."
        print(f"Nothing is billing{where}" + ("" if survey.checked else " No account was listed: there is no key."))
    return not failures


def show_pods(pods: list[reap.Found]) -> None:
    print_table(("pod", *_POD_COLUMNS), ((found.pod.name, *_pod_row(found)) for found in pods))


_POD_COLUMNS = ("cloud", "state", "an hour", "age", "so far", "ends")


def _pod_row(found: reap.Found) -> tuple[str, ...]:
    return (
        found.cloud.name,
        found.pod.state,
        "unknown" if found.usd_per_hour is None else usd(found.usd_per_hour),
        "unknown" if found.age_s is None else clock.duration(found.age_s),
        "unknown" if found.cost_usd is None else usd(found.cost_usd),
        _ends(found.deadline, found.now),
    )


def _lease_row(lease: Lease, attempt: Attempt, listed: bool) -> tuple[str, ...]:
    now = lease.now()
    state = attempt.phase.value if attempt.missing_since is None else "in doubt"
    return (
        lease.stack,
        attempt.cloud,
        state if listed else "unconfirmed",
        usd(attempt.usd_per_hour),
        clock.duration(now - attempt.created),
        usd(lease.spent_usd()),
        _ends(attempt.deadline, now),
        "running" if guard.is_at_work(lease) else "elsewhere" if attempt.foreign else "NOT RUNNING",
    )


def _ends(deadline: float, now: float) -> str:
    if now >= deadline:
        return f"EXPIRED {clock.duration(now - deadline)} ago"
    return f"{clock.moment(deadline)}, in {clock.duration(deadline - now)}"
