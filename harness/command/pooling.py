"""Whether the matches of one row, in one run of the program, are repeats of one thing."""

import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from gpubench.harness.command import symbols
from gpubench.harness.command.matches import NAME, Match, words
from gpubench.harness.faults import Failure
from gpubench.harness.record.schema import Finding

AGREE_WITHIN = 0.1
HEADING_LINES = 6
HEADING_REACH = 200  # lines above a match
HICCUP_SHARE = 0.2
FAR_APART = 5


def require_one_thing(found: Sequence[Match], values: Sequence[float], lines: list[str], matched: set[int]) -> None:
    """They are if they agree, or if only lines that read alike, under the same headings, disagree."""
    if _agree(values):
        return
    counted = _is_counted(found)
    # In a log, `512B` is a size and no name. Of two figures in one line, the words before each tell `min` from `max`.
    sides = ([[w for w in side if not (counted and w[0].isdigit())] for side in each.wording()] for each in found)
    wordings = [(tuple(before), tuple(dict.fromkeys(before + after))) for before, after in sides]
    whole = symbols.of_lines([(each.before + each.printed + each.after).replace(each.answer, "") for each in found])
    labels = symbols.of_lines([_label(each) for each in found])
    if pair := _disagreeing(list(zip(wordings, whole, labels, strict=True)), values, 1):
        raise _blend([found[index] for index in pair], [found[index].text for index in pair], "")
    if counted:
        return
    headings = _headings(found, lines, matched)
    # One odd line among many may follow any message: a compile's, or a checkpoint's.
    least = 2 if len(found) * HICCUP_SHARE > 1 else 1
    marks = zip(*(symbols.of_lines(level) for level in zip(*headings, strict=False)), strict=True)
    kinds = [tuple(zip(map(words, block), each, strict=False)) for block, each in zip(headings, marks, strict=True)]
    if pair := _disagreeing(kinds, values, least):
        level = next(at for at, (one, other) in enumerate(zip(*(kinds[i] for i in pair), strict=True)) if one != other)
        above = [headings[index][level] for index in pair]
        shown = [f"{' '.join(line.split())} ... {found[index].text}" for line, index in zip(above, pair, strict=True)]
        raise _blend([found[index] for index in pair], shown, " on the heading")


def _label(match: Match) -> str:
    """What stands before the figure, up to its last word."""
    last = next(reversed(words(match.before)), "")
    return match.before[: max(0, match.before.rfind(last))].replace(match.answer, "") if last else ""


def _agree(values: Sequence[float]) -> bool:
    return max(values) - min(values) <= (AGREE_WITHIN + 1e-9) * min(map(abs, values))


def _disagreeing(kinds: Sequence[Hashable], values: Sequence[float], least: int) -> list[int]:
    """A match from each of the two kinds whose medians are furthest apart, unless all agree."""
    groups = defaultdict(list)
    for index, kind in enumerate(kinds):
        groups[kind].append(index)
    kept = [group for group in groups.values() if len(group) >= least]
    if len(values) - sum(map(len, kept)) > max(2, HICCUP_SHARE * len(values)):
        kept = list(groups.values())
    medians = sorted((statistics.median(values[index] for index in group), group[0]) for group in kept)
    return [] if _agree([median for median, _ in medians]) else sorted([medians[0][1], medians[-1][1]])


def _is_counted(found: Sequence[Match]) -> bool:
    """Lines that one counter runs through are one log, whatever is printed between them."""
    columns = zip(
        *(re.findall(rf"(?<![\d.])(?!{NAME})\d{{1,18}}(?![\d.])", each.before) for each in found), strict=False
    )
    for column in columns if len(found) > 2 else []:
        steps = {int(later) - int(earlier) for earlier, later in pairwise(column[1:])}
        # A log's first step often comes early: 1, 10, 20, 30.
        if len(steps) == 1 and 0 < int(column[1]) - int(column[0]) <= min(steps):
            return True
    return False


def _headings(found: Sequence[Match], lines: list[str], matched: set[int]) -> list[list[str]]:
    """For each match, the nearest unmatched lines that lie between it and the one before, or else that one's."""
    blocks: list[list[str]] = []
    # The first block also holds the program's banner, so only as many lines count as every block has.
    previous, depth = -1, HEADING_LINES
    for match in found:
        block: list[str] = []
        for index in range(match.line - 1, max(previous, match.line - HEADING_REACH), -1):
            line = lines[index][:400]
            if index not in matched and (said := words(line)) and (not block or said != words(block[-1])):
                block.append(line)
                if len(block) == depth:
                    break
        blocks.append(block or (blocks[-1] if blocks else []))
        previous, depth = match.line, len(block) or depth
    return [(block or [""] * depth)[:depth] for block in blocks]


def _blend(pair: list[Match], shown: list[str], where: str) -> Failure:
    group = "variant" if pair[0].case and not pair[0].variant else "case"
    first, second = (set(words(text)) for text in shown)
    names = f"{min(first - second)}|{min(second - first)}" if first - second and second - first else "..."
    lines = "".join(f"\n  {match.printed.strip()} in: {text[:200]}" for match, text in zip(pair, shown, strict=True))
    return Failure(
        f"its matches are of different things:{lines}\nTell them apart with a group{where}, such as "
        f"(?P<{group}>{names}), or narrow the pattern. If they are repeats, add pool = true"
    )


def spread(samples: Sequence[float], pooled: bool) -> list[Finding]:
    """Alike lines may still be a table's rows. Where half of them stand off from the median, it speaks for none."""
    # A table's smallest size may well round to nothing.
    low, high, middle = min(filter(None, samples), default=0), max(samples), statistics.median(samples)
    if low <= 0 or high < 2 * low:
        return []
    text = f"its {len(samples)} matches differ {high / low:.3g}-fold, from {low:g} to {high:g}"
    if (
        not pooled
        and len(samples) > 2
        and 2 * sum(not 0.8 * middle <= each <= 1.25 * middle for each in samples) >= len(samples)
    ):
        return [
            Finding("mixed", f"mixed: {text}; a table needs a (?P<case>...) group, and repeats pool = true", high / low)
        ]
    return [Finding("spread", f"spread: {text}", high / low)] if high >= FAR_APART * low or len(samples) == 2 else []
