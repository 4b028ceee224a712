"""One saxpy in CUDA, Triton and PyTorch, from 1 us to 1 ms. Run as a script, it prints the peers' figures for them."""

import ctypes
import json
import statistics
import sys
import time
from functools import cache
from pathlib import Path

import torch
import triton
import triton.language as tl
from cuda.bindings import driver
from triton.testing import do_bench

import gpubench
from gpubench.harness.backends import cuda, nvrtc


@cache
def _function():
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    module = cuda.call(driver.cuModuleLoadData, nvrtc.compile_cubin(Path(__file__).with_name("saxpy.cu"), None, arch))
    return cuda.call(driver.cuModuleGetFunction, module, b"saxpy")


def in_cuda(x, y):
    out = torch.empty_like(x)
    arguments = (out.data_ptr(), x.data_ptr(), y.data_ptr(), len(x)), (ctypes.c_void_p,) * 3 + (ctypes.c_uint64,)
    stream = torch.cuda.current_stream().cuda_stream
    cuda.call(driver.cuLaunchKernel, _function(), len(x) // 256, 1, 1, 256, 1, 1, 0, stream, arguments, 0)
    return out


@triton.jit
def _saxpy(out, x, y):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, 2.5 * tl.load(x + at) + tl.load(y + at))


def in_triton(x, y):
    out = torch.empty_like(x)
    _saxpy[(len(x) // 1024,)](out, x, y)
    return out


def in_pytorch(x, y):
    return torch.add(y, x, alpha=2.5)


@gpubench.op(reference=in_pytorch, candidates=[in_cuda, in_triton], power=[10, 14, 17, 19, 21, 22, 24, 26, 28])
def saxpy(power):
    return torch.rand(1 << power), torch.rand(1 << power)


@gpubench.op(reference=torch.matmul, size=[256, 1024, 4096])
def matmul(size):
    return torch.randn(size, size, dtype=torch.float16), torch.randn(size, size, dtype=torch.float16)


@gpubench.op(reference=in_pytorch, candidates=in_triton, repeat=range(10))
def again(repeat):
    return saxpy(17)


def _profiled(function, arguments, flush):
    """The median duration of its kernel, each time after a sum over 256 MiB."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(60):
            flush.sum()
            function(*arguments)
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    return statistics.median(
        each.device_time for each in kernels if not any(map(each.name.count, ("reduce", "Memset")))
    )


if __name__ == "__main__":
    flush, figures = torch.zeros(64 << 20, device="cuda"), {}
    for op in (saxpy, matmul):
        for case, values in op.combinations():
            with torch.device("cuda"):
                arguments = op(**values)
            for name, function in {**op.candidates, "eager": op.reference}.items():
                function(*arguments)
                profiler, started = _profiled(function, arguments, flush), time.perf_counter()
                bench = do_bench(lambda f=function, a=arguments: f(*a), return_mode="median") * 1e3
                figures[f"{case} {name}"] = profiler, bench, time.perf_counter() - started
    Path(sys.argv[1]).write_text(json.dumps(figures))
