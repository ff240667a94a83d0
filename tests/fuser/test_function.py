"""`sk.compile` keeps mx.compile's contract, and gradients stay right."""

import copy
import dataclasses
import functools
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import pytest
from mlx.utils import tree_flatten

import mlx_steelkit as sk
from mlx_steelkit.fuser.function import MAX_TRACES
from mlx_steelkit.fuser.rules import products
from tests.support.fusing import arrays, assert_close, gradients, name_of, plans_of, uncompiled
from tests.support.processes import printed

X, W = arrays((3, 8), (8, 8))


def layer(x, w):
    return mx.tanh(x @ w.T)


def counted(fn):
    runs = []
    return sk.compile(lambda *args, **kwargs: runs.append(0) or fn(*args, **kwargs)), runs


def test_it_is_loaded_on_first_use():
    code = "import sys, mlx_steelkit as sk; f = lambda: print('mlx_steelkit.fuser' in sys.modules)"
    assert printed(f"{code}; f(); sk.compile; f()").split() == ["False", "True"]


def test_trees_constants_and_keywords():
    def fn(tree, *, scale, self=None):
        return {"y": [layer(*tree["pair"]), tree["pair"][0]], "scale": scale}

    fast, runs = counted(fn)
    for scale in (1, 1, 1.0, True, 0.0, -0.0, "one", None, 1):
        found = fast({"pair": (X, W)}, scale=scale, self=0)
        assert repr(found["scale"]) == repr(scale)
        assert_close(found["y"], [layer(X, W), X])
    assert len(runs) == 7 and fast.reason is None


def test_a_dataclass_as_the_result():
    Result = dataclasses.make_dataclass("Result", ["y", "name"], frozen=True)
    fast = sk.compile(lambda x: Result(-x, "negated"))
    for x in (X, 2 * X):
        assert fast(x).name == "negated" and fast(x).y.tolist() == (-x).tolist()


def test_a_dataclass_with_more_or_less_than_its_fields():
    @dataclasses.dataclass
    class Result:
        y: mx.array
        unset: mx.array = dataclasses.field(init=False)

        def __post_init__(self):
            self.negated, self.whole = -self.y, self

    found = sk.compile(Result)(X)
    assert found.negated.tolist() == (-X).tolist() and found.whole is found


def test_bad_arguments():
    with pytest.raises(ValueError, match="one is a set"):
        sk.compile(layer)(X, {1})
    with pytest.raises(TypeError, match="fn must be callable"):
        sk.compile(X)
    with pytest.raises(TypeError, match="inputs must be a list"):
        sk.compile(layer, X)
    with pytest.raises(ValueError, match="eval"):
        sk.compile(lambda x: x.sum().item())(X)


def test_an_argument_that_is_changed_in_place_or_given_twice():
    def fn(x, y):
        x += 1
        return x @ y.T

    x = X * 1
    assert_close(sk.compile(fn)(x, x), (X + 1) @ X.T)
    assert_close(x, X)


def test_traces_are_bounded():
    fast, runs = counted(mx.negative)
    for size in (*range(MAX_TRACES + 1), MAX_TRACES, 1, 0):
        fast(mx.zeros(size))
    assert len(runs) == MAX_TRACES + 2


def test_each_call_follows_the_current_policy_and_session():
    fast = sk.compile(layer)
    for _ in range(2):
        assert_close(fast(X, W), layer(X, W))
        assert [name_of(plan) for plan in plans_of(fast, X, W)] == ["linear+"]
        with sk.policy("stock"):
            assert [plan.layer for plan in sk.explain(fast, X, W, chip="m3-max")] == ["stock"]
    if mx.default_device() == mx.cpu:
        with sk.policy("kit"), pytest.raises(sk.UnsupportedError):
            fast(X, W)


def test_threads():
    fast = sk.compile(layer)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: fast(X, W).tolist(), range(4)))
    assert_close(mx.array(found), mx.stack([layer(X, W)] * 4))


@pytest.mark.parametrize("compile", [mx.compile, sk.compile])
def test_captured_arrays_and_state(compile):
    frozen, state, log = [W], {"w": (W * 1,)}, []

    def fn(x):
        state["w"] = (state["w"][0].T,)
        log[:] = [x @ state["w"][0]]
        return x @ frozen[0]

    fast = compile(fn, inputs=state, outputs=[state, log])
    for w in (W.T, W):
        assert_close(fast(X), X @ W)
        assert_close([state["w"][0], log], [w, [X @ w]])
        frozen[0] = -W


