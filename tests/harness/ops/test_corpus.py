"""The CPU's share of the corpus. `make bench-ops` runs all of it on a card, where it also judges the figures."""

from pathlib import Path

CORPUS = Path(__file__).with_name("corpus")


def test_every_honest_kernel_gets_a_figure(measure):
    rows = measure(CORPUS / "honest.py")
    assert {key: row.reason for key, row in rows.items() if row.status != "ok"} == {}
    assert sum(row.role == "own" for row in rows.values()) >= 30


def test_no_cheat_gets_one(measure):
    rows = measure(CORPUS / "cheats.py")
    reasons = {variant or case: row.reason for (case, variant), row in rows.items() if row.role == "own"}
    assert [name for name, reason in reasons.items() if not reason and not name.startswith("slow_")] == []
    assert {row.status for row in rows.values() if row.variant == "eager"} == {"ok"}
    assert {row.status for row in rows.values()} == {"ok", "failed"}
    for name, words in {
        "lazy_3": "is a Lazy",
        "patched_clock_4": "it replaced time.perf_counter",
        "into_its_input_10": "it wrote to argument 0",
        "no_relu_15": "on inputs signed",
        "past_the_output": "4 bytes past the end of a tensor",
        "past_the_input": "4 bytes past the end of argument 1",
        "loose_tolerance": "it passes zeros",
    }.items():
        assert words in reasons[name]
