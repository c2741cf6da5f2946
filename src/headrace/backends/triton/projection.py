"""Matrix products with their norm, activation and residual fused in, and row look-ups."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.matmul_parts import (
    activate,
    apply_gate,
    first_block,
    prefetch_weights,
    product_arguments,
    scaled_product,
    vector_product,
    weight_rows,
)
from headrace.backends.triton.norm import fused_norm_arguments, rms_norm
from headrace.backends.triton.operands import Operand, as_inputs, as_operand, as_widened
from headrace.backends.triton.quantized import quantize
from headrace.backends.triton.stored_order import in_stored_order, is_reordered
from headrace.backends.triton.tiles import matmul as tiles
from headrace.backends.triton.widening import code_bits, widened_tile
from headrace.ops import projection
from headrace.ops.activation import SWIGLU, Activation
from headrace.ops.norm import Norm
from headrace.ops.quantized import Matrix, Quantized

_SWIGLU_BLOCK = 1024
_SUM_BLOCK = 512
_LOOK_UP_BLOCK = 1024


@triton.jit
def _store_outputs(
    y, tile, token, num_tokens, bias, residual, out, scale,
    N: tl.constexpr, OUT_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr, IN_PLACE: tl.constexpr,
):  # fmt: skip
    """All that follows a tile's products: the bias, activation, scale and residual."""
    rows = weight_rows(tile, N, y.shape[1], GATED=ACTIVATION is not None)
    result, column = activate(y, tile, bias, rows, ACTIVATION)
    live = (token < num_tokens)[:, None] & (column < N)[None, :]
    result *= scale
    if residual is not None:
        stride: tl.constexpr = OUT_STRIDE if IN_PLACE else N
        result += tl.load(residual + token[:, None] * stride + column[None, :], live).to(tl.float32)
    if IN_PLACE:
        tl.debug_barrier()  # Every thread has read what is overwritten.
    tl.store(out + token[:, None] * OUT_STRIDE + column[None, :], result, live)


