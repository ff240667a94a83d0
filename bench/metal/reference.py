"""Random operands on the GPU, and what a kernel should make of them, by PyTorch in float32."""

import base64
import math
from typing import Any

import torch

Data = dict[str, Any]
Operands = dict[str, torch.Tensor]

_DTYPES = {"uint32": torch.int32}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def filled(buffer: Data, format: list[Any] | None) -> torch.Tensor:
    dtype, fill = _DTYPES.get(buffer["dtype"]) or getattr(torch, buffer["dtype"]), buffer["fill"]
    size, mode = buffer["bytes"] // dtype.itemsize, format and format[0]
    if fill == "given":
        contents = bytearray(base64.b64decode(buffer["contents"]))
        return torch.frombuffer(contents, dtype=torch.uint8).cuda().view(dtype)
    if fill in ("output", "row_stats"):
        byte = 0xFF if fill == "output" else 0  # NaN, so that an unwritten result shows
        return torch.full((buffer["bytes"],), byte, dtype=torch.uint8, device="cuda").view(dtype)
    if dtype == torch.uint8:
        lowest = 0x20 if mode == "nvfp4" else 122
        return torch.randint(lowest, lowest + 4, (size,), dtype=dtype, device="cuda")
    if dtype == torch.int32:
        words = torch.randint(-(2**31), 2**31, (size,), dtype=dtype, device="cuda")
        return words & ~0x40404040 if mode == "mxfp8" else words  # which leaves out NaN
    values = torch.randn(size, device="cuda")
    return (values / 2 ** format[1] if format and fill.endswith("scales") else values).to(dtype)


def expected(problem: Data, operands: Operands, results: int) -> list[torch.Tensor]:
    """With two `results`, a gated product's sides stay apart, as MLX's launches leave them."""
    if "block_tables" in operands:
        return _paged(problem, operands)
    if "q" in operands:
        return _attention(problem, operands)
    sides = [_product(problem, operands, side) for side in ("b", "up") if side in operands]
    if "targets" in operands:
        return _reduced(sides[0], operands["targets"], problem["columns"])
    return sides if len(sides) == results else [torch.nn.functional.silu(sides[0]) * sides[1]]


def error(result: torch.Tensor, wanted: torch.Tensor) -> float:
    """The worst element's, over its own size plus a typical one. NaN counts as infinite."""
    squares = wanted.square()
    typical = squares.mean(-1, keepdim=True).clamp(min=float(squares.mean())).sqrt()
    errors = (result.float().reshape(wanted.shape) - wanted).abs() / (wanted.abs() + typical)
    return float(errors.nan_to_num(math.inf).max())


def _reduced(logits: torch.Tensor, targets: torch.Tensor, parts: int) -> list[torch.Tensor]:
    """The log-sum-exp of each of a row's equal parts, and its value at its clamped target."""
    places = targets.long().clamp(0, logits.shape[-1] - 1)[:, None]
    return [logits.unflatten(-1, (parts, -1)).logsumexp(-1), logits.gather(-1, places)[:, 0]]


def _dense(operands: Operands, role: str, format: list[Any] | None) -> torch.Tensor:
    if f"{role}_scales" not in operands:
        return operands[role].float()
    assert format is not None
    mode, bits, group = format
    stream = operands[role].view(torch.uint8).int()
    starts = torch.arange(0, 8 * stream.shape[-1], bits, device="cuda", dtype=torch.int32)
    pairs = stream | stream.roll(-1, -1) << 8
    codes = (pairs[..., starts // 8] >> starts % 8 & 2**bits - 1).unflatten(-1, (-1, group))
    scales = operands[f"{role}_scales"][..., None]
    if mode == "affine":
        return (codes * scales.float() + operands[f"{role}_biases"][..., None]).flatten(-2)
    if bits == 4:
        elements = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device="cuda")[codes]
    else:
        elements = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    scales = scales.view(torch.float8_e4m3fn).float() if group == 16 else (scales - 127.0).exp2()
    return (elements * scales).flatten(-2)


def _product(problem: Data, operands: Operands, side: str) -> torch.Tensor:
    a, b = operands["a"].float(), _dense(operands, side, problem["format"])
    b = b.mT if problem["weight"] else b
    if "norm" in operands:
        a = a * (a.square().mean(-1, keepdim=True) + problem["eps"]).rsqrt() * operands["norm"]
    if "mask_lhs" in operands:
        mask = operands["mask_lhs"].repeat_interleave(problem["block"], -1)
        a = a * mask.repeat_interleave(problem["block"], -2)[..., : a.shape[-2], : a.shape[-1]]
    if "segments" in operands:
        segments = operands["segments"].reshape(-1, 2).tolist()
        return torch.stack([a[:, begin:end] @ b[begin:end] for begin, end in segments])
    if "rhs" not in operands:
        return a @ b
    experts, a = operands["rhs"].flatten(), a.reshape(-1, a.shape[-1])
    result = a.new_empty(len(a), b.shape[-1])
    for expert in experts.unique().tolist():
        result[experts == expert] = a[experts == expert] @ b[expert]
    return result


def _paged(problem: Data, operands: Operands) -> list[torch.Tensor]:
    """Of sequences that fill their block tables, and have the same number of queries."""
    tables = operands["block_tables"].long()
    pools = {role: x for role, x in operands.items() if role[0] in "kv"}
    batched = {role: x[tables].flatten(1, 2).transpose(1, 2) for role, x in pools.items()}
    batched["q"] = operands["q"].unflatten(0, (len(tables), -1)).transpose(1, 2)
    return [_attention(problem, batched)[0].transpose(1, 2).flatten(0, 1)]


def _attention(problem: Data, operands: Operands) -> list[torch.Tensor]:
    # A flash loop gets a cache's values in the dtype of q, as `mx.dequantize` would give them.
    dtype = operands["q"].dtype if problem["dequantizes"] else torch.float32
    q, k, v = (
        _dense(operands, role, problem["format"]).to(dtype).float().requires_grad_()
        for role in "qkv"
    )
    scores = problem["scale"] * q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT
    if cap := problem["softcap"]:
        scores = cap * (scores / cap).tanh()
    queries, keys = (torch.arange(x.shape[2], device="cuda") for x in (q, k))
    ahead = keys - queries[:, None] - (len(keys) - len(queries))
    hidden = (ahead > 0) & problem["causal"] | (ahead.abs() >= (problem["window"] or math.inf))
    scores = scores.masked_fill(hidden, -math.inf)
    result = (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)
    if problem["goal"] == "result":
        return [result.detach()]
    # A flash backward pass takes sum(cotangent * result) from the rounded result. The difference
    # acts as a cotangent of the log-sum-exp.
    cotangent, rounded = operands["cotangent"].float(), result.detach().to(operands["q"].dtype)
    drift = (cotangent * (result.detach() - rounded.float())).sum(-1)
    outputs = (result, scores.logsumexp(-1).flatten(1, 2))
    return list(torch.autograd.grad(outputs, (q, k, v), (cotangent, drift)))
