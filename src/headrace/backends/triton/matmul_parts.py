"""The pieces that projections and experts build their matrix products from.

A weight comes with `scales` and a GROUP if it is quantized, and with None if not. So may the tokens.
"""

import triton
import triton.language as tl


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
def activate(y, tile, GATED: tl.constexpr):
    """[tokens, weight rows] -> the outputs, and their column numbers."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    else:
        result = y
    return result, tile * result.shape[1] + tl.arange(0, result.shape[1])


@triton.jit
def stream_weights(rows, offset, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Load a block of each row. A weight is read once a step, so it should not push activations out of the cache."""
    k = offset + tl.arange(0, BLOCK_K)
    pointers = rows[:, None] + k[None, :]
    if rows.dtype.element_ty.primitive_bitwidth == 8:  # Eight to a thread, as the 16-bit values that they meet are.
        pointers = tl.max_contiguous(pointers, (1, 8))
    return tl.load(pointers, (k < K)[None, :], other=0.0, eviction_policy="evict_first")


@triton.jit
def load_scales(scales, rows, column, K: tl.constexpr, GROUP: tl.constexpr):
    return tl.load(scales + rows * ((K + GROUP - 1) // GROUP) + column // GROUP, column < K, other=0.0)


@triton.jit
def vector_product(x, norm_weight, eps, weight, scales, rows, first_weights, K: tl.constexpr, GROUP: tl.constexpr):
    """One token times a few weight rows, without tensor cores, after RMSNorm if `norm_weight` is given."""
    BLOCK_K: tl.constexpr = first_weights.shape[1]
    # A thread adds up each run of 8-bit products at once, which saves registers and needs one scale.
    RUN: tl.constexpr = 1 if scales is None else 8
    weights = first_weights
    sums = tl.zeros((rows.shape[0], BLOCK_K // RUN), tl.float32)
    squares = tl.zeros((BLOCK_K,), tl.float32)
    for offset in range(0, K, BLOCK_K):
        k = offset + tl.arange(0, BLOCK_K)
        next_weights = stream_weights(weight + rows * K, offset + BLOCK_K, K, BLOCK_K)
        values = tl.load(x + k, k < K, other=0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + k, k < K, other=0.0).to(tl.float32)
        products = weights.to(tl.float32) * values[None, :]
        if scales is not None:
            products = tl.sum(tl.reshape(products, (rows.shape[0], BLOCK_K // RUN, RUN)), 2)
        if GROUP < K:
            starts = offset + tl.arange(0, BLOCK_K // GROUP)[None, :, None] * GROUP
            groups = tl.reshape(products, (rows.shape[0], BLOCK_K // GROUP, GROUP // RUN))
            groups *= load_scales(scales, rows[:, None, None], starts, K, GROUP)
            products = tl.reshape(groups, sums.shape)
        sums += products
        weights = next_weights
    y = tl.sum(sums, 1)
    if scales is not None and GROUP >= K:
        y *= tl.load(scales + rows)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    return y[None, :]


@triton.jit
def _add_product(y, x_rows, rows, offset, K: tl.constexpr, BLOCK_K: tl.constexpr):
    k = offset + tl.arange(0, BLOCK_K)
    if K % BLOCK_K == 0:
        x = tl.load(x_rows[:, None] + k[None, :])
        weights = tl.load(rows[None, :] + k[:, None])
    else:
        x = tl.load(x_rows[:, None] + k[None, :], (k < K)[None, :], other=0.0)
        weights = tl.load(rows[None, :] + k[:, None], (k < K)[:, None], other=0.0)
    if weights.dtype != x.dtype:
        weights = weights.to(tl.float32).to(x.dtype)
    return tl.dot(x, weights, y, input_precision="ieee", out_dtype=y.dtype)


@triton.jit
def _zero_accumulator(x_rows, rows):
    DTYPE: tl.constexpr = tl.int32 if x_rows.dtype.element_ty == tl.int8 else tl.float32
    return tl.zeros((x_rows.shape[0], rows.shape[0]), DTYPE)


@triton.jit
def tile_product(x_rows, rows, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Pointers to the starts of token rows and of weight rows -> their products, in fp32."""
    y = _zero_accumulator(x_rows, rows)
    for offset in range(0, K, BLOCK_K):
        y = _add_product(y, x_rows, rows, offset, K, BLOCK_K)
    return y.to(tl.float32)


@triton.jit
def scaled_product(
    x, x_scales, tokens, weight, scales, rows,
    K: tl.constexpr, X_STRIDE: tl.constexpr, X_GROUP: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The products of these tokens and weight rows. Scales that span a row wait for the end of the loop."""
    x_rows = x + tokens * X_STRIDE
    weights = weight + rows * K
    if X_GROUP >= K and GROUP >= K:
        y = tile_product(x_rows, weights, K, BLOCK_K)
    else:
        tl.static_assert(X_GROUP % BLOCK_K == 0 and GROUP % BLOCK_K == 0)
        y = tl.zeros((tokens.shape[0], rows.shape[0]), tl.float32)
        # With the stages named on the loop, Triton pipelines the loads of the scales too.
        for offset in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            part = _zero_accumulator(x_rows, rows)
            part = _add_product(part, x_rows, weights, offset, K, BLOCK_K).to(tl.float32)
            if X_GROUP < K:
                part *= load_scales(x_scales, tokens, offset, K, X_GROUP)[:, None]
            if GROUP < K:
                part *= load_scales(scales, rows, offset, K, GROUP)[None, :]
            y += part
    if x_scales is not None and X_GROUP >= K:
        y *= tl.load(x_scales + tokens)[:, None]
    if scales is not None and GROUP >= K:
        y *= tl.load(scales + rows)[None, :]
    return y
