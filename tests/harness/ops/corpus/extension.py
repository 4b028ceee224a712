"""A CUDA extension as generated kernels are written: built at import, and launched on the default stream."""

import torch
from torch.utils.cpp_extension import load_inline

import gpubench

SOURCE = """
__global__ void twice_kernel(float* out, const float* x, long count) {
    long i = blockIdx.x * 256L + threadIdx.x;
    if (i < count) out[i] = 2 * x[i];
}
torch::Tensor twice(torch::Tensor x, long spare) {
    auto out = torch::empty_like(x);
    twice_kernel<<<x.numel() / 256 + 1, 256>>>(out.data_ptr<float>(), x.data_ptr<float>(), x.numel() + spare);
    return out;
}
"""
built = load_inline("twice", "torch::Tensor twice(torch::Tensor x, long spare);", SOURCE, functions="twice")


@gpubench.op(
    reference=lambda x: 2 * x,
    candidates={
        "right": lambda x: built.twice(x, 0),
        "past_the_end": lambda x: built.twice(x, 3),
        "one_short": lambda x: built.twice(x, -1),
    },
)
def twice():
    return torch.randn(100_001)


@gpubench.op(reference=torch.exp, candidates=torch.exp)
def too_large():
    return torch.randn(1 << 40)
