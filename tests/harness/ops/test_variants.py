import itertools

import pytest

from gpubench.harness.faults import Mismatch


def test_every_call_of_a_graph_is_checked(measure, monkeypatch):
    """A graph's figure is the mean of its calls. The CPU has no graphs, so the calls are only made as one would."""
    from gpubench.harness.ops.variants import Caller

    callers, variant = [], Caller.variant
    monkeypatch.setattr(Caller, "variant", lambda self, *rest: callers.append(self) or variant(self, *rest))
    measure("""
        @gpubench.op(reference=torch.exp, candidates=[lambda x: x.exp()])
        def exp():
            return torch.randn(64)
    """)
    for wrong in range(3):
        turns = itertools.count()
        callers[0]._reset(lambda x, turns=turns, wrong=wrong: x.exp() * (next(turns) != wrong), count=3)
        callers[0]._launch()
        with pytest.raises(Mismatch):
            callers[0]._check()
