"""A patched module skips its Python only while nothing that it reads has changed."""

import copy
import functools
import gc
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import activations
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear
from mlx_lm.tuner.lora import LoRALinear

import mlx_steelkit as sk
from mlx_steelkit.integrations.guards import Guard
from tests.support.harness import normal
from tests.support.language_models import distance, needs_known_release

X = 4 * normal((1, 40, 32), mx.float32)
GAIN, CALLS, SEEN = 1.0, 0, []


class Base(nn.Module):
    gain = 1.0

    def __init__(self, **settings):
        super().__init__()
        self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 32)
        for name, value in settings.items():
            setattr(self, name, value)

    @property
    def twice(self):
        return 2 * self.gain

    def scaled(self, h, gain=1.0, *, shift=0.0):
        return h * gain + shift


def mlp(between, **settings):
    def call(self, x):
        return self.last(between(self, self.first(x)))

    return type("Net", (Base,), {"__call__": call})(**settings).eval()


def unpatched(model):
    twin = copy.copy(model)
    for name, child in model.items():
        twin[name] = copy.deepcopy(child) if isinstance(child, nn.Module) else child
    sk.unpatch(twin)
    return twin


def run(model, x=X, tolerance=1e-5):
    """The plans of its launches, once its result has been compared with an unpatched twin's."""
    with sk.simulate(checked=False) as simulation:
        found = model(x)
    expected = unpatched(model)(x)
    assert found.dtype == expected.dtype and distance(found, expected) < tolerance
    return [launch.plan for launch in simulation.launches]


def is_fused(model, x=X, tolerance=1e-5):
    return any(getattr(plan.problem, "program", None) for plan in run(model, x, tolerance))


def test_a_guard_serves_any_root_of_which_its_facts_are_true():
    guard = Guard({"gain": 0.0, "items": [1]})
    guard.fix(guard.read("{}['gain']", guard.root))
    assert not guard.test("'shift' in {}", guard.root)
    place = guard.hold(guard.read("{}['items']", guard.root))
    holds, items = guard.compiled(), [2]
    assert holds({"gain": float("0"), "items": items})[place] is items
    for change in ({"gain": -0.0}, {"gain": 0}, {"gain": np.zeros(2)}, {"shift": 1}):
        assert holds({"gain": 0.0, "items": items} | change) is None
    assert holds({}) is None


def in_a_closure():
    gain = 1.0

    def change(*_):
        nonlocal gain
        gain = 3.0

    return (lambda m, h: h * gain), change


SETTINGS = {
    "a global": (lambda m, h: h * GAIN, lambda m, patch: patch.setitem(globals(), "GAIN", 3.0)),
    "a closure": in_a_closure(),
    "a dict": (lambda m, h: h * m.table["gain"], lambda m, _: m.table.update(gain=3.0)),
    "a new key": (lambda m, h: h * m.table.get("new", 1.5), lambda m, _: m.table.update(new=3.0)),
    "a config": (lambda m, h: h * m.config.gain, lambda m, _: setattr(m.config, "gain", 3.0)),
    "a list": (lambda m, h: h * sum(m.gains), lambda m, _: m.gains.append(2.0)),
    "the class": (lambda m, h: h * m.gain, lambda m, patch: patch.setattr(Base, "gain", 3.0)),
    "a property": (lambda m, h: h * m.twice, lambda m, _: setattr(m, "gain", 3.0)),
    "a new attribute": (
        lambda m, h: h * getattr(m, "new", 1.5),
        lambda m, _: setattr(m, "new", 3.0),
    ),
    "a default": (
        lambda m, h: m.scaled(h),
        lambda m, patch: patch.setattr(Base.scaled, "__defaults__", (3.0,)),
    ),
    "a keyword's default": (
        lambda m, h: m.scaled(h),
        lambda m, patch: patch.setitem(Base.scaled.__kwdefaults__, "shift", 3.0),
    ),
    "a method": (
        lambda m, h: m.scaled(h),
        lambda m, patch: patch.setattr(Base, "scaled", lambda _, h: h * 3.0),
    ),
    "a partial": (
        lambda m, h: m.leaky(h),
        lambda m, _: m.leaky.keywords.update(negative_slope=0.7),
    ),
    "an op": (lambda m, h: mx.tanh(h), lambda m, patch: patch.setattr(mx, "tanh", mx.abs)),
    "an identity": (
        lambda m, h: h * (1.5 if m.config is m.other else 3.0),
        lambda m, _: setattr(m, "other", m.config),
    ),
}


