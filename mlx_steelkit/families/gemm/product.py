"""A product's part in the call path: its plan, and the function around its kernel."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.families.gemm import norms, rules
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.runtime.calls import current_stream, prepared
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.launchers import replayed
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.tracer.trace import Trace, trace

Epilogue = Callable[..., mx.array]


def product(call: Call, route: Route, stream: mx.Stream, *arrays: mx.array) -> mx.array:
    """With no function after it. This is how derivative rules come back in."""
    with mx.stream(stream):
        function = prepared(call, route, arrays).function
        assert function is not None
        return function(*arrays)


def plan_for(call: Call, signature: Signature, route: Route) -> Plan[Gemm]:
    call, signature, _ = _with_program(call, signature)
    problem = describe(call, signature).problem
    if call.obstacle:
        return routing.without_kernel(problem, route, call.obstacle)
    return routing.choose(problem, route)


def wrap(
    call: Call, signature: Signature, route: Route, traced: bool, plan: Plan[Gemm], kernel: Function
) -> Function | None:
    call, signature, constants = _with_program(call, signature)
    problem, form = plan.problem, describe(call, signature)
    if call.obstacle or (traced and problem.program):
        return None  # the rules come from the caller's function
    # MLX's other wirings each lack some rules, and its addmm's jvp forgets the scales.
    lacks_rules = problem.wiring or problem.format or (problem.scaled and "float" in problem.dtype)
    if problem.is_plain and not (plan.schedule or lacks_rules):
        return kernel  # one of MLX's functions, which takes the caller's own arrays
    if traced and (plan.schedule or lacks_rules):
        stream = current_stream()
        kernel = (norms if problem.norm else rules).differentiable(
            kernel, call, problem, lambda inner, *arrays: product(inner, route, stream, *arrays)
        )
    function = form.adapted(kernel)
    # Compiling would join a cast to the broadcast after it, and write that out.
    dtypes = (dtype_named(each.dtype) for each in problem.operands().values())
    casts = any(given != wanted for (_, given), wanted in zip(signature, dtypes, strict=True))
    session = route.session or Session()
    if function is not kernel and plan.schedule and not (traced or casts or session.dry):
        function = replayed(function, session.run)
    return (lambda *arrays: function(*arrays, *constants)) if constants else function


def _with_program(call: Call, signature: Signature) -> tuple[Call, Signature, list[mx.array]]:
    """A pure function gives way to its program, whose inputs can only be constants."""
    if call.function is None:
        return call, signature, []
    traced, _ = traced_function(call, signature, call.function, ())
    call = call._replace(function=None, program=traced.program, obstacle=traced.obstacle)
    constants = traced.inputs(())
    return call, signature + tuple((x.shape, x.dtype) for x in constants), constants


def traced_function(
    call: Call, signature: Signature, function: Epilogue, operands: Sequence[mx.array]
) -> tuple[Trace, list[mx.array]]:
    problem, shape, _ = describe(call, signature)
    what = f"[{call.op}] {'activation' if problem.gated else 'epilogue'}"
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {type(function).__name__}")
    if isinstance(function, type):
        name = function.__name__
        raise TypeError(f"{what} must be a function, not the class {name}: pass {name}()")
    if "complex" in problem.dtype:
        raise ValueError(f"{what} takes float32, and the product is {problem.dtype}")
    return trace(what, function, 1 + problem.gated, shape, operands)
