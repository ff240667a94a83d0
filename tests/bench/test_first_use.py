"""The count of what a chat's first uses cost."""

import pytest

from bench import first_use
from mlx_steelkit.runtime import budget

pytest.importorskip("mlx_lm")


def test_the_count_sees_what_a_timing_spends(monkeypatch):
    monkeypatch.setattr(first_use, "CHAT", (2048,))
    monkeypatch.setattr(first_use, "ANSWER", 0)
    spent = first_use.chat("m3-max", layers=1)
    assert spent.kernels == 3 and spent.timings >= 3 and not spent.misses("m3-max")
    monkeypatch.setattr(budget, "_CORE_FLOPS", 1e12)
    assert first_use.chat("m3-max", layers=1).misses("m3-max") == ["flops"]


def test_the_count_follows_decoding_too(monkeypatch):
    monkeypatch.setattr(first_use, "CHAT", (2,))
    monkeypatch.setattr(first_use, "ANSWER", 8)
    kernels = " ".join(body for _, body in first_use.chat("m3-max", layers=1).sources)
    assert "rope" in kernels.lower()
