"""A pod's lines on their way to the terminal."""

import io
import re

import pytest

from gpubench.bench.commands.screen import Board, Screen
from gpubench.bench.run import feed as feeding
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.feed import Feed
from gpubench.harness.record import log
from gpubench.infra.config.settings import Settings

OUTPUT = ["[bold]a[/bold]\tb :smile: `fab run`", "", "x" * 300, "| (stage 9/9, step 9/9) mine"]
LOG = [log.stamped(1, log.progress(2, 4, 1, 1, "building")), *(log.OUTPUT_MARK + each for each in OUTPUT), "RESULT"]


@pytest.mark.parametrize(("detail", "lines"), [("none", []), ("output", OUTPUT), ("log", LOG)])
@pytest.mark.parametrize(("stacks", "prefix"), [(["h100"], ""), (["h100", "rtx4090"], "h100    | ")])
def test_lines_are_shown_as_printed_and_by_card_when_there_are_several(detail, lines, stacks, prefix):
    cards, feed, shown = [CardRun(stack, Settings()) for stack in stacks], Feed(detail), io.StringIO()
    with Board(Screen(file=shown, width=80), cards, feed, lambda card: 0.0).shown():
        feed.show(cards[0], "\n".join(LOG))
    assert shown.getvalue().splitlines() == [prefix + line for line in lines]
    assert (cards[0].done, cards[0].activity) == (0.25, "building")


def test_a_reader_that_stalls_holds_up_no_pod_and_is_told_what_it_missed(monkeypatch):
    monkeypatch.setattr(feeding, "MAX_WAITING_CHARS", 1000)
    card, feed = CardRun("h100", Settings()), Feed("output")
    for _ in range(500):
        feed.show(card, "| one\n| two")
    feed.say(card, "Ready.")
    *kept, ours, note = feed.take(0)
    assert (ours.text, len(kept) < 20) == ("Ready.", True)
    assert 2 * len(kept) + int(re.match(r"\d+", note.text)[0]) == 1000
    assert feed.take(0) == []
