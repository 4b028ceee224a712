import csv
import io
import json

import pytest
from rich.console import Console

from gpubench.bench.results import table
from gpubench.bench.results.folder import newest_first, read
from gpubench.bench.results.terminal import show_runs
from gpubench.harness.record.schema import Finding, encode
from gpubench.harness.spec.manifest import Column
from tests.bench.records import row, run, save


def ops(card, us, price, timer="cupti", **fields):
    shared = {"case": "norm rows=1", "unit": "us", "better": "lower"}
    return run(
        row(
            us, variant="fused", detail={"timer": timer, "speedup": 3, "rate": 1000 / us, "rate_unit": "GB/s"}, **shared
        ),
        row(3 * us, variant="eager", role="competitor", detail={"timer": timer}, **shared),
        card=card,
        rental={"usd_per_hour": price},
        bundle={"commit": "abcdef0123456789"},
        **fields,
    )


def sweep(count, unit="TFLOPS", scale=1, **fields):
    rows = (row(scale * (10 + size), case=f"n={size}", variant="", unit=unit) for size in range(count))
    return run(*rows, rental={"usd_per_hour": 2}, **fields)


def shown(folder):
    """The terminal's lines, the Markdown, and the rows of the CSV."""
    results = list(read([folder], []))
    console = Console(file=io.StringIO(), width=200)
    show_runs(results, console)
    lines = newest_first(table.line_of(result.name, result.run) for result in results)
    terminal = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    return terminal, table.to_markdown(lines, []), list(csv.DictReader(io.StringIO(table.to_csv(lines))))


def test_variants_stand_side_by_side_with_speed_ups_prices_and_the_commit(tmp_path):
    save(tmp_path, "a/1", ops("A", 2, 2))
    save(tmp_path, "b/1", ops("B", 4, 0.5, status="running"))
    terminal, markdown, rows = shown(tmp_path)
    assert terminal[3:7] == [
        "norm rows=1 fused us 2.000 (3.00x) 4.000 (3.00x)",
        "GB/s 500.0 250.0",
        "GB/$ 900000 1800000",
        "norm rows=1 eager us 6.000 12.00",
    ]
    assert terminal[-1].startswith("B is PARTIAL")
    assert "| case | variant | unit | B (PARTIAL) | B speed-up |" in markdown
    assert "| fused | us | 4.000 | 3.00x | 250.0 GB/s | 1800000 GB/\\$ | 2.000 | 3.00x |" in markdown
    wanted = {"variant": "fused", "A speed-up": "3.0", "B status": "PARTIAL"}
    wanted |= {"A": "2.0", "B": "4.0", "B per dollar": "1800000.0", "per dollar unit": "GB/$", "A commit": "abcdef0123"}
    assert {key: rows[0][key] for key in wanted} == wanted
    assert len(rows) == 2
    assert "Timer: cupti." in terminal
    assert "\nTimer: cupti.\n" in markdown
    assert "abcdef0123" in terminal[0]
    assert "| abcdef0123 |" in markdown


def test_different_timers_never_share_a_line_but_different_prefixes_do(tmp_path):
    save(tmp_path / "ops", "a/1", ops("A", 2, 2))
    save(tmp_path / "ops", "b/1", ops("B", 4, 2, timer="events"))
    assert [(each["variant"], each["A"], each["B"]) for each in shown(tmp_path / "ops")[2][:2]] == [
        ("fused · events timer", "", "4.0"),
        ("fused · cupti timer", "2.0", ""),
    ]
    save(tmp_path / "sweep", "a/1", sweep(7, "GFLOP/s", 1000, card="A"))
    save(tmp_path / "sweep", "b/1", sweep(7, card="B"))
    first = shown(tmp_path / "sweep")[2][0]
    assert [float(first[key]) for key in ("A", "B", "A per dollar", "B per dollar")] == [10, 10, 18000, 18000]
    assert (first["unit"], first["per dollar unit"]) == ("TFLOPS", "TFLOP/$")


def test_markdown_has_a_cards_newest_run_and_csv_has_every_run(tmp_path):
    save(tmp_path, "a/1", sweep(7))
    save(tmp_path, "a/2", sweep(7, scale=2))
    _, markdown, rows = shown(tmp_path)
    assert "| n=0 | TFLOPS | 20.00 | 36000 TFLOP/\\$ |" in markdown
    assert "10.00" not in markdown
    assert [(each["Card One run"], each["Card One"]) for each in rows[::7]] == [("a/2", "20.0"), ("a/1", "10.0")]
    lines = [table.line_of("a/1", sweep(7))]
    assert json.loads(table.to_json(lines, []))["runs"][0]["cells"]["n=6 TFLOPS"]["value"] == 16


@pytest.mark.parametrize(
    ("record", "title", "value"),
    [
        (sweep(6), "n=5 TFLOP/$", "27000.0"),
        (sweep(50, columns=[Column(title="the last", stage="raw", case="n=49")]), "the last", "59.0"),
    ],
)
def test_a_few_cases_or_a_suites_own_columns_stay_one_line(tmp_path, record, title, value):
    save(tmp_path, "a/1", record)
    assert [each[title] for each in shown(tmp_path)[2]] == [value]


def test_a_tall_tables_names_stay_text(tmp_path):
    record = ops("=A|<b>\x1b[2J", 2, 2)
    record.measurements[0].variant = "@x|[bold]"
    record.measurements[0].findings = [Finding("noisy", "<i>noisy\x1b[2J")]
    save(tmp_path, "a/1", record)
    terminal, markdown, rows = shown(tmp_path)
    assert "@x|[bold]" in terminal[3]
    assert "@x\\|\\[bold\\]" in markdown
    assert not {"\x1b", "<"} & set(markdown)
    assert not [cell for cell in (*rows[0], *rows[0].values()) if cell.startswith(("=", "@")) or "\x1b" in cell]


def test_a_run_that_lost_files_is_never_complete(tmp_path):
    record = json.loads(encode(run())) | {"lost": [{"path": "files/out.bin", "reason": "too large"}]}
    save(tmp_path, "a/1", run()).write_text(json.dumps(record))
    terminal, markdown, rows = shown(tmp_path)
    assert terminal[-1].startswith("PARTIAL")
    assert rows[0]["status"] == "PARTIAL"
    assert "complete" not in markdown


def test_a_credential_in_an_old_record_is_masked_as_it_is_read(tmp_path):
    secret = "hf_" + "Zq7" * 11
    failed = row(None, status="failed", reason=f"401 for {secret}")
    path = save(tmp_path, "a/1", run(row(), failed, arguments=[f"--set=HF_TOKEN={secret}", "--set=N=4"]))
    (result,) = read([tmp_path], [])
    assert secret not in encode(result.run).decode()
    assert result.run.arguments == ["--set=HF_TOKEN=***", "--set=N=4"]
    assert secret in path.read_text()


def test_another_back_end_stands_beside_the_cards_usual_one(tmp_path):
    save(tmp_path, "a/1", sweep(7, device={"vendor": "nvidia"}))
    device = {"vendor": "nvidia", "backend": "vulkan"}
    later = {"started": "2027-01-02T00:00:00Z", "arguments": ["--backend=vulkan"]}
    save(tmp_path, "a/2", sweep(7, scale=0.5, device=device, **later))
    markdown = shown(tmp_path)[1]
    assert "Card One · vulkan" in markdown
    assert "16.00" in markdown and "8.000" in markdown
