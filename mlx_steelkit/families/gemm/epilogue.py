"""A product followed by a user's element-wise function.

The kernel is only the forward pass. Derivatives are MLX's own, of the same function applied to the
product computed again in float32.
"""

import functools
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.arguments import (
    Operands,
    Signature,
    broadcast,
    checked_operands,
    signature_of,
)
from mlx_steelkit.core.derivatives import gradients_of, tangents_of, with_rules
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.gemm import stock
from mlx_steelkit.families.gemm.call import Call, Stream, given
from mlx_steelkit.families.gemm.problem import PARTS, SIDES
from mlx_steelkit.families.gemm.product import Prepared, form_of, prepare_on, product
from mlx_steelkit.families.gemm.rules import with_fixed_codes
from mlx_steelkit.runtime import routing, warm
from mlx_steelkit.runtime.context import Route, current_route
from mlx_steelkit.tracer.captures import is_known_pure
from mlx_steelkit.tracer.graph import checked_result
from mlx_steelkit.tracer.trace import Trace, trace, widened

Epilogue = Callable[..., mx.array]

_STOCK = Route("stock")


def run(
    call: Call,
    arrays: Sequence[mx.array],
    function: Epilogue | None,
    operands: Operands,
    out_dtype: mx.Dtype | None,
    stream: Stream = None,
) -> mx.array:
    """What every op ends in."""
    if out_dtype is not None:
        if not isinstance(out_dtype, mx.Dtype):
            raise TypeError(f"[{call.op}] out_dtype must be an mx.Dtype, not {out_dtype!r}")
        call = call._replace(out_dtype=out_dtype, wide=out_dtype != mx.float16)
    has_none = type(operands) is tuple and not operands
    checked = () if has_none else checked_operands(call.op, operands)
    route = current_route()
    if stream is None and not checked and (function is None or is_known_pure(function)):
        table = warm.table_for(get_ident(), call, route, function)
        if prepared := table.get(arrays) or _first(table, call, route, function, arrays):
            result = prepared.untraced(*arrays)
            if route.session:
                route.session.record(prepared.plan)
            return result
    if function is None:
        if checked:
            raise ValueError(
                f"[{call.op}] operands are arguments for an epilogue, and there is none"
            )
        return product(call, route, stream, *arrays)
    if stream is not None:
        with mx.stream(stream):
            return _fused(call, route, stream, arrays, function, checked)
    return _fused(call, route, None, arrays, function, checked)


def _first(
    table: warm.Table[Prepared],
    call: Call,
    route: Route,
    function: Epilogue | None,
    arrays: Sequence[mx.array],
) -> Prepared | None:
    """Enters the call in the table, unless it is traced."""
    signature = signature_of(call, arrays)

    def prepared() -> Prepared | None:
        if function is None:
            return prepare_on(call, route, signature, None)
        traced, _ = _traced(call, signature, function, ())
        if traced.program is None:
            return None
        inputs = traced.inputs(())  # constants, as the function captures nothing
        whole = signature + tuple([(x.shape, x.dtype) for x in inputs])
        found = prepare_on(call._replace(program=traced.program), route, whole, None)
        launch = found.untraced
        return found._replace(untraced=lambda *xs: launch(*xs, *inputs)) if inputs else found

    return table.add(arrays, prepared)


def _traced(
    call: Call, signature: Signature, function: Epilogue, operands: Sequence[mx.array]
) -> tuple[Trace, list[mx.array]]:
    problem, shape, _ = form_of(call, signature)
    what = f"[{call.op}] {'activation' if problem.gated else 'epilogue'}"
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {type(function).__name__}")
    if "complex" in problem.dtype:
        raise ValueError(f"{what} takes float32, and the product is {problem.dtype}")
    return trace(what, function, 1 + problem.gated, shape, operands)


def _fused(
    call: Call,
    route: Route,
    stream: Stream,
    arrays: Sequence[mx.array],
    function: Epilogue,
    operands: Sequence[mx.array],
) -> mx.array:
    signature = signature_of(call, arrays)
    problem, shape, _ = form_of(call, signature)
    _require_broadcastable(call, operands, shape)
    traced, arguments = _traced(call, signature, function, operands)

    dtype = dtype_named(problem.result_dtype)

    def unfused(sums: Sequence[mx.array]) -> mx.array:
        result = function(*(y.astype(mx.float32) for y in sums), *map(widened, operands))
        return checked_result(result, shape, traced.what).astype(dtype)

    if not traced.is_vetted and route.policy == "kit":
        # As when mx.checkpoint runs the call again. Its gradient needs these sums anyway.
        return unfused(_sums(call, route, stream, mx.float32, *arrays))
    if traced.program is None:
        plan = routing.without_kernel(problem, route, str(traced.obstacle))
    else:
        inputs = traced.inputs(arguments)
        signature += tuple([(x.shape, x.dtype) for x in inputs])
        whole = call._replace(program=traced.program)
        plan, launch, untraced = prepare_on(whole, route, signature, stream)
    if route.session:
        route.session.record(plan)

    if traced.program and not is_followed(*arrays, *arguments):
        return untraced(*arrays, *inputs)
    if plan.schedule is None:
        working = dtype_named(stock.working_dtype(problem))
        return unfused(_sums(call, _STOCK, stream, working, *arrays))
    if any(each and {each.left, each.right} != {problem.dtype} for each in problem.low_ranks):
        call = call._replace(wide=True)  # unfused, the sums would take the factors' dtype
    working = mx.float32 if call.outranges(problem.dtype) else dtype_named(problem.dtype)
    fused = _differentiable(launch, call, route, stream, traced, working, dtype)
    return fused(*with_fixed_codes(call, arrays), *arguments)


def _require_broadcastable(call: Call, operands: Sequence[mx.array], shape: Shape) -> None:
    for i, x in enumerate(operands):
        if x.shape != shape[len(shape) - x.ndim :] and broadcast(x.shape, shape) != shape:
            raise ValueError(
                f"[{call.op}] operands[{i}] must broadcast to the result's shape {shape}, but has "
                f"shape {x.shape}. An array to index can be captured instead."
            )


def _sums(
    call: Call, route: Route, stream: Stream, dtype: mx.Dtype, *arrays: mx.array
) -> list[mx.array]:
    """The product without the function; two of them if it is gated."""
    call = call._replace(out_dtype=dtype)
    if "up" not in call.roles:
        return [product(call, route, stream, *arrays)]
    named = dict(zip(call.roles, arrays, strict=True))
    # Each side must promote as the two do together.
    x = named["a"].astype(dtype_named(form_of(call, signature_of(call, arrays)).problem.dtype))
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
    stream: Stream,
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
