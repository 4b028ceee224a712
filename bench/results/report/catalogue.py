"""Every latest figure of one card, and the card against its data sheet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpubench.bench.results.figures import better, figure, joined, number, remarks
from gpubench.bench.results.latest import Latest, quartiles
from gpubench.bench.results.report import curves, sheet
from gpubench.bench.results.report.blocks import (
    WHOSE,
    Bar,
    Bars,
    Block,
    Cell,
    Gauges,
    Question,
    Table,
    View,
    address,
    counted,
    figure_cell,
    link,
    name_of,
    picker,
)
from gpubench.bench.results.report.doubts import Doubt
from gpubench.bench.results.table import clipped
from gpubench.harness.record.row import bound_text
from gpubench.harness.record.schema import Measurement
from gpubench.infra.config.cards import Card

TITLE = "All figures"
MAX_BARS = 24


def question(found: Sequence[Latest], known_cards: list[Card], slow_hosts: list[Doubt]) -> Question:
    cards: dict[str, dict[str, list[Latest]]] = defaultdict(lambda: defaultdict(list))
    for each in sorted(found, key=lambda each: each.summary.started, reverse=True):
        cards[each.card][each.work.pack].append(each)
    views = []
    for card, packs in cards.items():
        everything = [each for members in packs.values() for each in members]
        scopes = {address("figures", card): everything} | {address("figures", card, key): packs[key] for key in packs}
        for pack, (href, members) in zip([None, *packs], scopes.items(), strict=True):
            pickers = picker("Card", ((it, address("figures", it, *[pack] * (pack in cards[it]))) for it in cards))
            pickers += picker("Work", zip(["All", *packs], scopes, strict=True)) if len(packs) > 1 else []
            blocks = [*_gauges(members, known_cards, slow_hosts)] if pack is None else []
            blocks += [chart for sweep in curves.sweeps(members) for chart in curves.by_variant(sweep)]
            blocks += curves.rooflines(members)
            blocks += _bars(members) if pack or len(packs) == 1 else []
            facts = clipped(sheet.facts(members[0].run))
            views.append(View(href, _answer(card, members), [*blocks, _table(members)], [facts] * bool(facts), pickers))
    count = sum(row.value is not None for each in found for row in each.rows)
    if not count:
        how = "A command gives figures through a pack's metrics, or by writing a known JSON format."
        return Question(TITLE, Cell("None", tone="soft"), False, views or [View("#figures", "No figures.", [], [how])])
    return Question(TITLE, Cell(f"{count:,} on {counted(len(cards), 'card')}"), True, views)


def _answer(card: str, members: list[Latest]) -> str:
    measured = [(each, row) for each in members for row in each.rows if row.value is not None]
    if len(measured) == 1:
        return f"{measured[0][0].work} on {card}: {clipped(figure(measured[0][1]), 60)}."
    runs = counted(len({each.summary.name for each in members}), "run")
    return f"{card}: {counted(len(measured), 'figure')}, from {runs}."


def _gauges(members: list[Latest], known_cards: list[Card], slow_hosts: list[Doubt]) -> Iterator[Block]:
    """Of one machine: the latest that has figures to hold against a data sheet. A stack rents many."""
    rated = [each for each in members if any("sheet" in row.detail for row in each.rows)]
    source = (rated or members)[0]
    owners = {id(row): each for each in rated if each.summary.machine == source.summary.machine for row in each.rows}
    rows = (row for each in rated for row in each.rows if id(row) in owners)
    shown = []
    for gauge in sheet.gauges(source.run, rows, sheet.card_of(source.run, known_cards)):
        owner = owners[id(gauge.row)] if gauge.row else source
        href = link(owner, gauge.row) if gauge.row else address("run", owner.summary.name)
        doubtful = bool(gauge.row and owner.is_doubtful(gauge.row))
        cell = Cell(gauge.title + " ⚠" * doubtful, href, tone="bad" if gauge.low else "warn" if doubtful else "")
        shown.append((cell, gauge.share, gauge.floor, clipped(joined([gauge.text, gauge.source], ", "), 160)))
        if gauge.low:
            text = f"{gauge.title} is {gauge.text}, {gauge.share:.0%} of the data sheet; {gauge.floor:.0%} is usual"
            slow_hosts.append(Doubt("A slow host", text, href, owner.summary, False, True))
    if shown:
        yield Gauges("Against the data sheet", "a healthy card passes the tick", shown)


def _bars(members: list[Latest]) -> list[Bars]:
    by_unit = defaultdict(list)
    for each in members:
        for row in each.rows:
            if row.value is not None and row.role != "derived":
                by_unit[row.unit, better(row)].append((each, row))
    return [
        Bars(clipped(unit or "Figures", 40), curves.DIRECTIONS[direction], [_bar(each, row) for each, row in rows])
        for (unit, direction), rows in by_unit.items()
        if 1 < len(rows) <= MAX_BARS
    ][: curves.MAX_CURVES]


def _bar(each: Latest, row: Measurement) -> Bar:
    label = joined([str(each.work), name_of(each, row), "baseline" if row.role == "competitor" else None])
    tone, doubtful = "" if row.role == "own" else "soft", each.is_doubtful(row)
    return Bar(label, row.value or 0, clipped(figure(row), 60), link(each, row), tone, each.card, doubtful)


def _table(members: list[Latest]) -> Table:
    rows: list[list[Cell | str]] = []
    for each in members:
        for row in each.rows:
            middle = quartiles(row)
            spread = (middle[1] - middle[0]) / abs(row.value) if middle and row.value else None
            share = number(row.detail.get("ceiling_share"))
            said = [
                row.reason,
                *(finding.text for finding in remarks(row)),
                f"{share:.0%} of the ceiling" if share else "",
                bound_text(row),
                str(row.detail.get("note") or ""),
            ]
            rows.append(
                [
                    Cell(str(each.work), link(each, row)),
                    name_of(each, row),
                    WHOSE[row.role],
                    figure_cell(each, row),
                    "" if spread is None else Cell(f"{spread:.1%}", order=spread),
                    each.summary.revision,
                    clipped(joined(said), 240),
                ]
            )
    return Table(
        f"Every figure of {members[0].card}",
        ["Benchmark", "Variant", "Whose", "Figure", "Spread", "Commit or time", "Notes"],
        rows,
    )