@triton.jit(do_not_specialize=["num_tokens"])
def _linear(
    x, x_scales, weight, scales, zeros, bias, norm_weight, residual, out, partials, eps, scale, num_tokens,
    N: tl.constexpr, K: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    X_GROUP: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, ACTIVATION: tl.constexpr, IN_PLACE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr, PREFETCH_BYTES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes ROWS rows of the weight, TOKENS tokens, and one of the SPLITS of K.

    Several splits leave their products in `partials`, for `_sum_splits`.
    """
    HEIGHT: tl.constexpr = N if ACTIVATION is None else 2 * N
    DEPTH: tl.constexpr = K // SPLITS
    tile = tl.program_id(0)
    token_tile = tl.program_id(1)
    split = tl.program_id(2) % SPLITS  # a constant, if there is only one
    if x_scales is not None:  # With many tokens, programs that run together should share both their inputs.
        token_tile, tile = tl.swizzle2d(token_tile, tile, tl.num_programs(1), tl.num_programs(0), 16)
    token = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    rows = weight_rows(tile, N, ROWS, GATED=ACTIVATION is not None)

    if TOKENS == 1:
        block = first_block(weight, scales, zeros, rows, K, GROUP, CODE, BLOCK_K)
        wait_for_inputs(PDL)
        y = vector_product(x, norm_weight, eps, weight, scales, zeros, rows, block, K, GROUP, CODE, BLOCK_K)
    else:
        if PDL and PREFETCH_BYTES > 0:
            PER_VALUE: tl.constexpr = 1 if CODE is None else 8 // code_bits(CODE)
            starts = weight + rows * (K // PER_VALUE) + split * (DEPTH // PER_VALUE)
            prefetch_weights(starts, DEPTH // PER_VALUE, PREFETCH_BYTES)
        wait_for_inputs(PDL)
        real_token = tl.minimum(token, num_tokens - 1)
        y = scaled_product(
            x, x_scales, real_token, weight, scales, zeros, rows, split * DEPTH,
            K, DEPTH, X_STRIDE, X_GROUP, GROUP, CODE, BLOCK_K, STAGES, WEIGHTS_FIRST,
        )  # fmt: skip

    if SPLITS == 1:
        _store_outputs(y, tile, token, num_tokens, bias, residual, out, scale, N, OUT_STRIDE, ACTIVATION, IN_PLACE)
    else:
        lane = tile * ROWS + tl.arange(0, ROWS)
        at = (token[:, None] * SPLITS + split) * HEIGHT + lane[None, :]
        tl.store(partials + at, y, (token < num_tokens)[:, None] & (lane < HEIGHT)[None, :])


@triton.jit(do_not_specialize=["num_tokens"])
def _sum_splits(
    partials, bias, residual, out, scale, num_tokens,
    N: tl.constexpr, OUT_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr, IN_PLACE: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program finishes BLOCK of one token's products."""
    HEIGHT: tl.constexpr = N if ACTIVATION is None else 2 * N
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    token = tl.program_id(1).to(tl.int64) + tl.arange(0, 1)
    lane = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    y = tl.zeros((1, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(partials + (token[:, None] * SPLITS + split) * HEIGHT + lane, lane < HEIGHT, other=0.0)
    _store_outputs(y, tile, token, num_tokens, bias, residual, out, scale, N, OUT_STRIDE, ACTIVATION, IN_PLACE)


@triton.jit
def _swiglu(
    x, out,
    N: tl.constexpr, OUT_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """SwiGLU, or another gated activation, after cuBLAS."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + token * 2 * N + column, column < N).to(tl.float32)
    up = tl.load(x + token * 2 * N + N + column, column < N).to(tl.float32)
    tl.store(out + token * OUT_STRIDE + column, apply_gate(gate, up, ACTIVATION), column < N)


@triton.jit
def _take_rows(table, indices, out, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    index = tl.load(indices + row).to(tl.int64)
    values = tl.load(table + index * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, values.to(tl.float32) * scale, column < WIDTH)


@triton.jit
def _take_widened_rows(
    weight, scales, zeros, indices, out, scale,
    WIDTH: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program widens BLOCK of one row."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK
    index = tl.load(indices + row + tl.arange(0, 1)).to(tl.int64)
    values = widened_tile(weight, scales, zeros, index, start, K, GROUP, CODE, BLOCK).to(out.dtype.element_ty)
    column = start + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * WIDTH + column, values.to(tl.float32) * scale, column < WIDTH)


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
    num_tokens = len(x)
    rows = len(weight)
    weights = as_operand(weight)
    n = rows // 2 if gated else rows
    constants = tuple(activation) if gated else None
    is_vector = num_tokens == 1 and weights.has_whole_runs
    # Only the kernel for one token has a norm inside.
    if norm and (not is_vector or norm.bias is not None or is_reordered(weight)):
        x = rms_norm(x, norm)
        norm = None
    if out is None:
        out = x.new_empty(num_tokens, n)
    if isinstance(weight, Tensor) and tiles.prefers_cublas(num_tokens, weight.nbytes):
        if out.dtype == x.dtype:
            return _cublas_linear(x, weight, bias, activation=constants, scale=scale, residual=residual, out=out)
        if bias is None and residual is None and not gated and scale == 1:  # A router's logits are in fp32.
            return torch.mm(x, weight.T, out_dtype=out.dtype, out=out)

    inputs = Operand(in_stored_order(x, weight))
    if weights.takes_8_bit_inputs and num_tokens > tiles.FEW_TOKENS:
        inputs = as_inputs(quantize(x, weights.values.dtype, weights.group))
    tile = _choose_tile(inputs, weights, has_residual=residual is not None)
    partials = None
    if tile.splits > 1:
        partials = x.new_empty(num_tokens, tile.splits, rows, dtype=torch.float32)
    epilogue = {
        "partials": partials,
        "bias": bias,
        "residual": residual,
        "out": out,
        "scale": float(scale),
        "num_tokens": num_tokens,
        "N": n,
        "OUT_STRIDE": out.stride(0),
        "ACTIVATION": constants,
        "IN_PLACE": out is residual,
        "SPLITS": tile.splits,
    }
    launch(
        _linear,
        (cdiv(rows, tile.rows), cdiv(num_tokens, tile.tokens), tile.splits),
        x=inputs.values,
        x_scales=inputs.scales,
        **weights.as_weight(),
        **fused_norm_arguments(norm),
        **epilogue,
        X_STRIDE=inputs.values.stride(0),
        X_GROUP=inputs.group,
        PREFETCH_BYTES=tile.prefetch_bytes,
        **product_arguments(tile),
    )
    if tile.splits > 1:
        launch(_sum_splits, (cdiv(rows, _SUM_BLOCK), num_tokens), **epilogue, BLOCK=_SUM_BLOCK)
    return out


def _choose_tile(inputs: Operand, weights: Operand, *, has_residual: bool) -> tiles.MatmulTile:
    num_tokens = len(inputs.values)
    rows = len(weights.values)
    k = weights.columns
    if weights.code is not None:
        if num_tokens == 1 and weights.has_whole_runs:
            return tiles.widened_gemv_tile(rows, k, run=weights.run)
        return tiles.widened_linear_tile(tokens=num_tokens, rows=rows, k=k, itemsize=inputs.values.itemsize)
    if inputs.scales is not None:
        few_registers = has_residual or weights.values.dtype == torch.int8
        return tiles.linear_8_bit_tile(
            tokens=num_tokens, rows=rows, k=k, group=weights.group, few_registers=few_registers
        )
    if num_tokens == 1:
        return tiles.gemv_tile(rows, k, weights.values.itemsize)
    return tiles.linear_tile(
        tokens=num_tokens,
        rows=rows,
        k=k,
        group=weights.group,
        itemsize=inputs.values.itemsize,
        weight_itemsize=weights.values.itemsize,
    )


def _cublas_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: tuple[float, ...] | None,
    scale: float,
    residual: Tensor | None,
    out: Tensor,
) -> Tensor:
    if residual is not None and bias is None and not activation:
        # cuBLAS adds to its output, so PyTorch first copies the residual there, unless that is `out` already.
        return torch.addmm(residual, x, weight.T, alpha=scale, out=out)
    y = torch.empty_like(out) if out is residual else out
    if activation:
        num_tokens, n = out.shape
        grid = (num_tokens, cdiv(n, _SWIGLU_BLOCK))
        launch(
            _swiglu,
            grid,
            x=F.linear(x, weight, bias),
            out=y,
            N=n,
            OUT_STRIDE=y.stride(0),
            ACTIVATION=activation,
            BLOCK=_SWIGLU_BLOCK,
        )
    elif bias is not None:
        torch.addmm(bias, x, weight.T, out=y)
    else:
        torch.mm(x, weight.T, out=y)
    if residual is not None:
        torch.add(residual, y, alpha=scale, out=out)
    elif scale != 1:
        out.mul_(scale)
    return out


def take_rows(
    table: Matrix, indices: Tensor, scale: float = 1.0, out: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    width = table.shape[1]
    if isinstance(table, Quantized) and table.order is None:
        if out is None:
            out = table.values.new_empty(len(indices), width, dtype=dtype or torch.float32)
        block = min(padded(width), _LOOK_UP_BLOCK)
        launch(
            _take_widened_rows,
            (len(indices), cdiv(width, block)),
            **as_widened(table).as_weight(),
            indices=indices,
            out=out,
            scale=float(scale),
            WIDTH=width,
            BLOCK=block,
        )
        return out
    if not isinstance(table, Tensor):  # No format gives a table an activation order.
        return projection.take_rows.reference(table, indices, scale=scale, out=out, dtype=dtype)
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
