"""Metal 4.1's block-scaled tensors: what they compute, what is refused, and what faults."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_steelkit import sim
from tests.support.formats import E2M1, E4M3, E8M0, pack
from tests.support.probes import launch
from tests.support.tensors import PRELUDE, compile_all, every_error, runs  # noqa: F401


def plane(element="device metal_fp8_ue8m0_format", sizes="32, 1", tag="tensor_plane_scales"):
    return f"tensor_blockwise<{tag}, {element}, {sizes}>"


def scaled(element="device metal_fp4_e2m1_format", *tags):
    return f"tensor<{element}, Sizes, tensor_inline, {', '.join(tags or [plane()])}>"


Q, FP8 = scaled(), "device metal_fp8_e4m3_format"
ACCEPTED = [
    f"{Q} q; OP(16, 16, 32, false, true).run(h, q, f);",
    f"{Q} q; OP(16, 16, -1, false, true).run(q, q, f);",
    f"{scaled('device int8_t')} q; OP(16, 16, -1, false, true).run(h, q, f);",
]
REFUSED = {
    f"{Q} q; OP(16, 16).run(h, q, f);": "needs transpose_right",
    f"{Q} q; OP(16, 16, -1, true, true).run(q, q, f);": "cannot be transposed",
    f"{Q} q; Matrix<device bfloat> b; OP(16, 16, -1, false, true).run(b, q, f);": "no product",
    f"{Q} q; OP(16, 16, -1, false, true).run(f, q, f);": "no product",
    "Matrix<device metal_fp8_ue8m0_format> s; OP(16, 16).run(h, s, f);": "no product",
    f"{scaled('device half')} q;": "at most 8 bits",
    f"{scaled(FP8, plane(FP8))} q;": "must be metal_fp8_ue8m0_format",
    f"{scaled(FP8, plane(sizes='16, 1'))} q;": "32 x 1",
    f"{scaled(FP8, plane(sizes='32, 32'))} q;": "32 x 1",
    f"{scaled(FP8, plane(sizes='32'))} q;": "each dimension",
    f"{scaled(FP8, plane(tag='tensor_plane_data'))} q;": "only plane",
    f"{scaled(FP8, plane(), plane())} q;": "one tensor_blockwise",
    f"{scaled('threadgroup metal_fp8_e4m3_format')} q;": "address space",
    f"{Q} q((device uchar*)nullptr, Sizes(256, 1));": "strides and the plane",
}


def test_refusals_name_the_rule():
    errors = compile_all([*REFUSED, *ACCEPTED], "27")
    assert sorted(errors) == list(range(len(REFUSED)))
    assert not [body for n, body in enumerate(REFUSED) if REFUSED[body] not in errors[n]], errors
    assert "cannot be a member" in compile_all([f"struct S {{ {Q} member; }};"], "27")[0]


def test_planes_need_macos_27():
    body = [f"{scaled('device int8_t')} q;"]
    assert "undeclared" in compile_all(body, "26.5")[0] and not compile_all(body, "27")


@pytest.mark.sweep(keep=["fp4"])
@pytest.mark.parametrize(("name", "values"), [("fp4_e2m1", E2M1), ("fp8_e4m3", E4M3)])
def test_a_slice_is_scaled_by_its_own_part_of_the_plane(name, values):
    random, bits = np.random.default_rng(0), int(name[2])
    codes = random.choice(np.flatnonzero(np.isfinite(values)), (20, 256))
    scales = random.integers(100, 150, (20, 8), np.uint8)
    scales[5, 2], scales[6, 1], scales[7, 1] = 255, 0, 244
    source = f"""
        H x((device half*)a, Sizes(64, 64));
        {plane()} p((device uchar*)s);
        {scaled(f"device metal_{name}_format")} q(
            (device uchar*)b, Sizes(256, 20), array<int, 2>{{1, 256}}, p);
        auto part = q.slice<64, 16>(32, 3);
        F f(out, Sizes(16, 64));
        WIDE(64, 16, 64, false, true).run(x, part, f);
    """
    expected = np.eye(64) @ (values[codes] * np.repeat(E8M0[scales], 32, 1))[3:19, 32:96].T
    inputs = {"a": mx.eye(64, dtype=mx.float16), "b": mx.array(pack(codes, bits))}
    # Only a checked run has a Mac's addresses.
    for run in (run for run in runs(macos="27") if run.checked):
        out = launch(source, PRELUDE, threads=64, size=1024, run=run, s=mx.array(scales), **inputs)
        np.testing.assert_array_equal(np.array(out).reshape(64, 16), expected.astype(np.float32))
        read = run.launches[0].counters.buffers
        assert (read["b"], read["s"]) == ((16 * 8 * bits, 0), (32, 0))


def made(extent=256, stride=256, codes=0, scales=0):
    return (
        f"{plane()} p((device uchar*)s + {scales}); {Q} q((device uchar*)x + {codes}, "
        f"Sizes({extent}, 16), array<int, 2>{{1, {stride}}}, p);"
    )


RUN = "auto t = q.slice<32, 16>(224, 0); WIDE(16, 16, 32, false, true).run(h, t, f);"
FAULTS = {
    made(codes=64): ("invalid-argument", "128-byte"),
    made(128, 128): ("invalid-argument", "128-byte"),
    made(240): ("invalid-argument", "multiple of 32"),
    made(128): ("invalid-argument", "gaps"),
    made() + "q.slice(16, 0);": ("invalid-argument", "start at a multiple of 32"),
    made() + "q.slice<48, 16>(0, 0);": ("invalid-argument", "extent 0"),
    made(scales=1) + RUN: ("out-of-bounds", "reads s["),
    made() + RUN: None,
}


@pytest.mark.sweep(keep=["invalid-argument", "out-of-bounds", "None"])
@pytest.mark.parametrize(("number", "fault"), list(enumerate(FAULTS.values())), ids=str)
def test_undefined_behaviour_faults(number, fault):
    cases = "".join(f"\nif (which == {n}) {{ {each} }}" for n, each in enumerate(FAULTS))
    source = f"H h((device half*)x, Sizes(32, 32)); F f(out, Sizes(16, 16)); {cases}"
    inputs = {"x": mx.zeros(2048, mx.float16), "s": mx.ones(128, mx.uint8)}
    options = {"threads": 64, "size": 256, "run": sim.Run(macos="27"), "which": mx.array(number)}
    if fault is None:
        assert (launch(source, PRELUDE, **options, **inputs) == 0).all()
        return
    with pytest.raises(sim.KernelFault) as caught:
        launch(source, PRELUDE, **options, **inputs)
    assert caught.value.kind == fault[0] and fault[1] in str(caught.value)
