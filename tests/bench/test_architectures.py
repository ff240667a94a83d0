"""The sweep of mlx-lm's architectures passes what is right, and fails what is not."""

import pytest

from bench import architectures
from bench.support import small_models
from mlx_steelkit.fuser import primitives
from tests.support.language_models import needs_known_release

pytestmark = [needs_known_release, pytest.mark.sweep]


@pytest.mark.parametrize(
    "options", ["", "--compile", "--cache batch --bits 4", "--cache quantized"]
)
def test_it_counts_the_fusions(options, capsys):
    assert architectures.main(["--only", "^(mixtral|olmo)$", *options.split()]) == 0
    report = capsys.readouterr().out
    assert "1 of 1 keep their logits" in report and "| olmo | | Left out" in report
    assert "| attention | 1 |" in report and "| gated experts | 1 |" in report
    assert "gated MLP" not in report


def test_it_fails_a_wrong_fusion(monkeypatch, capsys):
    monkeypatch.setitem(primitives.REPLAYS, "Add", lambda _, x, y: x + 1.01 * y)
    assert architectures.main(["--only", "^olmo2$"]) == 1
    assert "These do not: olmo2" in capsys.readouterr().out


def test_its_tables_name_real_architectures():
    named = {*small_models._OWN, *small_models.LEFT_OUT, *architectures.IMPURE}
    assert named < set(small_models.architectures())
