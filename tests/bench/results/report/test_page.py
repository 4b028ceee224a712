"""The report's jobs, done in a real browser: on real records, and on many invented priced cards."""

import base64
import csv
import json
import re

import pytest

from gpubench.bench.results.report import page
from gpubench.infra.config.cards import load_cards
from tests.bench.results.histories import commit_of
from tests.bench.results.report import browser, fleet
from tests.bench.results.report.browser import DESKTOP, PHONE
from tests.bench.results.report.fleet import FORMULA, ODD
from tests.conftest import CHECKOUT

pytestmark = pytest.mark.skipif(browser.missing(), reason="needs chromium and chromedriver on PATH")

REAL = CHECKOUT / "docs" / "runs"
RELEASED = CHECKOUT / "tests" / "records"
H100 = "H100 80GB HBM3"


def made(folder, *places):
    path = folder / "report.html"
    path.write_text(page.to_html(page.gather(places, []), folder, list(load_cards().values()), []), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return made(tmp_path_factory.mktemp("real"), RELEASED)


@pytest.fixture(scope="module")
def invented(tmp_path_factory):
    fleet.write(folder := tmp_path_factory.mktemp("fleet"))
    return made(folder, folder)


@pytest.fixture(scope="module")
def chromium():
    with browser.started() as reader:
        yield reader


@pytest.fixture
def reader(chromium):
    chromium.screen(DESKTOP)
    yield chromium
    assert chromium.complaints() == []


def saved(reader, folder, button):
    """The file that a button saves."""
    reader.chrome.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
    button.click()
    [path] = reader.until(lambda: [each for each in folder.iterdir() if each.suffix in (".csv", ".svg", ".png")])
    data = path.read_bytes()
    path.unlink()
    return data


def test_one_real_card_opens_on_its_speed_ups_and_doubts(reader, real):
    reader.open(real)
    assert reader.texts("h1")[0].startswith(f"On {H100}, ours is faster than the best baseline in 48 of 65 cases")
    assert "two-humped" in reader.texts("#doubted")[0]
    assert reader.texts(".pickers label")[0].startswith("Work")  # one card, whatever its stacks and --set
    reader.follow(".bar", "rng against cuRAND")
    reader.find(".dt-search input").send_keys('"rng normal f64"')
    reader.until(lambda: "?q0=" in reader.address)
    row = reader.rows("Every case")[0]
    assert row == {
        "Case": "rng normal f64",
        "Speed-up": "1.58x",
        "Verdict": "faster",
        "Of ceiling": "67%",
        "Ours": "chunk",
        "Our figure": "2034 GiB/s",
        "Baseline": "cuRAND",
        "Its figure": "1286 GiB/s",
    }
    reader.reload()
    assert reader.rows("Every case")[0] == row
    reader.follow("#doubted a", "All 6 doubts")
    assert len(reader.rows("Every doubt")) == 6


def test_a_real_figure_leads_to_its_run_and_samples(reader, real):
    reader.open(real, "#runs/device")
    reader.follow("td a", "(cuBLAS)")
    record = json.loads((RELEASED / "local/20270102T194319Z/run.json").read_text())
    row = record["measurements"][int(reader.address.rpartition("/")[2])]
    assert reader.texts("h1") == [f"gemm f64 · cuBLAS on {H100}: 57.99 TFLOP/s"]
    assert [float(each["TFLOP/s"]) for each in reader.rows("Every sample")] == pytest.approx(row["samples"], rel=1e-6)
    facts = reader.facts()
    assert (facts["Commit"], facts["Flags"], facts["Cost"]) == (record["bundle"]["commit"], "--suite=device", "$0.000")
    assert facts["Spread"].endswith("(the middle half)")
    reader.follow("dd a", "local/20270102T194319Z")
    assert {"clock, MHz", "power, W"} < set(reader.texts(".annotation-text"))
    reader.follow("header a", "All figures")
    assert reader.texts(".gauge p")[0] == "Memory 91%"
    assert "L2 50 MiB" in reader.texts(".annotation-text")
    assert "roofline f32 by operational intensity" in reader.texts("h2")


def test_a_real_h100_beside_a_real_h200_on_a_phone(reader, tmp_path):
    reader.screen(PHONE, "dark")
    hosts = [REAL / card / run for card in ("h100", "h200") for run in ("host", "host-neighbour")]
    reader.open(real := made(tmp_path, *hosts, REAL / "h100/miner", REAL / "h100/ops"))
    assert reader.texts("h1") == [f"H200 is fastest: 1.14x the speed of {H100}."]
    assert "drift" in reader.texts("#doubted")[0]
    assert reader.cut_off() == []
    reader.follow("td a", "memtest patterns")
    assert reader.texts("h1") == [f"H200 is fastest: 1.44x the speed of {H100}."]
    assert [row["Run"] for row in reader.rows("By card")] == ["h200/host", "h100/host"]
    reader.open(real, "#cards/burn")
    assert reader.texts("h1") == [f"H200 and {H100} are fastest, within 5% of each other."]
    reader.open(real, "#baseline")
    assert reader.texts("h1")[0].startswith(f"On {H100}, fused is faster than torch.compile in 2 of 4 cases")
    assert reader.texts(".bar")[0] == "rmsnorm rows=1024 dtype=float16 1.08x"
    reader.open(real, f"#figures/{H100}/miner")
    assert reader.texts("h2")[0] == "miner sweep rate by MIB, higher is better"
    assert reader.cut_off() == []


def test_the_fastest_and_the_cheapest_of_many_cards(reader, invented, tmp_path):
    reader.open(invented)
    assert re.fullmatch(r"B200 is fastest: .* H200\. RTX 3060 is cheapest: .* RTX 3090\.", reader.texts("h1")[0])
    reader.follow("td a", "miner rate MIB=64")
    assert reader.texts("h1")[0].startswith("B200 is fastest: 1.56x the speed of H200. RTX 3090 is cheapest: 1.23x")
    speed, money = (reader.texts(f"section:nth-child({place}) .bar p > *") for place in (1, 2))
    table = reader.rows("By card")
    assert speed == [text for row in table for text in (row["Card"], row["Figure"])]
    assert money[:2] == ["RTX 3090", "1,502,000 Mhash"]  # 91.8 Mhash/s at $0.22 an hour
    lines = list(csv.reader(saved(reader, tmp_path, reader.find("button", "CSV")).decode("utf-8-sig").splitlines()))
    assert [line[:4] for line in lines[:2]] == [
        ["Card", "Figure", "Speed", "An hour"],
        ["B200", "714.0 Mhash/s", "100%", "$5.98"],
    ]
    picture = saved(reader, tmp_path, reader.find("button", "SVG")).decode()
    assert all(text in picture for text in ("miner rate MIB=64", "RTX 4090", "714.0 Mhash/s"))
    assert saved(reader, tmp_path, reader.find("button", "PNG")).startswith(b"\x89PNG")

    chosen = reader.address
    reader.follow(".bar", "H200")
    assert (reader.facts()["Run"], reader.facts()["Cost"]) == ("card1/miner", "$0.031, at $3.59 an hour")
    reader.chrome.back()
    reader.until(lambda: reader.address == chosen)
    reader.settle()
    assert (reader.address, reader.texts("section:first-child .bar p > *")) == (chosen, speed)


def test_an_ops_shapes_and_a_fall_by_commit(reader, invented):
    reader.open(invented, "#baseline")
    reader.js("const it = document.querySelector('select'); it.value = arguments[0]; it.onchange()", "#baseline/H200")
    reader.settle()
    assert reader.texts("h1") == ["On H200, fused_norm is faster than torch.compile in 4 of 8 cases, slower in 4."]
    assert "bench_norm rmsnorm dtype=float16 speed-up by rows" in reader.texts("h2")
    reader.follow("header a", "Did it change?")
    assert f"on {H100} got slower at {commit_of(fleet.SLOWED)[:10]}" in reader.texts("h1")[0]
    assert len(reader.texts(".plot .point")) == fleet.LAST + 1
    reader.follow(".plot .point:nth-child(6)")
    assert reader.facts()["Commit"] == commit_of(5)
    assert reader.texts(".note.warn") == ["⚠ throttled: 1200 MHz against 1980"]


@pytest.mark.parametrize(("width", "scheme"), [(PHONE, "dark"), (PHONE, "light"), (DESKTOP, "dark")])
def test_nothing_is_cut_off(reader, invented, width, scheme):
    reader.screen(width, scheme)
    views = ["#cards", "#baseline", "#history", "#figures", "#run/card2%2Fops"]
    for address in views if (width, scheme) == (PHONE, "dark") else views[:1]:
        reader.open(invented, address)
        assert reader.cut_off() == [], address
        sizes = reader.js("return [document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
        assert sizes[0] <= width and sizes[1] < 6000, address
    reader.open(invented)
    ink = reader.js("return getComputedStyle(document.querySelector('.bar')).color")
    assert (min(map(int, re.findall(r"\d+", ink))) > 100) == (scheme == "dark")
    assert reader.js("return document.querySelector('.bar').getBoundingClientRect().top") < 600
    assert len(reader.rows("By benchmark")[0]) == 1 + len(fleet.CARDS)


def test_paper_is_light_and_holds_every_row(reader, invented):
    reader.screen(DESKTOP, "dark")
    reader.open(invented, "#runs")
    reader.js("addEventListener('beforeprint', () => window.printed = document.querySelectorAll('tbody tr').length)")
    assert base64.b64decode(reader.chrome.execute_cdp_cmd("Page.printToPDF", {})["data"]).startswith(b"%PDF")
    assert (reader.js("return printed"), len(reader.rows("Every run"))) == (51, 25)
    reader.open(invented, "#cards/miner")
    reader.js("dispatchEvent(new Event('beforeprint'))")
    assert reader.cut_off() == []
    assert reader.js("return getComputedStyle(document.querySelector('.legendtext')).fill") == "rgb(91, 100, 116)"
    reader.js("dispatchEvent(new Event('afterprint'))")


def test_a_users_text_stays_text(reader, tmp_path):
    fleet.write_odd(tmp_path / "results")
    odd = made(tmp_path, tmp_path / "results")
    reader.open(odd)
    assert ODD in reader.texts(".bar span")
    assert ODD in "".join(reader.texts(".legendtext"))
    assert ODD in reader.texts("th")
    for step in [
        ("header a", "Beats"),
        ("header a", "change"),
        ("td.number a", "⚠"),
        ("dd a", "<b>"),
        ("header a", "doubt"),
    ]:
        reader.follow(*step)
        assert ODD in reader.texts("main")[0], step
        assert (
            reader.js("return document.querySelectorAll('main :is(script, :not(.bar p) > b, :not(.track) > i)').length")
            == 0
        ), step
    (tmp_path / "saved").mkdir()
    lines = csv.reader(saved(reader, tmp_path / "saved", reader.find("button", "CSV")).decode("utf-8-sig").splitlines())
    what, why, *_ = list(lines)[1]
    assert (what.startswith(f"'{FORMULA} {ODD}"), why) == (True, ODD)
    reader.open(odd, "#figure/nowhere/%")
    assert reader.texts("h1") == ["This report has nothing at that address."]
