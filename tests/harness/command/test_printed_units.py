import random

import pytest

from gpubench.harness.faults import Failure
from gpubench.harness.record import units
from tests.harness.command.reading import rows


@pytest.mark.parametrize(
    ("printed", "wanted", "factor"),
    [
        ("\u00b5s", "ms", 1e-3),
        ("seconds", "ms (p99)", 1e3),
        ("us", "latency ms", 1e-3),
        ("MiB/s", "GB/s", 2**20 / 1e9),
        ("Gbps", "GB/s", 1 / 8),
        ("Gb/s", "gb/s", 1 / 8),
        ("GBPS", "MB/sec", 1e3),
        ("kH/s", "Mhash/s", 1e-3),
        ("TFLOPS", "Gflop/s", 1e3),
        ("Keys/s", "Gkeys/s", 1e-9),
        ("Mfoo/s", "kfoo/s", 1e3),
        ("million keys per second", "keys/s", 1e6),
        ("GS/s", "MS/s", 1e3),
        ("tok/min", "tokens/s", 1 / 60),
        ("ms/iter", "us/iteration", 1e3),
        ("mJ", "J", 1e-3),
        ("GB/s", "GFLOP/s", None),
        ("Trees/s", "Mkeys/s", None),
        ("ms", "MS/s", None),
        ("GB", "GB/s", None),
    ],
)
def test_factors(printed, wanted, factor):
    assert units.factor(printed, wanted) == (factor and pytest.approx(factor))


def test_a_direction_is_known_only_for_a_rate_or_a_time():
    assert {units.direction(each) for each in ("MS/s", "GB/s (read)", "TOPS", "fps", "input tokens/s")} == {"higher"}
    assert {units.direction(each) for each in ("ms (p99)", "h", "us/step", "cycles", "s per epoch")} == {"lower"}
    assert {units.direction(each) for each in ("", "J", "MB", "ms saved", "loops", "%", "hash/J")} == {None}


