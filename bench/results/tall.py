"""The tall table: a line for each case and variant, with the cards side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubench.bench.results.figures import (
    Rate,
    benchmarks,
    card_name,
    chosen_backend,
    joined,
    method,
    number,
    per_dollar,
    remarks,
    settings,
    timer,
    variant_name,
    work_rate,
)
from gpubench.harness.record import units
from gpubench.harness.record.row import figure
from gpubench.harness.record.schema import Run, Status


class Key(NamedTuple):
    case: str
    variant: str


class Point(NamedTuple):
    """One row of one run, without its samples."""

    status: Status
    value: float | None
    unit: str
    speedup: float | None
    rate: Rate | None  # beside a time, from the work that its op declares
    per_dollar: Rate | None
    timer: str
    notes: tuple[str, ...]  # its findings, or why it has no figure
    bound: str


class Column(NamedTuple):
    """One run."""

    card: str
    setting: str  # what else tells it from another run on that card
    stack: str
    points: dict[Key, Point]
    method: str


class TallLine(NamedTuple):
    key: Key
    unit: str
    points: list[Point | None]  # one for each column, all in `unit`

    def name(self) -> str:
        return joined(self.key, " ")

    def unit_of(self, part: str) -> str:
        return next((getattr(each, part).unit for each in self.points if each and getattr(each, part)), "")


def column_of(stack: str, run: Run) -> Column:
    found = benchmarks(run)
    one_pack = len({benchmark.pack for benchmark in found}) == 1
    points = {
        Key(str(benchmark._replace(pack="") if one_pack else benchmark), variant_name(row, run)): Point(
            row.status,
            row.value,
            row.unit or "",
            number(row.detail.get("speedup")) if row.value else None,
            work_rate(row),
            per_dollar(row, run),
            timer(row),
            tuple(filter(None, [row.reason if row.value is None else None, *(each.text for each in remarks(row))])),
            str(row.detail.get("bound") or ""),
        )
        for benchmark, rows in found.items()
        for row in rows
    }
    quick = "quick" if run.profile == "quick" else None
    setting = joined([run.label, *settings(run), chosen_backend(run), quick], " ")
    return Column(card_name(run), setting, stack, points, method(run))


def titles(columns: Sequence[Column]) -> list[str]:
    """The card's name, and as much more as tells the columns apart."""
    names = [column.card for column in columns]
    for more in ([each.setting for each in columns], [each.stack for each in columns], range(1, len(columns) + 1)):
        differing = defaultdict(set)
        for name, each in zip(names, more, strict=True):
            differing[name].add(each)
        names = [
            joined([name, str(each)]) if len(differing[name]) > 1 else name
            for name, each in zip(names, more, strict=True)
        ]
    return names


def lines(columns: Sequence[Column]) -> Iterator[TallLine]:
    """A case's variants stay together. Figures in unlike units, or of different timers, get lines of their own."""
    cases: dict[str, dict[Key, None]] = defaultdict(dict)
    for key in (key for column in columns for key in column.points):
        cases[key.case][key] = None
    for key in (key for keys in cases.values() for key in keys):
        points = [column.points.get(key) for column in columns]
        measured = [point for point in points if point and point.value is not None] or list(filter(None, points))
        kinds: list[Point] = []
        for point in measured:
            if not any(_alike(point, kind) for kind in kinds):
                kinds.append(point)
        timers_differ = len({kind.timer for kind in kinds}) > 1
        for kind in kinds:
            variant = joined([key.variant, f"{kind.timer} timer" if timers_differ else None])
            yield TallLine(Key(key.case, variant), kind.unit, [_converted(point, kind) for point in points])


def _alike(point: Point, other: Point) -> bool:
    return point.value is None or (point.timer == other.timer and units.factor(point.unit, other.unit) is not None)


def _converted(point: Point | None, kind: Point) -> Point | None:
    if not point or not _alike(point, kind):
        return None
    if point.value is None or point.unit == kind.unit:
        return point
    scale, bought = units.factor(point.unit, kind.unit) or 1.0, point.per_dollar
    if bought and not point.rate:
        bought = Rate(bought.value * scale, units.per_dollar(kind.unit))
    return point._replace(value=point.value * scale, unit=kind.unit, per_dollar=bought)


def text(point: Point | None) -> str:
    """The figure alone, as its line has the unit."""
    if not point:
        return ""
    return point.status if point.value is None else figure(point.value) + " ⚠" * bool(point.notes)


def speedup_text(speedup: float | None) -> str:
    return f"{speedup:.2f}x" if speedup and speedup >= 0.1 else f"{speedup:.2g}x" if speedup else ""


def rate_text(rate: Rate | None) -> str:
    return f"{figure(rate.value)} {rate.unit}" if rate else ""


def notes(found: Sequence[TallLine], names: Sequence[str]) -> list[str]:
    """Each note once for each card, after the lines that it concerns."""
    concerned: dict[tuple[str, str], list[str]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for line in found:
        for name, point in zip(names, line.points, strict=True):
            counts[name] += bool(point)
            for note in point.notes if point else ():
                concerned[name, note].append(line.name())
    return [f"{name}, {some(cases, counts[name])}: {note}" for (name, note), cases in concerned.items()]


def bounds(found: Sequence[TallLine], names: Sequence[str]) -> Iterator[str]:
    """For a table with no room for them: the lines that each card's power limit holds."""
    for index, name in enumerate(names):
        if held := [line.name() for line in found if (point := line.points[index]) and point.bound == "power"]:
            yield f"{name}, {some(held, len(found))}: bound by the power limit"


def methods(columns: Sequence[Column], names: Sequence[str]) -> str:
    """Once, where the cards agree."""
    if len({column.method for column in columns}) == 1:
        return columns[0].method
    return " ".join(f"{name}: {column.method}" for name, column in zip(names, columns, strict=True) if column.method)


def some(cases: Sequence[str], of: int) -> str:
    if len(cases) == of > 3:
        return "every line"
    return "; ".join(cases[:3]) + (f" and {len(cases) - 3} more" if len(cases) > 3 else "")
