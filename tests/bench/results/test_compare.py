import random
from collections import Counter

import pytest

from gpubench.bench.commands.compare_view import EXIT_CODES
from gpubench.bench.commands.task import ExitCode
from gpubench.bench.results.compare import compare, parse_percent
from gpubench.bench.results.folder import locate
from gpubench.bench.results.sides import sides
from gpubench.errors import GpubenchError
from gpubench.harness.measure.recompile import timed_row
from gpubench.harness.record.schema import Finding
from tests.bench.records import row, run, save
from tests.harness.command.reading import rows as metric_rows

FAILED = {"status": "failed", "reason": "it broke"}
SMALL, LARGE = {"working_set_bytes": 3 << 10}, {"working_set_bytes": 3 << 25}


def status(comparison):
    return EXIT_CODES[comparison.outcome]


@pytest.mark.parametrize(
    ("a", "b", "verdict", "code"),
    [
        (row(100), row(110), "faster", ExitCode.OK),
        (row(100), row(100.3), "same", ExitCode.OK),
        (row(100), row(98.5), "slower", ExitCode.OK),
        (row(100), row(97), "slower", ExitCode.UNDECIDED),
        (row(100), row(90), "slower", ExitCode.SLOWER),
        (row(100, better="lower"), row(110, better="lower"), "slower", ExitCode.SLOWER),
        (row(100, noise=0.2), row(97, noise=0.2), "undecided", ExitCode.UNDECIDED),
        (row(100, count=1), row(50, count=1), "undecided", ExitCode.UNDECIDED),
        (row(100), row(50, findings=[Finding("neighbour", "a neighbour")]), "undecided", ExitCode.UNDECIDED),
        (row(100), row(200, unit="GB/s"), "undecided", ExitCode.UNDECIDED),
        (row(100), row(None), "undecided", ExitCode.UNDECIDED),
        (row(100, answer="ab"), row(200, answer="ab"), "faster", ExitCode.OK),
        (row(100, answer="ab"), row(200, answer="cd"), "wrong answer", ExitCode.WRONG_ANSWER),
        (row(100, answer="ab"), row(200, answer="cd", variant="new"), "wrong answer", ExitCode.WRONG_ANSWER),
        (row(100, answer="ab"), row(100), "undecided", ExitCode.UNDECIDED),
        (row(100), row(110, detail={"warm_up": {}}), "undecided", ExitCode.UNDECIDED),
        (row(100, detail=SMALL), row(900, detail=LARGE), "undecided", ExitCode.UNDECIDED),
        (row(100, detail=LARGE, answer="ab"), row(200, detail=SMALL, answer="ab"), "faster", ExitCode.OK),
        (row(100), row(None, **FAILED, detail={"mismatch": True}), "wrong answer", ExitCode.WRONG_ANSWER),
        (row(100), row(None, **FAILED), "failed", ExitCode.FAILED),
    ],
)
def test_verdicts(a, b, verdict, code):
    comparison = compare([run(a)], [run(b)], 0.03)
    assert [pair.verdict for pair in comparison.pairs] == [verdict]
    assert status(comparison) == code


def test_another_machine_widens_the_interval_and_warns():
    other = run(row(96), device={"uuid": "2", "driver": "570", "limit_watts": 300}, host={"name": "b"})
    comparison = compare([run(row(100), host={"name": "a"})], [other])
    assert (comparison.pairs[0].ratio, comparison.pairs[0].verdict) == (0.96, "undecided")
    for subject in ("driver", "host", "power limit", "different machines"):
        assert any(subject in warning for warning in comparison.warnings)
    assert compare([run()], [run()]).warnings == []


def test_a_lost_case_or_a_partial_run_never_passes():
    both = run(row(), row(case="other"))
    assert status(compare([both], [run()], 0.03)) == ExitCode.UNDECIDED
    assert status(compare([run()], [both], 0.03)) == ExitCode.OK
    assert status(compare([run()], [run(status="running")], 0.03)) == ExitCode.UNDECIDED
    assert status(compare([run()], [run(row(pack="else"))], None)) == ExitCode.ERROR


def test_a_time_on_the_host_is_held_to_no_limit_but_may_not_fail():
    a, b = (run(row(), timed_row("nvcc cold", [ms], {})) for ms in (560, 912))
    assert status(compare([a], [b], 0.03)) == ExitCode.OK
    broken = run(row(), row(None, **FAILED, stage="", pack="", case="nvcc cold"))
    assert status(compare([a], [broken], 0.03)) == ExitCode.FAILED


def test_a_wrong_gate_is_a_wrong_answer():
    gate = row(None, stage="gate", **FAILED, detail={"mismatch": True})
    assert status(compare([run()], [run(gate, status="failed")], None)) == ExitCode.WRONG_ANSWER


def test_competitors_are_controls_and_the_chosen_variant_may_change():
    def side(rival, *chosen):
        return [run(row(100, variant=name), row(rival, variant="lib", role="competitor")) for name in chosen]

    comparison = compare(side(100, "a", "b", "a"), side(50, "b", "b", "a"), 0.03)
    assert [(pair.verdict, pair.judged) for pair in comparison.pairs] == [("same", True), ("slower", False)]
    assert status(comparison) == ExitCode.OK


