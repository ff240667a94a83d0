"""The `steelkit` command."""

import json
import re
from unittest import mock

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from harness import assert_product, needs_gpu, normal
from machines import a_mac, clock, edited_header, kit_wins, no_gpu
from mlx_steelkit import catalogue
from mlx_steelkit.cli import main
from mlx_steelkit.dispatch import tuning
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.ops.product import forget_plans

COMMANDS = ("demo", "doctor", "explain", "emit", "bench", "tune")
WRONG_SUMS = ("gemm/mma.h", "Fragment::of(0, 0)", "Fragment::of(0, 1)")


@pytest.fixture
def steelkit(capsys):
    """Runs a command line, checks its exit status, and returns what it printed."""

    def run(line, *more, status=0):
        try:
            found = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed
        if "--json" in line and status != 2:
            report = json.loads(printed.out)
            assert report["ok"] == (status == 0)
            return report
        return printed

    return run


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A small Llama with random weights, saved as the hub would hold it."""
    from mlx_lm.models import llama
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("a model :smile: ")
    config = {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "rms_norm_eps": 1e-5,
        "vocab_size": 40,
    }
    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    model.save_weights(str(folder / "model.safetensors"))
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(40)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return folder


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
        ("explain conv 8x8x8", 2, "invalid choice"),
        ("explain linear 8x8x8", 1, "--chip m3-max"),
        ("explain linear 8x8x8 --chip m3max", 1, "chip must be"),
        ("explain linear 8x8x8 --chip m5 --macos tahoe", 1, "macos must be"),
        ("explain matmul 8x8x8 --chip m1 --bias", 1, "--bias goes with linear"),
        ("emit --chip m1", 1, "give an op and a shape"),
        ("emit linear 8x8x8 --chip h100 --dtype float32", 1, "takes float16 and bfloat16"),
        ("emit linear 8x8x8 --chip m1 -o no/such/folder/k.metal", 1, "No such file"),
        ("doctor --chip h100", 1, "cannot stand in"),
        ("bench", 1, "needs an Apple or Hopper GPU"),
        ("tune", 1, "give shapes"),
        ("tune 8x8x8", 1, "needs an Apple or Hopper GPU"),
        ("demo --model ./no-such-folder", 1, "is not a folder"),
        ("demo --model tests", 1, "no config.json"),
        ("demo --model a/b/c", 1, "neither a folder nor a hub name"),
        ("demo --prompt=", 1, "--prompt is empty"),
        ("demo --max-tokens 0", 2, "not a whole number"),
    ],
)
def test_a_failure_names_its_cause(steelkit, line, status, message):
    with no_gpu():
        assert message in steelkit(line, status=status).err
        if status == 1:
            assert message in steelkit(f"{line} --json", status=1)["error"]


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
    assert (tmp_path / "kernel").read_text() == source


def test_emit_writes_every_row(steelkit, tmp_path):
    chip = parse_chip("m5-max")
    files = steelkit("emit --chip m5-max --json --all", tmp_path / "all")["files"]
    assert len(set(files)) == len(catalogue.every_row(chip)) + len(catalogue.every_wiring(chip))
    assert sorted(files) == sorted(map(str, (tmp_path / "all").glob("*.metal")))


def test_doctor_checks_every_family(steelkit):
    with a_mac("m3-max"):
        report = steelkit("doctor --json")
    assert not report["simulated"] and report["machine"]["chip"] == "m3-max"
    assert report["layers"]["steel"] == "available"
    assert "neural accelerators" in report["layers"]["nax"]
    kernels = {check["kernel"] for check in report["checks"]}
    assert kernels == {
        *("fused", "split_k", "gemv", "gemv_split_k", "gated_fused", "gated_gemv"),
        *("masked", "gather", "sorted_gather", "segmented"),
    }


def test_doctor_reports_a_broken_kernel(steelkit):
    plans = [plan for plan in catalogue.every_family(parse_chip("m1")) if plan.parts == 1]
    staged = next(plan for plan in plans if plan.loop == "staged")
    few = mock.patch.object(catalogue, "every_family", lambda _: [plans[0], staged])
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
    assert printed.count("#" * 24 + "|" + "#" * 24 + " 2.00") == 2


def test_bench_does_not_time_a_wrong_kernel(steelkit):
    with a_mac(), kit_wins(), edited_header(*WRONG_SUMS):
        wrong, right = steelkit("bench 40x50x24 1x30x24 --json", status=1)["rows"]
    assert "differ from stock" in wrong["error"] and right["speedup"] == 2


def test_bench_takes_a_models_shapes(steelkit, model_folder):
    with a_mac(), kit_wins():
        rows = steelkit("bench --json --rows 1 --model", model_folder)["rows"]
    sizes = {row["problem"].split()[0] for row in rows}
    assert sizes == {"1x32x32", "1x48x32", "1x32x48", "1x40x32"}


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
    assert sum(plan["calls"] for plan in report["plans"]) == 8 * len(report["answer"].split())
    assert report["logit_error"]["relative"] < 0.02
    assert f"Model:  {model_folder}," in steelkit(*line).out

    with edited_header(*WRONG_SUMS):
        assert "too large for rounding" in steelkit(*line, status=1).err


def test_the_demo_with_no_network(steelkit):
    from huggingface_hub.errors import LocalEntryNotFoundError

    with mock.patch("huggingface_hub.snapshot_download", side_effect=LocalEntryNotFoundError("")):
        printed = steelkit("demo --chip m1")
    assert "No network" in printed.err
    assert "Answer: The work of one threadgroup.\n" in printed.out
