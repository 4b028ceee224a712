"""`make bench-replay`: an H100's recorded samples, fed through today's timing loop and suites.

It accounts for each stage's recorded seconds, predicts today's, and gives the figure that moves most. `loop` is
replayed. `host` is an estimate from the constants below, for a pod with 8 cores or more.

    python -m tests.harness.measure.replay [RUN.JSON ...]     records of the released loop; default: those of the tests
"""

import itertools
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from gpubench.harness.backends.device import Timing
from gpubench.harness.measure import stopping
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Case, Unit, Variant
from gpubench.harness.record import schema
from gpubench.harness.spec.request import Request
from gpubench.packs.hourly.hourly import Hourly

RECORDS = Path(__file__).parents[2] / "records"
# Each variant's seconds of timing in the recorded suites, where they were not 0.3.
RECORDED_S = {"memory": 0.2, "kernels": 0.4, "rng": 0.15, "rc5": 0.25, "mersenne": 0.6} | dict.fromkeys(
    ("sweep", "inline", "opencl", "roofline", "cross-backend"), 0.1
)
# Of a case's `build_ms`, the compiles and host references that now run ahead. From the differences between cases.
AHEAD_S = {
    ("sweep", "igneum-v1"): 0.3,
    ("inline", "igneum-v1"): 0.3,
    ("pack2", "igneum-v15"): 0.6,
    ("memory", "stream"): 0.12,
    ("memory", "reduce"): 0.12,
    ("memory", "scan"): 0.25,
    ("roofline", "roofline"): 0.13,
    ("kernels", "mandelbrot"): 0.23,
    ("gemm", "gemm"): 0.25,
    ("cross-backend", "cross-backend"): 0.25,
}
COLLECTION_S = 0.1  # after each case, with PyTorch's modules in it
HOST_HASHES_S = 0.1  # of one check of IgneumHash
# v15's cache is made during v1's gate; the wait for the work ahead; the reference overlaps the worker's dataset.
STAGE_S = {"gate": -0.6, "raw": 0.9, "serve": -0.9}
MAX_REST_S = 0.1
PARTS = ("set-up", "warm-up", "trial", "samples")


class Track:
    """One variant: the seconds of a launch in each of its recorded samples."""

    def __init__(self, row, name, value):
        warm_up = row.detail.get("warm_up", {"samples": [], "times": []})
        power = -1 if row.better == "higher" else 1
        self.row, self.name, self.times = row, name, iter(warm_up["times"] + row.times)
        self.usual_s = row.detail["seconds"] / row.detail["launches"] * (value / row.value) ** power
        self.seconds = itertools.cycle(
            self.usual_s * (each / row.value) ** power for each in warm_up["samples"] + row.samples
        )

    def rest_s(self, sample_s):
        return min(sample_s, MAX_REST_S) if "rests" in self.row.detail.get("note", "") else 0

    def still_rests(self, l2_bytes):
        info = SimpleNamespace(l2_bytes=l2_bytes)
        return self.row.pack != "hourly" or Hourly(self.row.detail["dataset_mib"]).needs_rests(info)


class Replay(Trial):
    """It is its own device. Until the samples begin, a launch takes its usual time."""

    def __init__(self, run, tracks, choose):
        self.now, self.sampling, self.run, self.recorded_at = 0.0, False, run, 0.0
        self.info, self.used = SimpleNamespace(l2_bytes=0, arch=run.device["arch"]), set()
        self.activate = self.sync = nothing
        variants = [Variant(each.name, each, nothing, nothing, keep=self.rest, role=each.row.role) for each in tracks]
        case = Case(
            "", Unit("s"), 1, lambda: variants, choose=choose, settles=tracks[0].row.pack not in ("gemm", "memtest")
        )
        super().__init__(case, Bench(self, lambda: self.now, self.celsius))

    def time(self, track, count):
        seconds = count * (next(track.seconds) if self.sampling else track.usual_s)
        self.recorded_at = next(track.times, self.recorded_at) if self.sampling else 0
        self.now, self.rest_s = (
            self.now + seconds,
            track.rest_s(seconds) * track.still_rests(self.run.device["l2_bytes"]),
        )
        return Timing(seconds, seconds)

    def rest(self):
        self.now += self.rest_s

    def celsius(self):
        return min(self.run.telemetry, key=lambda each: abs(each.t - self.recorded_at)).celsius

    def _rounds(self, entries, pace):
        self.sampling = True
        super()._rounds(entries, pace)

    def _sustain(self, entry, pace):
        self.sampling = True
        super()._sustain(entry, pace)


