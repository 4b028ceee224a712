"""What the two free clouds share: one offer at no price, and at most one pod, whose name is kept beside the lease."""

import abc

from gpubench.infra.clouds.base import Address, CloudError, Need, Offer, Pod
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease


class Free(abc.ABC):
    name: str
    key_id = ""
    can_rename = True  # no other machine reads the name, so nothing limits `extend`
    skew_s = 0.0

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.marker = lease.folder / "pod.name"

    @abc.abstractmethod
    def describe(self, name: str) -> Pod | None: ...

    def account(self) -> str | None:
        return None

    def offers(self, need: Need) -> list[Offer]:
        return [Offer(cloud=self.name, tier=need.tier, id=self.name, usd_per_hour=0.0, stock="your own")]

    def get(self, pod_id: str) -> Pod | None:
        return next(iter(self.pods()), None)

    def pods(self) -> list[Pod]:
        try:
            pod = self.describe(self.marker.read_text())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CloudError(f"Cannot read {self.marker}: {error.strerror}.") from None
        return [pod] if pod else []

    def logs(self, pod_id: str) -> str:
        return ""

    def rename(self, pod_id: str, name: str) -> None:  # noqa: B027
        """See `can_rename`."""

    def attempt(self) -> Attempt:
        return next(attempt for attempt in reversed(self.lease.attempts) if attempt.cloud == self.name)

    def pod(self, name: str, address: Address | None) -> Pod:
        """The id is the name that it was made with, which no other pod of the lease has."""
        if not address:
            return Pod(id=name, name=name, state="dead", status="its SSH server has stopped")
        return Pod(id=name, name=name, state="running", addresses=(address,))
