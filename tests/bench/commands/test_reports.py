import json
import os
import shutil

import pytest

from gpubench.bench.cli import Gpubench
from gpubench.bench.tasks import namespace
from gpubench.harness.record.schema import load
from tests.bench.records import row, run, save


@pytest.fixture
def fab(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def call(*argv):
        try:
            Gpubench(namespace=namespace).run(["fab", *argv])
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capfd.readouterr()

    return call


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(("kind", "unit"), [("kernel", "GB/s"), ("command", "Mhash/s")])
def test_a_new_pack_works(fab, tmp_path, kind, unit):
    assert fab("new", 'mon "noyau" é', "--kind", kind)[0] == 0
    before = os.listdir(tmp_path / 'mon "noyau" é')
    code, out, _ = fab("check", "--pack", 'mon "noyau" é')
    assert code == 0
    assert unit in out
    assert os.listdir(tmp_path / 'mon "noyau" é') == before
    assert "already has" in fab("new", 'mon "noyau" é', "--kind", kind)[2]


def test_a_flag_is_no_name(fab, tmp_path):
    assert "--kind" in fab("new", "--help")[1]
    assert "Did you mean 'cuda'" in fab("new", "mine", "--kind", "cudaa")[2]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("old", "new"), [("+ y[i]", "- y[i]"), ("i < n", "i < n - 1")])
def test_a_damaged_kernel_gets_no_figure(fab, tmp_path, old, new):
    fab("new", "mine")
    edit(tmp_path / "mine/kernel.cu", old, new)
    code, out, _ = fab("check", "--pack", "mine")
    assert code == 1
    assert "saxpy: element" in out
    assert "GB/s" not in out


def test_a_driver_that_compiles_nothing_is_not_blamed_on_the_kernel(fab, monkeypatch):
    fab("new", "mine")
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-Dkernel=? -D__kernel=?")
    code, out, err = fab("check", "--pack", "mine")
    assert code == 2
    assert "`gpubench setup`" in err
    assert "FAILED" not in out


def test_the_manuals_suite_runs_with_variants_of_ones_own(fab, tmp_path, checkout):
    fab("new", "mine")
    edit(tmp_path / "mine/kernel.cu", "+ y[i]", "SIGN y[i]")
    edit(tmp_path / "mine/pack.py", "threads=[128, 256]", 'defines={"right": {"SIGN": "+"}, "also": {"SIGN": "- -"}}')
    blocks = [each.partition("```")[0] for each in (checkout / "docs/packs.md").read_text().split("```toml")[1:]]
    [suite] = [each for each in blocks if "my GB/s" in each]
    (tmp_path / "nightly.toml").write_text(suite)
    assert fab("check", "--suite", "nightly.toml", "--only", "mine", "--out", "kept")[0] == 0
    record = load(tmp_path / "kept/run.json")
    rows = {each.variant: each.value for each in record.measurements if each.stage == "memory"}
    assert list(rows) == ["right, 256 threads", "also, 256 threads"]
    assert [cell.value for cell in record.row if cell.title == "my GB/s"] == [max(rows.values())]


def test_a_misspelt_column_is_named(fab, tmp_path):
    fab("new", "mine", "--kind", "command")
    suite = 'name = "s"\n[[stage]]\nname = "a"\npacks = ["mine"]\n[[column]]\ntitle = "t"\nstage = "a"\ncase = "raet"'
    (tmp_path / "s.toml").write_text(suite)
    assert "Did you mean 'rate'?" in fab("check", "--suite", "s.toml", "--out", "kept")[1]
    assert "nothing filled column 't'" in (tmp_path / "kept/log.txt").read_text()


def test_a_file_that_the_pod_would_not_get_is_missed_here(fab, tmp_path):
    fab("new", "mine", "--kind", "command")
    (tmp_path / "mine/.gitignore").write_text("main.py\n")
    code, out, _ = fab("check", "--pack", "mine")
    assert code == 1
    assert "main.py" in out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("pattern =", "patern =", "Did you mean 'pattern'"), (r"([\d,.]+)", r"([\d,.]+", "metric 'rate' is not valid")],
)
def test_a_bad_manifest_names_the_file_key_and_cause(fab, tmp_path, old, new, cause):
    fab("new", "mine", "--kind", "command")
    edit(tmp_path / "mine/pack.toml", old, new)
    code, _, err = fab("check", "--pack", "mine")
    assert code == 2
    assert "pack.toml" in err
    assert cause in err


