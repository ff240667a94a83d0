"""Verifies a case, then times the kit, stock MLX and `auto` in turns, beside a PyTorch peer."""

import argparse
import functools
import itertools
import json
import math
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk
from bench.support import cuda_peer, limits
from bench.support.limits import Aim
from mlx_steelkit.core.chips import MLX_VERSION, Chip, local_chip
from mlx_steelkit.runtime.plan import footprint
from mlx_steelkit.runtime.timing import in_turns

ROUNDS = 24
SHORT_ROUNDS = 96  # where the noisy host sets the time
# Below this MLX's own overhead hides the kernel, so a row is judged by kernel time.
SHORT_US = 100
ROTATION_BYTES = 160 * 2**20  # well past any L2
RESULT_BYTES = 4 * 2**30  # of one round, so that an evaluation's fixed cost is shared out
TURN_SECONDS = 0.04  # past this, that cost is lost in any case
MEMORY_BYTES = 40 * 2**30  # on CUDA, MLX's cache would leave no room for its own graphs
AUTO_SLACK = 1.05
HEADER = (
    "| Case | Wall, µs: kit | stock | auto | speed-up | Kernel: kit | stock | peer | speed-up "
    "| Target | Of the floor | Aim | Reached | Extra KB | Stock's call | Misses |\n"
    + "|---" * 16
    + "|"
)

Function = Callable[..., Any]  # it gives an array, or a list of them


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    target: float | None  # the least speed-up over stock, on Hopper
    operands: Callable[[], tuple]  # fresh ones on each call
    kit: Function
    stock: Mapping[str, Function]  # the ways to the same result; the fastest is the baseline
    count_wrong: Callable[..., int]  # given the plan, the kit's result and the operands
    peer: Callable[[int], Callable[[], None]] | None = None  # given how many copies to rotate
    beats_peer: bool = False  # the kit's kernel time must be under the peer's
    aim: Aim | None = None  # beyond the target; falling short fails nothing
    work: Callable[[], float] = lambda: 1  # its FLOPs, over those of the first plan's problem
    is_own_rival: bool = False  # `stock` holds a call of the kit's, which `auto` cannot choose


@dataclass
class Result:
    name: str
    target: float | None
    plan: str
    baseline: str
    auto: str  # its layer, and why
    wall_us: dict[str, float]
    kernel_us: dict[str, float]
    extra_bytes: int
    limits_us: dict[str, float]  # the floor, and the bytes' time at the measured bandwidth
    beats_peer: bool
    aim: Aim | None
    is_own_rival: bool = False

    def against(self, rival: str) -> float:
        """Its time over the kit's kernel time; NaN where either is unknown."""
        times = self.kernel_us | self.limits_us
        return times.get(rival, math.nan) / times.get("kit", math.nan)

    def misses(self) -> list[str]:
        wall, kernel, target = self.wall_us, self.kernel_us, self.target or 0
        is_short = min(wall["kit"], wall["stock"]) < SHORT_US and bool(kernel)
        missed = {
            "wall clock": speedup(wall) < (min(target, 1) if is_short else target),
            "kernel time": is_short and speedup(kernel) < target,
            "peer": self.beats_peer and self.against("peer") <= 1,
            "peer not timed": self.beats_peer and "peer" not in kernel,
            "auto": wall["auto"]
            > AUTO_SLACK * min(wall["kit"], wall["kit" if self.is_own_rival else "stock"]),
        }
        return [name for name, is_missed in missed.items() if is_missed]


def speedup(times: Mapping[str, float]) -> float:
    return times["stock"] / times["kit"] if times else math.nan


def random(*shape: int) -> mx.array:
    return (0.3 * mx.random.normal(shape)).astype(mx.bfloat16)


@functools.cache
def verified(case: Case) -> sk.Plan:
    arrays = case.operands()
    with sk.policy("kit"):
        plan = sk.explain(case.kit, *arrays)[0]
        if wrong := case.count_wrong(plan, case.kit(*arrays), *arrays):
            raise AssertionError(f"{case.name}: {wrong} results are wrong")
    return plan


def warm(case: Case) -> None:
    """Compiles all that `measure` runs."""
    verified(case)
    arrays = case.operands()
    mx.eval([function(*arrays) for function in (case.kit, *case.stock.values())])
    if cuda_peer.available():
        cuda_peer.warm(case.peer and case.peer(1))


