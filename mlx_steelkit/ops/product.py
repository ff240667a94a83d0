"""The dense product behind matmul, addmm and linear: op -> Plan -> launch.

A warm call is one cache look-up. All the rest happens once for each combination of shapes.
"""

import functools
from collections.abc import Callable

import mlx.core as mx

from mlx_steelkit.dispatch.plan import Plan
from mlx_steelkit.ops import rules
from mlx_steelkit.ops.shapes import Call, Shape, describe, normalize
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.execute import executor, operand_shapes

Stream = mx.Stream | mx.Device | mx.DeviceType | None
Function = Callable[..., mx.array]


class _StreamKey(str):
    """MLX hashes streams by identity. This one compares by what it names."""

    stream: Stream


def product(call: Call, route: Route, stream: Stream, *arrays: mx.array) -> mx.array:
    """`arrays` are A and B, then C if there is one."""
    for x in arrays:
        if not isinstance(x, mx.array):
            name = next(name for name, y in zip(call.names, arrays, strict=False) if y is x)
            raise TypeError(f"[{call.op}] {name} must be an mx.array, not {type(x).__name__}")
    signature = tuple([(x.shape, x.dtype) for x in arrays])
    if stream is None:
        return _prepare(call, route, signature, mx.default_device() == mx.gpu, None)(*arrays)
    key = _StreamKey(stream)
    key.stream = stream
    with mx.stream(stream):
        return _prepare(call, route, signature, mx.default_device() == mx.gpu, key)(*arrays)


@functools.lru_cache(maxsize=2048)
def _prepare(
    call: Call,
    route: Route,
    signature: tuple[tuple[Shape, mx.Dtype], ...],
    on_gpu: bool,
    stream: _StreamKey | None,
) -> Function:
    shapes, dtypes = zip(*signature, strict=True)
    problem, result = describe(call, shapes, dtypes)
    session = route.session or Session()
    build = functools.partial(_build, call, route, stream.stream if stream else None)
    plan = routing.choose(problem, route, on_gpu, None if session.dry else build)
    function = _stock(call) if session.dry else build(plan)
    if plan.schedule and not session.dry:
        wanted, dtype = operand_shapes(plan), getattr(mx, problem.dtype)
        if signature != tuple((shape, dtype) for shape in wanted):
            function = _normalizing(function, wanted, result, dtype)
    return function if session.plans is None else _recording(function, plan, session.plans)


def _build(call: Call, route: Route, stream: Stream, plan: Plan) -> Function:
    if plan.schedule is None:
        return _stock(call)
    session = route.session or Session()
    launch = executor(plan, call.alpha, call.beta, run=session.run, poison=session.poison)
    return rules.differentiable(
        launch, call, lambda inner, *arrays: product(inner, route, stream, *arrays)
    )


def as_function(plan: Plan) -> Function:
    """What a call runs under `plan`, on operands of the plan's own shapes."""
    return _build(Call(plan.op, ("a", "b", "c"), plan.problem.weight), Route("kit"), None, plan)


def forget_plans() -> None:
    """The next call of each shape plans afresh."""
    _prepare.cache_clear()


def _stock(call: Call) -> Function:
    """MLX's own way to the same result."""

    def function(a: mx.array, b: mx.array, c: mx.array | None = None) -> mx.array:
        if call.weight:
            b = b.swapaxes(-1, -2)
        if c is None:
            return a @ b
        if a.ndim > 2 and (a.size == 0 or b.ndim == 1):
            # mx.addmm flattens A's batch, which fails on these.
            dtype = mx.result_type(a, b, c)
            return call.alpha * (a.astype(dtype) @ b) + call.beta * c.astype(dtype)
        return mx.addmm(c, a, b, call.alpha, call.beta)

    return function


def _normalizing(
    function: Function, shapes: list[Shape], result: Shape, dtype: mx.Dtype
) -> Function:
    return lambda *arrays: function(*normalize(arrays, shapes, result, dtype)).reshape(result)


def _recording(function: Function, plan: Plan, plans: list[Plan]) -> Function:
    def recorded(*arrays: mx.array) -> mx.array:
        plans.append(plan)
        return function(*arrays)

    return recorded
