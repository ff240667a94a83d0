"""What routing needs from each family of kernels: products, and attention.

Checks and trials need NumPy, so their modules load on first use.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.families.attention import planner as attention_planner
from mlx_steelkit.families.attention import source as attention_codegen
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm import planner, trials
from mlx_steelkit.families.gemm.source import kernels
from mlx_steelkit.families.gemm.source.variant import variant_of
from mlx_steelkit.runtime import timing, tuning
from mlx_steelkit.runtime.plan import Plan, Problem, scheduled

if TYPE_CHECKING:
    from mlx_steelkit.families.gemm.check import Failure


class Products:
    why_unsupported: Any = staticmethod(planner.why_unsupported)

    @staticmethod
    def plans(problem: Any, chip: Chip, chosen: Schedule | None) -> list[Plan]:
        """The tables' choices, best first, or else the caller's."""
        if chosen:
            return [scheduled(problem, chip, chosen, "chosen by the caller")]
        return planner.plans(problem, chip)

    @staticmethod
    def tuned(problem: Any, chip: Chip) -> Plan | None:
        """The plan of a stored schedule, if there is one and the problem can run on it."""
        if (schedule := tuning.stored(problem, chip)) is None:
            return None
        plan = planner.plans(problem, chip, schedule)[0]
        if plan.schedule == schedule:
            return plan
        reason = f"{problem.op} cannot run on {schedule} on this chip and system"
        tuning.warn_ignored(tuning.path_for(problem, chip), reason)
        return None

    @staticmethod
    def kernels(plan: Plan) -> tuple[KernelSource, ...]:
        return kernels.kernels(variant_of(plan))

    @staticmethod
    def check(plan: Plan, run: sim.Run | None) -> "Failure | None":
        from mlx_steelkit.families.gemm import check

        return check.check(plan, run)

    @staticmethod
    def trial(plan: Plan) -> tuple[Plan, timing.Arguments]:
        """The plan at a size that is safe to time, and operands for it."""
        plan = dataclasses.replace(plan, problem=trials.bounded(plan.problem))
        return plan, trials.fresh_arguments(plan)

    @staticmethod
    def scratch(problem: Any) -> int:
        """The bytes that a call on the stock route takes, besides a few times its result."""
        return 0


class Attentions:
    why_unsupported: Any = staticmethod(attention_planner.why_unsupported)
    plans: Any = staticmethod(attention_planner.plans)

    @staticmethod
    def tuned(problem: Any, chip: Chip) -> Plan | None:
        """Attention's schedules are not tuned."""
        return None

    @staticmethod
    def kernels(plan: Plan) -> tuple[KernelSource, ...]:
        return attention_codegen.kernels(attention_codegen.variant_of(plan))

    @staticmethod
    def check(plan: Plan, run: sim.Run | None) -> "Failure | None":
        from mlx_steelkit.families.attention import check

        return check.check(plan, run)

    @staticmethod
    def trial(plan: Plan) -> tuple[Plan, timing.Arguments]:
        from mlx_steelkit.families.attention import samples

        return samples.trial(plan)

    @staticmethod
    def scratch(problem: Any) -> int:
        from mlx_steelkit.families.attention import samples

        return samples.scratch(problem)


def family_of(problem: Problem) -> type[Products] | type[Attentions]:
    return Attentions if isinstance(problem, Attention) else Products


def kernels_of(plan: Plan) -> tuple[KernelSource, ...]:
    return family_of(plan.problem).kernels(plan)
