"""RMSNorm, alone and after a residual add."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.ops.norm import Norm


@triton.jit
def _add_rms_norm(
    x, residual, weight, bias, out, total, eps,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    live = column < WIDTH
    at = row * WIDTH + column
    norm_weight = tl.load(weight + column, live).to(tl.float32)
    wait_for_inputs(PDL)
    value = tl.load(x + row * X_STRIDE + column, live, other=0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + at, live, other=0.0).to(tl.float32)
        rounded = value.to(total.dtype.element_ty)
        tl.store(total + at, rounded, live)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * norm_weight
    if bias is not None:
        value += tl.load(bias + column, live).to(tl.float32)
    tl.store(out + at, value, live)


def _normalize(x: Tensor, norm: Norm, residual: Tensor | None = None, total: Tensor | None = None) -> Tensor:
    num_tokens, width = x.shape
    out = x.new_empty(x.shape)
    launch(
        _add_rms_norm,
        (num_tokens,),
        x=x,
        residual=residual,
        weight=norm.weight,
        bias=norm.bias,
        out=out,
        total=total,
        eps=norm.eps,
        WIDTH=width,
        X_STRIDE=x.stride(0),
        BLOCK=padded(width),
        num_warps=min(max(padded(width) // 512, 2), 16),
    )
    return out


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return _normalize(x, norm)


def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(residual)
    return _normalize(x, norm, residual=residual, total=total), total


def fused_norm_arguments(norm: Norm | None) -> dict[str, Tensor | float | None]:
    """The arguments of a kernel that normalizes its own input, if there is a norm."""
    if norm is None:
        return {"norm_weight": None, "eps": 0.0}
    return {"norm_weight": norm.weight, "eps": norm.eps}
