"""Stored tuning results. Every released format stays readable."""

import json
import warnings

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from harness import assert_product, normal
from machines import a_mac, kit_wins
from mlx_steelkit.dispatch import tuning

# A file as format 1 stores it, name included. Never edit it: add the next format beside it.
NAME = "m3-max-bfloat16-weight-1x128x128x64.json"
FORMAT_1 = {
    "format": 1,
    "layer": "steel",
    "loop": "staged",
    "tile": {"bm": 32, "bn": 64, "bk": 32, "wm": 2, "wn": 2},
    "parts": 2,
    "measured": {"problem": "128x128x64 bfloat16", "winner_us": 20.0},
}
X, W = normal((100, 64), mx.bfloat16), normal((128, 64), mx.bfloat16, 1)


def save(text, encoding="utf-8"):
    tuning.folder().mkdir()
    (tuning.folder() / NAME).write_text(text, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_steers_its_size_class_on_its_chip(encoding):
    save(json.dumps(FORMAT_1), encoding)
    with sk.simulate("m3-max") as run:
        assert_product(sk.linear(X, W), X, W.T)
    plan = run.launches[0].plan
    assert (plan.tile, plan.parts) == ((32, 64, 32, 2, 2), 2)
    assert "tuned" not in sk.explain(sk.linear, X, W, chip="m4-max")[0].reason
    assert "tuned" not in sk.explain(sk.linear, X[:60], W, chip="m3-max")[0].reason


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"loop": 'staged>; #include "x"'},
        {"loop": "tma"},
        {"tile": FORMAT_1["tile"] | {"bm": "32, 1"}},
        {"tile": None},
        {"parts": 0},
    ],
    ids=str,
)
def test_a_file_that_cannot_be_read_is_named_and_kept(change):
    text = json.dumps(FORMAT_1 | change)
    save(text)
    with pytest.warns(UserWarning, match=NAME):
        (plan,) = sk.explain(sk.linear, X, W, chip="m3-max")
    assert "tuned" not in plan.reason

    tuning.store(plan.problem, plan.chip, plan.schedule, {})
    (kept,) = tuning.folder().glob("*.unread")
    assert kept.read_text() == text
    assert tuning.stored(plan.problem, plan.chip) == plan.schedule


def test_a_tuned_tile_that_does_not_compile_steps_down_to_the_tables():
    save(json.dumps(FORMAT_1 | {"tile": FORMAT_1["tile"] | {"bm": 20}}))
    with a_mac(), kit_wins(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_product(sk.linear(X, W), X, W.T)
        (plan,) = sk.explain(sk.linear, X, W)
    assert len(caught) == 1 and plan.layer == "steel" and plan.tile.bm != 20
