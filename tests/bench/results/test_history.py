import json
import random

import jsonschema
import pytest

from gpubench.bench.results import commits, steps
from gpubench.bench.results.history_view import conclusion
from gpubench.bench.results.survey import digest, summarise
from gpubench.harness.record.schema import Finding
from tests.bench.commands.test_reports import fab  # noqa: F401
from tests.bench.helpers import git
from tests.bench.records import row, run, save
from tests.bench.results.histories import KINDS, commit_of, history_of, invent, rates, record


def changes(records):
    return [(change.at.run.commit, change.verdict, change.cause) for change in history_of(records).changes]


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_is_placed_and_a_flat_history_is_left_alone(kind):
    placed, raised = rates(kind, 100)
    assert placed >= 0.95
    assert raised <= 0.02


@pytest.mark.parametrize("at", [steps.REACH - 1, steps.REACH, steps.REACH + 1, 300])
def test_a_long_history_has_no_seams(at):
    rng = random.Random(at)
    levels = [rng.gauss(0, 0.015) - 0.1 * (number >= at) for number in range(400)]
    assert [step.at for step in steps.find(levels, list(map(str, range(400))), 0.01)] == [at]


def test_a_change_of_host_alone_is_no_change_of_code():
    rng = random.Random(0)

    def on_hosts(speeds, rival=False):
        for number, speed in enumerate(speeds):
            yield record(number, 300 * speed * rng.gauss(1, 0.01), speed, rival=rival and 200 * speed)

    assert not any(changes(on_hosts([1.025] * at + [0.975] * (50 - at))) for at in range(1, 50, 4))
    assert changes(on_hosts([1] * 10 + [0.7] * 10, rival=True)) == []
    assert changes(on_hosts([1] * 10 + [0.7] * 10)) == [(commit_of(10), "slower", "code or host")]
    passing = history_of(on_hosts([1] * 10 + [0.7] * 2 + [1] * 10))
    assert (passing.changes, len(passing.series[0].doubts)) == ([], 2)
    again = history_of(record(0, value, day, day=day) for day, value in enumerate([300, 306, 291, 255]))
    assert (again.changes, [point.figure.value for point, _ in again.series[0].doubts]) == ([], [255])


def test_another_back_end_is_another_series():
    def on(number, value, backend, *arguments):
        made = record(number, value, "own box", backend=backend)
        made.device |= {"vendor": "nvidia", "backend": backend}
        made.arguments = list(arguments)
        return made

    usual = [on(number, 300, "cuda", *["--backend=cuda"] * (number % 2)) for number in range(6)]
    found = history_of([*usual, *(on(number, 150, "vulkan", "--backend=vulkan") for number in range(6, 9))])
    assert found.changes == []
    assert sorted(len(series.points) for series in found.series) == [3, 6]


def test_one_machine_shows_a_smaller_step_and_a_commit_that_was_undone():
    values = [300] * 9 + [290] * 9 + [200] + [290] * 3
    found = changes(record(number, value, "own box") for number, value in enumerate(values))
    assert found == [(commit_of(at), way, "code") for at, way in ((19, "faster"), (18, "slower"), (9, "slower"))]


def test_what_is_not_our_code_is_not_blamed_on_it():
    def series(**late):
        return [
            record(number, **{"value": 300, "host": number % 2} | (late if number > 4 else {})) for number in range(9)
        ]

    assert changes(series(value=200)) == [(commit_of(5), "slower", "code")]
    assert changes(series(value=200, better="lower"))[0][1] == "faster"
    assert changes(series(value=200, detail={"better_unknown": True}))[0][1] == "changed"
    assert changes(series(value=200, findings=[Finding("throttled", "")]))[0][2] == "code or host"
    assert changes(series(value=200, findings=[Finding("neighbour", "")])) == []
    assert changes(series(value=200, detail={"timer": "another"})) == []
    assert changes(record(number, 300, number, rival=200 if number < 5 else 280) for number in range(9)) == []
    same_files = series(value=200)
    same_files[5].bundle["sha256"] = same_files[4].bundle["sha256"]
    assert changes(same_files)[0][2] == "host"
    for arguments in (["--set=elements=5"], ["--env=N=5"], ["--", "python", "other.py"]):
        other_work = series(value=200)
        for each in other_work[5:]:
            each.arguments = arguments
        assert changes(other_work) == []