@pytest.mark.sweep(keep=["a global", "a closure", "the class"])
@pytest.mark.parametrize("where", SETTINGS)
def test_an_mlp_stays_fused_and_right_when_what_it_reads_changes(where, monkeypatch):
    between, change = SETTINGS[where]
    model = mlp(
        between,
        table={"gain": 1.0},
        gains=[1.0],
        leaky=functools.partial(nn.leaky_relu, negative_slope=0.2),
        **{name: types.SimpleNamespace(gain=1.0) for name in ("config", "other")},
    )
    sk.patch(model)
    before = model(X)
    assert is_fused(model)
    change(model, monkeypatch)
    assert is_fused(model) and distance(model(X), unpatched(model)(X)) < 1e-5
    assert distance(model(X), before) > 0.1


def test_an_mlp_may_read_shapes_and_call_its_base_class():
    class Parent(Base):
        def __call__(self, x):
            return self.last(self.first(x) * x.shape[1])

    class Child(Parent):
        def __call__(self, x):
            return super().__call__(x)

    sk.patch(model := Child().eval())
    assert is_fused(model) and is_fused(model, X[:, :37])


def counted(m, h):
    global CALLS
    CALLS += 1
    return h


def excused(m, h):
    try:  # noqa: SIM105
        SEEN.append(h)
    except Exception:
        pass
    return h


def stored(m, h):
    m.table[len(m.table)] = h.shape
    return h


class Watched:
    def __getattr__(self, name):
        SEEN.append(name)
        return 1.0


@pytest.mark.parametrize(
    "between",
    [
        lambda m, h: SEEN.append(h) or h,
        lambda m, h: m.hook(h) or h,
        lambda m, h: print(h.shape) or h,
        lambda m, h: h * m.watched.gain,
        lambda m, h: h * next(m.numbers),
        counted,
        excused,
        stored,
    ],
)
def test_a_side_effect_happens_once_for_each_call_and_never_in_patch(between, capsys):
    numbers = iter([1.0] * 9)
    model = mlp(between, hook=SEEN.append, table={}, watched=Watched(), numbers=numbers)

    def effects():
        printed = capsys.readouterr().out.count("\n")
        return len(SEEN) + CALLS + len(model.table) + printed - numbers.__length_hint__()

    before = effects()
    assert "" in sk.patch(model).skipped and effects() == before
    with sk.simulate(checked=False) as simulation:
        for _ in range(3):
            model(X)
    assert effects() == before + 3 and len(simulation.launches) == 6


def test_a_hook_that_comes_later_is_called_and_fusion_returns_when_it_goes():
    sk.patch(model := mlp(lambda m, h: (m.hook and m.hook(h)) or nn.relu(h), hook=None))
    seen = []
    assert is_fused(model)
    model.hook = seen.append
    assert not is_fused(model) and [h.shape for h in seen] == [X.shape] * 2
    model.hook = None
    assert is_fused(model)


def test_a_change_to_its_input_reaches_the_caller():
    class Doubling(Base):
        def __call__(self, x):
            x *= 2
            return self.last(nn.relu(self.first(x)))

    sk.patch(model := Doubling().eval())
    expected = unpatched(model)(mx.array(X))
    assert distance(model(x := mx.array(X)), expected) < 1e-5 and mx.array_equal(x, 2 * X)
    with sk.simulate(checked=False) as simulation:
        assert distance(model(x := mx.array(X)), expected) < 1e-5 and mx.array_equal(x, 2 * X)
    assert simulation.launches[0].plan.problem.program


