import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.kernels.launch import cdiv, hardware, launch, padded, stages_that_fit, wait_for_inputs
from headrace.ops.kernels.matmul_parts import (
    activate,
    stream_weights,
    tile_product,
    vector_product,
    weight_rows,
)
from headrace.ops.kernels.norm import rms_norm
from headrace.ops.norm import Norm


@triton.jit(do_not_specialize=["num_tokens"])
def _linear(
    x, weight, bias, gain, residual, out, eps, scale, num_tokens,
    N: tl.constexpr, K: tl.constexpr, X_STRIDE: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes ROWS rows of the weight and TOKENS tokens."""
    tile, token = tl.program_id(0), tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    rows = weight_rows(tile, N, ROWS, GATED)
    if TOKENS == 1:
        first_weights = stream_weights(weight + rows * K, 0, K, BLOCK_K)
        wait_for_inputs(PDL)
        y = vector_product(x, gain, eps, weight + rows * K, first_weights, K)
    else:
        wait_for_inputs(PDL)
        y = tile_product(x + tl.minimum(token, num_tokens - 1) * X_STRIDE, weight + rows * K, K, BLOCK_K)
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


def vector_tiling(rows: int, k: int) -> dict[str, int]:
    """For one token: many small programs, so that enough loads are in flight to fill the memory bus."""
    block_k = min(padded(k), 1024)
    per_program = min(max(padded(rows // (8 * hardware().processors), 1), 2), 4096 // block_k)
    return {"ROWS": per_program, "BLOCK_K": block_k, "num_warps": 4, "num_stages": 1}


def _batch_tiling(tokens: int, rows: int, k: int, itemsize: int) -> dict[str, int]:
    """For a few tokens: the tallest tile that still gives nearly every processor a program."""
    per_program = next((size for size in (64, 32) if rows >= 0.95 * size * hardware().processors), 16)
    block_k = min(padded(k), 64 if itemsize == 4 else 128 if 64 in (per_program, tokens) else 256)
    stages = stages_that_fit(4, (tokens + per_program) * block_k * itemsize)
    return {"ROWS": per_program, "BLOCK_K": block_k, "num_warps": 4, "num_stages": stages}


def linear(
    x: Tensor,
    weight: Tensor,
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
    if tokens > (64 if weight.nbytes <= 2**24 else 32) and out.dtype == x.dtype:
        return _large_linear(x, weight, bias, gated, scale, residual, out)
    block = 1 if tokens == 1 else min(padded(tokens), 64)
    tiling = vector_tiling(rows, k) if tokens == 1 else _batch_tiling(block, rows, k, x.itemsize)
    gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    launch(
        _linear, (cdiv(rows, tiling["ROWS"]), cdiv(tokens, block)), x, weight, bias, gain, residual, out, eps,
        float(scale), tokens, N=n, K=k, X_STRIDE=x.stride(0), GATED=gated, TOKENS=block, **tiling,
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
