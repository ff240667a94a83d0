"""The `steelkit` command."""

import re
from unittest import mock

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.cli import doctor
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import FORMATS
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.families.gemm import examples, planner, schedules, tables
from mlx_steelkit.families.gemm.tables import QUANTIZED_LOOPS
from mlx_steelkit.runtime import tuning
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.harness import assert_product, needs_gpu, normal
from tests.support.machines import a_mac, clock, edited_header, kit_wins, no_gpu
from tests.support.processes import python

COMMANDS = ("demo", "doctor", "explain", "emit", "profile", "bench", "tune")
WRONG_SUMS = ("gemm/mma.h", "Fragment::of(0.0f, 0.0f)", "Fragment::of(0.0f, 1.0f)")


def checklist(chip):
    return [plan for family in FAMILIES for plan in family.checklist(chip)]


@pytest.mark.parametrize(
    ("flag", "written", "key", "found"),
    [
        ("--chip", "M3 Max", "chip", "m3-max"),
        ("--chip", "Apple M4 Pro", "chip", "m4-pro"),
        ("--dtype", "bf16", "problem", " bfloat16"),
        ("--dtype", "FP16", "problem", " float16"),
        ("--dtype", "mx.float32", "problem", " float32"),
        ("--softcap", "30.0", "extras", "softcap"),
        ("--softcap", "0.5", "extras", "softcap"),
    ],
)
def test_values_are_taken_as_people_write_them(steelkit, flag, written, key, found):
    assert found in steelkit("explain attention 16x64x64 --chip m1 --json", flag, written)[key]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(steelkit, command):
    assert command in steelkit("--help").out
    assert "--json" in steelkit(f"{command} --help").out


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("explain linear 16x4096", 2, "is not MxNxK"),
        ("explain linear 0x8x8", 2, "'0' is not a whole number"),
        ("explain linear 8x8x99999999999", 2, "not a whole number"),
        ("explain attention 8x8x64 --softcap nan", 2, "'nan' is not a positive number"),
        ("explain linear 8x8x8 --dtype fp8", 2, "invalid choice: 'fp8'"),
        ("explain conv 8x8x8", 2, "invalid choice"),
        ("explain linear 8x8x8", 1, "--chip m3-max"),
        ("explain linear 8x8x8 --chip m3-mix", 1, "chip must be"),
        ("explain linear 8x8x8 --chip m5 --macos tahoe", 1, "macos must be"),
        ("explain matmul 8x8x8 --chip m1 --bias", 1, "--bias goes with linear"),
        ("explain matmul 8x8x64 --chip m1 --bits 4", 1, "gather_qmm, not matmul"),
        ("explain matmul 8x8x64 --chip m1 --lora 4", 1, "--lora goes with linear"),
        ("explain linear 8x8x64 --chip m1 --untransposed", 1, "--untransposed goes with"),
        ("explain linear 8x8x64 --chip m1 --bits 7", 2, "invalid choice"),
        ("explain linear 8x8x64 --chip m1 --mode mxfp4 --bits 8", 1, "bits must be 4 in mxfp4"),
        ("explain linear 8x64x96 --chip m1 --bits 4", 1, "K must be a multiple of 64, not 96"),
        ("explain gather_qmm 8x96x64 --chip m1 --untransposed", 1, "N must be a multiple of 64"),
        ("emit --chip m1", 1, "give an op and a shape"),
        ("emit --chip m1 --all k linear 8x8x8", 1, "takes only --chip and --macos"),
        ("emit --chip m1 --all k --bits 4", 1, "takes only --chip and --macos"),
        ("emit --chip m1 --all k --causal", 1, "takes only --chip and --macos"),
        ("emit linear 8x8x8 --chip h100 --dtype float32", 1, "takes float16 and bfloat16"),
        ("emit linear 8x8x8 --chip m1 -o no/such/folder/k.metal", 1, "No such file"),
        ("doctor --chip h100", 1, "cannot stand in"),
        ("bench", 1, "needs an Apple or Hopper GPU"),
        ("bench linear 8x8x8", 2, "as a flag: --op linear"),
        ("tune", 1, "give shapes"),
        ("tune 8x8x8", 1, "needs an Apple or Hopper GPU"),
        ("demo --model ./no-such-folder", 1, "is not a folder"),
        ("demo --model tests", 1, "no config.json"),
        ("demo --model a/b/c", 1, "neither a folder nor a hub name"),
        ("demo --model a/b/c --group-size 16", 1, "group_size must be 32, 64 or 128"),
        ("demo --prompt=", 1, "--prompt is empty"),
        ("demo --prompt caf\udce9", 1, "not valid text"),
        ("demo --max-tokens 0", 2, "not a whole number"),
    ],
)
def test_a_failure_names_its_cause(steelkit, line, status, message):
    with no_gpu():
        assert message in steelkit(line, status=status).err
        if status == 1:
            assert message in steelkit(f"{line} --json", status=1)["error"]


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("line", ["explain linear 8x8x8 --chip m1 --json", "lm --help"])
def test_a_closed_pipe_ends_it_quietly(line, unbuffered):
    script = (
        "import os, sys; from mlx_steelkit.cli import main\n"
        "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)\n"
        "sys.exit(main())"
    )
    result = python("-c", script, *line.split(), PYTHONUNBUFFERED=unbuffered)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize(
    ("line", "busy"),
    [("doctor", "mlx_steelkit.cli.doctor.run"), ("lm generate", "mlx_steelkit.cli.lm._module")],
)
def test_ctrl_c_ends_it_quietly(steelkit, line, busy):
    with mock.patch(busy, side_effect=KeyboardInterrupt):
        assert not steelkit(line, status=130).err


