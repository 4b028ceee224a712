"""logs/ has the shapes of hashcat, nvbench, Google Benchmark, nccl-tests, llama-bench, clpeak and gpu-burn."""

from pathlib import Path

import pytest

from gpubench.harness.command.reader import read_log
from gpubench.harness.spec.manifest import read_manifest


def read(name):
    folder = Path(__file__).parent / "logs" / name
    return read_log(read_manifest(folder / "pack.toml"), folder / "output.txt")


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("mixed-hash-rates", [120500, 48000, 0.75, 0.081]),
        ("mixed-times", [20, 900, 2500, 0.4, 4.444, 6.4]),
        ("mixed-bandwidths", [5000, 10000, 0.8, 300]),
        ("healthy-zeros", ["skipped", 30, 150, 20, 50, 20000, 60]),
        ("two-models", ["failed"]),
        ("two-headings", ["failed", 4]),
        ("one-card-faulty", ["failed"]),
    ],
)
def test_figures(name, figures):
    found = read(name)
    assert [row.value or row.status for row in found] == figures
    assert [row.findings for row in found if row.findings] == []


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("two-models", ["llama small", "llama large", "(?P<variant>small|large)"]),
        ("two-headings", ["Global memory bandwidth", "Single-precision compute"]),
        ("one-card-faulty", ["GPU 1: FAULTY"]),
    ],
)
def test_a_refusal_shows_the_lines(name, shown):
    assert [text for text in shown if text not in read(name)[0].reason] == []
