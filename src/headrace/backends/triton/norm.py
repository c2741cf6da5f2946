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
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live, at = column < WIDTH, row * WIDTH + column
    gain = tl.load(weight + column, live).to(tl.float32)
    wait_for_inputs(PDL)
    value = tl.load(x + row * X_STRIDE + column, live, other=0.0).to(tl.float32)
    if residual is not None:
        rounded = (value + tl.load(residual + at, live, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, live)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * gain
    if bias is not None:
        value += tl.load(bias + column, live).to(tl.float32)
    tl.store(out + at, value, live)


def _normalise(x: Tensor, residual: Tensor | None, total: Tensor | None, norm: Norm) -> Tensor:
    out, block = x.new_empty(x.shape), padded(x.shape[1])
    launch(
        _add_rms_norm, (len(x),), x, residual, norm.weight, norm.bias, out, total, norm.eps,
        WIDTH=x.shape[1], X_STRIDE=x.stride(0), BLOCK=block, num_warps=min(max(block // 512, 2), 16),
    )  # fmt: skip
    return out


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return _normalise(x, None, None, norm)


def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(residual)
    return _normalise(x, residual, total, norm), total
