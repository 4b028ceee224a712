"""A suite's seconds beside the released code's and the replay's prediction, and the figures that moved.

python -m tests.on_card.billed_time [RUN.JSON ...]     of igneum, device or classic; default: it runs `device`
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from gpubench.harness.record import schema
from tests.harness.measure import replay

TARGET_S = {"igneum": 70, "device": 45}
MOVED = 0.01
SLOW_SET_UP_MS = 300


def figures(run):
    """A trial's winner stands for its case, whatever its name."""
    found = {}
    for row in (row for row in run.measurements if row.value and row.stage != "gate"):
        variant = "chosen" if "trial" in row.detail else "ceiling" if row.role == "ceiling" else row.variant
        found[row.stage, row.pack, row.case, variant, row.backend] = row.value
    return found


def show(run):
    released = [
        each for each in map(schema.load, sorted(replay.RECORDS.glob("*/*/run.json"))) if each.suite == run.suite
    ]
    predicted = {name: seconds for name, (seconds, _) in replay.replay(released[0]).items()}
    now = {"start": run.seconds - sum(each.seconds for each in run.stages)} | {s.name: s.seconds for s in run.stages}
    print(f"\n{run.suite} on {run.device.get('name')}, {run.status}")
    print(f"{run.seconds:.1f} s; the target on an H100 is {TARGET_S.get(run.suite)}")
    print(f"{'':14}{'released':>10}{'predicted':>10}{'now':>10}")
    for name, seconds in predicted.items():
        print(f"{name:14}{seconds['recorded']:10.1f}{seconds['predicted']:10.1f}{now.get(name, 0):10.1f}")
    for row in run.measurements:
        if row.stage == "gate" and row.detail.get("build_ms", 0) > SLOW_SET_UP_MS:
            print(f"  set-up of {row.pack} {row.case} on {row.backend}: {row.detail['build_ms']:.0f} ms")

    earlier = defaultdict(list)
    for key, value in (item for each in released for item in figures(each).items()):
        earlier[key].append(value)
    # Beyond the range of the released runs, which were on two other H100s.
    moves = {
        key: value / min(max(value, min(earlier[key])), max(earlier[key])) - 1
        for key, value in figures(run).items()
        if key in earlier
    }
    moved = sorted((key for key in moves if abs(moves[key]) > MOVED), key=lambda key: -abs(moves[key]))
    print(f"{len(moved)} of {len(moves)} figures moved by over {MOVED:.0%}")
    for key in moved[:25]:
        print(f"  {moves[key]:+7.1%}  {' '.join(filter(None, key))}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        if not sys.argv[1:]:
            command = [sys.executable, "-m", "harness", "run", "--suite=device", f"--out={folder}"]
            print(subprocess.run(command, capture_output=True, text=True).stdout[-500:])
        for path in sys.argv[1:] or [f"{folder}/run.json"]:
            show(schema.load(Path(path)))


if __name__ == "__main__":
    main()
