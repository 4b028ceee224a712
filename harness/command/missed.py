"""Figures that a pattern misses only for how they are printed: `1.4 s` among lines in `ms`, `1.2k`, or a `nan`.

Each is replaced by a figure that the pattern did match, and the user's own pattern then says whether it belongs.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpubench.harness.command import quantities
from gpubench.harness.command.matches import MAX_CONTEXT, MAX_MATCHES, Match, Words, describe, value_of, words
from gpubench.harness.command.quantities import Quantity
from gpubench.harness.faults import Failure
from gpubench.harness.record import units

MAX_LEFT_OUT = 100

_STYLE = str.maketrans("", "", "0123456789.")
_OTHER_DIGITS = str.maketrans("0123456789", "1234567891")
_DIGIT = re.compile("[0-9]")
_RATE = re.compile(r"/|p[se]|P[sS]|[0-9] *[kKMGTPhH]")  # one is in every spelling of a rate
_SYNTAX = re.compile(r"\(\?P<\w+>|\\[a-zA-Z]|\[\^?(?:\\.|[^\\\]])+\]|\{[\d,]+\}")


@dataclass
class Missed:
    counted: list[Match] = field(default_factory=list)
    left_out: list[Match] = field(default_factory=list)  # unlike every matched line, but perhaps the same figure


class Search:
    """`examples` are the pattern's own matches, in any run of the program."""

    def __init__(self, pattern: re.Pattern[str], unit: str, examples: Sequence[Match]) -> None:
        self.pattern, self.literal = pattern, _SYNTAX.sub(" ", pattern.pattern).replace("\\", "")
        distinct = {(each.before + "\n" + each.after).translate(_STYLE): each for each in examples}.values()
        self.example = examples[0] if examples else None
        self.places = set(map(_place, distinct))
        self.above = max((2 * each.lines_above for each in examples), default=pattern.pattern.count(r"\n"))
        self.below = max((each.lines_below for each in examples), default=0)
        self.spelt = {each.quantity.unit for each in examples}
        self.styles = {each.printed.translate(_STYLE) for each in examples}
        self.unit = unit or (examples[0].quantity.unit if examples else "")
        asked = set(re.findall(r"[^\W\d]\w+", re.sub(rf"(?<!\w){units.SPELLING}", " ", self.literal)))
        self.known = {word for before, after, _ in self.places for word in before + after}
        self.names_rows = bool({"case", "variant"} & pattern.groupindex.keys())
        # A line with none of these is passed over at once.
        self.clues = (self.known & asked) or (set() if self.names_rows else self.known) if examples else asked
        self.figure = _RATE if units.parse(self.unit).is_rate and "" not in self.spelt else _DIGIT
        if examples:
            self.stand_ins = [examples[0].printed]
        else:
            # With no line to be like, the pattern must say what it is after: many other lines hold a time or a speed.
            clear = (
                asked
                or self.names_rows
                or (units.parse(unit).is_rate and units.parse(unit).of not in ("byte", "iteration"))
            )
            names = {unit, *re.findall(rf"(?<!\w){units.SPELLING}", self.literal)} if clear else set()
            self.stand_ins = [each + name for name in sorted(names) for each in ("1.5 ", "15 ", "1.5", "15")]

    def __call__(self, text: str, found: Sequence[Match]) -> Missed:
        missed, lines = Missed(), text.split("\n")
        taken = {(each.line, len(each.before)) for each in found}
        passed_over = {line for each in found for line in range(each.line - each.lines_above, each.line)}
        # Lines that differ only in digits which the pattern does not name, those of checksums too, share their fate.
        unnamed = bytes(digit for digit in b"0123456789abcdef" if chr(digit) not in self.literal)
        outlines = text.encode().translate(bytes.maketrans(unnamed, b"#" * len(unnamed))).split(b"\n")
        barren: set[bytes] = set()
        for index, outline in enumerate(outlines if self.stand_ins else []):
            if outline in barren:
                continue
            barren.add(outline)
            if len(lines[index]) > MAX_CONTEXT or not self._is_worth_a_look(lines[index]):
                continue
            for match, displaces in self._trials(lines, index, taken):
                counts = self._counts(match)
                if (displaces or index in passed_over) and (counts or self._is_respelt(match)):
                    raise Failure(
                        f"its pattern passes over {match.printed!r} in {match.text[:120]!r} and takes another "
                        "number; let it accept any unit there, as (?P<unit>\\S+) does, or spell out what stands "
                        "before the figure"
                    )
                if counts:
                    missed.counted.append(match)
                    barren.discard(outline)
                elif len(missed.left_out) < MAX_LEFT_OUT and self._may_belong(match):
                    missed.left_out.append(match)
                    barren.discard(outline)
            if len(missed.counted) + len(found) > MAX_MATCHES:
                raise Failure(f"its pattern matches more than the limit of {MAX_MATCHES} times")
        return missed

    def _is_worth_a_look(self, line: str) -> bool:
        if self.clues:
            return any(map(line.__contains__, self.clues))
        return "nan" in (lowered := line.lower()) or "inf" in lowered or bool(self.figure.search(line))

    def _counts(self, match: Match) -> bool:
        # A `nan` counts wherever a number would have.
        as_printed = match.quantity.is_nan and (bool(match.quantity.unit) or "" in self.spelt)
        return not self.example or as_printed or _place(match) in self.places

    def _may_belong(self, match: Match) -> bool:
        return self._is_respelt(match) and bool(self.names_rows or self.known & {*words(match.text)})

    def _is_respelt(self, match: Match) -> bool:
        """The metric's kind of figure, printed otherwise. The `12s` that a loop has run for is not its `ms/step`."""
        pairs = [(match.quantity.unit or each, each) for each in self.spelt]
        inverse = any(by.inverse for pair in pairs if (by := quantities.conversion(*pair)))
        return (inverse or any(units.factor(*pair) for pair in pairs)) and self._is_odd(match.printed)

    def _is_odd(self, printed: str) -> bool:
        return printed.translate(_STYLE) not in self.styles

    def _fits(self, quantity: Quantity) -> bool:
        if not quantity.unit:
            return "" in self.spelt or bool(self.example and (quantity.suffix or quantity.is_nan))
        return any(quantities.conversion(quantity.unit, each) for each in {self.unit, *self.spelt} - {""})

    def _trials(self, lines: list[str], index: int, taken: set[tuple[int, int]]) -> Iterator[tuple[Match, bool]]:
        """The line's figures that the pattern matches once they are respelt, and whether it then loses another."""
        line = lines[index]
        head = "".join(f"{each}\n" for each in lines[max(0, index - self.above) : index])
        foot = "".join(f"\n{each}" for each in lines[index + 1 : index + 1 + self.below])
        found = quantities.every(line, self.unit)
        for quantity in found:
            if (index, quantity.start) in taken or not self._fits(quantity):
                continue
            for start, respelt in self._respellings(line, found, quantity):
                matches = list(self.pattern.finditer(head + respelt + foot))
                wanted = range(len(head) + start, len(head) + start + max(map(len, self.stand_ins)))
                if match := next((each for each in matches if value_of(each)[1] in wanted), None):
                    described = describe(match, quantity, index, line)
                    # A name that was respelt is not the row's.
                    if all(each in " ".join((head + line + foot).split()) for each in described[:3]):
                        yield described, len(matches) <= len(self.pattern.findall(head + line + foot))
                    break

    def _respellings(self, line: str, found: list[Quantity], quantity: Quantity) -> Iterator[tuple[int, str]]:
        """The line with a stand-in, and where that starts. Then with the example's units in its other columns too."""
        odd = self._is_odd(line[quantity.start : quantity.end])
        # Where one figure is a `nan`, the others in its line often are.
        line = re.sub(rf"(?<!\w){quantities.NOT_A_NUMBER}", lambda nan: "1.".ljust(len(nan[0]), "1"), line)
        for stand_in in self.stand_ins if odd else []:
            yield quantity.start, line[: quantity.start] + stand_in + line[quantity.end :]
        if not self.example:
            return
        model = self.example.before + self.example.printed + self.example.after
        theirs = [each for each in quantities.every(model, self.unit) if each.unit]
        ours = [each for each in found if each.unit]
        if len(ours) != len(theirs):
            return
        # Other digits, so that a pattern which picks the lines of `64 MiB` still passes over those of `64 GiB`.
        swaps = {
            own: model[other.start : other.end].translate(_OTHER_DIGITS)
            for own, other in zip(ours, theirs, strict=True)
            if own != quantity and own.unit != other.unit and quantities.conversion(own.unit, other.unit)
        }
        if swaps:
            start = quantity.start + sum(
                len(new) - (own.end - own.start) for own, new in swaps.items() if own.end <= quantity.start
            )
            swaps[quantity] = self.stand_ins[0] if odd else line[quantity.start : quantity.end]
            for own in sorted(swaps, key=lambda each: -each.start):
                line = line[: own.start] + swaps[own] + line[own.end :]
            yield start, line


def _place(match: Match) -> tuple[Words, Words, int]:
    """The wording of its line, and which column of numbers it is in."""
    since_word = re.split(r"[^\W\d]\w*", quantities.ANY.sub("0", match.before))[-1]
    return *match.wording(), len(re.findall(r"[\d.:/-]*\d", since_word))
