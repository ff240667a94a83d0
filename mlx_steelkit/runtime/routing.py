"""Applies the policy: which plan, kit or stock, a call gets.

Under "auto" a variant's first use checks it and times it against stock. A variant that fails
steps down to the next layer, and at last to stock. Metal and Hopper share all of this.
"""

import contextlib
import dataclasses
import inspect
import threading
import warnings

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.errors import FallbackWarning, UnsupportedError
from mlx_steelkit.core.quirks.tracers import is_traced
from mlx_steelkit.runtime import budget, timing, tuning, verdicts
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.check import FAILURES, check
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.launchers import compile_ahead
from mlx_steelkit.runtime.plan import Plan, Problem, scheduled
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.runtime.waiting import announced

_warned: set[tuple[tuple[str, str], ...]] = set()
# Threads take turns: two timings would disturb each other, and their verdicts last.
_first_use = threading.RLock()


def foresee(problem: Problem, chip: Chip, policy: str) -> Plan:
    """The plan that a call would get, as far as is known without running a kernel."""
    return choose(problem, Route(policy, Session(chip, dry=True)))


def without_kernel(problem: Problem, route: Route, obstacle: str) -> Plan:
    """The plan for a call that no kit kernel takes."""
    if route.policy == "kit":
        raise UnsupportedError(f"[{problem.op}] {obstacle}")
    return Plan(problem, route.chip, None, obstacle)


def choose(problem: Problem, route: Route, timed: bool = True) -> Plan:
    """In a dry run nothing is checked or timed, and only recorded verdicts count.

    Unless `timed`, any kernel that works is chosen.
    """
    session = route.session or Session()
    chip = route.chip
    if route.policy == "stock":
        return Plan(problem, chip, None, 'the policy is "stock"')

    on_gpu = mx.default_device().type is mx.gpu
    if obstacle := _obstacle(problem, chip, on_gpu or session.chip is not None):
        return without_kernel(problem, route, obstacle)
    assert chip is not None
    if problem.is_empty:
        return Plan(problem, chip, None, "an empty problem needs no kernel")

    candidates = _candidates(problem, chip, session)
    return candidates[0] if route.policy == "kit" else _auto(candidates, session, timed)


def _candidates(problem: Problem, chip: Chip, session: Session) -> list[Plan]:
    """Best first. Anyone may have written a stored schedule, so every policy checks it."""
    usual = family_of(problem).plans(problem, chip)
    if session.schedule:
        return [scheduled(usual[0].problem, chip, session.schedule, "chosen by the caller")]
    if (tuned := tuning.plan_for(problem, chip)) is None:
        return usual
    if failure := _failure(tuned, session):
        tuning.warn_ignored(tuning.path_for(problem, chip), _summary(failure))
        return usual
    return [tuned, *(plan for plan in usual if plan.schedule != tuned.schedule)]


def _obstacle(problem: Problem, chip: Chip | None, on_gpu: bool) -> str | None:
    if chip is None:
        return "this machine has no Apple or Hopper GPU; sk.simulate() runs kernels without one"
    if not on_gpu:
        return "the call's stream is on the CPU"
    return family_of(problem).why_unsupported(problem, chip)


def _auto(candidates: list[Plan], session: Session, timed: bool) -> Plan:
    failures: list[tuple[Plan, verdicts.Verdict]] = []
    chosen = candidates[0].as_stock("no kit kernel works here")
    for index, plan in enumerate(candidates):
        if verdict := _failure(plan, session):
            failures.append((plan, verdict))
            continue
        # The simulator's speed says nothing about a GPU's.
        chosen = _faster(plan, session) if timed and not session.run else plan
        # A layer's next loop may yet beat stock. A lower layer will not.
        if chosen.schedule or not any(each.layer == plan.layer for each in candidates[index + 1 :]):
            break
    if not failures:
        return chosen

    why = "; ".join(
        f"{plan.layer} {plan.kernel}: {_summary(failure)}" for plan, failure in failures
    )
    kinds = tuple((plan.layer, failure["failure"]) for plan, failure in failures)
    if kinds not in _warned and not session.dry:
        _warned.add(kinds)
        warnings.warn(
            f"mlx_steelkit runs {chosen.op} on {chosen.layer}, because a kernel failed its check "
            f"({why}). `steelkit doctor` prints a full report.",
            FallbackWarning,
            stacklevel=_callers_level(),
        )
    return dataclasses.replace(chosen, reason=f"{chosen.reason}; stepped down from {why}")


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside the kit."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("mlx_steelkit"):
        frame, level = frame.f_back, level + 1
    return level


