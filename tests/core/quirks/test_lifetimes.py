"""MLX frees a compiled graph under a lock, so the graph must not own another compiled function."""

import signal
import subprocess
import sys
import weakref

import mlx.core as mx
import pytest

from mlx_steelkit.core.quirks.replay import compiled

OUTLIVING = """
import mlx.core as mx
from mlx_steelkit.core.quirks.replay import compiled

def step(x):
    rule, ruled = compiled(mx.negative), mx.custom_function(mx.negative)
    ruled.vjp(lambda _, cotangent, __: rule(cotangent))
    return ruled(x) + rule(x)

step = mx.compile(step)
print(step(mx.array(2)).item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it may hang instead")
def test_mlx_aborts_when_a_compiled_graph_is_another_compiled_functions_last_owner(tmp_path):
    script = OUTLIVING.replace("compiled(mx.negative)", "mx.compile(lambda x: -x)") + "del step"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=120)
    assert done.returncode == -signal.SIGABRT and b"deadlock" in done.stderr


@pytest.mark.parametrize("ending", ["del step", ""], ids=["freed", "at exit"])
def test_a_users_compiled_graph_may_be_a_replays_last_owner(ending):
    done = subprocess.run([sys.executable, "-c", OUTLIVING + ending], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"-4\n", b"")


def test_a_dropped_replay_is_freed_by_the_next():
    def function(x):
        return -x

    watch = weakref.ref(function)
    compiled(function)(mx.ones(1))
    del function
    compiled(mx.negative)
    assert watch() is None


COMPILED_EPILOGUE = """
import gc, weakref
import mlx.core as mx
import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.runtime.context import Route, Session, routed
from mlx_steelkit.tracer.trace import _slot

# Only the graph matters, and MLX builds no kernel's node without Metal.
mx.fast.metal_kernel = lambda *_, **__: lambda inputs, **_: [inputs[0] @ inputs[1]]
session, watched = Session(parse_chip("m3-max"), plans=[]), []

def step(x):
    state = STATE
    function = lambda y: y * 2 if state else y
    watched.append(weakref.ref(function))
    inner = mx.compile(function)
    return sk.matmul(x, x, epilogue=EPILOGUE)

step = mx.compile(step)
with routed(Route("kit", session)):
    step(mx.ones((64, 64)))
_slot.cache_clear()
del step
gc.collect()
print(session.plans[0].layer, watched[0]())
"""


@pytest.mark.sweep(keep=["inner-cached", "lambda.*traced"])
@pytest.mark.parametrize("state", ["True", "[True]"], ids=["cached", "traced each time"])
@pytest.mark.parametrize("epilogue", ["inner", "lambda y: -inner(y)"])
def test_a_users_compiled_graph_may_be_a_compiled_epilogues_last_owner(state, epilogue):
    script = COMPILED_EPILOGUE.replace("STATE", state).replace("EPILOGUE", epilogue)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"steel None\n", b"")


REBUILT_MODEL = """
import gc, weakref
import mlx.core as mx
import mlx.nn as nn
import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.runtime.context import Route, Session, routed

def kernel(*, inputs, output_shapes, output_dtypes, **_):
    return [mx.full(s, inputs[0].sum(), t) for s, t in zip(output_shapes, output_dtypes)]

mx.fast.metal_kernel = lambda *_, **__: kernel
session, watched = Session(parse_chip("m3-max"), plans=[]), []

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, sample = mx.ones(64), lambda logits: logits.argmax()
        self.sample = mx.compile(sample)
        watched.append(weakref.ref(sample))

    def __call__(self, x):
        return CALL.sum()

with routed(Route("kit", session)):
    for _ in range(3):
        model = Model()
        model.sample(mx.ones(2))
        step = mx.compile(TRANSFORM(lambda x, model=model: model(x)))
        if OWNS_STEP:
            model.step = step
        mx.eval(step(mx.ones((1, 1, 64, 64))))
del model, step
while gc.collect():
    pass
print({plan.layer for plan in session.plans}, [each() for each in watched])
"""


@pytest.mark.sweep(keep=["epilogue-training", "score-forward"])
@pytest.mark.parametrize(
    ("transform", "owns_step"),
    [("", False), ("", True), ("mx.value_and_grad", False)],
    ids=["forward", "its own step", "training"],
)
@pytest.mark.parametrize(
    "call",
    [
        "sk.matmul(x, x, epilogue=lambda y: y * self.gain)",
        "sk.flex_attention(x, x, x, score_mod=lambda s, b, h, i, j: s * self.gain[j])",
    ],
    ids=["epilogue", "score"],
)
def test_a_model_and_its_compiled_step_can_be_made_again(call, transform, owns_step):
    script = REBUILT_MODEL.replace("CALL", call).replace("TRANSFORM", transform)
    script = script.replace("OWNS_STEP", str(owns_step))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "{'steel'} [None, None, None]\n", "")
