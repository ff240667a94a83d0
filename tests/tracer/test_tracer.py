"""What an epilogue may capture and do, and what is refused. Most cases share a few kernels."""

import collections
import dataclasses
import functools
import math
import time
import types
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.tracer import graph
from mlx_steelkit.tracer.lowering import MAX_ARRAYS, MAX_PRIMITIVES
from tests.support.harness import Target, on

TARGET = Target("m3-max")
N = 9
A, B = (mx.array(np.random.default_rng(i).integers(-2, 3, (N, N)), mx.float32) for i in (0, 1))
Y = np.array(A) @ np.array(B)
policies = pytest.mark.parametrize("policy", ["kit", "auto", "stock"])


def run(epilogue, *operands, policy="kit"):
    """The result and its plan."""
    with TARGET.kit() as plans, sk.policy(policy):
        result = sk.matmul(A, B, epilogue=epilogue, operands=operands)
    return result, plans[0]


def fused(epilogue, *operands):
    result, plan = run(epilogue, *operands)
    assert plan.layer == "steel"
    return result


def planned(epilogue, *operands):
    with sk.policy("kit"):
        return sk.explain(sk.matmul, A, B, epilogue=epilogue, operands=operands, chip="m3-max")[0]


def assert_equal(result, expected):
    np.testing.assert_array_equal(np.array(result), np.array(expected))


def scale_by(factor, y):
    return y * factor


# Each gives an epilogue that multiplies by some state, and a function that sets it.


def in_a_cell():
    factor = None

    def assign(value):
        nonlocal factor
        factor = value

    return lambda y: y * factor, assign


def in_a_global():
    names = {}
    return eval("lambda y: y * factor", names), functools.partial(names.__setitem__, "factor")


def in_a_helper():
    inner, assign = in_a_cell()
    return lambda y: inner(y), assign


def in_a_default():
    def epilogue(y, factor=None):
        return y * factor

    return epilogue, lambda value: setattr(epilogue, "__defaults__", (value,))


def in_a_keyword():
    epilogue = functools.partial(lambda y, factor: y * factor)
    return epilogue, lambda value: epilogue.keywords.update(factor=value)


def in_containers():
    state = {"factors": [None]}
    return lambda y: y * state["factors"][0], functools.partial(state["factors"].__setitem__, 0)


def attribute_of(owner):
    return lambda y: y * owner.factor, functools.partial(setattr, owner, "factor")


class Scale(nn.Module):
    def __call__(self, y):
        return self.times(y)

    def times(self, y):
        return y * self.factor


def in_a_module(pick=lambda module: module):
    module = Scale()
    return pick(module), functools.partial(setattr, module, "factor")


def in_an_ordered_dict():
    state = collections.OrderedDict()
    return lambda y: y * state["factor"], functools.partial(state.__setitem__, "factor")


def behind_a_transform():
    inner, assign = in_a_cell()
    return mx.grad(lambda y: inner(y).sum()), assign


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: object = None


# Arrays held in these become arguments, and so keep their gradients.
REACHED = {
    "cell": in_a_cell,
    "global": in_a_global,
    "helper": in_a_helper,
    "default": in_a_default,
    "partial": in_a_keyword,
    "containers": in_containers,
    "object": lambda: attribute_of(types.SimpleNamespace()),
    "function attribute": lambda: attribute_of(lambda: None),
    "nn.Module": in_a_module,
    "method": lambda: in_a_module(lambda module: module.times),
}
HIDDEN = {
    "class": lambda: attribute_of(type("Settings", (), {})),
    "python module": lambda: attribute_of(types.ModuleType("settings")),
    "slots": lambda: attribute_of(Slotted()),
    "ordered dict": in_an_ordered_dict,
}
HOLDERS = REACHED | HIDDEN


def columns(step):
    return mx.array(np.arange(N, dtype=np.float32) * step)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "values", [(2.0, 1.0, -0.5, 2.0), (columns(1), columns(-2))], ids=["number", "array"]
)
def test_captured_values_are_current_and_never_recompile(holder, values):
    epilogue, assign = HOLDERS[holder]()
    sources = set()
    for value in values:
        assign(value)
        result, plan = run(epilogue)
        assert_equal(result, Y * np.array(value))
        assert_equal(run(epilogue, policy="stock")[0], result)
        sources.add(plan.source)
    assert len(sources) == 1 and None not in sources


