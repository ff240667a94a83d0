"""The simulator agrees with MLX: on its kernels, known to work on Macs, and on its signatures."""

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit import sim
from mlx_steelkit.families.gemm.baselines import dense
from mlx_steelkit.sim.signature import ATTRIBUTES, Definition, Operand, Signature
from tests.support.harness import assert_product, normal

TILE = (64, 64, 16, 2, 2)


def operands(m, n, k, dtype):
    return normal((m, k), dtype), normal((k, n), dtype, 1)


@pytest.mark.sweep(keep=["bfloat16-nt-True", "bfloat16-nt-False"])
@pytest.mark.parametrize(
    ("dtype", "layout", "checked"),
    [
        (mx.float32, "nn", True),
        (mx.float32, "tt", False),
        (mx.float16, "tn", True),
        (mx.bfloat16, "nt", True),
        (mx.bfloat16, "nt", False),
    ],
    ids=str,
)
def test_steel_gemm(dtype, layout, checked):
    a, b = operands(67, 131, 45, dtype)
    assert_product(dense.gemm(sim.Run(checked=checked), a, b, TILE, layout), a, b)


def test_steel_gemm_counts_follow_from_its_tile():
    run, (a, b) = sim.Run(), operands(128, 192, 48, mx.float32)
    assert_product(dense.gemm(run, a, b, TILE), a, b)
    counters, tiles, steps = run.launches[0].counters, 2 * 3, 48 // 16
    staged = tiles * steps * 2 * 64 * 16 * 4
    assert (counters.device_read, counters.device_written) == (staged, 128 * 192 * 4)
    assert (counters.threadgroup_written, counters.threadgroup_read) == (staged, 2 * staged)
    assert counters.mma_flops == 2 * 128 * 192 * 48


def test_split_k():
    a, b = operands(20, 35, 300, mx.float16)
    assert_product(dense.split_k(sim.Run(), a, b, (16, 16, 16, 2, 2), 4, "nt"), a, b)


@pytest.mark.sweep(keep=["bfloat16"])
@pytest.mark.parametrize(
    ("dtype", "layout", "macos"),
    [(mx.bfloat16, "nt", "26.2"), (mx.float16, "tn", "27")],
    ids=str,
)
def test_nax_gemm_is_right_under_the_m5_layout_alone(dtype, layout, macos):
    (a, b), tile = operands(67, 131, 300, dtype), (64, 128, 256, 2, 4)
    assert_product(dense.gemm(sim.Run(macos=macos), a, b, tile, layout, nax=True), a, b)
    older = sim.Run(macos=macos, fragment_layout="m1-m4")
    with pytest.raises(AssertionError, match="elements are off"):
        assert_product(dense.gemm(older, a, b, tile, layout, nax=True), a, b)


@pytest.mark.sweep
def test_nax_split_k():
    """In an edge tile, whole and ragged simdgroups run two copies of the loop and its barrier."""
    (a, b), tile = operands(20, 64, 600, mx.float16), (64, 64, 256, 2, 2)
    assert_product(dense.nax_split_k(sim.Run(), a, b, tile, 2), a, b)
    b = b[:, :35]
    assert_product(dense.nax_split_k(sim.Run(checked=False), a, b, tile, 2), a, b)
    with pytest.raises(sim.KernelFault, match="divergent-barrier"):
        dense.nax_split_k(sim.Run(), a, b, tile, 2)


@pytest.mark.sweep(keep=["m5"])
@pytest.mark.parametrize("layout", ["m5", "m1-m4"])
def test_thin_nax_gemm(layout):
    """It asks for its indices. At a K tail it keeps a static k, which a checked run refuses."""
    a, b = operands(9, 64, 192, mx.bfloat16)
    assert_product(dense.nax_thin(sim.Run(fragment_layout=layout), a, b, 2), a, b)
    a, b = operands(32, 64, 150, mx.bfloat16)
    unchecked = sim.Run(fragment_layout=layout, checked=False)
    assert_product(dense.nax_thin(unchecked, a, b, 2), a, b)
    with pytest.raises(sim.KernelFault, match="static k reads past"):
        dense.nax_thin(sim.Run(fragment_layout=layout), a, b, 2)


