"""The last word on a comparison, and the whole of it as Markdown or JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from gpubench.bench.results.pairs import Pair
from gpubench.harness.record import markdown
from gpubench.harness.record.row import figure
from gpubench.text import one_line

Outcome = Literal["ok", "slower", "undecided", "wrong answer", "failed", "unmatched"]

TITLES = ("Benchmark", "A", "B", "Speed B/A", "Interval", "Verdict")


@dataclass
class Comparison:
    outcome: Outcome
    summary: str  # one sentence that explains the outcome
    limit: float | None
    rounds: int
    settled: bool  # more rounds cannot make it pass, or need not
    pairs: list[Pair]
    warnings: list[str]

    def notes(self) -> list[str]:
        """Each note once, after the figures that it concerns."""
        concerned: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            for note in pair.notes:
                concerned.setdefault(note, []).append(pair)
        return [f"{_names(pairs)}: {note}" for note, pairs in concerned.items()]


def conclude(pairs: list[Pair], limit: float | None, complete: bool, one_round: bool) -> tuple[Outcome, str, bool]:
    """The outcome, its sentence, and whether it is settled. To pass a limit, every whole interval must be within it."""
    if wrong := [pair for pair in pairs if pair.verdict == "wrong answer"]:
        return "wrong answer", f"Wrong or differing answers: {_names(wrong)}.", True
    if failed := [pair for pair in pairs if pair.verdict == "failed" and pair.judged]:
        return "failed", f"Failed: {_names(failed)}.", True
    if all(pair.a is None or pair.b is None for pair in pairs):
        return "unmatched" if limit is None else "undecided", "A and B have no figure in common.", True
    held = [pair for pair in pairs if pair.judged and not pair.on_host and pair.verdict != "unmatched"]
    if limit is None:
        verdicts = [pair.verdict for pair in held or pairs]
        counts = ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts))
        return "ok", f"B against A: {counts}.", True
    slow = f"more than {100 * limit:g}% slower"
    if slower := [pair for pair in held if pair.interval and pair.interval[1] < 1 - limit]:
        return "slower", f"B is {slow}: {_names(slower)}.", True
    if blocked := [pair for pair in held if pair.obstacle]:
        alike = [pair for pair in blocked if pair.obstacle == blocked[0].obstacle]
        return "undecided", f"Undecided whether B is {slow}. {_names(alike)}: {alike[0].obstacle}.", True
    if not complete or not held:
        return "undecided", "Undecided: a run is not complete, or has no figure of its own to judge.", True
    if one_round:
        return "undecided", f"Undecided whether B is {slow}: one round shows nothing of the noise between runs.", False
    if unsure := [pair for pair in held if not pair.interval or pair.interval[0] < 1 - limit]:
        return "undecided", f"Undecided whether B is {slow}: {_names(unsure)}.", False
    aside = [pair for pair in pairs if pair.on_host or (not pair.judged and pair.verdict == "slower")]
    return "ok", f"Nothing in B is {slow}." + (f" Not judged: {_names(aside)}." if aside else ""), True


def _names(pairs: list[Pair]) -> str:
    more = f" and {len(pairs) - 3} more" if len(pairs) > 3 else ""
    return "; ".join(pair.name for pair in pairs[:3]) + more


def cells(pair: Pair) -> list[str]:
    """A line under TITLES."""
    return [
        one_line(f"{pair.name} ({pair.unit})" if pair.unit else pair.name),
        *("-" if value is None else figure(value) for value in (pair.a, pair.b)),
        "-" if pair.ratio is None else _ratio(pair.ratio),
        "-".join(map(_ratio, pair.interval)) if pair.interval else "-",
        pair.verdict + " ⚠" * bool(pair.notes),
    ]


def _ratio(value: float) -> str:
    return f"{value:.3f}" if value < 1000 else f"{value:.3g}"


def to_markdown(comparison: Comparison, name_a: str, name_b: str) -> str:
    rows = [cells(pair) for pair in comparison.pairs]
    for row, pair in zip(rows, comparison.pairs, strict=True):
        row[-1] += "" if pair.judged and not pair.on_host else " (not judged)"
    rounds = f" {comparison.rounds} rounds." if comparison.rounds > 1 else ""
    blocks = [
        f"**{markdown.escape(one_line(comparison.summary))}**\n",
        markdown.escape(one_line(f"A: {name_a}. B: {name_b}.{rounds}")) + "\n",
        markdown.table(TITLES, rows),
        "".join(f"- ⚠ {markdown.escape(one_line(note))}\n" for note in comparison.notes() + comparison.warnings),
    ]
    return "\n".join(filter(None, blocks))


def to_dict(comparison: Comparison, name_a: str, name_b: str) -> dict[str, Any]:
    """Ready for `json.dumps`."""
    return {"format": 1, "a": name_a, "b": name_b, **asdict(comparison)}
