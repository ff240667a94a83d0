"""Attention beside stock's best call, with 32 query heads over 8 and 4096 keys unless stated.

python -m bench.attention [--only TEXT] [--json FILE]
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk
from bench.support import attention_variants as variants
from bench.support import cuda_peer, race
from bench.support.attention_variants import HEADS, KV_HEADS, LENGTH, Variant, normal, shapes
from bench.support.limits import Aim
from bench.support.race import Function
from mlx_steelkit.core.derivatives import with_contiguous_cotangent
from mlx_steelkit.core.quirks import replay
from mlx_steelkit.runtime.context import current_route

DIM, CACHE = 128, 32768
CAUSAL: dict[str, Any] = {"mask": "causal"}
_STREAMS = Aim(0.75, "bandwidth")


def _scaled(function: Function, **options: Any) -> Function:
    return lambda q, k, v: function(q, k, v, scale=q.shape[-1] ** -0.5, **options)


def kit(**options: Any) -> Function:
    return _scaled(sk.scaled_dot_product_attention, **options)


def stock(**options: Any) -> Function:
    return _scaled(mx.fast.scaled_dot_product_attention, **options)


def flex(variant: Variant) -> Function:
    """The block mask is made once, as a model makes it once for all its layers."""

    @functools.cache
    def options() -> dict[str, Any]:
        score_mod, mask_mod = variant(mx)
        blocks = sk.create_block_mask(mask_mod, None, None, LENGTH, LENGTH)
        return {"score_mod": score_mod, "block_mask": blocks}

    return lambda q, k, v: sk.flex_attention(q, k, v, **options())


def with_array(variant: Variant) -> Function:
    """For a variant that a boolean or additive mask expresses. That too is made once."""

    @functools.cache
    def mask() -> mx.array:
        score_mod, mask_mod = variant(mx)
        at = (0, mx.arange(HEADS)[:, None, None], *variants.positions(LENGTH, LENGTH))
        if score_mod is None:
            return mask_mod(*at)
        return mx.where(mask_mod(*at), score_mod(0, *at), -mx.inf).astype(mx.bfloat16)

    return lambda q, k, v: stock(mask=mask())(q, k, v)


@mx.compile
def _capped(scores: mx.array, rows: mx.array, keys: mx.array) -> mx.array:
    score_mod, mask_mod = variants.softcap(mx)
    return mx.where(mask_mod(0, 0, rows, keys), score_mod(scores, 0, 0, rows, keys), -mx.inf)


def unfused_softcap(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    grouped = (q * DIM**-0.5).reshape(KV_HEADS, -1, LENGTH, DIM)
    scores = _capped(grouped @ k[0, :, None].swapaxes(-1, -2), *variants.positions(LENGTH, LENGTH))
    return (mx.softmax(scores, -1, precise=True) @ v[0, :, None]).reshape(q.shape)


def forward(
    name: str,
    target: float | None,
    variant: Variant,
    ours: Function,
    baseline: dict[str, Function],
    sizes: tuple[int, ...] = (DIM,),
    beats_peer: bool = False,
    aim: Aim | None = None,
) -> race.Case:
    def peer(copies: int) -> Callable[[], None]:
        function: Callable[..., Any] = cuda_peer.causal_attention
        if beats_peer:
            function = cuda_peer.flex_attention(variant, LENGTH)
        return cuda_peer.attention(shapes(*sizes), function, False, copies)

    return race.Case(
        name,
        target,
        lambda: tuple(normal(*shape) for shape in shapes(*sizes)),
        ours,
        baseline,
        lambda _, *arrays: variants.count_wrong(variant, *arrays),
        peer if beats_peer or variant is variants.causal else None,
        beats_peer,
        Aim(1.5, "peer") if beats_peer else aim,
        # A plan does not know what a mask function hides.
        lambda: variants.density(variant) if name.startswith("flex") else 1,
    )


def quantized_decode(bits: int, target: float | None) -> race.Case:
    def operands() -> tuple[mx.array, ...]:
        q, k, v = (normal(*shape) for shape in shapes(DIM, 1, CACHE))
        codes, *groups = mx.quantize(k, 64, bits)
        # On CUDA, stock's kernel prefetches 64 codes past the last key. This gives it room.
        longer = mx.pad(codes.flatten(), (0, 64))
        return q, longer[: codes.size].reshape(codes.shape), *groups, *mx.quantize(v, 64, bits)

    def ours(q: mx.array, *parts: mx.array) -> mx.array:
        k = sk.Quantized(parts[0], parts[1], parts[2], 64, bits)
        v = sk.Quantized(parts[3], parts[4], parts[5], 64, bits)
        return sk.scaled_dot_product_attention(q, k, v, scale=DIM**-0.5)

    def routine(q: mx.array, *parts: mx.array) -> mx.array:
        from mlx_lm.models.base import quantized_scaled_dot_product_attention as attend

        k, v = (parts[0], parts[1], parts[2]), (parts[3], parts[4], parts[5])
        # It scales its queries in place.
        return attend(mx.array(q), k, v, DIM**-0.5, None, 64, bits)

    def count_wrong(_: sk.Plan, result: mx.array, q: mx.array, *parts: mx.array) -> int:
        def decoded(codes: mx.array, *groups: mx.array) -> mx.array:
            scales, biases = (x.astype(mx.float32) for x in groups)
            return mx.dequantize(codes, scales, biases, 64, bits).astype(q.dtype)

        k, v = decoded(*parts[:3]), decoded(*parts[3:])
        return variants.count_wrong(variants.causal, result, q, k, v)

    name = f"decode {CACHE} keys, {bits}-bit cache"
    return race.Case(name, target, operands, ours, {"mlx-lm": routine}, count_wrong, aim=_STREAMS)


def compiled(function: Function) -> Function:
    """Once for each policy, which a compiled graph would not notice changing."""
    for_route = functools.cache(lambda _: replay.compiled(function))
    return lambda *arrays: for_route(current_route())(*arrays)


def training(
    name: str,
    target: float | None,
    variant: Variant,
    ours: Function,
    baseline: Function,
    transform: Callable[[Function], Function] = lambda function: function,
    cotangent: Callable[..., mx.array] = normal,
) -> race.Case:
    def gradients(function: Function, *arrays: mx.array) -> list[mx.array]:
        return mx.vjp(function, list(arrays[:3]), [arrays[3]])[1]

    def step(function: Function, *arrays: mx.array) -> mx.array:
        (result,), found = mx.vjp(function, list(arrays[:3]), [arrays[3]])
        return mx.depends([result], found)[0]

    def count_wrong(_: sk.Plan, result: mx.array, *arrays: mx.array) -> int:
        wrong = variants.count_wrong_gradients(variant, gradients(ours, *arrays), *arrays, result)
        return wrong + variants.count_wrong(variant, result, *arrays[:3])

    return race.Case(
        f"forward and backward, {name}",
        target,
        lambda: (*(normal(*shape) for shape in shapes(DIM)), cotangent(*shapes(DIM)[0])),
        transform(functools.partial(step, ours)),
        {"vjp": transform(functools.partial(step, baseline))},
        count_wrong,
        functools.partial(cuda_peer.attention, shapes(DIM), cuda_peer.causal_attention, True)
        if variant is variants.causal
        else None,
        aim=Aim(1.0, "stock") if variant is variants.causal else None,
        work=lambda: 3.5,  # five products follow the forward pass's two
    )


def of_a_sum(*shape: int) -> mx.array:
    """The cotangent that `.sum()` gives: one element, with strides of zero."""
    return mx.broadcast_to(mx.ones((), mx.bfloat16), shape)


_WINDOW = CAUSAL | {"window_size": variants.WINDOW}
_SOFTCAP = kit(**CAUSAL, softcap=variants.CAP)
_UNFUSED = {"matmuls, compiled cap": unfused_softcap}

CASES = (
    *(
        forward(
            f"causal D={dim}",
            least,
            variants.causal,
            kit(**CAUSAL),
            {"sdpa": stock(**CAUSAL)},
            (dim,),
            aim=Aim(1.1, "stock" if dim <= 128 else "peer"),
        )
        for dim, least in ((64, 1), (128, 1), (256, 11))
    ),
    forward("causal window 512", 1, variants.window, kit(**_WINDOW), {"sdpa": stock(**_WINDOW)}),
    forward("causal softcap", 7, variants.softcap, _SOFTCAP, _UNFUSED),
    forward(
        f"decode {CACHE} keys, bfloat16",
        1,
        variants.causal,
        kit(),
        {"sdpa": stock()},
        (DIM, 1, CACHE),
        aim=_STREAMS,
    ),
    quantized_decode(4, 5),
    forward(
        "flex causal", 0.9, variants.causal, flex(variants.causal), {"own causal": kit(**CAUSAL)}
    ),
    *(
        forward(
            f"flex {variant.__name__}", least, variant, flex(variant), baseline, beats_peer=True
        )
        for variant, least, baseline in (
            (variants.documents, 7, {"array mask": with_array(variants.documents)}),
            (variants.softcap, None, _UNFUSED),
            (variants.alibi, None, {"array mask": with_array(variants.alibi)}),
            (variants.window, None, {"sdpa": stock(**_WINDOW)}),
        )
    ),
    training("causal", 0.9, variants.causal, kit(**CAUSAL), stock(**CAUSAL)),
    training("causal, compiled", None, variants.causal, kit(**CAUSAL), stock(**CAUSAL), compiled),
    training(
        "causal, summed",
        0.9,
        variants.causal,
        kit(**CAUSAL),
        lambda *qkv: with_contiguous_cotangent(stock(**CAUSAL)(*qkv)),  # or MLX's is wrong on CUDA
        cotangent=of_a_sum,
    ),
    training("softcap", 4, variants.softcap, _SOFTCAP, unfused_softcap),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES))
