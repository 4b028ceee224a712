"""The lines of `log.txt`: the harness writes them, and the client reads them as they come."""

import re
from typing import Literal, NamedTuple

OUTPUT_MARK = "| "  # opens each line that the user's own program printed

_STAMPED = re.compile(r"\[ *\d+\.\ds\] (?:\(stage (\d{1,6})/(\d{1,6}), step (\d{1,9})/(\d{1,9})\) )?")


class Line(NamedTuple):
    kind: Literal["output", "progress", "harness"]
    text: str  # without the mark or the time
    done: float = 0.0  # in a progress line, the share of the run that is over


def stamped(seconds: float, text: str) -> str:
    return f"[{seconds:6.1f}s] {text}"


def progress(stage: int, stages: int, step: int, steps: int, text: str) -> str:
    """Said as a step begins. Both count from 1."""
    return f"(stage {stage}/{stages}, step {step}/{steps}) {text}"


def parse(line: str) -> Line:
    if line.startswith(OUTPUT_MARK):
        return Line("output", line[len(OUTPUT_MARK) :])
    found = _STAMPED.match(line)
    if not found or not found[1]:
        return Line("harness", line[found.end() if found else 0 :])
    stage, stages, step, steps = (max(1, int(each)) for each in found.groups())
    return Line("progress", line[found.end() :], min(1.0, (stage - 1 + (step - 1) / steps) / stages))
