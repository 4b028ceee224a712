"""`fab --list` shows the tasks."""

from gpubench.bench.tasks import namespace

__all__ = ["namespace"]
