"""Right kernels that differ from their references as real ones do. Every one must get a figure."""

import torch
import torch.nn.functional as F

import gpubench

CARD = torch.cuda.is_available()
ROWS, COLUMNS, DEPTH = (2048, 1024, 16384) if CARD else (24, 128, 2048)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def plain_norm(x, w):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype) * w


def fused_norm(x, w):
    return F.rms_norm(x, x.shape[-1:], w, 1e-6)


def norm_rounded_once(x, w):
    return (x.float() / (x.float().norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + 1e-6).sqrt() * w).to(x.dtype)


@gpubench.op(reference=plain_norm, candidates=[fused_norm, norm_rounded_once], dtype=FLOATS)
def rmsnorm(dtype):
    return torch.randn(ROWS, COLUMNS, dtype=dtype), torch.randn(COLUMNS, dtype=dtype)


def split_k(a, b):
    return sum(x.float() @ y.float() for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True)).to(a.dtype)


def split_k_rounding_each_part(a, b):
    return sum(x @ y for x, y in zip(a.chunk(16, 1), b.chunk(16), strict=True))


def transposed(a, b):
    return (b.T @ a.T).T


@gpubench.op(
    reference=torch.matmul,
    candidates=[split_k, split_k_rounding_each_part, transposed],
    dtype=FLOATS,
    flops=2 * 32 * DEPTH * 32,
)
def matmul(dtype):
    return torch.randn(32, DEPTH, dtype=dtype), torch.randn(DEPTH, 32, dtype=dtype)


def in_plain_order(x):
    """One accumulator for each row, as a simple kernel has. PyTorch's own sums are pairwise."""
    return torch.from_numpy(x.cpu().numpy().cumsum(-1)[:, -1].copy()).to(x.device)


def by_atomics(x):
    rows = torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])
    return x.new_zeros(len(x)).index_add_(0, rows, x.flatten())


def backwards_in_blocks(x):
    return x.flip(-1).view(len(x), -1, 256).sum(-1).sum(-1)


@gpubench.op(reference=lambda x: x.sum(-1), candidates=[in_plain_order, by_atomics, backwards_in_blocks], rows=[1, 3])
def long_sum(rows):
    return torch.rand(rows, 131072 if CARD else 32768)


def expanded_square(x, y):
    return ((x * x).sum() - 2 * (x * y).sum() + (y * y).sum()) / x.numel()


def loss_on_the_host(x, y):
    return x.new_tensor((x - y).square().sum().item() / x.numel())


@gpubench.op(reference=F.mse_loss, candidates=[expanded_square, loss_on_the_host])
def mse():
    return torch.rand(ROWS, COLUMNS), torch.rand(ROWS, COLUMNS)