def test_one_against_is_two_points_with_the_baseline_first():
    rounds = [
        record(new, 300 - 15 * new, "pod", day=0, minute=at, baseline=not new)
        for at, new in enumerate([1, 0, 0, 1] * 2)
    ]
    assert "got slower at 356a192b79: 300.0 to 285.0 Mhash/s (-5.0%)." in conclusion(history_of(rounds))


def test_commits_stand_in_gits_order_whenever_they_were_measured(fab, tmp_path):  # noqa: F811
    git(tmp_path, "init")
    made = []
    for number in range(6):
        git(tmp_path, "commit", "--allow-empty", f"--message=step [b]{number} | <x>")
        made.append(git(tmp_path, "rev-parse", "HEAD").strip())
    for day, number in enumerate([5, 0, 3, 1, 4, 2]):
        each = record(number, 300 if number < 3 else 240, "box", day=day)
        each.bundle["commit"] = made[number]
        save(tmp_path / "results", f"box/{day}", each)
    each.bundle |= {"commit": made[5], "dirty": True}
    each.measurements[0].value = 240
    save(tmp_path / "results", "box/edits", each)
    found = json.loads(fab("history", "--format", "JSON", "--pack", "./Hash/", "--case", "BIG")[1])
    assert [point["commit"] for point in found["series"][0]["points"]] == [*made, made[5]]
    [change] = found["changes"]
    assert (change["commit"], change["name"]) == (made[3], "hash big")
    assert (change["before"], change["after"]) == pytest.approx((300, 240))
    assert r"step \[b\]3 \| &lt;x&gt;" in fab("history", "--format", "md")[1]
    assert f"{made[3][:10]} step [b]3 | <x>" in fab("history")[1]
    assert "Did you mean 'hash'" in fab("history", "--pack", "hsah")[2]
    assert [fab("history", *flags)[0] for flags in (["--case", "small"], ["--format", "csv"])] == [2, 2]
    runs = digest([tmp_path / "results"], summarise, [])
    runs[0].commit = commit_of("not in this repository")
    assert list(commits.subjects(tmp_path, runs)) == made


def test_a_control_takes_the_host_out_of_before_and_after():
    [change] = history_of(invent(random.Random(1), "the parent commit", 20, 0.9)).changes
    assert (change.before, change.after) == pytest.approx((300, 270), rel=0.03)


def test_exports_keep_to_their_formats(fab, tmp_path):  # noqa: F811
    rows = [
        row(300),
        row(400, variant="rival", role="competitor"),
        row(5, case="latency", unit="us", better="lower", count=1, findings=[Finding("noisy", "noisy: 9%")]),
        row(9, case="shared", findings=[Finding("neighbour", "a neighbour")]),
    ]
    save(tmp_path / "results", "a/0", run(row(1), started="2026-01-01T00:00:00Z"))
    save(tmp_path / "results", "a/1", run(*rows, bundle={"commit": commit_of(1)}))
    rate, latency = "Card One / hash 1024 MiB / plain", "Card One / hash latency / plain"

    def only(required, **types):
        properties = {key: {"type": kind} for key, kind in types.items()}
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    _, out, err = fab("report", "--format", "bencher")
    metric = only(["value"], value="number", lower_value="number", upper_value="number")
    measures = {"type": "object", "propertyNames": {"maxLength": 64}, "additionalProperties": metric}
    jsonschema.validate(
        found := json.loads(out), {"propertyNames": {"maxLength": 1024}, "additionalProperties": measures}
    )
    assert (list(found), found[latency]) == ([rate, latency], {"us": {"value": 5}})
    assert found[rate]["Mhash/s"]["lower_value"] < found[rate]["Mhash/s"]["upper_value"] < 301
    assert "hash shared / plain: a neighbour" in err

    entry = only(
        ["name", "unit", "value"], name="string", unit="string", value="number", range="string", extra="string"
    )
    for format, name, value in (("customBiggerIsBetter", rate, 300), ("customsmallerisbetter", latency, 5)):
        [found] = json.loads(fab("report", "--format", format)[1])
        jsonschema.validate(found, entry)
        assert (found["name"], found["value"], commit_of(1)[:10] in found["extra"]) == (name, value, True)
    assert "noisy: 9%" in found["extra"]
