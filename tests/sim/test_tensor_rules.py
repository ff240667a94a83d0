"""Tensor code that Apple's headers refuse does not compile, and undefined tensor code faults."""

import itertools

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from tests.support.probes import launch
from tests.support.tensors import (
    HEADER,
    PRELUDE,
    compile_all,
    every_error,  # noqa: F401
)

# Bodies of a function with the tensors `H h` and `F f`, and a phrase of each one's error.
REFUSED = {
    "OP(8, 8, 16).run(h, h, f);": "one of them of 16",
    "OP(12, 16, 16).run(h, h, f);": "multiples of 8",
    "OP(16, 16, 8).run(h, h, f);": "multiple of 16",
    "LONE(3, 4, 16).run(h, h, f);": "1, 2, 4",
    "matmul2d<matmul2d_descriptor(16, 16), int>();": "the scope must be",
    "OP(16, 16).run(h.slice(0, 0), h, f);": "no matching member function",
    "Matrix<const device half> c; OP(16, 16).run(c, h, f);": "const ones",
    "Matrix<device char> c; OP(16, 16).run(h, c, f);": "no product",
    "Matrix<constant half> c; OP(16, 16).run(c, h, f);": "simdgroups multiply device",
    "Matrix<threadgroup half> t; LONE(4, 4).run(t, h, f);": "a thread device and thread",
    "tensor<device half, dextents<int, 3>, tensor_inline> t; OP(16, 16).run(t, h, f);": "rank 2",
    "tensor<device half, dextents<uint, 2>, tensor_inline> t; OP(16, 16).run(t, h, f);": "be int",
    "tensor<device half, Sizes> t;": "tensor_inline",
    "const device half* p = nullptr; H t(p, Sizes(1, 1));": "no matching constructor",
    "h.slice<8, 8>(0, 0).slice<dynamic_extent, 4>(0, 0);": "cannot be sliced dynamically",
    "h.static_slice<8, 8>(0, 0);": "static_slice",
    "OP(16, 16).SUMS().get_mask(0);": "get_mask",
    "Matrix<device int4b_format> q; OP(16, 16, 48).run(h, q, f);": "of 32 with elements under",
    "OP(16, 32, 32).get_right_input_cooperative_tensor<half, int4b_format, float>();": "packed",
    "WIDE(32, 32, 16).LEFT();": "needs execution_simdgroup",
    "OP(32, 32).LEFT();": "static k",
    "auto op = OP(16, 16, 16); auto a = op.LEFT(); auto b = op.RIGHT(); op.run(a, b, f);": "is 32",
    "auto op = OP(64, 16, 16); auto a = op.LEFT(); auto b = op.RIGHT(); op.run(a, b, f);": "or 32",
    "auto op = OP(32, 32, 32); auto b = op.RIGHT(); op.run(b, h, f);": "another operand",
    "auto op = OP(32, 16); auto c = op.SUMS(); op.run(f, h, c);": "other element types",
    "OP(16, 16).get_destination_cooperative_tensor<half, half, float>();": "no matching member",
    "OP(16, 16).get_destination_cooperative_tensor<H, H, short>();": "a destination holds",
    "OP(16, 16).SUMS().store(h);": "convert nothing",
    "auto c = OP(16, 32).SUMS(); OP(16, 16, 32).LEFT(c);": "keeps its element type",
    "auto c = OP(16, 32).SUMS(); "
    "OP(32, 16, 32).get_left_input_cooperative_tensor<float, half, float>(c);": "keeps its shape",
    "auto c = OP(32, 32).SUMS(); "
    "OP(32, 16, 32, true).get_left_input_cooperative_tensor<float, half, float>(c);": "transposed",
    "auto c = WIDE(32, 32).SUMS(); auto r = WIDE(32, 32).ROWS(); reduce_rows(c, r);": "a reduction",
    "auto c = OP(48, 32).SUMS(); auto r = OP(48, 32).ROWS(); reduce_columns(c, r);": "another red",
}
AGGREGATED = [
    "struct S { H member; };",
    "struct S { decltype(OP(16, 16).SUMS()) member; };",
    "H pair[2] = {h, h};",
    "H blank[2];",
    "decltype(OP(16, 16).SUMS()) grid[2][2];",
    "array<H, 2> pair;",
]


