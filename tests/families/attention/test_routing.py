"""Attention's arguments, its stock route, and what happens at a kernel's first use."""

import threading
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import planner, samples, stock
from mlx_steelkit.runtime import budget, routing, timing
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.check import Failure, check
from mlx_steelkit.runtime.plan import footprint
from tests.support.attention_cases import (
    BOOLEAN,
    CAPPED,
    EVERYTHING,
    MASKED,
    PLAIN,
    Q4,
    QUANTIZED,
    WITH_LSE,
    arguments,
    each_layer,
    form,
    laid_out,
    on_stock,
    sized,
)
from tests.support.attention_reference import Reference
from tests.support.formats import MXFP4, wide
from tests.support.harness import GPU, needs_gpu, normal
from tests.support.machines import a_mac

attend = sk.scaled_dot_product_attention
FORMS = {
    "plain": PLAIN,
    "lse": WITH_LSE,
    "boolean mask, sinks": MASKED,
    "added mask": replace(PLAIN, mask="bfloat16"),
    "softcap": CAPPED,
    "every option": EVERYTHING,
    "extra dims": replace(PLAIN, extra_dim=16),
    "odd dims": form("float16", 57, 63),
    "4 bits": QUANTIZED,
    "1 bit, sinks": replace(QUANTIZED, key_format=Format("affine", 1, 64), sinks=True),
    "mxfp4, mask": replace(BOOLEAN, value_format=MXFP4, has_lse=False),
}


@pytest.mark.parametrize("where", ["default", pytest.param("gpu", marks=needs_gpu)])
@pytest.mark.parametrize("problem", FORMS.values(), ids=FORMS)
def test_stock(problem, where):
    for sizes, window in [((2, 4, 2, 1, 37), 0), ((1, 2, 1, 40, 21), 9), ((2, 2, 2, 5, 70), 30)]:
        given = arguments(sized(problem, *sizes, causal=True, window=window))
        with on_stock() as plans:
            result = attend(**given, return_lse=problem.has_lse)
        Reference(**given, plans=plans).check(result)


@pytest.mark.parametrize("where", ["default", pytest.param("gpu", marks=needs_gpu)])
def test_stock_reads_a_partly_filled_quantized_cache(where):
    given = arguments(sized(form("bfloat16", 128, key_format=Q4, value_format=Q4), 1, 8, 2, 1, 128))
    sliced = {name: laid_out(x, "cache slice") if name != "q" else x for name, x in given.items()}
    with on_stock() as plans:
        result = attend(**sliced)
    Reference(**given, plans=plans).check(result)


def test_where_mlx_has_the_op_stock_is_that_op():
    given = arguments(sized(PLAIN, 2, 4, 2, 9, 37, causal=True, window=5, sinks=True))
    with sk.policy("stock"):
        assert mx.array_equal(attend(**given), mx.fast.scaled_dot_product_attention(**given))


@pytest.mark.parametrize("axis", ["batch", "queries", "keys", "value_dim"])
def test_empty_arrays_need_no_kernel(axis):
    problem = replace(sized(WITH_LSE, 2, 2, 1, 3, 5), **{axis: 0})
    with sk.simulate() as run:
        out, lse = attend(**arguments(problem), return_lse=True)
    assert out.shape == (problem.batch, 2, problem.queries, problem.value_dim)
    assert lse.shape == out.shape[:3] and not wide(out).any() and not run.launches
    assert axis != "keys" or (wide(lse) == -np.inf).all()


def test_mixed_dtypes_promote_and_extra_dims_of_no_width_are_nothing():
    given = arguments(sized(PLAIN, 1, 2, 1, 9, 20))
    nothing = tuple(given[role][..., :0] for role in "qk")
    with sk.simulate():
        result = attend(**given | {"k": given["k"].astype(mx.float32)}, qk_extra=nothing)
    Reference(**given | {role: given[role].astype(mx.float32) for role in "qkv"}).check(result)


def test_a_dim_that_no_kernel_takes_is_stocks_or_is_refused():
    given = arguments(sized(form("float16", 640), 1, 1, 1, 2, 5))
    with sk.simulate() as run:
        with pytest.raises(sk.UnsupportedError, match="head dims"):
            attend(**given)
        with sk.policy("auto"):
            plans, result = sk.explain(attend, **given), attend(**given)
    assert not run.launches
    Reference(**given, plans=plans).check(result)


Q, K = mx.ones((1, 4, 3, 64), mx.float16), mx.ones((1, 2, 5, 64), mx.float16)
CODED = sk.Quantized(*mx.quantize(K), 64, 4)


