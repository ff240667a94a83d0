"""What surrounds a call: the policy, a simulation, an explanation. Each is local to its thread."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_steelkit import sim
from mlx_steelkit.core.chips import DEFAULT_MACOS, Chip, local_chip, parse_chip
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.sim.profiler import rates
from mlx_steelkit.sim.run import Diverted

POLICIES = ("auto", "kit", "stock")


@dataclass(eq=False)
class Session:
    """Where calls go, when that is not simply this machine's GPU."""

    chip: Chip | None = None
    run: sim.Run | None = None
    dry: bool = False  # plan, then build the lazy stock composition
    schedule: Schedule | None = None  # in place of the tables' choice
    poison: bool = False
    plans: list[Plan] | None = field(default=None, repr=False)  # one is appended for each call
    # Wraps the stock composition that a dry run builds for a plan.
    around: Callable[[Plan, Callable[..., Any]], Callable[..., Any]] | None = None

    def record(self, plan: Plan) -> None:
        if self.plans is not None:
            self.plans.append(plan)


class Route(NamedTuple):
    """Read when an op's Python runs, and bound into its gradient rules."""

    policy: str
    session: Session | None = None

    @property
    def chip(self) -> Chip | None:
        """The one that calls are planned for."""
        return (self.session and self.session.chip) or local_chip()


_route: ContextVar[Route | None] = ContextVar("steelkit_route", default=None)
_default: Route | None = None


def current_route() -> Route:
    return _route.get() or _default or _read_default()


def _read_default() -> Route:
    global _default
    name = os.environ.get("STEELKIT_POLICY", "").strip().lower() or "auto"
    _default = Route(_checked(name, "STEELKIT_POLICY"))
    return _default


def _checked(name: str, what: str) -> str:
    if name not in POLICIES:
        raise ValueError(f'{what} must be "auto", "kit" or "stock", not {name!r}')
    return name


@contextlib.contextmanager
def routed(route: Route) -> Iterator[None]:
    token = _route.set(route)
    try:
        yield
    finally:
        _route.reset(token)


def policy(name: str) -> contextlib.AbstractContextManager[None]:
    """Chooses between kit and stock kernels for the calls inside a `with` block.

    "kit" runs a kit kernel or raises UnsupportedError. "stock" runs MLX's own. "auto", the default,
    runs a kit kernel once it has been checked and found faster on this machine.
    """
    return _policy(_checked(name, "policy"))


@contextlib.contextmanager
def _policy(name: str) -> Iterator[None]:
    with routed(current_route()._replace(policy=name)):
        yield


@contextlib.contextmanager
def simulate(
    chip: str = "m3-max",
    checked: bool = True,
    *,
    macos: str = DEFAULT_MACOS,
    threadgroups: Callable[[tuple[int, int, int]], Iterable[tuple[int, int, int]]] | None = None,
    **options: Any,
) -> Iterator[sim.Run]:
    """Runs kit calls on the CPU, through the Metal kernels that `chip` would get. Implies "kit".

    Yields the `sim.Run`, whose `launches` hold each kernel's plan and, if `checked`, its counters.
    `threadgroups` picks the ones to run from a grid. `options` are `sim.Run`'s other fields,
    such as `fragment_layout`.
    """
    target = parse_chip(chip, macos)
    if target.is_hopper:
        raise ValueError(f"the simulator runs Metal kernels, so it cannot stand in for {chip}")
    run = sim.Run(chip=chip, checked=checked, macos=macos, threadgroups=threadgroups, **options)
    with run, routed(Route("kit", Session(target, run))):
        yield run


def profile(
    fn: Callable[..., Any],
    *args: Any,
    chip: str = "m3-max",
    macos: str = DEFAULT_MACOS,
    **kwargs: Any,
) -> list[sim.Profile]:
    """One Profile for each simulated kernel that `fn(*args, **kwargs)` launches. Implies "kit".

    The figures are a model of `chip`, not timings. Only a sample of each kernel's threadgroups
    runs, so large problems are quick, and `fn` gets no real results.
    """
    from mlx_steelkit.sim.profiler.sampling import measure  # it needs NumPy

    target, profiles = parse_chip(chip, macos), list[sim.Profile]()
    rates.hardware(target.name)
    with diverted(target, macos, lambda each: profiles.append(measure(each, target.name, macos))):
        fn(*args, **kwargs)
    return profiles


@contextlib.contextmanager
def diverted(chip: Chip, macos: str, instrument: Callable[[Any], None]) -> Iterator[sim.Run]:
    """As `simulate`, but each launch goes to `instrument`, as a Dispatch."""
    run = Diverted(chip=chip.name, macos=macos, threadgroups=lambda _: (), instrument=instrument)
    with run, routed(Route("kit", Session(chip, run))):
        yield run


def explain(
    fn: Callable[..., Any],
    *args: Any,
    chip: str | None = None,
    macos: str | None = None,
    **kwargs: Any,
) -> list[Plan]:
    """One Plan for each kit call that `fn(*args, **kwargs)` makes. No kit kernel is launched.

    `chip` defaults to the one being simulated, or to this machine's.
    """
    route = current_route()
    target = route.session.chip if route.session else None
    if chip is not None:
        target = parse_chip(chip, macos)
    elif macos is not None:
        known = target or local_chip()
        if known is None:
            raise ValueError("macos= needs chip=, as this machine has no GPU that the kit knows")
        target = parse_chip(known.name, macos)
    plans: list[Plan] = []
    run = route.session.run if route.session else None  # a simulation has verdicts of its own
    with routed(Route(route.policy, Session(target, run, dry=True, plans=plans))):
        fn(*args, **kwargs)
    return plans
