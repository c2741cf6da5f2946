"""The pieces that projections and experts build their matrix products from."""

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
    """Each weight is read once a step, so it should not push activations out of the cache."""
    k = offset + tl.arange(0, BLOCK_K)
    return tl.load(rows[:, None] + k[None, :], (k < K)[None, :], other=0.0, eviction_policy="evict_first")


@triton.jit
def vector_product(x, gain, eps, rows, first_weights, K: tl.constexpr):
    """One token times a few weight rows, without tensor cores; RMS-normalised first if `gain` is given."""
    BLOCK_K: tl.constexpr = first_weights.shape[1]
    weights = first_weights
    sums, squares = tl.zeros(first_weights.shape, tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    for offset in range(0, K, BLOCK_K):
        k = offset + tl.arange(0, BLOCK_K)
        following = stream_weights(rows, offset + BLOCK_K, K, BLOCK_K)
        values = tl.load(x + k, k < K, other=0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + k, k < K, other=0.0).to(tl.float32)
        sums += weights.to(tl.float32) * values[None, :]
        weights = following
    y = tl.sum(sums, 1)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    return y[None, :]


@triton.jit
def tile_product(x_rows, rows, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Pointers to the starts of token rows and of weight rows -> their products, in fp32."""
    y = tl.zeros((x_rows.shape[0], rows.shape[0]), tl.float32)
    for offset in range(0, K, BLOCK_K):
        k = offset + tl.arange(0, BLOCK_K)
        if K % BLOCK_K == 0:
            x, weights = tl.load(x_rows[:, None] + k[None, :]), tl.load(rows[None, :] + k[:, None])
        else:
            x = tl.load(x_rows[:, None] + k[None, :], (k < K)[None, :], other=0.0)
            weights = tl.load(rows[None, :] + k[:, None], (k < K)[:, None], other=0.0)
        y = tl.dot(x, weights, y, input_precision="ieee")
    return y
