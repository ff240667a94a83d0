"""The benchmarks' own checks, at sizes that the simulator can run."""

import functools
import json
import warnings
from unittest import mock

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from bench import all as every
from bench import held_out, host, loss, models, quantized
from bench.support import attention_variants as variants
from bench.support import limits, race
from mlx_steelkit.core.chips import local_chip
from mlx_steelkit.runtime import launchers
from tests.support.harness import normal
from tests.support.machines import a_mac, kit_wins


def test_every_row_is_in_one_group():
    groups = every.grouped(every.OPS)
    assert len(groups) == len(every.GROUPS)
    assert sorted(name for group in groups for name in group) == sorted({x.name for x in every.OPS})
    assert every.grouped(models.CASES) == [[case.name] for case in models.CASES]


@pytest.mark.sweep
def test_the_gradient_check_passes_the_kit_and_fails_a_lost_key():
    shapes = variants.shapes(64, 24, 24)
    *qkv, cotangent = (normal(x, mx.bfloat16, i) for i, x in enumerate([*shapes, shapes[0]]))

    def count_wrong(window):
        def attend(*qkv):
            options = {"scale": 1 / 8, "mask": "causal", "window_size": window}
            return sk.scaled_dot_product_attention(*qkv, **options)

        with sk.simulate():
            (result,), found = mx.vjp(attend, qkv, [cotangent])
        return variants.count_wrong_gradients(variants.causal, found, *qkv, cotangent, result)

    assert count_wrong(24) == 0 < count_wrong(23)


@pytest.mark.sweep
@pytest.mark.parametrize("case", [models.CASES[i] for i in (1, 4, 5)], ids=lambda case: case.name)
def test_a_model_row_fails_without_kit_kernels(case, monkeypatch):
    small = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 64)
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 8192}
    monkeypatch.setitem(models.CONFIGS, case.model, models.CONFIGS[case.model] | small)
    for name in ("LAYERS", "ROUNDS", "TOKENS"):
        monkeypatch.setattr(models, name, 1)

    def short(model):
        return case.job.func(8, *case.job.args[1:], model)

    with sk.policy("stock"):
        result = models.measure(models.Case(case.model, case.bits, "", short, case.target))
    assert "no kit kernel" in result.misses() and "result" not in result.misses()


@pytest.mark.parametrize("fault", [None, "experts", "head"])
def test_the_check_by_layer_sees_a_fault(fault, monkeypatch):
    name = "Qwen3-30B-A3B"
    small = dict.fromkeys(("hidden_size", "moe_intermediate_size", "head_dim", "vocab_size"), 128)
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"num_hidden_layers": 4, "num_experts": 8}
    monkeypatch.setitem(models.CONFIGS, name, models.CONFIGS[name] | small)
    with mx.stream(mx.cpu):
        ours, stock = (models.build(name, 4, True) for _ in range(2))
        faulty = {"experts": [x.mlp.switch_mlp.down_proj for x in ours.layers], None: []}
        for layer in faulty.get(fault, [ours.lm_head]):
            layer.scales, layer.biases = layer.scales / 2, layer.biases / 2
        assert (models.by_layer(ours, stock) < models.TOLERANCE) == (fault is None)


def test_every_row_builds_its_graphs():
    """Nothing is evaluated, so this needs no GPU."""
    for case in (*every.OPS, *held_out.CASES):
        operands = case.operands()
        with sk.policy("kit"):
            assert sk.explain(case.kit, *operands, chip="h100"), case.name


def test_floors_follow_from_flops_and_bytes():
    def floor(name):
        case = next(case for case in (*every.OPS, *held_out.CASES) if case.name.startswith(name))
        plan = sk.explain(case.kit, *case.operands(), chip="h100")[0]
        return limits.floor_us(plan, case.work())

    flops, rate = limits.PEAKS["h100"]
    causal = 4 * 32 * 128 * 4096 * 4097 / 2 / flops
    expected = {
        "4096x4096x4096 linear": 2 * 4096**3 / flops,
        "swiglu 2048": 4 * 2048 * 14336 * 4096 / flops,
        "swiglu 1000x6400x1600, GPT-2": 4 * 1000 * 6400 * 1600 / flops,
        "masked": 2 * 4096**3 / 4 / flops,
        "segmented": (2 * 2 * 1024 * 16384 + 2 * 32 * 1024**2 + 8 * 32) / rate,
        "affine4g64 1x14336": (14336 * 4096 * (1 / 2 + 4 / 64) + 2 * (4096 + 14336)) / rate,
        "causal D=128": causal,
        "flex causal": causal,
        "decode 32768 keys, bfloat16": 2 * 2 * 128 * (8 * 32768 + 32) / rate,
    }
    assert {name: floor(name) for name in expected} == pytest.approx(expected)