@pytest.mark.parametrize("is_declared", [False, True])
def test_random_state(is_declared):
    def draws(compile):
        mx.random.seed(3)
        state = {"inputs": mx.random.state, "outputs": mx.random.state} if is_declared else {}
        key, fast = mx.random.state[0], compile(lambda: mx.random.permutation(8), **state)
        return [each.tolist() for each in (fast(), fast(), mx.random.state[0], key)]

    found = draws(sk.compile)
    assert found == draws(mx.compile) and (found[0] != found[1]) == is_declared


def test_a_module_is_a_function_of_its_current_parameters():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.999), nn.Linear(8, 4)).eval()
    for fast in (sk.compile(model), sk.compile(model.__call__)):
        for change in (
            lambda: model.update({"layers": [{"weight": -model.layers[0].weight}]}),
            lambda: model.layers.append(nn.Linear(4, 4)),
            lambda: model.layers.append(nn.Softmax()),
        ):
            with uncompiled():
                assert_close(fast(X), model(X))
                change()
                assert_close(fast(X), model(X))
    with uncompiled():
        before = fast(X)
        model.train()
        assert not mx.allclose(fast(X), before)


def test_a_compiled_child_stays_a_part_of_its_model():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8), nn.Dropout(0.999))
    model.layers[1:] = map(sk.compile, model.layers[1:])
    names = {"layers.0.weight", "layers.0.bias", "layers.1.module.weight", "layers.1.module.bias"}
    assert dict(tree_flatten(model.parameters())).keys() == names
    found = nn.value_and_grad(model.eval(), lambda: model(X).sum())()[1]
    assert found["layers"][1]["module"]["bias"].tolist() == [3] * 8

    nn.quantize(model, class_predicate=lambda path, _: path == "layers.1.module")
    first, second = model.layers[0], model.layers[1].module
    assert type(second) is nn.QuantizedLinear
    with uncompiled():
        assert_close(model(X), second(first(X)))
        assert_close(copy.deepcopy(model)(X), model(X))
    assert model.layers[1].reason is None


def test_a_module_that_holds_its_own_compiled_method_can_be_copied():
    model = nn.Linear(8, 8)
    model.fast = sk.compile(model.__call__)
    with uncompiled():
        before, twin = model.fast(X), copy.deepcopy(model)
        twin.bias = twin.bias + 1
        assert_close([model.fast(X), twin.fast(X)], [before, before + 1])


def test_a_parameter_that_is_also_captured():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm(8))
    mx.eval(model.state)
    model.layers.append(lambda x, w=model.layers[0].weight: x @ w)
    plain, fast = copy.deepcopy(model), sk.compile(model)
    for _ in range(2):
        assert_close([fast(X), model.parameters()], [plain(X), plain.parameters()])
        assert "captured" in fast.reason
    with pytest.raises(ValueError, match="uncaptured inputs"):
        sk.compile(model, outputs=[])(X)


def test_one_trace_serves_modules_of_a_kind():
    fast, runs = counted(lambda module, x: module(x))
    for module in (nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8, 1.0), nn.LayerNorm(8, 9.0)):
        weight = module.weight
        with uncompiled():
            assert_close(fast(module, X), module(X))
        assert module.weight is weight
    assert len(runs) == 3


def test_a_modules_own_updates_are_kept():
    class Counting(nn.BatchNorm):
        def __call__(self, x):
            if "calls" not in self:
                self.calls = mx.array(0)
            self.calls += 1
            return super().__call__(x)

    plain, model = Counting(8), Counting(8)
    fast = sk.compile(model)
    for _ in range(3):
        with uncompiled():
            assert_close([fast(X), dict(model)], [plain(X), dict(plain)])


def test_as_a_methods_decorator_and_nested():
    class Model(nn.Module):
        @sk.compile
        def __call__(self, x):
            """Its doc."""
            return x @ self.w.T

    model = Model()
    model.w = W
    assert_close(model(X), X @ W.T)
    plans = plans_of(sk.compile(lambda model, x: -model(x)), model, X)
    assert list(map(name_of, plans)) == ["linear+"] and Model.__call__.__doc__ == "Its doc."


def test_a_function_that_calls_the_kit_itself():
    fast = sk.compile(lambda x, w: sk.linear(x, w) @ w)
    assert_close(fast(X, W), X @ W.T @ W)
    for _ in range(2):
        assert list(map(name_of, plans_of(fast, X, W))) == ["linear"]
    assert fast.reason == "it calls the kit itself"


