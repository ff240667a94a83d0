"""Valid MSL compiles and means what it should, checked or not."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_steelkit import sim
from tests.support.probes import launch

both_modes = pytest.mark.parametrize("checked", [True, False], ids=["checked", "unchecked"])


def failing(claims, header="", setup="", *, checked=True, **inputs):
    """The claims, each `statements; condition`, that do not hold in a kernel."""
    lines = [setup]
    for index, claim in enumerate(claims):
        statements, _, condition = claim.rpartition(";")
        lines.append(f"{{ {statements}; out[{index}] = bool({condition}); }}")
    run = sim.Run(checked=checked)
    held = launch("\n".join(lines), header, size=len(claims), dtype=mx.int32, run=run, **inputs)
    return [claim for claim, result in zip(claims, held.tolist(), strict=True) if result != 1]


@both_modes
def test_vectors(checked):
    claims = [
        "sizeof(float3) == 16 && alignof(half4) == 8 && sizeof(vec<half, 8>) == 16",
        "sizeof(packed_float3) == 12 && alignof(packed_half4) == 2",
        "all(float4(float2(1, 2), 3, 4.0h) == v) && all(float3(2) == 2)",
        "float4 w = {1, 2, 3, 4}; all(w == v)",
        "all(v.wzyx == float4(4, 3, 2, 1)) && all(v.xxy == float3(1, 1, 2)) && v.b == 3",
        "v.zw.yx.x == 4",
        "float4 w = v; w.xz = w.zx; w.yw += 1; w.a = 9; all(w == float4(3, 3, 1, 9))",
        "all(v * 2 + v == 3 * v) && all(-v < 0) && !any(v > 4)",
        "int2 a(7, 8); a %= 4; a <<= 1; a++; all(a == int2(7, 1))",
        "all(int4(v * 0.6f) == int4(0, 1, 1, 2)) && all(float4(half4(v)) == v)",
        "all(float4(bfloat4(half4(v))) == v) && all(static_cast<half4>(v) == half4(v))",
        "packed_float4 p = v; float4 w = p + v; w[3] == 8 && p[1] == 2",
        "vec<float, 8> e(1); e[7] = 3; (e + e)[7] == 6",
        "all(select(v, -v, v > 2) == float4(1, 2, -3, -4)) && all(max(v, 2.0f).xy == 2)",
        "dot(v, v) == 30 && length(float2(3, 4)) == 5 && cross(v.xyz, v.yzw).y == 2",
        "as_type<uint>(half2(1, 2)) == 0x40003c00 && as_type<uchar4>(0x04030201).z == 3",
        "all(table[1] == float2(3, 4)) && table[0].yx.x == 2 && table[1][0] == 3",
        "constexpr int2 c = int2(1, 2) * 2; static_assert(c.y == 4); c[0] == 2",
        "all(((const device float4*)x)[1].xy == float2(4, 5))",
        "float4 w = *(const device packed_float4*)(x + 1); w.w == 4",
        "shared[0] = v; shared[0].xy = 0; shared[0] += 1; shared[0][2] *= 2; shared[0].z == 8",
        "float4 c; all(sincos(v * 0, c) == 0) && all(c == 1)",
        "float2x2 m(1, 2, 3, 4); all(m * v.xy == float2(7, 10)) && (v.xy * m).y == 11",
        "float2x2 m(v.xy, v.zw); m *= m; m += float2x2(1); all((m * 2)[1] == float2(30, 46))",
        "half2x3 m(1, 2, 3, 4, 5, 6); (transpose(m) - half3x2(1))[1][1] == 4 && sizeof(m) == 16",
        "all(clamp(int2(-3, 9), 0, 5) == int2(0, 5)) && all(floor(v / 2) == float4(0, 1, 1, 2))",
    ]
    header = "constant float2 table[] = {float2(1, 2), {3, 4}};\n"
    setup = "const float4 v(1, 2, 3, 4); threadgroup float4 shared[1];"
    assert failing(claims, header, setup, checked=checked, x=mx.arange(8.0)) == []


@both_modes
def test_scalars(checked):
    claims = [
        "sizeof(1.0) == 4 && sizeof(1.0h) == 2 && sizeof(1.5bf) == 2 && sizeof(1ull) == 8",
        "0x1bf == 447 && float(1.5bf) == 1.5f",
        "half h = x[1]; h += 2048.0h; h == 2048.0h",
        "bfloat b = bfloat(x[1]); bfloat(256) + b + b == bfloat(256)",
        "bfloat b = 0; b += bfloat(x[3]); float f = b; f == 3",
        "half h = x[3]; static_cast<half>(bfloat(h)) == 3 && (half)(bfloat)h == 3",
        "as_type<ushort>(bfloat(1.00390625f * x[1])) == 0x3f80",
        "as_type<ushort>(bfloat(1.01171875f * x[1])) == 0x3f82",
        "float(bfloat(long(x[3]))) == 3 && float(exp(bfloat(x[0]))) == 1",
        "uint s = 33 * x[1]; (1u << s) == 2",
        "char c = -1; c < 0",
        "popcount(0xf0u) == 4 && clz(ushort(1)) == 15 && ctz(0u) == 32",
        "mulhi(0x80000000u, 6u) == 3 && reverse_bits(uchar(1)) == 128 && rotate(1u << 31, 2u) == 2",
        "extract_bits(0xabcdu, 4, 8) == 0xbc && extract_bits(0xf0, 4, 4) == -1",
        "insert_bits(0xffffu, 0u, 4, 8) == 0xf00f && addsat(uchar(200), uchar(99)) == 255",
        "absdiff(-3, 4) == 7 && hadd(3, 4) == 3 && abs(-2) == 2 && median3(3, 1, 2) == 2",
        "numeric_limits<half>::max() == HALF_MAX && numeric_limits<short>::min() == -32768",
        "numeric_limits<half>::min_exponent == HALF_MIN_EXP && FLT_MANT_DIG == 24",
        "Limits<float>::min == -INFINITY && Limits<uint8_t>::max == 255",
        "isnan(NAN) && isinf(1 / x[0]) && max(NAN, 1.0f) == 1 && signbit(-x[0])",
        "int e; frexp(x[6], e) == 0.75f && e == 3 && ldexp(0.75f, e) == 6",
        "fma(x[1] + 0x1p-23f, x[1] - 0x1p-23f, -1.0f) == -0x1p-46f",
        "mix(2.0f, 4.0f, 0.5f) == 3 && step(1.0f, 0.5f) == 0",
        "smoothstep(0.0f, 2.0f, 1.0f) == 0.5",
        "sinpi(x[3]) == 0 && cospi(x[3]) == -1 && fract(-0.25f) == 0.75f && sign(-x[2]) == -1",
    ]
    assert failing(claims, checked=checked, x=mx.arange(8.0)) == []


CLASSES = """
struct Pair { int a, b; };
constant Pair pairs[] = {{1, 2}, {3, 4}};
int total(Pair pair) { return pair.a + pair.b; }