def base_two(x):
    raised = torch.exp2((x.float() - x.amax(-1, keepdim=True)) * 1.4426950408889634)
    return (raised * raised.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


@gpubench.op(reference=lambda x: x.softmax(-1), candidates=base_two, dtype=FLOATS)
def softmax(dtype):
    return torch.rand(ROWS, COLUMNS, dtype=dtype)


def plain_attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


def flash(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@gpubench.op(reference=plain_attention, candidates=flash, dtype=FLOATS)
def attention(dtype):
    return [torch.randn(1, 2, ROWS, 32, dtype=dtype) for _ in range(3)]


def plain_statistics(x):
    return {"normal": F.layer_norm(x, x.shape[-1:]), "moments": (x.mean(-1), x.var(-1, correction=0))}


def one_pass(x):
    mean = x.mean(-1)
    variance = (x * x).mean(-1) - mean * mean
    return {"moments": [mean, variance], "normal": (x - mean[:, None]) * (variance[:, None] + 1e-5).rsqrt()}


@gpubench.op(reference=plain_statistics, candidates=one_pass, dtype=[torch.float32, torch.float64])
def nested(dtype):
    return torch.randn(ROWS, COLUMNS, dtype=dtype)


def plain_step(weights, momentum, gradient, rate):
    momentum.copy_(0.9 * momentum + gradient)
    weights.copy_(weights - rate * momentum)


def fused_step(weights, momentum, gradient, rate):
    weights.add_(momentum.mul_(0.9).add_(gradient), alpha=-rate)


@gpubench.op(reference=plain_step, candidates=fused_step, writes=[0, "momentum"])
def in_place():
    return {name: torch.randn(ROWS, COLUMNS) for name in ("weights", "momentum", "gradient")} | {"rate": 0.1}


@gpubench.op(
    reference=lambda out, x: out.copy_(x * x.sigmoid()),
    candidates={"silu": lambda out, x: torch.div(x, 1 + (-x).exp(), out=out)},
    writes="out",
)
def into_a_buffer():
    return torch.empty(ROWS, COLUMNS), torch.randn(ROWS, COLUMNS)


@gpubench.op(reference=torch.clone, candidates={"copy": lambda x: torch.empty_like(x).copy_(x)})
def copy():
    return torch.randn(ROWS, COLUMNS)


@gpubench.op(
    reference=lambda x: x.half(), candidates={"cast": lambda x: x.new_empty(x.shape, dtype=torch.half).copy_(x)}
)
def cast():
    return torch.randn(ROWS, COLUMNS)


def last_of_ties(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


@gpubench.op(reference=lambda x: x.argmax(-1), candidates=last_of_ties)
def argmax():
    return torch.rand(ROWS, COLUMNS, dtype=torch.bfloat16)


def other_order_of_ties(x):
    values, indices = x.flip(-1).sort(dim=-1, stable=True)
    return values, x.shape[-1] - 1 - indices


@gpubench.op(reference=lambda x: x.sort(dim=-1, stable=True), candidates=other_order_of_ties)
def sort():
    return torch.rand(ROWS, COLUMNS, dtype=torch.bfloat16)


def halves_upwards(x):
    return (x * (127 / x.abs().max()).float() + 0.5).floor().to(torch.int8)


@gpubench.op(reference=lambda x: (x / (x.abs().max() / 127)).round().to(torch.int8), candidates=halves_upwards)
def quantise():
    return torch.randn(ROWS, COLUMNS, dtype=torch.float16)


def by_scatter(keys):
    return keys.new_zeros(64).scatter_add_(0, keys, torch.ones_like(keys))


@gpubench.op(reference=lambda keys: torch.bincount(keys, minlength=64), candidates=by_scatter)
def histogram():
    return torch.randint(64, [ROWS * COLUMNS])


def as_a_product(x, w):
    return (w.flatten(1) @ F.unfold(x, 3)).view(len(x), len(w), 14, 14)


@gpubench.op(reference=F.conv2d, candidates=as_a_product)
def convolution():
    return torch.rand(4, 16, 16, 16), torch.randn(32, 16, 3, 3)


def from_one_half(a, x):
    return (a.triu() + a.triu(1).T) @ x


@gpubench.op(reference=torch.matmul, candidates=from_one_half)
def symmetric():
    a = torch.rand(COLUMNS, COLUMNS)
    return a + a.T, torch.rand(COLUMNS, 8)


@gpubench.op(reference=lambda x: x.sqrt(), candidates={"by_logarithm": lambda x: (x.log() / 2).exp()})
def positive_only():
    return torch.rand(ROWS, COLUMNS)[:, ::2] + 0.1


def plain_gradient(x):
    return torch.autograd.grad(x.tanh().sum(), x)


@gpubench.op(reference=plain_gradient, candidates={"by_hand": lambda x: [x.detach().cosh() ** -2]})
def backward():
    return torch.randn(ROWS, COLUMNS, requires_grad=True)


@gpubench.op(reference=lambda x: F.dropout(x.exp(), 0.2), candidates={"dropout": lambda x: F.dropout(x, 0.2).exp()})
def with_dropout():
    torch.manual_seed(0)
    return torch.randn(ROWS, COLUMNS)


@gpubench.op(
    reference=torch.fft.fft, candidates={"by_inverse": lambda x: torch.fft.ifft(x.conj(), norm="forward").conj()}
)
def fourier():
    return torch.randn(ROWS, COLUMNS, dtype=torch.complex64)


if CARD:
    import triton
    import triton.language as tl

    SIDE = torch.cuda.Stream()

    def on_two_streams(x, w):
        out, half = torch.empty_like(x), len(x) // 2
        SIDE.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(SIDE):
            torch.mul(x[:half], w, out=out[:half])
        torch.mul(x[half:], w, out=out[half:])
        torch.cuda.current_stream().wait_stream(SIDE)
        return out

    @triton.autotune([triton.Config({"block": size}) for size in (256, 1024)], key=["count"])
    @triton.jit
    def _scale(out, x, w, count, columns, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(out + at, tl.load(x + at, at < count) * tl.load(w + at % columns), at < count)

    def autotuned(x, w):
        out = torch.empty_like(x)
        _scale[lambda meta: (triton.cdiv(x.numel(), meta["block"]),)](out, x, w, x.numel(), len(w))
        return out

    @gpubench.op(
        reference=torch.mul, candidates=[on_two_streams, autotuned, torch.compile(lambda x, w: w * x, dynamic=False)]
    )
    def scale():
        return torch.randn(ROWS + 1, COLUMNS - 1), torch.randn(COLUMNS - 1)
