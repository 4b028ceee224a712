"""Which card is fastest for this work, and which is cheapest?"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from gpubench.bench.results.compare import BETWEEN_MACHINES
from gpubench.bench.results.figures import better, figure, joined, number
from gpubench.bench.results.latest import Latest, is_the_cards
from gpubench.bench.results.report import curves
from gpubench.bench.results.report.blocks import (
    Bar,
    Bars,
    Block,
    Cell,
    Picker,
    Question,
    Table,
    View,
    address,
    figure_cell,
    link,
    listed,
    name_of,
    picker,
    times,
)
from gpubench.bench.results.survey import Work, method
from gpubench.bench.results.table import clipped
from gpubench.harness.record import units
from gpubench.harness.record.row import figure as digits
from gpubench.harness.record.schema import Measurement

TITLE = "Which card?"

Cards = dict[str, Latest]


class Standing(NamedTuple):
    """Speed is as a share of the fastest card's."""

    card: str
    speed: float
    per_dollar: float | None
    doubtful: bool


def question(found: Sequence[Latest]) -> Question:
    by_work: dict[Work, Cards] = defaultdict(dict)
    for each in found:
        if each.lead and each.lead.role != "derived":
            by_work[each.work][each.card] = each
    speeds = {work: ranked for work, cards in by_work.items() if len(ranked := _speeds(cards)) > 1}
    if not speeds:
        cards = list(dict.fromkeys(each.card for each in found))
        why = f"Only {cards[0]} has been measured" if len(cards) == 1 else "No two cards have a figure to compare"
        view = View("#cards", f"{why}.", [], ["To compare cards: fab run --stacks h100,rtx4090"])
        return Question(TITLE, Cell("Nothing to compare", tone="soft"), False, [view])
    packs: dict[str, list[Work]] = defaultdict(list)
    for work in speeds:
        packs[work.pack].append(work)
    scopes = {"#cards": list(speeds)} | {address("cards", pack): works for pack, works in packs.items()}
    pickers = picker("Work", zip(["All", *packs], scopes, strict=True)) if len(packs) > 1 else []
    scopes |= {address("cards", *work): [work] for work in speeds}
    made = [_view(href, {work: by_work[work] for work in works}, speeds, pickers) for href, works in scopes.items()]
    return Question(TITLE, Cell(made[0][0]), True, [view for _, view in made])


def _speeds(cards: Cards) -> dict[str, float]:
    """Of the cards whose figures are alike in unit and method. More is faster."""
    rows = {card: each.lead for card, each in cards.items() if each.lead and is_the_cards(each.lead)}
    rows = {card: row for card, row in rows.items() if better(row) and not row.detail.get("on_host")}
    usual = Counter((row.unit, method(row)) for row in rows.values()).most_common(1)
    return {
        card: (row.value or 1) ** (1 if row.better == "higher" else -1)
        for card, row in rows.items()
        if (row.unit, method(row)) == usual[0][0]
    }


def _price(each: Latest) -> float | None:
    """Only for a rate or a time: a card's price says nothing of a score or an error."""
    price = each.summary.usd_per_hour or 0
    return price if price > 1e-9 and _is_speed(each) else None


def _is_speed(each: Latest) -> bool:
    unit = units.parse(_lead(each).unit or "")
    return unit.is_rate or unit.is_time


def _lead(each: Latest) -> Measurement:
    assert each.lead
    return each.lead


def _standings(works: dict[Work, Cards], speeds: dict[Work, dict[str, float]]) -> tuple[list[Standing], list[Work]]:
    """Over the works that all have, of the cards that have the most widely measured one."""
    cards = max((speeds[work].keys() for work in works), key=len)
    shared = [work for work in works if speeds[work].keys() >= cards]
    # A count, or a disk's rate by the host's clock, would sway the mean and say nothing of the card.
    examples = [works[work][next(iter(cards))] for work in shared]
    shared = [each.work for each in examples if _is_speed(each) and method(_lead(each)) != "host"] or shared
    means = {card: geometric_mean(speeds[work][card] for work in shared) for card in cards}
    costed = [work for work in shared if any(_price(each) for each in works[work].values())]
    found = []
    for card in sorted(means, key=lambda card: -means[card]):
        values = [speeds[work][card] / price for work in costed if (price := _price(works[work][card]))]
        per_dollar = geometric_mean(values) if values and len(values) == len(costed) else None
        doubtful = any(works[work][card].is_doubtful(_lead(works[work][card])) for work in shared)
        found.append(Standing(card, means[card] / max(means.values()), per_dollar, doubtful))
    return found, shared


