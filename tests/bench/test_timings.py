import re
from pathlib import Path

from gpubench.bench.tasks import namespace


def test_make_timings_has_a_line_for_every_task():
    timed = re.findall(r'"(?:fab|gpubench) (\w+)', Path(__file__).with_name("timings.py").read_text())
    assert set(timed) == set(namespace.task_names)
