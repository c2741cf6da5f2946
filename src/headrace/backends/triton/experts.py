"""The experts' MLPs: two launches for one token, and grouped matrix products for more.

A route is one (token, expert) pair, numbered token by token.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.matmul_parts import (
    activate,
    first_block,
    load_scales,
    product_arguments,
    scaled_product,
    to_fp32,
    vector_product,
    weight_rows,
)
from headrace.backends.triton.norm import fused_norm_arguments, rms_norm
from headrace.backends.triton.operands import Operand, as_inputs, as_operand
from headrace.backends.triton.quantized import empty_quantized, magnitudes, quantize, quantize_rows, row_scales
from headrace.backends.triton.route_sort import SortedRoutes, sort_routes
from headrace.backends.triton.stored_order import in_stored_order, is_reordered
from headrace.backends.triton.tiles import matmul as tiles
from headrace.backends.triton.widening import stream_runs, widened_vector_product
from headrace.ops.experts import ExpertWeights
from headrace.ops.norm import Norm
from headrace.ops.quantized import WIDEST_GROUP
from headrace.ops.routing import Routes

_COMBINE_BLOCK = 1024


@triton.jit
def _one_token_up(
    x, norm_weight, weight, scales, zeros, bias, experts, out, eps,
    N: tl.constexpr, K: tl.constexpr, X_STRIDE: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The norm, and ROWS of one route's gate and up rows with their activation."""
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    route = tl.program_id(1)
    expert = tl.load(experts + route).to(tl.int64)
    if expert >= 0:
        rows = expert * 2 * N + weight_rows(tile, N, ROWS, GATED=True)
        block = first_block(weight, scales, zeros, rows, K, GROUP, CODE, BLOCK_K)
        token = x + route * X_STRIDE
        y = vector_product(token, norm_weight, eps, weight, scales, zeros, rows, block, K, GROUP, CODE, BLOCK_K)
        result, column = activate(y, tile, bias, rows, ACTIVATION)
        tl.store(out + route * N + column[None, :], result, (column < N)[None, :])


