"""Each kind of undefined behaviour is caught and placed, and its lawful twin is not."""

import pickle

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from tests.support.probes import launch, marked_line

TILE = "threadgroup float t[64];\n"
SYNC = "threadgroup_barrier(mem_flags::mem_threadgroup);\n"
SIMD_SYNC = "simdgroup_barrier(mem_flags::mem_threadgroup);\n"
FILLED = f"{TILE}t[i] = i;\n{SYNC}"

# name: (source for 64 threads, kind, thread, buffer, index)
FAULTS = {
    "read past the end": ("out[i] = x[i + 1]; // here", "out-of-bounds", 63, "x", 64),
    "read before the start": ("out[i] = x[int(i) - 1]; // here", "out-of-bounds", 0, "x", -1),
    "unused read": ("float unused = x[64]; // here\nout[i] = 0;", "out-of-bounds", 0, "x", 64),
    "far read": ("out[i] = x[1l << 40]; // here", "out-of-bounds", 0, "x", 2**40),
    "write past the end": ("out[2 * i] = 0; // here", "out-of-bounds", 32, "out", 64),
    "straddling vector": (
        "float4 v = *(const device packed_float4*)(x + 61); // here",
        "out-of-bounds", 0, "x", 61,
    ),
    "shape": ("out[i] = x_shape[1]; // here", "out-of-bounds", 0, "x_shape", 1),
    "inside the preamble": (
        "\nout[i] = elem_to_loc(5, x_shape, x_strides, 2); // here",
        "out-of-bounds", 0, "x_shape", 1,
    ),
    "threadgroup index": (f"{TILE}t[i + 1] = 0; // here", "out-of-bounds", 63, "t", 64),
    "threadgroup pointer": (
        f"{TILE}threadgroup float u[64];\n*(t + i + 1) = 0; // here",
        "out-of-bounds", 63, "t", 64,
    ),
    "local index": ("float a[4];\na[int(i) - 1] = 0; // here", "out-of-bounds", 0, "a", -1),
    "local pointer": (
        "float a[4]; thread float* p = a;\np[i] = 0; // here",
        "out-of-bounds", 4, None, None,
    ),
    "vector subscript": ("float4 v;\nv[i] = 0; // here", "invalid-argument", 4, None, None),
    "matrix load": (
        "simdgroup_float8x8 m;\nsimdgroup_load(m, x + 2); // here",
        "out-of-bounds", 31, "x", 64,
    ),
    "misaligned vector": (
        "float4 v = *(const device float4*)(x + 2); // here", "misaligned", 0, "x", 2,
    ),
    "misaligned struct": (
        f"{TILE}struct alignas(8) Two {{ float a, b; }};\n"
        "*(threadgroup Two*)(t + 1) = *(const device Two*)x; // here",
        "misaligned", 0, "t", 1,
    ),
    "write to an input": ("((device float*)x)[3] = 0; // here", "read-only", 0, "x", 3),
    "read after write": (
        f"{TILE}t[i] = i;\nout[i] = t[0]; // here", "race", 1, "t", 0,
    ),
    "write after write": (f"{TILE}t[i / 2] = 0; // here", "race", 1, "t", 0),
    "write after read": (
        f"{FILLED}out[i] = t[63];\nt[i] = 0; // here", "race", 63, "t", 63,
    ),
    "write after an earlier read": (
        f"{FILLED}out[i] = t[40];\n{SIMD_SYNC}if (i == 63) t[40] = 0; // here",
        "race", 63, "t", 40,
    ),
    "barrier orders nothing": (
        f"{TILE}t[i] = i;\nthreadgroup_barrier(mem_flags::mem_device);\nout[i] = t[63]; // here",
        "race", 0, "t", 63,
    ),
    "simdgroup barrier is too narrow": (
        f"{TILE}t[i] = i;\n{SIMD_SYNC}out[i] = t[0]; // here", "race", 32, "t", 0,
    ),
    "byte within a word": (
        f"{TILE}if (i == 0) t[0] = 0;\nif (i == 1) ((threadgroup char*)t)[3] = 0; // here",
        "race", 1, "t", 0,
    ),
    "one output twice": ("out[i / 2] = 1; // here", "race", 1, "out", 0),
    "output read by another": ("out[i] = 1;\nfloat v = out[0]; // here", "race", 1, "out", 0),
    "output written after another's read": (
        "out[i] = 1; threadgroup_barrier(mem_flags::mem_device);\n"
        "float v = out[63];\nif (i == 63) out[63] = v + 1; // here",
        "race", 63, "out", 63,
    ),
    "uninitialised threadgroup": (
        f"{TILE}if (i < 60) t[i] = 0;\n{SYNC}out[i] = t[i]; // here", "uninitialised", 60, "t", 60,
    ),
    "uninitialised output": ("out[i] += 1; // here", "uninitialised", 0, "out", 0),
    "barrier skipped by lanes": (
        f"if (i < 16) {SYNC[:-1]} // here\nout[i] = 0;", "divergent-barrier", 0, None, None,
    ),
    "barrier skipped by a simdgroup": (
        f"if (i >= 32) {SYNC[:-1]} // here\nout[i] = 0;", "divergent-barrier", 32, None, None,
    ),
    "different barriers": (
        f"if (i < 32) {SYNC[:-1]} // here\nelse {SYNC}", "divergent-barrier", 0, None, None,
    ),
    "different iterations": (
        f"for (uint k = 0; k < 2; k++)\nif (k == i / 32) {SYNC[:-1]} // here",
        "divergent-barrier", 0, None, None,
    ),
    "simdgroup barrier skipped": (
        f"if (i % 2) {SIMD_SYNC[:-1]} // here\nout[i] = 0;", "divergent-barrier", 1, None, None,
    ),
    "divergent multiply": (
        "simdgroup_float8x8 m(1);\nif (i != 5) simdgroup_multiply(m, m, m); // here",
        "divergent-simdgroup", 0, None, None,
    ),
    "matrix load from two places": (
        "simdgroup_float8x8 m;\nsimdgroup_load(m, x + i % 2, 4); // here",
        "divergent-simdgroup", 1, None, None,
    ),
    "broadcast from two lanes": (
        "out[i] = simd_broadcast(1, i % 2); // here", "divergent-simdgroup", 1, None, None,
    ),
    "division by zero": ("out[i] = 7 / (i - 2); // here", "division-by-zero", 2, None, None),
    "wild write": ("*(device int*)ulong(x[8]) = 1; // here", "wild-pointer", 0, None, None),
    "wild read": ("out[i] = *(device int*)ulong(x[8]); // here", "wild-pointer", 0, None, None),
}  # fmt: skip

