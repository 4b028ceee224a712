"""Times a row-wise softmax in Triton and in PyTorch, in turns, and then checks one against the other."""

import os

import torch
import triton
import triton.language as tl
from triton.testing import do_bench

ROWS = int(os.environ.get("ROWS", "16384"))  # --set ROWS=4096
COLUMNS = 4096


@triton.jit
def softmax(out: tl.tensor, x: tl.tensor, columns: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * columns + tl.arange(0, columns)
    values = tl.load(x + row)
    raised = tl.exp(values - tl.max(values, axis=0))
    tl.store(out + row, raised / tl.sum(raised, axis=0))


torch.manual_seed(1)
x = torch.randn(ROWS, COLUMNS, device="cuda")
out = torch.full_like(x, float("nan"))
launches = {
    "triton": lambda: softmax[(ROWS,)](out, x, COLUMNS, num_warps=8),
    "pytorch": lambda: torch.softmax(x, dim=1),
}

for _ in range(7):
    for name, launch in launches.items():
        ms = do_bench(launch, warmup=20, rep=50, return_mode="median")
        print(f"softmax {name}: {2 * x.nbytes / ms / 1e6:.1f} GB/s")

right = torch.allclose(out, torch.softmax(x, dim=1), rtol=1e-4, atol=0)
print("OVERALL:", "PASS" if right else "FAIL")
