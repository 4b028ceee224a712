import json
import shutil
from pathlib import Path

import pytest
from rich.console import Console

from gpubench.bench.results.terminal import Result, show_runs
from gpubench.errors import GpubenchError
from gpubench.harness.record import schema
from gpubench.harness.run import ledger
from gpubench.harness.spec.request import Request

RATE = "[[metric]]\nname = 'rate'\npattern = '([\\d,.]+) x/s'\nunit = 'x/s'\n"
TIME = "[[metric]]\nname = 'time'\npattern = '([\\d.]+) ms'\nunit = 'ms'\n"


def stages(*bodies):
    return "".join(f"[[stage]]\nname = 's{index}'\n{body}\n" for index, body in enumerate(bodies))


def figures(result):
    return [(row.case, row.value) for row in result.rows]


@pytest.fixture
def tally(tmp_path, monkeypatch):
    """What lines have appended to $TALLY since the last look."""
    path = tmp_path / "tally"
    monkeypatch.setenv("TALLY", str(path))

    def since():
        path.touch()
        words = path.read_text().split()
        path.unlink()
        return words

    return since


def test_parameters_sweep_one_build_and_a_wrong_case_fails_alone(pack, measure, tally):
    columns = """column = [
        { title = "{MIB} MiB", stage = "raw", params = { Fast = true } },
        { title = "cliff", stage = "raw", params = { MIB = 8, Fast = true }, over = { params = { MIB = 2 } } },
        { title = "lost", stage = "raw", case = "rate MIB=4 Fast=true", over = "2 MiB" },
    ]"""
    line = "echo $MIB x/s | tee out; [ $MIB = 4 ] && echo FAULTY || echo $Fast"
    rest = f"[params]\nMIB = [2, 4, 8]\nFast = true\n{RATE}"
    folder = pack(line, columns, rest, build="echo built >> $TALLY", pass_="x/s", fail="FAULTY")
    result = measure("--pack", folder)
    assert figures(result) == [("rate MIB=2 Fast=true", 2), ("rate MIB=4 Fast=true", None), ("rate MIB=8 Fast=true", 8)]
    titles = ("2 MiB", "4 MiB", "8 MiB", "cliff", "lost", "vectors")
    assert [result.cells[title] for title in titles] == ["2.000", "failed", "8.000", "4.000", "failed", "FAIL"]
    assert (result.code, tally()) == (1, ["built"])
    for cards in (1, 2):
        console = Console(record=True)
        show_runs([Result(Path(f"card-{index}/stamp"), result.run) for index in range(cards)], console)
        assert ["cliff", *["4.000"] * cards] in map(str.split, console.export_text().splitlines())
    assert [path.read_text() for path in sorted(result.out.glob("files/raw-*/out"))] == [
        "2 x/s\n",
        "4 x/s\n",
        "8 x/s\n",
    ]
    assert figures(measure("--pack", folder, "--only", "rate MIB=8 Fast=true")) == [("rate MIB=8 Fast=true", 8)]
    assert figures(measure("--pack", folder, "--set", "MIB=3")) == [("rate MIB=3 Fast=true", 3)]
    assert measure("--pack", folder, "--only", "rate MIB=3 Fast=true").run is None


def test_a_stage_overrides_the_line_its_verdict_and_its_metrics(pack, measure):
    rest = stages(
        "",
        "run = 'echo 2 x/s BAD vectors; exit 1'\nexit = 1\npass = 'vectors'\nfail = ''",
        "run = 'echo $N ms good'\nmetrics = ['time']\nparams = { N = [3] }",
        "run = 'echo good to go'\nmetrics = []",
    )
    result = measure("--pack", pack("echo 1 x/s good", "", RATE + TIME + rest, pass_="good", fail="BAD"))
    assert (result.code, figures(result)[:3]) == (0, [("rate", 1), ("rate", 2), ("time N=3", 3)])
    assert [row.detail["exit_status"] for row in result.rows] == [0, 1, 0, 0]
    assert "good to go" in (result.out / "s3.txt").read_text()


def test_a_failed_build_is_tried_once_and_told_once(pack, measure, tally):
    build = "echo built >> $TALLY; echo 'main.cu(3): wrong'; exit 2"
    result = measure("--pack", pack("echo 1 x/s", "", RATE + TIME + stages("", ""), build=build))
    assert (tally(), [row.status for row in result.rows]) == (["built"], ["failed"] * 4)
    assert [result.log.count(text) for text in ("main.cu(3)", "status 2")] == [1, 1]


