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
    """Normalize each row of [tokens, width], in fp32."""
    y = x.float()
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    if norm.bias is not None:
        y = y + norm.bias
    return y.to(x.dtype)


@Op
def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, which is rounded to their dtype first."""
    total = x + residual
    return rms_norm(total, norm), total