@pytest.mark.parametrize(("runs", "between"), [(1, 0.003), (3, 0.01), (4, 0.02), (10, 0.02)])
def test_the_interval_covers_the_truth_and_a_real_loss_is_seen(runs, between):
    rng = random.Random(runs)

    def side(speed):
        return [run(row(speed * rng.gauss(1, between), noise=0.01, seed=rng.random())) for _ in range(runs)]

    covered, codes = 0, Counter()
    for _ in range(100):
        comparison = compare(side(100), side(85), 0.03)
        low, high = comparison.pairs[0].interval
        covered += low <= 0.85 <= high
        codes[status(comparison)] += 1
    assert covered >= 90
    assert codes[ExitCode.SLOWER] >= 95
    assert not codes[ExitCode.OK]


def test_percentages():
    assert [parse_percent(text) for text in ("3%", " 3 % ", "3", "0.5%", "0")] == [0.03, 0.03, 0.03, 0.005, 0]
    for text in ("0.03", "3,5%", "-3%", "nan", "100%", "%"):
        with pytest.raises(GpubenchError, match="percentage"):
            parse_percent(text)


def test_naming_a_side(tmp_path):
    old, new = {"sha256": "aaaaaa11", "commit": "cccccc11"}, {"sha256": "bbbbbb22"}
    save(tmp_path, "rtx4090/1", run(bundle=old, label="before"))
    save(tmp_path, "rtx4090/2", run(bundle=new))
    save(tmp_path, "rtx4090/3", run(bundle=new, status="running"))
    save(tmp_path, "rtx4090/4", run(bundle=new))
    save(tmp_path, "rtx4090/5", run(suite="other"))
    path = save(tmp_path, "h100/1", run(card="Card Two"))

    def chosen(name):
        return [result.name for result in sides(name, "h100", tmp_path, [])[0]]

    assert chosen("rtx4090") == chosen("RTX 4090") == chosen("bbbbbb") == ["rtx4090/2", "rtx4090/4"]
    assert chosen("before") == chosen("cccccc") == chosen("rtx4090/1") == ["rtx4090/1"]
    assert chosen(str(path)) == chosen("card two") == ["h100/1"]
    with pytest.raises(GpubenchError, match="No readable run for 'a100'"):
        chosen("a100")


@pytest.mark.parametrize(
    ("in_suite", "verdicts"),
    [
        ([row(110, stage="memory")], ["faster"]),
        ([row(110, stage="memory", detail={"warm_up": {}})], ["undecided", "unmatched"]),
        ([row(110, stage="hot"), row(90, stage="cold")], ["undecided", "unmatched", "unmatched"]),
        ([row(100), row(200, stage="sweep")], ["same", "unmatched"]),
    ],
)
def test_a_pack_alone_pairs_with_its_one_like_figure_in_a_suite(in_suite, verdicts):
    comparison = compare([run(row(100), suite="hash")], [run(*in_suite, suite="nightly")])
    assert [pair.verdict for pair in comparison.pairs] == verdicts


def test_a_competitor_that_neither_side_has_is_left_out():
    record = run(row(100), row(None, variant="library", role="competitor"))
    assert [pair.verdict for pair in compare([record], [record]).pairs] == ["same"]


def test_a_stack_is_found_as_people_spell_it(tmp_path):
    save(tmp_path, "rtx4090/20270101T000000Z", run())
    assert locate("RTX 4090", tmp_path) == tmp_path / "rtx4090"
    assert locate("RTX 409", tmp_path) is None


def test_after_against_a_stack_means_the_working_tree_and_a_commit_itself(tmp_path):
    save(tmp_path, "a/1", run(row(150), bundle={"sha256": "1", "commit": "abcdef", "dirty": True}))
    save(tmp_path, "a/2", run(row(100), bundle={"sha256": "2", "commit": "abcdef", "baseline": True}))
    save(tmp_path, "b/3", run(row(150), card="Card Two", bundle={"sha256": "1", "commit": "abcdef", "dirty": True}))
    assert [[each.name for each in side] for side in sides("a", "abcdef", tmp_path, [])] == [["a/1"], ["a/2"]]
    old, other = ([each.run for each in side] for side in sides("a/2", "b", tmp_path, []))
    assert "The bundle differs too: A has 2; B has 1." in compare(old, other).warnings


def test_a_metrics_baseline_is_held_to_the_limit():
    def side(eager):
        keys = {"pattern": r"(?P<variant>\w+) ([\d.]+) ms", "unit": "ms", "baseline": "eager"}
        return [run(*metric_rows(f"fused 10.00{n} ms\neager {eager}.00{n} ms", **keys)) for n in range(4)]

    assert compare(side(30), side(30), 0.03).outcome == "ok"
    assert compare(side(30), side(60), 0.03).outcome == "slower"
