from pathlib import Path

from gpubench.bench.bundle import workload
from gpubench.harness.spec.request import Request


def build(project, ref=None, **flags):
    request = Request(**{flag: str(value) if isinstance(value, Path) else value for flag, value in flags.items()})
    with workload.prepared(request, project, ref, snapshot=False) as work:
        return work.bundle


def contents(bundle, under="user/mine/"):
    """Each file's bytes, and each link's target."""
    return {
        name.removeprefix(under): pieces[0] if kind == "link" else b"".join(map(bundle.archive.read, pieces))
        for name, (kind, pieces) in bundle.archive.entries.items()
        if name.startswith(under)
    }