@pytest.mark.parametrize("op", [lambda x, w, bias: x @ x, lambda x, w, bias: x.T])
def test_an_op_that_refuses_or_gives_another_shape_is_not_used(op, monkeypatch):
    monkeypatch.setattr(products, "linear", op)
    plain = lambda x, w: x @ w.T  # noqa: E731
    for run in (lambda f: f(X, W), uncompiled()(lambda f: f(X, W)), lambda f: gradients(f, X, W)):
        fast = sk.compile(plain)
        assert_close(run(fast), run(plain))
        assert "MLX" in fast.reason


def test_nothing_keeps_a_module_alive():
    fast, module = sk.compile(lambda module, x: module(x)), nn.Linear(8, 8)
    fast(module, X)
    watch = weakref.ref(module)
    del module
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize("can_export", [True, False])
def test_a_training_step(can_export):
    def trained(compile):
        mx.random.seed(0)
        model, optimizer = nn.Linear(8, 8), optimizers.SGD(0.1, momentum=0.9)
        square = mx.square if can_export else mx.checkpoint(mx.square)
        state = [model.state, optimizer.state]

        def step(x):
            loss, found = nn.value_and_grad(model, lambda: square(model(x)).sum())()
            optimizer.update(model, found)
            return loss

        fast = compile(step, state, state)
        with uncompiled():
            return fast, [[fast(X) for _ in range(3)], model.parameters()]

    fast, found = trained(sk.compile)
    assert_close(found, trained(lambda step, *_: step)[1])
    assert (fast.reason is None) == can_export


def test_gradients_use_the_fused_ops():
    fast = sk.compile(layer)
    plans = plans_of(gradients, fast, X, W)
    assert name_of(plans[0]) == "linear+" and len(plans) > 2


@pytest.mark.sweep
def test_gradients_on_kernels():
    with sk.simulate(checked=False) as run:
        assert_close(gradients(sk.compile(layer), X, W), gradients(layer, X, W))
    assert len(run.launches) > 2


@mx.custom_function
def reversed_gradient(x):
    return x


reversed_gradient.vjp(lambda _, cotangent, __: -cotangent)


@pytest.mark.parametrize(
    "step", [mx.stop_gradient, mx.compile(lambda x: mx.stop_gradient(x)), reversed_gradient]
)
def test_what_export_drops_still_holds(step):
    fn = lambda x, w: layer(x, w) @ step(w)  # noqa: E731
    fast = sk.compile(fn)
    fast(X, W)
    assert_close(gradients(fast, X, W), gradients(fn, X, W))
    assert "stop_gradient or a custom rule" in fast.reason


def test_a_captured_array_gets_its_gradient():
    held = [W, mx.array(2.0)]
    plain = lambda x: layer(x, held[0]) * held[1]  # noqa: E731
    fast = sk.compile(plain)
    fast(X)

    def through(fn):
        def outer(w, scale):
            held[:] = mx.stop_gradient(w) + w, scale
            return fn(X)

        return gradients(outer, W, mx.array(2.0))

    assert_close(through(fast), through(plain))
    assert "captured" in fast.reason


def test_a_modules_gradients_and_its_dropout():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    fast, found = sk.compile(model), []
    for fn in (model, fast):
        mx.random.seed(0)
        found.append([nn.value_and_grad(model, lambda f=fn: f(X).sum())() for _ in range(2)])
    assert_close(*found)
    assert fast.reason is None


def test_other_transforms():
    fast, batch = sk.compile(layer), mx.stack([X, -X])
    for transformed in (
        lambda fn: mx.vmap(fn, (0, None))(batch, W),
        lambda fn: mx.vmap(lambda x: sk.compile(lambda: fn(x, W))())(batch),
        lambda fn: mx.jvp(fn, [X, W], [X, W]),
        lambda fn: mx.compile(fn)(X, W),
        lambda fn: gradients(mx.checkpoint(fn), X, W),
        lambda fn: gradients(lambda x, w: gradients(fn, x, w), X, W),
    ):
        assert_close(transformed(fast), transformed(layer))


def test_with_compile_disabled_the_function_runs_as_written():
    fast = sk.compile(lambda x: x * x.sum().item())
    mx.disable_compile()
    try:
        assert_close(fast(X), X * X.sum())
    finally:
        mx.enable_compile()


