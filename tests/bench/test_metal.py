"""`python -m bench.metal`, as far as it goes without a GPU."""

import base64
import json
import lzma
import re
import sys

import pytest

from bench.metal import export, judging, ptxas, report, rows, sides
from bench.metal.command import main
from bench.metal.rows import LLAMA, Row, attention, linear
from mlx_steelkit.core.chips import parse_chip

needs_ptxas = pytest.mark.skipif(sys.platform != "linux", reason="needs ptxas")
ONE_ROW = ["linear", "1x4096x4096", "--bits", "4"]


def printed(capsys, *argv, status=0):
    assert main([*argv, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def saved(tmp_path, *argv):
    assert main([*argv, "--save", str(tmp_path / "rows.xz")]) == 0
    return json.loads(lzma.decompress((tmp_path / "rows.xz").read_bytes()))


def test_a_saved_row_has_both_sides_as_ptx(tmp_path):
    bundle = saved(tmp_path, *ONE_ROW)
    ((kit, mlx),) = (row["sides"] for row in bundle["rows"])
    assert mlx["name"].startswith("qmv_fast") and len(bundle["programs"]) == 2
    for side in (kit, mlx):
        (launch,) = side["launches"]
        ptx = bundle["programs"][launch["program"]]
        (parameters,) = re.findall(r"\.entry kernel\(([^)]*)\)", ptx)
        assert parameters.count(".param") == len(launch["arguments"])
        assert "__sim_" not in ptx
        buffers = [side["buffers"][name] for name in launch["arguments"]]
        sizes = {buffer["fill"]: buffer["bytes"] for buffer in buffers}
        assert (sizes["b"], sizes["b_scales"], sizes["output"]) == (2**23, 2**19, 2**13)
        assert (4096).to_bytes(4, "little") in base64.b64decode(launch["constants"])


def test_sizes_stay_run_time_values(tmp_path):
    larger = saved(tmp_path, "linear", "1x8192x2048", "--bits", "4")
    assert saved(tmp_path, *ONE_ROW)["programs"] == larger["programs"]


@pytest.mark.sweep
def test_no_vector_access_is_at_an_offset_that_misaligns_it():
    """The paged kernel reads two fields of a work item at once, from its second word on."""
    row, programs = Row("", attention(LLAMA, 256, 256).in_pages(16)), {}
    export.side(sides.kit(row, chip := parse_chip("m3-max")), chip, programs)
    pattern = r"(?:ld|st)\.(?:global|shared)\S*\.v(\d)\.[bf](\d+)\s.*\[\S+\+(\d+)\]"
    accesses = [map(int, each) for ptx in programs.values() for each in re.findall(pattern, ptx)]
    assert {offset % (count * bits // 8) for count, bits, offset in accesses} == {0}


def test_timing_without_a_gpu_says_what_else_there_is(tmp_path, capsys, monkeypatch):
    saved(tmp_path, *ONE_ROW)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["--load", str(tmp_path / "rows.xz")]) == 1
    assert "use --slots, --registers or --save" in capsys.readouterr().err


@pytest.mark.parametrize("contents", [b"", b"rows", lzma.compress(b"[]"), lzma.compress(b"{}")])
def test_a_file_that_save_did_not_write_is_refused(tmp_path, capsys, contents):
    (tmp_path / "rows.xz").write_bytes(contents)
    assert main(["--load", str(tmp_path / "rows.xz")]) == 1
    assert "was not written by --save" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--slots linear 8x8x8 --chip h100", "not of h100"),
        ("--registers linear 8x8x8 --chip h100", "not of h100"),
        ("--slots linear 8x2000000x2000000", "too large"),
        ("--slots attention 16x64x1024", "no kit kernel takes"),
    ],
)
def test_errors(capsys, line, message):
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err


@needs_ptxas
def test_registers_of_a_chosen_row(capsys):
    (row,) = printed(capsys, "--registers", "--only", "one row 1x4096x4096 affine4")["rows"]
    (launch,) = row["launches"]
    assert 16 < launch["registers"] <= 128 and launch["stack_bytes"] == 0


def holding(count):
    """PTX that loads this many words before it may store any."""
    lines = [f"ld.volatile.global.b32 %r{at}, [%p + {4 * at}];" for at in range(count)]
    lines += [f"st.volatile.global.b32 [%p + {4 * at}], %r{at};" for at in reversed(range(count))]
    return "\n".join([
        ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry kernel(.param .u64 p) {",
        f".reg .b32 %r<{count}>; .reg .b32 %t; .reg .b64 %p, %q; ld.param.u64 %q, [p];",
        "mov.u32 %t, %tid.x; mad.wide.u32 %p, %t, 4096, %q;",
        *lines,
        "ret; }",
    ])  # fmt: skip


@pytest.mark.sweep(keep=["150-128"])
@needs_ptxas
@pytest.mark.parametrize(
    ("words", "threads", "spills"), [(100, 128, False), (150, 128, True), (100, 1024, True)]
)
def test_spills_are_seen(words, threads, spills):
    best = ptxas.within_apples_limit(holding(words), threads)[0]
    assert best.registers <= 128 and bool(best.stack_bytes) == spills
    launch = {"kernel": "k", "registers": best.registers, "stack_bytes": best.stack_bytes}
    assert len(report.of_registers([{"name": "row", "launches": [launch]}]).misses) == spills


@pytest.mark.sweep
def test_slots_on_both_layers(capsys):
    found = printed(capsys, "--slots", *ONE_ROW)["rows"]
    assert [row["chip"] for row in found] == ["m3-max", "m5-max"]
    assert all(row["kit"]["streamed_bytes"] == row["rival"]["streamed_bytes"] for row in found)


def test_a_miss_sets_the_exit_status(capsys, monkeypatch):
    monkeypatch.setattr(report, "LIMIT", 0.99)
    assert main(["--slots", *ONE_ROW, "--chip", "m1"]) == 1
    assert re.search("^MISS: .* 1.00 times the streamed_bytes", capsys.readouterr().out, re.M)


@pytest.mark.sweep
def test_a_backward_pass_is_set_beside_the_forward_one_that_it_leaves_out():
    forward = attention(LLAMA._replace(heads=2, kv_heads=1, head_dim=64), 128, 128)
    row = judging.slots(Row("", forward.toward("keys", False)), parse_chip("m3-max"))
    # Three products for dQ and four for dK and dV, where the forward pass has two.
    assert row["kit"]["mma_flops"] / row["rival"]["mma_flops"] == pytest.approx(3.5, rel=0.1)


def by_slots(*ratios, limit=None):
    """Each of `ratios` is a row's slots, MMA work and bytes."""

    def side(figures):
        keys = ("slots", "mma_flops", "streamed_bytes")
        return dict(zip(keys, figures, strict=True), seconds=1, name="")

    shared = {"chip": "m1", "name": "row", "limit": limit, "rival": side((1, 1, 1))}
    return report.of_slots([shared | {"kit": side(each)} for each in ratios]).misses


def test_slots_are_judged():
    assert not by_slots((1.05, 1.05, 1.05), (0.7, 1, 1))
    assert len(by_slots((1.06, 1, 1), (0.5, 1.06, 1), (0.5, 1, 1.06))) == 3
    assert by_slots((1, 1, 1), (0.9, 1, 1)) == ["the geometric mean on m1 is 0.95"]
    assert not by_slots((3.5, 4, 4), (3.5, 4, 4), limit=3.5)
    assert by_slots((3.6, 1, 1), limit=3.5)


def by_time(target, *times):
    """The kit's comes first. A negative time is that of a wrong result."""
    sides = [{"name": str(x), "microseconds": abs(x), "right": x > 0, "error": 1} for x in times]
    return report.of_times([{"group": "", "name": "row", "target": target, "sides": sides}], "")


def test_times_are_judged_against_the_best_right_rival():
    assert not by_time(1.1, 10, 20, 11).misses
    assert by_time(1.2, 10, 20, 11).misses == ["row: 1.10 is under 1.20"]
    assert by_time(1.2, 10, 20, -11).rows[0]["speed_up"] == 2
    assert by_time(None, -10).misses == ["row: -10 is wrong, by 1"]


def test_no_held_out_row_was_tuned_on():
    tuned = {row.problem for row in rows.tuned()}
    assert linear(1, 4096, 4096) in tuned
    assert not tuned & {row.problem for row in rows.held_out()}