def check_and_record(plan: Plan, run: sim.Run | None) -> verdicts.Verdict:
    kind, message, is_lasting = check(plan, run) or (None, "", True)
    key = verdicts.key_for(plan, run, "check")
    return verdicts.record(key, {"failure": kind, "message": message}, lasting=is_lasting)


def _failure(plan: Plan, session: Session) -> verdicts.Verdict | None:
    """None if the plan's kernel passed its check, or in a dry run has not had it yet."""
    verdict = verdicts.recall(key := verdicts.key_for(plan, session.run, "check"))
    if verdict is None and not session.dry:
        with announced(f"compiling and checking the kernel for {plan.problem.label}"):
            _compile_related(plan)
            with _first_use:
                verdict = verdicts.recall(key) or check_and_record(plan, session.run)
    return verdict if verdict and verdict["failure"] else None


def _compile_related(plan: Plan) -> None:
    """On Hopper compiling is most of first use, and the other cores are idle."""
    if (chip := plan.chip) is None or not chip.is_hopper:
        return
    with contextlib.suppress(*FAILURES):  # each kernel's own check reports them
        compile_ahead(plan.kernels)
        for problem in family_of(plan.problem).at_other_lengths(plan.problem):
            if not (family := family_of(problem)).why_unsupported(problem, chip):
                compile_ahead(x for each in family.plans(problem, chip)[:1] for x in each.kernels)


def _summary(failure: verdicts.Verdict) -> str:
    lines = failure["message"].splitlines() or [""]
    # The first line may only announce a compiler's errors.
    first = lines[1] if lines[0].endswith(":") and lines[1:] else lines[0]
    line = next((line for line in lines if "error" in line), first).strip()
    what = {"compile": "compile error", "launch": "launch refused", "result": "wrong result"}
    return f"{what[failure['failure']]}: {line[:200]}"


def _timing_key(plan: Plan) -> str:
    assert plan.chip is not None
    return verdicts.key_for(plan, None, "time", budget.timing_class(plan.problem, plan.chip))


def timings(plan: Plan) -> verdicts.Verdict | None:
    """As first use measured them."""
    return verdicts.recall(_timing_key(plan)) if plan.schedule else None


def awaits_first_use(plan: Plan) -> bool:
    return plan.schedule is not None and timings(plan) is None


def _faster(plan: Plan, session: Session) -> Plan:
    """`plan`, or stock if stock is faster for problems of this size."""
    key = _timing_key(plan)
    times = verdicts.recall(key)
    if times is None:
        if session.dry:
            return plan
        try:
            with announced(f"timing {plan.problem.label}"), _first_use:
                times = verdicts.recall(key) or verdicts.record(key, _race(plan))
        except RuntimeError as error:
            return plan.as_stock(f"timing failed: {error}")
    measured = "kit {kit_us:.0f} us, stock {stock_us:.0f} us".format(**times)
    if times.get("problem", str(plan.problem)) != str(plan.problem):
        measured += f", on {times['problem']}"
    if times["kit_us"] <= times["stock_us"]:
        return dataclasses.replace(plan, reason=f"{plan.reason}; {measured}")
    return plan.as_stock(f"stock is faster here: {measured}")


def _race(plan: Plan) -> verdicts.Verdict:
    """A lazy array hides its layout, so the times are those of the layout least kind to the kit."""
    assert plan.chip is not None
    plans, arguments, scratch = family_of(plan.problem).trial(plan, budget.most_work(plan.chip))
    kernels = [executor(each) for each in plans]
    contestants = {
        "kit_us": kernels[0] if len(plans) == 1 else lambda *xs: [each(*xs) for each in kernels],
        "stock_us": executor(plans[-1].as_stock("the baseline")),
    }
    problem = plans[-1].problem
    # In a gradient rule MLX keeps every call's intermediates, so calls are evaluated one by one.
    calls = 1 if is_traced(mx.zeros(1)) else budget.calls_at_once(problem, plan.chip, scratch)
    races = (timing.in_turns(contestants, [x], calls=calls, until_clear=True) for x in arguments)
    seconds = max(races, key=lambda times: times["kit_us"] / times["stock_us"])
    times = {name: round(1e6 * value, 1) for name, value in seconds.items()}
    return times | {"problem": str(problem), "size": problem.size_class}
