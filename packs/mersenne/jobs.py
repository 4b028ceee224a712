"""What to square: the default cases, or the user's --set."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from gpubench.harness.pack import Settings
from gpubench.packs.mersenne import lengths

# Each test's first term, and what it adds to each square.
TESTS = {"prp": (3, 0), "ll": (4, -2)}
DEFAULT_ITERATIONS = 2000
MAX_ITERATIONS = 2 * lengths.MAX_EXPONENT

# 64-bit residues by test, exponent and iteration.
PUBLISHED = {
    # From gpuowl 6.5 and CUDALucas 2.06 logs in mersenneforum's gpuOwL thread, May 2019.
    ("prp", 57885161, 2000): "904fc4ed927722e7",
    ("prp", 91260713, 2000): "7f2e65a79606215a",
    ("ll", 57885161, 10000): "76c27556683cd84d",
    ("ll", 91260713, 10000): "a4a207ab75eb658d",
    # From the self-test table of Mlucas.
    ("prp", 1327099, 100): "a27d809bea4b39ea",
    ("ll", 22679, 100): "27f79b322b31fda9",
}


@dataclass(frozen=True)
class Job:
    test: str
    exponent: int
    iterations: int
    length: int

    @classmethod
    def of(cls, test: str, exponent: int, iterations: int) -> "Job":
        return cls(test, exponent, iterations, next(lengths.fitting(exponent)))

    @property
    def published(self) -> str | None:
        return PUBLISHED.get((self.test, self.exponent, self.iterations))

    def __str__(self) -> str:
        return f"{self.test.upper()} of M{self.exponent} at iteration {self.iterations}"


def defaults(quick: bool) -> list[Job]:
    if quick:
        return [Job.of("prp", 1327099, 100)]
    return [Job.of("prp", exponent, DEFAULT_ITERATIONS) for exponent in (57885161, 91260713)]


def requested(settings: Settings, quick: bool) -> list[Job]:
    test = settings.choice("test", "prp", list(TESTS))
    iterations = settings.integer("iterations", DEFAULT_ITERATIONS, 1, MAX_ITERATIONS)
    if "exponent" not in settings:
        if "length" in settings:
            raise settings.refuse("length", "needs --set exponent too")
        return [Job.of(test, job.exponent, iterations) for job in defaults(quick)]
    exponent = settings.integer("exponent", 0, 2, lengths.MAX_EXPONENT)
    if factor := next((each for each in range(2, math.isqrt(exponent) + 1) if exponent % each == 0), None):
        raise settings.refuse("exponent", f"is not prime: {factor} divides it")
    if "length" not in settings:
        return [Job.of(test, exponent, iterations)]
    return [Job(test, exponent, iterations, _length(settings, exponent))]


def _length(settings: Settings, exponent: int) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([km])", settings["length"].strip().lower())
    if match:
        words = Fraction(match[1]) * (1 << 10 if match[2] == "k" else 1 << 20)
    else:
        words = Fraction(settings.integer("length", 0, 1, lengths.LENGTHS[-1]))
    fitting = list(lengths.fitting(exponent))
    if words < fitting[0]:
        shortest = lengths.name(fitting[0])
        raise settings.refuse("length", f"is too short a transform for M{exponent}, which needs {shortest} words")
    if words not in fitting:
        nearest = sorted(sorted(fitting, key=lambda length: abs(length - words))[:2])
        raise settings.refuse("length", f"is not on offer; the nearest are {' and '.join(map(lengths.name, nearest))}")
    return int(words)