@pytest.mark.parametrize("policy", ["kit", "stock"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "q must have four axes"),
        ({"q": [1.0]}, TypeError, "q must be an mx.array, not list"),
        ({"k": tuple(CODED[:3])}, TypeError, "k must be an mx.array, not tuple"),
        ({"q": Q[:, :3]}, ValueError, "multiple of k's"),
        ({"q": Q[..., :8]}, ValueError, "one head dim, not 8 and 64"),
        ({"v": K[:, :, :4]}, ValueError, "same heads and length"),
        ({"k": mx.tile(K, (2, 1, 1, 1))}, ValueError, "one batch size"),
        (dict.fromkeys("qkv", K.astype(mx.int32)), ValueError, "floating-point dtype, not int32"),
        ({"k": CODED._replace(bits=8)}, ValueError, "k.scales|not whole groups"),
        ({"k": CODED._replace(global_scale=mx.array(1.0))}, ValueError, "global_scale"),
        ({"mask": "{causal}"}, ValueError, "not '{causal}'"),
        ({"mask": [True]}, TypeError, "mask must be an mx.array"),
        ({"mask": mx.ones((3, 4), mx.bool_)}, ValueError, r"broadcast to \(1, 4, 3, 5\)"),
        ({"mask": mx.ones((3, 5))}, ValueError, "float32, which float16 cannot hold"),
        ({"sinks": mx.ones(2, mx.float16)}, ValueError, r"in shape \(4,\)"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"window_size": 0}, ValueError, "window_size must be positive"),
        ({"window_size": 2.0}, TypeError, "window_size must be an int"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": np.nan}, ValueError, "softcap must be positive"),
        ({"qk_extra": Q}, TypeError, "pair of arrays"),
        ({"qk_extra": (Q, K[..., :8])}, ValueError, r"qk_extra\[1\] must have"),
    ],
)
def test_bad_arguments(policy, change, error, message):
    with sk.simulate(), sk.policy(policy), pytest.raises(error, match=message):
        attend(**{"q": Q, "k": K, "v": K, "scale": 1} | change)


def test_force_fused_refuses_to_store_scores():
    with sk.policy("stock"), pytest.raises(ValueError, match="force_fused"):
        attend(Q, K, K, scale=1, softcap=2, force_fused=True)
    with sk.simulate() as run:
        attend(Q, K, K, scale=mx.array(1.0), softcap=2, force_fused=True)
    assert len(run.launches) == 1


def test_a_cpu_stream_takes_stock():
    with sk.policy("auto"):
        (plan,) = sk.explain(attend, Q, K, K, scale=1, stream=mx.cpu)
    assert plan.layer == "stock"


def test_a_call_from_another_thread():
    found = []

    def work():
        with sk.simulate():
            found.append(attend(*mx.ones((3, 1, 1, 9, 64), mx.bfloat16), scale=0.5).tolist())

    for _ in range(2):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert np.array_equal(found, np.ones((2, 1, 1, 9, 64)))


CHECKED = {
    "plain": sized(PLAIN, 1, 2, 1, 200, 200),
    "every option": sized(EVERYTHING, 1, 2, 1, 200, 200),
    "4-bit decoding": sized(QUANTIZED, 1, 8, 2, 1, 8192),
    "dQ": sized(WITH_LSE, 1, 2, 1, 200, 200, goal="queries"),
    "dK and dV": sized(WITH_LSE, 1, 2, 1, 200, 200, goal="keys"),
}


@pytest.mark.sweep(keep=["plain-m3-max"])
@each_layer
@pytest.mark.parametrize("problem", CHECKED.values(), ids=CHECKED)
def test_the_first_use_check_passes_a_kernel_and_fails_a_wrong_one(target, problem, monkeypatch):
    plan, run = planner.plans(problem, target.chip)[0], None if target is GPU else sim.Run()
    assert check(plan, run) is None

    def with_a_wider_window(plan, *args, **kwargs):
        wrong = replace(plan.problem, window=plan.problem.window and plan.problem.window + 1)
        return executor(replace(plan, problem=wrong), *args, **kwargs)

    monkeypatch.setattr("mlx_steelkit.runtime.check.executor", with_a_wider_window)
    assert check(plan, run).kind == "result"


def first_plan(problem, chip="m3-max"):
    return planner.plans(problem, parse_chip(chip))[0]


def test_auto_steps_down_from_a_kernel_that_fails(monkeypatch):
    def fails_on_nax(plan, run):
        return Failure("result", "made up") if plan.layer == "nax" else None

    monkeypatch.setattr(routing, "check", fails_on_nax)
    given = arguments(sized(PLAIN, 1, 2, 1, 65, 70))
    with sk.simulate("m5-max") as run, sk.policy("auto"), pytest.warns(sk.FallbackWarning):
        result = attend(**given)
    assert [launch.plan.layer for launch in run.launches] == ["steel"]
    Reference(**given).check(result)