def measure(case: Case) -> Result:
    plan, first = verified(case), case.operands()
    size = sum(x.nbytes for x in first if isinstance(x, mx.array))
    copies = [first, *(case.operands() for _ in range(math.ceil(ROTATION_BYTES / size) - 1))]
    mx.eval(copies)

    with sk.policy("kit"):
        result_bytes = sum(x.nbytes for x in _listed(case.kit(*first)))
        extra = extra_bytes(lambda: _listed(case.kit(*first)))
        trial = in_turns(case.stock, copies, 3, room=4 * result_bytes)
    baseline = min(trial, key=trial.__getitem__)
    stock = case.stock[baseline]

    seconds = in_turns(
        {"kit": case.kit, "stock": stock, "auto": case.kit},
        copies,
        SHORT_ROUNDS
        if trial[baseline] < 1.5e-6 * SHORT_US
        else ROUNDS // (1 + (trial[baseline] > 1e-3)),
        around=lambda name: sk.policy("auto" if name == "auto" else "kit"),
        room=min(RESULT_BYTES, result_bytes * max(4, int(TURN_SECONDS / trial[baseline]))),
    )
    with sk.policy("auto"):
        chosen = sk.explain(case.kit, *first)[0]

    kernel = {}
    if cuda_peer.available():
        feed = itertools.cycle(copies)
        calls = {
            name: functools.partial(lambda function: mx.eval(function(*next(feed))), function)
            for name, function in (("kit", case.kit), ("stock", stock))
        }
        with sk.policy("kit"):
            peer = {"peer": case.peer(len(copies))} if case.peer else {}
            kernel = cuda_peer.kernel_times(calls | peer)
    wall = {name: 1e6 * value for name, value in seconds.items()}
    auto = f"{chosen.layer}: {chosen.reason}"
    least = {
        "floor": limits.floor_us(plan, case.work()),
        "bandwidth": footprint(plan.problem) / limits.bandwidth(),
    }
    figures = (wall, kernel, extra, least, case.beats_peer, case.aim, case.is_own_rival)
    return Result(case.name, case.target, str(plan), baseline, auto, *figures)


def _listed(results: mx.array | list[mx.array]) -> list[mx.array]:
    return results if isinstance(results, list) else [results]


def extra_bytes(function: Callable[[], list[mx.array]]) -> int:
    """Peak memory beyond the operands and the results."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    results = function()
    mx.eval(results)
    return mx.get_peak_memory() - before - sum(x.nbytes for x in results)


def line(result: Result) -> str:
    wall, kernel = result.wall_us, result.kernel_us
    cells = [result.name, *(f"{wall[name]:.1f}" for name in ("kit", "stock", "auto"))]
    cells.append(f"{speedup(wall):.2f}")
    cells += [f"{kernel[name]:.1f}" if name in kernel else "" for name in ("kit", "stock", "peer")]
    cells += [f"{speedup(kernel):.2f}", str(result.target or "")]
    cells.append(f"{result.against('floor'):.0%}")
    aim = result.aim
    cells += [f"{aim.least} x {aim.rival}", f"{result.against(aim.rival):.2f}"] if aim else [""] * 2
    cells += [str(round(result.extra_bytes / 1024)), result.baseline, ", ".join(result.misses())]
    return "| " + " | ".join(cells) + " |"


def attempt(function: Callable[[Any], Any], case: Any) -> Any:
    """None if it raised, so that one row's failure does not cost the others their time on a GPU."""
    try:
        return function(case)
    except Exception:
        print(f"{case.name} failed: {traceback.format_exc()}", flush=True)
    finally:
        mx.clear_cache()


def require_gpu(parser: argparse.ArgumentParser) -> Chip:
    return local_chip() or parser.error("this benchmark needs an Apple or Hopper GPU")


def main(description: str, cases: Sequence[Any], method: ModuleType | None = None) -> int:
    """The exit status is 1 if a row raises an error, or misses its target on Hopper.

    `method` has the `HEADER`, `measure` and `line` for these cases, if they are not this module's.
    """
    method = method or sys.modules[__name__]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help="rows whose name contains this text")
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    parser.add_argument("--json", help="also write the results to this file")
    arguments = parser.parse_args()
    chosen = [case for case in cases if arguments.only in case.name]
    if not chosen:
        parser.error(f"no row's name holds {arguments.only!r}")
    if arguments.list:
        print(*(case.name for case in chosen), sep="\n")
        return 0
    warnings.simplefilter("error", sk.FallbackWarning)
    chip = require_gpu(parser)
    if chip.is_hopper:
        mx.set_memory_limit(MEMORY_BYTES)
    print(f"{mx.device_info()['device_name']}, MLX {MLX_VERSION}, bfloat16\n")
    print(method.HEADER)
    results = []
    for case in chosen:
        if result := attempt(method.measure, case):
            results.append(result)
            print(method.line(result), flush=True)
        if arguments.json:  # after each row, in case a later one hangs
            with open(arguments.json, "w") as file:
                json.dump(list(map(asdict, results)), file, indent=1)
    has_missed = chip.is_hopper and any(result.misses() for result in results)
    return int(has_missed or len(results) < len(chosen))
