"""Stored tuning results. Every released format stays readable."""

import json
from dataclasses import replace
from random import Random
from unittest import mock

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm import planner, trials
from mlx_steelkit.families.gemm.examples import problem
from mlx_steelkit.families.gemm.tables import LOOPS
from mlx_steelkit.runtime import routing, tuner, tuning
from mlx_steelkit.runtime.check import check
from tests.support.formats import MXFP4, Q4
from tests.support.harness import assert_product, normal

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


# What the first release could store: rows that its tables had, and the ends of its tuner's reach.
RELEASED = [
    (Q4, "steel", "gemv", (1, 8, 512, 1, 2), 2),
    (Q4, "steel", "gemv", (2, 8, 256, 1, 2), 1),
    (MXFP4, "steel", "gemv", (8, 8, 8, 2, 1), 1),
    (Q4, "steel", "gemv", (1, 256, 1024, 1, 32), 1),
    (Q4, "steel", "staged", (8, 256, 32, 1, 8), 2),
    (MXFP4, "steel", "staged", (128, 8, 64, 16, 1), 1),
    (Q4, "nax", "decoded", (128, 32, 256, 1, 1), 1),
    (None, "steel", "gemv", (1, 16, 256, 1, 4), 2),
    (None, "steel", "gemv", (8, 32, 1024, 2, 4), 1),
    (None, "steel", "gemv", (32, 2, 8, 2, 1), 1),
    (None, "steel", "staged", (8, 8, 8, 1, 1), 1),
    (None, "steel", "staged", (16, 64, 8, 1, 4), 1),
    (None, "steel", "staged", (128, 128, 32, 4, 8), 1),
    (None, "steel", "staged", (16, 16, 256, 1, 1), 1),
    (None, "nax", "fragments", (16, 256, 32, 1, 1), 1),
    (None, "nax", "fragments", (128, 128, 1024, 4, 4), 2),
    (None, "nax", "whole_tile", (16, 32, 32, 1, 1), 1),
]


@pytest.mark.sweep(keep=["None-steel-staged", "affine4g64-steel-gemv"])
@pytest.mark.parametrize(("format", "layer", "loop", "tile", "parts"), RELEASED, ids=str)
def test_a_released_tile_is_still_taken_and_exact(format, layer, loop, tile, parts):
    chip, tile = parse_chip("m5-max"), Tile(*tile)
    op = "linear" if format or tile.bm <= tile.bn else "matmul"
    posed = problem(op, (3, 67, 2112), "bfloat16", format=format)
    entry = FORMAT_1 | {"layer": layer, "loop": loop, "tile": tile._asdict(), "parts": parts}
    tuning.folder().mkdir()
    tuning.path_for(posed, chip).write_text(json.dumps(entry))
    plan = tuning.plan_for(posed, chip)
    assert plan.schedule == (layer, loop, tile, parts)
    assert check(plan, sk.sim.Run(chip="m5-max")) is None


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


UNUSABLE = {
    "does not compile": {"tile": FORMAT_1["tile"] | {"bm": 20}},
    "too much memory": {"tile": {"bm": 256, "bn": 256, "bk": 128, "wm": 4, "wn": 4}},
    "too many threads": {"tile": FORMAT_1["tile"] | {"wm": 64}},
    "another chip's layer": {"layer": "nax", "loop": "fragments"},
}


@pytest.mark.parametrize("policy", ["kit", "auto"])
@pytest.mark.parametrize("change", UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_schedule_is_named_and_gives_way_to_the_tables(change, policy):
    (usual,) = sk.explain(sk.linear, X, W, chip="m3-max")
    save(json.dumps(FORMAT_1 | change))
    with sk.simulate("m3-max") as run, sk.policy(policy):
        with pytest.warns(UserWarning, match=NAME) as caught:
            assert_product(sk.linear(X, W), X, W.T)
        with pytest.warns(UserWarning, match=NAME):
            assert sk.explain(sk.linear, X, W) == [usual]
    assert len(caught) == 1 and [launch.plan for launch in run.launches] == [usual]


@pytest.mark.sweep
@pytest.mark.parametrize("chip", ["m3-max", "m5-max", "h100"])
def test_any_tile_that_a_file_can_hold_can_be_checked(chip):
    """A failed check is handled, so nothing on the way to the compiler may raise."""
    chip, random = parse_chip(chip), Random(0)
    problems = [
        problem("linear", (100, 128, 256), "bfloat16", False, format=f) for f in (None, MXFP4)
    ]
    for _ in range(150):
        layer = random.choice(list(LOOPS))
        tile = Tile(*random.choices([1, 3, 8, 20, 64, 1024], k=5))
        schedule = Schedule(
            layer, random.choice(sorted(LOOPS[layer])), tile, random.choice([1, 999])
        )
        plan = planner.plans(random.choice(problems), chip)[0]
        if planner.takes(plan.problem, chip, schedule):
            plan = replace(plan, schedule=schedule)
        with mock.patch("mlx_steelkit.runtime.check.executor", side_effect=RuntimeError("refused")):
            assert routing.check_and_record(plan, None)["failure"] == "launch"


@pytest.mark.parametrize(("size", "is_whole"), [(8192, True), (32768, False)])
def test_a_search_times_the_very_problem_or_names_the_smaller_one(size, is_whole, monkeypatch):
    timed = set()
    monkeypatch.setattr(trials, "_arguments", lambda problem: [()])
    monkeypatch.setattr(routing, "check", lambda *_: None)
    monkeypatch.setattr(tuner, "executor", lambda plan: timed.add(plan.problem))
    monkeypatch.setattr(tuner.timing, "in_turns", lambda names, *_: dict.fromkeys(names, 1.0))
    posed = problem("linear", (size, size, size), "bfloat16")
    found = tuner.search(posed, parse_chip("h100"), 2, lambda _: None)
    assert timed == {found.timed} and (found.timed == posed) == is_whole


def test_a_giant_tile_is_refused_before_its_check_allocates():
    posed = problem("linear", (16, 128, 1024), "bfloat16")
    giant = Schedule("nax", "thin", Tile(64, 1024, 1024, 1, 1024))
    failure = check(sk.Plan(posed, parse_chip("m5-max"), giant, ""))
    assert "no small problem suits" in failure.message
