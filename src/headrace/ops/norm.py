"""RMSNorm, alone and after a residual add."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.dispatch import Op


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None


@Op
def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Over the last dimension, with statistics in fp32."""
    width = x.shape[-1]
    if x.numel() == width and x.is_cpu and norm.bias is None:
        # On a CPU `torch.rms_norm` is a dozen ops, and for one token their overhead is all that counts.
        length = float(torch.linalg.vector_norm(x, dtype=torch.float32))
        return torch.addcmul(_zero(x.dtype), x, norm.weight, value=(length * length / width + norm.eps) ** -0.5)
    y = torch.rms_norm(x, (width,), norm.weight, norm.eps)
    return y if norm.bias is None else y + norm.bias


@cache
def _zero(dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype)


@Op
def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, which is rounded to their dtype first."""
    total = x + residual
    return rms_norm.definition(total, norm), total