@pytest.mark.parametrize(
    ("output", "pattern", "unit", "samples"),
    [
        ("990 ms\n1.4 s\n1.5 s\n1.6 s", r"([\d.]+) ms", "ms", [990, 1400, 1500, 1600]),
        ("980 us\n1.02 ms\n990 us", r"([\d.]+) [um]s", "ms", [0.98, 1.02, 0.99]),
        ("980 us\n1.02 ms", r"([\d.]+) (?P<unit>\w+)", "ms", [0.98, 1.02]),
        ("980 us\n1.02 ms", r"([\d.]+ \w+)", "ms", [0.98, 1.02]),
        ("time 900 us\ntime 1.80 ms", r"time ([\d.]+)", "", [900, 1800]),
        ("time (us): 900\ntime (ms): 1.8", r"time \(us\): ([\d.]+)", "us", [900, 1800]),
        ("us time 900\nms time 0.95", r"(?P<unit>\w+) time (?P<value>[\d.]+)", "us", [900, 950]),
        ("real 1m3.200s", r"([\d.]+)s$", "s", [63.2]),
        ("real 1m3.200s", r"real (\S+)", "ms", [63200]),
        ("real 1h1m3s", r"real (\d+)", "s", [3663]),
        ("real 59.5s\nreal 1m3.2s", r"real ([\d.]+)s", "s", [59.5, 63.2]),
        ("wall 1:03.20", r"wall ([\d:.]+)", "s", [63.2]),
        ("rate 950\nrate 1.2k\nrate 1.3k", r"rate ([\d.]+)", "", [950, 1200, 1300]),
        ("950 items/s\n1.2k items/s\n1.3 M items/s", r"([\d.]+) items/s", "items/s", [950, 1200, 1.3e6]),
        ("rate 987.5 GB/s\nrate 1,234.5 GB/s", r"rate ([\d.]+) GB/s", "GB/s", [987.5, 1234.5]),
        ("loss 0.5\nloss 1e-05", r"loss ([\d.]+)$", "", [0.5, 1e-5]),
        ("2.00it/s\n2.50s/it", r"([\d.]+)it/s", "it/s", [2, 0.4]),
        ("bytes_per_second=2Gi/s", r"second=([\d.]+)", "GB/s", [2.147483648]),
        ("rate 1.2 Ghash/s", r"([\d,.]+) Mhash/s", "Mhash/s", [1200]),
        ("fused 1.8 ms", r"(?P<variant>\w+) ([\d.]+) us", "us", [1800]),
        ("time 1.8 s", r"time ([\d.]+) ms", "ms", [1800]),
        ("a 900 ns 800 ns\na 1.2 us 1.1 us", r"a ([\d.]+) ns [\d.]+ ns", "ns", [900, 1200]),
        ("900 us 5 GB/s\n1.2 ms 6 GB/s", r"[\d.]+ us ([\d.]+) GB/s", "GB/s", [5, 6]),
        ("GPU 1: 2 s\nGPU 0: 990 ms\nGPU 0: 1 s", r"GPU 0: ([\d.]+) ms", "ms", [990, 1000]),
        ("64 MiB: 5 GB/s\n64 GiB: 9 GB/s", r"64 MiB: ([\d.]+) GB/s", "GB/s", [5]),
        ("iter 1: 990 ms\nDone in 12 s", r"([\d.]+) ms", "ms", [990]),
        ("avg 12.5 min 10.1 max 14\nmax 14 avg 12.5 min 10.1", r"avg ([\d.]+)", "ms", [12.5] * 2),
        ("time 12.5 M 1024 N 1024", r"time ([\d.]+)", "ms", [12.5]),
        ("time 12.3 ± 0.1 ms\ntime 1.5 ± 0.1 s", r"time ([\d.]+)", "ms", [12.3, 1500]),
        ("time 12.3 +/- 0.1 ms\ntime 1.5 +/- 0.1 s", r"time ([\d.]+) \+/- [\d.]+ ms", "ms", [12.3, 1500]),
        ("time 12.3 (ms)\ntime 1.5 (s)", r"time ([\d.]+) \(ms\)", "ms", [12.3, 1500]),
        ("| a | 12.3 | ms |\n| a | 1.5 | s |", r"a \| ([\d.]+)", "ms", [12.3, 1500]),
        ("a,12.3,ms\na,1.5,s", r"a,([\d.]+),ms", "ms", [12.3, 1500]),
        ("perf 5 GTEPS\nperf 900 MTEPS", r"perf ([\d.]+) GTEPS", "GTEPS", [5, 0.9]),
        ("did 5 Gkeys\ndid 900 Mkeys", r"did ([\d.]+) Gkeys", "Gkeys", [5, 0.9]),
        ("perf 5 M/s\nperf 900 k/s", r"perf ([\d.]+)", "Mkeys/s", [5, 0.9]),
        ("mem 512M\nmem 1.5G", r"mem ([\d.]+)", "MiB", [512, 1536]),
        ("12s 120ms/step\n120s 1s/step", r"(\d+)ms/step", "ms/step", [120, 1000]),
        ("iter 3 min 12 s", r"min ([\d.]+)", "s", [12]),
        ("time 12 S 2048\ntime 12 B 32\ntime 12 w/o cache", r"time ([\d.]+)", "ms", [12] * 3),
        ("time_us=980\ntime_ms=1.02\ntime_s=0.001", r"time_\w+=([\d.]+)", "ms", [0.98, 1.02, 1]),
        ("MB/s: 950\nGB/s: 1.01", r"B/s: ([\d.]+)", "GB/s", [0.95, 1.01]),
        ("n=8 GFLOPS=950", r"GFLOPS=([\d.]+)", "TFLOP/s", [0.95]),
        ("tokens_per_sec=1500", r"=([\d.]+)", "ktok/s", [1.5]),
        ("Time in seconds = 1.25", r"= ([\d.]+)", "ms", [1250]),
        ("latency (us) of fp16 add: 980", r"add: ([\d.]+)", "ms", [0.98]),
        ("total (s) 12 step 5\ntotal 12 s, step 5\ntotal 12 (s) step 5", r"step ([\d.]+)", "ms", [5] * 3),
        ("second: 5\ngives us 5\ntime (min) is 5\nt_min=5\ns=5\nitems_per_s=5", r"(5)", "ms", [5] * 6),
        ("ns::gemm is 5\nms-marco is 5\nkernel(s) took 5\nx[h] is 5\nsec filings 5", r"(5)", "ms", [5] * 5),
        ("test_flops perf 5\nPeak FLOPS: 5", r"(5)", "TFLOP/s", [5] * 2),
        ("time (s) of add: 5\ntime_us 5000000", r"(\d+)", "ms", [5000] * 2),
        ("took 2 min, 3.2 sec\ntook 1 minute 3.2 seconds", r"([\d.]+) sec", "s", [123.2, 63.2]),
        ("took 1 hour and 2 minutes", r"took (\d+)", "s", [3720]),
        ("elapsed 1 day, 0:01:03.2", r"([\d:.]+)$", "s", [86463.2]),
        ("Bandwidth (GBPS)\n  float : 500", r": (\d+)", "MB/s", [5e5]),
        ("took 1s 200ms\ntook 1s200ms\ntook 1 second 200 milliseconds", r"took (\d+)", "ms", [1200] * 3),
        ("took 990ms\ntook 1s 200ms\ntook 1m 1s 5ms\ntook 2m 5ms", r"(\d+)ms", "ms", [990, 1200, 61005, 120005]),
        ("took 990ms\ntook 1s 200ms\ntook 3ms 20us", r"took (\d+)ms$", "ms", [990, 1200, 3.02]),
        ("took 1 s 200 ms", r"took (.+)", "s", [1.2]),
        ("a 2 ms 900 us", r"a (\d+) ms \d+ us", "ms", [2]),
        ("a 2 ms 900 us", r"a \d+ ms (\d+) us", "ms", [0.9]),
        ("took 5 ms\ntook\u00a06\u202fms\ntook 1\u00a0234\u00a0ms", r"took (\S+(?:\s\d+)?) ms", "ms", [5, 6, 1234]),
        ("took\u00a06 ms", r"took\xa0(\d+) ms", "ms", [6]),
        ("took 1.2 s, copy 900 ms", r"took.*?copy ([\d.]+) ms", "ms", [900]),
        ("250 samples/s", r"([\d.]+)", "images/s", [250]),
    ],
)
def test_a_figure_is_read_in_the_metrics_unit(output, pattern, unit, samples):
    (row,) = rows(output, pattern=pattern, unit=unit)
    assert row.samples == pytest.approx(samples)
    assert "left-out" not in [finding.kind for finding in row.findings]


