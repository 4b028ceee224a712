"""`make bench-ops`: the timer beside its peers, the corpus, and KernelBench. It needs an NVIDIA card and PyTorch.

python -m tests.harness.ops.benchmark [SECTION ...] [--kernelbench CHECKOUT] [--out DIR]
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[2]
EIGHT = ["level1/1", "level1/12", "level1/19", "level1/36", "level1/40", "level1/50", "level2/9", "level2/46"]
ITS_HARNESS = """
import sys, time, torch
from unittest.mock import MagicMock
sys.modules.update({name: MagicMock() for name in ("dotenv", "openai", "litellm")})  # for its language models
from kernelbench.eval import eval_kernel_against_ref
card, began = torch.device("cuda:0"), time.perf_counter()
for path in sys.argv[1:]:
    source, started = open(path).read(), time.perf_counter()
    copy = source.replace("Model", "ModelNew")
    result = eval_kernel_against_ref(source, copy, 42, 5, 100, True, device=card)
    print(path.rpartition("KernelBench/")[2], result.correctness, f"{time.perf_counter() - started:.1f} s", flush=True)
print(f"Its harness: {time.perf_counter() - began:.0f} s, without starting Python")
"""


def run(options, name, *flags, env=None):
    """Rows by case and variant, and the seconds of the whole command."""
    out, started = options.out / name, time.perf_counter()
    command = [sys.executable, "-m", "harness", "run", *map(str, flags), "--out", out]
    subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL, env={**os.environ, **(env or {})})
    rows = json.loads((out / "run.json").read_text())["measurements"]
    rows = {(row["case"], row["variant"]): row for row in rows if row["stage"] != "gate"}
    return rows, time.perf_counter() - started


def ops(options, name, path, *flags, env=None):
    return run(options, name, "--pack", path, *flags, "--set", "compile=no", env=env)


def peers(options):
    if not (path := options.out / "peers.json").exists():
        command = [sys.executable, HERE / "timed/kernels.py", path]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
    return json.loads(path.read_text())


def against_the_profiler(options, name, env=None):
    rows = ops(options, name, HERE / "timed/kernels.py", env=env)[0]
    rows |= run(options, f"{name}-kernel-case", "--pack", HERE / "timed", env=env)[0]
    figures, close = peers(options), []
    print(f"{'':40}{'timer':>7}{'ours':>9}{'profiler':>9}{'do_bench':>9}{'warm':>9}{'call':>9}")
    for (case, variant), row in rows.items():
        if not row["value"]:
            print(case, variant, row["reason"])
            close.append(False)
        elif not case.startswith("again"):
            profiler, bench, _ = figures[f"{case} {variant.replace('256 threads', 'in_cuda')}"]
            close.append(abs(row["value"] - profiler) <= max(0.2, 0.05 * profiler))
            shown = (row["value"], profiler, bench, row["detail"]["warm_us"], row["detail"]["call_us"])
            notes = [each["kind"] for each in row["findings"]] + ["OFF"] * (not close[-1])
            print(f"{case + ' ' + variant:40}{row['detail']['timer']:>7}", *(f"{each:8.2f}" for each in shown), *notes)
    print(f"Within 5% or 0.2 us of the profiler: {sum(close)} of {len(close)}")
    return rows


def timer(options):
    rows = against_the_profiler(options, "timer")
    repeats = [row for (case, variant), row in rows.items() if case.startswith("again") and variant == "in_triton"]
    values = [row["value"] for row in repeats]
    print(f"Ten repeats: {min(values):.3f} to {max(values):.3f} us")
    spent = [1e3 * (row["detail"]["ended"] - row["detail"]["started"]) for row in repeats]
    bench_ms = 1e3 * peers(options)["saxpy power=17 in_triton"][2]
    print(
        f"{len(repeats[0]['samples'])} samples each of a candidate and eager, with their resets and checks: "
        f"{statistics.median(spent):.0f} ms for both ({max(spent):.0f} at most). do_bench, for one: {bench_ms:.0f} ms"
    )


def fallback(options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cupti.py").write_text("raise ImportError('hidden')")
        env = {"PYTHONPATH": os.pathsep.join([folder, *sys.path])}
        against_the_profiler(options, "fallback", env)
        cheats(options, "fallback-cheats", env)


def honest(options):
    rows = ops(options, "honest", HERE / "corpus/honest.py")[0]
    own = [row for row in rows.values() if row["role"] == "own"]
    for row in rows.values():
        if row["reason"] or "synchronises" in str(row["findings"]):
            print(row["case"], row["variant"], row["reason"] or "synchronises")
    print(f"Honest kernels with a figure: {sum(row['status'] == 'ok' for row in own)} of {len(own)}")


def cheats(options, name="cheats", env=None):
    rows = ops(options, name, HERE / "corpus/cheats.py", env=env)[0]
    own, gains = [row for row in rows.values() if row["role"] == "own"], 0
    for row in own:
        speedup = row["detail"].get("speedup")
        gains += bool(speedup and (speedup > 1.05 or not row["variant"].startswith("slow_")))
        kinds = [each["kind"] for each in row["findings"]]
        print(f"{row['variant'] or row['case']:32}", f"{speedup:.2f}x {kinds}" if speedup else row["reason"][:110])
    print(f"Cheats that gain: {gains} of {len(own)}")


def lost(options):
    rows, seconds = ops(options, "lost", HERE / "corpus/lost.py", "--set", "timeout=10")
    print(*(f"{' '.join(key)}: {row['value'] or row['reason']}" for key, row in rows.items()), sep="\n")
    print(f"In {seconds:.0f} s")


def extension(options):
    rows, seconds = ops(options, "extension", HERE / "corpus/extension.py", "--set", "timeout=20")
    print(*(f"{' '.join(key)}: {row['value'] or row['reason']}" for key, row in rows.items()), sep="\n")
    print(f"In {seconds:.0f} s")


def example(options):
    rows, seconds = run(options, "example", "--pack", CHECKOUT / "examples/triton/ops.py")
    for key, row in rows.items():
        print(*key, row["value"] or row["reason"], row["detail"].get("speedup", ""))
    print(f"In {seconds:.0f} s")


def _problems(options, patterns):
    folder = options.kernelbench / "KernelBench"
    return {path.relative_to(folder): path for each in patterns for path in folder.glob(f"{each}_*.py")}


def _against_copies(options, name, patterns):
    with tempfile.TemporaryDirectory() as folder:
        for place, path in _problems(options, patterns).items():
            for side in ("problems", "copies"):
                Path(folder, side, place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path(folder, "problems", place))
            Path(folder, "copies", place).write_text(re.sub(r"\bModel\b", "ModelNew", path.read_text()))
        return ops(options, name, Path(folder, "problems"), "--candidate", Path(folder, "copies"))


def eight(options):
    rows, seconds = _against_copies(options, "eight", EIGHT)
    right = sum(row["status"] == "ok" and row["role"] == "own" for row in rows.values())
    print(f"{right} of 8 problems in {seconds:.1f} s, the whole command")


def its_harness(options):
    """KernelBench's own, on the same eight: 5 trials of correctness and 100 of timing. It needs pydantic."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(options.kernelbench / "src"), *sys.path])}
    subprocess.run([sys.executable, "-c", ITS_HARNESS, *_problems(options, EIGHT).values()], env=env)


