"""From a rented host to one that we are logged in to and have checked. "Running" is only the cloud's opinion."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from gpubench.errors import GpubenchError, Interrupted
from gpubench.infra import clock
from gpubench.infra.clouds.base import Address, Cloud, Pod
from gpubench.infra.config import cards
from gpubench.infra.pricing import history, market, quotes
from gpubench.infra.remote import admission, ssh
from gpubench.infra.remote.download import Source
from gpubench.infra.rental import events as on
from gpubench.infra.rental import listings, patience
from gpubench.infra.rental.patience import Blame
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

if TYPE_CHECKING:
    from fabric import Connection

ASK_CLOUD_S = 2.0, 10.0  # Vast.ai allows no faster, and sixteen booting pods share one rate limit
KNOCK_S = 2.0


class BadHost(GpubenchError):
    """This host will not do. Another may."""

    def __init__(self, why: str, blame: Blame = Blame.NOBODY) -> None:
        super().__init__(why)
        self.blame = blame


class Answer(NamedTuple):
    host_key: str
    root: str
    state: str  # "ready", "failed: <stage>", or empty while the start script works
    connection: "Connection | None" = None


def wait(lease: Lease, attempt: Attempt, cloud: Cloud, say: Say, cancelled: Callable[[], bool]) -> None:
    """Return once the attempt is `ready`, with its address and its host key pinned."""
    _Boot(lease, attempt, cloud, say).wait(cancelled)


def log_in(lease: Lease, attempt: Attempt) -> Attempt:
    """Learn the host key and the folder of a pod that was in use before."""
    if not attempt.address:
        raise ssh.Unreachable(f"The pod of {lease.stack} has no address.")
    with contextlib.ExitStack() as held:
        answer = knock(lease, attempt, attempt.address, held)
    return lease.apply(attempt, on.LoggedIn(lease.now(), attempt.address, answer.host_key, answer.root or "/", False))


def knock(lease: Lease, attempt: Attempt, address: Address, held: contextlib.ExitStack) -> Answer:
    """Log in, and ask how far the start script has come. The connection stays open for as long as `held`."""
    local = attempt.cloud == "local"
    root = shlex.quote(str(lease.folder / "pod")) if local else f'"$HOME"/.gpubench-pod/{shlex.quote(lease.tag)}'
    script = (
        f"cd {root} 2>/dev/null || exit 0; pwd\n"
        "if [ -e ready ]; then touch active; echo ready\n"
        'elif [ -s failed ]; then echo "failed: $(head -c 300 failed)"; tail -n 15 start.log | cut -c 1-200; fi'
    )
    connection = held.enter_context(ssh.connect(lease.login(attempt)._replace(address=address)))
    folder, _, state = ssh.run(connection, script, seconds=ssh.CONNECT_S).text.partition("\n")
    return Answer(ssh.host_key(connection), folder[:1000], state.strip()[:4000], connection)


def admit(lease: Lease, attempt: Attempt, card: cards.Card, connection: "Connection | None") -> admission.Admission:
    expected = admission.Expected(
        title=card.title,
        device_pattern=card.device_pattern,
        memory_gb=card.memory_gb,
        vendor=card.vendor,
        gpu_count=lease.settings.gpu_count,
        disk_gb=None if attempt.free else lease.settings.disk_gb,
        rented=not attempt.free,
    )
    return admission.check(Source(lease.login(attempt), attempt.root), expected, connection)


@contextlib.contextmanager
def _hosts_fault() -> Iterator[None]:
    """A changed host key or an endless reply will not mend, as a broken link may."""
    try:
        yield
    except ssh.Unreachable:
        raise
    except GpubenchError as error:
        raise BadHost(str(error)) from None


class _Boot:
    def __init__(self, lease: Lease, attempt: Attempt, cloud: Cloud, say: Say) -> None:
        self.lease, self._attempt, self.cloud, self.say = lease, attempt, cloud, say
        self.settings = lease.settings
        self.pod: Pod | None = None
        self.stage = "waiting for the cloud to place it"
        self.said: set[str] = set()
        self.ask_at = 0.0
        self.watch = patience.Watch()

    @property
    def attempt(self) -> Attempt:
        return self.lease.latest(self._attempt)

    def wait(self, cancelled: Callable[[], bool]) -> None:
        lease, started = self.lease, clock.monotonic()
        while True:
            lease.reload()
            if cancelled() or lease.closed:
                raise Interrupted("Interrupted.")
            # Asking again after a tenth of the time so far wastes at most a tenth of the boot.
            pause_s = 0.05 + (clock.monotonic() - started) / 10
            if clock.monotonic() >= self.ask_at:
                fastest, slowest = ASK_CLOUD_S
                self._ask_cloud(min(max(pause_s * (5 if self.pod and self.pod.addresses else 1), fastest), slowest))
            if fault := patience.overdue(self.attempt, self.settings, lease.now()):
                raise BadHost(f"{fault.why}, still {self.stage}", fault.blame)
            if self.pod and self._log_in(self.pod.addresses):
                return
            if not (self.attempt.free or self.attempt.root) and self.watch.running_s >= patience.LOGIN_S:
                running = clock.duration(self.watch.running_s)
                raise BadHost(f"it has run for {running} and takes no login, still {self.stage}", Blame.BOOT)
            clock.sleep(min(pause_s, KNOCK_S))

    def _ask_cloud(self, pause_s: float) -> None:
        try:
            self._look()
        except clock.TRANSIENT as error:
            pause_s = max(pause_s, clock.pause_after(error, 1))
        self.ask_at = clock.monotonic() + pause_s
        attempt, rate = self.attempt, quotes.usd(self.attempt.usd_per_hour)
        if not attempt.wanted:
            raise BadHost(attempt.why)
        if self.pod and self.pod.state in ("stopped", "dead"):
            raise BadHost(f"it is {self.pod.state} ({self.pod.status})", Blame.BOOT)
        if (place := attempt.machine.get("location")) and attempt.locations and place not in attempt.locations:
            raise BadHost(f"it was placed in {place}, outside the region")
        if attempt.usd_per_hour > attempt.quoted_usd_per_hour:
            if not market.within_cap(attempt.usd_per_hour, self.settings):
                raise BadHost(f"it bills {rate}/h, above maxUsdPerHour")
            paid_s = quotes.paid_seconds(attempt.usd_per_hour, attempt.once_usd, attempt.budget_usd)
            if paid_s < quotes.run_seconds(self.settings):
                raise BadHost(f"it bills {rate}/h, at which the budget cannot pay for one run")

    def _look(self) -> None:
        lease, attempt, cloud = self.lease, self.attempt, self.cloud
        pod = cloud.get(attempt.pod_id) if attempt.pod_id else None
        if pod:
            self.pod = pod
            lease.apply(attempt, on.Described(pod))
            advanced, waived_usd = self.watch.see(pod, clock.monotonic(), lambda: cloud.logs(pod.id))
            if advanced or waived_usd:
                boot_by = patience.extended(attempt, self.settings, lease.now() if advanced else None)
                lease.apply(attempt, on.Pulling(boot_by, waived_usd))
            if not pod.addresses:
                self._report(f"waiting for an SSH port; the cloud says: {pod.status or pod.state}")
        if not pod or not attempt.seen:
            listings.observe(lease, cloud)

    def _log_in(self, addresses: tuple[Address, ...]) -> bool:
        for address in addresses:
            try:
                with contextlib.ExitStack() as held:
                    return self._enter(address, held)
            except ssh.Unreachable as error:
                self.stage = f"waiting for an SSH login. {error}"
        return False

    def _enter(self, address: Address, held: contextlib.ExitStack) -> bool:
        lease = self.lease
        with _hosts_fault():
            answer = knock(lease, self.attempt, address, held)
        if answer.state.startswith("failed"):
            raise BadHost(f"its start script {answer.state}", Blame.BOOT)
        logged_in = on.LoggedIn(lease.now(), address, answer.host_key, answer.root, False)
        attempt = lease.apply(self.attempt, logged_in)
        if answer.state != "ready":
            self._report("waiting for its start script to install Python")
            return False
        if lease.card:
            self._check(attempt, answer)
        attempt = lease.apply(attempt, replace(logged_in, at=lease.now(), ready=True))
        if attempt.ready:
            seconds = lease.now() - attempt.created
            history.note_boot(attempt.cloud, attempt.tier, attempt.machine, self.settings.image, seconds)
        return attempt.ready

    def _check(self, attempt: Attempt, answer: Answer) -> None:
        card = cards.find_card(self.settings.card or "", Path(self.lease.project))
        with _hosts_fault():
            verdict = admit(self.lease, attempt, card, answer.connection)
        self.lease.apply(attempt, on.Checked(msgspec.to_builtins(verdict)))
        if verdict.rejection:
            raise BadHost(verdict.rejection, Blame.HOST)
        for finding in verdict.findings:
            self.say(f"Warning: {finding}.")

    def _report(self, stage: str) -> None:
        self.stage = stage
        if stage not in self.said and len(self.said) < 8:
            self.said.add(stage)
            self.say(f"Booting: {stage}")
