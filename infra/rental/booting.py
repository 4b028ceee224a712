"""From a rented host to one that we are logged in to. "Running" is only the cloud's opinion."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.clouds.base import Address, Cloud, CloudError, Pod
from gpubench.infra.pricing import quotes
from gpubench.infra.remote import ssh
from gpubench.infra.rental import events as on
from gpubench.infra.rental import listings
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

ASK_CLOUD_S = 2.0, 10.0  # Vast.ai allows no faster, and sixteen booting pods share one rate limit
KNOCK_S = 2.0


class BadHost(GpubenchError):
    """This host will not do. Another may."""


class Interrupted(GpubenchError):
    """The user, or another command, no longer wants the pod."""


class Answer(NamedTuple):
    host_key: str
    root: str
    state: str  # "ready", "failed: <stage>", or empty while the start script works


def wait(lease: Lease, attempt: Attempt, cloud: Cloud, say: Say, cancelled: Callable[[], bool]) -> None:
    """Return once the attempt is `ready`, with its address and its host key pinned."""
    _Boot(lease, attempt, cloud, say).wait(cancelled)


def log_in(lease: Lease, attempt: Attempt) -> Attempt:
    """Learn the host key and the folder of a pod that was in use before."""
    if not attempt.address:
        raise ssh.Unreachable(f"The pod of {lease.stack} has no address.")
    answer = knock(lease, attempt, attempt.address)
    return lease.apply(attempt, on.LoggedIn(lease.now(), attempt.address, answer.host_key, answer.root or "/", False))


def knock(lease: Lease, attempt: Attempt, address: Address) -> Answer:
    """Log in, and ask how far the start script has come."""
    local = attempt.cloud == "local"
    root = shlex.quote(str(lease.folder / "pod")) if local else f'"$HOME"/.gpubench-pod/{shlex.quote(lease.tag)}'
    script = (
        f"cd {root} 2>/dev/null || exit 0; pwd\n"
        "if [ -e ready ]; then touch active; echo ready\n"
        'elif [ -s failed ]; then echo "failed: $(head -c 300 failed)"; tail -n 15 start.log | cut -c 1-200; fi'
    )
    with ssh.connect(lease.login(attempt)._replace(address=address)) as connection:
        folder, _, state = ssh.run(connection, script, seconds=ssh.CONNECT_S).text.partition("\n")
        return Answer(ssh.host_key(connection), folder[:1000], state.strip()[:4000])


class _Boot:
    def __init__(self, lease: Lease, attempt: Attempt, cloud: Cloud, say: Say) -> None:
        self.lease, self._attempt, self.cloud, self.say = lease, attempt, cloud, say
        self.pod: Pod | None = None
        self.authorized = False
        self.stage = "waiting for the cloud to place it"
        self.said: set[str] = set()
        self.ask_at = 0.0

    @property
    def attempt(self) -> Attempt:
        return self.lease.latest(self._attempt)

    def wait(self, cancelled: Callable[[], bool]) -> None:
        lease, started = self.lease, clock.monotonic()
        while True:
            lease.reload()
            attempt = self.attempt
            if cancelled() or lease.closed:
                raise Interrupted("Interrupted.")
            if lease.now() >= (give_up := min(attempt.boot_by or attempt.deadline, attempt.deadline)):
                minutes = clock.duration(give_up - attempt.created)
                raise BadHost(f"it was not usable after {minutes} (bootMinutes), still {self.stage}")
            # Asking again after a tenth of the time so far wastes at most a tenth of the boot.
            pause_s = 0.05 + (clock.monotonic() - started) / 10
            if clock.monotonic() >= self.ask_at:
                fastest, slowest = ASK_CLOUD_S
                self._ask_cloud(min(max(pause_s * (5 if self.pod and self.pod.addresses else 1), fastest), slowest))
            if self.authorized and self.pod and self._log_in(self.pod.addresses):
                return
            clock.sleep(min(pause_s, KNOCK_S))

    def _ask_cloud(self, pause_s: float) -> None:
        try:
            self._look()
        except clock.TRANSIENT as error:
            pause_s = max(pause_s, clock.pause_after(error, 1))
        self.ask_at = clock.monotonic() + pause_s
        lease, attempt = self.lease, self.attempt
        if not attempt.wanted:
            raise BadHost(attempt.why)
        if self.pod and self.pod.state in ("stopped", "dead"):
            raise BadHost(f"it is {self.pod.state} ({self.pod.status})")
        paid_s = quotes.paid_seconds(attempt.usd_per_hour, attempt.once_usd, attempt.budget_usd)
        if paid_s < quotes.run_seconds(lease.settings):
            raise BadHost(f"it bills {quotes.usd(attempt.usd_per_hour)}/h, at which the budget cannot pay for one run")

    def _look(self) -> None:
        lease, attempt, cloud = self.lease, self.attempt, self.cloud
        pod = cloud.get(attempt.pod_id) if attempt.pod_id else None
        if pod:
            self.pod = pod
            lease.apply(attempt, on.Described(pod))
            if not pod.addresses:
                self._report(f"waiting for an SSH port; the cloud says: {pod.status or pod.state}")
            if not self.authorized:
                self._authorize(pod)
        if not pod or not attempt.seen:
            listings.observe(lease, cloud)

    def _authorize(self, pod: Pod) -> None:
        try:
            self.cloud.authorize(pod.id, ssh.public_key(self.lease.folder))
            self.authorized = True
        except clock.TRANSIENT:
            raise
        except CloudError as error:
            self._report(f"waiting for the cloud to take our SSH key: {error}")

    def _log_in(self, addresses: tuple[Address, ...]) -> bool:
        attempt = self.attempt
        for address in addresses:
            try:
                answer = knock(self.lease, attempt, address)
            except ssh.Unreachable as error:
                self.stage = f"waiting for an SSH login. {error}"
                continue
            except GpubenchError as error:
                raise BadHost(str(error)) from None
            if answer.state.startswith("failed"):
                raise BadHost(f"its start script {answer.state}")
            logged_in = on.LoggedIn(self.lease.now(), address, answer.host_key, answer.root, answer.state == "ready")
            attempt = self.lease.apply(attempt, logged_in)
            if not attempt.ready:
                self._report("waiting for its start script to install Python")
            return attempt.ready
        return False

    def _report(self, stage: str) -> None:
        self.stage = stage
        if stage not in self.said and len(self.said) < 8:
            self.said.add(stage)
            self.say(f"Booting: {stage}")
