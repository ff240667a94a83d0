"""`steelkit tune`, and the tiles that it tries."""

from unittest import mock

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import FORMATS
from mlx_steelkit.families.gemm import examples, planner, schedules
from mlx_steelkit.families.gemm.tables import QUANTIZED_LOOPS
from mlx_steelkit.integrations import models
from mlx_steelkit.runtime import tuning
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.harness import assert_product, normal
from tests.support.machines import a_mac, clock


@pytest.mark.sweep
def test_tune_searches_quantized_kernels(steelkit):
    """Each candidate passes its check, and is a little faster than the last."""
    line = "linear 12x40x128 --bits 4"
    with a_mac() as run, clock(lambda name: 1e-6 if name in ("new", "winner_us") else 2e-6):
        default = steelkit(f"explain {line} --json")
        (result,) = steelkit(f"tune --op {line} --budget 2 --json")["results"]
        tuned = steelkit(f"explain {line} --json")
    assert result["file"].endswith("affine4g64.json") and "tuned" in tuned["reason"]
    assert (tuned["tile"], tuned["parts"]) == (result["tile"], result["parts"])
    assert (tuned["tile"], tuned["parts"]) != (default["tile"], default["parts"])
    assert any("affine4g64" in launch.kernel for launch in run.launches)


@pytest.mark.parametrize(
    ("chip", "size", "refused", "allowed"),
    [
        ("m3-max", (512, 4096), (64, 64, 16, 2, 2), (64, 64, 64, 2, 2)),
        ("m3-max", (1, 4096), (1, 4, 1024, 1, 2), (1, 16, 1024, 1, 2)),
        ("m5-max", (512, 4096), (64, 32, 64, 2, 2), (64, 64, 128, 2, 2)),
        ("h100", (16, 16384), (16, 128, 512, 1, 16), (16, 64, 512, 1, 4)),
        ("h100", (16, 14336), (16, 56, 512, 1, 8), (16, 112, 1024, 1, 8)),
    ],
)
def test_the_tuner_offers_tiles_that_decode(chip, size, refused, allowed):
    problem = examples.problem("linear", (*size, 4096), "bfloat16", format=FORMATS[0])
    plans = planner.plans(problem, parse_chip(chip))
    tiles = [schedule.tile for schedule in schedules.neighbours(plans[0])]
    assert allowed in tiles and refused not in tiles
    starts = {start[:2] for start in schedules.starting_points(plans)}
    layers = planner.layers(problem, parse_chip(chip))
    loops = {(layer, loop) for layer in layers for loop in QUANTIZED_LOOPS[layer]}
    loops -= {("nax", "block_scaled")}  # it takes no affine weights
    for_few_rows = {("steel", "gemv"), ("steel", "fragments")}
    assert starts == (loops if size[0] == 1 else loops - for_few_rows)


def test_the_tuner_offers_only_tiles_that_hoppers_decoding_pipeline_has():
    def offered(op, sizes):
        problem = examples.problem(op, sizes, "bfloat16", format=FORMATS[0])
        (plan,) = planner.plans(problem, parse_chip("h100"))
        return {each.tile for each in schedules.neighbours(plan)}

    tiles = offered("linear", (32, 4096, 4096))
    assert (32, 64, 256, 1, 4) in tiles and (32, 128, 256, 1, 4) not in tiles
    assert {tile.bm for tile in offered("gather_qmm", (8, 1024, 768, 2048))} == {160}


@pytest.mark.sweep
def test_tune_stores_a_winner_that_calls_then_use(steelkit):
    """On this pretend Mac, time is the number of threadgroup barriers."""

    def barriers(functions, arguments, *_):
        seconds = {}
        for name, function in functions.items():
            run.launches.clear()
            function(*arguments[0])
            seconds[name] = 1e-6 * sum(launch.counters.barriers for launch in run.launches)
        return seconds

    x, w = normal((100, 64), mx.bfloat16), normal((100, 64), mx.bfloat16, 1)
    with a_mac() as run, sk.policy("kit"):
        (default,) = sk.explain(sk.linear, x, w)
        with mock.patch("mlx_steelkit.runtime.timing.in_turns", barriers):
            (result,) = steelkit("tune 120x100x64 --budget 5 --json")["results"]
        assert result["winner_us"] < result["default_us"]
        assert_product(sk.linear(x, w), x, w.T)
        (plan,) = sk.explain(sk.linear, x, w)
    assert plan.tile._asdict() == result["tile"] and plan.tile != default.tile
    assert "tuned" in plan.reason


@pytest.mark.sweep
@pytest.mark.parametrize("line", ["linears 1x40x128", "linear 1x40x128 --norm"])
def test_tune_searches_kernels_with_a_norm(steelkit, line):
    with a_mac(checked=False), clock(lambda name: 1 + (name not in ("new", "winner_us"))):
        default = steelkit(f"explain {line} --json")
        (result,) = steelkit(f"tune --op {line} --budget 2 --json")["results"]
        tuned = steelkit(f"explain {line} --json")
    assert tuned["extras"] == ["norm"] and tuned["tile"] == result["tile"] != default["tile"]


def test_tune_keeps_the_default_when_nothing_is_faster(steelkit):
    with a_mac(), clock(lambda _: 1e-6):
        default = steelkit("explain linear 120x100x64 --json")
        (result,) = steelkit("tune 120x100x64 --budget 2 --json")["results"]
    assert result["tile"] == default["tile"]


def test_tune_stops_at_once_if_it_could_not_store(steelkit):
    tuning.folder().touch()
    forget_plans()
    with a_mac() as run:
        assert "cannot be stored" in steelkit("tune 120x100x64", status=1).err
    assert not run.launches


def test_tune_covers_every_product_of_a_patched_model(steelkit, model_folder):
    model = models.load_weights(model_folder)
    with a_mac(checked=False), clock(lambda _: 1e-6), sk.policy("kit"):
        steelkit("tune --rows 1,40 --budget 1 --model", model_folder)
        sk.patch(model)
        plans = [x for n in (1, 40) for x in sk.explain(model, mx.zeros((1, n), mx.int32))]
    products = [plan for plan in plans if "linear" in plan.op]
    assert {plan.op for plan in products} == {"linear", "linears", "gated_linear"}
    assert all("tuned" in plan.reason for plan in products)
