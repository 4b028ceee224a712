import json
import math
import random
import subprocess

import pytest

from gpubench.bench.results import intervals, verdict
from gpubench.bench.results.compare import another_round, compare
from gpubench.bench.results.sides import sides
from gpubench.errors import GpubenchError
from tests.bench.records import row, run, save
from tests.bench.results.simulate import SCENARIOS, simulate
from tests.harness.command.reading import rows


def rounds(a, b, **keys):
    """As `--against --fail-if-slower 3%` goes, for two programs that always print the same."""
    before, after = [], []
    while not before or another_round(before, after, 0.03):
        before.append(run(*rows(a, **keys), bundle={"baseline": True}))
        after.append(run(*rows(b, **keys)))
    return compare(before, after, 0.03, sequential=True)


TIME = {"pattern": r"time ([\d.]+)"}
TABLE = "size 1 time 100\nsize 2 time 300\nsize 3 time {}"


@pytest.mark.parametrize(
    ("a", "b", "keys", "outcome", "count", "said"),
    [
        ("time 10.00", "time 10.00", {"unit": "ms"}, "ok", 3, "Nothing"),
        ("time 900 us", "time 1.80 ms", {"unit": "us"}, "slower", 3, "slower"),
        ("time 900 us", "time 1.80 ms", {}, "slower", 3, "slower"),
        ("time 900 us", "time 1.80 ms", {"unit": "lag", "better": "lower"}, "undecided", 1, "units differ"),
        *(("time 10.0", "time 20.0", {"unit": each}, "slower", 3, "slower") for each in ("ms (p99)", "h")),
        *(
            ("time 10.0", "time 20.0", {"unit": each}, "undecided", 1, "better =")
            for each in ("latency ms", "J", "MB", "")
        ),
        ("time 10.0", "time 20.0", {"unit": "J", "better": "lower"}, "slower", 3, "slower"),
        ("time 0.05", "time 0.05", {"unit": "ms"}, "undecided", 1, "too coarsely"),
        ("time 0.05", "time 0.02", {"unit": "ms"}, "ok", 3, "Nothing"),
        ("time 100", "time 103", {"unit": "ms"}, "undecided", 3, "too coarsely"),
        (TABLE.format(900), TABLE.format(1800), {"unit": "ms"}, "undecided", 1, "9-fold"),
    ],
)
def test_what_two_programs_print_decides_the_verdict_and_the_rounds(a, b, keys, outcome, count, said):
    comparison = rounds(a, b, **TIME, **keys)
    assert (comparison.outcome, comparison.rounds) == (outcome, count)
    assert said in " ".join([comparison.summary, *comparison.notes()])


def test_an_interval_is_no_narrower_than_the_last_digit():
    low, high = rounds("time 10.0", "time 10.0", unit="ms", **TIME).pairs[0].interval
    assert low <= 9.95 / 10.05 < 10.05 / 9.95 <= high < 1.011


def test_one_round_never_passes():
    old = run(row(100), bundle={"baseline": True})
    assert compare([old], [run(row(200))], 0.03).outcome == "undecided"
    assert compare([old], [run(row(50))], 0.03).outcome == "slower"
    assert compare([old] * 2, [run(row(200))] * 2, 0.03).outcome == "ok"


def test_a_drift_that_both_sides_share_cancels():
    speeds = [100, 120, 80, 90]
    a, b = ([run(row(speed * gain)) for speed in speeds] for gain in (1, 1.001))
    assert compare(a, b, 0.03).outcome == "ok"


def test_different_timers_are_not_compared():
    (pair,) = compare([run(row(100))], [run(row(300, detail={"timer": "cupti"}))]).pairs
    assert (pair.ratio, pair.verdict, pair.notes) == (None, "undecided", ["the timers differ: batch and cupti"])


def test_a_direction_that_only_b_states_is_used():
    a, b = (run(*rows(f"time {value}", **TIME, **keys)) for value, keys in ((100, {}), (200, {"better": "lower"})))
    assert compare([a] * 2, [b] * 2, 0.03).outcome == "slower"


def test_a_variant_that_b_no_longer_prints_never_passes():
    keys = {"pattern": r"(?P<variant>\w+) ([\d.]+) ms", "unit": "ms"}
    assert rounds("fused 10.00 ms\ntiled 20.00 ms", "fused 10.00 ms", **keys).outcome == "undecided"
    assert rounds("fused 10.00 ms", "fused 10.00 ms\ntiled 20.00 ms", **keys).outcome == "ok"


def test_t_quantiles_match_the_tables():
    known = {(0.025, 1): 12.706, (0.025, 2): 4.303, (0.005, 9): 3.250, (0.005, 4): 4.604, (0.0005, 19): 3.883}
    assert {key: intervals.t_quantile(*key) for key in known} == pytest.approx(known, abs=1e-3)


def test_more_rounds_never_widen_an_interval_that_they_agree_with():
    rng = random.Random(1)
    for _ in range(50):
        gains, last = [rng.gauss(0, 0.014) for _ in range(3)], intervals.Interval(-math.inf, math.inf)
        for _ in range(17):
            now, mean = intervals.of_rounds(gains, 10, sequential=True), sum(gains) / len(gains)
            assert now.low <= mean <= now.high
            assert not last.low <= mean <= last.high or last.low <= now.low <= now.high <= last.high
            gains, last = [*gains, rng.gauss(0, 0.014)], now


@pytest.mark.parametrize("trials", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_simulated_verdicts(trials):
    outcomes, mean_rounds = simulate(SCENARIOS["unchanged, ten rows"], trials)
    assert (outcomes["ok"] >= 0.97 * trials, outcomes["slower"] <= 0.005 * trials, mean_rounds <= 10) == (True,) * 3
    outcomes, _ = simulate(SCENARIOS["one of ten takes 5% longer"], trials)
    assert (outcomes["ok"], outcomes["slower"] >= 0.95 * trials) == (0, True)


def test_markdown_and_json():
    comparison = compare([run(row(100, case="a|<b>"))] * 3, [run(row(90, case="a|<b>"))] * 3, 0.03)
    text = verdict.to_markdown(comparison, "main", "the working tree")
    assert text.startswith("**B is more than 3% slower: hash a\\|&lt;b&gt; plain.**")
    assert "| 100.0 | 90.00 | 0.900 | 0.900-0.900 | slower |" in text
    data = json.loads(json.dumps(verdict.to_dict(comparison, "main", "mine"), allow_nan=False))
    assert (data["outcome"], data["a"], data["pairs"][0]["ratio"]) == ("slower", "main", pytest.approx(0.9))


def test_a_side_may_be_any_git_revision_and_is_taken_from_the_other_sides_card(tmp_path):
    def git(*words):
        command = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.org", *words]
        return subprocess.check_output(command, text=True).strip()

    git("init", "-q")
    for number in range(3):
        git("commit", "-q", "--allow-empty", "-m", str(number))
    git("tag", "-a", "-m", "first", "release-1", "HEAD~2")
    results = tmp_path / "results"
    for name, card, revision in (("a/1", "A", "HEAD~2"), ("b/2", "B", "HEAD~2"), ("a/3", "A", "HEAD")):
        save(results, name, run(card=card, bundle={"commit": git("rev-parse", revision)}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for old in ("HEAD~2", "release-1"):
            assert [[each.name for each in side] for side in sides(old, "HEAD", results, [])] == [["a/1"], ["a/3"]]
        with pytest.raises(GpubenchError, match="measured the commit"):
            sides("HEAD~1", "HEAD", results, [])
