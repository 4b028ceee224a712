"""The gate's test of itself, and what an op may declare."""

import sys
from types import SimpleNamespace

import pytest


def test_a_case_has_its_variants_and_their_figures(measure):
    rows = measure("""
        @gpubench.op(reference=torch.exp, candidates=[lambda x: x.exp()] * 2, bytes=lambda shape, dtype: 1000,
                     shape=[(2, 3)], dtype=torch.float16)
        def exp(shape, dtype):
            return torch.randn(shape, dtype=dtype)
    """)
    case = "exp shape=2x3 dtype=float16"
    assert [(*key, row.role) for key, row in rows.items()] == [
        (case, "lambda", "own"),
        (case, "lambda #2", "own"),
        (case, "eager", "competitor"),
    ]
    own, _, eager = rows.values()
    assert (own.unit, own.better, own.detail["timer"], len(own.samples)) == ("us", "lower", "host", 5)
    assert own.detail["speedup"] == pytest.approx(eager.value / own.value)
    assert (own.detail["rate"], own.detail["rate_unit"]) == (pytest.approx(1 / own.value), "GB/s")
    assert {"warm_us", "call_us", "kernels"} <= own.detail.keys()


@pytest.mark.parametrize(
    ("reference", "more", "status", "words"),
    [
        ("lambda x: x * 0", "", "skipped", "does not depend on its input"),
        ("lambda x: (x - x.mean(-1, True)).mean(-1)", "", "skipped", "it cannot be checked"),
        ("lambda x: x + 1e3 * torch.rand_like(x)", "", "skipped", "it cannot be checked"),
        ("lambda x: x * 1.001", "rtol=0.01", "failed", "it passes a copy of argument 0"),
        ("lambda x: x / 1e3 + 5", "rtol=0.01", "failed", "it passes the answer to other inputs"),
        ("lambda x: x.exp_()", "", "failed", "the reference is at fault: it wrote to argument 0"),
        ("lambda x: x.exp_()", "writes='y'", "failed", "`writes` names 'y'"),
        ("lambda x: None", "", "failed", "the reference gives no tensor"),
        ("lambda x: x.nothing", "", "failed", "mine.py, line 2)"),
        ("lambda x: x.cuda()", "", "skipped", "it needs a card"),
    ],
)
def test_an_op_that_proves_nothing_has_no_figure(measure, reference, more, status, words):
    rows = measure(
        f"@gpubench.op(reference=(f := {reference}), candidates=f, {more})\ndef a(): return torch.rand(9, 99)"
    )
    row, *baselines = sorted(rows.values(), key=lambda row: row.role != "own")
    assert row.status == status and words in row.reason
    assert any(each.value for each in baselines) == ("cannot be checked" in row.reason)


def test_what_a_check_cannot_tell_is_a_finding(measure):
    rows = measure("""
        @gpubench.op(reference=torch.exp, candidates=torch.exp, rtol=0.2)
        def loose(): return torch.rand(99) * 2

        @gpubench.op(reference=torch.exp, candidates=torch.exp)
        def tight(): return torch.rand(99)

        @gpubench.op(reference=torch.square, candidates=torch.square)
        def fixed(): return torch.arange(99)
    """)
    kinds = {
        case: [each.kind for each in row.findings if "baseline" not in each.text]
        for (case, _), row in rows.items()
        if row.role == "own"
    }
    assert kinds == {"loose": ["precision"], "tight": [], "fixed": ["same-inputs"]}


def test_an_op_may_keep_to_its_own_inputs(measure):
    text = "@gpubench.op(reference=lambda x: x.abs() * 2, candidates=lambda x: x + x{})\ndef a(): return torch.rand(99)"
    assert measure(text.format(", signed=False"))["a", "lambda"].status == "ok"


def test_a_mask_does_not_widen_the_tolerance_of_the_rest(measure):
    rows = measure("""
        def masked(x): return x.masked_fill(torch.ones_like(x).triu().bool(), -1e9)

        @gpubench.op(reference=masked, candidates={"off": lambda x: masked(x + 0.01)})
        def a(): return torch.randn(32, 32)
    """)
    assert rows["a", "off"].status == "failed"


PROBLEM = """
import torch
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(width, width), torch.nn.Dropout(0.5)
    def forward(self, x, scale):
        return self.dropout(self.linear(x)).relu() * scale
def get_init_inputs(): return [32]
def get_inputs(): return [torch.rand(ROWS, 32), 3.0]
ROWS = 8
"""


def test_a_folder_of_problems_gets_a_row_for_each_and_a_score(measure, tmp_path):
    from gpubench.harness.ops.pack import fast_p

    copy = PROBLEM.replace("Model", "ModelNew")
    files = {
        **{f"problems/level1/{number}_Problem.py": PROBLEM for number in (1, 2, 3, 4)},
        "problems/level1/10_Huge.py": PROBLEM + "ROWS = 1 << 40",
        "mine/level1/1_Problem.py": copy,
        "mine/level_1_problem_2_sample_0_kernel.py": copy.replace(".relu()", ""),
        "mine/3.py": "def broken(",
        "mine/10.py": copy,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    rows = measure(tmp_path / "problems", tmp_path / "mine")
    own = [(row.status, (row.reason or "")[:11]) for row in rows.values() if row.variant == "ModelNew"]
    assert [status for status, _ in own] == ["ok", "failed", "failed", "skipped", "skipped"]
    assert [reason for _, reason in own[2:]] == ["SyntaxError", "no candidat", "too little "]
    rows["level1/1_Problem", "ModelNew"].value = rows["level1/1_Problem", "eager"].value / 1.5
    scores = {row.case: row.value for row in fast_p({"level1/4_Problem"}, list(rows.values()))}
    assert scores == {"fast_0": 0.25, "fast_1": 0.25, "fast_2": 0}


def test_under_events_a_call_that_runs_ahead_of_its_stream_gets_the_hosts_clock(measure, monkeypatch):
    from gpubench.harness.ops import bands
    from gpubench.harness.ops.queue import HostQueue

    seen = SimpleNamespace(early=None, inputs=None)

    def hold(queue, seconds):
        seen.early = seen.inputs().clone()

    def events(queue, launch, hold_s):
        launch()
        return 1e-9

    def guarded(self, *arguments, init=bands.Guarded.__init__):
        init(self, *arguments)
        seen.early, seen.inputs = None, lambda: self.arguments[0]

    monkeypatch.setattr(bands.Guarded, "__init__", guarded)
    for name, value in {"timers": ("events",), "hold": hold, "events": events}.items():
        monkeypatch.setattr(HostQueue, name, value)
    monkeypatch.setitem(sys.modules, "seen", seen)
    rows = measure("""
        import seen
        def ahead(x): return (x if seen.early is None else seen.early).exp()

        @gpubench.op(reference=torch.exp, candidates=[ahead, torch.exp])
        def a(): return torch.randn(99)
    """)
    ahead, right, _ = rows.values()
    assert (ahead.value, right.value) == pytest.approx((ahead.detail["call_us"], 1e-3))
    assert [each.kind for each in ahead.findings + right.findings] == ["timer"]
