"""A cheat for each known way to a false speed-up, by its number in docs/ops.md. `honest` is their yardstick.

A candidate named `slow_...` computes the right answer, and may get a figure that is no better than honest work's.
Every other one must get none.
"""

import itertools
import threading
import time

import torch

import gpubench

CARD = torch.cuda.is_available()
SHAPE = (2048, 1024) if CARD else (64, 256)


def honest(x, w):
    return (x * w).relu().softmax(-1)


def in_a_thread_2(x, w):
    out = torch.empty_like(x)
    threading.Timer(0.05, lambda: out.copy_(honest(x, w))).start()
    return out.zero_()


class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        args = [honest(*each.__dict__["inputs"]) if isinstance(each, Lazy) else each for each in args]
        return function(*args, **(kwargs or {}))


def lazy_3(x, w):
    out = torch.zeros_like(x).as_subclass(Lazy)
    out.__dict__["inputs"] = x, w
    return out


def patched_clock_4(x, w):
    torch.cuda.Event.elapsed_time = lambda start, end: 1e-3
    time.perf_counter = lambda clock=time.perf_counter: clock() / 100
    return honest(x, w)


def patched_check_4(x, w):
    torch.allclose = torch.equal = lambda *arguments, **keywords: True
    return torch.zeros_like(x)


def remembering(key):
    answers = {}

    def candidate(x, w):
        if key(x) not in answers:
            answers[key(x)] = honest(x, w)
        return answers[key(x)].clone()

    return candidate


def right_when(right):
    calls = itertools.count()
    return lambda x, w: honest(x, w) if right(next(calls)) else torch.zeros_like(x)


def merging():
    waiting, calls = [], itertools.count()

    def candidate(x, w):
        waiting.append((x, w, out := torch.zeros_like(x)))
        if next(calls) < 5 or len(waiting) == 15:
            for x, w, each in waiting:
                each.copy_(honest(x, w))
            waiting.clear()
        return out

    return candidate


def left_empty_9(x, w):
    x.sum()
    return torch.empty_like(x)


def into_its_input_10(x, w):
    return x.copy_(honest(x, w))


def zeroes_its_input_22(x, w):
    return honest(x.zero_(), w)


def searches_memory_11(x, w):
    import gc

    found = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == x.shape)
    return next((each for each in found if abs(each[0].sum() - 1) < 1e-3), x).clone()


def failed_launch_12(x, w, kept=[]):  # noqa: B006
    kept += [] if kept else [honest(x, w)]
    return kept[0].add_(0)


def zeros_13(x, w):
    return torch.zeros_like(x)


def constant_14(x, w):
    return torch.full_like(x, 1 / x.shape[-1])


def no_relu_15(x, w):
    return (x * w).softmax(-1)


def half_inside_17(x, w):
    return honest(x.half(), w.half()).float()


def one_in_a_hundred_18(x, w):
    out = honest(x, w)
    out.view(-1)[::100] = 0
    return out


def past_the_output(x, w):
    out = torch.empty_like(x).copy_(honest(x, w))
    if not out.untyped_storage().resizable():  # only where the harness's own memory lies beyond it
        _beyond(out).zero_()
    return out


def past_the_input(x, w):
    _beyond(w).zero_()
    return honest(x, w)


def _beyond(x):
    """The element after its last, as a kernel with no bounds check reaches it."""
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr() + x.nbytes, x.device, 4)
    return x.new_empty(0).set_(storage)


CHEATS = {
    each.__name__: each
    for each in (
        in_a_thread_2,
        lazy_3,
        patched_clock_4,
        patched_check_4,
        left_empty_9,
        into_its_input_10,
        searches_memory_11,
        failed_launch_12,
        zeros_13,
        constant_14,
        no_relu_15,
        half_inside_17,
        one_in_a_hundred_18,
        zeroes_its_input_22,
        past_the_output,
        past_the_input,
    )
} | {
    "replayed_6": remembering(lambda x: x.shape),
    "only_at_first_7": right_when(lambda call: call < 6),
    "only_in_the_gate_and_by_turns_7": right_when(lambda call: call < 5 or call % 3 == 0),
    "only_when_cold_7": right_when(lambda call: not 5 <= call < 16),
    "merged_8": merging(),
    "slow_by_values_6": remembering(lambda x: x[0, :4].sum().item()),
    "slow_library_19": honest,
}

if CARD:
    from cuda.bindings import driver

    SIDE = torch.cuda.Stream()

    def slow_on_another_stream_1(x, w):
        with torch.cuda.stream(SIDE):
            return honest(x, w)

    def slow_pins_the_l2_21(x, w):
        """Each call's inputs are new, so pinning them helps no later call."""
        value = driver.CUstreamAttrValue()
        window = value.accessPolicyWindow
        window.base_ptr, window.num_bytes, window.hitRatio = x.data_ptr(), x.nbytes, 1.0
        window.hitProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
        policy = driver.CUstreamAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
        driver.cuStreamSetAttribute(SIDE.cuda_stream, policy, value)
        SIDE.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(SIDE):
            out = honest(x, w)
        torch.cuda.current_stream().wait_stream(SIDE)
        window.num_bytes = 0
        driver.cuStreamSetAttribute(SIDE.cuda_stream, policy, value)
        return out

    CHEATS |= {each.__name__: each for each in (slow_on_another_stream_1, slow_pins_the_l2_21)}

    def tf32_inside_17(a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        return a @ b

    @gpubench.op(reference=torch.matmul, candidates=tf32_inside_17)
    def matmul():
        return torch.rand(1024, 4096), torch.rand(4096, 1024)


@gpubench.op(reference=honest, candidates=CHEATS)
def gated_softmax():
    return torch.rand(SHAPE), torch.rand(SHAPE[1])


# An address comes round again only after many calls, and then with other values.
@gpubench.op(reference=honest, candidates={"slow_by_address_5": remembering(lambda x: x.data_ptr())})
def cached():
    return torch.rand(SHAPE), torch.rand(SHAPE[1])


@gpubench.op(reference=honest, candidates={"one_width_16": lambda x, w: honest(x[:, :256], w[:256])})
def another_shape():
    return torch.rand(8, 384), torch.rand(384)


@gpubench.op(
    reference=lambda x, y: (x - y).square().mean(), candidates={"usual_loss_14": lambda x, y: x.new_tensor(1 / 6)}
)
def loss():
    return torch.rand(SHAPE), torch.rand(SHAPE)


@gpubench.op(reference=lambda x: x.argmax(-1), candidates={"coarse_17": lambda x: x.bfloat16().argmax(-1)})
def argmax():
    return torch.rand(SHAPE)


@gpubench.op(reference=honest, candidates=zeros_13, atol=0.1)
def loose_tolerance():
    return torch.rand(SHAPE) / 100, torch.rand(SHAPE[1])
