import random
import re

import pytest
from msgspec import structs

from gpubench.harness.command import matches, metrics
from gpubench.harness.command.numbers import parse_numbers
from gpubench.harness.command.reader import check_output, read_log
from gpubench.harness.faults import Failure, Mismatch
from gpubench.harness.spec.manifest import Command, read_manifest
from tests.harness.command.reading import rows


@pytest.mark.parametrize(
    ("numbers", "values"),
    [
        (["280.1", ".5", "1e3", "-2.5E-1", "\u22124"], [280.1, 0.5, 1000, -0.25, -4]),
        (["1.234"], [1.234]),
        (["1,367,772,924"], [1367772924]),
        (["1,234.5"], [1234.5]),
        (["1.234,5"], [1234.5]),
        (["1.234.567"], [1234567]),
        (["12,34,567"], [1234567]),
        (["1'234.5", "1_000", "1\u202f234", "1 234"], [1234.5, 1000, 1234, 1234]),
        (["0,123"], [0.123]),
        (["12,5"], [12.5]),
        (["1234,567"], [1234.567]),
        (["1,234", "987.5"], [1234, 987.5]),
        (["1,234", "1,000,000"], [1234, 1e6]),
        (["1,234", "0,98"], [1.234, 0.98]),
        (["1.234", "1.000,5"], [1234, 1000.5]),
    ],
)
def test_numbers(numbers, values):
    assert [each.value for each in parse_numbers(numbers)] == values


@pytest.mark.parametrize("numbers", [["1,234"], ["987", "1,234"], ["1,234", "1.234"]])
def test_an_ambiguous_comma_names_both_meanings_and_the_fix(numbers):
    with pytest.raises(Failure, match=r"'1,234' could be 1234 or 1\.234; add decimal"):
        parse_numbers(numbers)


def test_the_manifest_settles_it():
    assert rows("1,234 Mhash/s", decimal=".")[0].value == 1234
    assert rows("1,234 Mhash/s", decimal=",")[0].value == 1.234
    with pytest.raises(Failure, match="does not fit"):
        rows("12,5 Mhash/s", decimal=".")


@pytest.mark.parametrize(
    "numbers", [[""], ["."], ["1.2.3"], ["1,23,4"], ["nan"], ["1e999"], ["9" * 400], ["1.5", "1,5"]]
)
def test_what_is_no_number_is_refused(numbers):
    with pytest.raises(Failure):
        parse_numbers(numbers)