def test_arrays_changed_in_place_are_current():
    array, numpy = columns(1), np.ones(N, np.float32)
    for value in (3, 4):
        array[0] = numpy[0] = value
        assert_equal(fused(lambda y: y * array), Y * np.array(array))
        assert_equal(fused(lambda y: y * mx.array(numpy)), Y * numpy)


def test_new_operand_contents_never_recompile():
    results = [run(mx.multiply, x) for x in (2.0, 1.0, mx.array(-3.0), mx.array([[0.0]]))]
    for (result, _), factor in zip(results, (2, 1, -3, 0), strict=True):
        assert_equal(result, Y * factor)
    assert len({plan.source for _, plan in results}) == 1


def test_a_number_that_equals_a_literal_keeps_its_own_place():
    sources = set()
    for factor in (1.0, 2.0):
        result, plan = run(lambda y, factor=factor: y * factor + 1.0)
        assert_equal(result, Y * factor + 1)
        sources.add(plan.source)
    assert len(sources) == 1


def gradient_in(holder, policy, value):
    epilogue, assign = HOLDERS[holder]()
    plans = []

    def loss(factor):
        assign(factor * 2)
        result, plan = run(epilogue, policy=policy)
        plans.append(plan)
        return result.sum()

    return mx.grad(loss)(value), plans[0]


@pytest.mark.parametrize("holder", REACHED)
def test_a_captured_array_gets_its_gradient(holder):
    for value in (columns(1), columns(1) + 1):  # evaluated, and lazy
        gradient, plan = gradient_in(holder, "kit", value)
        assert plan.layer == "steel"
        assert_equal(gradient, 2 * Y.sum(0))


@pytest.mark.parametrize("holder", HIDDEN)
def test_a_hidden_tracer_is_named_or_runs_unfused(holder):
    with pytest.raises(sk.UnsupportedError, match=r"captured an array that mx\.grad.*operands="):
        gradient_in(holder, "kit", columns(1))
    for policy in ("auto", "stock"):
        gradient, plan = gradient_in(holder, policy, columns(1) + 1)
        assert plan.layer == "stock" and "captured" in plan.reason
        assert_equal(gradient, 2 * Y.sum(0))


@pytest.mark.parametrize("holder", REACHED)
def test_checkpoint_runs_a_capturing_function_again(holder):
    epilogue, assign = HOLDERS[holder]()

    def layer(a, factor):
        assign(factor)
        return sk.matmul(a, B, epilogue=epilogue).sum()

    with TARGET.kit() as plans:
        of_a, of_factor = mx.grad(mx.checkpoint(layer), (0, 1))(A, columns(1))
    assert plans and all(plan.layer == "steel" for plan in plans)
    assert_equal(of_a, np.tile(np.arange(N), (N, 1)) @ np.array(B).T)
    assert_equal(of_factor, Y.sum(0))


@pytest.mark.parametrize("holder", ["cell", "nn.Module", "class"])
def test_gradients_with_compilation_disabled(holder):
    mx.disable_compile()
    try:
        gradient, plan = gradient_in(holder, "kit", columns(1))
    finally:
        mx.enable_compile()
    assert plan.layer == "steel"
    assert_equal(gradient, 2 * Y.sum(0))


@pytest.mark.parametrize("transform", [mx.vmap, mx.compile])
def test_a_hidden_placeholder_is_named(transform):
    epilogue, assign = HIDDEN["class"]()

    def call(factor):
        assign(factor)
        return fused(epilogue)

    with pytest.raises(sk.UnsupportedError, match="captured an array"):
        transform(call)(mx.ones((2, 1)) if transform is mx.vmap else mx.array(2.0))


def test_returning_a_captured_array_leaves_the_callers_gradient_whole():
    settings = type("Settings", (), {})

    def loss(x):
        settings.inner = 3 * x
        return run(lambda y: settings.inner, policy="auto")[0].sum() + settings.inner.sum()

    assert_equal(mx.grad(loss)(A), np.full((N, N), 6))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_gradient_uses_the_values_of_its_call_or_is_refused(holder):
    epilogue, assign = HOLDERS[holder]()

    def loss(a):
        assign(2.0)
        with TARGET.kit():
            result = sk.matmul(a, B, epilogue=epilogue)
        assign(5.0)
        return result.sum()

    if holder in HIDDEN:
        with pytest.raises(ValueError, match="changed between the call and its gradient"):
            mx.grad(loss)(A)
    else:
        assert_equal(mx.grad(loss)(A), np.full((N, N), 2) @ np.array(B).T)