def test_set_up_is_once_a_pod_and_the_build_once_a_version(pack, measure, on_pod, tally):
    setup, build = "mkdir -p data; cp needs.txt data/; echo setup >> $TALLY", "cp source main; echo build >> $TALLY"
    folder = pack(
        "cat main", "", RATE + stages("", "quick.set = { N = 1 }", "params = { M = [1, 2] }"), setup=setup, build=build
    )

    def after(version, *flags, **files):
        on_pod(version)
        for name, text in files.items():
            (folder / name.replace("_", ".")).write_text(text)
        return {row.value for row in measure("--pack", folder, *flags).rows}, tally()

    assert after("1", needs_txt="a", source="1 x/s") == ({1}, ["setup", "build"])
    assert after("1") == ({1}, [])
    assert after("2", source="2 x/s") == ({2}, ["build"])
    assert after("2", main="9 x/s") == ({2}, ["build"])  # as when the agent puts back a product that was uploaded
    assert after("2", "--env=CFLAGS=-O1") == ({2}, ["build"])
    assert after("3", needs_txt="b") == ({2}, ["setup", "build"])
    shutil.rmtree(folder / "data")
    assert after("3") == ({2}, ["setup", "build"])


def test_a_set_up_that_compiles_follows_the_sources_and_a_failed_one_is_run_again(folder, measure, on_pod, tally):
    def run(version, setup):
        on_pod(version)
        measure(f"--folder={folder}", f"--setup=echo setup >> $TALLY; {setup}", "--", "true")
        return len(tally())

    assert [run(version, "printf '\\177ELF' > main") for version in "112"] == [1, 0, 1]
    (folder / "vendor").mkdir()
    cloning = "echo . 'torch==2.*'; touch vendor/made; mkdir -p theirs/.git; printf '\\177ELF' > theirs/main"
    shutil.rmtree(folder.parent / "marks")
    assert [run(version, cloning) for version in "12"] == [1, 0]
    (folder / "needs-1.txt").touch()
    naming = "touch vendor/made; ls vendor needs-*.txt"
    assert [run(version, naming) for version in "12"] == [1, 0]
    for name in ("vendor/new.py", "needs-2.txt"):
        (folder / name).touch()
        assert run("3", naming) == 1
    assert [run("2", "false") for _ in "12"] == [1, 1]


@pytest.mark.parametrize(("build", "script"), [("echo $N x/s > main", "-"), ("sh ./build.sh", "echo ${N} x/s > main")])
def test_a_variable_that_the_build_reads_gets_a_build_for_each_value(pack, measure, build, script):
    folder = pack("cat main", "", RATE + stages("params = { N = [1, 2] }", "quick.set = { N = 3 }"), build=build)
    (folder / "build.sh").write_text(script)
    assert [row.value for row in measure("--pack", folder).rows] == [1, 2, 3]


def test_a_results_file_counts_only_if_this_run_wrote_it(pack, measure):
    document = json.dumps(
        {"results": [{"command": "a", "mean": 2.0, "median": 2.0, "times": [2.0], "exit_codes": [0]}]}
    )
    line = f"[ $N = 2 ] || echo '{document}' > out.json"
    good, stale = measure("--pack", pack(line, "", "[params]\nN = [1, 2]", results="out.json")).rows
    assert (good.case, good.status, "did not write out.json" in stale.reason) == ("a N=1", "ok", True)
    noisy = f"echo '{document[:20]}' | tr -d '\\n'; echo warning >&2; echo '{document[20:]}'"
    assert [row.status for row in measure("--pack", pack(noisy, "", "", results="-")).rows] == ["ok"]


def test_a_pack_sees_its_root_and_starts_in_its_folder(pack, measure, folder, tmp_path):
    pack("cat ../figure", "root = '..'")
    (tmp_path / "top/mine").mkdir(parents=True)
    (folder / "pack.toml").rename(tmp_path / "top/mine/pack.toml")
    (tmp_path / "top/figure").write_text("5 x/s")
    assert figures(measure("--pack", tmp_path / "top/mine")) == [("rate", 5)]


def test_a_sustained_command_runs_until_it_levels_and_its_warm_up_does_not_count(pack, measure):
    line = "echo . >> n; n=$(wc -l < n); for i in 1 2 3 4; do echo $((n < 2 ? 95 : 100)) x/s; done; sleep 0.05"
    rest = RATE + stages("kind = 'sustain'\nquick = { seconds = 0.3, max_seconds = 60 }")
    (row,) = measure("--pack", pack(line, "", rest)).rows
    assert (row.detail["levelled"], row.detail["seconds"] >= 0.3, set(row.samples)) == (True, True, {100})
    assert row.times == sorted(set(row.times))


