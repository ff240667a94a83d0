"""Random products against float64 and against MLX, element by element."""

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from tests.support.harness import M5, UNIT_ROUNDOFF, assert_within, exact_and_bound, f64, on, seeded
from tests.support.strategies import products

scales = st.sampled_from([(1.0, 1.0), (0.5, -2.0), (0.0, 1.0), (1.0, 0.0)])
every_op = pytest.mark.parametrize("op", ["matmul", "addmm", "linear"])


@pytest.mark.sweep
@on("m1", "m3-max")
@every_op
@pytest.mark.parametrize("stream", range(3))
def test_products_agree_with_float64_and_mlx(target, op, stream):
    assert_agreement(target, op, stream)


@pytest.mark.sweep
@on(*M5, gpu=False)
@every_op
def test_nax_products_agree_under_both_layouts(target, op):
    assert "nax" in assert_agreement(target, op, 0)


def assert_agreement(target, op, stream):
    """Returns the layers that ran."""
    layers = set()

    @seeded(f"{target.name} {op} {stream}")
    @given(products(target.dtypes, op), scales)
    def agree(operands, scale):
        a, b, c = (operand and operand.build() for operand in operands)
        alpha, beta = scale if op == "addmm" else (1.0, 1.0)
        with target.kit() as plans:
            if op == "linear":
                result, b = sk.linear(a, b, c), b.T
            else:
                result = sk.matmul(a, b) if c is None else sk.addmm(c, a, b, alpha, beta)
        (plan,) = plans
        layers.add(plan.layer)
        assert (plan.layer == "stock") == (result.size == 0 or a.shape[-1] == 0)

        exact, bound, magnitude = exact_and_bound(
            a, b, c, alpha, beta, dtype=result.dtype, plan=plan
        )
        assert_within(result, exact, bound)

        with mx.stream(mx.cpu):
            a, b = mx.contiguous(a), mx.contiguous(b)
            stock = a @ b if c is None else alpha * (a @ b.astype(result.dtype)) + beta * c
            assert result.dtype == stock.dtype
            # MLX's composition also rounds the product and each term.
            rounding = 3 * UNIT_ROUNDOFF[result.dtype] * magnitude
            assert_within(result, f64(stock), 2 * bound + rounding)

    agree()
    return layers