def clamped(m, h):
    top = mx.finfo(h.dtype).max
    return mx.clip(mx.square(h), -top, top)


_compiled_clamp = mx.compile(lambda h: clamped(None, h))
_compiled_limit = mx.compile(lambda h: mx.minimum(mx.square(h), mx.finfo(h.dtype).max))


@pytest.mark.parametrize(
    ("between", "is_fusable"),
    [
        (clamped, True),
        (lambda m, h: _compiled_clamp(h), False),
        (lambda m, h: _compiled_limit(h), True),
        (lambda m, h: mx.nan_to_num(mx.square(h)), True),
        (lambda m, h: mx.square(h.astype(mx.float32)), False),
    ],
)
def test_an_mlp_is_judged_in_the_dtype_of_each_call(between, is_fusable):
    sk.patch(model := mlp(between))
    model(X)
    model.last.weight *= 0.1
    model.set_dtype(mx.float16)
    assert is_fused(model, (200 * X).astype(mx.float16), 0.01) == is_fusable


def test_a_compiled_function_keeps_what_it_first_saw(monkeypatch):
    frozen = mx.compile(lambda h: h * GAIN)
    models = mlp(lambda m, h: frozen(h)), mlp(lambda m, h: activations.swiglu(h, h))
    for model in models:
        model(X), model(X), sk.patch(model)
    assert [is_fused(model) for model in models] == [False, True]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    monkeypatch.setattr(nn, "silu", nn.tanh)
    assert not any(is_fused(model) for model in models)


def tripled(h):
    return 3 * h


def test_a_compiled_function_keeps_the_function_that_it_first_saw(monkeypatch):
    frozen = mx.compile(lambda h: tripled(h))
    model = mlp(lambda m, h: frozen(nn.relu(h)))
    model(X), (before := model(X)), sk.patch(model)
    monkeypatch.setitem(globals(), "tripled", lambda h: h)
    assert is_fused(model) and distance(unpatched(model)(X), before) < 1e-5


def test_no_model_gets_anothers_activation():
    one = mlp(lambda m, h: m.config.gain * (mx.stop_gradient(h) if m.detach else h))
    one.config, one.detach = types.SimpleNamespace(gain=2.0), True
    other = copy.deepcopy(one)
    other.detach = False
    expected = mx.grad(lambda x: other(x).sum())(X)
    sk.patch(one), one(X), sk.patch(other)
    one.config.gain = 5.0
    assert is_fused(other) and is_fused(one)
    with sk.simulate(checked=False):
        assert distance(mx.grad(lambda x: other(x).sum())(X), expected) < 1e-5
        assert not mx.grad(lambda x: one(x).sum())(X).any()


@pytest.mark.sweep
@needs_known_release
def test_all_values_of_a_float_attribute_share_a_kernel():
    model, experts = (
        mlp(lambda m, h: nn.gelu(h) * m.gain),
        SwitchGLU(32, 32, 2, activations.SwigluOAI()).eval(),
    )
    sk.patch(model), sk.patch(experts)
    indices, programs = mx.zeros((1, 40, 1), mx.uint32), set()
    for value in (0.5, 1.0, 2.0, 1.702, 3.25):
        model.gain = experts.activation._limit = value
        programs.add(run(model)[0].problem.program)
        with sk.simulate(checked=False) as simulation:
            assert distance(experts(X, indices), unpatched(experts)(X, indices)) < 1e-5
        programs.add(simulation.launches[0].plan.problem.program)
    assert len(programs) == 2 and all(programs)


