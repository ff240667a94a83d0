"""The endurance run notices what it is there to notice."""

import pytest

from bench import endurance
from mlx_steelkit.runtime import verdicts

pytest.importorskip("mlx_lm")


def test_it_sees_a_cache_with_no_limit_and_a_growing_heap():
    history = []
    for turn in range(endurance.ROUNDS):
        verdicts._known.update({f"{turn} {i}": {} for i in range(2000)})
        history.append(endurance.held())
    faults = "\n".join(endurance.growth(history, history[3::2], 40))
    assert "verdicts._known has no limit" in faults and "heap_blocks grew" in faults
    assert not list(endurance.growth(history[:1] * len(history), history[:1] * 2, 40))


@pytest.mark.sweep
def test_a_short_run_in_the_simulator(monkeypatch):
    monkeypatch.setitem(endurance.CONFIG, "num_hidden_layers", 1)
    assert endurance.endure(24, [2, 40], 4, "kit", "m3-max") == []
