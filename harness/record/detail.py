"""The keys of a measurement's `detail` that gpubench itself writes or reads. See docs/record.md."""

from typing import TYPE_CHECKING, Any, TypedDict, cast


class WarmUp(TypedDict):
    samples: list[float]
    times: list[float]


class KnownDetail(TypedDict, total=False):
    # How the row ended
    mismatch: bool  # by a wrong answer
    unreached: bool  # the run or its stage ended first
    checked: bool  # False where nothing judged the answers
    checks: list[str]
    # Its timing, in seconds on the run's clock
    started: float
    ended: float
    seconds: float
    launches: int
    levelled: bool
    warm_up: WarmUp
    trial: dict[str, float | None]
    on_host: bool
    burst: bool  # the card rested between its samples
    # Where each sample is one call
    timer: str
    cold_us: float
    warm_us: float
    call_us: float
    kernels: list[str]
    # What ran
    build_ms: float
    compile: str
    version: str
    precision: str
    device: str  # where it is not the run's card
    working_set_bytes: int
    tf32: str
    tolerance: float
    seed: int
    # A user's command
    exit_status: int
    params: dict[str, str]
    repeats: int  # that finished
    sustained: bool
    pass_line: str
    resolution: float  # one step of the last printed digit
    printed_unit: str  # where it could not be converted
    better_unknown: bool
    # Worked out from the figure
    bytes_per_s: float
    l2_ratio: float
    intensity: float
    ceiling_share: float
    speedup: float
    rate: float  # of an op's declared work
    rate_unit: str
    bound: str  # memory, power or arithmetic
    clock_mhz: int
    watts: float
    per_joule: float
    per_dollar: float
    # How it is shown
    file: str
    note: str
    headline: bool
    sheet: str  # the data sheet's figure that it is held against


if TYPE_CHECKING:
    Detail = KnownDetail
else:
    # Decoding into a TypedDict would drop the keys that packs add.
    Detail = dict[str, Any]


def from_pack(keys: dict[str, Any]) -> Detail:
    """A pack may use any key."""
    return cast(Detail, keys)


def any_key(detail: Detail) -> dict[str, Any]:
    """For a key that only a pack or a suite's column knows."""
    return cast(dict[str, Any], detail)
