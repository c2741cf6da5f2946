"""A route is one (token, expert) pair, numbered token by token."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, stages_that_fit, wait_for_inputs
from headrace.backends.triton.matmul_parts import (
    activate,
    load_scales,
    scaled_product,
    stream_weights,
    vector_product,
    weight_rows,
)
from headrace.backends.triton.norm import rms_norm
from headrace.backends.triton.projection import vector_tiling
from headrace.backends.triton.quantized import (
    FEW_TOKENS,
    as_quantized,
    empty_quantized,
    magnitudes,
    narrow,
    quantize,
    row_scales,
)
from headrace.ops.experts import ExpertWeights
from headrace.ops.norm import Norm
from headrace.ops.quantized import WIDEST_GROUP, Matrix, Quantized
from headrace.ops.routing import Routes


@triton.jit
def _one_token_up(
    x, gain, gate_up, scales, experts, out, eps,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    tile, route = tl.program_id(0), tl.program_id(1)
    expert = tl.load(experts + route).to(tl.int64)
    if expert >= 0:
        rows = expert * 2 * N + weight_rows(tile, N, ROWS, True)
        first_weights = stream_weights(gate_up + rows * K, 0, K, BLOCK_K)
        y = vector_product(x, gain, eps, gate_up, scales, rows, first_weights, K, GROUP)
        result, column = activate(y, tile, True)
        tl.store(out + route * N + column[None, :], result, (column < N)[None, :])


@triton.jit
def _one_token_down(
    x, down, scales, experts, shares, residual, out, scale,
    N: tl.constexpr, K: tl.constexpr, ROUTES: tl.constexpr, ROUTE_BLOCK: tl.constexpr, ROWS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program reads its rows from all the token's experts at once, so the weighted sum needs no launch."""
    wait_for_inputs(PDL)
    route, column = tl.arange(0, ROUTE_BLOCK), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.load(experts + route, route < ROUTES, other=-1).to(tl.int64)
    rows = (expert[:, None] * N + tl.minimum(column, N - 1)[None, :])[:, :, None]
    sums = tl.zeros((ROUTE_BLOCK, ROWS, BLOCK_K), tl.float32)
    for offset in range(0, K, BLOCK_K):
        k = offset + tl.arange(0, BLOCK_K)[None, None, :]
        live = (expert >= 0)[:, None, None] & (k < K)
        weights = tl.load(down + rows * K + k, live, other=0.0, eviction_policy="evict_first").to(tl.float32)
        if scales is not None:  # A route to no expert takes a column past the end, which is not read.
            weights *= load_scales(scales, rows, tl.where(rows < 0, K, offset), K, GROUP)
        sums += weights * tl.load(x + route[:, None, None] * K + k, live, other=0.0).to(tl.float32)
    y = scale * tl.sum(tl.sum(sums, 2) * tl.load(shares + route, expert >= 0, other=0.0)[:, None], 0)
    if residual is not None:
        y += tl.load(residual + column, column < N).to(tl.float32)
    tl.store(out + column, y, column < N)