@triton.jit
def _plain_down_products(
    x, down, scales, expert, column,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[routes, columns] of outputs, from weights that have no CODE."""
    route = tl.arange(0, expert.shape[0])
    rows = (expert[:, None] * N + tl.minimum(column, N - 1)[None, :])[:, :, None]
    sums = tl.zeros((expert.shape[0], column.shape[0], BLOCK_K), tl.float32)
    for offset in range(0, K, BLOCK_K):
        k = offset + tl.arange(0, BLOCK_K)[None, None, :]
        live = (expert >= 0)[:, None, None] & (k < K)
        weights = to_fp32(tl.load(down + rows * K + k, live, other=0.0, eviction_policy="evict_first"))
        if scales is not None:  # A route to no expert takes a column past the end, which is not read.
            weights *= load_scales(scales, rows, tl.where(rows < 0, K, offset), K, GROUP)
        sums += weights * tl.load(x + route[:, None, None] * K + k, live, other=0.0).to(tl.float32)
    return tl.sum(sums, 2)


@triton.jit
def _one_token_down(
    x, weight, scales, zeros, bias, experts, route_weights, residual, out, scale,
    N: tl.constexpr, K: tl.constexpr, ROUTES: tl.constexpr, ROUTE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program reads its rows from all the token's experts at once, so the weighted sum needs no launch."""
    wait_for_inputs(PDL)
    route = tl.arange(0, ROUTE_BLOCK)
    column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.load(experts + route, route < ROUTES, other=-1).to(tl.int64)
    if CODE is None:
        outputs = _plain_down_products(x, weight, scales, expert, column, N, K, GROUP, BLOCK_K)
    else:
        rows = expert[:, None] * N + tl.minimum(column, N - 1)[None, :]
        runs = stream_runs(weight, scales, zeros, rows, 0, K, GROUP, CODE, BLOCK_K)
        inputs = x + tl.minimum(route, ROUTES - 1) * K
        outputs = widened_vector_product(inputs, None, 0.0, weight, scales, zeros, rows, runs, K, GROUP, CODE, BLOCK_K)
        outputs = tl.where((expert >= 0)[:, None], outputs, 0.0)  # Such a route's input was never written.
    if bias is not None:
        live = (expert >= 0)[:, None] & (column < N)[None, :]
        outputs += tl.load(bias + expert[:, None] * N + column[None, :], live, other=0.0).to(tl.float32)
    outputs *= tl.load(route_weights + route, expert >= 0, other=0.0)[:, None]
    y = scale * tl.sum(outputs, 0)
    if residual is not None:
        y += tl.load(residual + column, column < N).to(tl.float32)
    tl.store(out + column, y, column < N)


@triton.jit
def _grouped_matmul(
    x, x_scales, weight, scales, zeros, bias, order, counts, out, out_scales,
    X_GROUP: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, STAGES: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, WEIGHTS_FIRST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Row `route` of the output is row `route // ROUTES_PER_ROW` of x times that route's expert.

    With `out_scales` the output is quantized, and each tile of it is one group.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    HEIGHT: tl.constexpr = 2 * N if GATED else N
    WEIGHT_TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    wait_for_inputs(PDL)
    # Each expert has a run of items, one for each tile. A program takes one item, unless there are more than expected.
    ids = tl.arange(0, EXPERT_BLOCK)
    all_counts = tl.load(counts + ids, ids < EXPERTS, other=0)
    items = tl.cdiv(all_counts, TOKENS) * WEIGHT_TILES
    for item in range(tl.program_id(0), tl.sum(items), tl.num_programs(0)):
        earlier = tl.cumsum(items) <= item
        expert = tl.sum(earlier.to(tl.int32))
        index = item - tl.sum(tl.where(earlier, items, 0))
        count = tl.load(counts + expert)
        # Programs that share a weight tile run together, so it comes from memory once.
        token_tiles = tl.cdiv(count, TOKENS)
        tile = index // token_tiles
        token = index % token_tiles * TOKENS + tl.arange(0, TOKENS)
        own_routes = order + tl.sum(tl.where(earlier, all_counts, 0))
        route = tl.load(own_routes + tl.minimum(token, count - 1)).to(tl.int64)
        rows = expert.to(tl.int64) * HEIGHT + weight_rows(tile, N, ROWS, GATED)

        y = scaled_product(
            x, x_scales, route // ROUTES_PER_ROW, weight, scales, zeros, rows, first=0,
            K=K, DEPTH=K, X_STRIDE=K, X_GROUP=X_GROUP, GROUP=GROUP, CODE=CODE,
            BLOCK_K=BLOCK_K, STAGES=STAGES, WEIGHTS_FIRST=WEIGHTS_FIRST,
        )  # fmt: skip
        result, column = activate(y, tile, bias, rows, ACTIVATION)
        if out_scales is not None:  # Columns past the end repeat the last, so they leave the peak as it is.
            scale = row_scales(magnitudes(result), out.dtype.element_ty)
            tl.store(out_scales + route * WEIGHT_TILES + tile, scale, token < count)
            result = quantize_rows(result, scale, out.dtype.element_ty)
        pointers = out + route[:, None] * N + column[None, :]
        tl.store(pointers, result, (token < count)[:, None] & (column < N)[None, :])


@triton.jit
def _combine(
    outputs, experts, route_weights, residual, out, scale,
    N: tl.constexpr, ROUTES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The weighted sum over a token's routes, and the residual."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(ROUTES):
        route = token * ROUTES + index
        taken = tl.load(experts + route) >= 0
        values = tl.load(outputs + route * N + column, taken & (column < N), other=0.0)
        y += values.to(tl.float32) * tl.load(route_weights + route, taken, other=0.0)
    y *= scale
    if residual is not None:
        y += tl.load(residual + token * N + column, column < N).to(tl.float32)
    tl.store(out + token * N + column, y, column < N)


def run_experts(
    x: Tensor, norm: Norm | None, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    is_vector = len(x) == 1 and all(as_operand(matrix).has_whole_runs for matrix in (weights.gate_up, weights.down))
    run = _run_one_token if is_vector else _run_grouped
    return run(x, norm, weights=weights, routes=routes, scale=float(scale), residual=residual)


def _run_one_token(
    x: Tensor, norm: Norm | None, *, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    _, hidden, width = weights.down.shape
    gate_up = as_operand(weights.gate_up)
    down = as_operand(weights.down)
    num_routes = routes.experts.numel()

    if norm and is_reordered(weights.gate_up):
        x = rms_norm(x, norm)
        norm = None
    x = in_stored_order(x, weights.gate_up, routes.experts)
    inner = x.new_empty(num_routes, width)
    if gate_up.code is None:
        tile = tiles.gemv_tile(num_routes * 2 * width, hidden, gate_up.values.itemsize)
    else:
        tile = tiles.widened_gemv_tile(num_routes * 2 * width, gate_up.columns, run=gate_up.run)
    launch(
        _one_token_up,
        (cdiv(2 * width, tile.rows), num_routes),
        x=x,
        **fused_norm_arguments(norm),
        **gate_up.as_weight(),
        bias=weights.gate_up_bias,
        experts=routes.experts,
        out=inner,
        N=width,
        X_STRIDE=x.stride(0) if len(x) > 1 else 0,
        ACTIVATION=tuple(weights.activation),
        ROWS=tile.rows,
        BLOCK_K=tile.block_k,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )

    out = x.new_empty(1, hidden)
    route_block = padded(num_routes, least=2)
    if down.code is None:
        tile = tiles.experts_gemv_down_tile(width, down.group)
    else:
        tile = tiles.widened_gemv_down_tile(down.columns, run=down.run, routes=route_block)
    launch(
        _one_token_down,
        (cdiv(hidden, tile.rows),),
        x=in_stored_order(inner, weights.down, routes.experts),
        **down.as_weight(),
        bias=weights.down_bias,
        experts=routes.experts,
        route_weights=routes.weights,
        residual=residual,
        out=out,
        scale=scale,
        N=hidden,
        ROUTES=num_routes,
        ROUTE_BLOCK=route_block,
        ROWS=tile.rows,
        BLOCK_K=tile.block_k,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def _run_grouped(
    x: Tensor, norm: Norm | None, *, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    num_experts, hidden, width = weights.down.shape
    gate_up = as_operand(weights.gate_up)
    down = as_operand(weights.down)
    num_tokens, routes_per_token = routes.experts.shape
    num_routes = num_tokens * routes_per_token
    sorted_routes = sort_routes(routes, num_experts)

    if norm:
        x = rms_norm(x, norm)
    is_large = num_tokens > tiles.FEW_TOKENS
    inputs = Operand(in_stored_order(x, weights.gate_up, routes.experts))
    if is_large and gate_up.takes_8_bit_inputs:
        inputs = as_inputs(quantize(x, gate_up.values.dtype, gate_up.group))
    if inputs.scales is not None and down.takes_8_bit_inputs:
        # The activation's output is quantized tile by tile as it is made, so a whole row cannot share a scale.
        group = min(down.group, WIDEST_GROUP)
        inner = as_inputs(empty_quantized(num_routes, width, dtype=down.values.dtype, group=group, device=x.device))
    else:
        inner = Operand(x.new_empty(num_routes, width))
    outputs = x.new_empty(num_routes, hidden)
    _multiply(
        inputs, gate_up, sorted_routes, out=inner, bias=weights.gate_up_bias, activation=tuple(weights.activation)
    )
    inner = inner._replace(values=in_stored_order(inner.values, weights.down, routes.experts))
    _multiply(inner, down, sorted_routes, out=Operand(outputs), bias=weights.down_bias)

    out = x.new_empty(num_tokens, hidden)
    launch(
        _combine,
        (num_tokens, cdiv(hidden, _COMBINE_BLOCK)),
        outputs=outputs,
        experts=routes.experts,
        route_weights=routes.weights,
        residual=residual,
        out=out,
        scale=scale,
        N=hidden,
        ROUTES=routes_per_token,
        BLOCK=_COMBINE_BLOCK,
    )
    return out


def _multiply(
    x: Operand,
    weights: Operand,
    routes: SortedRoutes,
    *,
    out: Operand,
    bias: Tensor | None,
    activation: tuple[float, ...] | None = None,
) -> None:
    """Fill a row of `out` for each route. `x` has a row for each token, or for each route."""
    num_experts, height, _ = weights.values.shape
    k = weights.columns
    num_routes, n = out.values.shape
    routes_per_expert = routes.expected / num_experts
    if weights.code is not None:
        tile = tiles.widened_experts_tile(routes_per_expert, k=k, itemsize=x.values.itemsize)
    elif x.scales is None:
        tile = tiles.experts_tile(
            routes_per_expert,
            group=weights.group,
            itemsize=x.values.itemsize,
            weight_itemsize=weights.values.itemsize,
        )
    else:
        out_group = None if out.scales is None else out.group
        tile = tiles.experts_8_bit_tile(routes_per_expert, k=k, group=x.group, out_group=out_group)
    # Each expert that has a route may end in a tile that is not full.
    token_tiles = routes.expected // tile.tokens + min(num_experts, num_routes)
    launch(
        _grouped_matmul,
        (token_tiles * cdiv(height, tile.rows),),
        x=x.values,
        x_scales=x.scales,
        **weights.as_weight(),
        bias=bias,
        order=routes.order,
        counts=routes.counts,
        out=out.values,
        out_scales=out.scales,
        X_GROUP=x.group,
        N=n,
        ACTIVATION=activation,
        ROUTES_PER_ROW=num_routes // len(x.values),
        EXPERTS=num_experts,
        EXPERT_BLOCK=padded(num_experts),
        **product_arguments(tile),
    )
