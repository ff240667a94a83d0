"""What an attention op asks for, and the problem that this poses for arrays of given shapes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, NoReturn

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, broadcast
from mlx_steelkit.core.dtypes import dtype_name, dtype_named
from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.core.quantized import Format, mismatch
from mlx_steelkit.families.attention.paged import call as paged
from mlx_steelkit.families.attention.problem import TABLES, Attention, Blocks, Function
from mlx_steelkit.runtime.binder import Step

_NAMES = {"q_extra": "qk_extra[0]", "k_extra": "qk_extra[1]"} | {role: role for role in TABLES}
FACTORS = ("q", "k", "k_scales", "k_biases", "v", "v_scales", "v_biases", "q_extra", "k_extra")


class Call(NamedTuple):
    """`roles` name the arrays as `Attention.operands` does, in its order, up to a function's."""

    op: str
    roles: tuple[str, ...]
    scale: float
    return_lse: bool = False
    key_format: Format | None = None
    value_format: Format | None = None
    causal: bool = False
    window: int = 0
    softcap: float = 0.0
    force_fused: bool = False
    keeps_lse: bool = False  # for the gradient, though the caller is not to see it
    score_mod: Function | None = None
    mask_mod: Function | None = None
    blocks: Blocks | None = None
    obstacle: str | None = None  # why one of its functions has no program

    def name(self, role: str) -> str:
        """What the op's caller knows an array as."""
        owner, _, part = role.partition("_")
        owner += "_pages" * (owner in ("k", "v") and "block_tables" in self.roles)
        return _NAMES.get(role, f"{owner}.{part}" if part else owner)


@functools.lru_cache(maxsize=1024)
def describe(call: Call, signature: Signature) -> Attention:
    """Raises ValueError unless the arrays agree."""
    shapes = {role: shape for role, (shape, _) in zip(call.roles, signature, strict=True)}
    dtypes = {role: dtype for role, (_, dtype) in zip(call.roles, signature, strict=True)}

    def refuse(text: str) -> NoReturn:
        given = ", ".join(f"{call.name(role)} {shape}" for role, shape in shapes.items())
        names = {role: call.name(role) for role in (*FACTORS, *call.roles)}
        raise ValueError(f"[{call.op}] {text.format_map(names)}. Got {given}.")

    for role in shapes.keys() & TABLES:
        if not mx.issubdtype(dtypes[role], mx.integer):
            refuse(f"{role} must hold integers, not {dtype_name(dtypes[role])}")
    problem = (paged.describe if "block_tables" in shapes else _batched)(
        call, shapes, dtypes, refuse
    )
    dtype = dtype_named(problem.dtype)
    for role in shapes.keys() & {"mask", "sinks"}:
        if mx.result_type(dtypes[role], dtype) != dtype:
            refuse(f"{role} is {dtype_name(dtypes[role])}, which {problem.dtype} cannot hold")
    if shapes.get("sinks", (problem.heads,)) != (problem.heads,):
        refuse(f"sinks must have one entry for each of q's heads, in shape ({problem.heads},)")
    return problem


