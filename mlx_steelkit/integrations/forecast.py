"""What a language model would run on a chip, from graphs that are built and never evaluated."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.integrations.generation import CHUNK
from mlx_steelkit.integrations.launch_count import Evaluation, Ledger
from mlx_steelkit.integrations.patching import PatchReport, patch, unpatch
from mlx_steelkit.runtime.context import Route, Session, current_route, routed
from mlx_steelkit.runtime.plan import Plan, Problem
from mlx_steelkit.runtime.registry import family_of


class Use(NamedTuple):
    """A kit op, and the kind of module that calls it."""

    module: str
    plan: Plan


class Step(NamedTuple):
    """One call of the model."""

    uses: Counter[Use]  # in the order of the model's code
    stock_launches: Counter[str]  # by primitive
    chain: int  # the most launches that each need the one before

    @property
    def kit_launches(self) -> int:
        return sum(n * len(use.plan.kernels) for use, n in self.uses.items() if use.plan.schedule)

    @property
    def launches(self) -> int:
        return self.kit_launches + self.stock_launches.total()


class Forecast(NamedTuple):
    report: PatchReport
    prefill: Step  # the prompt's last chunk
    decoding: Step
    unpatched: Step  # the same step of decoding


def forecast(model: nn.Module, chip: Chip, context: int) -> Forecast:
    """For a prompt of `context` tokens, and a token soon after it. Leaves the model unpatched."""
    unpatch(model)
    _require_lazy(model)
    _, before = _steps(model, chip, context)
    report = patch(model)
    try:
        prefill, after = _steps(model, chip, context)
    finally:
        unpatch(model)
    if not after.kit_launches:  # outside a dry run, such modules run their own code
        after = before._replace(uses=after.uses)
    return Forecast(report, prefill, after, before)


class Estimate(NamedTuple):
    """The profiler's seconds for a step. Of MLX's kernels it has only products and attention."""

    before: float
    after: float
    without_rival: list[str]  # the kit's ops that count only after, for that reason


def estimate(step: Step, chip: Chip) -> Estimate:
    """`before` is MLX's best kernel for each product and attention, with nothing fused into it."""
    from mlx_steelkit.runtime import profiling  # it needs NumPy

    @functools.cache
    def rival(problem: Problem) -> float:
        best = profiling.best_of(family_of(problem).baselines(problem, chip), chip)
        return best.seconds if best else 0

    before, after, lacking = 0.0, 0.0, dict[str, bool | None]()
    for (_, plan), calls in step.uses.items():
        profiling.require_room(plan.problem)
        stock = sum(map(rival, getattr(plan.problem, "members", [plan.problem])))
        kit = plan.schedule and profiling.profiled(profiling.as_baseline(plan), chip)
        before, after = before + calls * stock, after + calls * (kit.seconds if kit else stock)
        lacking[plan.op] = lacking.get(plan.op) or bool(kit and not stock)
    return Estimate(before, after, [op for op, is_lacking in lacking.items() if is_lacking])


def kind_of_path(path: str) -> str:
    """The same for a module's counterparts in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path) or "the model"


def _require_lazy(model: nn.Module) -> None:
    """Under `mx.compile`, code that asks for a value raises instead of computing it."""
    from mlx_lm.models.cache import make_prompt_cache

    def call(token: mx.array) -> mx.array:
        model(token, cache=make_prompt_cache(model))
        return token + 1

    try:
        compiled(call)(mx.array([[0]]))
    except ValueError as error:
        if "Attempting to eval" not in str(error):
            raise
        raise NotImplementedError(
            "this model's code depends on the values that it computes, so only running it shows "
            "what it launches: use `steelkit bench --model`"
        ) from error


def _steps(model: nn.Module, chip: Chip, context: int) -> tuple[Step, Step]:
    """As in mlx-lm, prefill evaluates only the cache, so it computes no logits."""
    from mlx_lm.models.cache import make_prompt_cache

    ledger, orders = Ledger(), list[dict[Use, None]]()
    kinds = {id(module): kind_of_path(path) for path, module in model.named_modules()}

    def around(plan: Plan, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*operands: mx.array) -> Any:
            orders[-1].setdefault(use := Use(_caller(kinds), plan))
            ledger.note(use, operands, results := stand_in(*operands), bool(plan.schedule))
            return results

        return noted

    def step(evaluation: Evaluation, order: dict[Use, None]) -> Step:
        counts = Counter(evaluation.labels)
        uses = Counter({use: counts[use] for use in order if use in counts})
        stock = Counter(label for label in evaluation.labels if isinstance(label, str))
        return Step(uses, stock, evaluation.chain)

    def call(rows: int) -> mx.array:
        orders.append({})
        return model(mx.array([[0] * rows]), cache=cache)

    cache = make_prompt_cache(model)
    chunks = [min(CHUNK, end) for end in range(context, 0, -CHUNK)][::-1]
    session = Session(chip, dry=True, around=around)
    with routed(Route(current_route().policy, session)), ledger.noting_fused_ops():
        for rows in chunks:
            call(rows)
            ledger.evaluate([each.state for each in cache])
        for _ in range(3):
            ledger.evaluate(call(1))
    evaluations = ledger.evaluations(lambda x: len(x.plan.kernels) if type(x) is Use else 1)
    *_, prefill, _, second, third = map(step, evaluations, orders)
    # The first step also computes constants, and one step in hundreds enlarges the cache.
    return prefill, min(second, third, key=lambda each: each.launches)


def _caller(kinds: dict[int, str]) -> str:
    """The innermost module on the stack. Wrapping modules would change what `patch` can fuse."""
    frame = inspect.currentframe()
    while frame and id(frame.f_locals.get("self")) not in kinds:
        frame = frame.f_back
    return kinds[id(frame.f_locals["self"])] if frame else "the model"
