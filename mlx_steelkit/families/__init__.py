"""The families of kernels. To add one, give it a folder here and a place in this list."""

from mlx_steelkit.families.attention.family import Attentions
from mlx_steelkit.families.gemm.family import Products
from mlx_steelkit.families.gemm.linears.family import SeveralProducts
from mlx_steelkit.families.rowwise.family import RowwiseKernels
from mlx_steelkit.runtime.registry import register

FAMILIES = register(Products(), SeveralProducts(), Attentions(), RowwiseKernels())
