"""What Apple's compiler refuses, the simulator refuses, at the author's line."""

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from tests.support.probes import launch, marked_line

# name: (the offending line of a header, a phrase of the error)
HEADERS = {
    "device to threadgroup": (
        "void g(threadgroup float*); void f(device float* p) { g(p); }",
        "no matching function",
    ),
    "device to thread": (
        "void g(thread float*) {} void f(device float* p) { g(p); }",
        "do not mix",
    ),
    "threadgroup to thread reference": (
        "void g(const thread float&) {} void f(threadgroup float* p) { g(*p); }",
        "do not mix",
    ),
    "device vector to thread reference": (
        "void g(thread float4&) {} void f(device float4* p) { g(p[0]); }",
        "do not mix",
    ),
    "device to deduced thread": (
        "template <class T> void g(thread T*) {} void f(device float* p) { g(p); }",
        "another address space",
    ),
    "device to thread member": (
        "struct S { thread int* p; }; void f(device int* p) { S s{p}; }",
        "do not mix",
    ),
    "thread to device": (
        "void g(device float*); void f() { float x; g(&x); }",
        "no matching function",
    ),
    "constant to device": (
        "void g(const device float*); void f(constant float* p) { g(p); }",
        "no matching function",
    ),
    "cast to threadgroup": (
        "void f(device int* p) { (threadgroup int*)p; }",
        "not allowed|address",
    ),
    "cast to thread": ("void f(device int* p) { (thread float*)p; }", "do not mix"),
    "cast from thread": ("void f(thread int* p) { (device int*)p; }", "do not mix"),
    "reinterpret to thread": (
        "void f(device int* p) { reinterpret_cast<thread float*>(p); }",
        "do not mix|not allowed",
    ),
    "write to constant": ("void f(constant float* p) { *p = 1; }", "read-only"),
    "thread method on threadgroup": (
        "struct S { void m() thread {} }; void f(threadgroup S* s) { s->m(); }",
        "do not mix",
    ),
    "bare method on device": (
        "struct S { void m() {} }; void f(device S* s) { s->m(); }",
        "do not mix",
    ),
    "bare pointer parameter": ("void f(float* p) {}", "pointer type needs an address space"),
    "bare unnamed parameter": ("void f(int, const float*) {}", "needs an address space"),
    "bare reference": ("void f(const float& x) {}", "reference type needs an address space"),
    "bare local pointer": ("void f() { float x; float* p = &x; }", "needs an address space"),
    "bare member": ("struct S { thread int* a; int* b; };", "needs an address space"),
    "bare cast": ("int f(float x) { return *(int*)&x; }", "needs an address space"),
    "bare reinterpret": (
        "int f(float x) { return reinterpret_cast<int&>(x); }",
        "needs an address space",
    ),
    "bare alias": ("using P = float*;", "needs an address space"),
    "bare template pointer": ("template <class T> void f(T* p) {}", "needs an address space"),
    "float to bfloat": ("void f(device bfloat* p, float x) { *p = x; }", "float to bfloat"),
    "literal to bfloat": ("void f() { bfloat b = 1.0f; }", "float to bfloat"),
    "compound to bfloat": ("void f(bfloat b, float x) { b += x; }", "float to bfloat"),
    "instantiated to bfloat": (
        "template <class T> T g(float x) { return x; } void f() { g<bfloat>(1); }",
        "float to bfloat",
    ),
    "float to bfloat vector": ("void f(bfloat4 v, float x) { v * x; }", "invalid operands"),
    "half to bfloat": ("void f(device bfloat* p, half x) { *p = x; }", "incompatible"),
    "bfloat to half": ("half f(bfloat x) { return x; }", "cannot initialize"),
    "half with bfloat": ("float f(bfloat x, half y) { return x * y; }", "half and bfloat"),
    "vector to vector": ("float4 f(half4 v) { return v; }", "no viable conversion"),
    "matrix to matrix": ("float2x2 f(half2x2 m) { return m; }", "no viable conversion"),
    "matrix of another size": ("void f(float3x3 m) { float2x2 n(m); }", "no matching"),
    "coherent threadgroup": ("void f(coherent threadgroup int* p) {}", "only device memory"),
    "ordered atomic": (
        "void f(device atomic_int* p) { atomic_load_explicit(p, memory_order_seq_cst); }",
        "only memory_order_relaxed",
    ),
    "mixed vectors": ("void f(float4 a, int4 b) { a + b; }", "invalid operands"),
    "vector condition": ("int f(bool2 c) { return c ? 1 : 2; }", "convertible to 'bool'"),
    "address of swizzle": ("void f(float4 v) { auto p = &v.xy; }", "address"),
    "swizzle past the end": ("void f(float2 v) { v.xz; }", "lacks"),
    "as_type across sizes": ("int f(half x) { return as_type<int>(x); }", "same size"),
    "shuffled long": ("void f(long x) { simd_shuffle_xor(x, 1); }", "64-bit integers"),
    "mixed min": ("int f(int a, uint b) { return min(a, b); }", "ambiguous"),
    "erf": ("float f(float x) { return erf(x); }", "undeclared identifier 'erf'"),
    "double": ("void f(double x) {}", "'double' is not supported"),
    "long long": ("void f(long long x) {}", "'long long' is not supported"),
    "goto": ("void f() { goto end; end:; }", "'goto' is not supported"),
    "new": ("void f() { new int; }", "'new' is not supported"),
    "virtual": ("struct S { virtual void m() {} };", "'virtual' is not supported"),
    "main": ("void main() {}", "cannot be called 'main'"),
    "standard library": ("#include <vector>", "'vector' file not found"),
    "mlx include": ('#include "mlx/backend/metal/kernels/erf.h"', "file not found"),
    "global variable": ("int count = 0;", "constant space"),
    "global constexpr": ("namespace n { constexpr int count = 0; }", "constant space"),
    "static member": ("struct S { static constexpr int count = 0; };", "constant space"),
    "static local": ("void f() { static int count; }", "static local"),
    "threadgroup in a helper": ("void f() { threadgroup int x[4]; }", "only in a kernel"),
    "name thread": ("void f(int thread) {}", "'thread' is a reserved word"),
    "name device": ("void f() { int device = 0; }", "'device' is a reserved word"),
    "name kernel": ("void f() { int kernel = 3; }", "'kernel' is a reserved word"),
    "name fragment": ("void f() { float fragment[2]; }", "'fragment' is a reserved word"),
    "name half": ("void f() { int half = 2; }", "cannot combine"),
    "name bfloat": ("void f() { int bfloat = 2; }", "'bfloat' is a reserved word"),
    "name bfloat16": ("struct bfloat16 {};", "'bfloat16' is a reserved word"),
    "clash with the preamble": ("template <class T> struct Limits {};", "redefinition of 'Limits'"),
    "never defined": ("int g(); int use() { return g(); }", "'g' is called but never defined"),
    "non-ASCII name": ("int größe();", "ASCII"),
}


