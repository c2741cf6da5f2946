"""RMSNorm, alone and after a residual add."""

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
    y = torch.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return y if norm.bias is None else y + norm.bias


@Op
def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, which is rounded to their dtype first."""
    total = x + residual
    return rms_norm.definition(total, norm), total