def _batched(
    call: Call,
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, mx.Dtype],
    refuse: Callable[[str], NoReturn],
) -> Attention:
    for role in shapes.keys() & FACTORS:
        if len(shapes[role]) != 4:
            refuse(f"{{{role}}} must have four axes: batch, heads, length and dim")
    batch, heads, queries, dim = shapes["q"]
    _, kv_heads, keys, _ = shapes["k"]
    dims = {}
    for role, format in (("k", call.key_format), ("v", call.value_format)):
        if format and (wrong := mismatch(role, format, shapes, dtypes)):
            refuse(wrong)
        dims[role] = shapes[role][3] * 32 // format.bits if format else shapes[role][3]
    if shapes["k"][0] != batch or shapes["v"][0] != batch:
        refuse("q, k and v must have one batch size")
    if shapes["v"][1:3] != (kv_heads, keys):
        refuse("k and v must have the same heads and length")
    if dims["k"] != dim:
        refuse(f"q and k must have one head dim, not {dim} and {dims['k']}")
    if not kv_heads or heads % kv_heads:
        refuse("q's heads must be a multiple of k's")

    extra_dim = shapes["q_extra"][3] if "q_extra" in shapes else 0
    if "q_extra" in shapes:
        if shapes["q_extra"][:3] != (batch, heads, queries):
            refuse("{q_extra} must have q's batch, heads and length")
        if shapes["k_extra"] not in [(batch, count, keys, extra_dim) for count in (1, kv_heads)]:
            refuse(
                "{k_extra} must have k's batch and length, its heads or one, and {q_extra}'s dim"
            )

    # Packed codes and their uint8 scales are no part of the promotion.
    coded = {role for role in "kv" if f"{role}_scales" in shapes}
    coded |= {f"{role}_scales" for role in coded if f"{role}_biases" not in shapes}
    dtype = mx.result_type(*(dtypes[role] for role in (shapes.keys() & FACTORS) - coded), mx.bool_)
    if not mx.issubdtype(dtype, mx.floating):
        refuse(f"q, k and v must promote to a floating-point dtype, not {dtype_name(dtype)}")
    scores = (batch, heads, queries, keys)
    if broadcast(shapes.get("mask", ()), scores) != scores:
        refuse(f"mask must broadcast to {scores}")
    if shapes.get("key_ranges", (batch, 2)) != (batch, 2):
        refuse(f"key_ranges must have a begin and an end for each batch, in shape ({batch}, 2)")

    mask = None
    if "mask" in shapes:
        mask = dtype_name(mx.bool_ if dtypes["mask"] == mx.bool_ else dtype)
    return Attention(
        *(call.op, batch, heads, kv_heads, queries, keys, dim, dims["v"], dtype_name(dtype)),
        *(call.scale, extra_dim, call.key_format, call.value_format),
        causal=call.causal,
        window=call.window,
        softcap=call.softcap,
        mask=mask,
        sinks="sinks" in shapes,
        has_lse=call.return_lse or call.keeps_lse,
        score_mod=call.score_mod,
        mask_mod=call.mask_mod,
        blocks=call.blocks,
        ranged="key_ranges" in shapes,
    )


@functools.lru_cache(maxsize=256)
def steps(call: Call, signature: Signature, problem: Attention) -> list[list[Step]]:
    """What turns each of the caller's arrays into the problem's operand."""
    operands = problem.operands()
    pairs = zip(call.roles, signature, strict=True)
    return [list(_steps_to(operands[role], role, *given)) for role, given in pairs]


def _steps_to(operand: Operand, role: str, shape: Shape, dtype: mx.Dtype) -> Iterator[Step]:
    """A mask only gains its leading axes: its gradient must be no larger than it is."""
    if dtype != dtype_named(operand.dtype):
        if role in TABLES and dtype.size >= 4:
            yield _saturated
        yield functools.partial(mx.array.astype, dtype=dtype_named(operand.dtype))
    if role == "mask" and len(shape) < 4:
        # mx.vmap misplaces its axis when mx.expand_dims adds several.
        yield functools.partial(mx.reshape, shape=(1, 1, 1, 1, *shape)[-4:])
    elif role != "mask" and shape != operand.shape:
        yield functools.partial(_enlarged, operand.shape)


def _saturated(x: mx.array) -> mx.array:
    """Within int32, so that a number that is out of range stays so."""
    return mx.clip(x, max(mx.iinfo(x.dtype).min, -1), 2**31 - 1)


def _enlarged(shape: tuple[int, ...], x: mx.array) -> mx.array:
    """Zeros fill out the dim, and one head serves for all."""
    if x.shape[3] != shape[3]:
        x = mx.pad(x, [(0, 0)] * 3 + [(0, shape[3] - x.shape[3])])
    return mx.broadcast_to(x, shape)


def unpadded(results: list[mx.array], value_dim: int) -> list[mx.array]:
    result, *rest = results
    return results if result.shape[-1] == value_dim else [result[..., :value_dim], *rest]
