"""MLX has no test for a tracer, but a compiled function runs its Python every time for one."""

import mlx.core as mx
import pytest

from mlx_steelkit.core.quirks.tracers import is_followed, is_traced

transforms = pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])


@transforms
def test_mlx_replays_a_compiled_function_unless_its_argument_is_traced(transform):
    runs, counts, plain = [], [], mx.zeros(())
    probe = mx.compile(lambda x: runs.append(x) or -x)

    def function(x):
        for argument in (plain, plain, plain, plain + 1, x.sum(), x.sum()):
            runs.clear()
            probe(argument)
            counts.append(len(runs))
        return x.sum()

    transform(function)(mx.zeros((2, 3)))
    # The first calls trace it.
    assert counts[2:] == [0, 0, 1, 1]


@transforms
@pytest.mark.parametrize("ask", [is_followed, is_traced])
def test_only_what_depends_on_a_transforms_argument_is_traced(ask, transform):
    found, plain = [], mx.zeros((2, 3))

    def function(x):
        found.extend(map(ask, (x, x + 1, plain, plain + 1)))
        return x.sum()

    transform(function)(mx.zeros((2, 3)))
    assert found == [True, True, False, False]
