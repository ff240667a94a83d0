"""Arguments for attention, made from a description of the problem.

Each dtype, dim and option costs a kernel to compile, and sizes, windows and strides cost none. So
the tests share a few forms, and vary the rest.
"""

import contextlib
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import gradients, route
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime import calls
from mlx_steelkit.runtime.context import Route, Session, routed
from tests.support.attention_reference import Reference
from tests.support.formats import exact_weight, wide
from tests.support.harness import GPU, M5, Target, needs_gpu, normal, on
from tests.support.strategies import Operand

Q4, Q8 = Format("affine", 4, 64), Format("affine", 8, 32)

every_layer = on("m3-max", *M5)
# For what no fragment layout can change.
each_layer = on("m3-max", "m5-max")
# An M5 decodes with the steel layer's kernels.
decoding_layers = on("m3-max")


def form(dtype, dim, value_dim=None, **options):
    """Its scale spreads the logits out, so that each row leans on a few keys."""
    options.setdefault("scale", 2 * (dim + options.get("extra_dim", 0)) ** -0.5)
    sizes = (1, 2, 1, 75, 101, dim, value_dim or dim)
    return Attention("scaled_dot_product_attention", *sizes, dtype, **options)


def sized(problem, batch, heads, kv_heads, queries, keys, **options):
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "queries": queries, "keys": keys}
    return replace(problem, **sizes, **options)


PLAIN = form("bfloat16", 64)
WITH_LSE = form("float16", 64, has_lse=True)
BOOLEAN = replace(WITH_LSE, mask="bool")
QUANTIZED = replace(PLAIN, key_format=Q4, value_format=Q4)
MASKED = form("float16", 192, 128, mask="bool", sinks=True)
CAPPED = form("bfloat16", 256, softcap=3.0, has_lse=True)
EVERYTHING = form(
    "float16", 72, 40, extra_dim=24, mask="float16", softcap=5.0, sinks=True, has_lse=True
)


def cache(shape, dtype, format, seed):
    """Decoded values are of about unit size, and exact in every dtype."""
    if format is None:
        return normal(shape, dtype, seed)
    coded = exact_weight(format, shape, seed)
    if format.is_affine:
        unit = 2.0 ** (2 - format.bits)
        coded = coded._replace(scales=unit * coded.scales, biases=unit * coded.biases)
    return coded.quantized(dtype)


def random_mask(shape, kind, seed=0):
    """It hides a third of the keys, and every key of some rows."""
    random = np.random.default_rng([seed, 2, *shape])
    seen = random.random(shape) > 1 / 3
    if len(shape) > 1:
        seen[..., 3::7, :] = False
    if kind == "bool":
        return mx.array(seen)
    added = np.where(seen, random.standard_normal(shape), -np.inf)
    return mx.array(added.astype(np.float32)).astype(getattr(mx, kind))


def arguments(problem, seed=0):
    """For `scaled_dot_product_attention`, all by keyword. An array mask replaces "causal"."""
    p, dtype = problem, getattr(mx, problem.dtype)
    by_query, by_key = (p.batch, p.heads, p.queries), (p.batch, p.kv_heads, p.keys)
    found = {
        "q": normal((*by_query, p.dim), dtype, seed),
        "k": cache((*by_key, p.dim), dtype, p.key_format, seed + 1),
        "v": cache((*by_key, p.value_dim), dtype, p.value_format, seed + 2),
        "scale": p.scale,
        "window_size": p.window or -1,
    }
    if p.mask or p.causal:
        found["mask"] = random_mask((*by_query, p.keys), p.mask, seed) if p.mask else "causal"
    if p.sinks:
        found["sinks"] = 3 + 2 * normal((p.heads,), dtype, seed + 3)
    if p.softcap:
        found["softcap"] = p.softcap
    if p.extra_dim:
        shapes = enumerate((by_query, by_key), seed + 4)
        found["qk_extra"] = tuple(normal((*x, p.extra_dim), dtype, i) for i, x in shapes)
    return found


def _cut(order, steps=(1, 1, 1, 1), offset=0):
    def stored(x):
        values = wide(x).astype(np.float32) if mx.issubdtype(x.dtype, mx.floating) else np.array(x)
        values = np.flip(values, [axis for axis, step in enumerate(steps) if step < 0])
        return Operand(x.shape, x.dtype, order, steps, offset, 0).holding(values)

    return stored


def _in_a_longer_cache(x):
    filler = mx.iinfo(x.dtype).max if mx.issubdtype(x.dtype, mx.integer) else mx.nan
    margin = mx.full((*x.shape[:2], 37, x.shape[3]), filler).astype(x.dtype)
    return mx.concatenate([margin, x, margin], 2)[:, :, 37:-37]


# Each gives the same values in other strides, with NaN in any gaps.
LAYOUTS = {
    "contiguous": lambda x: x,
    "heads inside": _cut((0, 2, 1, 3)),
    "cache slice": _in_a_longer_cache,
    "odd offset": _cut((0, 1, 2, 3), offset=1),
    "transposed": _cut((0, 1, 3, 2)),
    "batch inside": _cut((2, 1, 0, 3), offset=8),
    "stepped": _cut((0, 1, 2, 3), (1, 2, 3, 2)),
    "reversed": _cut((0, 1, 2, 3), (-1, -1, -1, 1)),
}


