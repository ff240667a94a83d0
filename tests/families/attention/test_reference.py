"""The reference agrees with MLX's derivatives, and its bounds are too tight to hide a fault."""

import mlx.core as mx
import numpy as np
import pytest

from tests.support.attention_cases import EVERYTHING, PLAIN, WITH_LSE, arguments, sized
from tests.support.attention_reference import Reference
from tests.support.formats import wide
from tests.support.harness import UNIT_ROUNDOFF, normal


def by_definition(q, k, v, q_extra, k_extra, mask, sinks):
    k, v, k_extra = (mx.repeat(x, 2, 1) for x in (k, v, k_extra))
    scores = EVERYTHING.scale * (q @ k.swapaxes(2, 3) + q_extra @ k_extra.swapaxes(2, 3))
    logits = EVERYTHING.softcap * mx.tanh(scores / EVERYTHING.softcap) + mask
    logits = mx.where(mx.abs(mx.arange(4, 13)[:, None] - mx.arange(13)) < 6, logits, -mx.inf)
    total = mx.exp(logits).sum(3) + mx.exp(sinks)[:, None]
    return mx.exp(logits) / total[..., None] @ v, mx.log(total)


def test_results_and_gradients_are_mlxs():
    given = arguments(sized(EVERYTHING, 2, 4, 2, 9, 13, window=6))
    given["mask"] = given["mask"][:1, :, :1]
    primals = [*(given[role] for role in "qkv"), *given["qk_extra"], given["mask"], given["sinks"]]
    cotangents = [normal((2, 4, 9, 40), mx.float32), normal((2, 4, 9), mx.float32)]
    with mx.stream(mx.cpu):
        results, gradients = mx.vjp(
            by_definition, [x.astype(mx.float32) for x in primals], cotangents
        )
    reference = Reference(**given)
    expected = reference.gradients(cotangents[0], reference.deltas(*cotangents))
    roles = ("q", "k", "v", "q_extra", "k_extra", "mask", "sinks")
    wanted = [reference.out, reference.lse, *(expected[role] for role in roles)]
    for found, each in zip([*results, *gradients], wanted, strict=True):
        np.testing.assert_allclose(wide(found), each.exact, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("problem", [PLAIN, WITH_LSE], ids=str)
def test_bounds_are_a_few_roundings_wide(problem):
    given = arguments(problem)
    reference, dtype = Reference(**given), given["q"].dtype
    cotangent, out = normal(reference.out.exact.shape, dtype), mx.array(reference.out.exact, dtype)
    gradients = reference.gradients(cotangent, reference.deltas(cotangent, out=out))
    for each in (reference.out, *(gradients[role] for role in "qkv")):
        assert each.bound.mean() < 12 * UNIT_ROUNDOFF[dtype] * abs(each.exact).mean()
    assert reference.lse.bound.max() < 1e-3


def test_nan_and_a_wrong_infinity_fail():
    reference = Reference(**arguments(sized(WITH_LSE, 1, 1, 1, 3, 2, causal=True)))
    right = mx.array(reference.lse.exact, mx.float32)
    reference.lse.check(right)
    for row, value in [(0, -3e38), (0, mx.nan), (1, -mx.inf), (1, mx.nan)]:
        with pytest.raises(AssertionError):
            reference.lse.check(mx.where(mx.arange(3) == row, value, right))
