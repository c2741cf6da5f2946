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
    if not x.is_cpu:
        y = torch.rms_norm(x, (width,), norm.weight, norm.eps)
    elif x.numel() == width:  # On a CPU `torch.rms_norm` is a dozen ops, and their overhead is most of its time.
        length = float(torch.linalg.vector_norm(x, dtype=torch.float32))
        y = torch.addcmul(_scalar(0, x.dtype), x, norm.weight, value=(length * length / width + norm.eps) ** -0.5)
    else:
        wide = x.to(torch.float32, copy=True)
        lengths = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(_scalar((width * norm.eps) ** 0.5))
        y = wide.div_(lengths.mul_(width**-0.5)).to(x.dtype).mul_(norm.weight)
    return y if norm.bias is None else y + norm.bias


@cache
def _scalar(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


@Op
def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, which is rounded to their dtype first."""
    total = x + residual
    return rms_norm.reference(total, norm), total