@pytest.mark.parametrize(
    ("output", "pattern", "unit", "cause"),
    [
        ("rate 5 ms", r"rate ([\d.]+)", "GB/s", "cannot be converted"),
        ("rate 5 ksol/s", r"rate ([\d.]+)", "Mhash/s", "cannot be converted"),
        ("t 5 ms\nt 5 us", r"t ([\d.]+)", "score", "cannot be converted"),
        ("rate 950\nrate 1.2k", r"rate ([\d.]+)", "Mhash/s", "could multiply"),
        ("1.2 s ± 3.4 ms per loop", r"([\d.]+) ms", "ms", "after a ±"),
        ("rate 1.2 x 10^9 H/s", r"rate ([\d.]+)", "H/s", "out of"),
        ("time 1.25D-03", r"time ([\d.]+)", "s", "out of"),
        ("took 1 s 200 ms", r"(\d+) ms", "ms", "one time or two"),
        ("took 1.2 s, copy 900 ms", r"took.*?([\d.]+) ms", "ms", "passes over"),
        ("a took 990 ms\nb took 1.2 s, copy 900 ms", r"(?P<case>\w) took.*?([\d.]+) ms", "ms", "passes over"),
        ("[b]\ntook 2 s\ncopy 5 ms", r"(?s)\[(?P<case>\w)\].*?(\d+) ms", "ms", "passes over"),
        ("train 2.5s/it, load 90it/s", r"train.*?([\d.]+)it/s", "it/s", "passes over"),
        ("Done in 12 s", r"([\d.]+) ms", "ms", "matches nothing"),
        ("fetched at 12 MB/s", r"([\d.]+) GB/s", "GB/s", "matches nothing"),
        ("a 900 ms 800 ms\nb 1.2 s 900 ms", r"^(?P<case>\w) .*?([\d.]+) ms", "ms", "passes over"),
        ("[a]\nis 5 MH/s\n[b]\nis 2 GH/s\n[c]\nis 7 MH/s", r"(?s)\[(?P<case>\w)\].*?(\d+) MH/s", "MH/s", "passes over"),
    ],
)
def test_an_unclear_unit_is_refused(output, pattern, unit, cause):
    with pytest.raises(Failure, match=cause):
        rows(output, pattern=pattern, unit=unit)