def test_refusals_name_the_rule_and_the_line():
    errors = compile_all(REFUSED)
    missed = [
        body for n, (body, phrase) in enumerate(REFUSED.items()) if phrase not in errors.get(n, "")
    ]
    assert not missed, errors


def test_a_tensor_is_never_a_member():
    errors = compile_all([*AGGREGATED, "struct S { thread H* held; }; [&] { h.slice(0, 0); }();"])
    assert sorted(errors) == list(range(len(AGGREGATED)))
    assert all("cannot be a member" in message for message in errors.values())


def rows(lefts, rights, results, either=False):
    found = set(itertools.product(lefts.split(), rights.split(), results.split()))
    return found | {(b, a, c) for a, b, c in found} if either else found


def with_integers(byte):
    return (
        rows("half", byte, "half float", True)
        | rows("float", byte, "float", True)
        | rows(byte, byte, "int")
    )


def with_packed(signed, unsigned):
    return (
        rows("half", f"{signed} {unsigned}", "half float")
        | rows("bfloat", f"{signed} {unsigned}", "bfloat float")
        | {("int8_t", signed, "int"), ("uint8_t", unsigned, "int")}
    )


FLOAT_FORMATS = [f"metal_{name}_format" for name in ("fp4_e2m1", "fp8_e4m3", "fp8_e5m2")]
# Table 7.3 of the specification: what each release adds.
ADDED = {
    "26.0": rows("half", "half", "half")
    | rows("half float", "half float", "float")
    | with_integers("int8_t"),
    "26.1": rows("bfloat", "bfloat int8_t", "bfloat float", True)
    | rows("bfloat", "float", "float", True)
    | rows("bfloat", "half", "bfloat half float", True),
    "26.4": with_integers("uint8_t")
    | rows("bfloat", "uint8_t", "bfloat float", True)
    | with_packed("int4b_format", "uint4b_format"),
    "27": with_packed("int2b_format", "uint2b_format").union(
        *(rows(f"half {name}", name, "half float") for name in FLOAT_FORMATS)
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("macos", ADDED)
def test_element_types_follow_the_release(macos):
    releases = list(ADDED)[: list(ADDED).index(macos) + 1]
    allowed = set().union(*(ADDED[release] for release in releases))
    names = sorted({name for row in allowed for name in row} | {"bfloat", "uint8_t"})
    cases = list(itertools.product(names, names, ("half", "bfloat", "float", "int")))
    body = "Matrix<device {}> a; Matrix<device {}> b; Matrix<device {}> c; OP(16, 16).run(a, b, c);"
    errors = compile_all([body.format(*case) for case in cases], macos)
    assert {case for n, case in enumerate(cases) if n not in errors} == allowed


@pytest.mark.sweep(keep=["OP"])
@pytest.mark.parametrize(
    ("body", "accepts", "refuses"),
    [
        ("OP(32, 32, 16).LEFT();", "26.1", "26.0"),
        ("Matrix<device int4b_format> q;", "26.4", "26.3"),
        ("Matrix<device metal_fp8_e4m3_format> q;", "27", "26.5"),
        (
            "H t; OP(16, 16).get_destination_cooperative_tensor<decltype(t), H, float>();",
            "26.2",
            "27",
        ),
    ],
)
def test_rules_follow_the_release(body, accepts, refuses):
    assert not compile_all([body], accepts)
    assert compile_all([body], refuses)


@pytest.mark.parametrize(
    ("header", "macos"),
    [(HEADER, "15"), ("#include <metal_tensor>\n", "14"), ("using S = dextents<int, 2>;\n", "26")],
)
def test_metal_4_names_need_macos_26_and_their_header(header, macos):
    with pytest.raises(sim.CompileError, match=r"Metal 4|dextents"):
        launch("out[0] = 1;", header, run=sim.Run(macos=macos))


def given(rows, stride):
    return f"H t((device half*)x, Sizes(16, {rows}), array<int, 2>{{1, {stride}}});"


# Statements for 64 threads, with `h` (32 x 32), `f` (the output) and `shared`. Then the fault's
# kind and a phrase of it.
INVALID = "invalid-argument"
FAULTS = {
    "h.slice<16, 16>(24, 0);": (INVALID, "overhangs"),
    "h.slice(0, 33);": (INVALID, "starts outside"),
    "h[{32, 0}];": (INVALID, "out of range"),
    "H((device half*)x, Sizes(4, 4), array<int, 2>{2, 8});": (INVALID, "stride 0"),
    given(4, -16): (INVALID, "negative"),
    given(40000, 32768) + "t.slice(0, 32767).slice(0, 1);": (INVALID, "2 GiB"),
    given(2, 65536) + "WIDE(16, 16, 16).run(t, h, f);": (INVALID, "65,536"),
    given(20000, 60000) + "WIDE(16, 16, -1, true).run(t, t, f);": (INVALID, "2 GiB"),
    given(16, 70) + "WIDE(16, 16, 16).run(t, h, f);": ("out-of-bounds", "reads x["),
    "auto t = h.slice(20, 0); WIDE(16, 16, 16).run(t, h, f);": (INVALID, "static k reads past"),
    "auto t = h.slice(20, 0); WIDE(16, 16).run(t, h, f);": (INVALID, "the same depth"),
    "WIDE(16, 16, 0).run(h, h, f);": (INVALID, "k = 0"),
    "matmul2d<matmul2d_descriptor(16, 16), execution_simdgroups<4>>().run(h, h, f);":
        (INVALID, "all of"),
    "if (i != 40) WIDE(16, 16).run(h, h, f);": ("divergent-simdgroup", "does not reach"),
    "auto t = h.slice(0, i / 32); WIDE(16, 16).run(t, h, f);": ("divergent-simdgroup", "differ"),
    "OP(16, 16).run(h, h, f);": ("race", "writes out["),
    "WIDE(16, 16).run(h, h, f); shared[i] = half(out[1]);": ("race", "reads out[1]"),
    "WIDE(16, 16, -1, false, false, false, kAdd).run(h, h, f);": ("uninitialised", "out["),
    "for (int j = 0; j < 4; j++) shared[4 * i + j] = 1; "
    "auto t = tensor(&shared[0], Sizes(16, 16)); "
    "WIDE(16, 16, 16).run(t, h, f);": (("race", "uninitialised"), "reads shared["),
    "auto c = OP(8, 16).SUMS(); for (int s = 0; s < c.get_capacity(); s++) c[s] = 0;":
        (INVALID, "no element"),
    "auto c = WIDE(32, 16).SUMS(); WIDE(16, 32).run(h, h, c);": (INVALID, "another descriptor"),
    "auto c = OP(16, 32).SUMS(); "
    "OP(16, 16, 32).get_left_input_cooperative_tensor<float, float, float>(c);":
        (INVALID, "is_compatible"),
    "Matrix<device int4b_format>((device uchar*)x + 8, Sizes(256, 2));": (INVALID, "128-byte"),
    "Matrix<device int4b_format>((device uchar*)x, Sizes(256, 2)).slice(16, 0);":
        (INVALID, "multiple of 32"),
}  # fmt: skip


def run_case(number, statements, macos="26.4"):
    """All cases share one kernel, which is compiled once."""
    cases = "".join(f"\nif (which == {n}) {{ {each} }}" for n, each in enumerate(statements))
    source = f"""threadgroup half shared[256];
        H h((device half*)x, Sizes(32, 32)); F f(out, Sizes(16, 16));\n#line 0 "cases"\n{cases}"""
    run, x = sim.Run(macos=macos, allow_unwritten=True), mx.ones(1024, mx.float16)
    return launch(source, PRELUDE, threads=64, size=256, run=run, x=x, which=mx.array(number))


@pytest.mark.sweep(keep=["invalid-argument", "out-of-bounds", "divergent-simdgro"])
@pytest.mark.parametrize(("number", "case"), list(enumerate(FAULTS.values())), ids=str)
def test_undefined_behaviour_faults(number, case):
    kinds, phrase = case
    with pytest.raises(sim.KernelFault) as caught:
        run_case(number, FAULTS)
    assert caught.value.kind in kinds and phrase in str(caught.value)
    assert (caught.value.file, caught.value.line) == ("cases", number + 1)


def test_a_static_k_of_16_needs_macos_26_2():
    statements = ["WIDE(16, 16, 16).run(h, h, f);"]
    assert (run_case(0, statements, "26.2") == 16).all()
    with pytest.raises(sim.KernelFault, match="multiple of 32"):
        run_case(0, statements, "26.1")