def nothing():
    pass


def recorded_parts(rows, tracks, seconds):
    """The released loop warmed each variant up for a third of its time, and gave each rival as long in the trial."""
    parts = Counter({"set-up": rows[0].detail["build_ms"] / 1e3})
    parts["samples"] = max(row.detail["ended"] for row in rows) - min(row.detail["started"] for row in rows)
    parts["samples"] += tracks[0].rest_s(tracks[0].usual_s)
    for track in tracks:
        count, spent = 1, 0.0
        while spent < seconds / 3:
            spent += count * track.usual_s
            count = min(8 * count, stopping.launches(seconds / 6, track.usual_s))
        parts["warm-up"] += spent
        if "trial" in track.row.detail:
            sample_s = stopping.launches(seconds / 9, track.usual_s) * track.usual_s
            parts["trial"] += 3 * (sample_s + track.rest_s(sample_s))
    return parts


def replay_case(run, stage, rows):
    """Its recorded parts, the changes in the loop's and the host's seconds, and how far each figure moves."""
    tracks = [
        Track(row, name, row.value if name == row.variant else value)
        for row in rows
        for name, value in row.detail.get("trial", {row.variant: row.value}).items()
    ]
    parts = recorded_parts(rows, tracks, RECORDED_S.get(stage.name, 0.3))
    trial = Replay(run, tracks, choose=len(tracks) > len(rows))
    pace = stopping.Pace.of(stage.effort(run.profile), run.profile, stage.kind == "sustain")
    again = {row.variant: row for row in trial.measure(pace)}
    moves = {}
    for row in rows:
        # Where another rival wins, the figure is that rival's.
        now = again.get(row.variant) or next(each for each in again.values() if each.role == "own")
        usual_s = next(each.usual_s for each in tracks if each.name == row.variant)
        moves[f"{row.pack} {row.case} {row.variant}"] = (now.value / usual_s) ** (
            -1 if row.better == "higher" else 1
        ) - 1
    host_s = -min(parts["set-up"], AHEAD_S.get((stage.name, rows[0].pack), 0)) - COLLECTION_S * (run.suite == "device")
    if rows[0].pack.startswith("igneum"):
        # A check repeats a batch and hashes on the host. The gate's and the last now do both at once.
        host_s -= 2 * min(tracks[0].usual_s, HOST_HASHES_S)
        # A trial's sample is one launch, which the gate has checked.
        host_s -= sum(each.usual_s + HOST_HASHES_S for each in tracks if "trial" in each.row.detail)
    return parts, trial.now - (parts.total() - parts["set-up"]), host_s, moves


def replay(run):
    """For each stage: its seconds by column, and the moves of its figures."""
    cases = defaultdict(list)
    for row in run.measurements:
        if "launches" in row.detail:
            cases[row.stage, row.pack, row.case, row.backend, row.detail.get("device")].append(row)
    stages = {stage.name: stage for stage in Request(suite=run.suite).plan().suite.stages}
    table = {"start": (Counter(recorded=run.seconds - sum(each.seconds for each in run.stages)), {})}
    for state in run.stages:
        seconds, moves = table[state.name] = Counter(recorded=state.seconds, host=STAGE_S.get(state.name, 0)), {}
        for rows in (rows for key, rows in cases.items() if key[0] == state.name):
            parts, loop_s, host_s, moved = replay_case(run, stages[state.name], rows)
            seconds.update({**parts, "loop": loop_s, "host": host_s})
            moves |= moved
    for seconds, _ in table.values():
        seconds["other"] = seconds["recorded"] - sum(seconds[each] for each in PARTS)
        seconds["predicted"] = seconds["recorded"] + seconds["loop"] + seconds["host"]
    return table


def main():
    columns = ("recorded", *PARTS, "other", "loop", "host", "predicted")
    for path in map(Path, sys.argv[1:] or sorted(RECORDS.glob("local/*/run.json"))):
        run = schema.load(path)
        table = replay(run)
        table["all"] = {each: sum(seconds[each] for seconds, _ in table.values()) for each in columns}, {}
        print(f"\n{run.suite}, {path.parent.name}\n{'':14}" + "".join(f"{each:>10}" for each in columns))
        for name, (seconds, moves) in table.items():
            most = max(moves, key=lambda each: abs(moves[each]), default=None)
            moved = f"  {moves[most]:+.2%} {most}" if most else ""
            print(f"{name:14}" + "".join(f"{seconds[each]:10.1f}" for each in columns) + moved)


if __name__ == "__main__":
    main()