LAWFUL = {
    "barrier": f"{FILLED}out[i] = t[63 - i];",
    "simdgroup barrier": f"{TILE}t[i] = i;\n{SIMD_SYNC}out[i] = t[i ^ 1];\n{SIMD_SYNC}t[i] = 0;",
    "bytes of a word": "threadgroup uchar b[64]; b[i] = i; out[i] = b[i];",
    "bytes of an output": "for (int k = 0; k < 4; k++) ((device uchar*)out)[64 * k + i] = 0;",
    "early return": f"out[i] = 0; if (i >= 40) return;\n{SYNC}",
    "own output again": "out[i] = 1; out[i] += 1;",
    "device barrier": "out[i] = 1; threadgroup_barrier(mem_flags::mem_device); out[63 - i] += 1;",
    "one past the end": "float a[4]; thread float* end = &a[4]; end[-1] = 1; out[i] = a[3];",
}


@pytest.mark.sweep(
    keep=[
        "read past the end",
        "write past the end",
        "threadgroup index",
        "local index",
        "misaligned vector",
        "write to an input",
        "read after write",
        "write after read",
        "one output twice",
        "uninitialised threadg",
        "uninitialised output",
        "barrier skipped by lan",
        "divergent multiply",
        "division by zero",
        "wild write",
    ]
)
@pytest.mark.parametrize(
    ("source", "kind", "thread", "buffer", "index"), FAULTS.values(), ids=FAULTS
)
def test_fault(source, kind, thread, buffer, index):
    with pytest.raises(sim.KernelFault) as caught:
        launch(source, threads=64, x=mx.arange(64.0))
    fault = caught.value
    assert (fault.kind, fault.thread, fault.buffer, fault.index) == (kind, thread, buffer, index)
    assert (fault.kernel, fault.file, fault.line) == ("probe", "<source>", marked_line(source))
    assert "// here" in str(fault)