@triton.jit(do_not_specialize=["num_routes"])
def _group_routes(experts, order, counts, num_routes, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """A stable counting sort, with a program for each expert."""
    wait_for_inputs(PDL)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_routes, BLOCK):
        ids = tl.load(experts + first + lane, first + lane < num_routes, other=-1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start, count = tl.sum(earlier), 0
    for first in range(0, num_routes, BLOCK):
        mine = (tl.load(experts + first + lane, first + lane < num_routes, other=-1) == expert).to(tl.int32)
        tl.store(order + start + count + tl.cumsum(mine) - 1, first + lane, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _grouped_matmul(
    x, x_scales, weights, scales, order, counts, out, out_scales,
    X_GROUP: tl.constexpr, GROUP: tl.constexpr, STAGES: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ROUTES_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Row `route` of the output is row `route // ROUTES_PER_ROW` of x times that route's expert.

    With `out_scales` the output is quantized, and each tile of it is one group.
    """
    HEIGHT: tl.constexpr = 2 * N if GATED else N
    WEIGHT_TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    wait_for_inputs(PDL)
    ids = tl.arange(0, EXPERT_BLOCK)
    sizes = tl.load(counts + ids, ids < EXPERTS, other=0)
    programs = tl.cdiv(sizes, TOKENS) * WEIGHT_TILES
    earlier = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        index, count = tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0)), tl.load(counts + expert)
        # Programs that share a weight tile run together, so it comes from memory once.
        tile, token = index // tl.cdiv(count, TOKENS), index % tl.cdiv(count, TOKENS) * TOKENS + tl.arange(0, TOKENS)
        route = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + tl.minimum(token, count - 1)).to(tl.int64)
        rows = expert.to(tl.int64) * HEIGHT + weight_rows(tile, N, ROWS, GATED)
        source = route // ROUTES_PER_ROW
        y = scaled_product(x, x_scales, source, weights, scales, rows, K, K, X_GROUP, GROUP, BLOCK_K, STAGES)
        result, column = activate(y, tile, GATED)
        if out_scales is not None:  # Columns past the end repeat the last, so they leave the peak as it is.
            scale = row_scales(magnitudes(result), out.dtype.element_ty)
            tl.store(out_scales + route * WEIGHT_TILES + tile, scale, token < count)
            result = narrow(result, scale, out.dtype.element_ty)
        tl.store(out + route[:, None] * N + column[None, :], result, (token < count)[:, None] & (column < N)[None, :])


@triton.jit
def _combine(
    outputs, experts, shares, residual, out, scale,
    N: tl.constexpr, ROUTES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(ROUTES):
        route = token * ROUTES + index
        taken = tl.load(experts + route) >= 0
        values = tl.load(outputs + route * N + column, taken & (column < N), other=0.0)
        y += values.to(tl.float32) * tl.load(shares + route, taken, other=0.0)
    y *= scale
    if residual is not None:
        y += tl.load(residual + token * N + column, column < N).to(tl.float32)
    tl.store(out + token * N + column, y, column < N)


def _grouped_tiling(routes_per_expert: float, source: Matrix, matrices: Matrix, result: Matrix) -> dict[str, int]:
    """A token tile that holds most experts' whole share, until the work is bound by arithmetic."""
    (x, _, x_group), (weights, _, group) = as_quantized(source), as_quantized(matrices)
    itemsize = x.itemsize
    if isinstance(source, Quantized):
        rows = 2 * result.group if isinstance(result, Quantized) else 128
        most = 64 if x_group < x.shape[1] else 128  # A sum for each group needs registers of its own.
        tokens = 16 if routes_per_expert <= 12 else 64 if routes_per_expert <= 56 else most
        block_k, warps = 128, 8 if rows > 128 or tokens > 64 else 4
    elif routes_per_expert <= 12 or itemsize == 4 or isinstance(matrices, Quantized):
        tokens, rows, block_k, warps = 16, 64, 256 // itemsize, 4
    elif routes_per_expert <= 56:
        tokens, rows, block_k, warps = 64, 128, 64, 4
    else:
        tokens, rows, block_k, warps = 128, 256, 64, 8
    block_k = min(block_k, x_group, group)
    stages = stages_that_fit(4, (tokens * itemsize + rows * weights.itemsize) * block_k)
    return {"TOKENS": tokens, "ROWS": rows, "BLOCK_K": block_k, "num_warps": warps, "num_stages": stages}


def run_experts(
    x: Tensor, norm: Norm | None, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    gate_up, down = weights
    assert not isinstance(gate_up, list) and not isinstance(down, list)
    (experts, hidden, width), (tokens, per_token) = down.shape, routes.experts.shape
    out = x.new_empty(tokens, hidden)
    if tokens == 1:
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        (values, scales, group), units = as_quantized(gate_up), x.new_empty(per_token, width)
        tiling = vector_tiling(per_token * 2 * width, hidden, values.itemsize)
        launch(
            _one_token_up, (cdiv(2 * width, tiling["ROWS"]), per_token), x, gain, values, scales, routes.experts, units,
            eps, N=width, K=hidden, GROUP=group, **tiling,
        )  # fmt: skip
        values, scales, group = as_quantized(down)
        rows = 2 if group >= width else 4
        launch(
            _one_token_down, (cdiv(hidden, rows),), units, values, scales, *routes, residual, out, float(scale),
            N=hidden, K=width, ROUTES=per_token, ROUTE_BLOCK=padded(per_token, 2), ROWS=rows, GROUP=group,
            BLOCK_K=min(padded(width), group, 256), num_stages=1,
        )  # fmt: skip
        return out

    order, counts = routes.experts.new_empty(tokens * per_token), routes.experts.new_empty(experts)
    launch(_group_routes, (experts,), routes.experts, order, counts, len(order), BLOCK=1024)

    def multiply(source: Matrix, matrices: Matrix, result: Matrix) -> None:
        tiling = _grouped_tiling(len(order) / experts, source, matrices, result)
        token_tiles = len(order) // tiling["TOKENS"] + min(experts, len(order))
        (*inputs, x_group), (*stored, group), (*outputs, _) = map(as_quantized, (source, matrices, result))
        launch(
            _grouped_matmul, (token_tiles * cdiv(matrices.shape[1], tiling["ROWS"]),), *inputs, *stored, order, counts,
            *outputs, X_GROUP=x_group, GROUP=group, N=result.shape[1], K=source.shape[1], GATED=matrices is gate_up,
            ROUTES_PER_ROW=len(result) // len(source), EXPERTS=experts, EXPERT_BLOCK=padded(experts), **tiling,
            STAGES=tiling["num_stages"],
            maxnreg=255,  # Shared memory limits occupancy, so ptxas gains nothing by spilling.
        )  # fmt: skip

    x, many = rms_norm(x, norm) if norm else x, tokens > FEW_TOKENS
    source: Matrix = x
    if many and isinstance(gate_up, Quantized):
        source = quantize(x, gate_up.values.dtype, gate_up.group)
    inner: Matrix
    if many and isinstance(down, Quantized):
        inner = empty_quantized(x, len(order), width, down.values.dtype, min(down.group, WIDEST_GROUP))
    else:
        inner = x.new_empty(len(order), width)
    outputs = x.new_empty(len(order), hidden)
    multiply(source, gate_up, inner)
    multiply(inner, down, outputs)
    grid = tokens, cdiv(hidden, 1024)
    launch(_combine, grid, outputs, *routes, residual, out, float(scale), N=hidden, ROUTES=per_token, BLOCK=1024)
    return out
