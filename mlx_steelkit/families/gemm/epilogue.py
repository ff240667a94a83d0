"""A product followed by a user's element-wise function.

The kernel is only the forward pass. Derivatives are MLX's own, of the same function applied to the
product computed again in float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.arguments import (
    Operands,
    Stream,
    broadcast,
    checked_operands,
    signature_of,
)
from mlx_steelkit.core.derivatives import gradients_of, tangents_of, with_rules
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.gemm import norms, stock
from mlx_steelkit.families.gemm.call import Call, given
from mlx_steelkit.families.gemm.problem import PARTS, SIDES
from mlx_steelkit.families.gemm.product import Epilogue, product, traced_function
from mlx_steelkit.families.gemm.rules import with_fixed_codes
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime.calls import Prepared, current_stream, prepared
from mlx_steelkit.runtime.context import Route, current_route
from mlx_steelkit.tracer.captures import is_known_pure
from mlx_steelkit.tracer.graph import checked_result
from mlx_steelkit.tracer.trace import Trace, widened

_STOCK = Route("stock")


def run(
    call: Call,
    arrays: Sequence[mx.array],
    function: Epilogue | None,
    operands: Operands,
    out_dtype: mx.Dtype | None,
    stream: Stream = None,
) -> mx.array:
    """What every product ends in."""
    if stream is not None:
        with mx.stream(stream):
            return run(call, arrays, function, operands, out_dtype)
    if out_dtype is not None:
        if not isinstance(out_dtype, mx.Dtype):
            raise TypeError(f"[{call.op}] out_dtype must be an mx.Dtype, not {out_dtype!r}")
        call = call._replace(out_dtype=out_dtype, wide=out_dtype != mx.float16)
    has_none = type(operands) is tuple and not operands
    checked = () if has_none else checked_operands(call.op, operands)
    route, found = current_route(), None
    if call.eps is not None and not norms.is_fused(call, arrays, route):
        call, arrays = norms.apart(call, arrays)
    if not checked and (function is None or is_known_pure(function)):
        found = prepared(call, route, arrays, function)
        if found.function:
            return found.function(*arrays)
    if function is None:
        raise ValueError(f"[{call.op}] operands are arguments for an epilogue, and there is none")
    return _with_epilogue(call, route, arrays, function, checked, found)


def _with_epilogue(
    call: Call,
    route: Route,
    arrays: Sequence[mx.array],
    function: Epilogue,
    operands: Sequence[mx.array],
    found: Prepared | None,
) -> mx.array:
    signature = signature_of(call, arrays)
    problem, shape, _ = describe(call, signature)
    require_broadcastable(call, operands, shape)
    traced, arguments = traced_function(call, signature, function, operands)
    dtype = dtype_named(problem.result_dtype)

    def unfused(route: Route, working: mx.Dtype) -> mx.array:
        sums = _sums(call, route, current_stream(), working, *arrays)
        result = function(*(y.astype(mx.float32) for y in sums), *map(widened, operands))
        return checked_result(result, shape, traced.what).astype(dtype)

    if not traced.is_vetted and route.policy == "kit":
        # As when mx.checkpoint runs the call again. Its gradient needs these sums anyway.
        return unfused(route, mx.float32)
    whole = call._replace(program=traced.program, obstacle=traced.obstacle)
    given = (*arrays, *traced.inputs(arguments))
    found = found or prepared(whole, route, given)
    if found.function:
        return found.function(*given)
    if found.plan.schedule is None:
        return unfused(_STOCK, dtype_named(stock.working_dtype(problem)))

    if any(each and {each.left, each.right} != {problem.dtype} for each in problem.low_ranks):
        call = call._replace(wide=True)  # unfused, the sums would take the factors' dtype
    working = mx.float32 if call.outranges(problem.dtype) else dtype_named(problem.dtype)
    launch = describe(whole, signature_of(whole, given)).adapted(found.kernel)
    fused = _differentiable(launch, call, route, current_stream(), traced, working, dtype)
    return fused(*with_fixed_codes(call, arrays), *arguments)


def require_broadcastable(call: Call, operands: Sequence[mx.array], shape: Shape) -> None:
    for i, x in enumerate(operands):
        if x.shape != shape[len(shape) - x.ndim :] and broadcast(x.shape, shape) != shape:
            raise ValueError(
                f"[{call.op}] operands[{i}] must broadcast to the result's shape {shape}, but has "
                f"shape {x.shape}. An array to index can be captured instead."
            )


def _sums(
    call: Call, route: Route, stream: mx.Stream, dtype: mx.Dtype, *arrays: mx.array
) -> list[mx.array]:
    """The product without the function; two of them if it is gated."""
    call = call._replace(out_dtype=dtype)
    if call.eps is not None:
        call, arrays = norms.apart(call, arrays)
    if "up" not in call.roles:
        return [product(call, route, stream, *arrays)]
    named = dict(zip(call.roles, arrays, strict=True))
    # Each side must promote as the two do together.
    x = named["a"].astype(dtype_named(describe(call, signature_of(call, arrays)).problem.dtype))
    found = []
    for b, c in SIDES:
        parts = {f"b_{part}": named.get(f"{b}_{part}") for part in PARTS}
        roles, side = given(a=x, b=named[b], rhs=named.get("rhs"), c=named.get(c), **parts)
        found.append(product(call._replace(op="linear", roles=roles), route, stream, *side))
    return found


def _differentiable(
    launch: Callable[..., mx.array],
    call: Call,
    route: Route,
    stream: mx.Stream,
    traced: Trace,
    working: mx.Dtype,
    dtype: mx.Dtype,
) -> Callable[..., mx.array]:
    count = len(call.roles)
    sums = functools.partial(_sums, call, route, stream)

    def unfused(*arrays: mx.array) -> mx.array:
        traced.require_unchanged()
        return _forward(traced, dtype, *sums(mx.float32, *arrays[:count]), *arrays[count:])

    def vjp(primals: Sequence[mx.array], cotangent: mx.array, _: Any) -> tuple[mx.array, ...]:
        traced.require_unchanged()
        # The second product is never evaluated unless the derivative reads it.
        again = [*sums(mx.float32, *primals[:count]), *primals[count:]]
        found = gradients_of(functools.partial(_forward, traced, dtype), again, [cotangent])
        of_sums = [x.astype(working) for x in found[: traced.sums]]
        of_arrays = gradients_of(functools.partial(sums, working), primals[:count], of_sums)
        return (*of_arrays, *found[traced.sums :])

    return with_rules(
        lambda *arrays: launch(*arrays[:count], *traced.inputs(arrays[count:])),
        vjp,
        lambda primals, tangents: tangents_of(unfused, primals, tangents)[0],
        lambda inputs, axes: (mx.vmap(unfused, tuple(axes))(*inputs), 0),
    )


def _forward(traced: Trace, dtype: mx.Dtype, *arrays: mx.array) -> mx.array:
    return traced(*arrays).astype(dtype)
