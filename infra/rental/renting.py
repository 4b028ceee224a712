"""`up`: adopt the lease's pod or rent one, and try other hosts within the same budget until one is usable."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpubench.errors import GpubenchError, Interrupted
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import PYTORCH_IMAGE, Cloud, CloudError, Need, NoStock, PodSpec, RateLimited, Unanswered
from gpubench.infra.config import names
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import history, market, quotes
from gpubench.infra.pricing.quotes import Quote
from gpubench.infra.remote import ssh, uploads
from gpubench.infra.rental import booting, deadlines, ending, guard, listings, locks, patience, store
from gpubench.infra.rental import events as on
from gpubench.infra.rental.booting import BadHost
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.patience import Blame
from gpubench.infra.rental.reconcile import Reconciler
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

MAX_HOSTS = 10
MAX_DOUBTS = 3  # failures that another host may not mend: the stack's own image or limits, or the cloud's prices
NOTICED_USD = 0.005  # an hour; less is the rounding of a disk's price
QUEUE_S = 300.0  # for a cloud's rate limit, and for an earlier `up` to give way


class NoUsableHost(GpubenchError):
    """Every host that was tried has failed, and has been ended."""


def configure(lease: Lease, project: Path, settings: Settings) -> None:
    """Begin an `up` with these settings."""
    card = market.need(project, settings, settings.tier[0]).card
    described = card.for_record() if settings.card and settings.cloud != ("local",) else None
    lease.claim(project)
    lease.set(settings=settings, card=described, closed=False, failure=None, must_save=True)


def rent(lease: Lease, say: Say, cancelled: Callable[[], bool], *, wait: bool = True) -> Attempt:
    """The lease's one pod, ready for use. Without `wait`, as soon as it is asked for: a second call then goes on."""
    with _one_at_a_time(lease, cancelled):
        renter = _Renter(lease, say, cancelled)
        try:
            return renter.rent(wait)
        except BaseException:
            # Nobody is left to use a pod that is still booting.
            if (attempt := lease.current) and not attempt.ready:
                ending.abandon(lease, attempt, "`up` did not finish", say)
            raise


def is_alive(lease: Lease) -> bool:
    """Whether the lease still has its pod, by the cloud's word."""
    for name in dict.fromkeys(attempt.cloud for attempt in lease.billing):
        clock.patiently(partial(listings.observe, lease, clouds.open_for(lease, name)))
    if not lease.in_memory:
        Reconciler(lease, lease.note).run(until=lambda: not is_in_doubt(lease))
    pod = lease.current
    return bool(pod and pod.deadline > lease.now() and pod.missing_since is None)


def is_in_doubt(lease: Lease) -> bool:
    """One listing is too little to give up a pod that may hold results. Its answer or the settling time decides."""
    return bool(lease.current and lease.current.at_stake and lease.current.missing_since is not None)


def is_under_way(lease: Lease) -> bool:
    """Whether a process is renting the lease's pod, or waiting for it to boot."""
    return locks.is_held(lease.folder / "rent.lock")


def apply_limits(lease: Lease, attempt: Attempt) -> None:
    """Give a live pod the deadline that its changed budgetUsd and maxMinutes would have given it."""
    budget_usd = lease.settings.budget_usd - lease.spent_besides_usd(attempt)
    paid_s = quotes.paid_seconds(attempt.usd_per_hour, attempt.once_usd, budget_usd)
    deadline = min(attempt.created + min(paid_s, lease.settings.max_minutes * 60), attempt.limit)
    # Given a time in the past, the watchdog would end the pod before the guard had made its last copy.
    soonest = min(attempt.deadline, lease.now() + quotes.RESERVE_S)
    deadlines.move(lease, attempt, max(deadline, soonest), budget_usd)


