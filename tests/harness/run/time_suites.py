"""`make bench-suites REF=COMMIT`: the suites on this machine's device, then and now. The best of three, in turn."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
RUNS = ("--suite=igneum", "--suite=device", "--suite=device --profile=standard", "--suite=classic")


def seconds(tree, flags):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "harness", "run", f"--out={out}", *flags.split()]
        subprocess.run(command, cwd=tree, stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path(out, "run.json").read_text())["seconds"]


def main(commit, *runs):
    with tempfile.TemporaryDirectory() as before:
        archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], cwd=before, input=archive.stdout, check=True)
        print(f"{'':40}{commit:>10}{'now':>10}")
        for flags in runs or RUNS:
            pairs = [[seconds(tree, flags) for tree in (before, CHECKOUT)] for _ in range(3)]
            print(f"{flags:40}" + "".join(f"{min(each):10.1f}" for each in zip(*pairs, strict=True)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
