"""The problems that the Metal kernels are judged on, in bfloat16, and their targets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bench.metal.report import BACKWARD_LIMIT, NORM_LIMIT, PAGING_LIMIT, REDUCTION_LIMIT
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm.examples import problem
from mlx_steelkit.families.gemm.linears.problem import Linears
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Norm

Q4, MXFP4 = Format("affine", 4, 64), Format("mxfp4", 4, 32)
_OTHER_FORMATS = (
    *(Format("affine", bits, 64) for bits in (2, 3, 5, 6, 8)),
    *(MXFP4, Format("mxfp8", 8, 32), Format("nvfp4", 4, 16)),
)


class Row(NamedTuple):
    """`target` is the least speed-up over MLX. A problem with a goal is a whole backward pass."""

    group: str
    problem: Gemm | Linears | Attention
    target: float | None = None

    @property
    def is_backward(self) -> bool:
        return isinstance(self.problem, Attention) and self.problem.goal != "result"

    @property
    def is_paged(self) -> bool:
        return isinstance(self.problem, Attention) and self.problem.paging is not None

    @property
    def is_normed(self) -> bool:
        return isinstance(self.problem, Gemm) and self.problem.norm is not None

    @property
    def name(self) -> str:
        posed = self.problem
        text = str(posed).replace(" bfloat16", "")
        if isinstance(posed, Attention):
            return text + " causal" * posed.causal + " backward" * self.is_backward
        if isinstance(posed, Linears):
            return text + " after a norm" * bool(posed.extras)
        text += " after a norm" * self.is_normed
        text += " loss" * posed.reduces
        return text + " SwiGLU" * posed.gated + f" {posed.wiring_name}" * bool(posed.wiring)


class Model(NamedTuple):
    width: int
    hidden: int  # of an MLP, or of one expert
    heads: int
    kv_heads: int
    head_dim: int
    experts: int = 0
    chosen: int = 0  # experts for each token


LLAMA = Model(4096, 14336, 32, 8, 128)  # Llama-3-8B
QWEN_MOE = Model(2048, 768, 32, 4, 128, 128, 8)  # Qwen3-30B-A3B
QWEN = Model(3584, 18944, 28, 4, 128)  # Qwen2.5-7B
GPT_OSS = Model(2880, 2880, 64, 8, 64, 32, 4)  # gpt-oss-20b


def linear(m: int, n: int, k: int, format: Format | None = None, gated: bool = False) -> Gemm:
    return problem("gated_linear" if gated else "linear", (m, n, k), "bfloat16", format=format)


def experts(model: Model, tokens: int, format: Format, down: bool) -> Gemm:
    """Many tokens come sorted by expert."""
    n, k = (model.width, model.hidden) if down else (model.hidden, model.width)
    wiring = Gathering(rhs="uint32", b_batch=(model.experts,), sorted=tokens > 1)
    batch = (tokens * model.chosen,) if tokens > 1 else (1, 1, model.chosen)
    return replace(linear(1, n, k, format), batch=batch, wiring=wiring, shared_b=False)


def attention(model: Model, queries: int, keys: int, format: Format | None = None) -> Attention:
    dim = model.head_dim
    sizes = (1, model.heads, model.kv_heads, queries, keys, dim, dim)
    return Attention("attention", *sizes, "bfloat16", dim**-0.5, 0, format, format, queries > 1)


def _products(model: Model, formats: tuple[Format, ...]) -> Iterator[Row]:
    width, hidden, kv = model.width, model.hidden, model.kv_heads * model.head_dim
    up, down, square = (hidden, width), (width, hidden), (width, width)
    for format in (None, Q4):
        for sizes in (up, down, square, (kv, width)):
            yield Row("one row", linear(1, *sizes, format), 1.0)
        yield Row("one row", linear(1, *up, format, gated=True), 1.0)
    yield from (Row("one row", linear(1, *up, format), 1.0) for format in formats)
    for format, target in ((Q4, 1.1), (None, 1.0)):
        yield from (Row("few rows", linear(m, *up, format), target) for m in (2, 4, 8, 16, 32))
        yield from (Row("few rows", linear(m, *square, format), target) for m in (4, 16, 32))
        yield Row("few rows", replace(linear(1, *down, format), batch=(8,)), target)
    for format, target in ((Q4, 1.3), (MXFP4, 1.3), (None, 1.05)):
        yield from (Row("prefill", linear(2048, *sizes, format), target) for sizes in (up, down))


def _norms(model: Model, formats: tuple[Format, ...]) -> Iterator[Row]:
    """The layers that follow a norm. Each is compared with the kit's own product without one."""
    kv = model.kv_heads * model.head_dim
    for format in (None, Q4):
        products = [linear(1, n, model.width, format) for n in (model.hidden, model.width, kv)]
        for each in (*products, linear(1, model.hidden, model.width, format, gated=True)):
            yield Row("norm", replace(each, norm=Norm(1e-5)), 1 / NORM_LIMIT)
    for format in formats:
        each = linear(1, model.hidden, model.width, format)
        yield Row("norm", replace(each, norm=Norm(1e-5)), 1 / NORM_LIMIT)


