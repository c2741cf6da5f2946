"""Matrix products with what comes before and after them, and row look-ups."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.activation import SWIGLU, Activation, apply_gate
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.packed import PackedMatrix
from headrace.ops.quantized import Matrix, dequantize


@Op
def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    activation: Activation = SWIGLU,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`residual + scale * activation(norm(x) @ weight.T + bias)` for x of [tokens, in].

    Only a `gated` weight, which is gate rows then up rows, has the activation. `out` may be `residual`.
    A back end with 8-bit arithmetic may quantize the input of a quantized weight. The reference never does.
    """
    if norm:
        x = rms_norm(x, norm)
    y = F.linear(x, dequantize(weight, x.dtype), bias)
    if gated:
        gate, up = y.chunk(2, dim=-1)
        y = apply_gate(gate, up, activation)
    y = scale * y
    if residual is not None:
        y = residual + y
    return y if out is None else out.copy_(y)


@Op
def take_rows(
    table: Matrix, indices: Tensor, scale: float = 1.0, out: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`scale * table[indices]`. A quantized table needs `dtype`, which its rows are given in."""
    if isinstance(table, PackedMatrix):
        table = table.unpack()
    rows = scale * dequantize(table[indices], dtype or torch.float32)
    return rows if out is None else out.copy_(rows)
