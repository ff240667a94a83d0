"""The lines that build a kernel's `prologue`."""

from typing import Any

from mlx_steelkit.codegen.source import Draft
from mlx_steelkit.families.gemm.problem import Norm


def declare_prologue(draft: Draft[Any], norm: Norm) -> None:
    """A model has one eps, so it is part of the source, and takes no buffer."""
    draft.includes.append("gemm/prologues.h")
    draft.alias(Prologue="RmsNorm<T>" if norm.weighted else "RmsNorm<T, false>")
    if norm.weighted:
        draft.take("norm")
        draft.packed.add("norm")
    weight = "norm" if norm.weighted else "nullptr"
    draft.body.append(f"const config::Prologue prologue = {{{norm.eps:#.9g}f, {weight}}};")