def test_patterns_can_be_tried_on_a_saved_log(fab, tmp_path):
    fab("new", "mine", "--kind", "cuda")
    (tmp_path / "log").write_text("2,950.5 GB/s\nOVERALL: PASS\n")
    code, out, _ = fab("check", "--pack", "mine", "--log", "log")
    assert (code, "2950 GB/s" in out, "nothing was run" in out) == (0, True, True)
    (tmp_path / "log").write_text("2.9 TB/s\nOVERALL: PASS\n")
    code, out, _ = fab("check", "--pack", "mine", "--log", "log")
    assert (code, "matches nothing" in out) == (1, True)


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine may have a GPU")
def test_check_says_what_it_could_not(fab):
    fab("new", "mine", "--kind", "cuda")
    code, out, _ = fab("check", "--pack", "mine")
    assert code == 0
    assert "nothing was measured here" in out
    assert ("it builds" if shutil.which("nvcc") else "needs nvcc") in out


def test_report(fab, tmp_path):
    assert fab("report")[0] == 2
    for name in ("a/1", "b/1", "c/1"):
        broken = save(tmp_path / "results", name, run())
    broken.write_text("{")
    code, _, err = fab("report")
    assert (code, "c/1/run.json" in err) == (0, True)
    assert "c/1/run.json" in (tmp_path / "results/report.html").read_text()
    assert [each["run"] for each in json.loads(fab("report", "--format", "JSON", "--runs", "a")[1])["runs"]] == ["a/1"]
    fab("report", "--out", "new/table.csv")
    assert len((tmp_path / "new/table.csv").read_text().splitlines()) == 3
    for flags in (["--format", "pdf"], ["--runs", "a,z"], ["--out", "results/a/1/run.json"]):
        assert fab("report", *flags)[0] == 2


def test_compare(fab, tmp_path):
    save(tmp_path / "results", "a/1", run(row(100)))
    save(tmp_path / "results", "b/1", run(row(90)))
    code, out, _ = fab("compare", "a", "b")
    assert (code, "0.900" in out, out.splitlines()[-1]) == (0, True, "B against A: 1 slower.")
    assert fab("compare", "a", "b", "--fail-if-slower", "3%")[0] == 3
    assert fab("compare", "b", "a", "--fail-if-slower", "3%")[0] == 0


def test_a_missing_import_fails_the_check_unless_the_pack_installs_it(fab, tmp_path):
    fab("new", "mine")
    edit(tmp_path / "mine/pack.py", "import numpy", "import absent_module\nimport numpy")
    manifest = (tmp_path / "mine/pack.toml").read_text()
    for package, code in (("other", 1), ("Absent-Module>=1", 0)):
        (tmp_path / "mine/pack.toml").write_text(f'pip = ["{package}"]\n{manifest}')
        assert fab("check", "--pack", "mine")[0] == code


def test_a_log_shows_each_rows_count_range_and_findings(fab, tmp_path):
    fab("new", "mine", "--kind", "command")
    (tmp_path / "log.txt").write_text("100 Mhash/s\n300 Mhash/s\n0.9 Ghash/s\nOVERALL: PASS\n")
    code, out, _ = fab("check", "--pack", "mine", "--log", "log.txt")
    assert code == 0
    assert "300.0 Mhash/s 3 100.0 to 900.0 ⚠ mixed: its 3 matches differ 9-fold" in " ".join(out.split())


def test_compare_prints_markdown_or_json_with_the_same_exit_status(fab, tmp_path):
    save(tmp_path / "results", "a/1", run(row(100), bundle={"commit": "1234567890ab"}))
    save(tmp_path / "results", "b/1", run(row(80)))
    code, out, _ = fab("compare", "a", "b", "--fail-if-slower", "3%", "--format", "json")
    assert (code, json.loads(out)["outcome"], json.loads(out)["a"]) == (3, "slower", "a/1 at 1234567890")
    code, out, _ = fab("compare", "a", "b", "--format", "MD")
    assert (code, out.splitlines()[0]) == (0, "**B against A: 1 slower.**")
    assert fab("compare", "a", "b", "--format", "csv")[0] == 2
