"""Finding and ending our pods by their names alone, in every account that there is a key for."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Cloud, CloudError, NoKey, Pod
from gpubench.infra.config import names
from gpubench.infra.config.settings import PAID_CLOUDS
from gpubench.infra.pricing import quotes
from gpubench.infra.rental import ending, listings, locks, results
from gpubench.infra.rental import events as on
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

DOWNLOAD_S = 10.0


class Found(NamedTuple):
    """A listed pod of ours. Times are by its cloud's clock."""

    cloud: Cloud
    pod: Pod
    name: names.PodName
    now: float
    lease: Lease | None  # if this machine rented it
    attempt: Attempt | None

    @property
    def deadline(self) -> float:
        """Its lease knows the deadline itself; its name, the latest that the deadline can be."""
        return self.attempt.deadline if self.attempt and not self.attempt.foreign else self.name.limit

    @property
    def expired(self) -> bool:
        return self.now >= self.deadline

    @property
    def age_s(self) -> float | None:
        created = self.attempt.created if self.attempt else self.pod.created
        return None if created is None else self.now - created

    @property
    def usd_per_hour(self) -> float | None:
        return self.attempt.usd_per_hour if self.attempt else self.pod.usd_per_hour

    @property
    def cost_usd(self) -> float | None:
        if self.attempt:
            return self.attempt.cost_usd(self.now)
        return None if self.age_s is None or not self.usd_per_hour else quotes.cost(self.usd_per_hour, 0, self.age_s)


class Survey(NamedTuple):
    found: list[Found]
    checked: list[str]  # the clouds that were listed
    problems: list[CloudError]  # why the others, or some lease, could not be checked


class Up(NamedTuple):
    stacks: list[str]
    survey: Survey

    @property
    def complete(self) -> bool:
        """Whether every account that there is a key for was listed."""
        return not failures(self.survey)


def survey(known: list[Lease], among: Iterable[str] = PAID_CLOUDS, attempts: int = 6) -> Survey:
    """One listing a cloud, which also brings the `known` leases up to date."""
    result = Survey([], [], [])
    for name in among:
        try:
            _survey(clouds.open_paid(name), known, result, attempts)
        except CloudError as error:
            result.problems.append(error)
    return result


def stacks_up(known: list[Lease], among: Iterable[str]) -> Up:
    """For a command's last line, which should not wait long for a cloud."""
    surveyed = survey(known, among, attempts=2)
    stacks = {lease.stack for lease in known if lease.billing} | {found.name.stack for found in surveyed.found}
    return Up(sorted(stacks), surveyed)


def failures(surveyed: Survey) -> list[CloudError]:
    """Having no account with a cloud is not a failure."""
    return [problem for problem in surveyed.problems if not isinstance(problem, NoKey)]


def reap(targets: list[Found], say: Say) -> None:
    """End exactly these pods, or raise `ending.StillBilling`. With its SSH key, a short download comes first."""
    # A lease that is never written: reaping must work with no HOME to speak of.
    strays = Lease(tag=names.new_tag("reap"), stack="reap").unattached()
    leases = {strays.tag: strays}
    for found in targets:
        if found.lease and found.attempt:
            with suppress(locks.Busy):
                found.lease.apply(found.attempt, on.End(found.now, on.Reason.NOW, DOWNLOAD_S, "`fab reap` ended it"))
            leases[found.lease.tag] = found.lease
        else:
            strays.skew_s = found.cloud.skew_s
            strays.add(listings.stray(found.pod, found.cloud, found.now))
    failures = []
    for lease in leases.values():
        try:
            ending.finish(lease, say)
        except GpubenchError as error:
            failures.append(str(error))
        for line in results.losses(lease):
            say(line)
    if failures:
        raise ending.StillBilling("\n".join(failures))


def _survey(cloud: Cloud, known: list[Lease], result: Survey, attempts: int) -> None:
    here = [lease for lease in known if any(attempt.cloud == cloud.name for attempt in lease.attempts)]
    earlier = [listings.before(lease, cloud) for lease in here]
    pods = clock.patiently(cloud.pods, attempts)
    result.checked.append(cloud.name)
    for lease, before in zip(here, earlier, strict=True):
        try:
            listings.conclude(lease, cloud, before, pods)
        except listings.OtherAccount as error:
            result.problems.append(error)
        except locks.Busy as error:
            result.problems.append(CloudError(str(error)))
    ours = {each.pod_id: (lease, each) for lease in here for each in lease.billing if each.cloud == cloud.name}
    for pod in pods:
        if name := names.parse(pod.name):
            result.found.append(Found(cloud, pod, name, clock.now() + cloud.skew_s, *ours.get(pod.id, (None, None))))