@pytest.mark.parametrize("chip", ["m1", "m2-ultra", "m5-max", "h100"])
@pytest.mark.parametrize("rows", [1, 300])
def test_explain_and_emit_give_the_librarys_plan(steelkit, tmp_path, chip, rows):
    x, w = mx.ones((rows, 96), mx.float16), mx.ones((200, 96), mx.float16)
    (plan,) = sk.explain(sk.linear, x, w, w[:, 0], chip=chip)
    arguments = f"linear {rows}x200x96 --bias --dtype float16 --chip {chip}"

    report = steelkit(f"explain {arguments} --json")
    assert (report["layer"], report["tile"]) == (plan.layer, plan.tile._asdict())
    assert str(plan.tile) in steelkit(f"explain {arguments}").out
    source = steelkit(f"emit {arguments}").out
    assert source.endswith(plan.source)
    steelkit(f"emit {arguments} -o", tmp_path / "kernel")
    assert (tmp_path / "kernel").read_text() == source == steelkit(f"emit {arguments} -o -").out


@pytest.mark.parametrize("chip", ["m1", "m5-max", "h100"])
def test_explain_and_emit_take_quantized_weights(steelkit, chip):
    x, w = mx.ones((40, 128), mx.bfloat16), mx.ones((3, 128, 128), mx.bfloat16)
    weight = sk.Quantized(*mx.quantize(w[0], 32, 3), 32, 3)
    lora, indices = (x[:, :8], w[0, :8]), mx.zeros(40, mx.uint32)
    calls = {
        "linear 40x128x128 --bits 3 --group-size 32 --lora 8": (
            lambda: sk.linear(x, weight, lora=lora)
        ),
        "gated_linear 40x128x128 --bits 3 --group-size 32": (
            lambda: sk.gated_linear(x, weight, weight)
        ),
        "quantized_matmul 40x128x128 --mode nvfp4 --untransposed": lambda: sk.quantized_matmul(
            x, *mx.quantize(w[0], mode="nvfp4"), transpose=False, mode="nvfp4"
        ),
        "gather_qmm 3x40x128x128": lambda: sk.gather_qmm(
            x[:, None], *mx.quantize(w), rhs_indices=indices, sorted_indices=True
        ),
    }
    for line, call in calls.items():
        (plan,) = sk.explain(call, chip=chip)
        assert plan.problem.format and steelkit(f"emit {line} --chip {chip}").out.endswith(
            plan.source
        )
        assert steelkit(f"explain {line} --chip {chip} --json")["problem"] == str(plan.problem)


