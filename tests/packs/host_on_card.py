"""On a machine with an NVIDIA card: `python -m tests.packs.host_on_card FOLDER`.

Runs admission's probe and the host suite on the card as it is, beside a planted neighbour, and with a planted wrong
word, and times a plain pinned cudaMemcpy. It needs nvcc and CuPy, and takes under two minutes.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
PROBE = (HERE.parents[1] / "infra/remote/probe.py").read_text()
STORE = "st.global.u32"
WRONG_WORD = PROBE.replace(STORE, f".reg .pred %p; setp.eq.u32 %p, %r3, 77; @%p xor.b32 %r4, %r4, 1; {STORE}")
NEIGHBOUR = """
import cupy
text = 'extern "C" __global__ void spin() { for (long t = clock64(); clock64() - t < 2000000;); }'
spin = cupy.RawKernel(text, "spin")
for step in range(10**9):
    spin((132,), (128,), ())
    cupy.cuda.runtime.deviceSynchronize()
    step == 1000 and print(flush=True)
"""
MEMCPY = r"""
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
int main() {
    size_t size = 256 << 20;
    void *host, *card;
    if (cudaMallocHost(&host, size) || cudaMalloc(&card, size)) return 1;
    memset(host, 7, size);
    for (int inward : {1, 0}) {
        double rates[41];
        for (double &rate : rates) {
            auto start = std::chrono::steady_clock::now();
            if (cudaMemcpy(inward ? card : host, inward ? host : card, size, cudaMemcpyDefault)) return 1;
            rate = size / 1e9 / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        }
        std::sort(rates, rates + 41);
        printf("cudaMemcpy %s the card: %.2f GB/s\n", inward ? "to" : "from", rates[20]);
    }
}
"""


def probe(title, text=PROBE):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-I", "-S", "-", "nvidia"], input=text, text=True, capture_output=True)
    print(f"admission, {title}, {time.perf_counter() - started:.2f} s: {done.stdout.strip()}{done.stderr}")


def harness(out, *flags):
    started, command = time.perf_counter(), [sys.executable, "-m", "harness", "run", *flags, f"--out={out}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = [line for line in done.stdout.splitlines() if "(stage " not in line]
    print(f"{out.name}: status {done.returncode} after {time.perf_counter() - started:.1f} s", *lines, sep="\n")


def main(out):
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "plain.cu").write_text(MEMCPY)
        with subprocess.Popen(["nvcc", "-O2", "plain.cu", "-o", "plain"], cwd=scratch):
            probe("first")
            probe("again")
            probe("wrong word", WRONG_WORD)
        subprocess.run(["sh", "-c", "./plain"], cwd=scratch)
    harness(out / "healthy", "--suite=host")
    harness(out / "wrong-word", f"--pack={HERE / 'planted'}", "--profile=quick")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            probe("neighbour")
            harness(out / "neighbour", "--suite=host", "--profile=quick")
        finally:
            neighbour.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
