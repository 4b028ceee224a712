import io
import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.record import journal, log
from gpubench.harness.spec.request import Request
from gpubench.masking import Mask

TOKEN = "hf_" + "made4Tests" * 3


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for name in ("work/.git", "work/sub"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("work/sub/edited.txt", "work/sub/untouched.txt"):
        (tmp_path / name).write_text("source\n")
    monkeypatch.chdir(tmp_path / "work/sub")
    return tmp_path / "work"


def printed(result):
    return [line.text for line in map(log.parse, result.log.splitlines()) if line.kind == "output"]


def test_words_arrive_as_typed_and_the_status_is_recorded_and_told_once(repository, measure):
    words = ["a b", "$HOME", "it's", '"', "", "*", "--out=x", "--", "; echo no", "é\n"]
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['MODE'], os.listdir('..')])); exit(77)"
    result = measure("--env=MODE=a=b c", "--", "python", "-c", script, *words)
    assert list(map(json.loads, printed(result))) == [[words, "a=b c", ["sub"]]]
    assert (result.code, result.run.status, result.run.exit_status) == (1, "failed", 77)
    assert result.run.reason == "The command exited with status 77."
    assert result.log.count("status 77") == 1


def test_a_lone_word_is_a_shell_line_unless_it_is_a_file(repository, measure):
    (repository / "sub/my job").write_text("#!/bin/sh\necho from the file")
    (repository / "sub/my job").chmod(0o755)
    assert printed(measure("--", "./my job")) == ["from the file"]
    result = measure("--setup=echo 1 > made", "--", "cat made && echo two")
    assert (result.code, printed(result), result.files) == (0, ["1", "two"], [])
    assert [(row.pack, row.case, row.unit, row.better) for row in result.rows] == [("work", "wall time", "s", "lower")]


