"""The product behind every op: Call -> Plan -> launch.

All but the launch happens once for each combination of shapes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, signature_of
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.gemm import rules, stock
from mlx_steelkit.families.gemm.call import Call, Stream
from mlx_steelkit.families.gemm.forms import Form, normalize
from mlx_steelkit.families.gemm.launches import executor
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.launchers import replayed
from mlx_steelkit.runtime.plan import Plan

Function = Callable[..., mx.array]


class Prepared(NamedTuple):
    plan: Plan
    function: Function  # takes the arrays as the caller gave them
    untraced: Function  # the same but quicker, for arrays that no transform is following


class _StreamKey(str):
    """MLX hashes streams by identity. This one compares by what it names."""

    stream: Stream


def product(call: Call, route: Route, stream: Stream, *arrays: mx.array) -> mx.array:
    signature = signature_of(call, arrays)
    if stream is None:
        plan, function, _ = prepare(call, route, signature, mx.default_device().type is mx.gpu)
        result = function(*arrays)
    else:
        with mx.stream(stream):
            plan, function, _ = prepare_on(call, route, signature, stream)
            result = function(*arrays)
    if route.session:
        route.session.record(plan)
    return result


def prepare_on(call: Call, route: Route, signature: Signature, stream: Stream) -> Prepared:
    """Inside `with mx.stream(stream)`, unless that is None."""
    key = None
    if stream is not None:
        key = _StreamKey(stream)
        key.stream = stream
    return prepare(call, route, signature, mx.default_device().type is mx.gpu, key)


form_of = functools.lru_cache(maxsize=2048)(describe)


@functools.lru_cache(maxsize=2048)
def prepare(
    call: Call, route: Route, signature: Signature, on_gpu: bool, stream: _StreamKey | None = None
) -> Prepared:
    form = form_of(call, signature)
    problem, session = form.problem, route.session or Session()
    build = functools.partial(_contestant, call, session)
    plan = routing.choose(problem, route, on_gpu, None if session.dry else build)

    # In a dry run stock stands in for the kernel, behind the same gradient rules.
    running = plan.as_stock("a dry run") if session.dry else plan
    function, untraced = (_launch(call, session, running, shape) for shape in (None, form.result))
    # A program's rules come from its function.
    if _has_rules(plan) and not problem.program:
        where = stream.stream if stream else None
        function = rules.differentiable(
            function, call, problem, lambda inner, *arrays: product(inner, route, where, *arrays)
        )
    reshapes = any(form.steps) or form.result != (*problem.batch, problem.m, problem.n)
    if reshapes and not _is_plain_stock(plan):
        function = functools.partial(_normalizing, function, form)
        untraced = functools.partial(_normalizing, untraced, form)
    # Compiling would join a cast to the broadcast after it, and write that out.
    casts = any(name == "astype" for steps in form.steps for name, _ in steps)
    if running.schedule and not casts:
        untraced = replayed(untraced, session.run)
    return Prepared(plan, function, untraced)


def _is_plain_stock(plan: Plan) -> bool:
    """Whether one of MLX's functions is the whole call, and takes the caller's own arrays."""
    return plan.problem.is_plain and not _has_rules(plan)


def _has_rules(plan: Plan) -> bool:
    """MLX's other wirings each lack some of their own, and its addmm's jvp forgets the scales."""
    problem = plan.problem
    return bool(
        plan.schedule
        or problem.wiring
        or problem.format
        or (problem.scaled and "float" in problem.dtype)
    )


def _normalizing(function: Function, form: Form, *arrays: mx.array) -> mx.array:
    result = function(*normalize(arrays, form))
    return result if result.shape == form.result else result.reshape(form.result)


def _launch(call: Call, session: Session, plan: Plan, shape: Shape | None = None) -> Function:
    """Takes the problem's operands. A kit kernel's result comes in `shape`, if there is one."""
    if _is_plain_stock(plan):
        return stock.dense(plan.problem, call.alpha, call.beta)
    if plan.schedule:
        run, poison = session.run, session.poison
        return executor(plan, call.alpha, call.beta, run=run, poison=poison, shape=shape)
    return stock.composition(plan.problem, call.alpha, call.beta)


def _contestant(call: Call, session: Session, plan: Plan) -> Function:
    """The launch as a warm call makes it."""
    launch = _launch(call, session, plan)
    return replayed(launch, session.run) if plan.schedule else launch


def as_function(plan: Plan) -> Function:
    """What a call runs under `plan`, on the problem's own operands."""
    problem = plan.problem
    call = Call(plan.op, tuple(problem.operands()), problem.weight, format=problem.format)
    return _contestant(call, Session(), plan)


def forget_plans() -> None:
    """The next call of each shape plans afresh."""
    for forget in (prepare.cache_clear, *routing.forgetters):
        forget()