def laid_out(x, layout):
    if isinstance(x, sk.Quantized):
        return sk.Quantized(*(laid_out(part, layout) for part in x[:3]), *x[3:])
    if isinstance(x, tuple):
        return tuple(laid_out(part, layout) for part in x)
    return LAYOUTS[layout](x) if isinstance(x, mx.array) and x.ndim == 4 else x


def assert_ran(target, plan, kernel):
    """On the target's best layer for that kernel, with or without split keys."""
    layer = "nax" if target.chip.why_no_nax is None and "decode" not in kernel else "steel"
    layer = "hopper" if target.chip.is_hopper else layer
    assert (plan.layer, plan.kernel.removesuffix("_split")) == (layer, kernel), plan


def forward_kernel(target, q):
    few = q.shape[2] <= (64 if target.chip.is_hopper else 8)
    return "attention_decode" if few or q.shape[3] > 256 else "attention"


def attend(target, given, return_lse=False, **simulation):
    """The kit's result, and the plan that ran."""
    with target.kit(**simulation) as plans:
        result = sk.scaled_dot_product_attention(**given, return_lse=return_lse)
    (plan,) = plans
    assert_ran(target, plan, forward_kernel(target, given["q"]))
    return result, plan


def assert_right(target, problem, seed=0, **changes):
    """Returns the plan. `changes` replace arguments."""
    given = arguments(problem, seed) | changes
    result, plan = attend(target, given, problem.has_lse)
    Reference(**given, plans=[plan]).check(result)
    return plan


def assert_backward_ran(target, plans):
    for plan, kernel in zip(plans[-2:], ("attention_dq", "attention_dkv"), strict=True):
        assert_ran(target, plan, kernel)


def assert_gradients(
    target, given, return_lse=False, op=sk.scaled_dot_product_attention, **written
):
    """Of every floating array in `given`, on stock if `target` is None. Returns them by name.

    `written` replaces, for the reference, the arguments that are written in MLX.
    """
    named = {role: x for role, x in given.items() if isinstance(x, mx.array)}
    named |= zip(("q_extra", "k_extra"), given.get("qk_extra", ()), strict=False)
    named |= enumerate(given.get("operands", ()))
    named = {role: x for role, x in named.items() if mx.issubdtype(x.dtype, mx.floating)}

    def function(*arrays):
        moved = dict(zip(named, arrays, strict=True))
        if "qk_extra" in given:
            moved["qk_extra"] = moved.pop("q_extra"), moved.pop("k_extra")
        if "operands" in given:
            moved["operands"] = [moved.pop(i, x) for i, x in enumerate(given["operands"])]
        return op(**given | moved, return_lse=return_lse)

    known = {role: x for role, x in (given | written).items() if role != "block_mask"}
    shape, dtype = Reference(**known).out.exact.shape, given["q"].dtype
    cotangents = [normal(shape, dtype, 9), *[normal(shape[:3], mx.float32, 9)] * return_lse]
    with target.kit() if target else on_stock() as plans:
        results, found = mx.vjp(function, list(named.values()), cotangents)
        mx.eval(results, found)
    if target:
        assert_backward_ran(target, plans)

    reference = Reference(**known, plans=plans)
    reference.check(results if return_lse else results[0])
    deltas = reference.deltas(*cotangents, out=results[0])
    expected = reference.gradients(cotangents[0], deltas)
    expected |= enumerate(expected["operands"])
    for (role, x), gradient in zip(named.items(), found, strict=True):
        assert gradient.dtype == x.dtype, role
        expected[role].rounded(x.dtype).check(gradient)
    return dict(zip(named, found, strict=True))


@contextlib.contextmanager
def on_stock():
    plans = []
    with routed(Route("stock", Session(plans=plans))):
        yield plans


class Lazy(Target):
    """For mx.vmap and mx.compile, which the simulator cannot run under: the rules are tested
    around a lazy body. That hides its own derivatives, as a kernel would."""

    @contextlib.contextmanager
    def kit(self):
        def launched(plan, *_):
            problem = plan.problem

            def launch(*operands):
                arrays = dict(zip(problem.operands(), map(mx.stop_gradient, operands), strict=True))
                assert all(x.shape == problem.operands()[role].shape for role, x in arrays.items())
                whole = Unfused(problem, arrays)
                if problem.goal == "result":
                    result, statistics = whole.densified(mx.float32).results()
                    found = [result.astype(arrays["q"].dtype), statistics]
                else:
                    roles = ["q"] if problem.goal == "queries" else ["k", "v"]
                    found = gradients.in_chunks(whole, roles).values()
                return list(map(mx.stop_gradient, found))

            return launch

        def preprocess(*_):
            return lambda *arrays: [mx.stop_gradient(gradients.row_stats(*arrays)), arrays[2]]

        session = Session(self.chip, plans=[])
        with (
            mock.patch.object(calls, "executor", launched),
            mock.patch.multiple(route, executor=launched, preprocess=preprocess),
            routed(Route("kit", session)),
        ):
            yield session.plans


lazily = pytest.mark.parametrize(
    "target",
    [pytest.param(Lazy("m3-max"), id="lazy"), pytest.param(GPU, id="gpu", marks=needs_gpu)],
)