@pytest.mark.sweep(
    keep=[
        "device to threadgroup",
        "cast to thread",
        "write to constant",
        "thread method",
        "double",
        "goto",
    ]
)
@pytest.mark.parametrize(("line", "phrase"), HEADERS.values(), ids=HEADERS)
def test_header_is_refused(line, phrase):
    with pytest.raises(sim.CompileError, match=phrase) as caught:
        launch("out[0] = 0;", f"// first\n\n{line}\n")
    assert (caught.value.file, caught.value.line) == ("<header>", 3)


_TENSORS = "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>\n"
_MATRIX = "tensor<device float, dextents<int, 2>, tensor_inline>"


@pytest.mark.sweep(keep=["metal_pack", "texture2d"])
@pytest.mark.parametrize(
    "header",
    [
        "#include <metal_pack>",
        "uint f(float4 v) { return pack_float_to_unorm4x8(v); }",
        "half4 f(uint x) { return metal::unpack_unorm4x8_to_half(x); }",
        "float f(texture2d<float> image) { return image.read(uint2(0)).x; }",
        "constexpr constant sampler nearest;",
        "float3 f(float3 a, float3 b) { return reflect(a, b); }",
        "void f(coherent(system) device int* p) {}",
        "void f() { threadgroup_barrier(mem_flags::mem_device, memory_order_release); }",
        "size_t f(array<int, 2> a) { return a.max_size(); }",
        f"{_TENSORS}float f({_MATRIX} t) {{ return t[0, 1]; }}",
        f"{_TENSORS}template <mpp::tensor_ops::matmul2d_descriptor D> void f() {{}}",
        f"{_TENSORS}using mpp::tensor_ops::convolution2d;",
    ],
    ids=lambda header: header.splitlines()[-1][:48],
)
def test_valid_metal_that_the_simulator_lacks_is_called_that(header):
    with pytest.raises(sim.CompileError, match="the simulator lacks"):
        launch("out[0] = 0;", header + "\n", run=sim.Run(macos="27"))


@pytest.mark.parametrize("header", ["float f(float x) { return erf(x); }", "#include <metal_blas>"])
def test_a_mistake_is_not_put_down_to_the_simulator(header):
    with pytest.raises(sim.CompileError) as caught:
        launch("out[0] = 0;", header + "\n")
    assert "simulator" not in str(caught.value)


def test_a_kernel_takes_only_one_name_for_the_simdgroups_width():
    widths = ("threads_per_simdgroup", "thread_execution_width")
    assert [launch(f"out[0] = {width};").item() for width in widths] == [32, 32]
    with pytest.raises(sim.CompileError, match="cannot take both"):
        launch("out[0] = min({}, {});".format(*widths))