def test_a_transformed_function_keeps_its_transform():
    """What mx.grad and mx.vmap return passes for the function that they wrap."""

    def twice(y):
        return 2 * y

    derivative, module = mx.grad(lambda y: (y * y).sum()), Scale()
    module.factor = 3.0
    assert planned(twice).source
    assert_equal(fused(derivative), 2 * Y)
    assert_equal(fused(lambda y: derivative(y)), 2 * Y)
    assert_equal(fused(mx.compile(twice)), 2 * Y)
    for inner in (twice, module, module.times):
        with pytest.raises(sk.UnsupportedError, match="CustomTransforms"):
            fused(mx.checkpoint(inner))

    epilogue, assign = behind_a_transform()
    for value in (2.0, 3.0, columns(1), columns(2)):
        assign(value)
        assert_equal(fused(epilogue), np.broadcast_to(np.array(value), Y.shape))


def test_a_captured_arrays_history_is_not_traced():
    deep = columns(1)
    for _ in range(100_000):
        deep = -deep
    random = mx.random.randint(0, 9, (N,), key=mx.random.key(0)).astype(mx.float32)
    for factor in (deep, random, mx.contiguous((A @ B)[0])):
        assert_equal(fused(functools.partial(scale_by, factor)), Y * np.array(factor))


@pytest.mark.sweep
def test_a_history_that_cannot_be_cut_off_is_too_long_to_fuse_until_it_is_evaluated():
    class Settings:
        factor = columns(1)

    def epilogue(y):
        return y * Settings.factor

    for _ in range(200_000):
        Settings.factor = -Settings.factor
    with pytest.raises(sk.UnsupportedError, match="not evaluated yet"):
        fused(epilogue)
    expected = Y * np.arange(N)
    with sk.policy("auto"):
        assert_equal(sk.matmul(A, B, epilogue=epilogue, stream=mx.cpu), expected)
    assert_equal(fused(epilogue), expected)


def test_a_compiled_activation_of_a_captured_array():
    bias = columns(1) - 4
    assert_equal(fused(lambda y: y * nn.relu(bias)), Y * np.maximum(np.arange(N) - 4, 0))


def test_a_captured_array_may_steer_python():
    for flag in (mx.array(True), mx.array(False)):
        result = fused(lambda y, flag=flag: y * (2.0 if flag else 3.0))
        assert_equal(result, Y * (2 if flag else 3))


def test_captured_objects_are_left_as_they_were():
    closed = []

    class Resource:
        def __del__(self):
            closed.append(self.factor)

    class Shared:
        def __copy__(self):
            raise NotImplementedError

    for owner in (Resource(), Shared(), Scale()):
        epilogue, assign = attribute_of(owner)
        assign(factor := columns(1))
        assert_equal(fused(epilogue), Y * np.arange(N))
        assert owner.factor is factor
        assert not closed or not isinstance(owner, Resource)


def test_a_function_keeps_its_side_effects():
    calls = 0

    def counting(y):
        nonlocal calls
        calls += 1
        return y * 2.0

    for _ in range(2):
        before = calls
        assert_equal(fused(counting), 2 * Y)
        assert calls > before


def test_an_activation_modules_settings_are_current():
    leaky, learned = nn.LeakyReLU(), nn.PReLU(N)
    for slope in (0.5, 0.25):
        leaky._negative_slope, learned.weight = slope, mx.full((N,), slope)
        for module in (leaky, learned):
            assert_equal(fused(module), np.where(Y > 0, Y, slope * Y))


@pytest.mark.parametrize(
    "function", [nn.gelu, nn.GELU(), nn.PReLU(), lambda y: nn.silu(y) * 2, mx.compile(lambda y: -y)]
)
def test_a_pure_function_is_traced_once(function, monkeypatch):
    source = planned(function).source
    monkeypatch.setattr(graph, "export", None)
    assert planned(function).source == source


