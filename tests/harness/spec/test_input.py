"""Manifests, --set and worker lines, as people type them and as a fuzzer does."""

import io
import random
from contextlib import suppress

import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.faults import Mismatch
from gpubench.harness.mining import worker
from gpubench.harness.record import markdown, schema
from gpubench.harness.spec.manifest import read_manifest
from gpubench.harness.spec.request import Request
from gpubench.harness.spec.settings import Settings

MANIFEST = """name = "mine"
repeat = 3

[command]
run = "./main"

[[metric]]
name = "rate"
pattern = '(\\d+) Mhash/s'
better = "lower"
"""
JOB = f"job 7 0 {'ab' * 32} 4294967295 2 {'FF' * 32}"


def read(tmp_path, text):
    (tmp_path / "pack.toml").write_bytes(text.encode(errors="surrogateescape"))
    return read_manifest(tmp_path / "pack.toml")


def mutated(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text))
        text = (
            text[:at]
            + rng.choice(["", *" \n\"'[]=-.,9x\0\udcff", "[[stage]]", "1e999", "²"])
            + text[at + rng.randrange(4) :]
        )
    return text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace(" = ", "\t=\t").replace("3", '"3"'),
        MANIFEST.replace("[command]\nrun", "[Command]\nRUN").replace("lower", "Lower"),
        MANIFEST.replace("repeat = 3\n", "") + "repeat = 3\n",
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, MANIFEST)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("better", "beter", r"pack.toml in \[metric\]: Unknown key 'beter'. Did you mean 'better'"),
        ("repeat", "repaet", "Did you mean 'repeat'"),
        ("3", "0", "repeat"),
        ("(\\d+)", "(\\d+", "pattern of metric 'rate' is not valid"),
        ("(\\d+)", "\\d+", "parentheses"),
        ("'(\\d+) Mhash/s'", '"(\\d+) Mhash/s"', "line 9.*'single quotes'"),
        ('"lower"', "\u201clower\u201d", "left double quotation mark"),
        ("repeat = 3", "repeat =\u00a03", "line 2.*no-break space"),
        ("[command]", "[[metric]]\nname = 'rate'\npattern = '(1)'\n[command]", "'rate' needs a name of its own"),
        ("[command]", "[[stage]]\nname = 'raw'\nkind = 'serve'\n[command]", "times itself"),
        ("repeat = 3", 'apt = ["--option=x"]', "apt"),
    ],
)
def test_a_bad_manifest_names_the_file_the_key_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "pack.toml").write_text(MANIFEST.replace(old, new), encoding="utf-8")
    with pytest.raises(GpubenchError, match=message):
        Request(pack=str(tmp_path)).plan()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ('name = "check"\nkind = "gate"', "go together"),
        ('name = "gate"', "go together"),
        ('name = "raw"\n[[column]]\ntitle = "rate"\nstage = "rwa"', "Did you mean 'raw'"),
        ('name = "raw"\n[[column]]\ntitle = "rate"\nstage = "raw"\npack = "stream"', "Unknown pack 'stream'"),
        ('name = "raw"\n[[column]]\ntitle = "rate"\nstage = "raw"\nrole = "rival"', r"column\[0\].role"),
    ],
)
def test_a_suite_whose_gate_or_column_would_be_ignored_is_refused(suite, stage, message):
    with pytest.raises(GpubenchError, match=message):
        Request(suite=str(suite(stage))).plan()


def test_work_that_a_back_end_cannot_take_is_refused_unless_some_of_it_runs(tmp_path):
    for work in ({}, {"suite": "classic"}, {"pack": "rng"}):
        with pytest.raises(GpubenchError, match="does not run on vulkan"):
            Request(backend="Vulkan", **work).plan()
    assert "rng" in Request(suite="device", backend="vulkan").plan().packs
    (tmp_path / "pack.py").touch()
    for written, message in (("OpenCL", "does not run on opencl"), ("opncl", "Did you mean 'opencl'")):
        (tmp_path / "pack.toml").write_text(f'name = "mine"\nNot_On = ["hip", "{written}"]')
        with pytest.raises(GpubenchError, match=message):
            Request(pack=str(tmp_path), backend="opencl").plan()


def test_two_packs_of_one_name_are_refused_and_a_command_is_quoted_for_each_stage(tmp_path):
    def plan(second):
        stages = (f"[[stage]]\nname = 's{index}'\npacks = ['{name}']\n" for index, name in enumerate(("a", second)))
        (tmp_path / "both.toml").write_text("name = 'both'\n" + "".join(stages))
        return Request(suite=str(tmp_path / "both.toml")).plan()

    for name in "ab":
        (tmp_path / name).mkdir()
        read(tmp_path / name, MANIFEST)
    assert plan("./a").minutes("standard") == 2 * 3 * 2
    with pytest.raises(GpubenchError, match="both named 'mine'"):
        plan("b")


def test_a_setting_for_one_pack_leaves_the_others_of_its_suite_alone():
    plan = Request(suite="classic", set=("Count=5",)).plan()
    assert {name: pack.settings(plan.settings) for name, pack in plan.packs.items()} == {
        "rc5": {"count": "5"},
        "mersenne": {},
    }


