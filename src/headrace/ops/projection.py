"""Matrix products with what comes before and after them, and row look-ups."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.dispatch import Op, kernels_in_use
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.quantised import FEW_TOKENS, Matrix, Quantised, dequantise, rounded


def pack_weight(weight: Matrix) -> Matrix:
    """Lay a matrix out for `linear`. On a CPU, oneDNN's blocked layout nearly halves a decode step."""
    if (
        kernels_in_use()
        or isinstance(weight, Quantised)
        or not weight.is_cpu
        or not torch.backends.mkldnn.is_available()
    ):
        return weight
    supported = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    if weight.dtype in supported and supported[weight.dtype]():
        return torch.ops.mkldnn._reorder_linear_weight(weight, 16)  # the batch size to lay it out for
    return weight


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
    Past a few tokens, a quantised weight has its input quantised too, in the same groups.
    """
    if norm:
        x = rms_norm.definition(x, norm)
    if isinstance(weight, Quantised):
        if len(x) > FEW_TOKENS:
            x = rounded(x, weight.values.dtype, weight.group)
        y = F.linear(x, dequantise(weight, x.dtype), bias)
    elif weight.is_mkldnn:
        y = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    else:
        y = F.linear(x, weight, bias)
    if gated:
        gate, up = y.chunk(2, -1)
        y = F.silu(gate).mul_(up)
    if residual is not None:
        y = torch.add(residual, y, alpha=scale)
    elif scale != 1:
        y.mul_(scale)
    return y if out is None else out.copy_(y)


@Op
def take_rows(table: Tensor, indices: Tensor, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """`scale * table[indices]`"""
    rows = table.index_select(0, indices)
    if scale != 1:
        rows.mul_(scale)
    return rows if out is None else out.copy_(rows)