def test_error_points_into_the_python_file():
    source = """
        float x = 1;
        double y = x;  // the culprit
    """
    kernel = sim.metal_kernel("k", [], ["out"], source)
    with pytest.raises(sim.CompileError, match="double y = x;") as caught:
        kernel(
            inputs=[],
            output_shapes=[(1,)],
            output_dtypes=[mx.float32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )
    with open(__file__, encoding="utf-8") as file:
        assert caught.value.line == marked_line(file.read(), "// the " + "culprit")
    assert caught.value.file == __file__


@pytest.mark.parametrize(
    ("source", "header", "file", "message"),
    [
        ("{ }\nif (i) { // here\nout[i] = 0;\n", "", "<source>", "never closed"),
        ("if (i) { // here\nout[i] = 0;", "void f() {}", "<source>", "never closed"),
        ("{ out[i] = 0; }\n} // here\n", "", "<source>", "closes nothing"),
        ("out[i] = 0;", "\nvoid f() { // here\n", "<header>", "never closed"),
        ("out[i] = 0;", "void f() {}\n} // here\n", "<header>", "closes nothing"),
        ("\nkernel void f() {} // here", "", "<source>", "functions go in `header`"),
    ],
)
def test_a_misshapen_body_is_blamed_and_not_what_surrounds_it(source, header, file, message):
    with pytest.raises(sim.CompileError, match=message) as caught:
        launch(source, header)
    line = marked_line(source if file == "<source>" else header)
    assert (caught.value.file, caught.value.line) == (file, line)
    assert "<generated>" not in str(caught.value)


def test_line_directives_are_followed():
    with pytest.raises(sim.CompileError) as caught:
        launch("", '#line 40 "my kit/größe.h"\n\nvoid f(float* p) {}\n')
    assert (caught.value.file, caught.value.line) == ("my kit/größe.h", 41)


def test_small_input_is_constant():
    header = "float first(const device float* p) { return *p; }\n"
    assert launch("out[0] = first(x);", header, x=mx.ones(8)).item() == 1
    with pytest.raises(sim.CompileError, match="constant"):
        launch("out[0] = first(x);", header, x=mx.ones(7))


def test_float64_input_is_refused():
    with pytest.raises(sim.CompileError, match="'double' is not supported"):
        launch("out[0] = 0;", x=mx.zeros(8, mx.float64, stream=mx.cpu))


@pytest.mark.sweep(keep=["^int f", "coherent"])
@pytest.mark.parametrize(
    ("header", "accepts", "refuses"),
    [
        ("int f() { return [] { return 1; }(); }", "15", "14.7"),
        ("void f(coherent(device) device int* p) {}", "15", "14.7"),
        ("void f() { atomic_thread_fence(mem_flags::mem_none, {}); }", "15", "14.7"),
        ("constant memory_order order = memory_order_release;", "27", "26.2"),
        (
            "void f(threadgroup atomic_float*p){ atomic_fetch_add_explicit(p, 1, {}); }",
            "27",
            "15",
        ),
        ("void f(float* p) {}", "27", "26.2"),
        ("struct S { int a; thread int& get() { return a; } };", "26.2", "27"),
        ("struct S { void m() {} }; void f(device S* s) { s->m(); }", "27", "26.2"),
        ("static_assert(__METAL_VERSION__ == 400);", "26.0", "15"),
        ("void f() { int x; remove_addrspace_t<decltype(x)> y; }", "26.2", "15"),
        ("void f() { int x; static_assert(is_same_v<decltype(x), int>); }", "26.2", "27"),
    ],
)
def test_rules_follow_the_macos_version(header, accepts, refuses):
    assert launch("out[0] = 1;", header + "\n", run=sim.Run(macos=accepts)).item() == 1
    with pytest.raises(sim.CompileError):
        launch("out[0] = 1;", header + "\n", run=sim.Run(macos=refuses))


def test_thread_method_stays_thread_in_metal_4_1():
    header = "struct S { void m() thread {} }; void f(device S* s) { s->m(); }\n"
    with pytest.raises(sim.CompileError, match="do not mix"):
        launch("out[0] = 1;", header, run=sim.Run(macos="27"))


@pytest.mark.parametrize("checked", [True, False])
def test_threadgroup_memory_limit(checked):
    source = "threadgroup float a[4096];\nthreadgroup uchar b[N];\nout[0] = 1;"
    run = sim.Run(checked=checked)
    assert launch(source, template=[("N", 16384)], run=run).item() == 1
    with pytest.raises(sim.CompileError, match="32769 bytes") as caught:
        launch(source, template=[("N", 16385)], run=run)
    assert caught.value.line == 2


def test_thread_limit():
    assert launch("out[i] = 1;", threads=1024).sum().item() == 1024
    with pytest.raises(sim.CompileError, match="1025 threads"):
        launch("out[i] = 1;", threads=1, group=1025)


def test_buffer_limit_counts_injected_arrays():
    inputs = {f"x{index}": mx.ones(8) for index in range(30)}
    assert launch("out[0] = x29[0];", **inputs).item() == 1
    with pytest.raises(sim.CompileError, match="32 buffers"):
        launch("out[0] = x29_shape[0];", **inputs)
