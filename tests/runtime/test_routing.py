"""The auto policy: check on first use, step down on failure, race against stock, remember."""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.codegen import source
from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.families.gemm import planner, trials
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime import budget, routing, verdicts
from mlx_steelkit.runtime.check import check
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.plan import footprint
from tests.support.harness import assert_product, needs_gpu, normal
from tests.support.machines import (
    a_mac,
    clock,
    edited_header,
    forget_everything,
    kit_wins,
    refused_launches,
)

X, W = normal((70, 40), mx.bfloat16), normal((90, 40), mx.bfloat16, 1)

# For each layer: a header, text in it, and text that gives wrong sums instead.
SABOTAGE = {
    "steel": ("gemm/mma.h", "Fragment::of(0.0f, 0.0f)", "Fragment::of(0.0f, 1.0f)"),
    "nax": ("nax/blocks.h", "first, last, at)", "first + 1, last, at)"),
    "hopper": ("hopper/wgmma.h", "sums[N / 2] = {}", "sums[N / 2] = {1}"),
}
KINDS = ("compile error", "launch refused", "wrong result")


def broken(layer, kind):
    header, right, wrong = SABOTAGE[layer]
    if kind == "launch refused" and layer == "hopper":
        return too_much_shared_memory()
    if kind == "launch refused":
        return refused_launches(layer)
    return edited_header(header, right, wrong if kind == "wrong result" else f"{right} nonsense")


@contextlib.contextmanager
def too_much_shared_memory():
    """MLX sets a kernel's limit once for each text, so the working kernel must have another."""
    header, line, _ = SABOTAGE["hopper"]
    with (
        edited_header(header, line, f"{line} "),
        mock.patch.object(source, "_HOPPER_SHARED_BYTES", 300 * 1024),
    ):
        yield


def spy_on_checks():
    return mock.patch.object(routing, "check", wraps=check)


def layer_now():
    return sk.explain(sk.linear, X, W)[0].layer