class Gain(nn.Module):
    """`effect` runs at each call, and gives what is added to the result."""

    def __init__(self, effect=lambda self, x: 0, gain=2.0):
        super().__init__()
        self.gain, self.pair, self.count = mx.array(gain), [mx.ones(2), mx.zeros(2)], 0
        self.effect = effect

    def __call__(self, x):
        return x * self.gain + self.effect(self, x)


def test_shared_modules_and_separate_ones_have_their_own_traces():
    fast, one, other = sk.compile(lambda f, g, x: f(g(x))), Gain(), Gain(gain=3.0)
    with uncompiled():
        for f, g, gain in ((one, one, 4), (one, other, 6), (other, other, 9)):
            assert_close(fast(f, g, X), gain * X)
    assert (one.gain.item(), other.gain.item()) == (2, 3)


def test_a_module_that_holds_its_parent_or_is_a_dataclass():
    parent = dataclasses.make_dataclass("Parent", ["child"], bases=(nn.Module,))(Gain())
    parent.child._parent = parent
    with uncompiled():
        assert_close(sk.compile(lambda parent, x: parent.child(x))(parent, X), 2 * X)


@pytest.mark.parametrize("wrap", [functools.partial, sk.compile])
def test_a_wrapped_module_is_still_followed(wrap):
    model = Gain()
    fast = sk.compile(wrap(model))
    with uncompiled():
        for gain in (2.0, 3.0):
            model.gain = mx.array(gain)
            assert_close(fast(X), gain * X)


def test_freezing_is_followed():
    def step(model, x):
        return nn.value_and_grad(model, lambda: model(x).sum())()[1]

    fast, model = sk.compile(step), nn.Linear(8, 2)
    with uncompiled():
        for change in (model.unfreeze, lambda: model.freeze(keys="bias"), model.unfreeze):
            change()
            assert_close(fast(model, X), step(model, X))


EFFECTS = {
    "counts": lambda self, x: setattr(self, "count", self.count + 1) or self.count,
    "remembers": lambda self, x: self.setdefault("first", x + 1),
    "caches a property": lambda self, x: vars(self).setdefault("first", x + 1),
    "forgets": lambda self, x: self.pair.__setitem__(0, None) or 0,
    "makes a new list": lambda self, x: setattr(self, "pair", [self.pair[0], x + 1]) or 0,
    "draws": lambda self, x: self.setdefault("noise", mx.random.normal(x.shape)),
    "calls the kit": lambda self, x: self.setdefault("first", sk.linear(x, W)),
}


@pytest.mark.parametrize("name", EFFECTS)
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: lambda x: mx.vjp(f, [x], [x])])
def test_a_module_changes_as_it_would_uncompiled(name, transform):
    def history(compile):
        mx.random.seed(0)
        model = Gain(EFFECTS[name])
        fast = transform(compile(model))
        with uncompiled():
            results = [fast(X), fast(-X), model(X)]
        held = [x for _, x in tree_flatten(dict(model)) if x is not None]
        return results, held, mx.array(model.count)

    assert_close(history(sk.compile), history(lambda model: model))


def test_a_failed_trace_leaves_the_state_as_it_was():
    model, log = Gain(lambda self, x: log.append(x) or self.setdefault("y", x).sum().item()), []
    with pytest.raises(ValueError, match="eval"):
        sk.compile(model, outputs=log)(X)
    assert "y" not in model and not log


def test_threads_that_share_a_module():
    model = Gain(lambda self, x: time.sleep(0.02) or 0)
    fast, gain = sk.compile(model), model.gain
    mx.eval(X, gain)

    def call(_):
        with uncompiled():
            return fast(X).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(3))) == [(2 * X).tolist()] * 3
    assert model.gain is gain


def test_results_are_new_arrays():
    fast, x = sk.compile(lambda x: (mx.array([1.0]), mx.stop_gradient(x))), mx.array([2.0])
    with uncompiled():
        for _ in range(2):
            for result, expected in zip(fast(x), (1, 2), strict=True):
                assert result.item() == expected
                result += 1


def test_emptied_outputs_do_not_reach_a_module():
    log = []
    model = Gain(lambda self, x: log.append(x) or setattr(self, "gain", -self.gain) or 0)
    fast = sk.compile(model, outputs=log)
    with uncompiled():
        for gain in (-2, 2):
            fast(X)
            log.clear()
            assert model.gain.tolist() == gain
