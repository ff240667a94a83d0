"""Errors, policies and explanations."""

import os
import subprocess
import sys
import threading

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from tests.support.harness import assert_product, normal, on


def ones(*shape, dtype=mx.float32):
    return mx.ones(shape, dtype)


BAD_CALLS = {
    "inner sizes": ("matmul", (ones(2, 3), ones(4, 5)), r"last dimension of a .* b \(4, 5\)"),
    "scalar": ("matmul", (ones(), ones(4, 5)), "a must have at least one dimension"),
    "batches": ("matmul", (ones(2, 1, 3), ones(3, 3, 1)), "do not broadcast"),
    "integers": ("matmul", (ones(2, dtype=mx.int32),) * 2, "floating-point .* int32"),
    "large c": ("addmm", (ones(2, 2, 2), ones(2, 3), ones(3, 2)), r"c must broadcast .*\(2, 2\)"),
}


@pytest.mark.parametrize("policy", ["auto", "kit", "stock"])
@pytest.mark.parametrize(("op", "arguments", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_what_mlx_refuses_is_refused_by_name(op, arguments, message, policy):
    with pytest.raises(ValueError):
        getattr(mx, op)(*arguments)
    with sk.policy(policy), pytest.raises(ValueError, match=message):
        getattr(sk, op)(*arguments)


def test_linear_names_its_own_arguments():
    with pytest.raises(ValueError, match=r"x must match the last of w: got x \(2, 3\), w \(3, 4\)"):
        sk.linear(ones(2, 3), ones(3, 4))
    with pytest.raises(ValueError, match="bias must broadcast"):
        sk.linear(ones(2, 3), ones(4, 3), ones(5))
    with pytest.raises(ValueError, match=r"w must be \(out, in\)"):
        sk.linear(ones(2, 3), ones(3))
    with pytest.raises(TypeError, match=r"w must be an mx\.array or a Quantized, not list"):
        sk.linear(ones(2, 3), [[1.0] * 3])


def test_complex_input_takes_the_stock_route():
    a = normal((5, 4), mx.float32) * (1 + 2j)
    (plan,) = sk.explain(sk.matmul, a, a.T, chip="m3-max")
    assert (plan.layer, plan.tile, plan.source) == ("stock", None, None)
    assert "complex64" in plan.reason
    assert mx.array_equal(sk.matmul(a, a.T), a @ a.T)
    with sk.simulate(), pytest.raises(sk.UnsupportedError, match="complex64"):
        sk.matmul(a, a.T)


def test_kit_never_falls_back():
    with sk.policy("kit"), pytest.raises(sk.UnsupportedError, match=r"no Apple or Hopper GPU|CPU"):
        sk.matmul(ones(9, 9), ones(9, 9), stream=mx.cpu)


def test_stock_inside_a_simulation_launches_nothing():
    with sk.simulate() as run:
        with sk.policy("stock"):
            assert sk.matmul(ones(9, 9), ones(9, 9)).sum() == 9**3
        assert not run.launches
        sk.matmul(ones(9, 9), ones(9, 9))
        assert len(run.launches) == 1


def test_a_simulation_belongs_to_its_thread():
    results = []
    with sk.simulate() as run:
        thread = threading.Thread(
            target=lambda: results.append(sk.matmul(ones(9, 9), ones(9, 9)).sum().item())
        )
        thread.start()
        thread.join()
    assert results == [9**3] and not run.launches


def python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )


def test_the_policy_comes_from_the_environment():
    code = "import mlx.core as mx, mlx_steelkit as sk; x = mx.ones((9, 9));"
    code += "print(sk.explain(sk.matmul, x, x, chip='m1')[0].layer)"
    assert python(code, STEELKIT_POLICY="stock").stdout == "stock\n"
    assert python(code, STEELKIT_POLICY=" Kit ").stdout == "steel\n"
    assert "STEELKIT_POLICY must be" in python(code, STEELKIT_POLICY="fast").stderr
    with pytest.raises(ValueError, match="policy must be"):
        sk.policy("fast")


def test_the_import_is_light():
    heavy = "{'mlx.nn', 'mlx_lm', 'numpy', 'platformdirs', 'rich', 'ziglang'}"
    code = f"import sys, mlx_steelkit; print({heavy} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_explain_lists_each_call_and_launches_nothing():
    def block(x, w, scale):
        return sk.linear(sk.matmul(x, w), w)[:1] * scale + sk.linear(x[:1], w)

    x, w = ones(600, 512), ones(512, 512)
    with sk.simulate("m1") as run:
        plans = sk.explain(block, x, w, scale=2)
    assert [(plan.op, plan.kernel) for plan in plans] == [
        ("matmul", "fused"),
        ("linear", "fused"),
        ("linear", "gemv"),
    ]
    assert plans[1].tile == sk.Tile(bm=64, bn=32, bk=32, wm=2, wn=2)
    assert "[[kernel]]" in plans[0].source and "#include <steelkit" not in plans[0].source
    assert not run.launches


def test_sizes_are_not_compiled_in():
    w = ones(512, 64)
    plans = [sk.explain(sk.linear, ones(m, 64), w, chip="m3-max")[0] for m in range(1, 700)]
    assert len({plan.source for plan in plans}) <= 11  # few rows have tiles of their own


@on("m3-max")
def test_the_same_plan_gives_the_same_bits(target):
    a, b = normal((20, 4000), mx.bfloat16), normal((4000, 24), mx.bfloat16, 1)
    with target.kit():
        results = [sk.matmul(a, b) for _ in range(4)]
    assert_product(results[0], a, b)
    assert all(mx.array_equal(results[0], each) for each in results[1:])


@on("m3-max")
def test_views_are_not_copied(target):
    storage = normal((512, 2048), mx.bfloat16)
    a, b = storage[::-1, 1:1025].T[:40], storage[:, 3::2]
    mx.eval(a, b)
    with target.kit():
        mx.eval(sk.matmul(a, b))
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        result = sk.matmul(a, b)
        mx.eval(result)
        assert mx.get_peak_memory() - before < b.nbytes / 2
    assert_product(result, a, b)
