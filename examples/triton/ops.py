"""A Triton kernel beside eager PyTorch and torch.compile. Put in your own kernel, its reference and its inputs."""

import torch
import triton
import triton.language as tl

import gpubench


@triton.jit
def norm_rows(out: tl.tensor, x: tl.tensor, weight: tl.tensor, columns: int, block: tl.constexpr) -> None:
    column = tl.arange(0, block)
    at, inside = tl.program_id(0).to(tl.int64) * columns + column, column < columns
    values = tl.load(x + at, inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=0) / columns + 1e-6)
    tl.store(out + at, values * scale * tl.load(weight + column, inside), inside)


def fused(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out, (rows, columns) = torch.empty_like(x), x.shape
    norm_rows[(rows,)](out, x, weight, columns, triton.next_power_of_2(columns), num_warps=8)
    return out


def plain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).to(x.dtype) * weight


@gpubench.op(
    reference=plain,
    candidates=[fused],
    rows=[1, 1024],  # each combination of these lists is a case
    dtype=[torch.float16, torch.float32],
    bytes=lambda rows, dtype: (2 * rows + 1) * 4096 * dtype.itemsize,
)
def rmsnorm(rows: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """One call's arguments. They are made on the card, and anew for every call."""
    return torch.randn(rows, 4096, dtype=dtype), torch.randn(4096, dtype=dtype)