def test_a_row_is_verified_timed_and_set_against_its_aim(monkeypatch):
    def kernel_times(calls):
        for call in calls.values():
            call()
        return {"kit": 10.0, "stock": 20.0, "peer": 8.0}

    monkeypatch.setattr(race.cuda_peer, "available", lambda: True)
    monkeypatch.setattr(race.cuda_peer, "kernel_times", kernel_times)
    monkeypatch.setattr(limits, "bandwidth", functools.partial(limits.bandwidth, 2**16))
    for name in ("ROUNDS", "SHORT_ROUNDS", "ROTATION_BYTES"):
        monkeypatch.setattr(race, name, 2)
    with a_mac(checked=False), kit_wins():
        result = race.measure(quantized.product(65, quantized.FOUR_BITS, 1.0, n=64, k=64))
    assert "| 0.85 x peer | 0.80 |" in race.line(result) and result.against("bandwidth") > 0
    assert race.line(result).count("|") == race.HEADER.partition("\n")[0].count("|")
    result.beats_peer = True
    assert "peer" in result.misses()
    del result.kernel_us["peer"]
    assert "peer not timed" in result.misses() and "peer" not in result.misses()


def test_the_norms_row_is_verified():
    case = quantized.norm_and_qkv((64, 16, 16), 512, 2.5)
    arrays = case.operands()
    with a_mac(checked=False):
        plan = race.verified(case)
    assert plan.kernel == "linears_gemv"
    x, (scale, *parts) = arrays[0], arrays[1:]
    # Rounded once, as the kernels round it. MLX's own norm rounds twice.
    normalized = (
        mx.fast.rms_norm(x.astype(mx.float32), scale, 1e-5).astype(x.dtype).astype(mx.float32)
    )
    weights = (mx.dequantize(*parts[i : i + 3]).astype(mx.float32) for i in (0, 3, 6))
    q, k, v = ((normalized @ w.T).astype(mx.bfloat16) for w in weights)
    assert (
        case.count_wrong(plan, [q, k, v], *arrays) == 0 < case.count_wrong(plan, [q, v, k], *arrays)
    )


@pytest.mark.skipif(local_chip() is not None, reason="this is the way without a GPU")
def test_host_times_are_those_of_metals_own_route(monkeypatch):
    monkeypatch.setattr(host, "ROUNDS", 1)
    monkeypatch.setattr(host, "CALLS", 1)
    launchers._build.cache_clear()
    with mock.patch.object(mx.fast, "metal_kernel", wraps=mx.fast.metal_kernel) as built:
        times = host.measure()
    assert built.call_count == len(times) + 3  # the gradient's row has four kernels


@pytest.mark.sweep
def test_the_loss_rows_run(monkeypatch):
    small = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    for name, value in {"VOCABULARY": 99, "WIDTH": 64, "ROUNDS": 1}.items():
        monkeypatch.setattr(loss, name, value)
    monkeypatch.setattr(loss, "QWEN", loss.QWEN | small)
    monkeypatch.setattr(loss, "compiled", lambda step: step)  # the simulator must evaluate
    with sk.simulate(checked=False) as run:
        result = loss.measure(loss.Case("a head", 1e9, lambda: loss.head(40, 4, (0,))))
    assert result.misses() == ["speed"] and run.launches and "a head" in loss.line(result)
    assert loss.lora_step(8).distance < loss.TOLERANCE


def test_a_row_that_raises_loses_only_itself(monkeypatch, tmp_path, capsys):
    def sides():
        return loss.Sides({"kit": lambda: [mx.zeros(1)]}, 0.0, lambda _: 2**20)

    cases = [loss.Case(name, None, each) for name, each in [("a", sides), ("b", int), ("c", sides)]]
    monkeypatch.setattr("sys.argv", ["loss", "--json", str(tmp_path / "rows.json")])
    with a_mac(), warnings.catch_warnings():
        assert race.main("", cases, loss) == 1
    assert [row["name"] for row in json.loads((tmp_path / "rows.json").read_text())] == ["a", "c"]
    assert "b failed: Traceback" in capsys.readouterr().out