@pytest.mark.parametrize("chip", ["m3-max", "m5-max", "h100"])
def test_attention_is_explained_and_emitted_as_it_is_called(steelkit, chip):
    q, k = mx.zeros((1, 8, 300, 64), mx.bfloat16), mx.zeros((1, 2, 500, 64), mx.bfloat16)
    k = sk.Quantized(*mx.quantize(k, bits=8), 64, 8)
    options = {"scale": 0.125, "mask": "causal", "window_size": 99, "softcap": 30}
    (plan,) = sk.explain(sk.scaled_dot_product_attention, q, k, k, **options, chip=chip)
    line = (
        f"attention 300x500x64 --heads 8 --bits 8 --causal --window 99 --softcap 30 --chip {chip}"
    )
    assert steelkit(f"emit {line}").out.endswith(plan.source)
    assert steelkit(f"explain {line} --json")["extras"] == ["causal", "window", "softcap"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain attention 1x9x64 --chip m1 --kv-heads 5", "not a multiple"),
        ("explain attention 1x9x72 --chip m1 --bits 4", "multiple of 64"),
        ("explain attention 1x9x64 --chip m1 --bias", "goes with products, not attention"),
        ("explain linear 1x9x64 --chip m1 --causal", "goes with attention"),
        ("tune --op attention 1x9x64", "nothing to tune"),
    ],
)
def test_attentions_flags_are_checked(steelkit, line, message):
    assert message in steelkit(line, status=1).err


def test_bench_verifies_and_times_attention(steelkit):
    with a_mac("m3-max"):
        (row,) = steelkit("bench --op attention 9x20x8 --heads 1 --causal --json")["rows"]
    assert row["kernel"] == "attention"
    assert row["kit_tflops"] * row["kit_us"] * 1e6 == pytest.approx(32 * sum(range(12, 21)))


@pytest.mark.sweep
def test_emit_writes_every_row(steelkit, tmp_path):
    chip = parse_chip("m5-max", "27")
    files = steelkit("emit --chip m5-max --macos 27 --json --all", tmp_path / "all")["files"]
    assert len(set(files)) == sum(len(family.catalogue(chip)) for family in FAMILIES)
    for format in FORMATS:
        assert any(file.endswith(f"-{format}.metal") for file in files)
    for layer in ("steel", "nax"):
        for row in tables.QUANTIZED_BY_LAYER[layer]:
            name = f"/{layer}-\\w+-{row.loop}-{str(row.tile).replace('/', '-')}-\\w+-\\w+-"
            assert any(re.search(name, file) for file in files), row
    assert sorted(files) == sorted(map(str, (tmp_path / "all").glob("*.metal")))


@pytest.mark.sweep
def test_doctor_checks_every_kind_of_kernel(steelkit):
    with a_mac("m3-max"):
        report = steelkit("doctor --json")
    assert not report["simulated"] and report["machine"]["chip"] == "m3-max"
    assert report["layers"]["steel"] == "available"
    assert "neural accelerators" in report["layers"]["nax"]
    kernels = {check["kernel"] for check in report["checks"]}
    assert kernels == {
        *("fused", "split_k", "gemv", "gemv_split_k", "gated_fused", "gated_gemv"),
        *("masked", "gather", "sorted_gather", "segmented", "fused_loss", "linears"),
        *("rope", "top_k", "weighted_sum", "paged_attention", "paged_attention_decode_split"),
        *(f"attention{name}" for name in ("", "_decode", "_decode_split", "_dq", "_dkv")),
    }
    products = [check for check in report["checks"] if "attention" not in check["op"]]
    quantized = [check for check in products if len(check["problem"].split("float")[1]) > 2]
    assert {check["loop"] for check in quantized} == {"gemv", "fragments", "staged"}
    assert len({check["problem"].split()[-1] for check in quantized}) == 5
    assert ["lora"] in [check["extras"] for check in quantized]


