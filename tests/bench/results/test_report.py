import os
import shutil
import socket
import tempfile

import pytest

from gpubench.bench.results import report
from gpubench.bench.results.charts import timeline
from gpubench.bench.results.folder import Result
from gpubench.bench.results.sheet import card_of, gauges
from gpubench.harness.record.schema import Finding
from gpubench.infra.config.cards import load_cards
from tests.bench.records import row, run, save, whole

ODD = "</script><b>x</b>&lt;'\"%{y}"


def test_the_sheet_shows_a_slow_host():
    def shares(record):
        found = gauges(record, record.measurements, card_of(record, load_cards().values()))
        return {gauge.title: (round(gauge.share, 2), gauge.low) for gauge in found}

    rows = [
        row(1560, unit="GiB/s", detail={"sheet": "memory_gbps"}),
        row(60300, unit="GFLOP/s", role="competitor", detail={"sheet": "f64_tflops"}),
        row(9, unit="TFLOP/s", detail={"sheet": "f16_tflops", "headline": False}),
    ]
    h100 = {"card": "NVIDIA H100 80GB HBM3", "device": {"limit_watts": 350}}
    assert shares(run(*rows, **h100)) == {"Memory": (0.5, True), "f64": (0.9, False), "Power limit": (0.5, True)}
    assert shares(run(*rows, **h100, profile="quick"))["Memory"] == (0.5, False)
    assert shares(run(*rows)) == {}
    small = row(3, case="f32 order=64", unit="TFLOP/s", detail={"sheet": "f32_tflops"})
    assert shares(run(small, **h100))["f32"] == (0.04, False)


def test_a_partial_runs_gauges_say_so(tmp_path):
    save(tmp_path, "a/1", whole(status="running"))
    cards = report.to_html(report.survey([tmp_path]), []).partition('id="cards"')[2].partition("</section>")[0]
    assert "from a run that is partial: a/1" in cards


def test_a_panel_is_of_the_one_machine_that_gave_its_gauges(tmp_path):
    def rental(name, watts, *rows):
        device = {"uuid": name, "limit_watts": watts}
        save(tmp_path, f"a/{watts}", run(*rows, card="NVIDIA H100 80GB HBM3", device=device, host={"cpu": name}))

    rental("oldest", 300, row(9, case="gemm", unit="TFLOP/s", detail={"sheet": "f64_tflops"}))
    rental("slow", 400, row(1500, case="triad", unit="GB/s", detail={"sheet": "memory_gbps"}))
    rental("newest CPU", 700, row())
    page = report.to_html(report.survey([tmp_path]), list(load_cards().values()))
    cards = page.partition('id="cards"')[2].partition("</section>")[0]
    assert all(text in cards for text in ("slow host", "slow · a/400", "400 of 700 W", "1500 of 3350"))
    assert not any(text in cards for text in ("newest CPU", "TFLOP/s"))


def test_a_long_trace_is_thinned_but_keeps_its_dip(tmp_path):
    record = whole(readings=20_000)
    record.telemetry[12_345].clock_mhz = 500
    (clock,) = (mark for mark in timeline(0, Result(tmp_path, record)).marks if "clock" in mark["name"])
    assert len(clock["points"]) <= 1200
    assert (4115, 500) in clock["points"]


def test_unread_telemetry_is_unknown(tmp_path):
    (note,) = timeline(0, Result(tmp_path, whole(readings=0))).notes
    assert note.text == "unknown, since it could not be read: clock, temperature, power"


def test_the_newest_word_on_each_benchmark_is_charted(tmp_path, monkeypatch):
    save(tmp_path, "a/1", run(row(111), row(222, case="kept"), row(555, case="broken")))
    save(tmp_path, "a/2", run(row(333), row(None, case="broken", status="failed")))
    charts = report.to_html(report.survey([tmp_path]), []).partition('id="benchmarks"')[2].partition("<footer>")[0]
    assert [f"<b>{value}.0</b>" in charts for value in (111, 222, 333, 555)] == [False, True, True, False]
    assert "from a run that is failed: a/2" in charts
    monkeypatch.setattr(report, "MAX_CHARTED_RUNS", 1)
    assert "1 older runs are in the table but not" in report.to_html(report.survey([tmp_path]), [])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    results = tmp_path_factory.mktemp("results")
    slow = whole(ODD, 0.5, label=ODD)
    slow.measurements[0].findings = [Finding("throttled", f"throttled: 500 MHz {ODD}")]
    save(results, "a/1", slow)
    save(results, "b/1", whole())
    page = results / "report.html"
    page.write_text(report.to_html(report.survey([results]), []), encoding="utf-8")

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # The browser's own errands go to a port of ours that is never listened on.
    with socket.socket() as dead_end, tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        dead_end.bind(("127.0.0.1", 0))
        for flag in (
            *("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "disable-background-networking"),
            *(f"user-data-dir={scratch}", f"proxy-server=127.0.0.1:{dead_end.getsockname()[1]}"),
            "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ):
            options.add_argument(f"--{flag}")
        # It keeps a socket in TMPDIR, and a socket's path must be short.
        service = webdriver.ChromeService(driver, env=os.environ | {"TMPDIR": scratch})
        with webdriver.Chrome(options, service) as chrome:
            chrome.get(page.as_uri())
            yield chrome


def look(browser, width, card=""):
    """A screen tall enough for the whole page, once every chart on it is drawn."""
    from selenium.webdriver.support.wait import WebDriverWait

    screen = {"width": width, "height": 8000, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.refresh()
    browser.execute_script("picker.value = arguments[0]; picker.dispatchEvent(new Event('change'))", card)
    drawn = "return plots.every(plot => !plot.clientHeight || plot.querySelector('.trace'))"
    WebDriverWait(browser, 120, 0.2).until(lambda _: browser.execute_script(drawn))


def texts(browser, selector):
    script = """return [...document.querySelectorAll(arguments[0])]
        .filter(each => each.getClientRects().length).map(each => each.innerText ?? each.textContent)"""
    return [" ".join(text.split()) for text in browser.execute_script(script, selector)]


def test_all_cards_on_a_desk(browser):
    look(browser, 1400)
    assert texts(browser, "#benchmarks figure:first-child .annotation-text") == [
        "Card One · plain",
        "300.0",
        f"{ODD} · plain",
        "⚠ 150.0",
    ]
    assert texts(browser, "#benchmarks figure:first-child .finding") == [f"{ODD}: plain throttled: 500 MHz {ODD}"]
    assert texts(browser, "#benchmarks .skipped") == ["Every card: absent skipped no library"]
    assert texts(browser, "#sweep .annotation-text") == ["L2 50 MiB"]
    assert len(texts(browser, "#roofline .trace")) == 4
    assert {"clock, MHz", "temperature, °C", "hash 1024 MiB, Mhash/s"} < set(texts(browser, "#time .annotation-text"))
    assert texts(browser, "#value h4") == ["1024 MiB, per dollar", "1024 MiB, per watt"]
    assert texts(browser, ".panel h3") == ["Card One", f"{ODD} slow host"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_one_card_on_a_phone(browser):
    look(browser, 360, card="0")
    assert texts(browser, "#benchmarks figure:first-child .annotation-text") == [
        "rival",
        "400.0",
        "reads · ceiling",
        "350.0",
        "plain",
        "300.0",
    ]
    assert texts(browser, "#benchmarks figure:first-child .notes li") == ["absent skipped no library"]
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    assert browser.get_log("browser") == []
