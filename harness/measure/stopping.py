"""How long to measure: pure rules, free of hardware."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpubench.harness.spec.manifest import Effort, Profile

# Two windows must agree this closely. Each is a third of the time run so far, so a slow climb is still seen.
LEVEL_RATE = 0.003
LEVEL_CELSIUS = 1.0
# A server's card creeps up by a degree or two for minutes at a steady rate; a heating desktop card is far steeper.
CREEP_CELSIUS_PER_S = 0.1
# These cards keep their clocks until they meet their heat limit, where a desktop card's fall with every few degrees.
# So they may climb faster, if that much more of the same climb leaves them under the limit.
SERVER_ARCHS = ("sm_80", "sm_90", "sm_100", "sm_103")
SERVER_LIMIT_CELSIUS = 85.0
SERVER_HEATING_S = 90.0  # an H100's heat sink takes about 40 s for two thirds of its rise
SETTLED = 0.01  # more samples within so narrow a range cannot move their median out of it
BEHIND = 0.03  # in a trial
MIN_SAMPLES = 3
JUDGED_SAMPLES = 6  # the fewest in which drift or two humps can be told from chance

_SECONDS = {"quick": 0.05, "standard": 0.3, "full": 2.0}
_SAMPLES = {"quick": 5, "standard": 11, "full": 21}
_SUSTAINED_SECONDS = {"quick": (1.0, 1.0), "standard": (20.0, 90.0), "full": (600.0, 600.0)}


@dataclass(frozen=True)
class Pace:
    """The effort for one variant."""

    seconds: float
    samples: int
    exact_samples: bool = False
    sustain: tuple[float, float] | None = None  # the least and the most seconds
    least_samples: int = MIN_SAMPLES
    settles: bool = False  # whether it may stop at `least_samples`

    @classmethod
    def of(cls, effort: Effort, profile: Profile, sustain: bool = False) -> "Pace":
        fewest = MIN_SAMPLES if profile == "quick" else JUDGED_SAMPLES
        settles = profile == "standard"
        if not sustain:
            seconds, samples = effort.seconds or _SECONDS[profile], effort.samples or _SAMPLES[profile]
            return cls(seconds, samples, bool(effort.samples), None, fewest, settles and not effort.samples)
        least, most = _SUSTAINED_SECONDS[profile]
        bounds = (effort.seconds or least, max(effort.max_seconds or effort.seconds or most, effort.seconds or least))
        return cls(_SECONDS[profile], _SAMPLES[profile], sustain=bounds, least_samples=fewest, settles=settles)

    @property
    def warm_up_s(self) -> float:
        return self.seconds / 3

    @property
    def calls_s(self) -> float:
        """For samples of one call each, with their resets. They vary far less than a batch's."""
        return self.seconds / 8

    def calls(self, call_s: float) -> int:
        if self.exact_samples:
            return self.samples
        return max(self.least_samples, min(3 * self.samples - 2, int(self.calls_s / call_s)))

    def rounds(self, launch_s: float) -> int:
        """Slow launches get fewer samples, so that the time spent stays bounded."""
        if self.exact_samples:
            return self.samples
        return max(self.least_samples, min(self.samples, round(2 * self.seconds / launch_s)))

    def settled(self, variants: Iterable[Sequence[float]]) -> bool:
        """Whether one more round is enough. All stop together: each one's heat is part of the others' conditions."""
        return self.settles and all(
            len(samples) + 1 >= self.least_samples and max(samples) - min(samples) <= SETTLED * min(samples)
            for samples in variants
        )


def launches(sample_s: float, launch_s: float) -> int:
    return max(1, round(sample_s / launch_s))


def contenders(costs: Sequence[Sequence[float]]) -> list[bool]:
    """Of rivals that have each been timed more than once: whose best is near every other's worst."""
    bar = (1 + BEHIND) * min(map(max, costs), default=0)
    return [min(each) <= bar for each in costs]


def levelled(times: Sequence[float], rates: Sequence[float], celsius: Sequence[float | None], arch: str = "") -> bool:
    """Whether the last third of a run matches the third before it, in rate and, where readable, temperature."""
    span = times[-1] - times[0]
    middle, last = (
        [index for index, t in enumerate(times) if low * span / 3 < t - times[0] <= (low + 1) * span / 3 + 1e-9]
        for low in (1, 2)
    )
    if min(len(middle), len(last)) < MIN_SAMPLES:
        return False
    before, after = (statistics.median(rates[index] for index in window) for window in (middle, last))
    if not abs(after - before) <= LEVEL_RATE * before:
        return False
    cooler, warmer = ([c for index in window if (c := celsius[index]) is not None] for window in (middle, last))
    if not (cooler and warmer):
        return True
    now = statistics.fmean(warmer)
    change = abs(now - statistics.fmean(cooler))
    # At its power limit even a server's card loses clock with each degree, which the rate then shows.
    unmoved = abs(after - before) * SERVER_HEATING_S <= SETTLED * before * span / 3
    headroom = SERVER_LIMIT_CELSIUS - now if arch in SERVER_ARCHS and unmoved else 0
    return change <= max(LEVEL_CELSIUS, max(CREEP_CELSIUS_PER_S, headroom / SERVER_HEATING_S) * span / 3)