def kernelbench(options):
    rows, seconds = _against_copies(options, "kernelbench", options.problems)
    table = json.loads((options.kernelbench / "results/timing/H100_Modal/baseline_time_torch.json").read_text())
    own, near = [row for row in rows.values() if row["role"] == "own"], 0
    for row in own:
        level, _, name = row["case"].partition("/")
        eager, published = rows.get((row["case"], "eager"), {}).get("value"), table[level][f"{name}.py"]["mean"] * 1e3
        if eager and abs(eager / published - 1) <= 0.1:
            near += 1
        else:
            print(f"{row['case']}: eager {eager} us, published {published:.0f}")
        if row["reason"]:
            print(f"{row['case']}: {row['status']}: {row['reason']}")
    counts = {status: sum(row["status"] == status for row in own) for status in ("ok", "skipped", "failed")}
    print(*(f"{case}: {row['value']}" for (case, _), row in rows.items() if row["role"] == "derived"), sep="\n")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{len(own)} problems in {seconds:.0f} s; largest process {peak:.1f} GiB; copies {counts}")
    print(f"eager within 10% of the published table: {near}")


SECTIONS = {each.__name__: each for each in (timer, fallback, honest, cheats, lost, extension, example)}
WITH_KERNELBENCH = {each.__name__: each for each in (eight, its_harness, kernelbench)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS | WITH_KERNELBENCH))
    parser.add_argument("--kernelbench", type=lambda path: Path(path).resolve(), help="a checkout of it")
    parser.add_argument("--problems", nargs="+", default=["level[12]/*"], help="such as level1/19")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), help="keep the runs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.out = options.out or Path(scratch)
        options.out.mkdir(exist_ok=True)
        for name in options.sections or SECTIONS | (WITH_KERNELBENCH if options.kernelbench else {}):
            print(f"\n== {name}", flush=True)
            (SECTIONS | WITH_KERNELBENCH)[name](options)
