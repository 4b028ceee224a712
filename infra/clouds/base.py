"""What every cloud offers to the lifecycle. A cloud translates and reports; it decides nothing."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra.config.cards import Card, CloudCard

if TYPE_CHECKING:
    from gpubench.infra.clouds.keys import Keys

Tier = Literal["community", "secure"]
State = Literal["starting", "running", "stopped", "dead"]
Machine = dict[str, str | int | float]

PYTORCH_IMAGE = "pytorch"  # as a `Need`'s image: whichever image with PyTorch starts soonest on the cloud
USUAL_BOOT_S = 180.0


class CloudError(GpubenchError):
    """The cloud said no, and did nothing. `Unanswered` is the one exception to that."""


class NoKey(CloudError):
    """No API key was found."""


class BadKey(CloudError):
    """The key is malformed or was refused."""


class NoCredit(CloudError):
    """The account cannot pay, so no other offer of this cloud will do either."""


class NoStock(CloudError):
    """This offer cannot be had. Another may."""


class RateLimited(CloudError):
    """Too many requests. The same one may be sent again, a create too."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Unanswered(CloudError):
    """No trustworthy reply came. The request may have taken effect: after a create, a pod may be billing."""

    def __init__(self, message: str, pod_id: str | None = None) -> None:
        super().__init__(message)
        self.pod_id = pod_id  # set when a failed create named the pod that it left behind


class Need(msgspec.Struct, frozen=True, kw_only=True):
    """What to search for."""

    card: Card
    tier: Tier = "community"
    disk_gb: int = 20
    whole_machine: bool = False
    gpu_count: int = 1
    countries: tuple[str, ...] = ()  # ISO 3166 codes; empty for anywhere
    image: str | None = None  # None: the cloud's default for the card
    vulkan: bool = False  # whether to ask for the driver of it
    hours: float = 1.0  # the longest that the pod may live: hosts that leave sooner are passed over


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    cloud: str
    tier: Tier
    id: str
    usd_per_hour: float  # for all its GPUs, with the disk
    boot_s: float = USUAL_BOOT_S
    usd_once: float = 0.0  # bandwidth for the image, the libraries and the results; a budget must cover it too
    usd_per_gb_up: float = 0.0  # traffic from the pod
    usd_per_gb_down: float = 0.0
    stock: str = "unknown"  # for people: "high", "low", "12 hosts", "none"
    available: bool = True
    listed_on: str | None = None  # the date of a list price; None for a live one
    locations: tuple[str, ...] = ()  # where a cloud places the pod itself, the `location`s that are in the region
    # As advertised. It has "machine_id" where the cloud tells its hosts apart, and "down_mbits" where it can.
    machine: Machine = {}


class Price(msgspec.Struct, frozen=True):
    """The lowest price of one GPU in a tier, for an overview. Nothing is rented by it."""

    card: str
    tier: Tier
    usd_per_hour: float
    stock: str


class PodSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What to rent. Times are epoch seconds by the cloud's clock."""

    need: Need
    name: str  # the only handle on a pod whose create was never answered
    tag: str  # the pod's folder is ~/.gpubench-pod/<tag>
    stack: str  # uploads go under the label gpubench-<stack>
    public_key: str
    deadline: float  # the watchdog's, until the pod's `deadline` file says otherwise
    hard_limit: float  # the watchdog follows that file no further than this
    idle_s: float  # 0 turns the idle rule off
    # When the budget runs out if traffic costs no more than the offer's `usd_once`. Further traffic brings that
    # nearer, and the watchdog ends the pod then. A second number in the `deadline` file replaces it.
    paid_until: float | None = None
    upload_url: str | None = None
    upload_key: str | None = None


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int
    user: str = "root"


class Pod(msgspec.Struct, frozen=True, kw_only=True):
    """A pod in any state bills until it is no longer listed. Its text is the cloud's, made printable."""

    id: str
    name: str
    state: State  # "running": the container has started, though it may not take a login yet
    pull: str = ""  # while "starting", changes whenever the image's pull advances; empty if the cloud does not tell
    status: str = ""  # the cloud's own words
    usd_per_hour: float | None = None  # the billed rate with the disk; None if the cloud did not say
    waived_usd_per_hour: float = 0.0  # the part of that rate which is not charged in the pod's present state
    traffic_usd: float | None = None  # so far, with the image's pull; None where traffic is free or not yet counted
    created: float | None = None
    addresses: tuple[Address, ...] = ()  # best first; only `get` is sure to fill them
    machine: Machine = {}


class Cloud(Protocol):
    """Every call is one attempt, bounded in time, and raises only `CloudError`. Retrying is the caller's."""

    name: str
    key_id: str  # a fingerprint of the key, safe to store
    can_rename: bool  # whether a pod's name can carry a moved deadline

    @property
    def skew_s(self) -> float:
        """The cloud's clock minus ours, as of its last reply. 0 before that, and when they agree."""

    def account(self) -> str | None:
        """The account's id, which outlives a change of key. None if the cloud does not tell."""

    def offers(self, need: Need) -> list[Offer]:
        """Cheapest first. A card that is sold out may come back as an offer that is not `available`."""

    def create(self, offer: Offer, spec: PodSpec) -> Pod:
        """Rent one pod. After `Unanswered`, look for `spec.name` before asking again."""

    def get(self, pod_id: str) -> Pod | None:
        """None if this key cannot see the pod, which does not prove that it is gone."""

    def pods(self) -> list[Pod]:
        """Every pod of the account, ours or not, stopped ones too. Complete, or an error."""

    def logs(self, pod_id: str) -> str:
        """The end of the host's own log for the pod, or why it could not be read."""

    def rename(self, pod_id: str, name: str) -> None:
        """Only where `can_rename`."""

    def terminate(self, pod_id: str) -> None:
        """Ask for the pod's end. Returning proves nothing: only `pods` does."""


class Vendor(NamedTuple):
    """All that is known of a paid cloud without a key."""

    open: Callable[[], Cloud]
    keys: "Keys"
    pod_key_variable: str  # holds the key that the cloud gives a pod, with which it can end itself
    cards: Mapping[str, CloudCard]  # by the catalogue's names
    address_variable: str  # names another server for the API, such as a stand-in
    last_resort: tuple[Tier, ...] = ()  # tiers that are tried after all others, whatever their price
    # Many cards at once, in a request or two. The first raises `NoKey`; the second takes a catalogue's address.
    prices: Callable[[list[Card]], list[Price]] | None = None
    public_prices: Callable[[list[Card], str], list[Price]] | None = None