@pytest.mark.parametrize(
    ("pattern", "output"),
    [
        (r"([\d.]+) GB/s", "1,234.5 GB/s"),
        (r"([\d.]+) GB/s, done", "1,234.5 GB/s, done"),
        (r"rate.*?([\d.]+) GB/s, done", "rate 1,234.5 GB/s, done"),
        (r"rate.*(\d+) GB/s", "rate 280 GB/s"),
        (r"(\d+) ms", "2.93 ms"),
        (r"([\d,.]+) GB/s", "1.5e+03 GB/s"),
        (r"rate ([\d,.]+)", "rate 1.5e+03"),
        (r"rate ([\d.]+)", "rate 1,234,567"),
        (r"([\d,.]+) GB/s", "rate -5 GB/s"),
        (r"([\d.]+)$", "gain,-5.2"),
        (r"([\d.]+)$", "gain|-5.2"),
        (r"([\d.]+)$", "elapsed 1:03.20"),
        (r"([\d,.]+) GB/s", "1\u202f234 GB/s"),
        (r"([\d,.]+) GB/s", "rate: 1 234.5 GB/s"),
        (r"([\d,.]+) GB/s", "rate 987.5 GB/s\nrate 1 234.5 GB/s"),
        (r"([\d,.]+) GB/s", "12 345 678 GB/s"),
        (r"rate ([\d,.]+)", "rate 1 234.5"),
        (r"rate ([\d,.]+)\s", "rate 1 234.5"),
        (r"\s([\d,.]+) GB/s", "rate 1 234.5 GB/s"),
        (r"rate.* ([\d,.]+) GB/s", "rate 1 234.5 GB/s"),
    ],
)
def test_part_of_a_number_is_never_taken_for_the_whole(pattern, output):
    with pytest.raises(Failure, match="out of"):
        rows(output, pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "output"),
    [
        (r"^\d+,([\d.]+),", "5,123.5,678"),
        (r"^[^,]*,([^,]*),", "5,123.5,678"),
        (r"\d+ ([\d.]+) GB/s", "64 123.5 GB/s"),
        (r"^copy \S+ ([\d.]+)$", "copy 64 123.5"),
        (r"(?P<case>\d+) (?P<value>[\d.]+)", "64 123.5"),
        (r"([\d.]+) GB/s", "64  123.5 GB/s"),
        (r"([\d.]+) GB/s", "H100 123.5 GB/s"),
        (r"([\d.]+) GB/s", "12:00:59 123.5 GB/s"),
        (r"([\d.]+) GB/s", "64 123.5 GB/s\n1024 123.5 GB/s"),
        (r"([\d.]+) GB/s", "1 99.5 GB/s\n2 123.5 GB/s\n3 200.5 GB/s"),
        (r"([\d.]+) GB/s", "1 100.5 GB/s\n2 123.5 GB/s\n3 2000.5 GB/s"),
        (r"rate ([\d.]+)", "rate 123.5 678"),
        (r"([\d.]+) GB/s", "core-123.5 GB/s"),
        (r"rate ([\d,.]+)", "rate 123.5, next"),
        (r"(copy|add) (\d+(\.\d+)?)", "add 123.5"),
        (r"a=([\d.]+)|b=([\d.]+)", "b=123.5"),
        (r"(?P<value>[\d.]+)$", "is 123.5\r\nend\r\n"),
    ],
)
def test_fields_and_punctuation_are_not_part_of_the_number(pattern, output):
    assert rows(output, pattern=pattern)[0].value == 123.5


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("nope (1)", "matches nothing"), (r"(\d+) (\d+)", "several numbers"), (r"(?P<case>\d+) ", "no group holds")],
)
def test_a_pattern_that_gives_no_clear_number(pattern, cause):
    with pytest.raises(Failure, match=cause):
        rows("10 20", pattern=pattern)


def test_both_ways_out_of_a_spaced_number_work():
    assert rows("rate 1 234.5 GB/s", pattern=r"(\d[\d ,.]*) GB/s")[0].value == 1234.5
    assert rows("rate 1 234.5 GB/s", pattern=r"\d+ ([\d,.]+) GB/s")[0].value == 234.5


def test_a_long_row_of_progress_dots_is_read():
    assert rows("." * 2_000_000 + "\n280.5 Mhash/s")[0].value == 280.5


def test_leaving_out_starts_loses_no_match():
    rng = random.Random(3)
    openings = [r"([\d,.]+)", r"(?P<value>\d+)", r"(\w+)", r"(\S+)", r"([^x\]]+)", r"(\d+)?", r"(\d+)+", r"(\d+x)*"]
    endings = ["", " x", "x,", r"x\1", r"\.(\d)", "x|,", "$", r"(?<!1)x", r"\b,", "x?,", " x*", r"\s*x"]
    for _ in range(3000):
        pattern = re.compile(rng.choice(openings) + rng.choice(endings), re.MULTILINE)
        text = "".join(rng.choices("112,. x]\n", k=rng.randint(0, 16)))
        assert [each.regs for each in matches._finditer(pattern, text)] == [
            each.regs for each in pattern.finditer(text)
        ]


def test_matches_are_samples_and_the_figure_is_their_median():
    (row,) = rows("1 Mhash/s\n100 Mhash/s\n", "3 Mhash/s\n")
    assert (row.case, row.value, row.samples) == ("rate", 3, [1, 100, 3])


def test_zero_is_no_figure():
    (row,) = rows("0.00 Mhash/s")
    assert (row.status, row.value) == ("failed", None)