@pytest.mark.parametrize("chip", ["m1", "m5-max", "h100"])
def test_doctors_rows_are_distinct(steelkit, chip):
    passing = mock.patch("mlx_steelkit.cli.doctor._failure", return_value=None)
    with a_mac(chip, "27"), passing:
        rows = re.findall(r"^\w+ .* ok$", steelkit("doctor").out, re.MULTILINE)
    assert len(set(rows)) == len(checklist(parse_chip(chip, "27")))
    assert any(", traced" in row for row in rows)
    for layer, loops in QUANTIZED_LOOPS.items():
        for loop in loops if any(row.startswith(layer) for row in rows) else ():
            assert any(re.match(f"{layer} .* {loop} .*(affine|fp[48])", row) for row in rows)


def test_doctor_reports_a_broken_kernel(steelkit):
    plans = [plan for plan in checklist(parse_chip("m1")) if plan.parts == 1]
    staged = next(plan for plan in plans if plan.loop == "staged")
    few = mock.patch.object(doctor, "FAMILIES", [mock.Mock(checklist=lambda _: [plans[0], staged])])
    with no_gpu(), few, edited_header(*WRONG_SUMS):
        printed = steelkit("doctor --chip m1", status=1)
    assert "in the simulator" in printed.out and "1 of 2 checks passed" in printed.out
    assert re.search(r"staged .* FAILED", printed.out) and "results were wrong" in printed.out
    assert "[2/2] checking" in printed.err


def test_bench_prints_a_table_and_a_chart(steelkit):
    with a_mac() as run, kit_wins():
        printed = steelkit("bench 40x50x24 2x1x30x24 --op matmul").out
    assert run.launches
    assert re.search(r"matmul 40x50x24 bfloat16 +steel fused +1\.0 +2\.0 .* 2\.00", printed)
    assert re.search(r"stock +█{20} +1\.00(\n.* bfloat16 +█{40} +2\.00){2}", printed)


def test_bench_does_not_time_a_wrong_kernel(steelkit):
    with a_mac(), kit_wins(), edited_header(*WRONG_SUMS):
        wrong, right = steelkit("bench 40x50x24 1x30x24 --json", status=1)["rows"]
    assert "results were wrong" in wrong["error"] and right["speedup"] == 2


def test_bench_takes_a_models_shapes(steelkit, model_folder):
    with a_mac(), kit_wins():
        rows = steelkit("bench --json --rows 1 --model", model_folder)["rows"]
    sizes = {row["problem"].split()[0] for row in rows}
    assert sizes == {"1x32x32", "1x48x32", "1x32x48", "1x40x32"}


def test_a_models_layers_take_the_dtype(steelkit, model_folder):
    with a_mac(), kit_wins():
        rows = steelkit("bench --json --rows 1 --dtype fp16 --model", model_folder)["rows"]
    assert {row["problem"].split()[1] for row in rows} == {"float16"}


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("8x8x8 --rows 4", "--rows goes with --model"),
        ("--model a/b --norm", "--norm describes a shape"),
        ("--model a/b --op gated_linear", "--op gated_linear describes a shape"),
    ],
)
def test_a_flag_that_would_change_nothing_is_refused(steelkit, command, flags, message):
    with a_mac():
        assert message in steelkit(f"{command} {flags}", status=1).err


@pytest.mark.sweep
def test_bench_takes_a_quantized_models_layers(steelkit, model_folder, quantized_folder):
    with a_mac() as run, kit_wins():
        rows = steelkit("bench --json --rows 1 --model", quantized_folder)["rows"]
        assert steelkit("bench --json --rows 1 --mode mxfp4 --model", model_folder)["rows"] == rows
        assert "already" in steelkit("bench --bits 4 --model", quantized_folder, status=1).err
    assert {row["problem"] for row in rows} == {
        *(f"{sizes} bfloat16 mxfp4" for sizes in ("1x32x32", "1x48x32", "1x40x32")),
        "1x32x48 bfloat16",
    }
    assert any("mxfp4" in launch.kernel for launch in run.launches)