def _winners(scores: dict[str, float], best: str, more: str) -> tuple[str, str]:
    """In a few words and in a sentence. Two rentals of one model differ, so a narrow lead is none."""
    first, second, *_ = sorted(scores, key=lambda card: -scores[card])
    level = [card for card in scores if scores[card] * (1 + BETWEEN_MACHINES) >= scores[first]]
    if len(level) > 1:
        names = listed(sorted(level, key=lambda card: -scores[card]))
        return f"{len(level)} tie for {best}", f"{names} are {best}, within {BETWEEN_MACHINES:.0%} of each other."
    return f"{first} {best}", f"{first} is {best}: {times(scores[first] / scores[second])} {more} {second}."


def _other_leads(ranked: list[str], speeds: dict[Work, dict[str, float]]) -> str:
    """A mean hides that the answer may depend on the work."""
    best = [max((cards[card] / cards[ranked[0]], card, work) for card in ranked) for work, cards in speeds.items()]
    if not (leads := [lead for lead in best if lead[0] > 1 + BETWEEN_MACHINES]):
        return ""
    ratio, card, work = max(leads)
    more = f", and {ranked[0]} trails in {len(leads) - 1} more" if len(leads) > 1 else ""
    return f"But {card} is {times(ratio)} as fast in {work}{more}."


def _view(
    href: str, works: dict[Work, Cards], speeds: dict[Work, dict[str, float]], pickers: list[Picker]
) -> tuple[str, View]:
    standings, shared = _standings(works, speeds)
    priced = {each.card: each.per_dollar for each in standings if each.per_dollar}
    but = _other_leads([each.card for each in standings], {work: speeds[work] for work in shared})
    fastest = "fastest on the whole" if but else "fastest"
    said = [_winners({each.card: each.speed for each in standings}, fastest, "the speed of")]
    said += [_winners(priced, "cheapest", "as much work for a dollar as")] if len(priced) > 1 else []
    answer = " ".join(filter(None, [said[0][1], but, *(text for _, text in said[1:])]))
    notes = [
        f"{shared[0]}: each card's best variant, in its latest run."
        if len(shared) == 1
        else f"The geometric mean of the {len(shared)} benchmarks that these cards share: the best variant of each, "
        "in its latest run."
    ]
    ranked = {each.card for each in standings}
    if left_out := [card for cards in works.values() for card in cards if card not in ranked]:
        notes.append(f"Not ranked, for want of a comparable figure: {listed(left_out, 8)}.")
    if unpriced := [each.card for each in standings if not each.per_dollar]:
        notes.append(f"No hourly price for {listed(unpriced, 8)}.")
    if len({works[work][card].summary.commit for work in shared for card in ranked}) > 1:
        notes.append("⚠ These figures are not all of one commit.")
    blocks = _of_one(works[shared[0]], standings) if len(shared) == 1 else _of_many(standings, priced)
    if len({work.pack for work in works}) == 1:
        members = (each for cards in works.values() for each in cards.values())
        blocks += [chart for sweep in curves.sweeps(members) for chart in curves.by_card(sweep)]
    blocks.append(_by_card(works[shared[0]], standings, len(shared) == 1))
    if len(works) > 1:
        blocks.append(_by_work(works, speeds, [each.card for each in standings] + list(dict.fromkeys(left_out))))
    return ", ".join(brief for brief, _ in said), View(href, answer, blocks, notes, pickers)


