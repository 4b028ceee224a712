"""What the harness adds to a user's command: `python -m tests.harness.command.time_commands`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PRINTS = "python -c \"import sys; [sys.stdout.write('x' * 99 + chr(10)) for _ in range({})]\""
METRIC = "[[metric]]\nname = 'rate'\npattern = '(\\d+) x/s'\nunit = 'x/s'\n"


def harness(root, *flags):
    """Runs in place, as on a pod. Returns the record, the log's first output, and when the harness was started."""
    out = Path(tempfile.mkdtemp(dir=root))
    (root / "context.json").write_text(json.dumps({"tree": {"version": "1", "marks": str(out / "marks")}}))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "GPUBENCH_CONTEXT": str(root / "context.json"), "PATH": path}
    started = time.time()
    command = [sys.executable, "-m", "harness", "run", f"--out={out}", *flags]
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
    with (out / "log.txt").open() as log:
        first = next((line[2:] for line in log if line.startswith("| ")), "")
    return json.loads((out / "run.json").read_text()), first, started


def folder(root, name, files=0):
    (root / name).mkdir()
    for index in range(files):
        (root / name / str(index // 50)).mkdir(exist_ok=True)
        (root / name / str(index // 50) / str(index)).touch()
    return f"--folder={root / name}"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for files in (0, 5000):
            place = folder(root, f"start-{files}", files)
            runs = [harness(root, place, "--", "date", "+%s.%N") for _ in range(5)]
            seconds = statistics.median(float(first) - started for _, first, started in runs)
            print(f"The command starts, among {files:,} files, after {seconds:.2f} s")
        place = folder(root, "output")
        for megabytes in (1, 100):
            for name, line in (
                ("lines", PRINTS.format(megabytes * 10_000)),
                ("blocks", f"seq 1e9 | head -c {megabytes}MB || true"),
            ):
                record, _, _ = harness(root, place, "--", line)
                started = time.monotonic()
                subprocess.run(
                    f"({line}) | cat",
                    shell=True,
                    stdout=subprocess.DEVNULL,
                    env={**os.environ, "PYTHONUNBUFFERED": "1"},
                )
                print(
                    f"{megabytes} MB in {name}: {record['measurements'][0]['value']:.2f} s, against "
                    f"{time.monotonic() - started:.2f} s into a pipe; {record['host']['harness_peak_bytes'] >> 20} MiB"
                )
        for files in (1000, 50_000):
            record, _, _ = harness(root, folder(root, f"made-{files}"), "--", f"seq {files} | xargs touch")
            seconds = record["seconds"] - record["measurements"][0]["times"][0]
            print(f"{files:,} new files are kept {seconds:.2f} s after the end")
        for repeat in (100, 1000):
            pack = Path(tempfile.mkdtemp(dir=root))
            (pack / "pack.toml").write_text(f"name = 'p'\nrepeat = {repeat}\n[command]\nrun = 'echo 5 x/s'\n{METRIC}")
            record, _, _ = harness(root, f"--pack={pack}")
            print(f"{repeat:,} repeats: {record['measurements'][0]['detail']['seconds'] / repeat * 1e3:.0f} ms each")
        for count in (1000, 5000):
            pack = Path(tempfile.mkdtemp(dir=root))
            results = [
                {"command": f"c{index}", "mean": 1.0, "median": 1.0, "times": [1.0], "exit_codes": [0]}
                for index in range(count)
            ]
            (pack / "made").write_text(json.dumps({"results": results}))
            record, _, _ = harness(root, f"--folder={pack}", "--", "cp", "made", "results.json")
            print(f"A run with {len(record['measurements']):,} rows takes {record['seconds']:.2f} s")


if __name__ == "__main__":
    main()
