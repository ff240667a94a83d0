"""Where kit kernels run in tests, and how their results are judged."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import seed, settings

import mlx_steelkit as sk
from mlx_steelkit.core import chips
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.runtime.context import Route, Session, current_route, routed

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
UNIT_ROUNDOFF = {mx.float32: 2.0**-24, mx.float16: 2.0**-11, mx.bfloat16: 2.0**-8}


@dataclass(frozen=True)
class Target:
    """A simulated chip, always checked, or this machine's GPU when `name` is "gpu"."""

    name: str
    fragment_layout: str = "m5"

    @property
    def chip(self):
        return local_chip() if self.name == "gpu" else parse_chip(self.name)

    @property
    def dtypes(self):
        return FLOATS[1:] if self.chip.is_hopper else FLOATS

    @contextlib.contextmanager
    def kit(self, schedule=None, **simulation):
        """Runs kit kernels on poisoned outputs, and yields the list of their plans."""
        plans = []
        with contextlib.ExitStack() as stack:
            session = Session(poison=True)
            if self.name != "gpu":
                stack.enter_context(
                    sk.simulate(self.name, fragment_layout=self.fragment_layout, **simulation)
                )
                session = current_route().session
            session.plans, session.schedule = plans, schedule
            stack.enter_context(routed(Route("kit", session)))
            yield plans
        if session.run and plans:
            launched = launched_plans(session.run)
            assert all(plan in launched for plan in plans if plan.layer != "stock")

    def __repr__(self):
        return self.name if self.fragment_layout == "m5" else f"{self.name}:{self.fragment_layout}"


def launched_plans(run):
    return [launch.plan for launch in run.launches]


needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(local_chip() is None, reason="needs a GPU")]
GPU = Target("gpu")
M5 = ("m5-max", "m5-max:m1-m4")  # under each fragment layout


def on(*simulated, gpu=True):
    """Parametrizes a test's `target` over simulated chips and the GPU."""
    targets = [pytest.param(Target(*name.split(":")), id=name) for name in simulated]
    if gpu:
        targets.append(pytest.param(GPU, id="gpu", marks=needs_gpu))
    return pytest.mark.parametrize("target", targets)


def seeded(label):
    """Gives a property its own cases: the same each time, except under the long profile."""
    return seed(label) if settings.default.derandomize else lambda test: test


@contextlib.contextmanager
def tf32_variable(value):
    """Chips are read as in a process that started with MLX_ENABLE_TF32 so, or unset for None."""
    others = {name: text for name, text in os.environ.items() if name != "MLX_ENABLE_TF32"}
    chosen = {} if value is None else {"MLX_ENABLE_TF32": value}
    with (
        mock.patch.dict(os.environ, others | chosen, clear=True),
        mock.patch.object(chips, "_mlx_allows_tf32", chips._mlx_allows_tf32.__wrapped__),
    ):
        yield


def f64(x):
    wide = x.astype(mx.float32)
    mx.eval(wide)  # an error raised inside NumPy's conversion would abort the process
    return np.array(wide).astype(np.float64)


def normal(shape, dtype, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)
    return mx.array(values).astype(dtype)


def require_buffer(nbytes):
    """Metal limits one buffer's size, and on a Mac the simulator's arrays are Metal's too."""
    if nbytes > mx.device_info().get("max_buffer_length", nbytes):
        pytest.skip(f"needs a buffer of {nbytes / 1e9:.1f} GB")


def sparse(shape, corner):
    """A giant matrix whose last rows start with `corner`. Its other pages are never touched."""
    (rows, depth), (last_rows, width) = shape, corner.shape
    require_buffer(rows * depth * corner.itemsize)
    fill = sk.sim.metal_kernel(
        "fill", ["corner"], ["out"],
        "const uint3 at = thread_position_in_grid;"
        "out[(top + at.y) * depth + at.x] = corner[at.y * threads_per_grid.x + at.x];",
        header=f"constant long top = {rows - last_rows}, depth = {depth};\n",
    )  # fmt: skip
    with sk.sim.Run(threadgroups=np.ndindex):
        return fill(
            inputs=[corner],
            output_shapes=[shape],
            output_dtypes=[corner.dtype],
            grid=(width, last_rows, 1),
            threadgroup=(min(width, 1024), 1, 1),
        )[0]


def sparse_ones(shape, last_rows):
    return sparse(shape, mx.ones((last_rows, shape[1]), mx.bfloat16))


def exact_and_bound(a, b, c=None, alpha=1.0, beta=1.0, *, dtype, plan=None):
    """The float64 result, and how far each element of a kit result may be from it.

    K float32 additions each lose at most one unit in the last place of the sum of magnitudes (a
    whole unit, as tensor cores truncate). The result is then rounded once to its dtype.
    """
    a, b = f64(a.astype(dtype)), f64(b.astype(dtype))
    exact, magnitude = alpha * (a @ b), abs(alpha) * (abs(a) @ abs(b))
    if c is not None:
        addend = beta * f64(c.astype(dtype))
        exact, magnitude = exact + addend, magnitude + abs(addend)
    summing = (a.shape[-1] + 4) * 2.0**-23 * magnitude
    if plan is not None and "TF32" in plan.reason:
        summing += 2 * 2.0**-10 * magnitude  # each operand is cut to 10 fraction bits
    subnormal = 2.0**-25 if dtype == mx.float16 else 0.0
    return exact, summing + UNIT_ROUNDOFF[dtype] * (abs(exact) + summing) + subnormal, magnitude


def assert_within(result, expected, bound):
    assert result.shape == np.shape(expected)
    error = abs(f64(result) - expected)
    wrong = np.argwhere(~(error <= bound))
    assert len(wrong) == 0, (
        f"{len(wrong)} of {result.size} elements are off; at {(at := tuple(wrong[0]))} got "
        f"{f64(result)[at]}, not {np.asarray(expected)[at]}"
    )


def assert_product(result, a, b, c=None, alpha=1.0, beta=1.0, *, plan=None):
    exact, bound, _ = exact_and_bound(a, b, c, alpha, beta, dtype=result.dtype, plan=plan)
    assert_within(result, exact, bound)