@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_fuzzed_manifests_and_settings_are_read_or_refused_cleanly(tmp_path):
    rng, accepted = random.Random(2), 0
    for _ in range(500):
        with suppress(GpubenchError):
            accepted += bool(read(tmp_path, mutated(MANIFEST, rng)).metrics)
        with suppress(GpubenchError):
            assert 1 <= Settings.parse([mutated("size=2^10", rng)]).integer("size", 1, 1, 4096) <= 4096
    assert 0 < accepted < 500


@pytest.mark.parametrize("text", ["1,024", "1.024", "1e3", "-4", "", "3", "2^40"])
def test_a_size_is_never_guessed(text):
    with pytest.raises(GpubenchError, match="--set size="):
        Settings(size=text).power_of_two("size", 1, 1, 4096)


class Counting:
    def prepare(self, height):
        pass

    def search(self, header, first, count, target):
        return [(nonce, header) for nonce in range(first, first + min(count, 3))]


def talk(text):
    out = io.StringIO()
    worker.serve(Counting(), io.BytesIO(text.encode(errors="surrogateescape")), out)
    return [line.split() for line in out.getvalue().splitlines()]


def test_the_worker_answers_errors_and_carries_on():
    past_the_end = JOB.replace("4294967295", str(2**64 - 1))
    lines = ["\ufeffprepare 5", "", "x" * 100_000, past_the_end, "prepare -1", "job 8", JOB, "quit", "prepare 6"]
    assert [words[:2] for words in talk("\r\n".join(lines))] == [
        ["prepared", "5"],
        *(["error", name] for name in "0708"),
        *[["found", "7"]] * 2,
        ["done", "7"],
    ]


def test_the_worker_reports_a_wrong_hash_and_answers_nothing_more():
    class Wrong(Counting):
        def search(self, *job):
            raise Mismatch("nonce 3")

    out = io.StringIO()
    with pytest.raises(Mismatch):
        worker.serve(Wrong(), io.BytesIO(f"{JOB}\nprepare 5\n".encode()), out)
    assert out.getvalue() == "error 7 wrong answer: nonce 3\n"


def test_every_fuzzed_worker_line_gets_exactly_one_closing_reply():
    rng = random.Random(3)
    for _ in range(2000):
        line = mutated(JOB, rng).replace("\n", " ")
        assert [words[0] for words in talk(line) if words[0] != "found"] in (["done"], ["error"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"suite": "device", "only": "traid"}, "Did you mean 'triad'"),
        ({"only": "1000 MiB"}, "Did you mean '1"),
        ({"only": "64 MiB", "set": ("dataset_mib=2048",)}, "2048 MiB"),
        ({"suite": "classic", "only": "M57885161", "set": ("exponent=9941",)}, "M9941"),
        ({"pack": "rc5", "only": "search"}, "RC5-72"),
    ],
)
def test_a_misspelt_only_is_refused_with_no_device(flags, message):
    with pytest.raises(GpubenchError, match=message):
        Request(**flags).plan().validate()


@pytest.mark.parametrize(
    ("pack", "profile", "minutes"), [("igneum-v1", "standard", 2), ("igneum-v1", "full", 11), ("rng", "full", 4)]
)
def test_a_packs_minutes_follow_the_profile(pack, profile, minutes):
    assert Request(pack=pack).plan().minutes(profile) == minutes


def test_only_takes_every_case_that_a_card_has_given(checkout):
    rows = set()
    for path in [*checkout.glob("tests/records/*/*/run.json"), *checkout.glob("docs/runs/*/*/run.json")]:
        run = schema.load(path)
        if run.suite in ("igneum", "device", "classic", "host"):
            timed = [row for row in run.measurements if row.role == "own" and row.stage not in ("gate", "serve")]
            rows |= {(run.suite, row.pack, row.case.removesuffix(" cold")) for row in timed if row.status == "ok"}
    assert {pack for _, pack, _ in rows} == {path.parent.name for path in checkout.glob("packs/*/pack.toml")}
    for suite, _, case in rows:
        Request(suite=suite, only=case.upper()).plan().validate()


def test_a_command_packs_cases_are_its_metrics_unless_its_output_names_them(tmp_path):
    read(tmp_path, MANIFEST)
    request = Request(pack=str(tmp_path), only="raet")
    with pytest.raises(GpubenchError, match="Did you mean 'rate'"):
        request.plan().validate()
    read(tmp_path, MANIFEST.replace("Mhash/s", "(?P<case>.+)"))
    request.plan().validate()


def test_names_stay_text_in_markdown():
    assert markdown.escape("a|b\n<i>[x](y)*") == r"a\|b &lt;i&gt;\[x\](y)\*"


@pytest.mark.parametrize("flags", [{"only": "copy"}, {"fetch": ("/tmp/trace.json",)}])
def test_a_flag_that_means_nothing_to_a_bare_command_is_refused(flags):
    with pytest.raises(GpubenchError, match=f"--{next(iter(flags))}"):
        Request(command=("true",), **flags)