@pytest.mark.parametrize(
    ("table", "samples"),
    [
        ("#  size   time   busbw\n#   (B)   (us)  (GB/s)\n   1024   21.4    0.05", [0.0214]),
        ("# size   type   time   bw\n#  (B)          (us)  (GB/s)\n  1024   f32    21.4   0.05", [0.0214]),
        ("# Size     Avg Latency(us)\n1024                 21.4", [0.0214]),
        ("| n | mean (us) | total (ms) |\n|---|---|---|\n| 1024 | 21.4 | 9 |", [0.0214]),
        ("| n | mean (ms) | total (s) |\n| 1024 | 21.4 | 9 |", [21.4]),
        ("n,time_us,total_s\n1024,21.4,9", [0.0214]),
        ("n\tTime(s)\n1024\t21.4", [21400]),
        ("size   usec   MB/s\n1024   21.4   9", [0.0214]),
        ("size   50% (us)   99% (us)\n1024   21.4   30", [0.0214]),
        ("size  time (us)\n" + "1  5\n" * 300 + "1024  21.4", [0.0214]),
        ("n  time (us)\n1024  990.0\n\nn  time (s)\n1024  0.001", [0.99, 1]),
        ("size  time (us)\n1024  21.4 ms", [21.4]),
        ("Please contact us\nwait a few seconds\nkernel(s) loaded\ninit (us): 5\n1024 21.4", [21.4]),
        ("size  time/us\n8  N/A\n1024  21.4", [0.0214]),
        ("size  (us/iter)\n1024  21.4", [0.0214]),
        ("size  1 thread us  8 threads us\n1024  21.4  3", [0.0214]),
        ("size time us bw\n1024 21.4 9", None),
        ("N=4096 results, time in us\n1024 21.4", None),
        ("Name (time in us)   Min   Max\n1024   21.4   30", None),
        ("size  mean  total (s)\n1024  21.4  9", None),
        ("Times are in microseconds\n1024 21.4", None),
        ("size  time (us)\n8  1\n\nSummary\n1024  21.4", None),
    ],
)
def test_a_headings_unit_is_converted_or_fails_the_row(table, samples):
    (row,) = rows(table, pattern=r"1024\D+(?:f32 +)?(\d+\.\d+)", unit="ms")
    assert row.samples == pytest.approx(samples or [])
    assert samples or " ".join(table.split("\n")[0].split()) in row.reason


def test_only_the_value_is_converted():
    found = rows("wait 5 ms: 990 ms\nwait 2 s: 2.5 s", pattern=r"(?P<case>wait \d+ \w+): ([\d.]+) ms", unit="ms")
    assert [(row.case, row.value) for row in found] == [("wait 5 ms", 990), ("wait 2 s", 2500)]


def test_an_unlike_line_in_another_unit_is_named_and_not_counted():
    (row,) = rows("kernel time 990 ms\ntotal time 12 s", pattern=r"time ([\d.]+) ms", unit="ms")
    assert row.samples == [990]
    assert "'total time 12 s'" in row.findings[0].text


def test_a_repeat_may_be_all_in_another_unit():
    assert rows("took 990 ms", "took 1.01 s", pattern=r"([\d.]+) ms", unit="ms")[0].samples == [990, 1010]


@pytest.mark.parametrize(
    ("output", "pattern", "unit", "cause"),
    [
        ("loss 2.5\nloss nan\nloss inf", r"loss ([\d.]+)", "", "printed nan"),
        ("loss 2.5\nloss -NaN (diverged)", r"loss ([\d.]+)", "", "printed -NaN"),
        ("loss 2.5 acc 1\nloss nan acc nan", r"loss ([\d.]+) acc [\d.]+", "", "printed nan"),
        ("t 5ms\nt infms", r"t ([\d.]+)ms", "ms", "printed inf"),
        ("loss nan", r"loss (\S+)", "", "printed nan"),
        ("5 GB/s\ninf GB/s", r"([\d.]+) GB/s", "GB/s", "printed inf"),
        ("-512.3 GB/s", r"(-?[\d.]+) GB/s", "GB/s", "no rate is negative"),
    ],
)
def test_what_is_no_measurement_fails_its_row(output, pattern, unit, cause):
    (row,) = rows(output, pattern=pattern, unit=unit)
    assert (row.status, row.value) == ("failed", None)
    assert cause in row.reason


