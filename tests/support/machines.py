"""Machines that tests pretend to be on, and faults that they put in them."""

import contextlib
from unittest import mock

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen import includes
from mlx_steelkit.core import chips
from mlx_steelkit.families.attention import source as attention_source
from mlx_steelkit.families.gemm import gradients
from mlx_steelkit.families.gemm.linears import source as linears_source
from mlx_steelkit.families.gemm.source import kernels
from mlx_steelkit.families.rowwise import family as rowwise
from mlx_steelkit.runtime import launchers, routing, verdicts
from mlx_steelkit.runtime.warm import forget_plans


def forget_everything():
    """What a new process would not know. Files stay."""
    linears_source.kernel.cache_clear()
    attention_source.kernels.cache_clear()
    rowwise._kernel.cache_clear()
    for cached in (chips.local_chip, kernels.kernels, kernels._product, launchers._build):
        cached.cache_clear()
    forget_plans()
    verdicts.forget_all()
    routing._warned.clear()


@contextlib.contextmanager
def _patched(*patches):
    with contextlib.ExitStack() as stack:
        stack.callback(forget_everything)
        for patch in patches:
            stack.enter_context(patch)
        forget_everything()
        yield


@contextlib.contextmanager
def a_mac(chip="m3-max", macos="26.2", **simulation):
    """The kit takes its Metal route, and MLX's GPU is the simulator. Yields the sim.Run."""
    with (
        _patched(
            mx.stream(mx.cpu),
            mock.patch.object(mx, "gpu", mx.cpu),
            mock.patch.object(mx.fast, "metal_kernel", sim.metal_kernel),
            mock.patch.object(chips, "chip_from_device", lambda *_: chips.parse_chip(chip, macos)),
        ),
        sim.Run(macos=macos, **simulation) as run,
    ):
        yield run


def a_hopper():
    """The kit takes its CUDA route, where kernels give lazy zeros. It is for the policy "kit"."""

    def launch(inputs, output_shapes, output_dtypes, **_):
        zeros = list(map(mx.zeros, output_shapes, output_dtypes))
        return mx.depends(zeros, list(map(mx.stop_gradient, inputs)))

    return _patched(
        mx.stream(mx.cpu),
        mock.patch.object(mx, "gpu", mx.cpu),
        mock.patch.object(chips, "chip_from_device", lambda *_: chips.parse_chip("h100")),
        mock.patch.object(launchers, "launcher", lambda *_: launch),
        mock.patch.object(gradients, "on_cuda", lambda: True),
    )


def no_gpu():
    return _patched(mock.patch.object(chips, "chip_from_device", lambda *_: None))


def edited_header(name, old, new):
    """Kernels are built with one replacement in steelkit/<name>."""
    read = includes.read_header
    assert old in read(name)
    return _patched(
        mock.patch.object(
            includes,
            "read_header",
            lambda each: read(each).replace(old, new) if each == name else read(each),
        )
    )


def refused_launches(layer):
    """As Metal does when a kernel's registers leave room for fewer threads."""

    def refuse(**_):
        raise ValueError("Thread group size (256) is greater than the maximum allowed (192).")

    def launcher(source, plan, run, usual=launchers.launcher):
        return refuse if plan.layer == layer else usual(source, plan, run)

    return _patched(mock.patch.object(launchers, "launcher", launcher))


def clock(seconds):
    """Races run their contestants once, and report `seconds(name)` for each."""

    def in_turns(functions, arguments, *_, **__):
        mx.eval([function(*arguments[0]) for function in functions.values()])
        return {name: seconds(name) for name in functions}

    return mock.patch("mlx_steelkit.runtime.timing.in_turns", side_effect=in_turns)


def kit_wins():
    return clock(lambda name: 2e-6 if name.startswith("stock") else 1e-6)
