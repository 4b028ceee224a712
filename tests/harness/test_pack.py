from gpubench.harness.pack import ratio
from gpubench.harness.record.schema import Finding
from tests.bench.records import row


def test_only_a_ratio_with_a_figure_inherits_findings():
    noisy = row(300, findings=[Finding("noisy", "noisy")])
    whole, skipped = ratio("gain", [noisy], [row(100)]), ratio("gain", [noisy], [row(None)])
    assert (whole.value, whole.findings) == (3, noisy.findings)
    assert (skipped.status, skipped.findings) == ("skipped", [])
