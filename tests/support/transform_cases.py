"""Every product op beside its plain formula, with the arrays to transform it in."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from tests.support import reference
from tests.support.formats import MXFP4, NVFP4, exact_weight, multiply


class Case(NamedTuple):
    kit: Callable
    plain: Callable
    shapes: list  # of the arrays to differentiate
    slack: float = 0.0  # of the largest result, where a division rounds


def tail(y, scale, shift):
    return mx.where(y > 0, y * y, -y) * scale + shift


def fusing(case, *shapes):
    """`case` with an epilogue whose operands have these shapes."""
    return Case(
        lambda *xs: case.kit(*xs[:-2], epilogue=tail, operands=xs[-2:]),
        lambda *xs: tail(case.plain(*xs[:-2]), *xs[-2:]),
        [*case.shapes, *shapes],
    )


def masking(*masks):
    return Case(
        lambda a, b, *own, **fused: sk.block_masked_mm(a, b, 32, *own, *masks, **fused),
        lambda a, b, *own: reference.masked(mx, a, b, 32, *own, *masks),
        [(2, 34, 33), (33, 35), *[(2, 2), (2, 2, 2), (1, 2)][len(masks) :]],
    )


def gathering(a, b, lhs=None, rhs=None, **options):
    return Case(
        lambda a, b, **fused: sk.gather_mm(a, b, lhs, rhs, **options, **fused),
        lambda a, b: reference.gathered(a, b, lhs, rhs),
        [a, b],
    )


def routing(x, indices, **options):
    return Case(
        functools.partial(sk.linear, indices=indices, **options),
        functools.partial(reference.experts, indices=indices),
        [x, (4, 10, 12), (4, 10)],
    )


def glu(gate, up, scale=1):
    return mx.maximum(gate, 0) * up * scale


def gating(x, experts=(), indices=None, **options):
    def kit(x, gate, up, gate_bias, up_bias, scale):
        biases = {"gate_bias": gate_bias, "up_bias": up_bias}
        return sk.gated_linear(
            x, gate, up, activation=glu, operands=(scale,), indices=indices, **biases, **options
        )

    def plain(x, gate, up, gate_bias, up_bias, scale):
        sides = (reference.experts(x, *w, indices) for w in ((gate, gate_bias), (up, up_bias)))
        return glu(*sides, scale)

    return Case(kit, plain, [x, *[(*experts, 10, 12)] * 2, *[(*experts, 10)] * 2, (10,)])


def mixing(tokens):
    indices = mx.array(np.random.default_rng(0).choice([0, 1, 3], (tokens, 2)))

    def plain(x, gate, up, down, weights, *biases):
        x = x[:, None, None]
        sides = (reference.experts(x, w, biases[i], indices) for i, w in enumerate((gate, up)))
        y = reference.experts(glu(*sides), down, biases[2], indices)
        return (y[:, :, 0] * weights[..., None]).sum(1)

    return Case(
        lambda *xs: sk.moe(*xs[:4], indices, xs[4], biases=xs[5:], activation=glu),
        plain,
        [(tokens, 6), (4, 5, 6), (4, 5, 6), (4, 7, 5), (tokens, 2), (4, 5), (4, 5), (4, 7)],
    )


class Packed:
    """Fixed codes, which `kit` and `plain` join with the floats that have these `shapes`."""

    def __init__(self, shape, format=None, seed=0):
        format = format or Format("affine", 2, 32)
        coded = exact_weight(format, shape, seed)
        self.w = coded.quantized(mx.float32)
        self.values = mx.array(coded.elements if format.is_affine else coded.values, mx.float32)
        self.shapes = {"affine": [coded.scales.shape] * 2, "nvfp4": [shape[:-2]]}.get(
            format.mode, []
        )

    def kit(self, *floats):
        if len(floats) == 2:
            return self.w._replace(scales=floats[0], biases=floats[1])
        factor = 2688 * floats[0].astype(mx.float32) if floats else None
        return self.w._replace(global_scale=factor)

    def plain(self, *floats):
        if len(floats) == 2:
            scales, biases = (mx.repeat(x, self.w.group_size, -1) for x in floats)
            return self.values * scales + biases
        return self.values * floats[0].reshape(*floats[0].shape, 1, 1) if floats else self.values


def quantized(x, w, transpose=True, lhs=None, rhs=None, **options):
    if lhs is not None or rhs is not None:
        options |= {"lhs_indices": lhs, "rhs_indices": rhs}

    def plain(x, *floats):
        values = w.plain(*floats)
        return reference.gathered(x, values.swapaxes(-1, -2) if transpose else values, lhs, rhs)

    return Case(
        lambda x, *floats, **fused: multiply(x, w.kit(*floats), transpose, **options, **fused),
        plain,
        [x, *w.shapes],
        2.0**-20 * (w.w.mode == "nvfp4"),
    )


def adapting(rows, sides, packed, indices=None, **options):
    """One or two weights, each with a bias and a LoRA."""
    experts = () if indices is None else (4,)
    weights = [Packed((*experts, 5, 32), seed=i) if packed else None for i in range(sides)]
    each = [(*experts, 5), (*rows, 2), (*experts, 2, 5)]
    each += weights[0].shapes if packed else [(*experts, 5, 32)]

    def by_side(arrays, join):
        for i, w in enumerate(weights):
            bias, left, right, *floats = arrays[i * len(each) : (i + 1) * len(each)]
            yield join(w, *floats) if packed else floats[0], bias, (left, right)

    def kit(x, *arrays, **fused):
        (w, bias, lora), *up = by_side(arrays, Packed.kit)
        if not up:
            return sk.linear(x, w, bias, lora=lora, indices=indices, **options, **fused)
        named = {"gate_bias": bias, "gate_lora": lora, "up_bias": up[0][1], "up_lora": up[0][2]}
        return sk.gated_linear(x, w, up[0][0], activation=glu, indices=indices, **named, **options)

    def plain(x, *arrays):
        sums = [
            reference.experts(x, w, bias, indices) + reference.gathered(*lora, None, indices)
            for w, bias, lora in by_side(arrays, Packed.plain)
        ]
        return glu(*sums) if sides == 2 else sums[0]

    return Case(kit, plain, [(*rows, 32), *each * sides])


def mixing_quantized(tokens):
    dense = mixing(tokens)
    packed = [Packed((4, 32, 32), Format("affine", 1, 32), seed) for seed in range(3)]

    def through(function, join):
        def joined(x, weights, *floats):
            experts = (join(w, *floats[2 * i : 2 * i + 2]) for i, w in enumerate(packed))
            return function(x, *experts, weights, None, None, None)

        return joined

    shapes = [(tokens, 32), (tokens, 2), *packed[0].shapes * 3]
    return Case(through(dense.kit, Packed.kit), through(dense.plain, Packed.plain), shapes)


FLAGS = mx.array([[True, False], [True, True]])
LHS, RHS = mx.array([[1], [1], [0]]), mx.array([3, 0, 3, 1], mx.uint32)
SORTED = mx.array([[0, 0, 0, 0, 1], [3, 3, 3, 3, 3]])
SEGMENTS = mx.array([[[0, 0], [3, 66]], [[60, 99], [9, 5]]])
PLACES = mx.array([2, 0, 0, 1, 2, 2, 1, 0, 2, 2])
LINEAR = Case(sk.linear, reference.experts, [(2, 9, 12), (10, 12), (10,)])
SEGMENTED = Case(
    lambda a, b, **fused: sk.segmented_mm(a, b, SEGMENTS, **fused),
    lambda a, b: reference.segmented(mx, a, b, SEGMENTS),
    [(9, 70), (70, 10)],
)
CASES = {
    "matmul": Case(sk.matmul, mx.matmul, [(9, 12), (12, 10)]),
    "broadcast": Case(sk.matmul, mx.matmul, [(2, 1, 9, 12), (3, 12, 10)]),
    "vector": Case(sk.matmul, mx.matmul, [(12,), (2, 12, 10)]),
    "linear": LINEAR,
    "addmm": Case(
        lambda c, a, b, **fused: sk.addmm(c, a, b, 0.5, -2.0, **fused),
        lambda c, a, b: 0.5 * (a @ b) - 2.0 * c,
        [(9, 1), (2, 9, 12), (12, 10)],
    ),
    "epilogue": fusing(LINEAR, (9, 1), (2, 9, 10)),
    "gated": gating((2, 9, 12)),
    "masked": masking(FLAGS, FLAGS.T, FLAGS[::-1]),
    "float masks": masking(),
    "gather rhs": gathering((3, 1, 9, 12), (2, 2, 12, 10), rhs=RHS),
    "gather lhs": gathering((3, 9, 12), (2, 12, 10), lhs=LHS),
    "gather both": gathering((3, 9, 12), (4, 12, 10), LHS, RHS),
    "gather sorted": gathering((2, 5, 2, 12), (4, 12, 10), rhs=SORTED, sorted_indices=True),
    "segmented": SEGMENTED,
    "experts": routing((3, 1, 2, 12), RHS),
    "sorted experts": routing((2, 5, 1, 12), SORTED, sorted_indices=True),
    "moe": mixing(5),
}
# These reach no kernel that the others miss.
MORE = {
    "scalar operands": fusing(CASES["vector"], (), (2, 1)),
    "scaled epilogue": fusing(CASES["addmm"], (10,), ()),
    "one array twice": Case(
        lambda a: sk.matmul(a, a, epilogue=tail, operands=(a, a)),
        lambda a: tail(a @ a, a, a),
        [(9, 9)],
    ),
    "captured table": Case(
        lambda a, b, table: sk.matmul(a, b, epilogue=lambda y: y * table[PLACES]),
        lambda a, b, table: (a @ b) * table[PLACES],
        [(9, 12), (12, 10), (3,)],
    ),
    "masked epilogue": fusing(masking(FLAGS, None), (35,), (34, 1)),
    "masked vector": Case(
        lambda a, b, mask: sk.block_masked_mm(a, b, 32, mask_rhs=mask),
        lambda a, b, mask: reference.masked(mx, a[None], b, 32, rhs=mask)[0],
        [(33,), (33, 35), (2, 2)],
    ),
    "gather epilogue": fusing(CASES["gather both"], (4, 1, 1), (10,)),
    "one index": gathering((9, 12), (4, 12, 10), rhs=mx.array(2)),
    "one expert": gathering((4, 9, 12), (12, 10), rhs=mx.zeros((4,), mx.int8)),
    "lhs of a shared b": gathering((3, 9, 12), (12, 10), lhs=LHS),
    "too few to sort": gathering((2, 1, 12), (4, 12, 10), rhs=RHS[1:3], sorted_indices=True),
    "sorted epilogue": fusing(CASES["sorted experts"], (2, 5, 1, 1), (5, 1, 10)),
    "segmented epilogue": fusing(SEGMENTED, (2, 1, 1), (9, 10)),
    "gated experts": gating((3, 1, 2, 12), (4,), RHS),
    "gated sorted": gating((2, 5, 1, 12), (4,), SORTED, sorted_indices=True),
    "sorted moe": mixing(32),
}
QUANTIZED = {
    "affine": quantized((2, 5, 64), Packed((7, 64))),
    "untransposed": quantized((2, 1, 3, 7), Packed((3, 7, 64)), False),
    "mxfp4 vector": fusing(quantized((32,), Packed((7, 32), MXFP4)), (7,), ()),
    "affine epilogue": fusing(quantized((5, 32), Packed((7, 32))), (7,), (5, 1)),
    "affine gather": quantized((3, 2, 32), Packed((2, 2, 7, 32)), True, LHS, RHS),
    "affine lhs": quantized((3, 2, 7), Packed((2, 7, 32)), False, LHS),
    "affine sorted": quantized((2, 5, 1, 32), Packed((4, 7, 32)), rhs=SORTED, sorted_indices=True),
    "global scale": quantized((2, 3, 16), Packed((7, 16), NVFP4)),
    "global scales": quantized((3, 1, 2, 7), Packed((2, 2, 7, 16), NVFP4), False, rhs=RHS),
    "global scale, lhs": quantized((3, 2, 16), Packed((7, 16), NVFP4), lhs=LHS),
    "lora": adapting((2, 3), 1, False),
    "lora of experts": adapting((4, 2), 1, True, RHS),
    "gated lora": adapting((2, 3), 2, True),
    "gated sorted lora": adapting((2, 5, 1), 2, True, SORTED, sorted_indices=True),
    "quantized moe": mixing_quantized(3),
}
EVERY = CASES | MORE | QUANTIZED
every_case = pytest.mark.parametrize("case", EVERY)