def test_threads_trace_at_once():
    def source(i):
        state = types.SimpleNamespace(steps=i % 4 + 1)
        return planned(lambda y: functools.reduce(mx.add, [y] * state.steps)).source

    with ThreadPoolExecutor(4) as pool:
        sources = list(pool.map(source, range(32)))
    assert sources == [source(i) for i in range(32)] and len(set(sources)) == 4


def test_slow_functions_leak_no_streams():
    def slow(y):
        start = time.thread_time()
        while time.thread_time() - start < 0.005:
            pass
        return y * 2.0

    def streams():
        return int(repr(mx.new_stream(mx.cpu)).split()[-1].rstrip(")"))

    assert_equal(fused(slow), 2 * Y)
    before = streams()
    for _ in range(5):
        planned(slow)
    assert streams() == before + 1


def with_own_rule(y):
    doubled = mx.custom_function(lambda y: 2 * y)
    doubled.vjp(lambda primal, cotangent, output: 7 * cotangent)
    return doubled(y)


UNSUPPORTED = {
    "View": lambda y: y.view(mx.int32).astype(mx.float32),
    "Concatenate": lambda y: y + mx.concatenate([A[:4], B[4:]]),
    "Matmul": lambda y: y + A @ B,
    "Reduce": lambda y: y + A.sum(0),
    "RandomBits": lambda y: y + mx.random.bernoulli(shape=(N,), key=mx.random.key(1)),
    "CustomTransforms": with_own_rule,
    "Contiguous": mx.contiguous,
    "-1 - x": lambda y: ~y.astype(mx.int32),
    "complex64|Real": lambda y: (y * 1j * 1j).real,
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_primitive_is_named_or_runs_unfused(name):
    epilogue = UNSUPPORTED[name]
    with pytest.raises(sk.UnsupportedError, match=rf"\[matmul\] epilogue .*({name})"):
        run(epilogue)
    for policy in ("auto", "stock"):
        result, plan = run(epilogue, policy=policy)
        assert plan.layer == "stock" and result.dtype == mx.float32
        assert_equal(result, epilogue(mx.array(Y)))


def test_an_unfused_function_keeps_its_own_gradient_rule():
    with sk.simulate(), sk.policy("auto"):
        gradient = mx.grad(lambda a: sk.matmul(a, B, epilogue=with_own_rule).sum())(A)
    assert_equal(gradient, np.full((N, N), 7) @ np.array(B).T)


def test_dropout_is_never_frozen_into_a_kernel():
    def dropout(y):
        return nn.Dropout(0.5)(y + 100)

    with pytest.raises(sk.UnsupportedError, match="RandomBits"):
        run(dropout)
    first, second = (run(dropout, policy="auto")[0] for _ in range(2))
    assert not mx.array_equal(first, second)


NOT_ELEMENTWISE = {
    "mean": lambda y: y - y.mean(-1, keepdims=True),
    "sum": lambda y: y.sum(),
    "softmax": lambda y: mx.softmax(y, -1),
    "log_softmax": nn.log_softmax,
    "rms_norm": lambda y: mx.fast.rms_norm(y, None, 1e-5),
    "cumsum": lambda y: mx.cumsum(y, 0),
    "sort": mx.sort,
    "transpose": lambda y: y.T,
    "reverse": lambda y: y[::-1],
    "first row": lambda y: y + y[0],
    "permute": lambda y: y[mx.arange(N)[::-1]],
    "roll": lambda y: mx.roll(y, 1, 0),
    "flatten": lambda y: y.reshape(-1),
    "reshape and back": lambda y: y.reshape(3, 27).reshape(N, N),
    "enlarge": lambda y: y + mx.zeros((2, N, N)),
    "product": lambda y: y @ B,
}


@policies
@pytest.mark.parametrize("name", NOT_ELEMENTWISE)
def test_reductions_and_reshapes_raise_on_every_route(name, policy):
    with pytest.raises(ValueError, match=r"\[matmul\] epilogue must be element-wise"):
        run(NOT_ELEMENTWISE[name], policy=policy)


@policies
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, s: y if y > 0 else -y,
        lambda y, s: y if s > 0 else -y,
        lambda y, s: max(y, 0),
        lambda y, s: (y > 0 and y < 1) * y,
        lambda y, s: y * s.item(),
        lambda y, s: y * math.exp(s),
        lambda y, s: mx.array(np.tanh(np.array(y))),
        lambda y, s: y + B if y > 0 else y,
    ],
)
def test_a_python_branch_suggests_where(epilogue, policy):
    with pytest.raises(ValueError, match=r"\[matmul\] epilogue .*mx\.where"):
        run(epilogue, mx.array(1.0), policy=policy)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"epilogue": "gelu"}, TypeError, "epilogue must be a function"),
        ({"epilogue": nn.GELU}, TypeError, r"not the class GELU: pass GELU\(\)"),
        ({"epilogue": lambda y: (y, y)}, TypeError, "one mx.array, not tuple"),
        ({"epilogue": lambda y: 1.0}, TypeError, "one mx.array, not float"),
        ({"epilogue": lambda y, b: y}, TypeError, "missing 1 required"),
        ({"epilogue": lambda y: {}["mine"]}, KeyError, "mine"),
        ({"operands": (A,)}, ValueError, "and there is none"),
        ({"epilogue": mx.add, "operands": A}, TypeError, "operands must be a tuple"),
        ({"epilogue": mx.add, "operands": (None,)}, TypeError, r"operands\[0\] .* NoneType"),
        ({"epilogue": mx.add, "operands": (A[0, :4],)}, ValueError, r"\(9, 9\).*\(4,\)"),
        ({"epilogue": mx.add, "operands": (A[None],)}, ValueError, r"operands\[0\].*\(1, 9, 9\)"),
        ({"out_dtype": "float16"}, TypeError, "out_dtype must be an mx.Dtype"),
    ],
)
@policies
def test_bad_arguments_are_named(options, error, words, policy):
    with sk.simulate(), sk.policy(policy), pytest.raises(error, match=words):
        sk.matmul(A, B, **options)


