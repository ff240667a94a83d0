"""What the commands share: their arguments, their errors and how they end."""

from unittest import mock

import mlx.core as mx
import pytest

from tests.support.harness import needs_gpu
from tests.support.machines import a_mac, no_gpu
from tests.support.processes import python

COMMANDS = ("demo", "doctor", "explain", "emit", "profile", "bench", "tune")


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


@needs_gpu[0]
@needs_gpu[1]
@pytest.mark.parametrize("line", ["doctor", "bench 512x512x512", "tune 512x512x512 --budget 3"])
def test_on_the_gpu(steelkit, line):
    assert mx.device_info()["device_name"] in steelkit(line).out
