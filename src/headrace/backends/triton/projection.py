"""Matrix products with their norm, SwiGLU and residual fused in, and row look-ups."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.matmul_parts import (
    activate,
    scaled_product,
    stream_weights,
    vector_product,
    weight_rows,
)
from headrace.backends.triton.norm import fused_norm_arguments, rms_norm
from headrace.backends.triton.quantized import as_operand, quantize
from headrace.backends.triton.tiles import matmul as tiles
from headrace.ops import projection
from headrace.ops.norm import Norm
from headrace.ops.quantized import Matrix, Quantized

_SWIGLU_BLOCK = 1024


@triton.jit(do_not_specialize=["num_tokens"])
def _linear(
    x, x_scales, weight, scales, bias, norm_weight, residual, out, eps, scale, num_tokens,
    N: tl.constexpr, K: tl.constexpr, X_STRIDE: tl.constexpr,
    X_GROUP: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes ROWS rows of the weight and TOKENS tokens."""
    tile = tl.program_id(0)
    token_tile = tl.program_id(1)
    if x_scales is not None:  # With many tokens, programs that run together should share both their inputs.
        token_tile, tile = tl.swizzle2d(token_tile, tile, tl.num_programs(1), tl.num_programs(0), 16)
    token = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    rows = weight_rows(tile, N, ROWS, GATED)

    if TOKENS == 1:
        first_weights = stream_weights(weight + rows * K, 0, K, BLOCK_K)
        wait_for_inputs(PDL)
        y = vector_product(x, norm_weight, eps, weight, scales, rows, first_weights, K, GROUP)
    else:
        wait_for_inputs(PDL)
        real_token = tl.minimum(token, num_tokens - 1)
        y = scaled_product(
            x, x_scales, real_token, weight, scales, rows,
            K, X_STRIDE, X_GROUP, GROUP, BLOCK_K, STAGES,
        )  # fmt: skip

    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    result, column = activate(y, tile, GATED)
    at = token[:, None] * N + column[None, :]
    live = (token < num_tokens)[:, None] & (column < N)[None, :]
    result *= scale
    if residual is not None:
        result += tl.load(residual + at, live).to(tl.float32)
    tl.store(out + at, result, live)


@triton.jit
def _swiglu(x, out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + token * 2 * N + column, column < N).to(tl.float32)
    up = tl.load(x + token * 2 * N + N + column, column < N).to(tl.float32)
    tl.store(out + token * N + column, gate * tl.sigmoid(gate) * up, column < N)


@triton.jit
def _take_rows(table, indices, out, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    index = tl.load(indices + row).to(tl.int64)
    values = tl.load(table + index * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, values.to(tl.float32) * scale, column < WIDTH)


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
    num_tokens = len(x)
    rows, k = weight.shape
    n = rows // 2 if gated else rows
    if norm and (num_tokens > 1 or norm.bias is not None):  # Only the kernel for one token has a norm inside.
        x = rms_norm(x, norm)
        norm = None
    if out is None:
        out = x.new_empty(num_tokens, n)
    if isinstance(weight, Tensor) and out.dtype == x.dtype and tiles.prefers_cublas(num_tokens, weight.nbytes):
        return _cublas_linear(x, weight, bias, gated=gated, scale=scale, residual=residual, out=out)

    inputs = as_operand(x)
    weights = as_operand(weight)
    if isinstance(weight, Quantized) and num_tokens > tiles.FEW_TOKENS:
        inputs = as_operand(quantize(x, weight.values.dtype, weight.group))
        tile = tiles.linear_8_bit_tile(
            tokens=num_tokens,
            rows=rows,
            k=k,
            group=weight.group,
            few_registers=residual is not None or weight.values.dtype == torch.int8,
        )
    elif num_tokens > 1:
        tile = tiles.linear_tile(
            tokens=num_tokens,
            rows=rows,
            k=k,
            group=weights.group,
            itemsize=x.itemsize,
            weight_itemsize=weights.values.itemsize,
        )
    else:
        tile = tiles.gemv_tile(rows, k, weights.values.itemsize)

    launch(
        _linear,
        (cdiv(rows, tile.rows), cdiv(num_tokens, tile.tokens)),
        x=inputs.values,
        x_scales=inputs.scales,
        weight=weights.values,
        scales=weights.scales,
        bias=bias,
        **fused_norm_arguments(norm),
        residual=residual,
        out=out,
        scale=float(scale),
        num_tokens=num_tokens,
        N=n,
        K=k,
        X_STRIDE=inputs.values.stride(0),
        X_GROUP=inputs.group,
        GROUP=weights.group,
        GATED=gated,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        BLOCK_K=tile.block_k,
        STAGES=tile.num_stages,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def _cublas_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: bool, scale: float, residual: Tensor | None, out: Tensor
) -> Tensor:
    if gated:
        num_tokens, n = out.shape
        grid = (num_tokens, cdiv(n, _SWIGLU_BLOCK))
        launch(_swiglu, grid, x=F.linear(x, weight, bias), out=out, N=n, BLOCK=_SWIGLU_BLOCK)
    elif bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
    elif residual is not None:
        return torch.addmm(residual, x, weight.T, alpha=scale, out=out)
    else:
        torch.mm(x, weight.T, out=out)
    if residual is not None:
        torch.add(residual, out, alpha=scale, out=out)
    elif scale != 1:
        out.mul_(scale)
    return out


def take_rows(
    table: Matrix, indices: Tensor, scale: float = 1.0, out: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if not isinstance(table, Tensor):
        return projection.take_rows.reference(table, indices, scale=scale, out=out, dtype=dtype)
    width = table.shape[1]
    if out is None:
        out = table.new_empty(len(indices), width)
    launch(
        _take_rows,
        (len(indices),),
        table=table,
        indices=indices,
        out=out,
        scale=float(scale),
        WIDTH=width,
        BLOCK=padded(width),
    )
    return out