def assert_steps_down(kind, to, compiled):
    """One warning for any number of calls and shapes, and the right result from each."""
    linear = mx.compile(lambda x, w: sk.linear(x, w)) if compiled else sk.linear
    with kit_wins(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (X, X, X[:69]):
            assert_product(linear(x, W), x, W.T)
    (warning,) = caught
    assert warning.category is sk.FallbackWarning and warning.filename == __file__
    assert kind in str(warning.message) and f"on {to}" in str(warning.message)
    (plan,) = sk.explain(sk.linear, X, W)
    assert plan.layer == to and kind in plan.reason


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", KINDS)
def test_steel_steps_down_to_stock(kind, compiled):
    with a_mac("m3-max"), broken("steel", kind):
        assert_steps_down(kind, "stock", compiled)


@pytest.mark.parametrize("kind", KINDS)
def test_nax_steps_down_to_steel(kind):
    """Eagerly only: the simulator could not run steel's kernel under mx.compile."""
    with a_mac("m5-max") as run, broken("nax", kind):
        assert_steps_down(kind, "steel", compiled=False)
    assert "staged" in run.launches[-1].kernel


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kinds", [KINDS[:2], KINDS[1:], KINDS[::-2]], ids=str)
def test_nax_and_steel_step_down_to_stock(kinds, compiled):
    with a_mac("m5-max"), broken("nax", kinds[0]), broken("steel", kinds[1]):
        assert_steps_down(f"nax fused: {kinds[0]}", "stock", compiled)
        assert f"steel fused: {kinds[1]}" in sk.explain(sk.linear, X, W)[0].reason


def test_a_sound_m5_runs_nax():
    with a_mac("m5-max") as run, kit_wins():
        assert_product(sk.linear(X, W), X, W.T)
        assert layer_now() == "nax" and "whole_tile" in run.launches[-1].kernel


@needs_gpu[0]
@pytest.mark.skipif(not (local_chip() and local_chip().is_hopper), reason="needs a Hopper GPU")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", KINDS)
def test_hopper_steps_down_to_stock(kind, compiled):
    with broken("hopper", kind):
        assert_steps_down(kind, "stock", compiled)


@needs_gpu[0]
@needs_gpu[1]
@pytest.mark.parametrize("transform", [mx.compile, mx.vmap, mx.checkpoint])
def test_first_use_inside_a_transform(transform):
    with kit_wins(), spy_on_checks() as checks:
        assert_product(transform(lambda x: sk.linear(x, W))(X), X, W.T)
    assert checks.call_count >= 1
    assert sk.explain(sk.linear, X, W)[0].layer != "stock"


def test_kit_does_not_step_down():
    with (
        a_mac(),
        broken("steel", "compile error"),
        sk.policy("kit"),
        pytest.raises(sk.sim.CompileError),
    ):
        sk.linear(X, W)


@pytest.mark.parametrize(("kit", "layer"), [(1e-6, "steel"), (3e-6, "stock")])
def test_the_faster_one_runs(kit, layer):
    with a_mac() as run, clock(lambda name: kit if name == "kit_us" else 2e-6):
        sk.linear(X, W)
        run.launches.clear()
        assert_product(sk.linear(X, W), X, W.T)
        assert len(run.launches) == (layer == "steel")
        (plan,) = sk.explain(sk.linear, X, W)
    assert plan.layer == layer and "stock 2 us" in plan.reason


@pytest.mark.sweep
@pytest.mark.parametrize(("second", "loop"), [(1e-6, "decoded"), (3e-6, None)])
def test_a_layers_next_loop_races_when_its_first_is_slow(second, loop):
    x = normal((40, 256), mx.float16)
    arguments = (x, *mx.quantize(normal((64, 256), mx.float16), mode="mxfp4"))
    kit = iter([3e-6, second])
    with a_mac("m5-max", "27.0"), clock(lambda name: next(kit) if name == "kit_us" else 2e-6):
        assert sk.explain(sk.quantized_matmul, *arguments, mode="mxfp4")[0].loop == "block_scaled"
        sk.quantized_matmul(*arguments, mode="mxfp4")
        assert sk.explain(sk.quantized_matmul, *arguments, mode="mxfp4")[0].loop == loop


@pytest.mark.parametrize(
    ("kit", "layer"), [((1, 19), "steel"), ((1, 21), "stock"), ((21, 1), "stock")]
)
def test_the_kit_must_win_in_both_of_bs_layouts(kit, layer):
    times = iter(kit)
    with a_mac(), clock(lambda name: 1e-6 * (next(times) if name == "kit_us" else 20)):
        sk.matmul(X, W.T)
        assert sk.explain(sk.matmul, X, W.T)[0].layer == layer


def test_a_variant_is_checked_once_and_a_class_timed_once():
    race = mock.patch.object(routing, "_race", return_value={"kit_us": 1, "stock_us": 2})
    with a_mac(), race as races, spy_on_checks() as checks:
        for rows in (70, 71, 300, 50_001):
            posed = Gemm("linear", rows, 90, 40, "bfloat16", weight=True)
            assert routing.choose(posed, Route("auto")).layer == "steel"
    assert (checks.call_count, races.call_count) == (1, 2)


def test_probes_leave_the_random_stream_alone():
    mx.random.seed(7)
    expected = mx.random.uniform(shape=(4,)).tolist()
    with a_mac(checked=False), spy_on_checks() as checks:
        mx.random.seed(7)
        sk.linear(X, W)
        assert checks.called and mx.random.uniform(shape=(4,)).tolist() == expected


@pytest.mark.parametrize(
    "problem",
    [
        Gemm("matmul", 100_001, 100_003, 100_005, "float32"),
        Gemm("addmm", 300, 300, 64, "float16", (5000, 7), shared_b=False, addend="full"),
        Gemm("linear", 1, 2**30, 4096, "bfloat16", weight=True),
    ],
    ids=str,
)
def test_races_use_bounded_memory(problem):
    small = trials.bounded(planner.plans(problem, parse_chip("m1"))[0])
    assert footprint(small) <= budget.MEMORY / 2
    for axis in "mnk":
        assert getattr(small, axis) > 0
        assert getattr(small, axis) % 512 == getattr(problem, axis) % 512


CHANGES = {
    "chip": lambda: a_mac("m4-max"),
    "os": lambda: a_mac(macos="26.3"),
    "mlx": lambda: mock.patch.object(verdicts, "MLX_VERSION", "0.99.0"),
    "source": lambda: edited_header("gemm/mma.h", "float scale = 1)", "float scale = 1.0f)"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_verdict_is_for_one_chip_os_mlx_and_source(change):
    with a_mac(), kit_wins(), spy_on_checks() as checks:
        sk.linear(X, W)
        forget_everything()
        sk.linear(X, W)
        assert checks.call_count == 1
        with change():
            forget_everything()
            sk.linear(X, W)
        assert checks.call_count == 2


DAMAGE = {
    "empty": lambda text, other: b"",
    "truncated": lambda text, other: text[: len(text) // 2],
    "binary": lambda text, other: bytes(range(256)),
    "another program's": lambda text, other: b'["format", 1]',
    "deeply nested": lambda text, other: b"[" * 100_000,
    "another kernel's": lambda text, other: other,
    "a later format": lambda text, other: json.dumps(json.loads(text) | {"format": 3}).encode(),
    "altered": lambda text, other: text.replace(b"null", b'"result"').replace(b"1.0", b"9.0"),
}


@pytest.mark.sweep(keep=["."])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_verdict_is_found_again(damage):
    with a_mac(), kit_wins() as races, spy_on_checks() as checks:
        sk.linear(X, W)
        files = {path: path.read_bytes() for path in verdicts.folder().iterdir()}
        for (path, text), other in zip(files.items(), reversed(files.values()), strict=True):
            path.write_bytes(damage(text, other))
        forget_everything()
        assert_product(sk.linear(X, W), X, W.T)
        assert (checks.call_count, races.call_count, layer_now()) == (2, 2, "steel")
    assert {path: path.read_bytes() for path in files} == files


_NO_LIBRARY = "[metal::Device] Unable to build metal library from source\n"
_FAILED = "[METAL] Command buffer execution failed: "
PASSING = {
    "full disk": OSError(28, "No space left on device"),
    "the simulator's full disk": RuntimeError(
        "the simulator's compiler failed:\nerror: IO failure"
    ),
    "slow simulator": sk.sim.KernelFault("ran for more than 60 s", "timeout", "kernel"),
    "memory": RuntimeError(f"{_FAILED}Insufficient Memory (00000008:kIOGPUCommandBufferError)"),
    "victim": RuntimeError(f"{_FAILED}Discarded (victim of GPU error/recovery) (00000005)"),
    "interrupted": RuntimeError(
        f"{_NO_LIBRARY}Compiler encountered XPC_ERROR_CONNECTION_INTERRUPTED"
    ),
    "module cache": RuntimeError(
        f"{_NO_LIBRARY}a.h:1:2: error: unknown type\nprogram_source:1:9: fatal error: no module"
    ),
    "never seen": RuntimeError("error: something new"),
}
LASTING = {
    "Metal": RuntimeError(f"{_NO_LIBRARY}program_source:12:3: error: no matching function"),
    "NVRTC": RuntimeError('Failed to compile kernel: kernel.h(12): error: expected a ";"'),
    "threads": ValueError("Thread group size (256) is greater than  the maximum allowed (192)."),
    "race": sk.sim.KernelFault("race in kernel", "race", "kernel"),
}


@pytest.mark.parametrize("name", PASSING | LASTING)
def test_only_a_failure_that_is_the_kernels_fault_outlasts_the_process(name):
    with a_mac(), kit_wins():
        with (
            mock.patch(
                "mlx_steelkit.runtime.check.executor", side_effect=(PASSING | LASTING)[name]
            ),
            pytest.warns(sk.FallbackWarning),
        ):
            assert_product(sk.linear(X, W), X, W.T)
        forget_everything()
        with warnings.catch_warnings(record=True):
            assert_product(sk.linear(X, W), X, W.T)
        assert layer_now() == ("steel" if name in PASSING else "stock")


def test_a_failure_in_the_first_format_gets_a_fresh_try():
    with a_mac(), kit_wins():
        key = verdicts.key_for(sk.explain(sk.linear, X, W)[0], None, "check")
        with mock.patch.object(verdicts, "FORMAT", 1):
            verdicts.record(key, {"failure": "launch", "message": "Insufficient Memory"})
        forget_everything()
        sk.linear(X, W)
        assert layer_now() == "steel"


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    """A file in the cache's place refuses even root."""
    (tmp_path / "home").touch()
    monkeypatch.undo()
    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(tmp_path / "home" / "cache"))
    with a_mac(), kit_wins(), spy_on_checks() as checks:
        assert_product(sk.linear(X, W), X, W.T)
        sk.linear(X[:69], W)
        assert (checks.call_count, layer_now()) == (1, "steel")


CHILD = """
import os, pathlib, sys
from unittest import mock
import test_routing as here, mlx_steelkit as sk
from mlx_steelkit.runtime import verdicts
from mlx_steelkit.runtime.check import check
from tests.support import machines

verdicts.folder = lambda: pathlib.Path(sys.argv[1])
write = pathlib.Path.write_text
def die(path, text):
    if path.parent == verdicts.folder():
        write(path, text[:20])
        os.kill(os.getpid(), 9)
    return write(path, text)
if sys.argv[2:]:
    pathlib.Path.write_text = die
with machines.a_mac(), machines.kit_wins() as races, here.spy_on_checks() as checks:
    here.assert_product(sk.linear(here.X, here.W), here.X, here.W.T)
    print(checks.call_count + races.call_count, here.layer_now())
"""


def child(*arguments):
    paths = [str(Path(__file__).parent), *sys.path]
    return subprocess.Popen(
        [sys.executable, "-c", CHILD, verdicts.folder(), *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "STEELKIT_POLICY": "auto"},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_processes_share_verdicts_through_a_kill_and_a_race():
    assert child("die").wait() == -9
    assert not list(verdicts.folder().glob("*.json"))

    together = [child() for _ in range(3)]
    outputs = [process.communicate()[0].split() for process in together]
    assert all(layer == "steel" for _, layer in outputs)
    assert max(int(probes) for probes, _ in outputs) > 0

    assert child().communicate()[0] == "0 steel\n"


def test_a_reader_never_sees_half_a_file(tmp_path):
    path = tmp_path / "entry"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), cache.publishing(path) as scratch:
        scratch.write_text("ne")
        assert path.read_text() == "old"
        raise KeyboardInterrupt
    assert path.read_text() == "old" and not scratch.exists()