def test_repeats_must_agree_on_cases_and_answers():
    pattern = r"(?P<case>\w) (?P<value>\d) (?P<answer>\w+)"
    found = rows("a 1 early\na 1 x\nb 1 x\nc 1 x", "a 3 x\nb 1 y", pattern=pattern)
    assert [(row.case, row.value, row.answer) for row in found] == [("a", 1, "x"), ("b", None, None), ("c", None, None)]
    assert found[1].detail["mismatch"]
    assert "some repeats" in found[2].reason


def test_limits():
    with pytest.raises(Failure, match="limit"):
        rows("1 Mhash/s\n" * (matches.MAX_MATCHES + 1))
    with pytest.raises(Failure, match="limit"):
        rows("\n".join(f"c{index} 1" for index in range(metrics.MAX_CASES + 1)), pattern=r"(?P<case>c\d+) (1)")


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("PASS", "PASSED: 0 FAILED: 9"),
        ("5 ok", "0.5 ok"),
        ("0 errors", "10 errors"),
        ("errors: 0", "errors: 0.5"),
        ("valid", "invalid"),
        (" ", "a b"),
    ],
)
def test_a_pass_line_is_not_found_inside_its_opposite(line, output):
    with pytest.raises(Mismatch):
        check_output(Command(run="true", passes=line), output)


def test_a_dressed_up_output_reads_like_the_clean_one():
    rng = random.Random(1)
    for _ in range(300):
        values = [round(10 ** rng.uniform(-1, 10), 2) for _ in range(rng.randint(1, 5))]
        marks = str.maketrans(rng.choice([{}, {",": ""}, {",": ".", ".": ","}, {",": "", ".": ","}]))
        output = rng.choice(["", "\ufeff"])
        for value in values:
            number = f"{value:,.2f}".translate(marks)
            output += rng.choice(["", " 10% 7 Mhash/s\r 90% 8 Mhash/s\r\x1b[2K", "\x1b]0;title 9 Mhash/s\x07"])
            output += rng.choice([f"rate {number} Mhash/s", f"\x1b[1;32m{number}\x1b(B\x1b[m Mhash/s"])
            output += rng.choice(["\n", "\r\n", "\r\r\n"])
        assert rows(output, pool=True)[0].samples == values, output


def test_any_text_gives_the_whole_number_or_a_failure():
    rng = random.Random(2)
    read = 0
    for _ in range(2000):
        token = "".join(rng.choices("0123456789,.e+-'", [3] * 10 + [4, 4, 1, 1, 1, 1], k=rng.randint(1, 9)))
        try:
            (row,) = rows(f"x {token} u", pattern=rng.choice([r"(\d+) u", r"([\d.]+) u", r"x ([\d,.]+)", r"(\S+) u"]))
        except Failure:
            continue
        if row.value and re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d{1,2})?", token):
            read += 1
            assert row.value == float(token), token
    assert read > 250


@pytest.mark.parametrize(
    ("example", "log", "count", "case", "value", "answer"),
    [
        ("dnetc", "dnetc-k20", 12, "core #10 (CUDA 1-pipe 64-thd sleep 100us)", 1324972176, None),
        ("gpuowl", "gpuowl-rtx2070", 1, "M57885161", 2.975, "f1cbf8d474fd3237"),
        ("babelstream", "babelstream-h100", 5, "Triad", 2928834.106, None),
        ("mixbench", "mixbench-h100", 70, "f64 1024", 30984.13, None),
    ],
)
def test_real_programs_logs(checkout, shared_data, tmp_path, example, log, count, case, value, answer):
    manifest = read_manifest(checkout / "examples" / example / "pack.toml")
    source = shared_data / "logs" / f"{log}.txt"
    found = read_log(manifest, source)
    assert [row.status for row in found] == ["ok"] * count
    (row,) = (row for row in found if row.case == case)
    assert (row.value, row.answer) == (pytest.approx(value), answer)

    for ending in (b"\r\n", b"\r"):
        (tmp_path / "saved.txt").write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", ending))
        assert read_log(manifest, tmp_path / "saved.txt") == found
    strict = structs.replace(manifest, command=Command(run="true", passes="never printed"))
    assert {row.status for row in read_log(strict, source)} == {"failed"}
