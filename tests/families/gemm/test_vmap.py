"""vmap of the products, alone and with gradients."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from tests.support import reference
from tests.support.harness import GPU, f64, needs_gpu
from tests.support.transform_cases import (
    EVERY,
    every_case,
)
from tests.support.transforms import (
    assert_same,
    flat_gradient,
    gradient,
    lazily,
    whole_numbers,
)


def stacked(function, axes):
    """What mx.vmap means. Stock's own has gaps that the formulas would fall into."""

    def run(*arrays):
        def one(i):
            pairs = zip(arrays, axes, strict=True)
            return function(*(x if axis is None else mx.take(x, i, axis) for x, axis in pairs))

        return mx.stack([one(i) for i in range(3)])

    return run


def mapping(case, axes):
    return lambda f: mx.vmap(f, axes) if f is EVERY[case].kit else stacked(f, axes)


@pytest.mark.sweep(
    keep=[
        "linear-kit",
        "epilogue-stock",
        "gated-kit",
        "masked-kit",
        "segmented-kit",
        "affine-kit",
        "moe-kit",
    ]
)
@lazily
@every_case
def test_vmap_over_each_operand_and_all(target, case):
    shapes = EVERY[case].shapes
    alone = [tuple(-1 if j == i else None for j in range(len(shapes))) for i in range(len(shapes))]
    for axes in [*alone, (0,) * len(shapes)]:
        mapped = [
            shape if axis is None else (*shape, 3) if axis else (3, *shape)
            for shape, axis in zip(shapes, axes, strict=True)
        ]
        vmap = mapping(case, axes)
        assert_same(target, lambda f, vmap=vmap: lambda *xs: [vmap(f)(*xs)], case, mapped)
        assert_same(target, lambda f, vmap=vmap: gradient(vmap(f)), case, mapped)


def assert_vmap_of_grad(target, case):
    shapes = EVERY[case].shapes

    def transform(function):
        vmap = mx.vmap if function is EVERY[case].kit else stacked
        return lambda *xs: [vmap(flat_gradient(function), (0,) * len(shapes))(*xs)]

    assert_same(target, transform, case, [(3, *shape) for shape in shapes])


@pytest.mark.sweep(keep=["linear-kit", "experts-stock"])
@lazily
@every_case
def test_vmap_of_grad(target, case):
    assert_vmap_of_grad(target, case)


@pytest.mark.parametrize("target", [pytest.param(GPU, marks=needs_gpu)], ids=str)
def test_vmap_of_grad_through_kernels(target):
    assert_vmap_of_grad(target, "epilogue")


@lazily
@pytest.mark.parametrize("structure", ["lhs", "rhs", "sorted", "segments", "mask"])
def test_vmap_over_indices_segments_and_masks(target, structure):
    a, b = whole_numbers([(4, 2, 12), (4, 12, 10)])
    indices = mx.array([[0, 1, 1, 3], [2, 2, 2, 2], [0, 0, 3, 3]])
    kit, plain, mapped = {
        "lhs": (
            lambda a, b, i: sk.gather_mm(a, b, i),
            lambda a, b, i: reference.gathered(a, b, i),
            indices,
        ),
        "rhs": (
            lambda a, b, i: sk.gather_mm(a, b, None, i, epilogue=mx.square),
            lambda a, b, i: mx.square(reference.gathered(a, b, None, i)),
            indices,
        ),
        "sorted": (
            lambda a, b, i: sk.gather_mm(a, b, None, i, sorted_indices=True),
            lambda a, b, i: reference.gathered(a, b, None, i),
            indices,
        ),
        "segments": (
            lambda a, b, s: sk.segmented_mm(a[0], b[0], s),
            lambda a, b, s: reference.segmented(mx, a[0], b[0], s),
            3 * indices.reshape(3, 2, 2),
        ),
        "mask": (
            lambda a, b, m: sk.block_masked_mm(a, b, mask_lhs=m),
            lambda a, b, m: reference.masked(mx, a, b, 64, lhs=m),
            indices[..., None, None] > 0,
        ),
    }[structure]

    def results(function):
        mapping = lambda a, b: function(a, b, mapped)  # noqa: E731
        return [mapping(a, b), *gradient(mapping)(a, b)]

    axes = (None, None, 0)
    with target.kit():
        found = results(mx.vmap(kit, axes))
    for result, wanted in zip(found, results(stacked(plain, axes)), strict=True):
        np.testing.assert_array_equal(f64(result), f64(wanted))
