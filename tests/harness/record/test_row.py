"""What the results row says where it has no figure, or an unusual one."""

import pytest

from gpubench.harness.record import row, schema
from gpubench.harness.record.schema import Finding, Measurement, Run, StageRecord
from gpubench.harness.run.folder import describe
from gpubench.harness.spec.manifest import Column

UNREACHED = {"status": "skipped", "detail": {"unreached": True}}


def measured(case, stage="raw", status="ok", **more):
    value = 2.0 if status == "ok" else None
    return Measurement(**{"stage": stage, "pack": "p", "case": case, "status": status, "value": value} | more)


def texts(rows, *columns, stages=(), **more):
    run = Run(format=1, measurements=rows, stages=[StageRecord(name=a, status=b) for a, b in stages], **more)
    return {cell.title: cell.text for cell in row.cells(run, columns)}


@pytest.mark.parametrize(
    ("rows", "stage", "text"),
    [
        ([measured("a", status="skipped"), measured("b", status="failed")], "failed", "skipped"),
        ([measured("b")], "ok", "skipped"),
        ([], "pending", "not run"),
        ([measured("b")], "running", "not run"),
        ([measured("all", **UNREACHED)], "skipped", "not run"),
        ([measured("b", status="failed"), measured("a", **UNREACHED)], "failed", "not run"),
        ([measured("all", status="failed")], "failed", "failed"),
        ([measured("a", status="failed")], "failed", "failed"),
    ],
)
@pytest.mark.parametrize("role", [None, "competitor"])
def test_only_what_cannot_run_or_was_not_asked_for_reads_skipped(rows, stage, text, role):
    assert texts(rows, Column("c", "raw", case="a", role=role), stages=[("raw", stage)])["c"] == text


@pytest.mark.parametrize(
    ("rows", "stage", "text"),
    [
        ([], "ok", "PASS"),
        ([], "running", "UNFINISHED"),
        ([measured("all", "gate", **UNREACHED)], "failed", "UNFINISHED"),
        ([measured("b", detail={"checked": False})], "ok", "unchecked"),
    ],
)
def test_vectors_pass_only_if_the_whole_gate_did_and_every_figure_was_checked(rows, stage, text):
    assert texts([measured("a", "gate"), *rows], stages=[("gate", stage)])["vectors"] == text


def test_a_case_that_the_user_chose_shows_under_its_own_name():
    rows = [measured("triad elements=9", samples=[2]), measured("M7", "other", samples=[2])]
    columns = [Column("GB/s", "raw", case="triad"), Column("{case} us", "other"), Column("{case} h", "none")]
    cells = texts(rows, *columns, profile="quick", arguments=["--only=raw"])
    assert list(cells.items())[3:7] == [
        ("profile", "quick only raw"),
        ("GB/s elements=9", "2.000"),
        ("M7 us", "2.000"),
        ("none h", "skipped"),
    ]
    assert texts(rows, Column("best", "raw"))["best elements=9"] == "2.000"


def test_a_columns_names_are_read_however_they_are_typed_and_a_slip_is_named():
    rows = [measured("sum f32", variant="two pass", samples=[2]), measured("triad elements=9", samples=[2])]
    right = [Column("a", "raw", case="Sum_F32", variant="Two-Pass"), Column("b", "raw", case="TRIAD")]
    wrong = [Column("c", "raw", case="traid"), Column("d", "raw", variant="too pass")]
    cells = texts(rows, *right, *wrong)
    assert [cells[title] for title in ("a", "b elements=9", "c", "d")] == ["2.000", "2.000", "skipped", "skipped"]
    run = Run(format=1, measurements=rows, stages=[StageRecord(name="raw", status="ok")])
    case, variant = row.unmatched(run, right + wrong)
    assert "column 'c': Unknown case 'traid'. Did you mean 'triad'?" in case
    assert "Did you mean 'two pass'?" in variant
    run.arguments = ["--only=triad"]
    assert row.unmatched(run, wrong) == []


def test_a_share_carries_the_findings_of_its_ceiling():
    neighbour = Finding("neighbour", "a neighbour")
    rows = [measured("a", detail={"ceiling_share": 1.9}), measured("a", role="ceiling", findings=[neighbour])]
    columns = [Column("rate", "raw"), Column("share", "raw", detail="ceiling_share")]
    found = {cell.title: cell.findings for cell in row.cells(Run(format=1, measurements=rows), columns)}
    assert (found["rate"], [each.text for each in found["share"]]) == ([], ["its ceiling: a neighbour"])


def test_no_column_calls_a_measured_case_skipped():
    rows = [measured("a"), measured("gemm", detail={"headline": False}), measured("all", status="skipped")]
    assert [title for title in texts(rows) if title in ("a", "gemm", "all")] == ["a"]
    assert texts(rows[2:])["all"] == "skipped"


def test_a_count_has_no_decimals_and_a_free_pod_no_rate_per_dollar():
    assert describe(measured("same", unit="devices")) == "p same: 2 devices"
    column = Column("c", "raw", detail="per_dollar")
    assert [texts([measured("a")], column, rental=each)["c"] for each in ({"usd_per_hour": 0}, {})] == [
        "free",
        "unknown",
    ]


def test_a_packs_own_detail_keys_load_whole(tmp_path):
    detail = {"note": 5, "mine": {"deep": [1, None]}}
    row = schema.Measurement(stage="raw", pack="p", case="c", status="skipped", detail=detail)
    (tmp_path / "run.json").write_bytes(schema.encode(schema.Run(format=1, measurements=[row])))
    assert schema.load(tmp_path / "run.json").measurements[0].detail == detail
