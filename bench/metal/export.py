"""Writes a row down as plain data, which is all that timing it needs: no MLX, and no compiler."""

import base64
from typing import Any

import mlx.core as mx

from bench.metal import sides
from bench.metal.ptx import compile_for_nvidia
from bench.metal.rows import Row
from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm.linears.problem import Linears
from mlx_steelkit.families.gemm.problem import Masking
from mlx_steelkit.runtime.context import diverted
from mlx_steelkit.runtime.family import Baseline
from mlx_steelkit.runtime.profiling import stand_ins
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.sim.buffers import View
from mlx_steelkit.sim.launcher import Dispatch

Data = dict[str, Any]


def exported(row: Row, chip: Chip, programs: dict[str, str]) -> Data:
    """The first side is the kit's. Each kernel's PTX is added to `programs`, under its digest."""
    ways = [sides.kit(row, chip), *sides.rivals(row, chip)]
    found = [side(way, chip, programs) for way in ways]
    found[0]["untimed"] = int(row.is_backward)
    return {"group": row.group, "name": row.name, "target": row.target, "sides": found}


def side(way: Baseline, chip: Chip, programs: dict[str, str]) -> Data:
    buffers: dict[str, Data] = {}
    alive: list[View] = []  # so that no address is used twice
    launches = []

    def key(view: View, fill: str) -> str:
        """`fill` is an operand's role, "output", or "given" for one whose bytes are kept."""
        alive.append(view)
        name = str(view.address)
        if name not in buffers:
            array, span = view.array, view.buffer()
            buffers[name] = {"dtype": dtype_name(array.dtype), "bytes": span.end, "fill": fill}
            if fill == "given":
                contents = bytes(memoryview(mx.contiguous(array)))  # type: ignore[arg-type]
                buffers[name]["contents"] = base64.b64encode(contents).decode()
        return name

    def located(array: mx.array, fill: str) -> Data:
        mx.eval(array)
        view = View.of(array)
        return {"buffer": key(view, fill), "shape": array.shape, "strides": view.strides}

    def record(dispatch: Dispatch) -> None:
        ptx, constants = compile_for_nvidia(dispatch)
        programs[cache.digest(ptx)] = ptx
        arguments = [
            key(dispatch.outputs[each.operand], "output")
            if each.role == "output"
            else key(dispatch.inputs[each.operand], "given")
            for each in dispatch.signature.parameters
            if each.space == "device"
        ]
        x, y, z = dispatch.threadgroup
        launches.append({
            "kernel": dispatch.signature.definition.name,
            "program": cache.digest(ptx),
            "constants": base64.b64encode(constants).decode(),
            "arguments": arguments,
            "groups": dispatch.groups,
            "threads": x * y * z,
        })  # fmt: skip

    arrays, given = stand_ins(way.problem), family_of(way.problem).structure(way.problem)
    operands = {role: located(x, "given" if role in given else role) for role, x in arrays.items()}
    with diverted(chip, "15", record) as run:
        results = [located(result, "output") for result in way.launch(run, arrays)]
    return {
        "name": way.name,
        "problem": _described(way) | {"columns": results[0]["shape"][-1]},
        "buffers": buffers,
        "operands": operands,
        "launches": launches,
        "results": results,
        "untimed": 0,
    }


def _described(way: Baseline) -> Data:
    problem: Any = way.problem
    if isinstance(problem, Attention):
        names = ("scale", "causal", "window", "softcap", "goal")
        cache = {"format": problem.key_format, "dequantizes": "flash" in way.name}
        return cache | {name: getattr(problem, name) for name in names}
    if isinstance(problem, Linears):  # only its registers are checked
        return {}
    block = problem.wiring.block if isinstance(problem.wiring, Masking) else 0
    eps = problem.norm and problem.norm.eps
    return {"format": problem.format, "weight": problem.weight, "block": block, "eps": eps}
