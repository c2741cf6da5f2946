"""A route is one (token, expert) pair, numbered token by token."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.experts import ExpertWeights
from headrace.ops.kernels.launch import cdiv, launch, padded, stages_that_fit, wait_for_inputs
from headrace.ops.kernels.matmul_parts import activate, stream_weights, tile_product, vector_product, weight_rows
from headrace.ops.kernels.norm import rms_norm
from headrace.ops.kernels.projection import vector_tiling
from headrace.ops.norm import Norm
from headrace.ops.routing import Routes


@triton.jit
def _one_token_up(
    x, gain, gate_up, experts, out, eps,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    tile, route = tl.program_id(0), tl.program_id(1)
    expert = tl.load(experts + route).to(tl.int64)
    if expert >= 0:
        rows = gate_up + (expert * 2 * N + weight_rows(tile, N, ROWS, True)) * K
        y = vector_product(x, gain, eps, rows, stream_weights(rows, 0, K, BLOCK_K), K)
        result, column = activate(y, tile, True)
        tl.store(out + route * N + column[None, :], result, (column < N)[None, :])


@triton.jit
def _one_token_down(
    x, down, experts, shares, residual, out, scale,
    N: tl.constexpr, K: tl.constexpr, ROUTES: tl.constexpr, ROUTE_BLOCK: tl.constexpr, ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program reads its rows from all the token's experts at once, so the weighted sum needs no launch."""
    wait_for_inputs(PDL)
    route, column = tl.arange(0, ROUTE_BLOCK), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.load(experts + route, route < ROUTES, other=-1).to(tl.int64)
    rows = down + (expert[:, None] * N + tl.minimum(column, N - 1)[None, :]) * K
    sums = tl.zeros((ROUTE_BLOCK, ROWS, BLOCK_K), tl.float32)
    for offset in range(0, K, BLOCK_K):
        k = offset + tl.arange(0, BLOCK_K)[None, None, :]
        live = (expert >= 0)[:, None, None] & (k < K)
        weights = tl.load(rows[:, :, None] + k, live, other=0.0, eviction_policy="evict_first")
        sums += weights.to(tl.float32) * tl.load(x + route[:, None, None] * K + k, live, other=0.0).to(tl.float32)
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
    x, weights, order, counts, out,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ROUTES_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Row `route` of the output is row `route // ROUTES_PER_ROW` of x times that route's expert."""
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
        rows = weights + (expert.to(tl.int64) * HEIGHT + weight_rows(tile, N, ROWS, GATED)) * K
        result, column = activate(tile_product(x + route // ROUTES_PER_ROW * K, rows, K, BLOCK_K), tile, GATED)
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


def _grouped_tiling(routes_per_expert: float, itemsize: int) -> dict[str, int]:
    """A token tile that holds most experts' whole share, until the work is bound by arithmetic."""
    if routes_per_expert <= 12 or itemsize == 4:
        tokens, rows, block_k, warps = 16, 64, 256 // itemsize, 4
    elif routes_per_expert <= 56:
        tokens, rows, block_k, warps = 64, 128, 64, 4
    else:
        tokens, rows, block_k, warps = 128, 256, 64, 8
    stages = stages_that_fit(4, (tokens + rows) * block_k * itemsize)
    return {"TOKENS": tokens, "ROWS": rows, "BLOCK_K": block_k, "num_warps": warps, "num_stages": stages}


def run_experts(
    x: Tensor, norm: Norm | None, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    gate_up, down = weights
    assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    (experts, hidden, width), (tokens, per_token) = down.shape, routes.experts.shape
    inner, out = x.new_empty(tokens * per_token, width), x.new_empty(tokens, hidden)
    if tokens == 1:
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        tiling = vector_tiling(per_token * 2 * width, hidden)
        grid = cdiv(2 * width, tiling["ROWS"]), per_token
        launch(_one_token_up, grid, x, gain, gate_up, routes.experts, inner, eps, N=width, K=hidden, **tiling)
        launch(
            _one_token_down, (cdiv(hidden, 2),), inner, down, *routes, residual, out, float(scale), N=hidden, K=width,
            ROUTES=per_token, ROUTE_BLOCK=padded(per_token, 2), ROWS=2, BLOCK_K=min(padded(width), 256), num_stages=1,
        )  # fmt: skip
        return out

    order, counts = routes.experts.new_empty(len(inner)), routes.experts.new_empty(experts)
    launch(_group_routes, (experts,), routes.experts, order, counts, len(order), BLOCK=1024)
    tiling, outputs = _grouped_tiling(len(order) / experts, x.itemsize), x.new_empty(len(order), hidden)
    token_tiles = len(order) // tiling["TOKENS"] + min(experts, len(order))

    def multiply(source: Tensor, matrices: Tensor, result: Tensor) -> None:
        launch(
            _grouped_matmul, (token_tiles * cdiv(matrices.shape[1], tiling["ROWS"]),), source, matrices, order, counts,
            result, N=result.shape[1], K=source.shape[1], GATED=matrices is gate_up,
            ROUTES_PER_ROW=len(result) // len(source), EXPERTS=experts, EXPERT_BLOCK=padded(experts), **tiling,
            maxnreg=255,  # Shared memory limits occupancy, so ptxas gains nothing by spilling.
        )  # fmt: skip

    multiply(rms_norm(x, norm) if norm else x, gate_up, inner)
    multiply(inner, down, outputs)
    grid = tokens, cdiv(hidden, 1024)
    launch(_combine, grid, outputs, *routes, residual, out, float(scale), N=hidden, ROUTES=per_token, BLOCK=1024)
    return out