@pytest.mark.parametrize("problem", FORMS.values(), ids=FORMS)
def test_a_timing_fits_its_budget_and_stock_takes_its_operands(problem):
    giant = sized(problem, 8, 32, 8, 2**17, 2**17)
    small = samples.bounded(first_plan(giant))
    assert footprint(small) + samples.scratch(small) <= budget.MEMORY
    plan = first_plan(sized(problem, 1, 2, 1, 9, 20))
    (plan,), (operands,), _ = samples.trial(plan)
    assert np.isfinite(wide(executor(plan.as_stock(""))(*operands)[0])).all()


@pytest.mark.parametrize(("dim", "is_fused"), [(128, True), (192, False), (256, False)])
def test_a_timing_counts_the_scores_where_mlx_fuses_only_if_forced(dim, is_fused, monkeypatch):
    def as_on_metal(
        q, k, v, force_fused=False, unfused=mx.fast.scaled_dot_product_attention, **how
    ):
        return q + 0 if force_fused or q.shape[3] <= 128 else unfused(q, k, v, **how)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", as_on_metal)
    monkeypatch.setattr(stock, "_is_fused", stock._is_fused.__wrapped__)
    problem = sized(form("bfloat16", dim), 1, 16, 8, 2048, 8192, causal=True)
    with a_mac():
        small = samples.bounded(first_plan(problem))
    scores = small.heads * small.queries * small.keys
    assert small == problem if is_fused else 12 * scores <= budget.MEMORY


def test_a_timing_makes_no_more_calls_at_once_than_their_scores_have_room_for(monkeypatch):
    calls = []

    def contestant(q, *_):
        calls.append(q)
        return q

    problem = sized(CAPPED, 1, 2, 1, 2048, 8192)
    plan = first_plan(problem, "h100")
    assert samples.scratch(problem) > budget.MEMORY / 2
    monkeypatch.setattr(routing, "executor", lambda _: contestant)
    monkeypatch.setattr(timing, "_FEWEST_ROUNDS", 99)
    routing._race(plan)
    assert len(calls) == 2 * 8


@pytest.mark.gpu
@needs_gpu[1]
@pytest.mark.filterwarnings("error::mlx_steelkit.FallbackWarning")
def test_auto_times_both_passes_on_the_gpu():
    q, k = normal((1, 8, 1024, 64), mx.bfloat16), normal((1, 2, 1024, 64), mx.bfloat16, 1)
    step = mx.grad(lambda q: attend(q, k, k, scale=0.1, mask="causal", softcap=9.0).sum())
    with sk.policy("auto"):
        assert mx.isfinite(step(q)).all()
        (plan,) = sk.explain(attend, q, k, k, scale=0.1, mask="causal", softcap=9.0)
    assert "kit" in plan.reason and " us" in plan.reason


@pytest.mark.sweep
@pytest.mark.parametrize(("stock_us", "launches"), [(215, 0), (225, 3)])
def test_a_traced_call_goes_by_the_time_of_both_passes(stock_us, launches, monkeypatch):
    """The kit wins each pass alone, but stock's backward time includes its forward pass."""
    monkeypatch.setattr(routing, "_race", lambda *_: {"kit_us": 10, "stock_us": stock_us})
    q, k = normal((1, 2, 70, 64), mx.bfloat16), normal((1, 1, 70, 64), mx.bfloat16, 1)
    step = mx.grad(lambda q: attend(q, k, k, scale=0.1, mask="causal").astype(mx.float32).sum())
    with a_mac(checked=False), sk.policy("auto"):
        first = wide(step(q))
        with sim.Run(checked=False) as run:
            np.testing.assert_allclose(wide(step(q)), first, atol=2**-6 * abs(first).max())
            assert min(len(run.launches), 3) == launches
            before = len(run.launches)
            attend(q, k, k, scale=0.1, mask="causal")
            assert len(run.launches) > before


@pytest.mark.sweep
def test_a_backward_timing_keeps_little_though_mlx_frees_nothing(monkeypatch):
    """It runs inside the gradient rule."""
    monkeypatch.setattr(budget, "MEMORY", most := 2**23)
    monkeypatch.setattr(routing, "check", lambda *_: None)
    q, k = normal((1, 2, 512, 64), mx.bfloat16), normal((1, 1, 512, 64), mx.bfloat16, 1)
    in_turns, peaks = timing.in_turns, []

    def measured(*arguments, **options):
        mx.synchronize(), mx.reset_peak_memory()
        before = mx.get_active_memory()
        times = in_turns(*arguments, **options, rounds=1)
        peaks.append(mx.get_peak_memory() - before)
        return dict(zip(times, (1e-6, 1.0), strict=True))

    monkeypatch.setattr(timing, "in_turns", measured)
    with a_mac(checked=False), sk.policy("auto"):
        mx.grad(lambda q: attend(q, k, k, scale=0.1, mask="causal", softcap=9.0).sum())(q)
    assert len(peaks) == 2 and most / 16 < peaks[1] <= most