@pytest.mark.sweep
def test_tune_searches_quantized_kernels(steelkit):
    """Each candidate passes its check, and is a little faster than the last."""
    line = "linear 12x40x128 --bits 4"
    with a_mac() as run, clock(lambda name: 1e-6 if name in ("new", "winner_us") else 2e-6):
        default = steelkit(f"explain {line} --json")
        (result,) = steelkit(f"tune --op {line} --budget 2 --json")["results"]
        tuned = steelkit(f"explain {line} --json")
    assert result["file"].endswith("affine4g64.json") and "tuned" in tuned["reason"]
    assert (tuned["tile"], tuned["parts"]) == (result["tile"], result["parts"])
    assert (tuned["tile"], tuned["parts"]) != (default["tile"], default["parts"])
    assert any("affine4g64" in launch.kernel for launch in run.launches)


@pytest.mark.parametrize(
    ("chip", "rows", "refused", "allowed"),
    [
        ("m3-max", 512, (64, 64, 16, 2, 2), (64, 64, 64, 2, 2)),
        ("m3-max", 1, (1, 4, 1024, 1, 2), (1, 16, 1024, 1, 2)),
        ("m5-max", 512, (64, 32, 64, 2, 2), (64, 64, 128, 2, 2)),
        ("h100", 16, (16, 128, 512, 1, 16), (16, 64, 512, 1, 4)),
    ],
)
def test_the_tuner_offers_tiles_that_decode(chip, rows, refused, allowed):
    problem = examples.problem("linear", (rows, 4096, 4096), "bfloat16", format=FORMATS[0])
    plans = planner.plans(problem, parse_chip(chip))
    tiles = [schedule.tile for schedule in schedules.neighbours(plans[0])]
    assert allowed in tiles and refused not in tiles
    starts = {start[:2] for start in schedules.starting_points(plans)}
    layers = planner.layers(problem, parse_chip(chip))
    loops = {(layer, loop) for layer in layers for loop in QUANTIZED_LOOPS[layer]}
    loops -= {("nax", "block_scaled")}  # it takes no affine weights
    for_few_rows = {("steel", "gemv"), ("steel", "fragments")}
    assert starts == (loops if rows == 1 else loops - for_few_rows)


def test_the_tuner_offers_only_tiles_that_hoppers_decoding_pipeline_has():
    def offered(op, sizes):
        problem = examples.problem(op, sizes, "bfloat16", format=FORMATS[0])
        (plan,) = planner.plans(problem, parse_chip("h100"))
        return {each.tile for each in schedules.neighbours(plan)}

    tiles = offered("linear", (32, 4096, 4096))
    assert (32, 64, 256, 1, 4) in tiles and (32, 128, 256, 1, 4) not in tiles
    assert {tile.bm for tile in offered("gather_qmm", (8, 1024, 768, 2048))} == {160}


@pytest.mark.sweep
def test_tune_stores_a_winner_that_calls_then_use(steelkit):
    """On this pretend Mac, time is the number of threadgroup barriers."""

    def barriers(functions, arguments, *_):
        seconds = {}
        for name, function in functions.items():
            run.launches.clear()
            function(*arguments[0])
            seconds[name] = 1e-6 * sum(launch.counters.barriers for launch in run.launches)
        return seconds

    x, w = normal((100, 64), mx.bfloat16), normal((100, 64), mx.bfloat16, 1)
    with a_mac() as run, sk.policy("kit"):
        (default,) = sk.explain(sk.linear, x, w)
        with mock.patch("mlx_steelkit.runtime.timing.in_turns", barriers):
            (result,) = steelkit("tune 120x100x64 --budget 5 --json")["results"]
        assert result["winner_us"] < result["default_us"]
        assert_product(sk.linear(x, w), x, w.T)
        (plan,) = sk.explain(sk.linear, x, w)
    assert plan.tile._asdict() == result["tile"] and plan.tile != default.tile
    assert "tuned" in plan.reason


