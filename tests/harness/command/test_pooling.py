import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.faults import Failure
from gpubench.harness.spec.metric import Metric, check_metrics
from tests.harness.command.reading import rows

MS = r"([\d.]+) ms"


def log(*times, line="iter {index}: {time} ms"):
    return "\n".join(line.format(index=index, time=time) for index, time in enumerate(times))


@pytest.mark.parametrize(
    ("output", "median"),
    [
        ("copy 10 ms\nadd 11 ms", 10.5),
        ("a + b 10 ms\na / b 11 ms", 10.5),
        (log(500, 10, 10, 45, 10), 10),
        ("Loading\nwarm cache\n" + log(500, 10, 10), 10),
        ("Loading\niter 0: 500 ms\ncompiled\niter 1: 10 ms\nsaving\niter 2: 10 ms", 10),
        ("compiling\ntook 500 ms\nready\n" + log(*[10] * 6, line="took {time} ms"), 10),
        ("banner\n" + log(50, 10, 10, line="Run {index}\ntook {time} ms"), 10),
        (log(50, 10, 10, line="step{index} {time} ms a{index}f00e{time}c"), 10),
        ("iter 0 OK 10 ms (check 3 s)\n" + log(10, 90, 10), 10),
        (log(50, 10, 10, line="iter {index} sent {time}B in {time} ms"), 10),
        ("[>   ] 50 ms\n[=>  ] 10 ms\n[====] 10 ms", 10),
        ("run #  50 ms\nrun ##  10 ms\nrun ###  10 ms", 10),
        ("0%|    | [00:00<?, ?it/s] 50 ms\n50%|#5  | [00:01<00:01, 2.0s/it] 10 ms", 30),
        (
            "|\u258c   | 50 ms\n|\u2588\u2588  | 10 ms\n|\u2588\u2588\u2588\u258c| 10 ms",
            10,
        ),
        ("run | 50 ms\nrun / 10 ms\nrun - 10 ms\nrun \\ 10 ms", 10),
        ("\u280b 50 ms\n\u2819 10 ms\n\u2839 10 ms", 10),
        ("loss -1e-05 (+2%) 50 ms\nloss 0.5 (-3%) 10 ms\nloss 1,200 (0%) 10 ms", 10),
        ("times: 10 ms, 50 ms, 10 ms", 10),
        ("Mon Jan 4 took 50 ms\nTue Jan 5 took 10 ms\nTue Jan 5 took 10 ms", 10),
    ],
)
def test_repeats_pool(output, median):
    (row,) = rows(output, pattern=MS, unit="ms")
    assert row.value == median
    assert "mixed" not in [finding.kind for finding in row.findings]


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("copy 10 ms\nadd 12 ms", ["copy 10 ms", "add 12 ms", "(?P<case>copy|add)"]),
        ("fp16 10 ms\nfp32 20 ms", ["(?P<case>fp16|fp32)"]),
        ("host to device 10 ms\ndevice to host 20 ms", ["host to device 10", "device to host 20"]),
        ("Host to Device\n32 10 ms\nDevice to Host\n32 20 ms", ["Device to Host ... 32 20 ms"]),
        ("llama 8B 10 ms\nllama 70B 90 ms", ["(?P<case>8B|70B)"]),
        ("qwen 0.5B 10 ms\nqwen 1.5B 20 ms", ["0.5B|1.5B"]),
        ("fft 1D 10 ms\nfft 2D 12 ms\nfft 3D 20 ms", ["(?P<case>1D|3D)"]),
        ("4bit 10 ms\n8bit 20 ms", ["(?P<case>4bit|8bit)"]),
        ("Speed.#1...: 10 ms\nSpeed.#2...: 10 ms\nSpeed.#*...: 20 ms", ["#1...: 10 ms", "#*...: 20 ms"]),
        ("a + b 10 ms\na / b 15 ms", ["a + b 10 ms", "a / b 15 ms"]),
        ("a + b 10 ms, a / b 15 ms", ["10 ms in", "15 ms in"]),
        ("| + | 10 ms |\n| * | 15 ms |", ["| * | 15 ms"]),
        ("host \u2192 card 10 ms\nhost \u2190 card 15 ms", ["card 15 ms"]),
        ("a << b\n10 ms\na >> b\n15 ms", ["a >> b ... 15 ms"]),
        ("min 10 ms avg 20 ms max 50 ms", ["10 ms in", "50 ms in"]),
        ("10 ms forward\n20 ms backward", ["(?P<case>forward|backward)"]),
        (log(10, 10, 10) + "\ntotal 30 ms", ["total 30 ms"]),
        (f"eager\n{log(30, 30, 30)}\nfused\n{log(10, 10, 10)}", ["eager ... iter 0: 30 ms", "(?P<case>eager|fused)"]),
        ("f32\nsize time\n1 20 ms\nf64\nsize time\n1 40 ms", ["(?P<case>f32|f64)"]),
    ],
)
def test_different_things_are_refused_unless_the_metric_pools_them(output, shown):
    with pytest.raises(Failure, match="different things") as refusal:
        rows(output, pattern=MS, unit="ms")
    assert [text for text in shown if text not in str(refusal.value)] == []
    assert rows(output, pattern=MS, unit="ms", pool=True)[0].status == "ok"


def test_a_table_read_without_a_case_group_says_so():
    table = log(100, 300, 900, line="size {index}: {time} ms")
    (finding,) = rows(table, pattern=MS, unit="ms")[0].findings
    assert (finding.kind, finding.value) == ("mixed", 9)
    assert rows("size 9: 0.00 ms\n" + table, pattern=MS, unit="ms")[0].findings[0].kind == "mixed"
    assert "9-fold" in rows(table, pattern=MS, unit="ms", pool=True)[0].findings[0].text


def test_variants_get_speed_ups_over_their_cases_baseline():
    output = "a fused 10 ms\na Eager 30 ms\nb fused 2 s\nb Eager 500 ms\nc fused 1 ms"
    found = rows(output, pattern=r"(?P<case>\w) (?P<variant>\w+) (\d+) ms", unit="ms", baseline="eager")
    assert [(row.case, row.variant, row.role, row.detail.get("speedup")) for row in found] == [
        ("a", "fused", "own", 3),
        ("a", "Eager", "competitor", None),
        ("b", "fused", "own", 0.25),
        ("b", "Eager", "competitor", None),
        ("c", "fused", "own", None),
    ]
    assert "no speed-up" in found[-1].findings[0].text


def test_a_speed_up_needs_a_direction():
    keys = {"pattern": r"(?P<variant>\w+) (?P<value>\d+)", "baseline": "eager"}
    fused, eager = rows("fused 10\neager 30", **keys)
    assert (fused.value, eager.value, fused.detail.get("speedup")) == (10, 30, None)
    assert "better" in fused.findings[0].text
    assert rows("fused 10\neager 30", better="lower", **keys)[0].detail["speedup"] == 3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pattern": r"(?P<varient>\w+) (\d+)"}, "Did you mean 'variant'"),
        ({"pattern": r"(?P<case>\d+)"}, "round the number"),
        ({"pattern": r"(\d+)", "baseline": "eager"}, "needs .*variant"),
    ],
)
def test_groups_are_checked_with_the_manifest(tmp_path, keys, cause):
    with pytest.raises(GpubenchError, match=cause):
        check_metrics(tmp_path, [Metric(name="m", **keys)])