def test_a_nan_elsewhere_fails_nothing_else():
    assert rows("norm inf\n5 ms", pattern=r"([\d.]+) ms", unit="ms")[0].value == 5
    found = rows("a: 5 ms\nb: nan ms", pattern=r"(?P<case>\w): ([\d.]+) ms", unit="ms")
    assert [row.value for row in found] == [5, None]


def test_the_last_digit_is_recorded():
    assert rows("0.05 ms", pattern=r"([\d.]+) ms", unit="us")[0].detail["resolution"] == 10
    assert rows("rate 1.2k", pattern=r"rate ([\d.]+)")[0].detail["resolution"] == 100


FAMILIES = [
    {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "usec": 1e-6, "ms": 1e-3, "msec": 1e-3, "s": 1, "seconds": 1, "min": 60},
    {"B/s": 1, "kB/s": 1e3, "MB/s": 1e6, "GB/sec": 1e9, "GB/s": 1e9, "MiB/s": 2**20, "GiB/s": 2**30, "Gbit/s": 1.25e8},
    {"H/s": 1, "kH/s": 1e3, "MH/s": 1e6, "Mhash/s": 1e6, "GH/s": 1e9, "Thash/s": 1e12, "hashes/sec": 1},
    {"MFLOPS": 1e6, "GFLOP/s": 1e9, "GFlops": 1e9, "TFLOPS": 1e12, "Tflop/s": 1e12},
    {"keys/s": 1, "kkeys/s": 1e3, "Mkeys/sec": 1e6, "Gkeys/s": 1e9, "M keys/s": 1e6},
    {"bytes": 1, "KiB": 1024, "MB": 1e6, "MiB": 2**20, "GB": 1e9},
]
LAYOUTS = [
    ("{case}: {figure}", r"^(?P<case>\w+): "),
    ("| {case} | {index} | {figure} | ok |", r"^\| (?P<case>\w+) \| \d+ \| "),
    ("[12:00:0{index}] {case} result={figure}, 70 C", r"(?P<case>\w+) result="),
    ("Test {case}\n  got ({figure})", r"Test (?P<case>\w+)\n +got \("),
    ("{case} min=3 max=9 avg {figure} (20 runs)", r"^(?P<case>\w+) .*avg "),
    ("{case},{index};{figure}", r"^(?P<case>\w+),.*;"),
]
NOISE = ["", "", "starting\n", "Done in 12 s\n", "fetched 3 MB at 1.5 MB/s\n", "\x1b[32m 50%\x1b[0m\r"]


def test_figures_in_random_units_and_layouts_are_read_right_or_refused():
    rng, read = random.Random(14), 0
    for _ in range(1500):
        family, (layout, opening), space = rng.choice(FAMILIES), rng.choice(LAYOUTS), rng.choice(["", " ", " ", "  "])
        unit, spelt = rng.choices(list(family), k=2)
        truth, output = {}, ""
        for index, case in enumerate(rng.sample(["copy", "scale", "add", "triad", "fp16", "dot"], rng.randint(1, 5))):
            printed = rng.choice([spelt, *family]) if index else spelt
            number = format(10 ** rng.uniform(0, 4), rng.choice([".0f", ".1f", ".3f", ".3f", ",.2f", ".3e"]))
            truth[case] = float(number.replace(",", "")) * family[printed] / family[unit]
            output += rng.choice(NOISE) + layout.format(case=case, index=index, figure=number + space + printed) + "\n"
        value = rng.choice([r"(?P<value>[\d.]+)", r"([\d,.]+)", r"([-+\d,.e]*\d)", r"([-+\d,.e]*\d)"])
        ending = rng.choice(["", space + spelt, rf" *(?:{'|'.join(family)})", r" *(?P<unit>(?:M )?[^\s,)]+)"])
        try:
            found = rows(output, pattern=opening + value + ending, unit=unit)
        except Failure:
            continue
        assert {row.case: row.value for row in found} == pytest.approx(truth), (output, opening + value + ending)
        read += 1
    assert read > 1000