def test_a_users_names_never_reach_the_source():
    zebra_table = columns(1)

    def zebra_function(zebra_sum, zebra_operand):
        return zebra_sum * zebra_table + zebra_operand

    zebra_function.__name__ = zebra_function.__qualname__ = zebra_function.__doc__ = "}; zebra("
    source = planned(zebra_function, A).source
    assert "zebra" not in source
    assert source == planned(lambda y, r: y * zebra_table + r, A).source


def chain(length):
    def epilogue(y):
        for _ in range(length):
            y = -y
        return y

    return epilogue


def test_the_longest_function_runs():
    assert_equal(fused(chain(MAX_PRIMITIVES)), Y)


@pytest.mark.parametrize("length", [MAX_PRIMITIVES + 1, 20_000, 100_000, 300_000])
def test_a_longer_one_is_refused_quickly(length):
    start = time.process_time()
    with pytest.raises(sk.UnsupportedError, match="primitives"):
        run(chain(length))
    assert time.process_time() - start < 3


def test_too_many_arrays_are_refused_quickly():
    def total(y, *operands):
        return sum(operands, y)

    for count in (MAX_ARRAYS + 1, 400):
        operands = [A + i for i in range(count)]
        start = time.process_time()
        with pytest.raises(sk.UnsupportedError, match=f"more than {MAX_ARRAYS} arrays"):
            run(total, *operands)
        assert time.process_time() - start < 1
        result, plan = run(total, *operands, policy="auto")
        assert plan.layer == "stock"
        assert_equal(result, total(mx.array(Y), *operands))


def test_views_that_multiply_are_refused_quickly():
    def epilogue(y, x):
        for _ in range(60):
            x = x.T + x[::-1]
        return y + x

    start = time.process_time()
    with pytest.raises(sk.UnsupportedError, match=r"limit|ways"):
        run(epilogue, A)
    assert time.process_time() - start < 1


@on("m3-max")
def test_one_name_and_two_dtypes_in_one_eval(target):
    def first():
        return lambda y: y + 1

    def second():
        return lambda y: y + 1.5

    a, b = A.astype(mx.float16), B.astype(mx.float16)
    functions = [first(), second()]
    functions[1].__qualname__ = functions[0].__qualname__
    with target.kit() as plans:
        results = [sk.matmul(a, b, epilogue=function) for function in functions]
        results.append(sk.matmul(a.astype(mx.bfloat16), b.astype(mx.bfloat16), epilogue=first()))
        mx.eval(results)
    assert len({plan.source for plan in plans} - {None}) == 3
    for result, added in zip(results, (1, 1.5, 1), strict=True):
        assert_equal(result.astype(mx.float32), Y + added)
