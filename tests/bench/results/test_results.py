import csv
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from gpubench.bench.results import table
from gpubench.bench.results.folder import read, write_results_md
from gpubench.bench.results.report.page import gather, to_html
from gpubench.bench.results.terminal import show
from gpubench.harness.record.schema import Finding, StageRecord, encode
from tests.bench.records import row, run, save, whole

HOT = Finding("throttled", "throttled (thermal): 500 MHz against 1755", 500)
ODD = "<b>x</b> | [a](b) *c* `d` [/bold] &amp;"


def lines_in(folder):
    return [table.line_of(result.name, result.run) for result in read([folder], [])]


def page_of(folder):
    return to_html(gather([folder], []), folder, [], [])


def shown(record):
    console = Console(file=io.StringIO(), width=200)
    show(record, console)
    return console.file.getvalue()


def test_every_format_has_the_figure_with_its_finding(tmp_path):
    record = run(row(280.1, findings=[HOT]))
    save(tmp_path, "h100/1", record)
    assert write_results_md(tmp_path) == []
    markdown = (tmp_path / "results.md").read_text()
    assert "| h100/1 | complete | Card One |" in markdown
    assert "| 280.1 ⚠ throttled |" in markdown
    assert HOT.text in markdown

    lines = lines_in(tmp_path)
    (line,) = csv.DictReader(io.StringIO(table.to_csv(lines)))
    assert (line["1024 MiB Mhash/s"], line["findings"]) == ("280.1", f"1024 MiB Mhash/s: {HOT.text}")
    cell = json.loads(table.to_json(lines, []))["runs"][0]["cells"]["1024 MiB Mhash/s"]
    assert cell == {"text": "280.1", "value": 280.1, "findings": [HOT.text]}
    assert any("280.1 Mhash/s" in text and HOT.text in text for text in shown(record).splitlines())


@pytest.mark.parametrize(
    ("record", "status"),
    [
        (run(status="running"), "PARTIAL"),
        (run(status="interrupted"), "PARTIAL"),
        (run(stages=[StageRecord(name="sweep")]), "PARTIAL"),
        (run(status="failed", reason="the gate failed"), "FAILED"),
        (run(row(), row(None, case="b", status="failed")), "FAILED"),
        (run(row(None)), "NO FIGURES"),
    ],
)
def test_a_run_that_did_not_end_well_never_looks_complete(tmp_path, record, status):
    save(tmp_path, "h100/1", record)
    lines = lines_in(tmp_path)
    for text in (table.to_markdown(lines, []), table.to_csv(lines), shown(record)):
        assert status in text
        assert "complete" not in text
    assert f'"text":"{status}"' in page_of(tmp_path)


def test_a_competitors_failure_is_not_the_runs():
    assert table.line_of("a", run(row(), row(None, role="competitor", status="failed"))).status == "complete"


def test_names_stay_text(tmp_path):
    record = run(row(case="=1+1", variant=ODD), card=f"{ODD}\x1b[2J\nmore", label="@SUM(A1);=2", suite="-x")
    save(tmp_path, "h100/1", record)
    lines = lines_in(tmp_path)
    page = MarkdownIt().enable("table").render(table.to_markdown(lines, []))
    assert "<td>&lt;b&gt;x&lt;/b&gt; | [a](b) *c* `d` [/bold] &amp;amp; more</td>" in page
    assert page.count("<td>") == page.count("<th>")
    cells = [part for line in csv.reader(io.StringIO(table.to_csv(lines))) for cell in line for part in cell.split(";")]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert shown(record).count(ODD) == 2
    assert "\x1b" not in shown(record)


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "measu', b"[]", b"\xff\xfe", b'{"format": 99}', None])
def test_a_damaged_record_is_named_and_the_rest_are_used(tmp_path, content):
    save(tmp_path, "h100/1", run())
    bad = save(tmp_path, "h100/2", run())
    bad.write_bytes(content) if content is not None else bad.rename(bad.with_name("row.md"))
    (problem,) = write_results_md(tmp_path)
    assert "h100/2/run.json" in problem
    markdown = (tmp_path / "results.md").read_text()
    assert "| h100/1 |" in markdown
    assert "h100/2/run.json" in markdown
    assert str(tmp_path) not in markdown


def test_a_record_with_only_the_required_keys_has_a_row(tmp_path):
    measurement = {"stage": "raw", "pack": "p", "case": "c", "status": "ok", "value": 280.1, "unit": "Mhash/s"}
    text = json.dumps({"format": 1, "device": {"name": "Card"}, "measurements": [measurement]})
    save(tmp_path, "a/1", run()).write_text(text, encoding="utf-8-sig")
    assert lines_in(tmp_path)[0].entries["c Mhash/s"].value == 280.1


def test_what_a_command_wrote_is_not_a_run(tmp_path):
    for name in ("h100/1", "h100/1/files/inner", "h100/.arriving"):
        save(tmp_path, name, run())
    assert [line.name for line in lines_in(tmp_path)] == ["h100/1"]


def test_collects_at_once_lose_no_row(tmp_path):
    def collect(index):
        save(tmp_path, f"card{index}/1", run())
        write_results_md(tmp_path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(collect, range(8)))
    assert (tmp_path / "results.md").read_text().count("| complete |") == 8


def test_nonsense_in_a_pods_free_form_tables_breaks_nothing(tmp_path):
    rng = random.Random(3)
    junk = [None, True, "x", -1, 0, 1e308, 10**400, [], [[1]], {}, {"sheet": [], "times": 1, "samples": ["x"]}]
    keys = "name driver l2_bytes memory_bytes peak_bytes_per_s limit_watts card usd_per_hour cpu cloud sheet intensity"
    keys += " precision per_dollar per_joule ceiling_share l2_ratio warm_up working_set_bytes note version device"
    for index in range(30):
        data = json.loads(encode(whole(f"card {index}", readings=3)))
        for free in (data["device"], data["host"], data["rental"], *(each["detail"] for each in data["measurements"])):
            free |= {key: rng.choice(junk) for key in rng.sample(keys.split(), 8)}
        save(tmp_path, f"s{index}/1", run()).write_text(json.dumps(data))
    assert len(lines_in(tmp_path)) == page_of(tmp_path).count('id="packed-') == 30