def test_nothing_that_was_read_is_kept_alive():
    model = mlp(lambda m, h: m.function(h))
    model.function = lambda h, owner=model: h * owner.gain
    sk.patch(model)
    assert is_fused(model)
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "__call__"), (mx, "addmm")])
def test_another_librarys_patch_of_a_layer_is_honoured(owner, name, is_first, monkeypatch):
    model, usual = mlp(lambda m, h: nn.relu(h)), getattr(owner, name)
    if not is_first:
        sk.patch(model)
        assert is_fused(model)
    monkeypatch.setattr(owner, name, functools.wraps(usual)(lambda *args: 2 * usual(*args)))
    if is_first:
        report = sk.patch(model)
        assert "first" not in report.patched
        assert "" in report.patched if owner is nn.Linear else "replaced" in report.skipped["first"]
    # A layer's new code is recorded like any other. MLX's own ops are called by a replay too.
    assert is_fused(model) if owner is nn.Linear else not run(model)


def test_a_parameter_means_nothing_by_its_name():
    plain, coded = nn.Linear(32, 32), nn.QuantizedLinear(32, 32, group_size=32)
    plain.scales = plain.biases = coded.global_scale = mx.full(32, 3.0)
    for layer in (plain, coded):
        sk.patch(layer)
        assert len(run(layer)) == 1


def test_unusual_layers_run_their_own_code():
    class Normed(nn.Linear):
        def __getitem__(self, name):
            return 2 * super().__getitem__(name)

    wide, adapted = nn.Linear(32, 32), LoRALinear(32, 32).eval()
    sk.patch(wide), sk.patch(adapted), sk.patch(normed := Normed(32, 32))
    wide.bias = normal((40, 1), mx.float32)
    adapted.scale, adapted.lora_b = mx.arange(32.0), normal((8, 32), mx.float32)
    assert not run(wide) and not run(normed)
    assert [any(plan.problem.low_ranks) for plan in run(adapted)] == [False]


def test_unusual_inputs_get_the_layers_own_code():
    adapted, experts = LoRALinear(32, 32).eval(), SwitchLinear(32, 32, 2)
    adapted.lora_b = normal((8, 32), mx.float32)
    sk.patch(adapted), sk.patch(experts)
    assert not run(adapted, X.astype(mx.int32))  # whose update is cast to integers
    assert mx.array_equal(*(each(X[0], mx.array(1)) for each in (experts, unpatched(experts))))


def test_adapters_draw_their_dropout_in_the_originals_order():
    class Backwards(Base):
        def __call__(self, x):
            up = self.up(x)
            return self.last(nn.silu(self.first(x)) * up)

    model = Backwards(up=nn.Linear(32, 32))
    for name in ("first", "up", "last"):
        model[name] = LoRALinear.from_base(model[name], dropout=0.5, scale=1.0)
        model[name].lora_b = normal((8, 32), mx.float32)
    mx.random.seed(0)
    expected = model(X)
    mx.random.seed(0)
    sk.patch(model)
    with sk.simulate(checked=False) as simulation:
        assert distance(model(X), expected) < 1e-5
    assert "gated_linear" in [launch.plan.op for launch in simulation.launches]


def asserting(m, h):
    if h.dtype == mx.float32:
        raise AssertionError
    return h


def test_patch_raises_on_no_model_that_runs():
    class Registering(nn.Linear):
        def __init_subclass__(cls):
            raise RuntimeError("this class is final")

    class Frozen(nn.Linear):
        def __setattr__(self, name, value):
            if "bias" in self:
                raise AttributeError(name)
            super().__setattr__(name, value)

    counting, parent = mlp(lambda m, h: nn.relu(h), counts=np.zeros(3)), nn.Sequential()
    parent.layers = [Registering(32, 32), Frozen(32, 32), counting, mlp(asserting)]
    counting.first.owner = parent
    report = sk.patch(parent)
    assert list(report.skipped) == ["layers.3"] and "AssertionError" in report.skipped["layers.3"]
    counting.counts = np.ones(3)
    assert len(sk.explain(nn.Sequential(*parent.layers[:3]), X)) == 4
    sk.unpatch(parent)
    assert type(parent.layers[1]) is Frozen
