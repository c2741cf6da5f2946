"""The pieces that projections and experts build their matrix products from.

A weight comes with `scales` and a GROUP if it is quantized, and with None if not. So may the tokens.
A weight that also has a CODE is read by `widening`, and its tokens are never quantized.
"""

import triton
import triton.language as tl

from headrace.backends.triton.tiles.matmul import MatmulTile
from headrace.backends.triton.widening import stream_runs, widened_product, widened_vector_product

_CACHE_LINE = tl.constexpr(128)  # bytes
_INF = tl.constexpr(float("inf"))


@triton.jit
def weight_rows(tile, N: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr):
    """The rows behind a tile of N outputs; gate and up rows alternate. Those past the end repeat the last."""
    lane = tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(tile * (ROWS // 2) + lane // 2, N - 1) + lane % 2 * N
    else:
        rows = tl.minimum(tile * ROWS + lane, N - 1)
    return rows.to(tl.int64)


@triton.jit
def apply_gate(gate, up, ACTIVATION: tl.constexpr):
    """ACTIVATION is the tuple of an `ops.Activation`. Terms that it lacks are not compiled."""
    SLOPE: tl.constexpr = ACTIVATION[0]
    CUBIC: tl.constexpr = ACTIVATION[1]
    LIMIT: tl.constexpr = ACTIVATION[2]
    UP_OFFSET: tl.constexpr = ACTIVATION[3]
    if LIMIT < _INF:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    if CUBIC != 0:
        logit = gate * (SLOPE + CUBIC * gate * gate)
    else:
        logit = gate * SLOPE
    return gate * tl.sigmoid(logit) * up


@triton.jit
def activate(y, tile, bias, rows, ACTIVATION: tl.constexpr):
    """[tokens, weight rows] -> the outputs, and their column numbers. Only a gated product has an ACTIVATION."""
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = apply_gate(gate, up, ACTIVATION)
    else:
        result = y
    return result, tile * result.shape[1] + tl.arange(0, result.shape[1])


@triton.jit
def stream_weights(rows, OFFSET: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Load a block of each row. A weight is read once a step, so it should not push activations out of the cache."""
    k = OFFSET + tl.arange(0, BLOCK_K)
    pointers = rows[:, None] + k[None, :]
    if rows.dtype.element_ty.primitive_bitwidth == 8:  # Eight to a thread, as the 16-bit values that they meet are.
        pointers = tl.max_contiguous(pointers, (1, 8))
    if OFFSET + BLOCK_K <= K:
        weights = tl.load(pointers, eviction_policy="evict_first")
    else:
        weights = tl.load(pointers, (k < K)[None, :], other=0.0, eviction_policy="evict_first")
    return weights


@triton.jit
def prefetch_weights(rows, K: tl.constexpr, BYTES: tl.constexpr):
    """Start to bring the first BYTES of each row into the L2 cache. It takes no registers, and is NVIDIA's only."""
    LINE: tl.constexpr = _CACHE_LINE * 8 // rows.dtype.element_ty.primitive_bitwidth
    k = tl.minimum(tl.arange(0, BYTES // _CACHE_LINE) * LINE, K - 1)
    addresses = (rows[:, None] + k[None, :]).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def to_fp32(weights):
    if weights.dtype == tl.int8:
        # Converting an integer is slower than the memory bus. Added to the bits of 1.5 * 2**23, it is a float already.
        wide = (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 1.5 * 2**23
    else:
        wide = weights.to(tl.float32)
    return wide


@triton.jit
def load_scales(scales, rows, column, K: tl.constexpr, GROUP: tl.constexpr):
    return tl.load(scales + rows * ((K + GROUP - 1) // GROUP) + column // GROUP, column < K, other=0.0)


@triton.jit
def first_block(
    weight, scales, zeros, rows,
    K: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Load what `vector_product` starts with, which need not wait for the token."""
    if CODE is None:
        block = stream_weights(weight + rows * K, 0, K, BLOCK_K)
    else:
        block = stream_runs(weight, scales, zeros, rows[None, :], 0, K, GROUP, CODE, BLOCK_K)
    return block


@triton.jit
def vector_product(
    x, norm_weight, eps, weight, scales, zeros, rows, block,
    K: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One token times a few weight rows, without tensor cores, after RMSNorm if `norm_weight` is given."""
    if CODE is None:
        y = _plain_vector_product(x, norm_weight, eps, weight, scales, rows, block, K, GROUP)
    else:
        y = widened_vector_product(
            x + tl.arange(0, 1), norm_weight, eps, weight, scales, zeros, rows[None, :], block,
            K, GROUP, CODE, BLOCK_K,
        )  # fmt: skip
    return y


@triton.jit
def _plain_vector_product(
    x, norm_weight, eps, weight, scales, rows, first_weights, K: tl.constexpr, GROUP: tl.constexpr
):  # fmt: skip
    BLOCK_K: tl.constexpr = first_weights.shape[1]
    # A thread adds up each run of 8-bit products at once, which saves registers and needs one scale.
    RUN: tl.constexpr = 1 if scales is None else 8
    weights = first_weights
    sums = tl.zeros((rows.shape[0], BLOCK_K // RUN), tl.float32)
    squares = tl.zeros((BLOCK_K,), tl.float32)
    for offset in tl.static_range(0, K, BLOCK_K):  # Unrolled, it keeps several blocks in flight.
        k = offset + tl.arange(0, BLOCK_K)
        if offset + BLOCK_K < K:
            next_weights = stream_weights(weight + rows * K, offset + BLOCK_K, K, BLOCK_K)
        values = tl.load(x + k, k < K, other=0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + k, k < K, other=0.0).to(tl.float32)
        products = to_fp32(weights) * values[None, :]
        if scales is not None:
            products = tl.sum(tl.reshape(products, (rows.shape[0], BLOCK_K // RUN, RUN)), 2)
        if GROUP < K:
            starts = offset + tl.arange(0, BLOCK_K // GROUP)[None, :, None] * GROUP
            groups = tl.reshape(products, (rows.shape[0], BLOCK_K // GROUP, GROUP // RUN))
            groups *= load_scales(scales, rows[:, None, None], starts, K, GROUP)
            products = tl.reshape(groups, sums.shape)
        sums += products
        if offset + BLOCK_K < K:
            weights = next_weights
    y = tl.sum(sums, 1)
    if scales is not None and GROUP >= K:
        y *= tl.load(scales + rows)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    return y[None, :]


@triton.jit
def _add_product(y, a_rows, b_rows, offset, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """If only one side has 8 bits, it is widened to the other's type."""
    k = offset + tl.arange(0, BLOCK_K)
    if K % BLOCK_K == 0:
        a = tl.load(a_rows[:, None] + k[None, :])
        b = tl.load(b_rows[None, :] + k[:, None])
    else:
        a = tl.load(a_rows[:, None] + k[None, :], (k < K)[None, :], other=0.0)
        b = tl.load(b_rows[None, :] + k[:, None], (k < K)[:, None], other=0.0)
    if a.dtype.primitive_bitwidth < b.dtype.primitive_bitwidth:
        a = a.to(tl.float32).to(b.dtype)
    elif a.dtype != b.dtype:
        b = b.to(tl.float32).to(a.dtype)
    return tl.dot(a, b, y, input_precision="ieee", out_dtype=y.dtype)


@triton.jit
def _zero_accumulator(a_rows, b_rows):
    IS_INTEGER: tl.constexpr = a_rows.dtype.element_ty == tl.int8 and b_rows.dtype.element_ty == tl.int8
    return tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.int32 if IS_INTEGER else tl.float32)


@triton.jit
def tile_product(a_rows, b_rows, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Pointers to the starts of two sets of rows, such as tokens and a weight's -> their products, in fp32."""
    y = _zero_accumulator(a_rows, b_rows)
    for offset in range(0, K, BLOCK_K):
        y = _add_product(y, a_rows, b_rows, offset, K, BLOCK_K)
    return y.to(tl.float32)


@triton.jit
def _scaled_tile_product(
    a_rows, a_scales, a_ids, b_rows, b_scales, b_ids, first,
    K: tl.constexpr, DEPTH: tl.constexpr, A_GROUP: tl.constexpr, B_GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Scales that span a row wait for the end of the loop."""
    # A widened first operand is in registers, which ptxas reuses too early if its product runs on into the next turn.
    # Scaling each block's product ends it within its own turn.
    IS_WIDENED: tl.constexpr = a_rows.dtype.element_ty.primitive_bitwidth < b_rows.dtype.element_ty.primitive_bitwidth
    SCALES_BLOCKS: tl.constexpr = A_GROUP < K or IS_WIDENED
    if not SCALES_BLOCKS and B_GROUP >= K:
        y = tile_product(a_rows, b_rows, DEPTH, BLOCK_K)
    else:
        tl.static_assert(A_GROUP % BLOCK_K == 0 and B_GROUP % BLOCK_K == 0)
        y = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
        # With the stages named on the loop, Triton pipelines the loads of the scales too.
        for offset in tl.range(0, DEPTH, BLOCK_K, num_stages=STAGES):
            part = _zero_accumulator(a_rows, b_rows)
            part = _add_product(part, a_rows, b_rows, offset, DEPTH, BLOCK_K).to(tl.float32)
            if SCALES_BLOCKS:
                part *= load_scales(a_scales, a_ids, first + offset, K, A_GROUP)[:, None]
            if B_GROUP < K:
                part *= load_scales(b_scales, b_ids, first + offset, K, B_GROUP)[None, :]
            y += part
    if a_scales is not None and not SCALES_BLOCKS:
        y *= tl.load(a_scales + a_ids)[:, None]
    if b_scales is not None and B_GROUP >= K:
        y *= tl.load(b_scales + b_ids)[None, :]
    return y


@triton.jit
def scaled_product(
    x, x_scales, tokens, weight, scales, zeros, rows, first,
    K: tl.constexpr, DEPTH: tl.constexpr, X_STRIDE: tl.constexpr, X_GROUP: tl.constexpr, GROUP: tl.constexpr,
    CODE: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, WEIGHTS_FIRST: tl.constexpr,
):  # fmt: skip
    """[tokens, weight rows] of products, over DEPTH of the K columns from `first` on.

    The tensor cores share their first operand out among the warps, and each warp takes all of the second.
    With WEIGHTS_FIRST, a weight is therefore loaded and widened by one warp only.
    """
    x_rows = x + tokens * X_STRIDE + first
    weights = weight + rows * K + first
    if CODE is not None:
        y = widened_product(
            x + tokens * X_STRIDE, weight, scales, zeros, rows, first,
            K, DEPTH, GROUP, CODE, BLOCK_K, STAGES,
        )  # fmt: skip
    elif WEIGHTS_FIRST:
        y = _scaled_tile_product(
            weights, scales, rows, x_rows, x_scales, tokens, first,
            K, DEPTH, GROUP, X_GROUP, BLOCK_K, STAGES,
        ).trans()  # fmt: skip
    else:
        y = _scaled_tile_product(
            x_rows, x_scales, tokens, weights, scales, rows, first,
            K, DEPTH, X_GROUP, GROUP, BLOCK_K, STAGES,
        )  # fmt: skip
    return y


def product_arguments(tile: MatmulTile) -> dict[str, int]:
    """A tile, as a kernel that calls `scaled_product` takes it."""
    arguments = {
        "TOKENS": tile.tokens,
        "ROWS": tile.rows,
        "BLOCK_K": tile.block_k,
        "STAGES": tile.num_stages,
        "WEIGHTS_FIRST": tile.weights_first,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
    }
    # With several tokens, shared memory limits occupancy. In either case ptxas gains nothing by spilling.
    if tile.tokens > 1 or tile.is_one_wave:
        arguments["maxnreg"] = 255
    return arguments