def test_what_is_uploaded_is_never_the_home_folder(repository, tmp_path, monkeypatch):
    def root(**keys):
        (pack,) = Request(command=("true",), **keys).plan().packs.values()
        return pack.root

    assert root() == repository
    monkeypatch.setenv("HOME", str(repository))  # dotfiles kept in git
    assert root() == repository / "sub"
    for folder in (repository, tmp_path):
        with pytest.raises(GpubenchError, match="home folder"):
            root(folder=str(folder))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--"], "is empty"),
        (["--", " "], "is empty"),
        (["--pack=stream", "--", "true"], "not both"),
        (["--setup=make"], "--setup is for a command"),
        (["--secret=ABSENT_HERE", "--", "true"], "ABSENT_HERE is not set"),
        ([f"--secret=HF_TOKEN={TOKEN}", "--", "true"], "only a variable's name"),
        (["--env=ABSENT_HERE", "--", "true"], "no such variable"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(repository, measure, capsys, flags, message):
    result = measure(*flags)
    said = capsys.readouterr().err
    assert (result.code, result.run, message in said, TOKEN in said) == (2, None, True, False)


MAKES = """
echo 1 > $GPUBENCH_OUT/same.csv; echo 2 > same.csv; echo more >> edited.txt; echo 3 > ../above
mkdir -p deep/er __pycache__ env target; echo 4 > deep/er/trace.json; ln -s deep/er/trace.json latest
touch __pycache__/x.pyc env/pyvenv.cfg env/x.json target/CACHEDIR.TAG target/report.html
mkfifo pipe; ln -s nowhere dangling
"""


@pytest.mark.parametrize(
    ("globs", "kept"),
    [
        ([], ["_root/above", "deep/er/trace.json", "edited.txt", "latest", "same.csv", "same~.csv"]),
        (["*.json"], ["deep/er/trace.json", "same.csv"]),
        (["./deep/", "../above"], ["_root/above", "deep/er/trace.json", "same.csv"]),
        (["**/edited.*", "target/*.html"], ["edited.txt", "same.csv", "target/report.html"]),
        (["*.jsno"], ["same.csv"]),
    ],
)
def test_what_it_made_or_changed_is_kept(repository, measure, globs, kept):
    result = measure(*(f"--fetch={glob}" for glob in globs), "--", MAKES)
    assert (result.code, result.files) == (0, kept)
    assert (result.out / "files/same.csv").read_text() == "1\n"
    assert ("--fetch matched none" in result.log) == (kept == ["same.csv"])
    assert (repository / "sub/edited.txt").read_text() == "source\n"


def test_files_are_linked_while_it_runs_and_a_later_run_cannot_write_over_them(repository, measure, on_pod):
    waits = "until [ {} -e $GPUBENCH_OUT/early ]; do sleep 0.02; done"
    first = measure("--", f"echo 1 | tee early > model; {waits.format('')}; rm early; {waits.format('!')}")
    assert (first.out / "files/model").samefile(repository / "sub/model")
    second = measure("--", "echo 2 >> model")
    assert [(each.files, (each.out / "files/model").read_text()) for each in (first, second)] == [
        (["model"], "1\n"),
        (["model"], "1\n2\n"),
    ]


def test_json_results_are_found_in_files_and_in_the_output(repository, measure):
    document = json.dumps(
        {"results": [{"command": "sleep", "mean": 2.0, "median": 2.0, "times": [2.0], "exit_codes": [0]}]}
    )
    (repository / "sub/old.json").write_text(document.replace("sleep", "old"))
    for line in (
        f"echo '{document}' > new.json; echo '{{}}' > other.json; echo '{{\"cut' > half.json",
        f"echo '{document}'",
    ):
        assert [row.case for row in measure("--", line).rows] == ["sleep"]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_line_of_a_c_program_is_in_the_log_while_it_still_runs(repository, measure):
    source = """#include <stdio.h>
    #include <stdlib.h>
    int main() { puts("hello");
    return system("until grep -q '^| hello' $GPUBENCH_OUT/../log.txt; do sleep 0.02; done"); }"""
    subprocess.run(["cc", "-xc", "-", "-o", "hello"], input=source.encode(), check=True)
    assert measure("--", "./hello").code == 0


def test_a_secret_reaches_the_command_and_no_file_of_ours(pack, measure, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    other = TOKEN.replace("made", "more")
    split = 'printf "[${HF_TOKEN:0:9}"; sleep 0.1; echo "${HF_TOKEN:9}]"'
    line = f"{split}; echo ${{#HF_TOKEN}} $API_KEY; printf '%190s' .; echo $HF_TOKEN; exit 1"
    result = measure("--pack", pack(line, "secrets = ['HF_TOKEN']", build="echo $HF_TOKEN"), f"--set=API_KEY={other}")
    assert printed(result)[:3] == ["***", "[***]", f"{len(TOKEN)} ***"]
    texts = [capsys.readouterr().out, *(path.read_text() for path in result.out.rglob("*.*"))]
    assert not [text for text in texts if "hf_m" in text]


def test_set_up_off_a_pod_installs_into_an_environment_of_its_own(repository, measure):
    site = 'python -c "import msgspec, site; print(site.getsitepackages()[0])"'
    result = measure(
        f"--setup=echo 'print(5)' > $({site})/installed.py; pip --version", "--", "python", "-m", "installed"
    )
    assert (result.code, printed(result)[-1]) == (0, "5")
    assert not any(os.path.exists(f"{each}/installed.py") for each in sys.path)


@pytest.mark.parametrize("seed", range(20))
def test_the_log_holds_the_same_lines_however_the_output_is_cut_up(seed, capsys):
    draw = random.Random(seed)
    data = b"".join(draw.choices([b"a", b"bc", b"\n", b"\r", b"\r\n", b"| ", "é".encode()], k=200))
    file = io.BytesIO()
    writer = journal.Journal(file, Mask([]), lambda: 0.0)
    cuts = sorted(draw.sample(range(len(data)), 30))
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        writer.output(data[start:end])
    writer.end_line()
    writer.log("a table:\n| ours |")
    wanted = [line.rstrip("\r").rpartition("\r")[2] for line in data.decode().split("\n")]
    lines = map(log.parse, file.getvalue().decode().split("\n"))
    assert [line.text for line in lines if line.kind == "output"] == (wanted if wanted[-1] else wanted[:-1])


def test_a_progress_bar_is_shown_now_and_then_and_endless_output_is_dropped(monkeypatch, capsys):
    monkeypatch.setattr(journal, "REDRAW_S", -1)
    monkeypatch.setattr(journal, "MAX_OUTPUT_BYTES", 100)
    file = io.BytesIO()
    writer = journal.Journal(file, Mask([]), lambda: 0.0)
    for piece in (b"\r1%\r2%", b"", b"\r3%", b"\rdone\n", b"..", b"x" * 100 + b"\n", b"dropped\n"):
        writer.output(piece)
        writer.tick()
    *lines, last = file.getvalue().decode().splitlines()
    assert (lines, "The job goes on" in last) == (["| 2%", "| 3%", "| done", "| ..", "| " + "x" * 100], True)
    assert log.parse(log.stamped(3, log.progress(2, 4, 3, 4, "raw: x"))) == ("progress", "raw: x", 0.375)