@pytest.mark.sweep
@pytest.mark.parametrize("line", ["linears 1x40x128", "linear 1x40x128 --norm"])
def test_tune_searches_kernels_with_a_norm(steelkit, line):
    with a_mac(checked=False), clock(lambda name: 1 + (name not in ("new", "winner_us"))):
        default = steelkit(f"explain {line} --json")
        (result,) = steelkit(f"tune --op {line} --budget 2 --json")["results"]
        tuned = steelkit(f"explain {line} --json")
    assert tuned["extras"] == ["norm"] and tuned["tile"] == result["tile"] != default["tile"]


def test_tune_keeps_the_default_when_nothing_is_faster(steelkit):
    with a_mac(), clock(lambda _: 1e-6):
        default = steelkit("explain linear 120x100x64 --json")
        (result,) = steelkit("tune 120x100x64 --budget 2 --json")["results"]
    assert result["tile"] == default["tile"]


def test_tune_stops_at_once_if_it_could_not_store(steelkit):
    tuning.folder().touch()
    forget_plans()
    with a_mac() as run:
        assert "cannot be stored" in steelkit("tune 120x100x64", status=1).err
    assert not run.launches


@needs_gpu[0]
@needs_gpu[1]
@pytest.mark.parametrize("line", ["doctor", "bench 512x512x512", "tune 512x512x512 --budget 3"])
def test_on_the_gpu(steelkit, line):
    assert mx.device_info()["device_name"] in steelkit(line).out


def test_the_demo_runs_a_model_from_a_folder(steelkit, model_folder):
    line = ("demo --chip m1 --max-tokens 3 --prompt", "w5 w6 w7 w8 w9 w10", "--model", model_folder)
    report = steelkit(line[0].replace("demo", "demo --json"), *line[1:])
    assert {plan["layer"] for plan in report["plans"]} == {"steel"}
    assert sum(plan["calls"] for plan in report["plans"]) == 7 * len(report["answer"].split())
    assert report["logit_error"]["relative"] < 0.02
    assert f"Model:  {model_folder}," in steelkit(*line).out

    with edited_header(*WRONG_SUMS):
        assert "too large for rounding" in steelkit(*line, status=1).err


@pytest.mark.sweep
def test_the_demo_runs_quantized_models(steelkit, model_folder, quantized_folder):
    line = "demo --json --chip m1 --max-tokens 2 --prompt w5"
    saved = steelkit(f"{line} --model", quantized_folder)
    made = steelkit(f"{line} --mode mxfp4 --model", model_folder)
    assert made["plans"] == saved["plans"] and made["logit_error"] == saved["logit_error"]
    calls = sum(plan["calls"] for plan in made["plans"] if "mxfp4" in plan["problem"])
    # q, k and v; o; gate and up; the head. The down projection's 48 inputs are not whole groups.
    assert calls == 4 * len(made["answer"].split())
    assert (
        "whole groups of 64"
        in steelkit(f"{line} --bits 4 --model", model_folder, status=1)["error"]
    )


@pytest.mark.sweep(keep=["bfloat16"])
@pytest.mark.parametrize(("flags", "product"), [("", "bfloat16 "), ("--bits 4", "affine4g64")])
def test_the_demo_with_no_network(steelkit, flags, product):
    from huggingface_hub.errors import LocalEntryNotFoundError

    with mock.patch("huggingface_hub.snapshot_download", side_effect=LocalEntryNotFoundError("")):
        printed = steelkit(f"demo --chip m1 {flags}")
    assert "No network" in printed.err
    assert "Answer: The work of one threadgroup.\n" in printed.out
    (row,) = re.findall(r"^1x128x128 .*", printed.out, re.MULTILINE)
    assert product in row and row.endswith(" 58")
