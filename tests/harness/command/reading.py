from gpubench.harness.command import metrics
from gpubench.harness.command.reader import Output, read_rows
from gpubench.harness.spec.manifest import Command, Manifest
from gpubench.harness.spec.metric import Metric


def rows(*outputs, pattern=r"([\d,.]+) Mhash/s", **keys):
    """The rows of one metric, with an output for each repeat."""
    metric = Metric(name="rate", pattern=pattern, **keys)
    manifest = Manifest(name="p", command=Command(run="true"), metrics=[metric])
    return metrics.measure(manifest, metric, [metrics.visible(each.encode()) for each in outputs], [0] * len(outputs))


def results(*files, asked="out.json"):
    """The rows of a `results` file, with one for each repeat."""
    manifest = Manifest(name="p", command=Command(run="true", results=asked))
    return read_rows(manifest, [Output("", files=[(asked or "out.json", each.encode())]) for each in files])
