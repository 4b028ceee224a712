"""What the report says, read from the page without a browser."""

import base64
import json
import random
import re
import zlib

import pytest

from gpubench.bench.results import survey
from gpubench.bench.results.report import page
from gpubench.bench.results.report.sheet import card_of, gauges
from gpubench.harness.record.schema import Finding
from gpubench.infra.config.cards import load_cards
from tests.bench.records import row, run, save, whole
from tests.bench.results.histories import commit_of

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Saves the runs a day apart, and gives the views by address. None has the page itself."""
    monkeypatch.setattr(page, "_shipped", lambda *_: "")

    def views(*records):
        for number, record in enumerate(records):
            record.started = f"2027-01-{number + 1:02}T00:00:00Z"
            save(tmp_path, f"a/{number}", record)
        damaged = []
        html = page.to_html(page.gather([tmp_path], damaged), tmp_path, list(load_cards().values()), damaged)
        return {None: html} | {key: json.loads(it) for key, it in re.findall(r'data-view="(.*?)">(.*?)</script>', html)}

    return views


def texts(view, title):
    [table] = (block for block in view["blocks"] if block["title"].startswith(title))
    return [[cell if isinstance(cell, str) else cell["text"] for cell in cells] for cells in table["rows"]]


def unpacked(html, place):
    data = base64.b64decode(re.search(f'id="packed-{place}">(.*?)<', html)[1])
    return json.loads(zlib.decompress(data).partition(b"\n")[0])


def test_the_sheet_shows_a_slow_host():
    def shares(record):
        found = gauges(record, record.measurements, card_of(record, load_cards().values()))
        return {gauge.title: (round(gauge.share, 2), gauge.low) for gauge in found}

    rows = [
        row(1560, unit="GiB/s", detail={"sheet": "memory_gbps"}),
        row(60300, unit="GFLOP/s", role="competitor", detail={"sheet": "f64_tflops"}),
        row(9, unit="TFLOP/s", detail={"sheet": "f16_tflops", "headline": False}),
    ]
    h100 = {"card": H100, "device": {"limit_watts": 350}}
    assert shares(run(*rows, **h100)) == {"Memory": (0.5, True), "f64": (0.9, False), "Power limit": (0.5, True)}
    assert shares(run(*rows, **h100, profile="quick"))["Memory"] == (0.5, False)
    assert shares(run(*rows)) == {}
    small = row(3, case="f32 order=64", unit="TFLOP/s", detail={"sheet": "f32_tflops"})
    assert shares(run(small, **h100))["f32"] == (0.04, False)


def test_a_slow_host_is_a_doubt_of_the_one_machine_that_gave_the_gauges(report):
    def rental(watts, *rows):
        return run(*rows, card=H100, device={"uuid": str(watts), "limit_watts": watts})

    views = report(
        rental(300, row(9, case="gemm", unit="TFLOP/s", detail={"sheet": "f64_tflops"})),
        rental(400, row(1500, case="triad", unit="GB/s", detail={"sheet": "memory_gbps"})),
        rental(700, row()),
    )
    doubts = [(why.partition(",")[0], name) for _, why, _, name, _ in texts(views["#doubts"], "Every")]
    assert doubts == [("Memory is 1500 of 3350 GB/s", "a/1"), ("Power limit is 400 of 700 W", "a/1")]


def test_the_latest_word_on_each_benchmark_is_shown(report):
    views = report(
        run(row(111), row(222, case="kept"), row(555, case="broken")),
        run(row(333), row(None, case="broken", status="failed")),
        run(row(999), bundle={"baseline": True, "commit": commit_of(0)}),
    )
    assert [cells[3] for cells in texts(views["#figures/Card%20One"], "Every")] == [
        "333.0 Mhash/s ⚠",
        "failed",
        "222.0 Mhash/s",
    ]
    assert "The mine run is failed" in views[None].partition("</aside>")[0]


def test_a_fall_on_one_card_opens_the_page(report):
    views = report(*(run(row(value)) for value in (300, 306, 291, 255)))
    assert 'data-first="#history"' in views[None]
    assert "got slower at 2027-01-04 00:00: 300.0 to 255.0 Mhash/s (-15.0%)" in views["#history"]["answer"]
    assert "Nothing to doubt" in views[None].partition("</aside>")[0]


@pytest.mark.parametrize(
    ("other", "answer"),
    [
        (row(200), "B is fastest: 2.00x the speed of A. A is cheapest: 1.50x as much work for a dollar as B."),
        (
            row(104),
            "B and A are fastest, within 5% of each other. A is cheapest: 2.88x as much work for a dollar as B.",
        ),
        *(
            (each, "No two cards have a figure to compare.")
            for each in (
                row(200, unit="Ghash/s"),
                row(200, detail={"timer": "host"}),
                row(200, detail={"better_unknown": True}),
                row(200, findings=[Finding("wrong-card", "not the card that was paid for")]),
                row(None, status="failed"),
            )
        ),
    ],
)
def test_only_like_figures_name_a_winner(report, other, answer):
    views = report(run(card="A", rental={"usd_per_hour": 1}), run(other, card="B", rental={"usd_per_hour": 3}))
    assert views["#cards"]["answer"] == answer


def test_a_mean_does_not_hide_a_lead_elsewhere_or_count_what_is_no_speed(report):
    def measured(card, first, second, cores):
        return run(row(first), row(second, case="small"), row(cores, case="cores", unit="cores"), card=card)

    answer = report(measured("A", 400, 100, 1), measured("B", 100, 200, 64))["#cards"]["answer"]
    assert answer == "A is fastest on the whole: 1.41x the speed of B. But B is 2.00x as fast in hash small."


def test_less_time_is_faster_and_a_free_card_is_not_cheapest(report):
    def timed(card, value, price):
        return run(row(value, unit="ms", better="lower"), card=card, rental={"usd_per_hour": price})

    view = report(timed("A", 10, 4), timed("B", 20, 1), timed("Mine", 40, 0))["#cards"]
    assert view["answer"].startswith("A is fastest: 2.00x the speed of B. B is cheapest: 2.00x")
    assert [bar["text"] for bar in view["blocks"][1]["bars"]] == ["180,000 runs", "90,000 runs"]
    assert "No hourly price for Mine." in view["notes"]


def test_a_failed_candidate_is_named_beside_those_that_passed(report):
    times = {"unit": "us", "better": "lower"}
    rows = [
        row(5, variant="good", detail={"speedup": 2}, **times),
        row(20, variant="poor", detail={"speedup": 0.5}, **times),
        row(None, variant="wrong", status="failed", **times),
        row(10, variant="eager", role="competitor", **times),
    ]
    view = report(run(*rows))["#baseline/Card%20One"]
    assert view["answer"] == "On Card One, good has 2.00x the speed of eager in hash 1024 MiB: faster."
    assert [cells[1:4] for cells in texts(view, "Every")] == [
        ["2.00x", "faster", "good"],
        ["0.50x", "slower", "poor"],
        ["", "failed", "wrong"],
    ]


def test_a_command_with_no_figure_opens_on_its_run(report):
    bare = run(suite="pytest", arguments=["--", "pytest", "-q"])
    bare.measurements = []
    html = report(bare)[None]
    assert 'data-first="#runs"' in html
    assert ["Flags", "-- pytest -q"] in unpacked(html, 0)["facts"]


def test_a_long_trace_is_thinned_but_keeps_its_dip(report):
    record = whole(readings=20_000)
    record.telemetry[12_345].clock_mhz = 500
    clock = dict(unpacked(report(record)[None], 0)["timeline"])["clock, MHz"]
    assert len(clock) <= 1200
    assert [4115, 500] in clock


def test_several_processes_give_the_same_page(report, monkeypatch, tmp_path):
    records = [whole(f"card {index % 2}", 1 + index) for index in range(5)]
    save(tmp_path, "b/1", run()).write_text("{")
    alone = report(*records)
    monkeypatch.setattr(survey, "BATCH", 2)
    assert report(*records) | {None: ""} == alone | {None: ""}
    assert "b/1/run.json" in texts(alone["#doubts"], "Every")[0][1]


def test_any_record_gives_a_page_whose_links_all_lead_somewhere(report):
    rng = random.Random(0)

    def any_row():
        made = row(
            1,
            count=rng.choice([0, 1, 5]),
            pack=rng.choice(["a", "b", ""]),
            case=rng.choice(["n=0", "n=1", "n=2", "n=9", "4 MiB"]),
            variant=rng.choice([None, "x", "y"]),
            unit=rng.choice([None, "us", "GB/s", "GB/s", "GB/s", "/"]),
            role=rng.choice(["own", "own", "competitor", "ceiling", "derived"]),
            better=rng.choice(["higher", "lower"]),
            detail={rng.choice(["intensity", "per_joule", "ceiling_share", "sheet", "warm_up"]): rng.choice(odd)},
        )
        made.value = rng.choice([None, 0.0, -3.0, 1e-300, 1e300, 2.0, 3.0, 50.0, 70.0])
        made.samples = [made.value] * len(made.samples) if made.value else []
        made.status = rng.choice(["failed", "skipped"]) if made.value is None else "ok"
        return made

    odd = [None, "text", -1, 0, 1e-300, 2.5, [], {"times": 3}, "memory_gbps"]
    for _ in range(25):
        records = [
            run(
                card=rng.choice([H100, "B"]),
                device={"uuid": rng.choice("xy"), "peak_bytes_per_s": rng.choice(odd), "l2_bytes": rng.choice(odd)},
                bundle={"commit": rng.choice([None, "1", "2", 3]), "baseline": rng.random() < 0.3},
            )
            for _ in range(6)
        ]
        for record in records:
            record.measurements, record.rental = [any_row() for _ in range(30)], {"usd_per_hour": rng.choice(odd)}
        views = report(*records)
        links = set(
            re.findall(r'"(#[a-z]+[^"]*)"', views[None].partition('id="datatables"')[0].partition("</style>")[2])
        )
        assert {link for link in links if not re.match("#(run|figure)/a%2F", link)} <= views.keys()
