"""mx.vmap over one operand, along each of its axes. Several of MLX's own rules go wrong there."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.runtime.context import Route, Session, routed
from tests.support.harness import Target, f64, normal

Q, K, V = (normal((2, 2, length, 8), mx.float32, i) for i, length in enumerate((12, 20, 20)))
POOL, EXPERTS = normal((3, 16, 2, 8), mx.float32), normal((4, 5, 8), mx.float32) / 4


def integers(high, *shape):
    return mx.array(np.random.default_rng(0).integers(0, high, (3, *shape), np.int32))


def attend(**options):
    return sk.scaled_dot_product_attention(Q, K, V, scale=0.25, **options)


def flex(mask_mod):
    return lambda ids: sk.flex_attention(Q, K, V, mask_mod=mask_mod, operands=(ids,))


def documents(b, h, i, j, ids):
    return (i >= j) & (ids[i] == ids[j])


def in_blocks(ids):
    mask = sk.create_block_mask(documents, None, None, 12, 20, operands=(ids,), block_size=8)
    return sk.flex_attention(Q, K, V, block_mask=mask)


def paged(q):
    tables, lengths = mx.array([[2], [0]])[: len(q)], mx.array([16, 3])[: len(q)]
    return sk.paged_attention(q, POOL, POOL, tables, lengths, scale=0.25)


def gradient_of_experts(indices):
    def total(w):
        return sk.moe(Q[0, 0], w, w, w.swapaxes(1, 2), indices).square().sum()

    return mx.grad(total)(EXPERTS)


RANGES, BIASES = mx.sort(integers(21, 2, 2), -1), normal((3, 20), mx.float32)
CASES = {
    "a mask of one axis": (lambda x: attend(mask=x), BIASES),
    "a mask in a window": (lambda x: attend(mask=x, window_size=5), integers(2, 12, 20) > 0),
    "an added mask in key ranges": (lambda x: attend(mask=x, key_ranges=RANGES[0]), BIASES),
    "key ranges": (lambda x: attend(key_ranges=x), RANGES),
    "causal key ranges": (lambda x: attend(key_ranges=x, mask="causal"), RANGES),
    "and": (flex(documents), integers(2, 20)),
    "or": (flex(lambda b, h, i, j, ids: (i == j) | (ids[j] > 0)), integers(2, 20)),
    "xor": (flex(lambda b, h, i, j, ids: (i > j) ^ (ids[j] > 0)), integers(2, 20)),
    "not equal": (flex(lambda b, h, i, j, ids: j % 2 != ids[j]), integers(2, 20)),
    "bits": (flex(lambda b, h, i, j, ids: i & (j >> ids[j]) > 0), integers(3, 20)),
    "a block mask": (in_blocks, integers(2, 20)),
    "paged queries": (paged, normal((3, 2, 2, 8), mx.float32)),
    "no paged queries": (paged, mx.zeros((3, 0, 2, 8))),
    "unsigned targets, some out of range": (
        lambda targets: sk.linear_cross_entropy(Q[0, 0, :2], K[0, 0], targets),
        mx.array([[1, 99], [2, 3], [99, 4]], mx.uint32),
    ),
    "the gradient of experts": (gradient_of_experts, integers(4, 12, 2)),
    "the gradient of sorted experts": (gradient_of_experts, integers(4, 12, 6)),
}


@pytest.fixture(params=["kit", "stock"])
def each_route(request):
    """The simulator cannot be mapped. In a dry run, stock stands behind the kernels' own rules."""
    session = Session(Target("m3-max").chip, dry=True, plans=[])
    with routed(Route(request.param, session)), mx.stream(mx.cpu):
        yield
    layer = "stock" if request.param == "stock" else "steel"
    assert {plan.layer for plan in session.plans if not plan.problem.is_empty} <= {layer}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_a_call_for_each_element_does(each_route, case):
    function, arrays = CASES[case]
    expected = np.stack([f64(function(x)) for x in arrays])
    assert not expected.size or not np.array_equal(expected[0], expected[1], equal_nan=True)
    for axis in range(arrays.ndim):
        found = mx.vmap(function, axis)(mx.moveaxis(arrays, 0, axis))
        np.testing.assert_allclose(f64(found), expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (paged, (2, 2, 8)),
        (lambda x: sk.linear_cross_entropy(x, K[0, 0], mx.array([1, 2])), (2, 8)),
    ],
    ids=["paged", "loss"],
)
def test_an_empty_axis(each_route, function, shape):
    found = mx.vmap(function)(mx.zeros((0, *shape)))
    assert found.shape == (0, *function(mx.zeros(shape)).shape)
