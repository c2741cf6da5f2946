"""Matrix products with what comes before and after them, and row look-ups."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.packed import PackedMatrix
from headrace.ops.quantized import FEW_TOKENS, Matrix, Quantized, dequantize, rounded


@Op
def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`residual + scale * activation(norm(x) @ weight.T + bias)` for x of [tokens, in].

    With `gated`, the weight is gate rows then up rows, and the activation is SwiGLU.
    Past a few tokens, a quantized weight has its input quantized too, in the same groups.
    """
    if norm:
        x = rms_norm.reference(x, norm)
    if isinstance(weight, Quantized):
        if len(x) > FEW_TOKENS:
            x = rounded(x, weight.values.dtype, weight.group)
        y = F.linear(x, dequantize(weight, x.dtype), bias)
    else:
        y = F.linear(x, dequantize(weight, x.dtype), bias)
    if gated:
        gate, up = y.chunk(2, -1)
        y = F.silu(gate).mul_(up)
    if residual is not None:
        y = torch.add(residual, y, alpha=scale)
    elif scale != 1:
        y.mul_(scale)
    return y if out is None else out.copy_(y)


@Op
def take_rows(table: Tensor | PackedMatrix, indices: Tensor, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """`scale * table[indices]`"""
    if isinstance(table, PackedMatrix):
        table = table.unpack()
    rows = table.index_select(0, indices)
    if scale != 1:
        rows.mul_(scale)
    return rows if out is None else out.copy_(rows)
