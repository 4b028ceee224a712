"""Is our kernel faster than the baseline that ran beside it, and for which shapes?"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from gpubench.bench.results.figures import better, joined, number
from gpubench.bench.results.latest import Latest, is_the_cards, quartiles
from gpubench.bench.results.pairs import SAME_WITHIN
from gpubench.bench.results.report import curves
from gpubench.bench.results.report.blocks import (
    Bar,
    Bars,
    Block,
    Cell,
    Dot,
    Line,
    Lines,
    Question,
    Table,
    View,
    address,
    counted,
    figure_cell,
    link,
    listed,
    name_of,
    picker,
    times,
)
from gpubench.bench.results.survey import method
from gpubench.bench.results.table import clipped
from gpubench.harness.record.schema import Measurement

TITLE = "Beats the baseline?"
MAX_BARS = 16
METHOD = (
    "A speed-up is over the fastest baseline of the same run, and a case counts by our best variant. "
    f"Level is within {SAME_WITHIN:.0%}, or where the middle halves of the samples overlap."
)

_TONES = {"faster": "good", "level": "soft", "slower": "bad", "failed": "bad", "not comparable": "warn"}


class Match(NamedTuple):
    latest: Latest
    ours: Measurement
    theirs: Measurement
    speedup: float | None

    @property
    def verdict(self) -> str:
        if self.speedup is None:
            return "failed" if self.ours.status == "failed" else "not comparable"
        ours, theirs = quartiles(self.ours), quartiles(self.theirs)
        overlap = ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1]
        return (
            "level" if overlap or abs(self.speedup - 1) <= SAME_WITHIN else "faster" if self.speedup > 1 else "slower"
        )

    @property
    def doubtful(self) -> bool:
        return self.latest.is_doubtful(self.ours) or self.latest.is_doubtful(self.theirs)

    @property
    def rival(self) -> str:
        return name_of(self.latest, self.theirs) or "the baseline"


def matches(each: Latest) -> list[Match]:
    """Against the fastest baseline, best first. Of a pack's tunings only the best counts; every candidate does."""
    rows = [row for row in each.rows if "device" not in row.detail]
    theirs = Measurement.best(row for row in rows if row.role == "competitor")
    own = [row for row in rows if row.role == "own" and row.status != "skipped"]
    if not theirs:
        return []
    best = Measurement.best(own)
    shown = [row for row in own if row is best or row.status == "failed" or "speedup" in row.detail]
    return sorted((Match(each, row, theirs, _speedup(row, theirs)) for row in shown), key=lambda it: -(it.speedup or 0))


def _speedup(ours: Measurement, theirs: Measurement) -> float | None:
    alike = (ours.unit, method(ours), better(ours)) == (theirs.unit, method(theirs), theirs.better)
    if not (alike and ours.value and theirs.value and is_the_cards(ours) and is_the_cards(theirs)):
        return None
    return ours.value / theirs.value if ours.better == "higher" else theirs.value / ours.value


def question(found: Sequence[Latest]) -> Question:
    cards: dict[str, dict[str, list[list[Match]]]] = defaultdict(lambda: defaultdict(list))
    for each in sorted(found, key=lambda each: each.summary.started, reverse=True):
        if made := matches(each):
            cards[each.card][each.work.pack].append(made)
    if not cards:
        how = "An op is timed beside its reference, and a command's metric may name a `baseline` variant."
        view = View("#baseline", "No figure has a baseline beside it.", [], [how])
        return Question(TITLE, Cell("No baseline", tone="soft"), False, [view])
    views, briefs = [], []
    for card, packs in cards.items():
        scopes = {address("baseline", card): [case for cases in packs.values() for case in cases]}
        scopes |= {address("baseline", card, pack): cases for pack, cases in packs.items()}
        for pack, (href, cases) in zip([None, *packs], scopes.items(), strict=True):
            pickers = picker("Card", ((other, _place(other, pack, cards[other])) for other in cards))
            pickers += picker("Work", zip(["All", *packs], scopes, strict=True)) if len(packs) > 1 else []
            charts = [_by_pack(card, packs)] if pack is None and len(packs) > 1 else list(_charts(cases))
            answer, notes = _words(card, cases)
            views.append(View(href, answer, [*charts, _table(card, cases)], notes, pickers, METHOD))
            briefs.append(_brief(cases))
    return Question(TITLE, briefs[0], True, views)


def _place(card: str, pack: str | None, packs: dict[str, list[list[Match]]]) -> str:
    return address("baseline", card, pack) if pack in packs else address("baseline", card)


def _brief(cases: list[list[Match]]) -> Cell:
    if len(cases) == 1 and (speedup := cases[0][0].speedup):
        return Cell(f"{times(speedup)} its speed", tone=_TONES[cases[0][0].verdict])
    return Cell(f"Faster in {sum(case[0].verdict == 'faster' for case in cases)} of {len(cases)}")


