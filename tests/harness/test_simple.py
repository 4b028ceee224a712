"""`kernel_case` against kernels that once got a figure which they had not earned."""

import numpy as np
import pytest

from gpubench.harness.backends import registry
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Context, Failure
from gpubench.harness.simple import kernel_case

SOURCE = """
KERNEL twice(GLOBAL f32* out, GLOBAL f32* x, u32 n, u32 way) {
    i32 i = global_id();
    if (i >= n && way != 1) return;          // 1 has no bounds check
    if (way == 2 && out[i] == out[i]) {      // 2 would keep an answer that it finds: make that show
        out[i] = -1.0f;
        return;
    }
    if (way == 3) x[i] *= 2.0f;              // 3 works in its input
    if (way == 4 && i == 0) x[-2] = 0.0f;
    out[i] = way == 3 || way == 5 ? x[i] : 2.0f * x[i];
}
"""
X = np.random.default_rng(1).random(250, np.float32)


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    context = Context(registry.choose().first.device, tmp_path_factory.mktemp("simple"))
    (context.folder / "kernel.cu").write_text(SOURCE)

    def run(way, expected=2 * X, **more):
        inputs = [X, np.uint32(len(X)), np.uint32(way)]
        trial = Trial(
            kernel_case(context, "kernel.cu", "twice", inputs=inputs, expected=expected, **more), Bench(context.device)
        )
        trial.gate()
        return next(trial.measure(Pace(0.001, 5, exact_samples=True)))

    return run


@pytest.mark.parametrize("way", [0, 2, 3])
def test_every_timed_call_finds_its_inputs_restored_and_its_output_poisoned(measure, way):
    row = measure(way)
    assert (row.reason, row.detail["launches"]) == (None, 5)
    assert row.detail["timer"] in ("cupti", "graph", "events")


@pytest.mark.parametrize(
    ("way", "words"), [(1, "24 bytes past the end of the output"), (4, "8 bytes before the start of inputs[0]")]
)
def test_a_write_outside_a_buffer_is_named(measure, way, words):
    assert words in measure(way).reason


@pytest.mark.parametrize(("tolerance", "decoy"), [({"atol": 2}, "zeros"), ({"rtol": 0.6}, "a copy of inputs")])
def test_a_tolerance_that_passes_a_decoy_gives_no_figure(measure, tolerance, decoy):
    with pytest.raises(Failure, match=f"it passes {decoy}"):
        measure(0, **tolerance)


def test_a_copy_kernel_keeps_its_figure(measure):
    assert measure(5, expected=X, rtol=1e-6).status == "ok"
