"""A user's repository: a package, requirements, tests, a CMake build and a job that needs a token."""

from tests.bench.helpers import commit, write

FILES = {
    ".gitignore": ".venv/\nbuild/\n__pycache__/\n*.egg-info/\n",
    ".venv/pyvenv.cfg": "home = /usr/bin\n",
    "results/results.md": "The paper's results.\n",
    "requirements.txt": "more-itertools>=10\npytest\n",
    "pyproject.toml": """\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "windows"
version = "1.0"
""",
    "src/windows/__init__.py": """\
from more_itertools import sliding_window


def moving_sums(values, width):
    return [sum(window) for window in sliding_window(values, width)]
""",
    "tests/test_sums.py": """\
from windows import moving_sums


def test_sums():
    assert moving_sums([1, 2, 3, 4], 2) == [3, 5, 7]


def test_too_short():
    assert moving_sums([1], 2) == []
""",
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.16)
project(windows C)
add_executable(sum bench/sum.c)
""",
    "bench/sum.c": r"""#include <stdio.h>
#include <time.h>

int main(void) {
    volatile unsigned long sum = 0;
    clock_t began = clock();
    for (unsigned long i = 0; i < 50000000; i++) sum += i;
    double ns = 1e9 * (clock() - began) / CLOCKS_PER_SEC;
    FILE *out = fopen("sum.json", "w");
    fprintf(out, "{\"context\": {\"num_cpus\": 1}, \"benchmarks\": [{\"name\": \"sum\", \"run_name\": \"sum\", "
        "\"run_type\": \"iteration\", \"iterations\": 1, \"real_time\": %f, \"cpu_time\": %f, \"time_unit\": \"ns\"}]}",
        ns, ns);
    printf("sum %lu\n", sum);
    return fclose(out);
}
""",
    "train.py": """\
import os, pathlib, shutil, sys, urllib.request

weights = pathlib.Path(os.environ["GPUBENCH_CACHE"], "weights.bin")
if not weights.exists():
    print("fetching with", os.environ["HF_TOKEN"])
    request = urllib.request.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["HF_TOKEN"]})
    with urllib.request.urlopen(request) as reply, weights.open("wb") as file:
        shutil.copyfileobj(reply, file)
pathlib.Path("checkpoint.txt").write_text(f"{weights.stat().st_size} bytes seen")
""",
}


def make(folder):
    write(folder, FILES)
    commit(folder)
    return folder