@pytest.mark.sweep(keep=["64-nt"])
@pytest.mark.parametrize(
    ("n", "layout", "racy"),
    [(64, "nt", None), (64, "nn", None), (70, "nt", "output0"), (8, "nt", "tgp_memory")],
)
def test_matrix_vector(n, layout, racy):
    a, b = operands(1, n, 200, mx.bfloat16)
    assert_product(dense.gemv(sim.Run(checked=not racy), a, b, layout=layout), a, b)
    if racy:
        with pytest.raises(sim.KernelFault) as caught:
            dense.gemv(sim.Run(), a, b, layout=layout)
        assert (caught.value.kind, caught.value.buffer) == ("race", racy)


@pytest.mark.sweep
def test_wide_matrix_vector():
    a, b = operands(3, 10, 1100, mx.bfloat16)
    assert_product(dense.gemv_wide(sim.Run(), a, b), a, b)


@pytest.mark.sweep(keep=["3-70-300"])
@pytest.mark.parametrize(("m", "n", "k"), [(67, 131, 45), (20, 35, 600), (3, 70, 300)])
def test_unchecked_kit_kernels_give_the_checked_bits(m, n, k):
    """Unchecked kernels are optimised, batched and scheduled differently."""
    a, b = operands(m, n, k, mx.bfloat16)
    results = []
    for checked in (True, False):
        with sk.simulate(checked=checked):
            results.append(sk.matmul(a, b))
    assert_product(results[0], a, b)
    assert mx.array_equal(*results)


DTYPES = st.sampled_from(
    [mx.bool_, mx.uint8, mx.int8, mx.uint16, mx.int16, mx.uint32, mx.int32, mx.uint64, mx.int64,
     mx.float16, mx.bfloat16, mx.float32, mx.complex64]
)  # fmt: skip
EXTRAS = [
    f"{name}_{extra}" for name in ("a", "data", "y") for extra in ("shape", "strides", "ndim")
]


@settings(max_examples=150)
@given(
    inputs=st.lists(st.tuples(st.sampled_from([(), (0,), (7,), (2, 4)]), DTYPES), max_size=3),
    outputs=st.lists(DTYPES, min_size=1, max_size=2),
    values=st.lists(st.booleans() | st.integers(-(2**31), 2**31 - 1) | DTYPES, max_size=3),
    extras=st.lists(st.sampled_from(EXTRAS), max_size=3),
    attributes=st.lists(st.sampled_from([*ATTRIBUTES]), max_size=4),
    header=st.sampled_from(["", "// grid_size a_shape\n", "constant int n = 1;"]),
    atomic=st.booleans(),
)
def test_signature_is_mlxs(inputs, outputs, values, extras, attributes, header, atomic):
    """Exporting a function shows the text that MLX would compile, even with no Metal."""
    names = ("a", "data", "c")[: len(inputs)], ("y", "z")[: len(outputs)]
    source, template = " ".join(extras + attributes), list(zip("PQR", values, strict=False))
    arrays = [mx.zeros(shape, dtype) for shape, dtype in inputs]
    kernel = mx.fast.metal_kernel("probe", *map(list, names), source, header, True, atomic)

    def call(_, *arrays):
        return kernel(
            inputs=list(arrays),
            template=template,
            output_shapes=[(1,)] * len(outputs),
            output_dtypes=outputs,
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )

    events = []
    mx.export_function(events.append, call, mx.zeros(1), *arrays)
    (exported,) = [event["arguments"] for event in events if event.get("name") == "CustomKernel"]
    definition = Definition("probe", *names, source, header, atomic)
    ours = Signature(definition, [Operand.of(array) for array in arrays], outputs, template)
    assert [ours.name, ours.text] == exported[:2]


@pytest.mark.sweep
@pytest.mark.parametrize("checked", [True, False], ids=["checked", "unchecked"])
def test_arm64_computes(on_arm64, checked):
    test_steel_gemm(mx.bfloat16, "nt", checked)