def test_a_sustained_commands_power_leaves_out_its_pauses_and_a_hot_card_is_named():
    def reading(t):
        busy = t % 5 >= 2  # NVML's watts are a one-second average
        watts = 300 if t % 5 >= 2.7 else 80
        return schema.Reading(t=t, busy_percent=100 * busy, watts=watts, clock_mhz=900, throttle=["thermal"])

    run = schema.Run(format=1, measurements=[], device={"kind": "gpu"}, telemetry=[reading(i / 5) for i in range(100)])
    row = schema.Measurement(stage="raw", pack="p", case="rate", status="ok", value=600, unit="x/s")
    row.detail = {"started": 0, "ended": 20, "seconds": 20, "sustained": True}
    ledger.replace(run, [], [row])
    assert (row.detail["watts"], row.detail["per_joule"]) == (300, 2)
    assert "throttled" in {finding.kind for finding in row.findings}


@pytest.mark.parametrize(
    ("top", "keys", "rest", "rounds", "minutes"),
    [
        ("", {}, "", 1, 2),
        ("repeat = 100", {}, "", 1, 200),
        ("repeat = 100\ntimeout = 6", {}, "", 1, 11.9),
        ("repeat = 2", {}, "[params]\nA = [1, 2, 3]\nB = [1, 2]\n", 1, 24),
        ("minutes = 40", {"build": "make"}, stages(*[""] * 8), 1, 54),
        ("minutes = 40", {"build": "make"}, "", 4, 46),
        ("minutes = 40\ntimeout = 600", {"build": "make"}, "", 4, 70),
        ("minutes = 40", {}, "", 2, 80),
        ("", {}, stages("kind = 'sustain'"), 1, 3.5),
    ],
)
def test_the_quote_counts_runs_and_one_build(pack, top, keys, rest, rounds, minutes):
    plan = Request(pack=str(pack("./main", top, rest + RATE, **keys))).plan()
    assert plan.minutes("standard", rounds) == pytest.approx(minutes)


@pytest.mark.parametrize(
    ("top", "rest", "message"),
    [
        ("", stages("groups = ['sweep']"), "`groups` means nothing to a command pack"),
        ("", stages("full.samples = 5"), "`samples` means nothing"),
        ("", stages("metrics = ['raet']"), "Did you mean 'rate'"),
        ("", "[params]\nN = [1, '1']\n", "one value twice"),
        ("", "[params]\nN = []\n", "length >= 1"),
        ("", "[params]\n'a b' = [1]\n", "params"),
        ("", f"[params]\nN = {list(range(100))}\nM = {list(range(100))}\n", "10,000 combinations"),
        ("root = 'sub'", "", "`root` must be"),
        ("column = [{ title = 'a', stage = 'raw', over = 'b' }]", "", "Unknown column 'b'"),
        ("column = [{ title = 'a', stage = 'raw', over = { stage = 'rwa' } }]", "", "Unknown stage 'rwa'"),
    ],
)
def test_a_key_that_cannot_work_is_refused(pack, top, rest, message):
    with pytest.raises(GpubenchError, match=message):
        Request(pack=str(pack("./main", top, rest + RATE))).plan()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("kind = 'recompile'", r"function fresh\("),
        ("kind = 'serve'", r"function miner\("),
        ("run = 'x'", "`run` is for"),
    ],
)
def test_a_stage_that_a_kernel_pack_cannot_serve_is_refused(suite, stage, message):
    with pytest.raises(GpubenchError, match=message):
        Request(suite=str(suite(f"name = 'a'\n{stage}"))).plan().validate()


@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.skipif(not (shutil.which("make") and shutil.which("c++")), reason="there is no C++ compiler")
def test_the_miner_template_fills_the_by_hand_row_with_one_build(measure, tmp_path, checkout, small):
    shutil.copytree(checkout / "examples/miner", tmp_path / "mine")
    for name, usual, less in [("miner.cpp", "<< 18", "<< 8"), ("pack.toml", '"nvcc", "NVRTC", ', "")] if small else ():
        (tmp_path / "mine" / name).write_text((tmp_path / "mine" / name).read_text().replace(usual, less))
    result = measure("--pack", tmp_path / "mine")
    assert (result.code, result.log.count("building"), "dataset self-test: FAIL" in result.log) == (0, 1, True)
    values = {cell.title: cell.value for cell in result.run.row if cell.value}
    sizes = [f"{mib} MiB" for mib in (64, 128, 256, 512, 1024)]
    assert {"Mhash/s", "seconds", "hourly Mhash/s", *sizes, "OpenCL ms", "build ms"} <= values.keys()
    assert values["64 over 1024"] == values["64 MiB"] / values["1024 MiB"]
    assert values["inline over honest"] == values["inline Mhash/s"] / values["Mhash/s"]
    assert (result.cells["vectors"], result.cells["worker"][:5]) == ("PASS", "ready")
