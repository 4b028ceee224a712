"""`@gpubench.op`. See docs/ops.md."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpubench.errors import GpubenchError

MAX_CASES = 1000  # of one op
BASELINES = ("eager", "torch.compile")

Function = Callable[..., Any]
Work = float | Callable[..., float]


@dataclass(frozen=True)
class Op:
    name: str
    make: Function
    reference: Function
    candidates: dict[str, Function]
    parameters: dict[str, list[Any]] = field(default_factory=dict)
    writes: tuple[int | str, ...] = ()
    bytes: Work | None = None
    flops: Work | None = None
    rtol: float | None = None
    atol: float | None = None
    signed: bool = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.make(*arguments, **keywords)

    def combinations(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each case's name, and its values."""
        for values in itertools.product(*self.parameters.values()):
            chosen = dict(zip(self.parameters, values, strict=True))
            yield " ".join([self.name, *(f"{key}={_shown(value)}" for key, value in chosen.items())]), chosen


declared: list[Op] = []  # in the order of their definitions, whether or not a name still refers to them


def op(
    *,
    reference: Function,
    candidates: Function | Sequence[Function] | Mapping[str, Function] = (),
    writes: int | str | Sequence[int | str] = (),
    bytes: Work | None = None,
    flops: Work | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    signed: bool = True,
    **parameters: Any,
) -> Callable[[Function], Op]:
    """Declare an op. The function under it names the op and returns one call's arguments, as a tuple or a dict.

    Each of `parameters` is a list of values, and each combination is a case. `writes` has the positions or names of
    the arguments that a call may change. `bytes` or `flops` is one call's work: a number, or a function of the
    parameters. `rtol` and `atol` replace the derived tolerance. `signed=False` keeps checks to the inputs as made.
    """

    def declare(make: Function) -> Op:
        name = make.__name__
        lists = {
            key: list(value) if isinstance(value, list | tuple | range) else [value]
            for key, value in parameters.items()
        }
        named = _named(candidates)
        if wrong := [key for key, each in {"reference": reference, **named}.items() if not callable(each)]:
            raise GpubenchError(f"The op {name}: {wrong[0]} is not callable.")
        if not 0 < (count := math.prod(map(len, lists.values()))) <= MAX_CASES:
            raise GpubenchError(f"The op {name} has {count} combinations of parameters. Give it 1 to {MAX_CASES}.")
        if not all(0 <= each < math.inf for each in (rtol or 0, atol or 0)):
            raise GpubenchError(f"The op {name}: rtol and atol must be finite, and not negative.")
        written = (writes,) if isinstance(writes, int | str) else tuple(writes)
        declared.append(Op(name, make, reference, named, lists, written, bytes, flops, rtol, atol, signed))
        return declared[-1]

    return declare


def _named(candidates: Function | Sequence[Function] | Mapping[str, Function]) -> dict[str, Function]:
    if isinstance(candidates, Mapping):
        pairs = [(str(key), each) for key, each in candidates.items()]
    else:
        pairs = [(_name(each), each) for each in ([candidates] if callable(candidates) else candidates)]
    named: dict[str, Function] = {}
    for key, each in pairs:
        numbered = itertools.chain([key], (f"{key} #{number}" for number in itertools.count(2)))
        named[next(label for label in numbered if label not in named and label not in BASELINES)] = each
    return named


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # a functools.partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _shown(value: Any) -> str:
    """`float16` for torch.float16, and `64x128` for a shape."""
    if isinstance(value, tuple | list):
        return "x".join(map(_shown, value))
    return _name(value) if callable(value) else "".join(str(value).removeprefix("torch.").split())
