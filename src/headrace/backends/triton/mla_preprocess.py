import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns, rotate_into, slot_offset
from headrace.backends.triton.cache_rows import rest_of, row_constants, store_part
from headrace.backends.triton.launch import cdiv, launch, padded, stages_that_fit, wait_for_inputs
from headrace.backends.triton.matmul_parts import tile_product
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights, project_down_and_up
from headrace.ops.norm import Norm
from headrace.ops.step import Step


@triton.jit
def _head_tile(
    x, weight, out, first_token, num_tokens, head, tile,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token, column = first_token + tl.arange(0, TOKENS).to(tl.int64), tile * ROWS + tl.arange(0, ROWS)
    x_rows = x + tl.minimum(token, num_tokens - 1) * TOKEN_STRIDE + head * HEAD_STRIDE
    y = tile_product(x_rows, weight + (head * N + tl.minimum(column, N - 1)) * K, K, BLOCK_K)
    live = (token < num_tokens)[:, None] & (column < N)[None, :]
    tl.store(out + (token[:, None] * HEADS + head) * N + column[None, :], y, live)


@triton.jit(do_not_specialize=["num_tokens"])
def _head_linear(
    x, weight, out, num_tokens,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    _head_tile(
        x, weight, out, tl.program_id(1) * TOKENS, num_tokens, tl.program_id(2), tl.program_id(0),
        HEADS, N, K, TOKEN_STRIDE, HEAD_STRIDE, TOKENS, ROWS, BLOCK_K,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens", "num_absorbed"])
def _absorb_rotate_and_cache(
    q, kv, key_up, kv_gain, rope, positions, slots, q_latent, q_rope, cache, eps, num_tokens, num_absorbed,
    KV_STRIDE: tl.constexpr, ROPE: tl.constexpr, LATENT_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Three independent jobs in one launch. N is the latent's width, and K that of a query's nope part."""
    wait_for_inputs(PDL)
    tile, first_token, head = tl.program_id(0), tl.program_id(1) * TOKENS, tl.program_id(2)
    if head < HEADS:
        if tile == 0:
            token = first_token + tl.arange(0, TOKENS).to(tl.int64)
            angles = rope + tl.load(positions + token, token < num_tokens, other=0) * ROPE
            source = q + token * TOKEN_STRIDE + head * HEAD_STRIDE + K
            rotate_into(q_rope + (token * HEADS + head) * ROPE, source, angles, token < num_tokens, ROPE, HALF_BLOCK)
        if first_token < num_absorbed:
            _head_tile(
                q, key_up, q_latent, first_token, num_absorbed, head, tile,
                HEADS, N, K, TOKEN_STRIDE, HEAD_STRIDE, TOKENS, ROWS, BLOCK_K,
            )  # fmt: skip
    else:
        d = tl.arange(0, LATENT_BLOCK)[None, :]
        for offset in range(tile * 4, TOKENS, tl.num_programs(0) * 4):
            few = first_token + offset + tl.arange(0, 4).to(tl.int64)
            slot = tl.load(slots + few, few < num_tokens, other=-1)
            rows, to = kv + few * KV_STRIDE, cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW)
            latent = load_columns(rows, slot >= 0, N, LATENT_BLOCK).to(tl.float32)
            latent *= tl.rsqrt(tl.sum(latent * latent, 1) / N + eps)[:, None] * tl.load(kv_gain + d, d < N).to(
                tl.float32
            )
            store_part(to, slot >= 0, latent, 0, N)
            key_angles = rope + tl.load(positions + few, slot >= 0, other=0) * ROPE
            rotate_into(rest_of(to, kv.dtype.element_ty, N), rows + N, key_angles, slot >= 0, ROPE, HALF_BLOCK)


def _head_tiling(x: Tensor, weight: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The first two sides of the grid, and the constants of `_head_tile`."""
    heads, n, k = weight.shape
    # A few tokens wait on the weights, which small tiles spread over every processor.
    tokens, rows, block_k = (16, 32, 128) if len(x) <= 32 else (64, min(padded(n), 128), 64)
    block_k = min(padded(k), block_k)
    sizes = {"HEADS": heads, "N": n, "K": k, "TOKEN_STRIDE": x.stride(0), "HEAD_STRIDE": x.stride(1)}
    stages = stages_that_fit(4, (tokens + rows) * block_k * x.itemsize)
    tiling = {"TOKENS": tokens, "ROWS": rows, "BLOCK_K": block_k, "num_stages": stages}
    return (cdiv(n, rows), cdiv(len(x), tokens)), sizes | tiling


def head_linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    grid, constants = _head_tiling(x, weight)
    launch(_head_linear, (*grid, len(weight)), x, weight, out, len(x), **constants)


def mla_preprocess(
    h: Tensor, norm: Norm | None, weights: MlaWeights, cache: Tensor, step: Step, absorbed: int
) -> MlaQueries:
    q, kv, *for_indexer = project_down_and_up(h, norm, weights)
    (heads, latent, nope), rope = weights.key_up.shape, weights.rope.shape[1]
    q_latent, q_rope = h.new_empty(max(absorbed, 1), heads, latent), h.new_empty(len(h), heads, rope)
    grid, constants = _head_tiling(q, weights.key_up)
    launch(
        _absorb_rotate_and_cache, (*grid, heads + 1), q, kv, weights.key_up, weights.kv_norm.weight, weights.rope,
        step.positions, step.slots, q_latent, q_rope, cache, weights.kv_norm.eps, len(h), absorbed,
        KV_STRIDE=kv.stride(0), ROPE=rope, LATENT_BLOCK=padded(latent), HALF_BLOCK=padded(rope // 2, 1),
        **row_constants(cache), **constants,
    )  # fmt: skip
    return MlaQueries(q_latent[:absorbed], q[..., :nope], q_rope, *for_indexer)