@pytest.mark.sweep(keep=["^barrier", "bytes of a word", "early return"])
@pytest.mark.parametrize("source", LAWFUL.values(), ids=LAWFUL)
def test_lawful(source):
    assert not mx.isnan(launch(source, threads=64)).any()


def test_threadgroups_race_on_an_output():
    with pytest.raises(sim.KernelFault, match="from another threadgroup"):
        launch("out[0] = 1;", threads=2, group=1, size=1)


def test_threadgroup_memory_does_not_outlive_its_threadgroup():
    with pytest.raises(sim.KernelFault) as caught:
        launch("threadgroup int t; if (i < 99) t = 1; out[i] = t;", threads=100, group=1)
    assert (caught.value.kind, caught.value.threadgroup) == ("uninitialised", (99, 0, 0))


def test_matrix_needs_a_whole_simdgroup():
    with pytest.raises(sim.KernelFault, match="needs 32 lanes"):
        launch("simdgroup_float8x8 m(1); simdgroup_multiply(m, m, m);", threads=16)


def test_bounds_and_alignment_are_the_views():
    whole = mx.arange(64.0)
    with pytest.raises(sim.KernelFault, match=r"x\[16\].*indices 0 to 15"):
        launch("out[0] = x[16];", x=whole[8:24])
    with pytest.raises(sim.KernelFault, match=r"x\[1\].*indices -63 to 0"):
        launch("out[0] = x[1];", x=whole[::-1])
    source = "out[0] = (*(const device float4*)x).x;"
    assert launch(source, x=whole[4:]).item() == 4
    with pytest.raises(sim.KernelFault, match="16-byte aligned"):
        launch(source, x=whole[1:])


def test_fault_in_a_header_names_its_file():
    header = '#line 7 "kit/load.h"\nfloat at(const device float* p, int k) {\n  return p[k];\n}\n'
    with pytest.raises(sim.KernelFault) as caught:
        launch("out[0] = at(x, 8);", header, x=mx.ones(8))
    fault = pickle.loads(pickle.dumps(caught.value))
    assert (fault.file, fault.line, str(fault)) == ("kit/load.h", 8, str(caught.value))


def test_unwritten_elements():
    source = "if (i < 3 || i == 1500) out[i] = 1;"
    with pytest.raises(sim.KernelFault, match="1996 of the 2000") as caught:
        launch(source, threads=2000, group=100)
    assert (caught.value.kind, caught.value.buffer, caught.value.index) == ("unwritten", "out", 3)

    allowed, initialised = sim.Run(allow_unwritten=True), sim.Run()
    assert mx.isnan(launch(source, threads=2000, group=100, run=allowed)).sum().item() == 1996
    assert launch(source, threads=2000, group=100, run=initialised, init_value=0).sum().item() == 4
    for run in (allowed, initialised):
        assert run.launches[0].unwritten == {"out": (range(3, 1500), range(1501, 2000))}


def test_uninitialised_local_is_nan():
    assert mx.isnan(launch("float forgotten; out[0] = forgotten;")).item()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    ["read past the end", "local index", "local pointer", "misaligned vector", "write after read",
     "one output twice", "different barriers", "division by zero", "wild read"],
)  # fmt: skip
def test_arm64_finds_faults(on_arm64, name):
    test_fault(*FAULTS[name])
