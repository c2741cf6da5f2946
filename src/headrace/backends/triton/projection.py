import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, hardware, launch, padded, stages_that_fit, wait_for_inputs
from headrace.backends.triton.matmul_parts import (
    activate,
    scaled_product,
    stream_weights,
    vector_product,
    weight_rows,
)
from headrace.backends.triton.norm import rms_norm
from headrace.backends.triton.quantized import FEW_TOKENS, as_quantized, quantize
from headrace.ops.norm import Norm
from headrace.ops.quantized import Matrix, Quantized


@triton.jit(do_not_specialize=["num_tokens"])
def _linear(
    x, x_scales, weight, scales, bias, gain, residual, out, eps, scale, num_tokens,
    N: tl.constexpr, K: tl.constexpr, X_STRIDE: tl.constexpr, X_GROUP: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes ROWS rows of the weight and TOKENS tokens."""
    tile, token_tile = tl.program_id(0), tl.program_id(1)
    if x_scales is not None:  # With many tokens, programs that run together should share both their inputs.
        token_tile, tile = tl.swizzle2d(token_tile, tile, tl.num_programs(1), tl.num_programs(0), 16)
    token, rows = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS), weight_rows(tile, N, ROWS, GATED)
    if TOKENS == 1:
        first_weights = stream_weights(weight + rows * K, 0, K, BLOCK_K)
        wait_for_inputs(PDL)
        y = vector_product(x, gain, eps, weight, scales, rows, first_weights, K, GROUP)
    else:
        wait_for_inputs(PDL)
        real = tl.minimum(token, num_tokens - 1)
        y = scaled_product(x, x_scales, real, weight, scales, rows, K, X_STRIDE, X_GROUP, GROUP, BLOCK_K, STAGES)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    result, column = activate(y, tile, GATED)
    at, live = token[:, None] * N + column[None, :], (token < num_tokens)[:, None] & (column < N)[None, :]
    result *= scale
    if residual is not None:
        result += tl.load(residual + at, live).to(tl.float32)
    tl.store(out + at, result, live)


@triton.jit
def _swiglu(x, out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + token * 2 * N + column, column < N).to(tl.float32)
    up = tl.load(x + token * 2 * N + N + column, column < N).to(tl.float32)
    tl.store(out + token * N + column, gate * tl.sigmoid(gate) * up, column < N)


@triton.jit
def _take_rows(table, indices, out, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(indices + row).to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, values.to(tl.float32) * scale, column < WIDTH)


def vector_tiling(rows: int, k: int, itemsize: int) -> dict[str, int]:
    """For one token: many small programs, so that enough loads are in flight to fill the memory bus."""
    block_k = min(padded(k), 1024)
    per_program = min(
        max(padded(rows // (8 * hardware().processors), 1), 2), (8192 if itemsize == 1 else 4096) // block_k
    )
    return {"ROWS": per_program, "BLOCK_K": block_k, "num_warps": 4, "num_stages": 1}


def _batch_tiling(tokens: int, rows: int, k: int, itemsize: int, weight_itemsize: int, group: int) -> dict[str, int]:
    """For a few tokens: the tallest tile that still gives nearly every processor a program."""
    per_program = next((size for size in (64, 32) if rows >= 0.95 * size * hardware().processors), 16)
    block_k = min(padded(k), group, 64 if itemsize == 4 else 128 if 64 in (per_program, tokens) else 256)
    # 8-bit weights need twice the stages to keep as many bytes in flight.
    stage_bytes = (tokens * itemsize + per_program * weight_itemsize) * block_k
    stages = stages_that_fit(8 if weight_itemsize == 1 else 4, stage_bytes)
    return {"TOKENS": tokens, "ROWS": per_program, "BLOCK_K": block_k, "num_warps": 4, "num_stages": stages}


def _eight_bit_tiling(tokens: int, rows: int, k: int, group: int, crowded: bool) -> dict[str, int]:
    """Large tiles once they fill the GPU. A sum for each group takes registers; so do a residual and int32 sums."""
    tall, wide, warps = (64, 128, 4) if group < k else (128, 128 if crowded else 256, 8)
    if cdiv(tokens, tall) * cdiv(rows, wide) < 0.7 * hardware().processors:
        tall, wide, warps = 64, 64, 4
    block_k = min(padded(k, 32), group, 128)
    stages = stages_that_fit(4, (tall + wide) * block_k)
    return {"TOKENS": tall, "ROWS": wide, "BLOCK_K": block_k, "num_warps": warps, "num_stages": stages}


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
    tokens, (rows, k) = len(x), weight.shape
    n = rows // 2 if gated else rows
    if norm and (tokens > 1 or norm.bias is not None):
        x, norm = rms_norm(x, norm), None
    if out is None:
        out = x.new_empty(tokens, n)
    # Every program reads all the tokens, so past a few dozen cuBLAS wins unless launches dominate.
    if isinstance(weight, Tensor) and tokens > (64 if weight.nbytes <= 2**24 else 32) and out.dtype == x.dtype:
        return _large_linear(x, weight, bias, gated, scale, residual, out)
    (values, scales, group), (x, x_scales, x_group) = as_quantized(weight), as_quantized(x)
    if isinstance(weight, Quantized) and tokens > FEW_TOKENS:
        x, x_scales, x_group = as_quantized(quantize(x, values.dtype, group))
        tiling = _eight_bit_tiling(tokens, rows, k, x_group, residual is not None or values.dtype == torch.int8)
    elif tokens > 1:
        tiling = _batch_tiling(min(padded(tokens), 64), rows, k, x.itemsize, values.itemsize, group)
    else:
        tiling = vector_tiling(rows, k, values.itemsize) | {"TOKENS": 1}
    gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    launch(
        _linear, (cdiv(rows, tiling["ROWS"]), cdiv(tokens, tiling["TOKENS"])), x, x_scales, values, scales, bias, gain,
        residual, out, eps, float(scale), tokens, N=n, K=k, X_STRIDE=x.stride(0), X_GROUP=x_group, GROUP=group,
        GATED=gated, STAGES=tiling["num_stages"], **tiling,
    )  # fmt: skip
    return out


def _large_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out: Tensor,
) -> Tensor:
    if gated:
        n = out.shape[1]
        launch(_swiglu, (len(x), cdiv(n, 1024)), F.linear(x, weight, bias), out, N=n, BLOCK=1024)
    elif bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
    elif residual is not None:
        return torch.addmm(residual, x, weight.T, alpha=scale, out=out)
    else:
        torch.mm(x, weight.T, out=out)
    if residual is not None:
        return torch.add(residual, out, alpha=scale, out=out)
    return out if scale == 1 else out.mul_(scale)


def take_rows(table: Tensor, indices: Tensor, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    width = table.shape[1]
    if out is None:
        out = table.new_empty(len(indices), width)
    launch(_take_rows, (len(indices),), table, indices, out, float(scale), WIDTH=width, BLOCK=padded(width))
    return out