def _experts(model: Model, format: Format) -> Iterator[Row]:
    for down in (False, True)[: 1 + (model.width != model.hidden)]:
        yield Row("one row", experts(model, 1, format, down), 1.0)
        yield Row("prefill", experts(model, 2048, format, down), 1.3)


def _attention(model: Model) -> Iterator[Row]:
    for keys in (128, 512, 1024, 2048, 8192, 32768):
        yield Row("decoding", attention(model, 1, keys), 1.0 if keys <= 2048 else 1.2)
    yield Row("decoding", attention(model, 1, 16384, Q4), 1.0)


def _flash(model: Model) -> Iterator[Row]:
    forward = attention(model, 2048, 2048)
    yield Row("flash", forward, 1.15)
    yield Row("backward", replace(forward, goal="keys"), 1 / BACKWARD_LIMIT)


def _paging(model: Model, formats: tuple[Format | None, ...]) -> Iterator[Row]:
    """In shuffled pages of 16. Each is compared with the kit's own kernel on contiguous keys."""
    for format in formats:
        shapes = [(8, 1, 4096), (1, 2048, 2048)] + [(1, 1, 2048), (1, 1, 32768)] * (format is None)
        for batch, queries, keys in shapes:
            posed = replace(attention(model, queries, keys, format), batch=batch)
            yield Row("paging", posed.in_pages(16), 1 / PAGING_LIMIT)


def _loss() -> Iterator[Row]:
    """One block of 8192 tokens' logits in Qwen3-4B."""
    for format in (None, Q4):
        block = problem("linear_cross_entropy", (4096, 4096, 2560), "bfloat16", format=format)
        yield Row("loss", block, 1 / REDUCTION_LIMIT)


def tuned() -> list[Row]:
    return [
        *_products(LLAMA, _OTHER_FORMATS),
        *_norms(LLAMA, (Format("affine", 1, 64), *_OTHER_FORMATS)),
        *_experts(QWEN_MOE, Q4),
        *_experts(QWEN_MOE, MXFP4),
        *_attention(LLAMA),
        *_attention(QWEN_MOE),
        *_flash(LLAMA),
        *_flash(LLAMA._replace(head_dim=64)),
        *_loss(),
        *_paging(LLAMA, (None, Q4)),
        *_paging(QWEN_MOE, (None,)),
    ]


def held_out() -> list[Row]:
    """Two models that nothing was tuned on."""
    return [
        *_products(QWEN, ()),
        *_norms(QWEN, ()),
        *_experts(GPT_OSS, MXFP4),
        *_attention(QWEN),
        *_attention(GPT_OSS),
        *_flash(QWEN),
        *_flash(GPT_OSS),
    ]