def _of_many(standings: list[Standing], priced: dict[str, float]) -> list[Block]:
    def bars(shares: dict[str, float]) -> list[Bar]:
        doubtful = {each.card for each in standings if each.doubtful}
        return [
            Bar(card, share, f"{share:.0%}", address("figures", card), card=card, doubtful=card in doubtful)
            for card, share in sorted(shares.items(), key=lambda pair: -pair[1])
        ]

    blocks: list[Block] = [Bars("Speed", "of the fastest", bars({each.card: each.speed for each in standings}))]
    if len(priced) > 1:
        shares = {card: value / max(priced.values()) for card, value in priced.items()}
        blocks.append(Bars("Work for a dollar", "of the cheapest, at the price that was paid", bars(shares)))
    return blocks


def _of_one(cards: Cards, standings: list[Standing]) -> list[Block]:
    def bar(each: Latest, value: float, text: str) -> Bar:
        row = _lead(each)
        label = joined([each.card, name_of(each, row)])
        return Bar(label, value, text, link(each, row), card=each.card, doubtful=each.is_doubtful(row))

    ranked = [cards[each.card] for each in standings]
    first = _lead(ranked[0])
    speed = [bar(each, _lead(each).value or 0, clipped(figure(_lead(each)), 60)) for each in ranked]
    blocks: list[Block] = [Bars(str(ranked[0].work), curves.DIRECTIONS[first.better], speed)]
    for title, measure in (("Work for a dollar", _for_a_dollar), ("Work for a joule", _for_a_joule)):
        bars = [bar(each, *found) for each in ranked if (found := measure(each))]
        if len(bars) > 1:
            blocks.append(Bars(title, "higher is better", sorted(bars, key=lambda each: -each.value)))
    return blocks


def _for_a_dollar(each: Latest) -> tuple[float, str] | None:
    row, price = _lead(each), _price(each)
    if not (price and row.value and row.unit):
        return None
    noun = row.unit.rpartition("/")[0]
    if noun and (to_second := units.factor(row.unit, f"{noun}/s")):
        return _amount(row.value * to_second * 3600 / price, noun)
    if seconds := units.factor(row.unit, "s"):
        return _amount(3600 / price / (row.value * seconds), "runs")
    return None


def _for_a_joule(each: Latest) -> tuple[float, str] | None:
    row = _lead(each)
    value = number(row.detail.get("per_joule"))
    return _amount(value, (row.unit or "").rpartition("/")[0]) if value else None


def _amount(value: float, noun: str) -> tuple[float, str]:
    return value, clipped(f"{float(f'{value:.4g}'):,.0f} {noun}" if value >= 1e4 else f"{digits(value)} {noun}", 60)


def _by_card(cards: Cards, standings: list[Standing], single: bool) -> Table:
    best = max((each.per_dollar or 0 for each in standings), default=0)
    rows: list[list[Cell | str]] = []
    for card, speed, per_dollar, _ in standings:
        each, share = cards[card], (per_dollar or 0) / (best or 1)
        price = each.summary.usd_per_hour
        rows.append(
            [
                Cell(card, address("figures", card)),
                *([figure_cell(each, _lead(each))] if single else []),
                Cell(f"{speed:.0%}", order=speed),
                Cell(f"${price:.2f}", order=price) if price else "",
                Cell(f"{share:.0%}", order=share) if share else "",
                each.summary.revision if each.summary.commit else "",
                Cell(each.summary.name, address("run", each.summary.name)),
            ]
        )
    titles = ["Card", *["Figure"] * single, "Speed", "An hour", "Work for a dollar", "Commit", "Run"]
    return Table("By card", titles, rows)


def _by_work(works: dict[Work, Cards], speeds: dict[Work, dict[str, float]], order: list[str]) -> Table:
    def cell(work: Work, card: str) -> Cell | str:
        if not (each := works[work].get(card)):
            return ""
        row = _lead(each)
        made = figure_cell(each, row, "good" if speeds[work].get(card) == max(speeds[work].values()) else "")
        made.text += f" ({name_of(each, row)})" if row.role == "competitor" else ""
        return made

    rows = [[Cell(str(work), address("cards", *work)), *(cell(work, card) for card in order)] for work in works]
    return Table("By benchmark, with the fastest in green", ["Benchmark", *order], rows)