def _words(card: str, cases: list[list[Match]]) -> tuple[str, list[str]]:
    best = [case[0] for case in cases]
    measured = sorted((each for each in best if each.speedup), key=lambda each: each.speedup or 0)
    names = {name_of(each.latest, each.ours) for each in best}
    ours = names.pop() if len(names) == 1 and "" not in names else "ours"
    notes: list[str] = []
    if failed := [
        name_of(each.latest, each.ours) or "ours" for case in cases for each in case if each.verdict == "failed"
    ]:
        notes.insert(0, f"⚠ {listed(failed)} failed in {counted(len(failed), 'case')}, and has no figure there.")
    if len(best) == 1 and measured:
        only = measured[0]
        said = f"{times(only.speedup or 0)} the speed of {only.rival}"
        return f"On {card}, {ours} has {said} in {only.latest.work}: {only.verdict}.", notes
    counts = Counter(each.verdict for each in best)
    rest = [f"{verdict} in {counts[verdict]}" for verdict in _TONES if counts[verdict] and verdict != "faster"]
    rivals = listed(each.rival for each in best) if len({each.rival for each in best}) == 1 else "the best baseline"
    answer = f"On {card}, {ours} is faster than {rivals} in {counts['faster']} of {counted(len(best), 'case')}"
    if len(measured) > 1:
        ends = [f"{times(each.speedup or 0)} ({each.latest.work})" for each in (measured[-1], measured[0])]
        notes.insert(0, f"From {ends[0]} to {ends[1]}.")
    return f"{answer}{', ' * bool(rest)}{listed(rest, 5)}.", notes


def _tone(speedup: float) -> str:
    return "soft" if abs(speedup - 1) <= SAME_WITHIN else "good" if speedup > 1 else "bad"


def _by_pack(card: str, packs: dict[str, list[list[Match]]]) -> Block:
    bars = []
    for pack, cases in packs.items():
        if best := [case[0] for case in cases if case[0].speedup]:
            mean = geometric_mean(each.speedup or 1 for each in best)
            rivals = listed(name for name, _ in Counter(each.rival for each in best).most_common())
            label = f"{clipped(pack, 60)} against {rivals}: {counted(len(best), 'case')}"
            doubtful = any(each.doubtful for each in best)
            bars.append(Bar(label, mean, times(mean), address("baseline", card, pack), _tone(mean), doubtful=doubtful))
    bars.sort(key=lambda bar: -bar.value)
    return Bars("Speed-up", "geometric mean of each pack; choose one for its cases", bars, ratios=True)


def _charts(cases: list[list[Match]]) -> Iterator[Block]:
    measured = [each for case in cases for each in case if each.speedup]
    several = len({each.ours.variant for each in measured}) > 1 and any(len(case) > 1 for case in cases)
    rivals = {each.rival for each in measured}
    title = joined(["Speed-up", *[f"over {listed(rivals)}"] * (len(rivals) == 1)], " ")

    def label(each: Match) -> str:
        case = str(each.latest.work._replace(pack="")) or str(each.latest.work)
        ours = name_of(each.latest, each.ours) if several else None
        return joined([case, ours, f"over {each.rival}" if len(rivals) > 1 else None])

    bars = [
        Bar(
            label(each),
            each.speedup or 1,
            times(each.speedup or 1),
            link(each.latest, each.ours),
            _TONES[each.verdict],
            doubtful=each.doubtful,
        )
        for each in sorted(measured, key=lambda each: -(each.speedup or 0))
    ]
    if len(bars) > MAX_BARS:
        ends = bars[: MAX_BARS // 2] + bars[-MAX_BARS // 2 :]
        yield Bars(title, f"the {MAX_BARS // 2} best and worst of {len(bars)}", ends, ratios=True)
    elif bars:
        yield Bars(title, "right of the tick, ours is faster", bars, ratios=True)
    by_work = {case[0].latest.work: case for case in cases}
    for sweep in curves.sweeps(case[0].latest for case in cases):
        lines = defaultdict(list)
        for x, latest in sweep.members:
            for each in by_work[latest.work]:
                if each.speedup:
                    text = f"{latest.work}: {times(each.speedup)} {each.rival}"
                    name = name_of(latest, each.ours) if several else "ours"
                    lines[name].append(Dot(x, each.speedup, text, link(latest, each.ours), each.doubtful))
        level = Line("baseline", [Dot(sweep.members[end][0], 1) for end in (0, -1)], style="dotted")
        drawn = [*(Line(name, dots) for name, dots in lines.items()), level]
        yield Lines(sweep.title, f"speed-up by {sweep.parameter}", sweep.parameter, "speed-up", drawn)


def _table(card: str, cases: list[list[Match]]) -> Table:
    rows: list[list[Cell | str]] = []
    for each in (each for case in cases for each in case):
        share = number(each.ours.detail.get("ceiling_share"))
        rows.append(
            [
                Cell(str(each.latest.work), link(each.latest, each.ours)),
                Cell(times(each.speedup), order=each.speedup) if each.speedup else "",
                Cell(each.verdict, tone=_TONES[each.verdict]),
                name_of(each.latest, each.ours),
                figure_cell(each.latest, each.ours),
                each.rival,
                figure_cell(each.latest, each.theirs),
                Cell(f"{share:.0%}", order=share) if share else "",
            ]
        )
    titles = ["Case", "Speed-up", "Verdict", "Ours", "Our figure", "Baseline", "Its figure", "Of ceiling"]
    return Table(f"Every case on {card}", titles, rows)
