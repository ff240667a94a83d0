"""The benchmark of what a new prompt length costs."""

import pytest

from bench import tracing
from mlx_steelkit.fuser.rewrite import Rewritten

pytest.importorskip("mlx_lm")

CONFIG = tracing.CONFIGS["Llama-3-8B"] | {"num_hidden_layers": 2}


@pytest.mark.parametrize("way", tracing.WAYS.values(), ids=tracing.WAYS)
def test_the_cost_is_that_of_the_graphs_that_were_rewritten(way, monkeypatch):
    rewritten, rewrite = [], Rewritten.__init__
    monkeypatch.setattr(Rewritten, "__init__", lambda *a: rewritten.append(1) or rewrite(*a))
    monkeypatch.setattr(tracing, "thread_time", lambda: len(rewritten) / 1e3)
    monkeypatch.setattr(tracing, "LENGTHS", [101])
    # A patched block has a graph on each side of attention, and all layers share the two.
    expected = 1 if way is tracing.sk.compile else 2
    assert tracing.milliseconds(CONFIG, way) == pytest.approx(expected)


def test_a_model_that_is_not_fused_fails():
    with pytest.raises(AssertionError, match="not fused"):
        tracing.milliseconds(CONFIG, lambda model: model)