struct Counter {
  static constant constexpr const int kStep = 2;
  int counts[2];
  Counter(int start) thread { reset(start); }
  void reset(int start) thread { counts[0] = counts[1] = start; }
  thread int& first() { return counts[0]; }
  thread int* data() thread { return counts; }
  int space() const thread { return 1; }
  int space() const threadgroup { return 2; }
};
Counter counter(int start) { return Counter(start); }

int space(const device float*) { return 3; }
int space(const constant int*) { return 4; }
int space(const thread int*) { return 5; }
int twice(const thread int& value) { return 2 * value; }
int factorial(int n) { return n ? n * factorial(n - 1) : 1; }

template <typename T> void exchange(thread T& a, thread T& b) { T kept = a; a = b; b = kept; }
template <typename T> void fill(thread T* to, T value) { vec<T, 2> both = value; *to = both.y; }
template <typename T, int N> T last(const thread T (&items)[N]) { return items[N - 1]; }
struct Bits { uint low : 4, high : 4; };

#define SHARED(name) threadgroup int name[2]
"""


@both_modes
def test_classes_and_address_spaces(checked):
    claims = [
        "Pair p = pairs[1]; Pair q(pairs[0]); q = pairs[i]; total(pairs[1]) + p.a + q.b == 12",
        "Counter c = counter(3); c.first() += Counter::kStep; c.data()[0] == 5",
        "counter(0).space() == 1 && ((threadgroup Counter*)a)->space() == 2",
        "int n = 0; space(x) == 3 && space(&pairs[0].a) == 4 && space(&n) == 5",
        "twice(i + 2) == 4 && factorial(5) == 120",
        "Counter c(1); int n = 2; exchange(c.first(), n); n == 1 && c.first() == 2",
        "Counter c(1); int n; fill(&n, 7); fill(c.data(), 8); n == 7 && c.first() == 8",
        "float items[] = {1, 2, 3}; last(items) == 3",
        "pair = Pair{5, 6}; Pair p = pair; total(pair) + p.a == 16",
        "a[1] = 1; b[0][1] = 2; c = 3; macro[1] = 4; a[1] + b[0][1] + c + macro[1] == 10",
        "threadgroup int* p = a; threadgroup auto& r = *p; r = 6; a[0] == 6",
        "ulong(&wide) % 64 == 0",
        "int local = 1, global = 2, generic = 3, pipe = 4; local + global + generic + pipe == 10",
        "int sum = 0; auto add = [&](auto n) { sum += n; }; add(2); add(3u); sum == 5",
        "array<int, 3> items = {1, 2, 3}; items[1] = 5; items[1] + items.size() == 8",
        "float f = 1; reinterpret_cast<thread uint&>(f) += 1 << 23; f == 2",
        "float f = 1; int n = (thread int&)f; (thread int&)f = 0; n == 0x3f800000 && f == 0",
        "Bits bits = {1, 2}; bits.high == 2",
        "static constexpr int kFour = 4; kFour == 4",
        "complex64_t z(0, 1); (z * z).real == -1",
    ]
    setup = """
        threadgroup Pair pair;
        threadgroup int a[2], b[2][2], c;
        SHARED(macro);
        alignas(64) threadgroup conditional_t<(2 > 1), char, int> wide[3];
    """
    assert failing(claims, CLASSES, setup, checked=checked, x=mx.arange(8.0)) == []


FUNCTIONS = {
    "exp(v)": np.exp,
    "fast::exp2(v)": np.exp2,
    "exp10(v)": lambda v: 10**v,
    "log(v)": np.log,
    "log2(v)": np.log2,
    "log10(v)": np.log10,
    "log1p(v)": np.log1p,
    "sqrt(v)": np.sqrt,
    "precise::rsqrt(v)": lambda v: v**-0.5,
    "sin(v)": np.sin,
    "cos(v)": np.cos,
    "tan(v)": np.tan,
    "asin(v)": np.arcsin,
    "acos(v)": np.arccos,
    "atan2(v, 2.0f)": lambda v: np.arctan2(v, 2),
    "sinh(v)": np.sinh,
    "cosh(v)": np.cosh,
    "precise::tanh(v)": np.tanh,
    "atanh(v)": np.arctanh,
    "pow(v, 2.5f)": lambda v: v**2.5,
    "fmod(v, 0.25f)": lambda v: np.fmod(v, 0.25),
    "cospi(v / 4)": lambda v: np.cos(np.pi * v / 4),
    "ceil(v * 8)": lambda v: np.ceil(v * 8),
    "exp(float2(0, v)).y": np.exp,
}


def test_math_matches_numpy():
    x = mx.random.uniform(0.1, 0.9, (16,))
    source = "float v = x[i];" + "".join(
        f"out[{row} * 16 + i] = {call};" for row, call in enumerate(FUNCTIONS)
    )
    out = np.array(launch(source, threads=16, size=16 * len(FUNCTIONS), x=x)).reshape(-1, 16)
    for got, (call, reference) in zip(out, FUNCTIONS.items(), strict=True):
        np.testing.assert_allclose(got, reference(np.array(x, np.float64)), rtol=1e-6, err_msg=call)


@both_modes
def test_atomics_across_threadgroups(checked):
    source = """
        threadgroup atomic_int count;
        if (i % 50 == 0) atomic_store_explicit(&count, 0, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        atomic_fetch_add_explicit(out, 0.5f, memory_order_relaxed);
        atomic_fetch_add_explicit(out + 1, atomic_load_explicit(&count, memory_order_relaxed),
                                  memory_order_relaxed);
        float seen = atomic_load_explicit(out + 2, memory_order_relaxed);
        while (seen < i && !atomic_compare_exchange_weak_explicit(
                   out + 2, &seen, float(i), memory_order_relaxed, memory_order_relaxed)) {}
    """
    run = sim.Run(checked=checked)
    out = launch(source, threads=20000, group=50, size=3, atomic=True, init_value=0, run=run)
    assert out.tolist() == [10000, 20000 * 50, 19999]


@both_modes
def test_aligned_vectors_move_through_device_memory(checked):
    source = "((device float4*)out)[i] = 2 * ((const device float4*)x)[i];"
    x = mx.arange(64.0)
    assert mx.array_equal(
        launch(source, threads=16, size=64, run=sim.Run(checked=checked), x=x), 2 * x
    )


def test_text_that_looks_like_code_stays_text():
    header = (
        '// größe: threadgroup float a[9999]; double "\r\n'
        '/* thread */ constant char note[] = "double; threadgroup int x; é \\" {";\r\n'
        'constant char raw[] = R"(goto "\n})";\r\n'
        "constant char brace = '{';\r\n"
    )
    source = "threadgroup int a[1'0]; // it's {\r\na[9] = note[0] + raw[0]; out[0] = a[9] + brace;"
    assert launch(source, header).item() == ord("d") + ord("g") + ord("{")


def test_byte_order_mark_is_named():
    with pytest.raises(sim.CompileError, match="ASCII") as caught:
        launch("out[0] = 1;", "\ufeffconstant int n = 1;\n")
    assert (caught.value.file, caught.value.line) == ("<header>", 1)


def test_a_conditional_takes_vectors_from_any_address_space():
    vectors = {"((const device float4*)x)[1]": 5, "shared": 3, "fixed": 7, "float4(1)": 1}
    claims = [
        f"float4 v = x[1] > {limit} ? {left} : {right}; v.y == {vectors.get(picked, 0.5)}"
        for left in vectors
        for right in (*vectors, "0.5f")
        for limit, picked in ((0, left), (9, right))
    ]
    setup = "threadgroup float4 shared; shared = 3;"
    assert not failing(claims, "constant float4 fixed = float4(7);\n", setup, x=mx.arange(8.0))


def test_a_pointer_moves_by_a_class_that_converts_to_an_integer():
    header = "struct Two { operator int() const thread { return 2; } };\nstruct Other {};\n"
    claims = ["auto p = x; p += Two(); *p == 2", "auto p = x + 7; Two two; p -= two; *p == 5"]
    assert not failing(claims, header, "", x=mx.arange(8.0))
    for step in ("Other()", "1.5f", "x"):
        with pytest.raises(sim.CompileError):
            launch(f"auto p = x; p += {step}; out[0] = *p;", header, x=mx.arange(8.0))


def test_a_templates_default_argument_may_have_braces():
    header = "template <typename T> T sum(const thread T& x, int more = {}) { return x + more; }\n"
    assert not failing(["int one = 1; sum(one) == 1 && sum(one, 2) == 3"], header)


def test_simd_header_names_metals_own_types():
    header = "#include <simd/simd.h>\n#include <simd/simd.h>\n"
    claims = [
        "simd_float4 a(1, 2, 3, 4); vector_float4 b = a; simd::float4 c = b; c.w == 4",
        "is_same_v<matrix_float3x2, float3x2> && is_same_v<simd::half4x4, simd_half4x4>",
        "sizeof(simd_packed_float2) == 8 && alignof(simd_packed_float2) == 4",
    ]
    assert not failing(claims, header)


@both_modes
def test_matrices_convert_explicitly(checked):
    header = """
        constant half2x2 fixed = half2x2(1, 2, 3, 4);
        constant float3x3 identity(1);
        template <typename M> M widened(const device half2x2* p) { return (M)(*p); }
    """
    claims = [
        "half2x3 h(1, 2, 3, 4, 5, 6); float2x3 f(h); all(f[1] == float3(4, 5, 6))",
        "static_cast<half2x2>(float2x2(1.0001f))[1][1] == 1",
        "widened<float2x2>((const device half2x2*)x)[1][0] == 2",
        "matrix<bfloat, 2, 2> b(half2x2(3)); float2x2(b)[1][1] == 3",
        "float2x2(fixed)[1][1] == 4 && identity[2][2] == 1 && identity[2][1] == 0",
        "threadgroup half2x2 s; s = half2x2(float2x2(5)); float2x2(s)[0][0] == 5",
        "determinant(float2x2(fixed)) == -2 && determinant(float4x4(2)) == 16",
        "determinant(float3x3(2, 0, 1, 1, 3, 2, 1, 1, 4)) == 18",
    ]
    assert not failing(claims, header, checked=checked, x=mx.arange(8, dtype=mx.float16))


@both_modes
def test_threadgroup_records_defined_in_place(checked):
    claims = [
        "threadgroup struct { float a[2]; int n; } s, t[2]; s.n = 3; t[1].n = 4; s.n < t[1].n",
        "threadgroup union { float f; uint u; } v; v.f = 1; v.u == 0x3f800000 && sizeof(v) == 4",
        "union { struct { short a, b; } pair; int both; } threadgroup v; v.both = 7; v.pair.a == 7",
        "threadgroup struct Tag { int n; } s; s.n = 2; Tag copy = s; copy.n == 2",
        "threadgroup union { float f[2], g; uint local; }; f[0] = 1; g == 1 && local == 0x3f800000",
    ]
    assert not failing(claims, checked=checked)


def test_an_unnamed_threadgroup_struct_is_shared_and_checked():
    source = "threadgroup struct { float a[32]; } s; s.a[i] = i; %s; out[i] = s.a[31 - i];"
    barrier = "threadgroup_barrier(mem_flags::mem_threadgroup)"
    assert launch(source % barrier, threads=32).tolist() == list(range(31, -1, -1))
    with pytest.raises(sim.KernelFault, match=r"s\[\d+\]"):
        launch(source % "", threads=32)


@both_modes
def test_coherent_pointers_and_fences(checked):
    header = "void put(volatile coherent(device) device float* p, float x) { *p = x; }\n"
    source = """
        const int coherent = 2;
        coherent device float* a = (device coherent(device) float*)out;
        put(a + i, i * coherent);
        atomic_thread_fence(mem_flags::mem_device, memory_order_seq_cst);
        atomic_thread_fence(mem_flags::mem_threadgroup, memory_order_relaxed, thread_scope_thread);
    """
    out = launch(source, header, threads=4, run=sim.Run(macos="15", checked=checked))
    assert out.tolist() == [0, 2, 4, 6]


def test_the_last_threadgroup_adds_up_what_the_others_released():
    source = """
        coherent(device) device float* parts = (coherent(device) device float*)out + 2;
        parts[i] = i;
        if (atomic_fetch_add_explicit(out, 1, memory_order_acq_rel, mem_flags::mem_device) == 63) {
            atomic_thread_fence(mem_flags::mem_device, memory_order_acquire);
            float sum = 0;
            for (int j = 0; j < 64; j++) sum += parts[j];
            atomic_store_explicit(out + 1, sum, memory_order_release, mem_flags::mem_device);
        }
    """
    how = {"threads": 64, "group": 1, "size": 66, "atomic": True, "init_value": 0}
    out = launch(source, run=sim.Run(macos="27", checked=False), **how)
    assert out[:2].tolist() == [64, sum(range(64))]
    with pytest.raises(sim.KernelFault, match="simulator lacks ordering by fences"):
        launch(source, run=sim.Run(macos="27"), **how)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_fast_tanh_overflows_and_the_others_do_not(dtype):
    source = """
        out[i] = fast::tanh(x[i]); out[4 + i] = precise::tanh(x[i]); out[8 + i] = metal::tanh(x[i]);
    """
    x = mx.array([0.5, 44, 45, -60], dtype)
    fast, *others = np.array(launch(source, threads=4, size=12, x=x)).reshape(3, 4)
    np.testing.assert_allclose(fast, [np.tanh(0.5), 1, np.nan, -1], rtol=mx.finfo(dtype).eps * 2)
    np.testing.assert_allclose(others, [[np.tanh(0.5), 1, 1, -1]] * 2, rtol=mx.finfo(dtype).eps)


@pytest.mark.sweep
@both_modes
def test_arm64_computes(on_arm64, checked):
    test_scalars(checked)
    test_vectors(checked)
    test_atomics_across_threadgroups(checked)
