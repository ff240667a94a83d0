"""Chips, from their names and from this machine's device."""

import platform

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import chip_from_device, local_chip, parse_chip


def ones(*shape, dtype=mx.float32):
    return mx.ones(shape, dtype)


@pytest.mark.parametrize(
    ("name", "size", "generation"),
    [
        ("m1", "base", 13),
        ("M2-Ultra", "ultra", 14),
        ("m5-pro", "pro", 17),
        ("a19-pro", "phone", 18),
        ("applegpu_g16s", "pro", 16),
        ("applegpu_g18p", "phone", 18),
        ("applegpu_g19z", "unknown", 19),
        ("h200", "hopper", 0),
    ],
)
def test_chip_names(name, size, generation):
    assert (parse_chip(name).size, parse_chip(name).generation) == (size, generation)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("M3 Max", "m3-max"),
        ("m3max", "m3-max"),
        (" Apple M4 Pro", "m4-pro"),
        ("M2_Ultra", "m2-ultra"),
        ("Apple M5", "m5"),
        ("A19 Pro", "a19-pro"),
        ("NVIDIA H100 80GB HBM3", "h100"),
    ],
)
def test_chips_are_taken_as_people_write_them(written, name):
    assert parse_chip(written) == parse_chip(name)
    a = ones(9, 9).astype(mx.float16)
    assert sk.explain(sk.matmul, a, a, chip=written)[0].chip.name == name


@pytest.mark.parametrize("name", ["m3-mix", "", "rtx4090", "../m1", 3])
def test_a_misspelt_chip_is_refused(name):
    with pytest.raises(ValueError, match="chip must be"):
        sk.explain(sk.matmul, ones(9, 9), ones(9, 9), chip=name)


def test_devices_are_recognised():
    def chip(name, architecture, macos):
        return chip_from_device({"device_name": name, "architecture": architecture}, macos)

    assert chip("Apple M4 Max", "applegpu_g16s", "15.5").name == "m4-max"
    assert chip("Apple Paravirtual device", "air64_v27", "15.5").size == "unknown"
    assert chip("NVIDIA H100 PCIe", "sm_90", "").cores == 114
    assert chip("NVIDIA A100", "sm_80", "") is None


@pytest.mark.parametrize("mac_ver", ["", "10.16", "16.0"])
@pytest.mark.parametrize(
    ("darwin", "has_nax", "macos"),
    [
        ("23.6.0", False, (14, 6)),
        ("24.3.0", False, (15, 3)),
        ("25.1.0", False, (26, 1)),
        ("25.4.0", True, (26, 4)),
        ("27.0.0", True, (27, 0)),
        ("", True, (26, 2)),
        ("", False, (14, 0)),
    ],
)
def test_macos_is_read_from_mlx_and_darwin(darwin, has_nax, macos, mac_ver, monkeypatch):
    device = {"device_name": "Apple M5 Pro", "architecture": "applegpu_g17s"}
    for module, name, value in (
        (mx, "is_available", True),
        (mx, "device_info", device),
        (mx.metal, "is_available", True),
        (mx.metal, "is_nax_available", has_nax),
        (platform, "system", "Darwin"),
        (platform, "release", darwin),
        (platform, "mac_ver", (mac_ver, ("", "", ""), "")),
    ):
        monkeypatch.setattr(module, name, lambda *_, value=value: value)
    chip = local_chip.__wrapped__()
    assert (chip.name, chip.macos, chip.why_no_nax is None) == ("m5-pro", macos, has_nax)