@contextlib.contextmanager
def _one_at_a_time(lease: Lease, cancelled: Callable[[], bool]) -> Iterator[None]:
    """Pulumi's own lock is not enough: a plugin outlives a killed CLI while it ends what it had rented."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locks.held(lease.folder / "rent.lock", QUEUE_S, cancelled=cancelled))
        except locks.Busy:
            raise Interrupted(f"Another process is renting for {lease.stack}.") from None
        yield


class _Renter:
    def __init__(self, lease: Lease, say: Say, cancelled: Callable[[], bool]) -> None:
        self.lease, self.say, self.cancelled = lease, say, cancelled
        self.settings = lease.settings
        self.failed: list[Attempt] = []
        self.doubts = 0
        self.clouds: dict[str, Cloud] = {}
        self.accounts: dict[str, str | None] = {}

    def rent(self, wait: bool) -> Attempt:
        lease = self.lease
        if not is_alive(lease):
            if lease.current:
                ending.wish(lease, Reason.DESTROYED, detail="it is being replaced")
            ending.finish(lease, self.say, self.cancelled)
            lease.set(budget_from=len(lease.attempts))
        ending.finish(lease, self.say)
        while True:
            attempt = lease.current or self._hire()
            guard.ensure(lease)
            if not wait:
                return attempt
            cloud = self._cloud(attempt.cloud)
            try:
                if not attempt.ready:
                    booting.wait(lease, attempt, cloud, self.say, self.cancelled)
            except BadHost as error:
                self._give_up(attempt, cloud, error)
                continue
            attempt = lease.latest(attempt)
            if attempt.published != attempt.deadline:
                self._publish(attempt, cloud)
            if attempt.usd_per_hour > attempt.quoted_usd_per_hour + NOTICED_USD:
                self.say(
                    f"Warning: {attempt.cloud} bills {quotes.usd(attempt.usd_per_hour)}/h, above its quote of "
                    f"{quotes.usd(attempt.quoted_usd_per_hour)}. The deadline keeps to the budget: it is "
                    f"{clock.duration(attempt.deadline - attempt.created)} after renting."
                )
            return lease.latest(attempt)

    def _publish(self, attempt: Attempt, cloud: Cloud) -> None:
        try:
            deadlines.publish(self.lease, attempt, cloud)
        except GpubenchError as error:
            self.say(f"Warning: the pod has not taken its earlier deadline yet; the guard enforces it. {error}")

    def _give_up(self, attempt: Attempt, cloud: Cloud, why: BadHost) -> None:
        log, attempt, settings = "", self.lease.latest(attempt), self.settings
        # The host's log can take 20 s, all of them billed, and says nothing of a host that has booted.
        if attempt.pod_id and attempt.ended is None and why.blame is not Blame.HOST:
            with contextlib.suppress(CloudError):
                log = "\n".join(cloud.logs(attempt.pod_id).splitlines()[-20:])
        self.say(f"Warning: giving up on {attempt.name}: {why}" + (f"\nThe host's own log:\n{log}" if log else ""))
        ending.abandon(self.lease, attempt, str(why), self.say)
        if why.blame is not Blame.NOBODY:
            image = history.ANY_IMAGE if why.blame is Blame.HOST else settings.image
            history.note_fault(attempt.cloud, attempt.tier, attempt.machine, str(why), image)
        self.failed.append(attempt)
        own_image = settings.image not in (None, PYTORCH_IMAGE)
        self.doubts += why.blame is Blame.NOBODY or (why.blame is Blame.BOOT and (own_image or settings.free))
        if len(self.failed) >= MAX_HOSTS or self.doubts >= MAX_DOUBTS:
            raise NoUsableHost(
                f"None of {len(self.failed)} hosts became usable; the last because {why}. All are ended, having cost "
                f"{quotes.usd(self.lease.spent_usd())}. Try again, or change `cloud`, `tier`, `image` or bootMinutes."
            )

    def _cloud(self, name: str) -> Cloud:
        if name not in self.clouds:
            self.clouds[name] = clouds.open_for(self.lease, name)
        return self.clouds[name]

    def _hire(self) -> Attempt:
        settings = self.settings
        passed = market.Passed(settings, settings.budget_usd - self.lease.spent_usd())
        project = Path(self.lease.project)
        for quoted in market.ranked(project, settings, passed, self._hosts_to_avoid(), self._cloud):
            need = market.need(project, settings, quoted.offer.tier)
            try:
                return self._queue_for(self._cloud(quoted.offer.cloud), need, quoted, passed.budget_usd)
            except CloudError as error:
                passed.failed(error)
        refusal = passed.error()
        if self.failed:
            spent = f"{quotes.usd(self.lease.spent_usd())} of {quotes.usd(settings.budget_usd)}"
            refusal.args = (f"{len(self.failed)} host(s) failed and were ended, having cost {spent}. {refusal}",)
        raise refusal

    def _queue_for(self, cloud: Cloud, need: Need, quoted: Quote, budget_usd: float) -> Attempt:
        if cloud.name not in self.accounts:
            self.accounts[cloud.name] = None
            with contextlib.suppress(CloudError):
                self.accounts[cloud.name] = cloud.account()
        started = clock.monotonic()
        while True:
            try:
                return self._ask(cloud, need, quoted, budget_usd)
            except RateLimited as error:
                resume = clock.monotonic() + clock.pause_after(error, 1)
                if resume - started > QUEUE_S:
                    raise
                while clock.monotonic() < resume and not self.cancelled():
                    clock.sleep(0.25)

    def _ask(self, cloud: Cloud, need: Need, quoted: Quote, budget_usd: float) -> Attempt:
        lease, settings = self.lease, self.settings
        try:
            public_key = ssh.public_key(lease.folder)
        except FileNotFoundError:  # a `destroy` has removed the lease
            raise Interrupted("Interrupted.") from None
        attempt = self._record(cloud, quoted, budget_usd)
        spec = PodSpec(
            need=need,
            name=attempt.name,
            tag=lease.tag,
            stack=lease.stack,
            public_key=public_key,
            deadline=attempt.deadline,
            hard_limit=attempt.limit,
            paid_until=deadlines.paid_until(attempt),
            idle_s=settings.idle_minutes * 60,
            upload_url=settings.upload_url,
            upload_key=uploads.key() if settings.upload_url else None,
        )
        pod, pod_id = None, None
        try:
            guard.ensure(lease)
            pod = cloud.create(quoted.offer, spec)
        except Unanswered as error:
            pod_id = error.pod_id
            self.say(f"Warning: {error} Looking for the pod by its name before asking for another.")
        except GpubenchError:
            lease.apply(attempt, on.Refused(lease.now()))
            raise
        lease.set(skew_s=cloud.skew_s)
        attempt = lease.apply(attempt, on.Answered(lease.now(), pod.id if pod else pod_id, pod))
        if pod and not attempt.free:
            billed = quotes.quote(replace(quoted.offer, usd_per_hour=attempt.usd_per_hour), settings, budget_usd)
            self.say(f"Rented {attempt.name}. {quotes.describe(billed)}")
        return attempt

    def _record(self, cloud: Cloud, quoted: Quote, budget_usd: float) -> Attempt:
        """Before the request is sent, so that no crash can leave a pod that nobody looks for."""
        offer, settings = quoted.offer, self.settings

        def edit(lease: Lease) -> None:
            if lease.closed or self.cancelled():
                raise Interrupted("Interrupted.")
            host = market.host(offer.cloud, offer.tier, offer.machine)
            if "machine_id" in offer.machine and host in self._hosts_to_avoid():
                raise NoStock(f"The other hosts of {quotes.source(offer)} have failed, or are ours already.")
            lease.skew_s = cloud.skew_s
            now = lease.now()
            deadline, limit = now + quoted.seconds, now + quotes.limit_seconds(quoted, budget_usd, cloud.can_rename)
            # A name must tell this request from every earlier one.
            ends = int(deadline if cloud.can_rename else limit)
            while any(each.name == names.pod_name(lease.tag, ends) for each in lease.attempts):
                ends += 1
            attempt = Attempt(
                key=secrets.token_hex(8),
                name=names.pod_name(lease.tag, ends),
                cloud=cloud.name,
                tier=offer.tier,
                key_id=cloud.key_id,
                account=self.accounts[cloud.name],
                usd_per_hour=offer.usd_per_hour,
                quoted_usd_per_hour=offer.usd_per_hour,
                usd_once=offer.usd_once,
                budget_usd=budget_usd,
                machine=offer.machine,
                locations=offer.locations,
                created=now,
                deadline=deadline,
                limit=limit,
                published=deadline,
                since=now,
                boot_by=now + patience.first_s(settings),
                settle_s=0.0 if settings.free else settings.settle_seconds,
                settled=now + settings.settle_seconds,  # until it is answered, a free pod may be late too
            )
            lease.add(attempt)

        # Replicas choose one at a time, or two could take the same machine.
        with locks.held(store.root() / "lock", QUEUE_S, cancelled=self.cancelled):
            self.lease.change(edit, must_save=True)
        return self.lease.attempts[-1]

    def _hosts_to_avoid(self) -> list[str]:
        """Hosts that failed, and the machines that the stack's other replicas hold."""
        stack = names.original(self.lease.stack)
        replicas = [each for each in store.everything() if names.original(each.stack) == stack]
        held = [attempt for each in replicas for attempt in each.attempts if attempt.pod_id or attempt.ended is None]
        own = {attempt.name for attempt in self.lease.attempts}
        others = [each for each in held if each.name not in own and "machine_id" in each.machine]
        return [market.host(each.cloud, each.tier, each.machine) for each in [*self.failed, *others]]
